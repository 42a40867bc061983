"""Recurrent states. A model that has them resumes only at the edge of a page where one was kept."""

from collections import OrderedDict

from msgspec.structs import replace

from tensorfold.lanes.disk_index import DiskIndex
from tensorfold.lanes.job import Job
from tensorfold.lanes.prompt_cache import PageKey
from tensorfold.ranks.step import Part

SLOTS_PER_LANE = 4  # with the prompt cache on: its own, and three kept ones
GRID_ROWS = 4096
HEADER_ROWS = 8  # the end of a prompt, which opens the reply, and which a template may rewrite in the next turn


class StatePool:
    """A slot is a lane's, or kept under the key of the page that it follows, or free."""

    def __init__(self, slots: int, page_rows: int, *, caching: bool, disk: DiskIndex | None = None) -> None:
        self.disk = disk
        self._page_rows, self._caching = page_rows, caching
        self._free = list(reversed(range(slots)))
        self._kept: OrderedDict[PageKey, int] = OrderedDict()  # the next to be evicted first

    def find(self, key: PageKey) -> int | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def can_resume(self, key: PageKey) -> bool:
        return key in self._kept or (self.disk is not None and key in self.disk)

    def seat(self, job: Job, known_rows: int) -> None:
        """`known_rows` are those that it has in common with an earlier sequence, which others may well share."""
        if job.shared_pages:
            self.find(job.keys[job.shared_pages - 1])  # so that it isn't the one evicted
        job.state_slot = self._take()
        if self._caching:
            header = max(0, job.sampling.prompt_length - HEADER_ROWS) // self._page_rows * self._page_rows
            job.keeps = dict.fromkeys(range(GRID_ROWS, len(job.tokens), GRID_ROWS), False) | {
                header: True,
                known_rows: True,
            }

    def vacate(self, job: Job) -> None:
        """The lane's own slot becomes the kept one, so nothing is copied."""
        if 0 < job.settled <= job.target.computed:
            self._keep(job.keys[job.settled // self._page_rows - 1], job.state_slot, is_wanted=True)
        else:
            self._free.append(job.state_slot)

    def fit(self, job: Job, part: Part, *, may_keep: bool) -> Part:
        """Adds to a part of the target's what it needs to say about states."""
        if part.opening is not None:
            job.settled = part.position
            part = replace(part, opening=replace(part.opening, slot=job.state_slot, resumed_slot=job.resumed_slot))
        before, job.settled = job.settled, part.settles(self._page_rows)
        return (
            replace(part, kept_slot=self._take())
            if may_keep and job.settled > before and job.settled in job.keeps
            else part
        )

    def absorb(self, job: Job, part: Part) -> None:
        if part.kept_slot is not None:
            position = part.settles(self._page_rows)
            self._keep(job.keys[position // self._page_rows - 1], part.kept_slot, is_wanted=job.keeps[position])

    def _take(self) -> int:
        return self._free.pop() if self._free else self._kept.popitem(last=False)[1]

    def _keep(self, key: PageKey, slot: int, *, is_wanted: bool) -> None:
        """States on the grid go first, or else one long prompt would evict every conversation's."""
        if not self._caching or self.find(key) is not None:
            self._free.append(slot)
            return
        self._kept[key] = slot
        self._kept.move_to_end(key, last=is_wanted)
        if self.disk is not None:
            self.disk.offer(key, slot)
            self.disk.pages_were_released()
