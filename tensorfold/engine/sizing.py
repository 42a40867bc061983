"""What a model takes on each rank, and the memory plan that follows. `launch` and `plan` share this."""

from collections.abc import Sequence

from tensorfold.backends.cpu.backend import PAGE_ROWS
from tensorfold.engine.settings import Settings
from tensorfold.errors import StartError
from tensorfold.lanes.memory_plan import GIB, MemoryPlan, plan_memory
from tensorfold.models.footprint import Footprint

RESERVED_SHARE = 0.2  # of what the weights leave, for step buffers, the leader and the rest of the host


def plan_for(
    settings: Settings, window: int, ranks: Sequence[Footprint], free_bytes: int | None, *, one_host: bool
) -> MemoryPlan:
    """`free_bytes` is before any weights load: all ranks share it on one host, or else each has that much."""
    if (settings.context or 0) > window:
        raise StartError(f"--context is {settings.context:,}, past the model's window of {window:,} tokens. Lower it.")
    page_bytes = max(rank.page_bytes for rank in ranks)
    measured_bytes = 0 if free_bytes is None else int(_pages_that_fit(ranks, free_bytes, one_host) * page_bytes)
    if free_bytes is not None and (settings.memory_gib or 0) * GIB * (1 - RESERVED_SHARE) > measured_bytes:
        raise StartError(
            f"--memory-gib is {settings.memory_gib:g}, more than the weights leave free. "
            f"Lower --memory-gib to {measured_bytes / GIB:.3g}, or leave it out."
        )
    return plan_memory(
        measured_bytes if settings.memory_gib is None else int(settings.memory_gib * GIB),
        context=settings.context or window,
        lanes=settings.parallel,
        page_rows=PAGE_ROWS,
        page_bytes=page_bytes,
        asked_cache_bytes=settings.asked_cache_bytes,
        may_cut_context=settings.context is None,
    )


def _pages_that_fit(ranks: Sequence[Footprint], free_bytes: int, one_host: bool) -> float:
    loads = [sum(ranks, Footprint())] if one_host else ranks
    if (weight_bytes := max(load.weight_bytes for load in loads)) > free_bytes:
        raise StartError(
            f"The weights take {weight_bytes / GIB:.2f} GiB {'on this host' if one_host else 'on the largest rank'}, "
            f"and {free_bytes / GIB:.2f} GiB is free. Choose a smaller model, or find more memory."
        )
    return min(
        (free_bytes - load.weight_bytes) * (1 - RESERVED_SHARE) / load.page_bytes for load in loads if load.page_bytes
    )
