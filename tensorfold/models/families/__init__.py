"""The families that we serve. docs/families.md says how to add one."""

from msgspec.structs import replace

from tensorfold.errors import StartError
from tensorfold.models import formats
from tensorfold.models.checkpoint import VISION_PREFIXES, Checkpoint
from tensorfold.models.decoder import Decoder, DraftHeadNames
from tensorfold.models.families import glm4_moe, glm5_next, llama, qwen3_5
from tensorfold.models.shard import Shard, root_of
from tensorfold.models.spec import ModelSpec

FAMILIES = {  # by config.json's model_type, less any "_text"
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": llama.QWEN3_MOE,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm5_next": glm5_next.GLM5_NEXT,
}

_RECOMPUTED_SUFFIX = "rotary_emb.inv_freq"  # saved by older tools, and ignored by transformers too


def load_model(shard: Shard) -> Decoder:
    family, head = FAMILIES[shard.spec.family], _draft_head_names(shard.spec, shard.checkpoint)
    shard.norm_offset = family.norm_offset(shard)
    model = Decoder(shard, family.block, head)
    skipped = (*VISION_PREFIXES, *([f"{head.prefix}."] if head else []))
    if unused := [
        name
        for name in shard.checkpoint.unused_names
        if not name.startswith(skipped) and not name.endswith((_RECOMPUTED_SUFFIX, *formats.UNUSED_SUFFIXES))
    ]:
        raise StartError(
            f"The checkpoint holds {min(unused)}, which config.json does not call for. Check that they belong together."
        )
    return model


def with_draft_head(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """If the checkpoint has one. Its config can't say: converters drop the head and leave the config alone."""
    head = _draft_head_names(spec, checkpoint)
    return replace(spec, draft_head=head is not None)


def _draft_head_names(spec: ModelSpec, checkpoint: Checkpoint) -> DraftHeadNames | None:
    name_head = FAMILIES[spec.family].draft_head
    head = name_head(root_of(checkpoint), spec.layers) if name_head else None
    return head if head and formats.has_matrix(checkpoint, head.prefix + head.projection) else None
