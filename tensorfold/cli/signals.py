"""SIGINT and SIGTERM, as events that the main thread waits for.

A handler that raised could do so anywhere, even in the code that handles the last signal, and in a finalizer its
exception would be lost. Nor does a handler wake the main thread if the kernel picks another. The wakeup pipe does.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_NO_SIGNAL = b"\0"


class StopSignals:
    """Only the main thread may use it."""

    def __init__(self) -> None:
        self._arrivals, self._wake_fd = os.pipe()
        os.set_blocking(self._wake_fd, False)
        signal.set_wakeup_fd(self._wake_fd, warn_on_full_buffer=False)
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda number, frame: None)

    def run_until_signal(self, task: Callable[[], object]) -> signal.Signals | None:
        """Runs `task` in a thread, and waits for its end or for the next signal, which may have come already.

        Returns the signal, and leaves the task running. Otherwise it raises whatever the task did.
        """
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                outcome.set_result(task())
            except BaseException as error:
                outcome.set_exception(error)
            os.write(self._wake_fd, _NO_SIGNAL)

        threading.Thread(target=run, name="tensorfold-launch", daemon=True).start()
        while (number := os.read(self._arrivals, 1)[0]) not in _STOP_SIGNALS:
            if outcome.done():
                outcome.result()
                return None
        return signal.Signals(number)


@functools.cache
def stop_signals() -> StopSignals:
    """The first call takes them over, for the rest of the process."""
    return StopSignals()
