"""A Llama of drawn 4-bit weights, as onnxruntime-genai's builder makes it with `prune_lm_head`."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BITS, BLOCK, HEAD, VOCABULARY, POSITIONS = 4, 32, 64, 49152, 8192
EPSILON, ROPE_BASE = 1e-5, 100_000.0
MICROSOFT = "com.microsoft"
END_TOKEN = VOCABULARY - 1


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    key_heads: int
    hidden: int
    # All layers have the first one's weights, which keeps a large model's file small.
    repeats_a_layer: bool = False

    def stored_as(self, matrix: str) -> str:
        return re.sub(r"^\d+", "0", matrix) if self.repeats_a_layer else matrix

    @property
    def width(self) -> int:
        return self.heads * HEAD


ARCHITECTURES = {
    "135M": Architecture(30, 9, 3, 1536),
    "1.7B": Architecture(24, 32, 32, 8192),
    # So wide that a data-centre GPU is the limit, and not the host, as for a chat model on a Mac.
    "wide": Architecture(32, 192, 48, 49152, repeats_a_layer=True),
}

# The packed bytes, [rows, blocks, bytes], and the float16 scales, [rows, blocks]. The zero point is 8.
Matrix = tuple[np.ndarray, np.ndarray]


def draw_matrix(rng: np.random.Generator, rows: int, columns: int, gain: float = 1) -> Matrix:
    packed = rng.bit_generator.random_raw(rows * columns * BITS // 64).view(np.uint8)
    # Scales of either sign keep the products' mean at 0 and their deviation near the gain.
    scales = (np.float16([-0.2, 0.2]) * gain / columns**0.5)[
        rng.integers(0, 2, (rows, columns // BLOCK), "i1")
    ]
    return packed.reshape(rows, columns // BLOCK, -1), scales


def draw_matrices(size: Architecture) -> dict[str, Matrix]:
    draw = functools.partial(draw_matrix, np.random.default_rng(0))
    shapes = {
        "qkv": ((size.heads + 2 * size.key_heads) * HEAD, size.width),
        "o": (size.width, size.width),
        "gate": (size.hidden, size.width),
        "up": (size.hidden, size.width),
        "down": (size.width, size.hidden),
    }
    count = 1 if size.repeats_a_layer else size.layers
    layers = {f"{n}.{name}": draw(*shape) for n in range(count) for name, shape in shapes.items()}
    return {"words": draw(VOCABULARY, size.width), **layers}


def cache_names(size: Architecture) -> list[str]:
    return [f"{layer}.{kind}" for layer in range(size.layers) for kind in ("key", "value")]


class GraphBuilder:
    def __init__(self) -> None:
        imports = [helper.make_opsetid("", 22), helper.make_opsetid(MICROSOFT, 1)]
        self.model = onnx.ModelProto(
            ir_version=10, opset_import=imports, graph=onnx.GraphProto(name="decoder")
        )
        self.graph = self.model.graph

    def constant(self, value: object, name: str = "") -> str:
        name = name or f"constant{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, op: str, *inputs: str, also: tuple[str, ...] = (), **attributes: object) -> str:
        result, (domain, _, op) = f"value{len(self.graph.node)}", op.rpartition(".")
        self.graph.node.append(helper.make_node(op, inputs, [result, *also], domain=domain, **attributes))
        return result

    def attention_lengths(self) -> list[str]:
        one = self.constant([1])
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", one, keepdims=0), one)
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.constant(1))
        return [self.node("Cast", it, to=TensorProto.INT32) for it in (last, total)]


class Builder(GraphBuilder):
    def __init__(self, size: Architecture, matrices: dict[str, Matrix]) -> None:
        super().__init__()
        self.size, self.matrices = size, matrices
        for name, (packed, scales) in matrices.items():
            self.constant(packed, f"{name}.packed")
            self.constant(scales, f"{name}.scales")

    def product(self, x: str, name: str) -> str:
        name = self.size.stored_as(name)
        rows, blocks = self.matrices[name][1].shape
        layout = {"N": rows, "K": blocks * BLOCK, "bits": BITS, "block_size": BLOCK}
        return self.node(f"{MICROSOFT}.MatMulNBits", x, f"{name}.packed", f"{name}.scales", **layout)

    def gain(self) -> str:
        return self.constant(
            np.random.default_rng(len(self.graph.node)).normal(1, 1e-3, self.size.width).astype("f2")
        )

    def add_and_norm(self, stream: str, x: str) -> tuple[str, str]:
        total, op = f"sum{len(self.graph.node)}", f"{MICROSOFT}.SkipSimplifiedLayerNormalization"
        return total, self.node(op, stream, x, self.gain(), also=("", "", total), epsilon=EPSILON)

    def attention_inputs(self) -> list[str]:
        angles = np.outer(range(POSITIONS), ROPE_BASE ** -(np.arange(0, HEAD, 2) / HEAD))
        return [
            *self.attention_lengths(),
            *(self.constant(table(angles).astype("f2")) for table in (np.cos, np.sin)),
        ]

    def logits(self) -> str:
        size, shared = self.size, self.attention_inputs()
        table = self.node("Reshape", "words.packed", self.constant([VOCABULARY, -1]))
        stream = self.node(
            f"{MICROSOFT}.GatherBlockQuantized", table, "input_ids", "words.scales", block_size=BLOCK
        )
        x = self.node("SimplifiedLayerNormalization", stream, self.gain(), epsilon=EPSILON)
        heads = {"num_heads": size.heads, "kv_num_heads": size.key_heads, "do_rotary": 1}
        for n in range(size.layers):
            inputs = [self.product(x, f"{n}.qkv"), "", "", f"past.{n}.key", f"past.{n}.value", *shared]
            presents = (f"present.{n}.key", f"present.{n}.value")
            x = self.node(f"{MICROSOFT}.GroupQueryAttention", *inputs, also=presents, **heads)
            stream, x = self.add_and_norm(stream, self.product(x, f"{n}.o"))
            gate, up = self.product(x, f"{n}.gate"), self.product(x, f"{n}.up")
            x = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            stream, x = self.add_and_norm(stream, self.product(x, f"{n}.down"))
        return self.product(self.node("Gather", x, self.constant([-1]), axis=1), "words")


def build(size: Architecture, matrices: dict[str, Matrix]) -> bytes:
    builder, info, half = Builder(size, matrices), helper.make_tensor_value_info, TensorProto.FLOAT16
    graph = builder.graph
    builder.logits()
    graph.node[-1].output[0] = "logits"
    graph.input.extend(
        [
            info("input_ids", TensorProto.INT64, ["B", "S"]),
            info("attention_mask", TensorProto.INT64, ["B", "T"]),
        ]
    )
    graph.output.append(info("logits", half, ["B", 1, VOCABULARY]))
    for name in cache_names(size):
        graph.input.append(info(f"past.{name}", half, ["B", size.key_heads, "P", HEAD]))
        graph.output.append(info(f"present.{name}", half, ["B", size.key_heads, "L", HEAD]))
    return builder.model.SerializeToString()


def save(size: Architecture, matrices: dict[str, Matrix], folder: Path) -> Path:
    """As a folder for onnxruntime-genai and `ort_mlx.generate`."""
    (folder / "model.onnx").write_bytes(build(size, matrices))
    decoder = {
        "filename": "model.onnx",
        "head_size": HEAD,
        "hidden_size": size.width,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "num_hidden_layers": size.layers,
        "inputs": {f"past_{side}_names": f"past.%d.{side}" for side in ("key", "value")},
        "outputs": {f"present_{side}_names": f"present.%d.{side}" for side in ("key", "value")},
    }
    sizes = {"context_length": POSITIONS, "vocab_size": VOCABULARY}
    model = {
        "type": "llama",
        **sizes,
        "eos_token_id": END_TOKEN,
        "pad_token_id": END_TOKEN,
        "decoder": decoder,
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    return folder
