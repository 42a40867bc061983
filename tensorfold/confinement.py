"""Limits for a child process that works on a user's input."""

import os
import resource


def confine_this_process(*, cpu_s: int, memory_bytes: int, niceness: int) -> None:
    """Limits that are lower already stay so."""
    os.nice(niceness)
    limits = {resource.RLIMIT_CPU: cpu_s, resource.RLIMIT_DATA: memory_bytes, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        if not 0 <= resource.getrlimit(kind)[0] < limit:
            resource.setrlimit(kind, (limit, limit))
