"""One sequence to compute, from its arrival to its end."""

from dataclasses import dataclass, field
from typing import Literal

from tensorfold.backends.sampling import Pick, Sampling

FinishReason = Literal["stop", "length", "error"]


@dataclass(eq=False)
class Job:
    """There is no prompt phase and no decode phase: `computed` just chases `len(tokens)`."""

    tokens: list[int]  # the prompt, then the reply so far
    max_length: int
    sampling: Sampling
    end_tokens: frozenset[int] = frozenset()
    scoring: bool = False  # the prompt's logprobs are still to come

    lane: int | None = None
    computed: int = 0  # rows whose keys and values are in `pages`
    pages: list[int] = field(default_factory=list)
    pages_sent: int = 0  # those that the ranks know of
    prompt_picks: list[Pick] = field(default_factory=list)

    @property
    def rows_left(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True)
class Progress:
    """What a step added to a job's reply."""

    job: Job
    picks: list[Pick]
    finish_reason: FinishReason | None
