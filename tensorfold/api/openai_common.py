"""What OpenAI's chat completions and completions have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import msgspec

from tensorfold.engine.generation import Delta, Generation
from tensorfold.engine.options import Options
from tensorfold.errors import RequestError
from tensorfold.text.tokenizer import Tokenizer

_HARMLESS_ON_ANY_ROUTE: dict[str, tuple[Any, ...]] = {
    "min_tokens": (0,),
    "response_format": ({"type": "text"},),
    "stop_token_ids": ([],),
    **dict.fromkeys(
        ["grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"], ()
    ),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class OpenAiRequest(Options, frozen=True, kw_only=True):
    """Unknown fields are ignored, as clients send many that change nothing."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


def refuse_unsupported(body: Mapping[str, Any], harmless_values: Mapping[str, tuple[Any, ...]]) -> None:
    """Fields that would change the reply, and that we can't honour, are refused and not ignored."""
    for field, harmless in {**_HARMLESS_ON_ANY_ROUTE, **harmless_values}.items():
        if body.get(field) is not None and body[field] not in harmless:
            raise RequestError(
                f"{field}: This server does not support it. Leave it out.", field, "unsupported_parameter"
            )


def token_text(token_bytes: bytes) -> str:
    """A part of a character is spelt out, as OpenAI does, so that no two tokens look alike."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


class OpenAiReply(ABC):
    """The envelope of a reply. Subclasses shape its choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: OpenAiRequest, generation: Generation, tokenizer: Tokenizer, model_name: str) -> None:
        self.generation, self.tokenizer = generation, tokenizer
        self.streamed = bool(request.stream)
        self.wants_logprobs = generation.choices[0].job.sampling.logprobs is not None
        self._usage_chunk = bool(request.stream_options and request.stream_options.include_usage)
        self._header = {"id": f"{self.id_prefix}-{generation.id}", "created": int(time.time()), "model": model_name}

    @abstractmethod
    def choice(self, delta: Delta) -> dict[str, Any]:
        """The fields of a choice, apart from its index and finish reason."""

    def whole(self) -> dict[str, Any]:
        deltas = [Delta(one.index, one.text, one.picks, one.finish_reason) for one in self.generation.choices]
        return {
            **self._header,
            "object": self.whole_object,
            "choices": [self._choice(one) for one in deltas],
            **self._totals(),
        }

    def opening_chunks(self) -> Iterable[dict[str, Any]]:
        return []

    def chunks(self, delta: Delta, *, last: bool) -> Iterable[dict[str, Any]]:
        chunk = self.chunk([self._choice(delta)])
        if not last:
            return [chunk]
        if self._usage_chunk:
            return [chunk, self.chunk([]) | self._totals()]
        return [chunk | {"tensorfold": self._totals()["tensorfold"]}]

    def chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        usage = {"usage": None} if self._usage_chunk else {}
        return {**self._header, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, delta: Delta) -> dict[str, Any]:
        return {"index": delta.index, **self.choice(delta), "finish_reason": delta.finish_reason}

    def _totals(self) -> dict[str, Any]:
        generation = self.generation
        return {
            "usage": {
                "prompt_tokens": generation.prompt_tokens,
                "completion_tokens": generation.completion_tokens,
                "total_tokens": generation.prompt_tokens + generation.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
            },
            "tensorfold": {
                "token_sha256": generation.token_sha256,
                "seed": generation.seed,
                "time_to_first_token": generation.time_to_first_token_s,
                "tokens_per_second": generation.tokens_per_second,
                "drafted": generation.drafted,
                "accepted": generation.accepted,
            },
        }
