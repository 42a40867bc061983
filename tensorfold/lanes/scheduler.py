"""Continuous batching: each step has a row for every decoding lane, and a chunk of prompt rows."""

from collections import deque
from itertools import islice

from tensorfold.backends.sampling import NO_TOKEN, Pick
from tensorfold.lanes.job import FinishReason, Job, Progress
from tensorfold.lanes.pages import PagePool
from tensorfold.ranks.step import Capacity, Opening, Part


class Scheduler:
    """Call `plan`, run its parts, and give their picks to `commit`. Add and cancel between steps."""

    def __init__(self, capacity: Capacity, pages: int, chunk_rows: int, solo_rows: int) -> None:
        self.pool = PagePool(pages)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # in order of admission
        self._capacity, self._chunk_rows, self._solo_rows = capacity, chunk_rows, solo_rows
        self._planned: list[tuple[Job, Part]] = []

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def cancel(self, job: Job) -> None:
        if job.lane is not None:
            self._release(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def plan(self) -> list[Part]:
        """The next step's parts: none if there is no work."""
        for job in list(self.running):
            self._grow(job)
        self._admit()
        self._planned = [(job, self._part(job, 1)) for job in self.running if job.rows_left == 1]
        prompt_rows = self._chunk_rows if self._planned else self._solo_rows
        for job in self.running:
            if job.rows_left > 1 and prompt_rows > 0:
                rows = min(job.rows_left, prompt_rows)
                self._planned.append((job, self._part(job, rows)))
                prompt_rows -= rows
        return [part for _, part in self._planned]

    def commit(self, picks: list[Pick]) -> list[Progress]:
        unread, progress = iter(picks), []
        for job, part in self._planned:
            job.computed = part.end
            if job.scoring:
                job.prompt_picks[part.position :] = islice(unread, len(part.scored_tokens))
                job.scoring = job.rows_left > 0
            if job.rows_left == 0:
                progress.append(self._extend(job, list(islice(unread, part.drawn_rows))))
        return progress

    def _missing_pages(self, job: Job) -> int:
        return self._capacity.pages_for(len(job.tokens)) - len(job.pages)

    def _grow(self, job: Job) -> None:
        """When pages run out the newest lane yields, so the oldest always completes."""
        while job.lane is not None and self._missing_pages(job) > self.pool.free:
            newest = self.running[-1]
            self._release(newest)
            self.waiting.appendleft(newest)
        if job.lane is not None:
            job.pages += self.pool.take(self._missing_pages(job))

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._capacity.lanes:
            # Leave each running lane a page to grow into, or the newcomer would soon yield again.
            if self._missing_pages(self.waiting[0]) + len(self.running) > self.pool.free:
                return
            job = self.waiting.popleft()
            job.lane = min(set(range(self._capacity.lanes)) - {other.lane for other in self.running})
            job.pages = self.pool.take(self._missing_pages(job))
            self.running.append(job)

    def _part(self, job: Job, rows: int) -> Part:
        assert job.lane is not None
        end = job.computed + rows
        part = Part(
            lane=job.lane,
            position=job.computed,
            tokens=job.tokens[job.computed : end],
            new_pages=job.pages[job.pages_sent :],
            opening=Opening(job.sampling) if job.pages_sent == 0 else None,
            scored_tokens=job.tokens[job.computed + 1 : end + 1] if job.scoring else [],
            drawn_rows=int(end == len(job.tokens) < job.max_length),
        )
        job.pages_sent = len(job.pages)
        return part

    def _extend(self, job: Job, picks: list[Pick]) -> Progress:
        reason: FinishReason | None = None
        for pick in picks:
            job.tokens.append(pick.token)
            reason = "error" if pick.token == NO_TOKEN else "stop" if pick.token in job.end_tokens else None
        if reason is None and len(job.tokens) >= job.max_length:
            reason = "length"
        if reason is not None:
            self._release(job)
        return Progress(job, picks, reason)

    def _release(self, job: Job) -> None:
        self.running.remove(job)
        self.pool.give_back(job.pages)
        job.lane, job.pages, job.pages_sent, job.computed = None, [], 0, 0
