"""Work on a request that can take seconds. A server runs it in a queue for its kind, where it delays no other."""

import contextlib
import enum
from collections.abc import Collection, Iterator
from contextvars import ContextVar


class SlowWork(enum.Enum):
    PDF = enum.auto()
    NEW_GRAMMAR = enum.auto()
    SLOW_GRAMMAR = enum.auto()


class NeedsQueue(Exception):
    """The request is to be prepared again from its start, with `work` allowed."""

    def __init__(self, work: SlowWork) -> None:
        self.work = work


_allowed: ContextVar[Collection[SlowWork]] = ContextVar("allowed", default=frozenset(SlowWork))


@contextlib.contextmanager
def allowing_only(kinds: Collection[SlowWork]) -> Iterator[None]:
    token = _allowed.set(kinds)
    try:
        yield
    finally:
        _allowed.reset(token)


def is_allowed(work: SlowWork) -> bool:
    return work in _allowed.get()


def require_allowed(work: SlowWork) -> None:
    if not is_allowed(work):
        raise NeedsQueue(work)
