"""Where other threads leave work for the round loop."""

import contextlib
import os
import threading
import weakref

from tensorfold.engine.generation import Generation
from tensorfold.engine.quarantine import Quarantine
from tensorfold.errors import QueueFullError, UnavailableError

MAX_CHOICES_IN_FLIGHT = 2048


class Inbox:
    def __init__(self) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable while there is news
        weakref.finalize(self, os.close, self.wake_fd)
        # Reentrant, since an abandoned stream cancels itself from the garbage collector.
        self._lock = threading.RLock()
        self._in_flight: dict[Generation, None] = {}  # in order of arrival
        self._news: list[tuple[Generation, bool]] = []
        self.quarantine = Quarantine()
        self.closed_because: str | None = None

    def submit(self, generation: Generation) -> None:
        self.quarantine.check(generation)
        with self._lock:
            if self.closed_because is not None:
                raise UnavailableError(self.closed_because)
            if sum(len(other.choices) for other in (*self._in_flight, generation)) > MAX_CHOICES_IN_FLIGHT:
                raise QueueFullError(f"The queue is full, at {MAX_CHOICES_IN_FLIGHT} choices. Try again shortly.")
            self._in_flight[generation] = None
            self._post(generation, wanted=True)

    def cancel(self, generation: Generation) -> None:
        with self._lock:
            if self.retire(generation):
                self._post(generation, wanted=False)

    def retire(self, generation: Generation) -> bool:
        """Stops counting a generation. Returns whether it was in flight."""
        with self._lock:
            return self._in_flight.pop(generation, False) is None

    def in_flight(self) -> list[Generation]:
        with self._lock:
            return list(self._in_flight)

    def take_news(self) -> list[tuple[Generation, bool]]:
        """Each arrival (True) and cancellation (False) since the last call, in order."""
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self.wake_fd)
            news, self._news = self._news, []
            return news

    def wake(self) -> None:
        os.eventfd_write(self.wake_fd, 1)

    def close(self, reason: str) -> None:
        """Refuses new work, and tells everyone who is waiting why. The first reason stands."""
        with self._lock:
            self.closed_because = self.closed_because or reason
            abandoned, self._in_flight = self._in_flight, {}
            self.wake()
        for generation in abandoned:
            generation.deliver(UnavailableError(self.closed_because))

    def _post(self, generation: Generation, *, wanted: bool) -> None:
        self.wake()
        self._news.append((generation, wanted))
