"""What a client sends reaches the prompt, even where a template would leave it out."""

import pytest

from tensorfold.errors import RequestError
from tensorfold.text.dialect import Dialect
from tensorfold.text.tokenizer import Tokenizer
from tests.support.agents import CHAT_TOOLS
from tests.support.templates import FORGETFUL

CALL = {"id": "call_1", "type": "function", "function": {"name": "look_up", "arguments": {}}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "Let me see.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Noon.", "tool_call_id": "call_1"},
    {"role": "assistant", "content": "At twelve."},
    {"role": "system", "content": "Use French."},
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Paris.", "tool_call_id": "call_1"},
]


def template(turn="{{ m.content }}{{ m.tool_calls }}", shown="true", head="{{ tools }}"):
    return f"{head}<tool_call>{{% for m in messages if {shown} %}}<|start|>{turn}{{% endfor %}}"


LAST_SYSTEM = "{{ tools }}{{ (messages | selectattr('role', '==', 'system') | list)[-1:] }}"
FORGETTING = {
    "the system message after a result": FORGETFUL,
    "every system message": template(shown="m.role != 'system'"),
    "all but the last system message": template(shown="m.role != 'system'", head=LAST_SYSTEM),
    "words beside a call": template("{{ m.tool_calls or m.content }}"),
    "calls": template("{{ m.content }}"),
    "results": template(shown="m.role != 'tool'"),
    "tools": template(head="{# tools #}"),
}


@pytest.mark.parametrize("what", FORGETTING)
def test_everything_is_shown_once_and_earlier_turns_stay_as_they_were(tiny_model, what):
    dialect, earlier = Dialect(Tokenizer(tiny_model, FORGETTING[what])), ""
    for count in (2, 4, 7, 9):
        text = dialect.render(HISTORY[:count], CHAT_TOOLS, {}).text
        said = [message["content"] for message in HISTORY[:count] if message["content"]]
        assert [text.count(words) for words in (*said, "get_weather")] == [1] * (len(said) + 1)
        assert text.count("look_up") == sum("tool_calls" in message for message in HISTORY[:count])
        moves_system = FORGETTING[what] is FORGETFUL and count == 7  # to the user's last turn, as it is meant to
        assert text.startswith(earlier) or moves_system
        earlier = text


def test_a_template_that_shows_one_message_gets_the_whole_history_in_it(tiny_model):
    dialect = Dialect(Tokenizer(tiny_model, "{{ messages[0].content }}"))
    text = dialect.render([HISTORY[1], HISTORY[4], HISTORY[6]], [], {}).text
    assert text == "User: When?\n\nAssistant: At twelve.\n\nUser: Where?"


def test_a_refusal_that_no_history_would_mend_is_passed_on(tiny_model):
    dialect = Dialect(Tokenizer(tiny_model, "{{ raise_exception('No moods') if mood else messages }}"))
    with pytest.raises(RequestError, match="No moods"):
        dialect.render(HISTORY, [], {"mood": "calm"})


def test_a_checkpoints_own_useless_template_refuses_only_chats(tiny_model, tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tiny_model / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|end|>", "chat_template": "{{ prompt }}"}')
    with pytest.raises(RequestError, match="never reads `messages`"):
        Dialect(Tokenizer(tmp_path)).render(HISTORY[:2], [], {})
