import shutil

import pytest
from transformers import PreTrainedTokenizerFast

from tensorfold.text.dialect import Dialect
from tensorfold.text.tokenizer import Tokenizer
from tests.support.agents import CHAT_TOOLS, QUESTION, THINKING_TEMPLATE

CALL = {"id": "call_long_enough", "type": "function", "function": {"name": "get_time", "arguments": {}}}
ROUND_TRIP = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "noon", "tool_call_id": CALL["id"]},
]
SHOW_ALL = "{{ tools }}{{ messages }}"


@pytest.mark.parametrize(
    ("marks", "form", "opener"),
    [
        ("tools <tool_call> </think>", "Hermes", "<think>"),
        ("tools <tool_call> <parameter=", "QwenXml", None),
        ("tools <tool_call> <arg_key> <think>", "Glm", "<think>"),
        ("tools ipython", "Llama", None),
        ("tools [TOOL_CALLS]", "MistralList", None),
        ("tools [TOOL_CALLS] [ARGS] [THINK]", "MistralNamed", "[THINK]"),
    ],
)
def test_formats_are_chosen_from_the_template(tiny_model, marks, form, opener):
    dialect = Dialect(Tokenizer(tiny_model, SHOW_ALL + marks))
    assert (type(dialect.tool_format).__name__, dialect.reasoning and dialect.reasoning.opener) == (form, opener)


def test_a_template_without_tools_is_shown_them_as_text(tiny_model):
    text = Dialect(Tokenizer(tiny_model)).render(ROUND_TRIP, CHAT_TOOLS, {}).text
    system, _, called, result, _ = text.split("<|end|>")
    assert '{"name": "get_weather", "description": "The weather in a city"' in system
    assert called == '<|start|>assistant\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    assert result == "<|start|>user\n<tool_response>\nnoon\n</tool_response>"


def test_mistral_gets_matching_ids_of_nine_characters(tiny_model):
    ids = "{% for m in messages[1:] %} {{ m.tool_call_id or m.tool_calls and m.tool_calls[0].id }}{% endfor %}"
    dialect = Dialect(Tokenizer(tiny_model, f"[TOOL_CALLS]{SHOW_ALL}{ids}"))
    called, answered = dialect.render(ROUND_TRIP, CHAT_TOOLS, {}).text.split()[-2:]
    assert (called, len(called), called.isalnum()) == (answered, 9, True)


def test_system_messages_are_moved_only_for_a_template_that_needs_it(tiny_model):
    def roles(template):
        messages = [{"role": role, "content": "."} for role in ("system", "system", "user", "assistant", "system")]
        text = Dialect(Tokenizer(tiny_model, template)).render(messages, [], {}, "closed").text
        return [turn.split()[0] for turn in text.split("<|start|>")[1:]]

    assert roles(None) == ["system", "system", "user", "assistant", "system"]
    assert roles(THINKING_TEMPLATE) == ["system", "user", "assistant", "user"]


def test_histories_are_reshaped_for_templates_that_would_refuse_them(tiny_model):
    def shown(marks, refusal, messages):
        turn = f"{{% if {refusal} %}}{{{{ raise_exception('No') }}}}{{% endif %}}{{{{ m.role }}}}:{{{{ m.content }}}} "
        template = f"{marks}{SHOW_ALL}|{{% for m in messages %}}{turn}{{% endfor %}}"
        return Dialect(Tokenizer(tiny_model, template)).render(messages, CHAT_TOOLS, {}).text.rpartition("? ")[2]

    user_after_tool = "m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"
    interrupted = [*ROUND_TRIP, {"role": "user", "content": "Stop"}]
    assert shown("[TOOL_CALLS]", user_after_tool, interrupted) == "assistant: tool:noon\n\nStop "
    parallel = [QUESTION, ROUND_TRIP[1] | {"tool_calls": [CALL, CALL]}, ROUND_TRIP[2], ROUND_TRIP[2]]
    assert shown("ipython", "m.tool_calls | length > 1", parallel) == "assistant: tool:noon " * 2


def test_an_effort_becomes_the_nearest_that_the_template_names(tiny_model):
    template = SHOW_ALL + "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
    dialect = Dialect(Tokenizer(tiny_model, template))
    assert list(map(dialect.nearest_effort, ["minimal", "medium", "high", "xhigh"])) == ["low", "high", "high", "max"]


def test_markers_that_are_special_tokens_stay_in_the_text(tiny_model, tmp_path):
    theirs = PreTrainedTokenizerFast.from_pretrained(shutil.copytree(tiny_model, tmp_path / "model"))
    theirs.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    theirs.save_pretrained(tmp_path / "model")
    Dialect(tokenizer := Tokenizer(tmp_path / "model", SHOW_ALL + "[TOOL_CALLS]"))
    assert tokenizer.decode(tokenizer.encode("<|start|>a[TOOL_CALLS]")) == "a[TOOL_CALLS]"
