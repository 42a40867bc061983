"""What a request may ask for, and the range of each field."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

MAX_CHOICES = 128
MAX_LOGPROBS = 20

TokenCount = Annotated[int, Meta(ge=0)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopK = Annotated[int, Meta(ge=-1)]
Share = Annotated[float, Meta(ge=0, le=1)]
LogprobCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1024)]


class Options(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fields that HTTP and Engine share. None leaves one to the server's default."""

    max_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None  # 0 and -1 keep every token
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    ignore_eos: bool | None = None
    draft: bool | None = None
    cache_prompt: bool | None = None
    priority: Literal["foreground", "background"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    thinking_budget: TokenCount | None = None

    def over(self, defaults: "Options") -> "Options":
        """These options, with `defaults` wherever they are silent."""
        given = {name: value for name in Options.__struct_fields__ if (value := getattr(self, name)) is not None}
        return msgspec.structs.replace(defaults, **given)
