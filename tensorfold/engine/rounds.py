"""The round loop: take in news, run a round, and pass its tokens on."""

import math
import time
from collections.abc import Callable

from tensorfold.engine.generation import Choice, Event, Generation
from tensorfold.engine.inbox import Inbox
from tensorfold.engine.metrics import Metrics
from tensorfold.errors import TensorFoldError
from tensorfold.lanes.job import Job, Progress
from tensorfold.lanes.scheduler import Scheduler
from tensorfold.lanes.stepper import Stepper
from tensorfold.ranks.group import RankGroup
from tensorfold.ranks.step import Outcome, Part


class Rounds:
    def __init__(
        self, group: RankGroup, schedule: Callable[[Stepper], Scheduler], inbox: Inbox, metrics: Metrics
    ) -> None:
        self._group, self._inbox, self._metrics = group, inbox, metrics
        self._scheduler = schedule(Stepper(self, time.monotonic))
        self._owners: dict[Job, tuple[Generation, Choice]] = {}
        self._undelivered: list[tuple[Generation, Event]] = []

    def run(self) -> None:
        """Until the inbox closes, or a rank is lost."""
        while self._inbox.closed_because is None:
            self._read_news()
            self._scheduler.prompts_paused = self._group.too_hot
            if self._scheduler.has_work:
                for progress in self._scheduler.run_round():
                    self._absorb(progress)
            else:
                self._deliver()
                if self._inbox.closed_because is None:  # reading the news may have used up its wake-up
                    self._group.idle_until_readable(self._inbox.wake_fd)

    def start_step(self, model: int, parts: list[Part]) -> None:
        self._group.start_step(model, parts)

    def finish_step(self) -> Outcome:
        self._deliver()  # only now, so that the ranks don't wait while clients are served
        return self._group.finish_step()

    def _read_news(self) -> None:
        for generation, wanted in self._inbox.take_news():
            if not wanted:
                self._drop(generation)
                continue
            for choice in generation.choices:
                self._owners[choice.job] = generation, choice
                self._scheduler.lanes.add(choice.job)

    def _absorb(self, progress: Progress) -> None:
        if progress.job not in self._owners:
            return  # another of its generation's choices has just failed
        generation, choice = self._owners[progress.job]
        picks = progress.picks if choice.picks else progress.job.prompt_picks + progress.picks
        if progress.finish_reason == "error" or not all(math.isfinite(pick.logprob or 0) for pick in picks):
            choice.finish_reason = "error"
            self._drop(generation)
            self._undelivered.append(
                (generation, TensorFoldError("The model's logits are not numbers. Check its weights."))
            )
            return
        self._time_tokens(generation, choice)
        delta = choice.absorb(progress)
        self._undelivered.append((generation, delta))
        if delta.finish_reason is not None:
            self._drop_choice(choice)

    def _time_tokens(self, generation: Generation, choice: Choice) -> None:
        now_s = time.monotonic()
        if choice.last_token_s is None:
            self._metrics.first_token_s.observe(now_s - generation.arrived_s)
        else:
            self._metrics.token_gap_s.observe(now_s - choice.last_token_s)
        choice.last_token_s = generation.last_token_s = now_s
        generation.first_token_s = generation.first_token_s or now_s

    def _deliver(self) -> None:
        for generation, event in self._undelivered:
            if isinstance(event, TensorFoldError) or (event.finish_reason and generation.finished):
                self._inbox.retire(generation)
            generation.deliver(event)
        self._undelivered.clear()

    def _drop(self, generation: Generation) -> None:
        for choice in generation.choices:
            self._drop_choice(choice)

    def _drop_choice(self, choice: Choice) -> None:
        if self._owners.pop(choice.job, None):
            self._scheduler.lanes.remove(choice.job)
            self._metrics.count_ended(choice)
