"""The encoder of whisper-tiny."""

import mlx.core as mx

from . import export
from .layers import Layer, Run, attend, gelu, on_numpy, split_heads

LAYERS, HEADS, EPSILON = 4, 6, 1e-5


def convert(path: str) -> export.Stored:
    weights = export.read(path)
    export.join(weights, [f"self_attn.{it}_proj" for it in "qkv"], "qkv")
    return weights | {f"conv{n}.weight": export.channels_last(weights[f"conv{n}.weight"]) for n in (1, 2)}


def self_attention_heads(layer: Layer, x: mx.array) -> list[mx.array]:
    return split_heads((layer / "qkv").linear((layer / "self_attn_layer_norm").norm(x, EPSILON)), HEADS, 3)


def feed_forward(layer: Layer, x: mx.array) -> mx.array:
    return x + (layer / "fc2").linear(
        gelu((layer / "fc1").linear((layer / "final_layer_norm").norm(x, EPSILON)))
    )


def encode(model: Layer, features: mx.array) -> mx.array:
    x = features.swapaxes(1, 2)
    for n in (1, 2):
        x = gelu(mx.conv1d(x, model[f"conv{n}.weight"], stride=n, padding=1) + model[f"conv{n}.bias"])
    x = x + model["embed_positions.weight"]
    for layer in (model / "layers" / n for n in range(LAYERS)):
        x = feed_forward(
            layer, x + (layer / "self_attn.out_proj").linear(attend(*self_attention_heads(layer, x)))
        )
    return (model / "layer_norm").norm(x, EPSILON)


def build(model: Layer) -> Run:
    return on_numpy(lambda features: [encode(model, features)], "input_features")
