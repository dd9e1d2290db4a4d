"""ResNet-50, with its batch norms folded into the convolutions."""

import itertools

import mlx.core as mx
import mlx.nn as nn
import onnx

from . import export
from .layers import Layer, Run, on_numpy

BLOCKS = [3, 4, 6, 3]


def convert(path: str) -> export.Stored:
    """The convolutions are numbered in the order of their use."""
    weights = export.read(path)
    for n, node in enumerate(it for it in onnx.load(path).graph.node if it.op_type == "Conv"):
        weights[f"{n}.weight"] = export.channels_last(weights.pop(node.input[1]))
        weights[f"{n}.bias"] = weights.pop(node.input[2])
    return weights


def build(model: Layer) -> Run:
    def classify(pixels: mx.array) -> list[mx.array]:
        numbers = itertools.count()

        def conv(x: mx.array, stride: int = 1) -> mx.array:
            layer = model / next(numbers)
            return mx.conv2d(x, layer["weight"], stride, layer["weight"].shape[1] // 2) + layer["bias"]

        def relu(x: mx.array) -> mx.array:
            return mx.maximum(x, 0)

        x = nn.MaxPool2d(3, 2, 1)(relu(conv(pixels.moveaxis(1, -1), 2)))
        for stage, blocks in enumerate(BLOCKS):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                y = conv(relu(conv(relu(conv(x)), stride)))
                x = relu(y + (x if block else conv(x, stride)))
        return [(model / "classifier.1").linear(x.mean((1, 2)))]

    return on_numpy(classify, "pixel_values")
