"""MiniLM written by hand in MLX, as an expert would: compiled, with one QKV product and fused kernels."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np
import onnx
from onnx import numpy_helper

LAYERS, HEADS, HEAD_SIZE, EPSILON = 6, 12, 32, 1e-12
# Metal has no fused attention below a head size of 64, so there the heads are padded with zeros.
HEAD_PADDING = 64 - HEAD_SIZE if mx.metal.is_available() else 0

Pair = tuple[mx.array, mx.array]


def read_weights(path: str) -> dict[str, np.ndarray]:
    """The export names each bias and not its matrix, so a matrix is named after the bias that follows it."""
    graph = onnx.load(path).graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    matrices = {node.output[0]: node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for node in graph.node:
        if node.op_type == "Add" and node.input[0].endswith(".bias") and node.input[1] in matrices:
            weights[node.input[0].replace(".bias", ".weight")] = weights[matrices[node.input[1]]].T
    return weights


def linear(x: mx.array, layer: Pair) -> mx.array:
    return mx.addmm(layer[1], x, layer[0].T)


def attend(qkv: mx.array, mask: mx.array) -> mx.array:
    batch, length, _ = qkv.shape
    heads = qkv.reshape(batch, length, 3 * HEADS, HEAD_SIZE)
    if HEAD_PADDING:
        heads = mx.pad(heads, [(0, 0), (0, 0), (0, 0), (0, HEAD_PADDING)])
    q, k, v = mx.split(heads.swapaxes(1, 2), 3, axis=1)
    y = mx.fast.scaled_dot_product_attention(q, k, v, scale=HEAD_SIZE**-0.5, mask=mask)
    return y[..., :HEAD_SIZE].swapaxes(1, 2).reshape(batch, length, -1)


def load(path: str) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    weights = read_weights(path)

    def joined(*names: str) -> mx.array:
        # Passing through a kernel leaves the weights where the device keeps its own results.
        return mx.array(np.concatenate([weights[name] for name in names])) * 1

    def pair(*names: str) -> Pair:
        return joined(*(f"{name}.weight" for name in names)), joined(*(f"{name}.bias" for name in names))

    def layer(at: str) -> list[Pair]:
        qkv = pair(*(f"{at}.attention.self.{part}" for part in ("query", "key", "value")))
        rest = ["attention.output.dense", "attention.output.LayerNorm", "intermediate.dense"]
        return [qkv, *(pair(f"{at}.{part}") for part in [*rest, "output.dense", "output.LayerNorm"])]

    words, places, kinds = (
        joined(f"embeddings.{it}_embeddings.weight") for it in ("word", "position", "token_type")
    )
    first_norm, layers = pair("embeddings.LayerNorm"), [layer(f"encoder.layer.{n}") for n in range(LAYERS)]
    mx.eval(words, places, kinds, first_norm, layers)

    @mx.compile
    def encode(ids: mx.array, keep: mx.array, kind: mx.array) -> mx.array:
        x = mx.fast.layer_norm(words[ids] + places[: ids.shape[1]] + kinds[kind], *first_norm, EPSILON)
        mask = (1 - keep[:, None, None, :].astype(x.dtype)) * -1e9
        for qkv, out, attention_norm, up, down, output_norm in layers:
            x = mx.fast.layer_norm(x + linear(attend(linear(x, qkv), mask), out), *attention_norm, EPSILON)
            hidden = linear(x, up)
            hidden = hidden * (1 + mx.erf(hidden * 2**-0.5)) * 0.5
            x = mx.fast.layer_norm(x + linear(hidden, down), *output_norm, EPSILON)
        return x

    def run(feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        inputs = (mx.array(feed[name]) for name in ("input_ids", "attention_mask", "token_type_ids"))
        return [np.array(encode(*inputs))]

    return run
