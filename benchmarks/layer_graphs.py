"""Single layers of the kinds that real models are made of, each with its inputs."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Feed = dict[str, np.ndarray]
Work = tuple[onnx.ModelProto, Feed]
rng = np.random.default_rng(0)


def noise(*shape: int, scale: float = 1.0) -> np.ndarray:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def model_of(nodes: list[onnx.NodeProto], feed: Feed, weights: Feed, kind: int = TensorProto.FLOAT) -> Work:
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for k, v in feed.items()
    ]
    output = helper.make_tensor_value_info("y", kind, None)
    graph = helper.make_graph(
        nodes, "work", inputs, [output], [numpy_helper.from_array(v, k) for k, v in weights.items()]
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def single(
    op: str, feed: Feed, weights: Feed, kind: int = TensorProto.FLOAT, also: int = 0, **attributes
) -> Work:
    domain, _, op = op.rpartition(".")
    outputs = ["y", *(f"unused{k}" for k in range(also))]
    return model_of(
        [helper.make_node(op, [*feed, *weights], outputs, domain=domain, **attributes)], feed, weights, kind
    )


def recurrent(op: str, gates: int, steps: int, batch: int, width: int) -> Work:
    weights = {name: noise(2, gates * width, width, scale=width**-0.5) for name in "wr"}
    return single(
        op, {"x": noise(steps, batch, width)}, weights, hidden_size=width, direction="bidirectional"
    )


def linear_attention(length: int, heads: int = 16, size: int = 128) -> Work:
    feed = {name: noise(1, length, heads * size, scale=size**-0.5) for name in "qkv"}
    feed |= {"state": noise(1, heads, size, size), "decay": -np.abs(noise(1, length, heads, scale=0.1))}
    feed["beta"] = rng.random((1, length, heads), np.float32)
    return single("com.microsoft.LinearAttention", feed, {}, also=1, q_num_heads=heads, kv_num_heads=heads)


def scan(steps: int = 500, width: int = 256) -> Work:
    info = helper.make_tensor_value_info
    nodes = [
        helper.make_node("MatMul", ["h", "w"], ["mixed"]),
        helper.make_node("Add", ["mixed", "row"], ["sum"]),
        helper.make_node("Tanh", ["sum"], ["next"]),
    ]
    rows = [info(name, TensorProto.FLOAT, [1, width]) for name in ("h", "row", "next")]
    body = helper.make_graph(nodes, "step", rows[:2], rows[2:])
    node = helper.make_node("Scan", ["start", "x"], ["y"], body=body, num_scan_inputs=1)
    feed = {"start": noise(1, width), "x": noise(steps, 1, width)}
    return model_of([node], feed, {"w": noise(width, width, scale=0.5 * width**-0.5)})


def dynamic_int8(rows: int, width: int = 768, layers: int = 12) -> Work:
    """As ONNX Runtime's quantize_dynamic writes a stack of products."""
    nodes, weights, x = (
        [],
        {"zero": np.array(0, np.int8), "step": np.array(width**-0.5 / 73, np.float32)},
        "x",
    )
    for n in range(layers):
        weights[f"w{n}"] = rng.integers(-127, 128, (width, width), np.int8)
        y = "y" if n == layers - 1 else f"y{n}"
        nodes += [
            helper.make_node("DynamicQuantizeLinear", [x], [f"q{n}", f"s{n}", f"z{n}"]),
            helper.make_node("MatMulInteger", [f"q{n}", f"w{n}", f"z{n}", "zero"], [f"i{n}"]),
            helper.make_node("Cast", [f"i{n}"], [f"f{n}"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"s{n}", "step"], [f"t{n}"]),
            helper.make_node("Mul", [f"f{n}", f"t{n}"], [y]),
        ]
        x = y
    return model_of(nodes, {"x": noise(1, rows, width)}, weights)


def suppression(boxes: int = 8400, classes: int = 80) -> Work:
    corners = rng.random((1, boxes, 2), np.float32) * 600
    feed = {
        "boxes": np.concatenate([corners, corners + 40], -1),
        "scores": rng.random((1, classes, boxes), np.float32) ** 400,
    }
    limits = {"most": np.int64([100]), "overlap": np.float32([0.45]), "least": np.float32([0.25])}
    return single("NonMaxSuppression", feed, limits, TensorProto.INT64)


def resize(mode: str) -> Work:
    node = helper.make_node("Resize", ["x", "", "scales"], ["big"], mode=mode)
    mean = helper.make_node("ReduceMean", ["big", "channels"], ["y"])
    return model_of(
        [node, mean],
        {"x": noise(1, 64, 128, 128)},
        {"scales": np.float32([1, 1, 4, 4]), "channels": np.int64([1])},
    )


def roi_align(regions: int = 300) -> Work:
    corners = rng.random((regions, 2), np.float32) * 60
    feed = {
        "x": noise(1, 256, 100, 100),
        "boxes": np.hstack([corners, corners + 35]),
        "images": np.zeros(regions, np.int64),
    }
    return single("RoiAlign", feed, {}, output_height=7, output_width=7, sampling_ratio=2)


WORKS: dict[str, Callable[[], Work]] = {
    "lstm-500-steps": lambda: recurrent("LSTM", 4, 500, 1, 256),
    "lstm-batch-32": lambda: recurrent("LSTM", 4, 200, 32, 256),
    "gru-500-steps": lambda: recurrent("GRU", 3, 500, 1, 256),
    "linear-attention-1024": lambda: linear_attention(1024),
    "scan-500-steps": scan,
    "dynamic-int8-128": lambda: dynamic_int8(128),
    "dynamic-int8-4096": lambda: dynamic_int8(4096),
    "resize-linear": lambda: resize("linear"),
    "resize-cubic": lambda: resize("cubic"),
    "grid-sample": lambda: single(
        "GridSample", {"x": noise(8, 32, 80, 80), "grid": noise(8, 300, 12, 2, scale=0.5)}, {}
    ),
    "roi-align": roi_align,
    "suppression": suppression,
    "top-k": lambda: single("TopK", {"x": noise(8, 151_936)}, {"k": np.int64([50])}, also=1),
    "depthwise-1d": lambda: single(
        "Conv", {"x": noise(1, 512, 3000)}, {"w": noise(512, 1, 31)}, group=512, pads=[15, 15]
    ),
    "upsample-1d": lambda: single(
        "ConvTranspose", {"x": noise(1, 256, 800)}, {"w": noise(256, 128, 16)}, strides=[8]
    ),
}
