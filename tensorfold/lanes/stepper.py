"""The lanes' only contact with the world: ranks that run steps, and a clock. Both are passed in."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorfold.lanes.costs import StepCosts
from tensorfold.ranks.step import Outcome, Part


@dataclass(frozen=True)
class Stepper:
    run_on_ranks: Callable[[int, list[Part]], Outcome]  # takes the model's number
    clock_s: Callable[[], float]

    def run(self, model: int, parts: list[Part], costs: StepCosts) -> Outcome:
        started_s = self.clock_s()
        outcome = self.run_on_ranks(model, parts)
        costs.observe(sum(len(part.tokens) for part in parts), self.clock_s() - started_s)
        return outcome
