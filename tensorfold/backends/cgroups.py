"""The limits that a container or a systemd slice puts on this process, under cgroup v1 or v2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def cpu_quota_cores(proc: Path = PROC, cgroups: Path = CGROUPS) -> int | None:
    quotas = []
    for group, is_v1 in _groups("cpu", proc, cgroups):
        with contextlib.suppress(OSError, ValueError):  # v2 writes no limit as "max", and v1 as -1
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
            quota_us, period_us = (int(word) for name in names for word in (group / name).read_text().split())
            if quota_us > 0:
                quotas.append(math.ceil(quota_us / period_us))
    return min(quotas, default=None)


def memory_room_bytes(proc: Path = PROC, cgroups: Path = CGROUPS) -> int | None:
    """To the nearest limit. Files in the page cache count as room."""
    rooms = []
    for group, is_v1 in _groups("memory", proc, cgroups):
        with contextlib.suppress(OSError, ValueError, KeyError):
            names = ("limit_in_bytes", "usage_in_bytes") if is_v1 else ("max", "current")
            limit, used = (int((group / f"memory.{name}").read_text()) for name in names)
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            files = sum(int(stat[f"total_{kind}" if is_v1 else kind]) for kind in ("active_file", "inactive_file"))
            rooms.append(max(0, limit - used + files))
    return min(rooms, default=None)


def _groups(controller: str, proc: Path, cgroups: Path) -> Iterator[tuple[Path, bool]]:
    """This process's folder and those above it, since a container may have its own mounted as the top one."""
    with contextlib.suppress(OSError):
        for line in (proc / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if (is_v1 := controller in controllers.split(",")) or not controllers:
                top, own = cgroups / controller if is_v1 else cgroups, Path(name.lstrip("/"))
                yield from ((top / group, is_v1) for group in (own, *own.parents))
