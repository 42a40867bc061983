"""The leader's life: one thread brings the ranks up, runs the rounds, and takes the ranks down."""

import logging
import os
import threading
import time
from typing import Any

from tensorfold.engine.generation import Generation
from tensorfold.engine.inbox import Inbox
from tensorfold.engine.metrics import Metrics
from tensorfold.engine.rounds import Rounds
from tensorfold.engine.settings import Settings
from tensorfold.engine.startup import Serving, bring_up
from tensorfold.errors import StartError, TensorFoldError, UnavailableError
from tensorfold.lanes.pages import PagePool
from tensorfold.ranks.group import RankGroup

log = logging.getLogger(__name__)

STOP_WAIT_S = 2


class Leader:
    """Starts in the background. Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self.model_name = settings.name or settings.model
        self.started_at = int(time.time())
        self.inbox = Inbox()
        self.metrics = Metrics()
        self.failure: str | None = None  # why it ended, unless it was closed
        self.ended = threading.Event()
        self._pid = os.getpid()
        self._activity = "Starting the ranks"
        self._serving: Serving | None = None
        self._start_is_over = threading.Event()
        self._group = RankGroup(len(settings.rank_shares))
        threading.Thread(target=self._live, args=(settings,), name="tensorfold-rounds", daemon=True).start()

    def wait_until_ready(self) -> Serving:
        self._start_is_over.wait()
        if self._serving is None:
            raise StartError(self.failure or self.inbox.closed_because)
        return self._serving

    def serving(self) -> Serving:
        """Raises UnavailableError, with the reason, unless a request would be served now."""
        if os.getpid() != self._pid:
            raise UnavailableError("An Engine serves only the process that made it, and this is a fork.")
        if self._serving is None or self.inbox.closed_because is not None:
            raise UnavailableError(self.inbox.closed_because or f"Not ready yet. {self._activity}.")
        return self._serving

    def close(self) -> None:
        if os.getpid() != self._pid:
            return  # a fork's exit must leave its parent's ranks alone
        self.inbox.close("The server is stopping.")
        self._group.kill()  # which also ends a step in progress
        self.ended.wait(STOP_WAIT_S)

    def status(self) -> dict[str, Any]:
        serving = self._serving
        pool = serving.lanes.pool if serving else PagePool(0, None)
        return {
            "model": self.model_name,
            "state": "stopped" if self.inbox.closed_because else "ready" if serving else "starting",
            "max_model_len": serving.plan.context if serving else None,
            "ranks": [
                {
                    "rank": rank,
                    "host": member.process.host,
                    "pid": member.process.pid,
                    "device": member.device and member.device.backend,
                    "transport": self._group.transport,
                    "state": member.state,
                    "kernels": member.device and member.device.name,
                    "threads": member.threads,
                    "weight_bytes": member.weight_bytes,
                }
                for rank, member in enumerate(self._group.members)
            ],
            "pages": {"total": pool.total, "free": pool.free, "cached": pool.cached, "live": pool.live},
            "requests": [_request_status(generation) for generation in self.inbox.in_flight()],
        }

    def _announce(self, activity: str) -> None:
        """Also where a start that is no longer wanted unwinds, such as from within a download."""
        if self.inbox.closed_because is not None:
            raise UnavailableError(self.inbox.closed_because)
        if activity != self._activity:
            self._activity = activity
            log.info("%s", activity)

    def _live(self, settings: Settings) -> None:
        try:
            self._serving = bring_up(settings, self._group, self._announce)
            self.metrics.watch(self._serving.lanes, settings.parallel)
            self._start_is_over.set()
            Rounds(self._group, self._serving.schedule, self.inbox, self.metrics).run()
        except Exception as error:
            if self.inbox.closed_because is None:
                if not isinstance(error, TensorFoldError | OSError):
                    log.exception("The leader hit a bug")
                self.failure = str(error)
        finally:
            self.inbox.close(f"The server has stopped: {self.failure}")
            self._group.close()
            self._start_is_over.set()
            self.ended.set()


def _request_status(generation: Generation) -> dict[str, Any]:
    return {
        "id": generation.id,
        "state": "running" if any(choice.job.lane is not None for choice in generation.choices) else "queued",
        "prompt_tokens": generation.prompt_tokens,
        "cached_tokens": generation.cached_tokens,
        "completion_tokens": generation.completion_tokens,
        "age_s": round(time.monotonic() - generation.arrived_s, 3),
    }
