"""Moves pages between the pool and disk, a bounded amount between two steps."""

import itertools

from tensorfold.lanes.admission import Lanes
from tensorfold.lanes.job import Job
from tensorfold.lanes.stepper import Ranks

RESTORED_BYTES_A_ROUND = 32 << 20


class DiskTier:
    """It does nothing if the pool has no disk."""

    def __init__(self, lanes: Lanes, ranks: Ranks) -> None:
        self._lanes, self._index, self._ranks = lanes, lanes.pool.disk, ranks

    @property
    def work_is_due(self) -> bool:
        return self._index is not None and self._index.work_is_due

    def save(self, *, then_wait: bool = False) -> None:
        """Must come between a page's release and the next step."""
        if self._index is not None and (then_wait or self._index.work_is_due):
            self._ranks.run_disk_work(self._index.take_work(then_wait=then_wait))

    def is_restoring(self, job: Job) -> bool:
        if self._index is None or job.target.begun or job.scoring or not job.reads_cache:
            return False
        return (page := job.target.computed // self._lanes.page_rows) < self._lanes.skippable_pages(job) and (
            job.keys[page] in self._index
        )

    def restore_some(self, ready: list[Job]) -> None:
        """For the job with the fewest rows left. Its pages count as computed only once all ranks have them."""
        job = min(filter(self.is_restoring, ready), key=lambda job: (job.background, job.rows_left), default=None)
        if job is None or self._index is None:
            return
        index, page_rows = self._index, self._lanes.page_rows
        first = job.target.computed // page_rows
        last = min(first + max(1, RESTORED_BYTES_A_ROUND // index.page_bytes), self._lanes.skippable_pages(job))
        keys = list(itertools.takewhile(index.__contains__, job.keys[first:last]))
        if not self._lanes.grow(job, (first + len(keys)) * page_rows):
            return
        restored = self._ranks.run_disk_work(index.take_work(zip(keys, job.pages[first:], strict=False)))
        self._lanes.advance(job, (first + restored.pages) * page_rows)
        if job.is_first_try:
            job.cached_tokens = job.target.computed
        if restored.pages < len(keys) and not restored.more_may_come:
            for key in job.keys[first + restored.pages :]:  # all suspect; they are saved again as they are computed
                index.forget(key)
