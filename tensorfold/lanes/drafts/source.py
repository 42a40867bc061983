"""What the depth rule asks of a source of drafts."""

from typing import Protocol

from tensorfold.lanes.job import Job
from tensorfold.ranks.step import VERIFY_ROWS

MAX_DEPTH = VERIFY_ROWS - 1


class DraftSource(Protocol):
    def offer(self, job: Job) -> int:
        """How many drafts it could give the job now."""

    def depth_cost_s(self, streams: int) -> float:
        """The time to draft one more token for this many streams at once."""

    def start_cost_s(self, job: Job) -> float:
        """The time to catch up with the job, before any draft."""

    def draft(self, depths: dict[Job, int]) -> dict[Job, list[int]]:
        """Up to so many drafts for each job. Their rows have pages."""

    def follow(self, advances: dict[Job, int]) -> None:
        """Hears that these jobs' prompts have advanced by so many rows."""
