import hashlib

import openai
import pytest
import transformers

from tests.support.checkpoints import SMALL_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, messages=QUESTION, **fields):
    return server.openai.chat.completions.create(model="any", messages=messages, **{"temperature": 0, **fields})


def test_a_sensible_answer_that_ends_by_itself(server):
    reply = chat(server)
    [choice] = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, choice.message.role, reply.model) == ("stop", "assistant", "smol")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_the_prompt_is_what_transformers_makes_of_the_template(server):
    # AutoTokenizer would drop the rule of tokenizer.json that splits digits off.
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(SMALL_MODEL)
    messages = [{"role": "user", "content": "Continue:\n\n1. France"}]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected["input_ids"]
    assert server.http.post("/tokenize", json={"prompt": "a\n\n1"}).json()["count"] == 3
    assert chat(server, messages, max_completion_tokens=1).usage.prompt_tokens == len(expected["input_ids"])


def test_a_stream_of_several_choices_adds_up_to_the_whole_reply(server):
    fields = {"temperature": 1.3, "seed": 7, "n": 5, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **fields)
    *chunks, last = chat(server, **fields, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) > 1
    for choice in whole.choices:
        first, *rest = (piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index)
        assert first.delta.role == "assistant"
        assert "".join(piece.delta.content for piece in rest) == choice.message.content
        assert [entry for piece in rest for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in rest] == [None] * (len(rest) - 1) + [choice.finish_reason]
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert (last.choices, last.usage.completion_tokens) == ([], whole.usage.completion_tokens)
    assert (last.tensorfold["token_sha256"], last.tensorfold["seed"]) == (whole.tensorfold["token_sha256"], 7)


def test_a_stop_that_spans_tokens_never_leaks(server):
    expected = chat(server).choices[0].message.content.partition("tal of Fr")[0]
    chunks = list(chat(server, stop=["tal of Fr", "never"], stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert chunks[-1].tensorfold["time_to_first_token"] > 0


def test_logit_bias_and_the_token_hash(server):
    reply = chat(server, max_tokens=3, logit_bias={"1234": 100})
    assert reply.tensorfold["token_sha256"] == hashlib.sha256(b"1234,1234,1234").hexdigest()


def test_content_parts_and_the_developer_role(server):
    plain = [{"role": "system", "content": "Be brief."}, *QUESTION]
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *QUESTION]
    first, second = (chat(server, messages, max_tokens=4, logprobs=True).choices for messages in (plain, parts))
    assert first == second


def test_an_overflow_is_a_400_with_both_counts_before_the_stream_starts(server):
    with pytest.raises(openai.BadRequestError, match=r"2048 tokens.* 30\d\d tokens") as refusal:
        chat(server, [{"role": "user", "content": " word" * 3000}], stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
