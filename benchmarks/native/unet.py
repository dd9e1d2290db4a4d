"""Stable Diffusion 1.5's UNet, in float16."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import onnx
from onnx import numpy_helper

from . import export
from .layers import Layer, Run, merge_heads, on_numpy, split_heads

LEVELS, HEADS, GROUPS, FREQUENCIES = 4, 8, 32, 160
# Metal fuses attention only for some head sizes, so there the heads are padded with zeros.
HEAD_PADDING = {40: 24} if mx.metal.is_available() else {}


def convert(path: str) -> export.Stored:
    """The export folds some weights into constants without a name, so those are named after their nodes."""
    graph = onnx.load(path).graph
    weights = {it.name: numpy_helper.to_array(it) for it in graph.initializer}
    for node in graph.node:
        if (
            node.op_type in ("MatMul", "Mul", "Add")
            and node.input[1].startswith("onnx::")
            and node.input[1] in weights
        ):
            *modules, _ = node.name.strip("/").split("/")
            name = ".".join(modules)
            stored = weights.pop(node.input[1])
            part = "bias" if node.op_type == "Add" else "weight"
            weights[f"{name}.{part}"] = stored.T if node.op_type == "MatMul" else stored.ravel()
    for name in [it.removesuffix("to_q.weight") for it in weights if it.endswith("to_q.weight")]:
        parts = "qkv" if name.endswith("attn1.") else "kv"
        weights[f"{name}joined"] = np.concatenate([weights.pop(f"{name}to_{it}.weight") for it in parts])
    return {name: export.channels_last(it) if it.ndim == 4 else it for name, it in weights.items()}


def conv(layer: Layer, x: mx.array, stride: int = 1) -> mx.array:
    if layer["weight"].shape[1] == 1:
        return mx.addmm(layer["bias"], x, layer["weight"][:, 0, 0].T)
    return mx.conv2d(x, layer["weight"], stride, 1) + layer["bias"]


def group_norm(layer: Layer, x: mx.array, epsilon: float = 1e-5) -> mx.array:
    """As `mlx.nn.GroupNorm` does it."""
    groups = x.reshape(len(x), -1, GROUPS, x.shape[-1] // GROUPS).swapaxes(1, 2)
    normalized = mx.fast.layer_norm(groups.flatten(2), None, None, epsilon).reshape(groups.shape)
    return normalized.swapaxes(1, 2).reshape(x.shape) * layer["weight"] + layer["bias"]


def residual(layer: Layer, x: mx.array, time: mx.array) -> mx.array:
    y = conv(layer / "conv1", nn.silu(group_norm(layer / "norm1", x)))
    y = y + (layer / "time_emb_proj").linear(time)[:, None, None]
    y = conv(layer / "conv2", nn.silu(group_norm(layer / "norm2", y)))
    return y + (x if x.shape == y.shape else conv(layer / "conv_shortcut", x))


def attention(layer: Layer, x: mx.array, text: mx.array | None = None) -> mx.array:
    head = x.shape[-1] // HEADS
    padding = HEAD_PADDING.get(head, 0)
    if text is None:
        q, k, v = split_heads(x @ layer["joined"].T, HEADS, 3, padding)
    else:
        [q] = split_heads(x @ layer["to_q.weight"].T, HEADS, 1, padding)
        k, v = split_heads(text @ layer["joined"].T, HEADS, 2, padding)
    y = mx.fast.scaled_dot_product_attention(q, k, v, scale=head**-0.5)[..., :head]
    return (layer / "to_out.0").linear(merge_heads(y))


def transformer(layer: Layer, image: mx.array, text: mx.array) -> mx.array:
    block = layer / "transformer_blocks.0"
    x = conv(layer / "proj_in", group_norm(layer / "norm", image, 1e-6)).flatten(1, 2)
    x = x + attention(block / "attn1", (block / "norm1").norm(x, 1e-5))
    x = x + attention(block / "attn2", (block / "norm2").norm(x, 1e-5), text)
    values, gates = mx.split((block / "ff.net.0.proj").linear((block / "norm3").norm(x, 1e-5)), 2, -1)
    x = x + (block / "ff.net.2").linear(values * nn.gelu(gates))
    return image + conv(layer / "proj_out", x.reshape(image.shape))


def build(model: Layer) -> Run:
    frequencies = mx.exp(mx.arange(FREQUENCIES) * (-math.log(1e4) / FREQUENCIES))

    def predict(sample: mx.array, step: mx.array, text: mx.array) -> list[mx.array]:
        angles = step[:, None] * frequencies
        time = mx.concatenate([mx.cos(angles), mx.sin(angles)], 1).astype(sample.dtype)
        for name in "linear_1", "linear_2":
            time = nn.silu((model / "time_embedding" / name).linear(time))

        def stage(block: Layer, n: int, x: mx.array, attends: bool) -> mx.array:
            x = residual(block / "resnets" / n, x, time)
            return transformer(block / "attentions" / n, x, text) if attends else x

        skips = [conv(model / "conv_in", sample.moveaxis(1, -1))]
        for level in range(LEVELS):
            block, is_deepest = model / "down_blocks" / level, level == LEVELS - 1
            for n in range(2):
                skips.append(stage(block, n, skips[-1], not is_deepest))
            if not is_deepest:
                skips.append(conv(block / "downsamplers.0.conv", skips[-1], 2))
        x = stage(model / "mid_block", 1, stage(model / "mid_block", 0, skips[-1], True), False)
        for level in range(LEVELS):
            block = model / "up_blocks" / level
            for n in range(3):
                x = stage(block, n, mx.concatenate([x, skips.pop()], -1), level > 0)
            if level < LEVELS - 1:
                x = conv(block / "upsamplers.0.conv", nn.Upsample(2)(x))
        return [conv(model / "conv_out", nn.silu(group_norm(model / "conv_norm_out", x))).moveaxis(-1, 1)]

    return on_numpy(predict, "sample", "timestep", "encoder_hidden_states")
