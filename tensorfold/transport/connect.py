"""Connects a transport by its name."""

import importlib

from tensorfold._kernels import Exchange
from tensorfold.transport.meeting import Meeting

_MODULES = {"shm": "shm", "tcp": "tcp", "roce": "roce", "gloo": "distributed"}  # each loads only when it is used


def connect(transport: str, meeting: Meeting) -> Exchange:
    exchange: Exchange = importlib.import_module(f"tensorfold.transport.{_MODULES[transport]}").connect(meeting)
    return exchange
