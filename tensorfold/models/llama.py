"""Llama's model, which Mistral, Qwen2 and Qwen3 share. They differ only in what their specs turn on."""

from tensorfold.backends.interface import Batch, Rows
from tensorfold.models.layers import Attention, GatedMlp, RmsNorm, Shard

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


class _Block:
    def __init__(self, shard: Shard, layer: int) -> None:
        name, windows = f"model.layers.{layer}", shard.spec.sliding_windows
        self.attention_norm = RmsNorm(shard, f"{name}.input_layernorm")
        self.attention = Attention(shard, f"{name}.self_attn", windows[layer] if windows else None)
        self.mlp_norm = RmsNorm(shard, f"{name}.post_attention_layernorm")
        self.mlp = GatedMlp(shard, f"{name}.mlp")


class Llama:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._blocks = [_Block(shard, layer) for layer in range(shard.spec.layers)]
        self._norm = RmsNorm(shard, "model.norm")
        self.caches = [block.attention for block in self._blocks]

        # A tied checkpoint may store either matrix. If it stores both, transformers uses both.
        stored = [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in shard.checkpoint]
        if shard.spec.tied_embedding and len(stored) == 1:
            self._embedding = self._head = shard.token_matrix(stored[0])
        else:
            self._head, self._embedding = shard.token_matrix(HEAD), shard.token_matrix(EMBEDDING)

    def body(self, batch: Batch) -> Rows:
        backend, rope = self._shard.backend, self._shard.spec.rope
        angles = backend.rope_angles(batch.positions, rope.frequencies, rope.scale)
        residual = backend.embed(batch.tokens, self._embedding, self._shard.layout.vocabulary)
        for block in self._blocks:
            backend.add_into(residual, block.attention(block.attention_norm(residual), angles, batch))
            backend.add_into(residual, block.mlp(block.mlp_norm(residual)))
        return residual

    def head(self, hidden: Rows) -> Rows:
        return self._shard.backend.logits(self._norm(hidden), self._head)
