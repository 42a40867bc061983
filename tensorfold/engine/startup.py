"""From settings and newly started ranks to a model that is ready to serve."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorfold.backends.cpu.backend import PAGE_ROWS
from tensorfold.backends.cpu.memory import available_bytes
from tensorfold.backends.sampling import Sampling
from tensorfold.engine.checking import checked
from tensorfold.engine.intake import Intake
from tensorfold.engine.options import Options
from tensorfold.engine.settings import Settings
from tensorfold.errors import RequestError, StartError
from tensorfold.lanes.memory_plan import GIB, MemoryPlan, plan_memory
from tensorfold.lanes.scheduler import Scheduler
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.config import read_spec
from tensorfold.models.generation_config import read_generation_config
from tensorfold.models.hub import find_model
from tensorfold.ranks.group import RankGroup
from tensorfold.ranks.step import Capacity, Opening, Part
from tensorfold.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

RESERVED_SHARE = 0.2  # of free memory, for step buffers, the leader and the rest of the host
CHUNK_TARGET_S = 0.25  # about what a prompt's chunk adds to the gap between a stream's tokens
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 16, 256
WARM_UP_ROWS = 48


@dataclass(frozen=True)
class Serving:
    intake: Intake
    scheduler: Scheduler
    plan: MemoryPlan


def bring_up(settings: Settings, group: RankGroup, announce: Callable[[str], None]) -> Serving:
    announce(f"Reading {settings.model}")
    folder = find_model(settings.model, settings.revision, vet=read_spec)
    spec = read_spec(folder)
    generation_config = read_generation_config(folder)
    try:
        defaults = settings.request_defaults.over(checked(generation_config.request_defaults, Options))
    except RequestError as error:
        raise StartError(f"The checkpoint's generation config is out of range. {error}") from None
    if (settings.context or 0) > spec.window:
        raise StartError(
            f"--context is {settings.context:,}, past the model's window of {spec.window:,} tokens. Lower it."
        )
    tokenizer = Tokenizer(folder, Path(settings.chat_template).expanduser() if settings.chat_template else None)
    known_tokens = min(tokenizer.known_tokens, spec.vocab_size)
    _require_weights_fit(folder)

    most_chunk_rows = settings.chunk or MAX_CHUNK_ROWS
    step_rows = max(most_chunk_rows + settings.parallel, settings.chunk_solo or 2 * most_chunk_rows)
    capacity = Capacity(settings.parallel, step_rows, PAGE_ROWS, settings.context or spec.window)
    group.join(folder, spec, settings.rank_shares, capacity, known_tokens, settings.threads)
    announce("Loading weights")
    group.load()
    for member in group.members:
        threads = f"{member.threads} {'thread' if member.threads == 1 else 'threads'}"
        log.info(
            "%s holds %.0f MiB of weights (%s, %s)",
            member.process.name,
            member.weight_bytes / 2**20,
            member.kernels,
            threads,
        )

    plan = _plan(settings, group, capacity)
    group.allocate(plan.pages)
    row_s = _warm_up(group, capacity, min(WARM_UP_ROWS, plan.window, step_rows), announce)
    chunk_rows = settings.chunk or max(MIN_CHUNK_ROWS, min(MAX_CHUNK_ROWS, int(CHUNK_TARGET_S / row_s)))
    log.info("Prompts run at about %.0f tokens a second, in chunks of %d", 1 / row_s, chunk_rows)

    end_tokens = generation_config.end_tokens | ({tokenizer.end_token} if tokenizer.end_token is not None else set())
    return Serving(
        Intake(tokenizer, known_tokens, plan.window, end_tokens, defaults),
        Scheduler(capacity, plan.pages, chunk_rows, settings.chunk_solo or 2 * chunk_rows),
        plan,
    )


def _require_weights_fit(folder: Path) -> None:
    weight_bytes, free_bytes = sum(path.stat().st_size for path in Checkpoint(folder).files), available_bytes()
    if weight_bytes > free_bytes:
        raise StartError(
            f"The weights take {weight_bytes / GIB:.1f} GiB and this host has {free_bytes / GIB:.1f} GiB free. "
            "Free some memory or choose a smaller model."
        )


def _plan(settings: Settings, group: RankGroup, capacity: Capacity) -> MemoryPlan:
    page_bytes = [member.page_bytes for member in group.members]
    if settings.memory_gib is not None:
        room_bytes = int(settings.memory_gib * GIB)
    else:  # the ranks share one host, each in proportion to the size of its pages
        room_bytes = int(available_bytes() * (1 - RESERVED_SHARE) * max(page_bytes) / sum(page_bytes))
    plan = plan_memory(
        room_bytes,
        max(page_bytes),
        capacity.page_rows,
        capacity.window,
        capacity.lanes,
        may_cut_window=settings.context is None,
    )
    if plan.window < capacity.window:
        log.warning(
            "The window is cut from %d to %d tokens, which is all that memory holds", capacity.window, plan.window
        )
    return plan


def _warm_up(group: RankGroup, capacity: Capacity, prompt_rows: int, announce: Callable[[str], None]) -> float:
    """Runs each kind of step, and returns the seconds that a prompt row takes."""

    def time_step(rows: int) -> float:
        pages = list(range(capacity.pages_for(rows)))
        started_s = time.monotonic()
        group.start_step([Part(0, 0, [0] * rows, pages, Opening(Sampling(logprobs=0)), drawn_rows=1)])
        group.finish_step()
        return time.monotonic() - started_s

    announce("Warming up: a decode step")
    time_step(1)
    announce("Warming up: a prompt step")
    return min(time_step(prompt_rows) for _ in range(2)) / prompt_rows
