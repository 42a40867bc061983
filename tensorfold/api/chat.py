"""POST /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from tensorfold.api.openai_common import OpenAiReply, OpenAiRequest, refuse_unsupported, token_text
from tensorfold.engine.chat import Chat, Messages
from tensorfold.engine.checking import checked
from tensorfold.engine.generation import Delta
from tensorfold.engine.intake import Intake
from tensorfold.engine.options import LogprobCount
from tensorfold.errors import RequestError

_HARMLESS_VALUES = {
    "add_generation_prompt": (True,),
    "audio": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
}
_ReplyLength = Annotated[int, msgspec.Meta(ge=1)]


class _ChatRequest(OpenAiRequest, frozen=True, kw_only=True):
    messages: Messages
    max_tokens: _ReplyLength | None = None
    max_completion_tokens: _ReplyLength | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None


class ChatReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening_chunks(self) -> Iterable[dict[str, Any]]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.chunk([{"index": choice.index, **opening}]) for choice in self.generation.choices]

    def choice(self, delta: Delta) -> dict[str, Any]:
        logprobs = None
        if self.wants_logprobs:
            entries = [
                {
                    **self._entry(pick.token, pick.logprob),
                    "top_logprobs": [self._entry(*other) for other in pick.likeliest],
                }
                for pick in delta.picks
            ]
            logprobs = {"content": entries, "refusal": None}
        if self.streamed:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        token_bytes = self.tokenizer.token_bytes(token)
        return {"token": token_text(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}


def prepare_chat(body: dict[str, Any], intake: Intake, model_name: str) -> ChatReply:
    request = checked(body, _ChatRequest)
    refuse_unsupported(body, _HARMLESS_VALUES)
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs: It needs logprobs to be true.", "top_logprobs")
    generation = intake.prepare(
        [Chat(request.messages)],
        msgspec.structs.replace(request, max_tokens=request.max_completion_tokens or request.max_tokens),
        logprobs=request.top_logprobs or 0 if request.logprobs else None,
    )
    return ChatReply(request, generation, intake.tokenizer, model_name)
