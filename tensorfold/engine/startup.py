"""From settings and newly started ranks to a model that is ready to serve."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tensorfold.backends.interface import PAGE_ROWS
from tensorfold.engine.checking import checked
from tensorfold.engine.intake import Intake
from tensorfold.engine.options import Options
from tensorfold.engine.settings import Settings
from tensorfold.engine.sizing import plan_for
from tensorfold.engine.warm_up import CHUNK_TARGET_S, compile_kernels, time_steps
from tensorfold.errors import RequestError, StartError
from tensorfold.lanes.admission import Lanes
from tensorfold.lanes.drafts.copies import Copies
from tensorfold.lanes.drafts.model import DraftModel
from tensorfold.lanes.drafts.source import DraftSource
from tensorfold.lanes.fill import FillRules
from tensorfold.lanes.memory_plan import MemoryPlan
from tensorfold.lanes.pages import PagePool
from tensorfold.lanes.scheduler import Pace, Scheduler
from tensorfold.lanes.stepper import Stepper
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.config import read_spec
from tensorfold.models.files import read_text
from tensorfold.models.footprint import footprints
from tensorfold.models.generation_config import read_generation_config
from tensorfold.models.hub import find_model
from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.group import RankGroup
from tensorfold.ranks.step import DRAFTER, TARGET, Capacity
from tensorfold.ranks.transports import choose_transport
from tensorfold.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEFAULT_CHUNK_ROWS = {"cpu": (16, 256), "cuda": (512, 2048)}  # the least and the most


@dataclass(frozen=True)
class Serving:
    intake: Intake
    plan: MemoryPlan
    lanes: Lanes
    schedule: Callable[[Stepper], Scheduler]


def bring_up(settings: Settings, group: RankGroup, announce: Callable[[str], None]) -> Serving:
    template = read_text(Path(settings.chat_template).expanduser()) if settings.chat_template else None
    devices = group.survey(settings.device, settings.threads)
    transport = choose_transport(settings.transport, devices)
    if len(devices) > 1:
        log.info("Activations cross by %s, %s", *transport)
    models = [_find(settings.model, settings.revision, announce)]
    folder, spec = Path(models[TARGET].folder), models[TARGET].spec
    tokenizer = Tokenizer(folder, template)
    known_tokens = min(tokenizer.known_tokens, spec.vocab_size)
    defaults, end_tokens = _request_defaults(settings, folder, tokenizer)
    if settings.drafter is not None:
        models.append(_find(settings.drafter, None, announce))
        drafter = models[DRAFTER]
        if drafter.spec.vocab_size < known_tokens or Tokenizer(Path(drafter.folder)).vocabulary != tokenizer.vocabulary:
            raise StartError(
                f"--drafter {settings.drafter} has other tokens than the model. Choose one with the same tokenizer."
            )

    ranks = footprints(
        [(model.spec, Checkpoint.in_folder(Path(model.folder))) for model in models], settings.rank_shares
    )
    plan = plan_for(settings, spec.window, ranks, [device.memory for device in devices])
    if plan.context < (settings.context or spec.window):
        log.warning(
            "The window is cut from %d to %d tokens, which is all that memory holds.", spec.window, plan.context
        )
    if warning := plan.warning():
        log.warning("%s", warning)

    least_chunk_rows, most_chunk_rows = DEFAULT_CHUNK_ROWS[devices[0].backend]
    most_rows = _fill_rules(settings, most_chunk_rows)
    capacity = Capacity(settings.parallel, most_rows.chunk_rows, most_rows.solo_rows, PAGE_ROWS, plan.context)
    pool = PagePool(plan.pages, plan.cache_pages)
    group.join(models, settings.rank_shares, capacity, pool.total, known_tokens, transport.name)
    announce("Loading weights")
    group.load()

    if devices[0].backend == "cuda":
        for model in range(len(models)):
            compile_kernels(group, model, capacity, lambda steps: announce(f"Warming up: {steps}"))
    pace = time_steps(group, TARGET, capacity, least_chunk_rows, lambda steps: announce(f"Warming up: {steps}"))
    row_s = pace.prompt.seconds(most_chunk_rows) / most_chunk_rows
    rules = _fill_rules(settings, max(least_chunk_rows, min(most_chunk_rows, int(CHUNK_TARGET_S / row_s))))
    log.info("Prompts run at about %.0f tokens a second, in chunks of %d", 1 / row_s, rules.chunk_rows)
    drafter_pace: Pace | None = None
    if settings.drafter is not None:
        drafter_pace = time_steps(
            group, DRAFTER, capacity, least_chunk_rows, lambda steps: announce(f"Warming up: the drafter's {steps}")
        )
    lanes = Lanes(capacity, pool)

    def schedule(stepper: Stepper) -> Scheduler:
        sources: list[DraftSource] = [] if settings.no_drafts else [Copies()]
        if drafter_pace is not None:
            sources.append(DraftModel(stepper, drafter_pace.prompt, pool, PAGE_ROWS, rules.chunk_rows))
        return Scheduler(lanes, stepper, rules, pace, sources)

    return Serving(
        Intake(tokenizer, known_tokens, plan.context, PAGE_ROWS, end_tokens, defaults), plan, lanes, schedule
    )


def _find(model: str, revision: str | None, announce: Callable[[str], None]) -> ModelFiles:
    announce(f"Reading {model}")
    folder = find_model(model, revision, lambda folder: (read_spec(folder), read_generation_config(folder)), announce)
    return ModelFiles(str(folder), read_spec(folder))


def _request_defaults(settings: Settings, folder: Path, tokenizer: Tokenizer) -> tuple[Options, frozenset[int]]:
    """The options that requests start from, and the tokens that end a reply."""
    config = read_generation_config(folder)
    try:
        defaults = settings.request_defaults.over(checked(config.request_defaults, Options))
    except RequestError as error:
        raise StartError(f"The checkpoint's generation config is out of range. {error}") from None
    return defaults, config.end_tokens | ({tokenizer.end_token} if tokenizer.end_token is not None else set())


def _fill_rules(settings: Settings, default_chunk_rows: int) -> FillRules:
    chunk_rows = settings.chunk or min(default_chunk_rows, settings.chunk_solo or default_chunk_rows)
    solo_rows = 2 * chunk_rows if settings.chunk_solo is None else settings.chunk_solo or chunk_rows
    return FillRules(chunk_rows, solo_rows, settings.prompt_share)
