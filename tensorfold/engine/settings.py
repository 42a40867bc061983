"""The settings of `tfrank launch` and of Engine."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensorfold.engine.checking import checked
from tensorfold.engine.options import Options, Share, Temperature, TopK
from tensorfold.errors import RequestError, SettingsError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_LANES = 8
DEFAULT_PROMPT_SHARE = 0.8

_Positive = Annotated[int, Meta(ge=1)]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1)] = DEFAULT_MODEL
    revision: str | None = None
    chat_template: str | None = None
    name: str | None = None

    max_tokens: _Positive | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None

    tp: Annotated[int, Meta(ge=1, le=64)] | None = None
    shares: Annotated[tuple[Annotated[float, Meta(gt=0, le=1e9)], ...], Meta(min_length=1, max_length=64)] | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    transport: Literal["auto", "shm", "nccl", "gloo"] = "auto"

    context: Annotated[int, Meta(ge=2)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=1024)] = DEFAULT_LANES
    memory_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    chunk: Annotated[int, Meta(ge=1, le=16384)] | None = None
    chunk_solo: Annotated[int, Meta(ge=0, le=32768)] | None = None  # 0 turns solo passes off
    prompt_share: Annotated[float, Meta(ge=0.01, le=1)] = DEFAULT_PROMPT_SHARE
    prompt_cache_gib: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    drafter: Annotated[str, Meta(min_length=1)] | None = None
    no_drafts: bool = False

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Settings":
        """From flags or keywords. None means the default."""
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in values.items()
            if value is not None
        }
        if isinstance(shares := given.get("shares"), str):
            try:
                given["shares"] = [float(share) for share in shares.replace(",", " ").split()]
            except ValueError:
                raise SettingsError(f"--shares takes numbers, as in 2,1,1, and not {shares!r}.") from None
        try:
            settings = checked(given, cls)
        except RequestError as error:
            flag, _, problem = str(error).partition(":")
            raise SettingsError(f"--{flag.replace('_', '-')}:{problem}") from None
        if settings.shares and settings.tp not in (None, len(settings.shares)):
            raise SettingsError(
                f"--shares has {len(settings.shares)} numbers and --tp is {settings.tp}. Give one a rank."
            )
        if settings.drafter is not None and settings.no_drafts:
            raise SettingsError("--drafter and --no-drafts contradict each other. Leave one out.")
        if settings.chunk_solo and settings.chunk_solo < (settings.chunk or 0):
            raise SettingsError("--chunk-solo is less than --chunk. Raise it, or give 0 to turn solo passes off.")
        return settings

    @property
    def asked_cache_bytes(self) -> int | None:
        return None if self.prompt_cache_gib is None else int(self.prompt_cache_gib * 2**30)

    @property
    def rank_shares(self) -> tuple[float, ...]:
        return self.shares or (1.0,) * (self.tp or 1)

    @property
    def request_defaults(self) -> Options:
        return Options(max_tokens=self.max_tokens, temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)
