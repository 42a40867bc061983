"""The specs of the model and the drafter, as the settings would have them. `launch` and `plan` share this."""

from pathlib import Path

from msgspec.structs import replace

from tensorfold.engine.settings import Settings
from tensorfold.errors import StartError
from tensorfold.models.checkpoint import Checkpoint
from tensorfold.models.config import read_spec
from tensorfold.models.families import with_draft_head
from tensorfold.models.spec import ModelSpec


def spec_for(settings: Settings, folder: Path, checkpoint: Checkpoint, *, is_drafter: bool) -> ModelSpec:
    spec = replace(
        read_spec(folder, settings.context), quantize=settings.quantize, fp8_cache=settings.kv_dtype == "fp8"
    )
    if is_drafter and spec.delta_rule:
        raise StartError(
            f"--drafter {settings.drafter} has recurrent layers, which a drafter can't. "
            "Leave it out, and the model's own draft head is used if it has one."
        )
    return spec if settings.no_drafts or settings.drafter else with_draft_head(spec, checkpoint)


def stretch_warning(spec: ModelSpec) -> str | None:
    if spec.own_window is None:
        return None
    return (
        f"--context is past the model's own window of {spec.own_window:,} tokens, so YaRN stretches it. "
        "That changes the answers to short prompts too."
    )
