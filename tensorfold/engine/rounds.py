"""The round loop: plan a step, run it on the ranks, commit it, and pass its tokens on."""

import math

from tensorfold.engine.generation import Choice, Event, Generation
from tensorfold.engine.inbox import Inbox
from tensorfold.errors import TensorFoldError
from tensorfold.lanes.job import Job, Progress
from tensorfold.lanes.scheduler import Scheduler
from tensorfold.ranks.group import RankGroup


class Rounds:
    def __init__(self, group: RankGroup, scheduler: Scheduler, inbox: Inbox) -> None:
        self._group, self._scheduler, self._inbox = group, scheduler, inbox
        self._owners: dict[Job, tuple[Generation, Choice]] = {}
        self._undelivered: list[tuple[Generation, Event]] = []

    def run(self) -> None:
        """Until the inbox closes, or a rank is lost."""
        while self._inbox.closed_because is None:
            self._read_news()
            parts = self._scheduler.plan()
            if parts:
                self._group.start_step(parts)
            self._deliver()  # only now, so that the ranks don't wait while clients are served
            if parts:
                for progress in self._scheduler.commit(self._group.finish_step()):
                    self._absorb(progress)
            else:
                self._group.idle_until_readable(self._inbox.wake_fd)

    def _read_news(self) -> None:
        for generation, wanted in self._inbox.take_news():
            if not wanted:
                self._drop(generation)
                continue
            for choice in generation.choices:
                self._owners[choice.job] = generation, choice
                self._scheduler.add(choice.job)

    def _absorb(self, progress: Progress) -> None:
        if progress.job not in self._owners:
            return  # another of its generation's choices has just failed
        generation, choice = self._owners[progress.job]
        picks = progress.picks if choice.picks else progress.job.prompt_picks + progress.picks
        if progress.finish_reason == "error" or not all(math.isfinite(pick.logprob or 0) for pick in picks):
            self._drop(generation)
            self._undelivered.append(
                (generation, TensorFoldError("The model's logits are not numbers. Check its weights."))
            )
            return
        generation.note_tokens()
        delta = choice.absorb(progress)
        self._undelivered.append((generation, delta))
        if delta.finish_reason is not None:
            self._drop_job(choice.job)

    def _deliver(self) -> None:
        for generation, event in self._undelivered:
            if isinstance(event, TensorFoldError) or (event.finish_reason and generation.finished):
                self._inbox.retire(generation)
            generation.deliver(event)
        self._undelivered.clear()

    def _drop(self, generation: Generation) -> None:
        for choice in generation.choices:
            self._drop_job(choice.job)

    def _drop_job(self, job: Job) -> None:
        if self._owners.pop(job, None):
            self._scheduler.cancel(job)
