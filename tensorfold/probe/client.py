"""A client for any OpenAI-compatible server that notes when each piece of a reply arrives."""

import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import httpx
import msgspec

from tensorfold.errors import TensorFoldError

TIMEOUT_S = 1800  # for silence: a huge prompt on a server that sends no keep-alives


class ProbeError(TensorFoldError):
    """The server can't be reached, or refused a request."""


@dataclass
class TimedReply:
    sent_s: float
    arrivals_s: list[float] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)
    tensorfold: dict[str, Any] = field(default_factory=dict)

    @property
    def first_token_s(self) -> float:
        return self.arrivals_s[0] - self.sent_s

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals_s)]

    @property
    def prompt_tokens(self) -> int:
        return int(self.usage.get("prompt_tokens", 0))

    @property
    def completion_tokens(self) -> int:
        return int(self.usage.get("completion_tokens", len(self.arrivals_s)))

    @property
    def drafted_tokens(self) -> int:
        return int(self.tensorfold.get("drafted", 0))

    @property
    def cached_tokens(self) -> int:
        return int((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)


class Client:
    """Threads may share one."""

    def __init__(
        self, url: str, api_key: str | None = None, model: str | None = None, extra_fields: dict[str, Any] | None = None
    ) -> None:
        """`extra_fields` go with every request to a TensorFold server. Others might refuse them."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        if not (api_key or "").isascii():
            raise ProbeError("--api-key has characters that an HTTP header can't carry. Check it.")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(TIMEOUT_S, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        try:
            cards = _accepted(self._http.get(f"{self.url}/v1/models")).json()["data"]
            card = next((card for card in cards if card["id"] == model), cards[0])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise ProbeError(f"No OpenAI-compatible server answers at {self.url}: {error}. Check the URL.") from error
        self.model: str = model or card["id"]
        self.window: int | None = card.get("max_model_len")
        self._extra_fields = (extra_fields or {}) if card.get("owned_by") == "tensorfold" else {}

    def complete(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> TimedReply:
        """Streams a greedy completion that runs to `max_tokens`, unless `fields` say otherwise."""
        body: dict[str, Any] = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._extra_fields,
            **fields,
        }
        reply = TimedReply(time.perf_counter())
        try:
            with self._http.stream("POST", f"{self.url}/v1/completions", json=body) as response:
                for line in _accepted(response).iter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        _absorb(reply, msgspec.json.decode(data, type=dict[str, Any]))
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise ProbeError(f"A request to {self.url} failed: {error}") from error
        if not reply.arrivals_s:
            raise ProbeError(f"{self.url} ended a stream without a token.")
        return reply


def _accepted(response: httpx.Response) -> httpx.Response:
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise ProbeError(f"{response.url} answered 401. Give its key with --api-key.")
    if not response.is_success:
        raise ProbeError(
            f"{response.url} answered {response.status_code}: {response.read().decode(errors='replace')[:300]}"
        )
    return response


def _absorb(reply: TimedReply, chunk: dict[str, Any]) -> None:
    if chunk.get("error"):
        raise ProbeError(f"The server ended a stream with an error: {chunk['error']}")
    for choice in chunk.get("choices") or []:
        # Some servers open or close with an empty chunk, which is no token unless it is the only one.
        if choice.get("text") or (choice.get("finish_reason") and not reply.arrivals_s):
            reply.arrivals_s.append(time.perf_counter())
        reply.text += choice.get("text") or ""
        reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs") or []
    reply.usage = chunk.get("usage") or reply.usage
    reply.tensorfold = chunk.get("tensorfold") or reply.tensorfold
