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

_Positive = Annotated[int, Meta(ge=1)]
_StepRows = Annotated[int, Meta(ge=1, le=16384)]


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
    device: Literal["auto", "cpu"] = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    transport: Literal["auto", "shm"] = "auto"

    context: Annotated[int, Meta(ge=2)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=1024)] = DEFAULT_LANES
    memory_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    chunk: _StepRows | None = None
    chunk_solo: _StepRows | None = None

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
        return settings

    @property
    def rank_shares(self) -> tuple[float, ...]:
        return self.shares or (1.0,) * (self.tp or 1)

    @property
    def request_defaults(self) -> Options:
        return Options(max_tokens=self.max_tokens, temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)
