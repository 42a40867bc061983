"""Which slots run a rank after a failure, when to give up, and when a lost host is back."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable

from tensorfold.errors import TensorFoldError
from tensorfold.ranks.launchers.interface import Launcher
from tensorfold.ranks.member import Cause, RankLost

log = logging.getLogger(__name__)

MAX_FAILURES_IN_A_ROW, SETTLED_AFTER_S = 6, 60
FIRST_PROBE_S, LAST_PROBE_S = 3, 300  # doubled each time that the same slot is dropped


class GaveUp(TensorFoldError):
    pass


class Roster:
    def __init__(self, launcher: Launcher, ranks: int, on_return: Callable[[], None]) -> None:
        self._launcher, self._ranks, self._on_return = launcher, ranks, on_return
        self._dropped: set[int] = set()
        self._returned: set[int] = set()
        self._drops: Counter[int] = Counter()
        self._failures_in_a_row = 0
        self._ready_since_s: float | None = None
        self._closed = threading.Event()

    @property
    def can_grow(self) -> bool:
        return bool(self._returned)

    @property
    def is_short(self) -> bool:
        return bool(self._dropped)

    def slots_to_start(self) -> list[int]:
        self._ready_since_s = None
        while self._returned:
            self._dropped.discard(self._returned.pop())
        return [slot for slot in range(self._ranks) if slot not in self._dropped]

    def note_ready(self) -> None:
        self._ready_since_s = time.monotonic()

    def note_failure(self, error: TensorFoldError) -> None:
        """Raises GaveUp if starting again looks hopeless."""
        is_starting = self._ready_since_s is None
        # New ranks that can't reach each other would fail the same way again.
        if isinstance(error, RankLost) and is_starting and error.cause in (Cause.HOST, Cause.SILENCE):
            self._drop(error.slot)
            if error.cause is Cause.HOST:
                return  # which is news of the last failure, and not another
        is_soon = self._ready_since_s is None or time.monotonic() - self._ready_since_s <= SETTLED_AFTER_S
        self._failures_in_a_row = self._failures_in_a_row + 1 if is_soon else 0
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            raise GaveUp(
                f"Giving up after {MAX_FAILURES_IN_A_ROW} failures in a row, "
                f"each within {SETTLED_AFTER_S} s of a start. The last: {error}"
            )

    def close(self) -> None:
        self._closed.set()

    def _drop(self, slot: int) -> None:
        self._dropped.add(slot)
        interval_s = min(LAST_PROBE_S, FIRST_PROBE_S * 2 ** self._drops[slot])
        self._drops[slot] += 1
        threading.Thread(target=self._watch, args=(slot, interval_s), name="tensorfold-watch", daemon=True).start()

    def _watch(self, slot: int, interval_s: float) -> None:
        while not self._closed.wait(interval_s):
            with (
                contextlib.suppress(TensorFoldError, OSError),
                contextlib.closing(self._launcher.start(slot)) as process,
            ):
                process.prepare(log.info)
                log.info("%s is back, and rejoins once no request is running", process.host)
                self._returned.add(slot)
                return self._on_return()
