"""ViT-Base with patches of 16."""

import mlx.core as mx

from . import export
from .layers import Layer, Run, attend, gelu, on_numpy, split_heads

LAYERS, HEADS, PATCH, EPSILON = 12, 12, 16, 1e-12
PROJECTION = "vit.embeddings.patch_embeddings.projection"


def convert(path: str) -> export.Stored:
    weights = export.read(path)
    export.join(weights, ["attention.query", "attention.key", "attention.value"], "qkv")
    weights[f"{PROJECTION}.weight"] = export.channels_last(weights[f"{PROJECTION}.weight"])
    return weights


def block(layer: Layer, x: mx.array) -> mx.array:
    qkv = (layer / "attention.qkv").linear((layer / "layernorm_before").norm(x, EPSILON))
    x = x + (layer / "attention.output.dense").linear(attend(*split_heads(qkv, HEADS, 3)))
    hidden = (layer / "intermediate.dense").linear((layer / "layernorm_after").norm(x, EPSILON))
    return x + (layer / "output.dense").linear(gelu(hidden))


def build(model: Layer) -> Run:
    def classify(pixels: mx.array) -> list[mx.array]:
        projection, embeddings = model / PROJECTION, model / "vit.embeddings"
        patches = mx.conv2d(pixels.moveaxis(1, -1), projection["weight"], PATCH) + projection["bias"]
        first = mx.broadcast_to(embeddings["cls_token"], (len(pixels), 1, patches.shape[-1]))
        x = mx.concatenate([first, patches.flatten(1, 2)], 1) + embeddings["position_embeddings"]
        for n in range(LAYERS):
            x = block(model / "vit.encoder.layer" / n, x)
        return [(model / "classifier").linear((model / "vit.layernorm").norm(x[:, 0], EPSILON))]

    return on_numpy(classify, "pixel_values")
