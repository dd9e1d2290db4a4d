"""all-MiniLM-L6-v2."""

import mlx.core as mx

from . import export
from .layers import Layer, Run, gelu, merge_heads, on_numpy, split_heads

LAYERS, HEADS, HEAD_SIZE, EPSILON = 6, 12, 32, 1e-12
# Metal has no fused attention below a head size of 64, so there the heads are padded with zeros.
HEAD_PADDING = 64 - HEAD_SIZE if mx.metal.is_available() else 0


def convert(path: str) -> export.Stored:
    weights = export.read(path)
    export.join(weights, ["self.query", "self.key", "self.value"], "qkv")
    return weights


def block(layer: Layer, x: mx.array, mask: mx.array) -> mx.array:
    q, k, v = split_heads((layer / "attention.qkv").linear(x), HEADS, 3, HEAD_PADDING)
    y = mx.fast.scaled_dot_product_attention(q, k, v, scale=HEAD_SIZE**-0.5, mask=mask)[..., :HEAD_SIZE]
    x = x + (layer / "attention.output.dense").linear(merge_heads(y))
    x = (layer / "attention.output.LayerNorm").norm(x, EPSILON)
    x = x + (layer / "output.dense").linear(gelu((layer / "intermediate.dense").linear(x)))
    return (layer / "output.LayerNorm").norm(x, EPSILON)


def build(model: Layer) -> Run:
    words, places, kinds = (
        model[f"embeddings.{it}_embeddings.weight"] for it in ("word", "position", "token_type")
    )

    def encode(ids: mx.array, keep: mx.array, kind: mx.array) -> list[mx.array]:
        x = (model / "embeddings.LayerNorm").norm(words[ids] + places[: ids.shape[1]] + kinds[kind], EPSILON)
        mask = (1 - keep[:, None, None, :].astype(x.dtype)) * -1e9
        for n in range(LAYERS):
            x = block(model / "encoder.layer" / n, x, mask)
        return [x]

    return on_numpy(encode, "input_ids", "attention_mask", "token_type_ids")
