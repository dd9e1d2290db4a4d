"""Qwen3.5 and Gemma 3 with drawn 4-bit weights, node for node as onnxruntime-genai's builder writes them.

Each weight is also kept under its name in mlx-lm. The sizes are that library's settings too.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from llama_graph import BITS, BLOCK, MICROSOFT, POSITIONS, GraphBuilder, Matrix, draw_matrix
from onnx import TensorProto, helper

EPSILON = 1e-6
_QWEN = {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "rope_parameters": {"type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _QWEN
    | {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 8}
    | {"linear_num_value_heads": 16, "intermediate_size": 3584},
    "Qwen3.5-35B-A3B": _QWEN
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16}
    | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "head_dim": 256,
        "num_key_value_heads": 1,
    }
    | {"hidden_size": 1152, "num_hidden_layers": 26, "num_attention_heads": 4, "intermediate_size": 6912}
    | {"sliding_window": 512, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
}
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT


class Decoder(GraphBuilder):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        self.sizes, self.width, self.head = sizes, sizes["hidden_size"], sizes["head_dim"]
        self.heads, self.key_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
        self.rng, self.drawn = np.random.default_rng(0), dict[str, Any]()
        # Quantized matrices and other weights. Layers that share one have the same object.
        self.for_mlx_lm: dict[str, Matrix | np.ndarray] = {}
        self.declare("input_ids", TensorProto.INT64, ["B", "S"])
        self.declare("attention_mask", TensorProto.INT64, ["B", "T"])
        self.lengths = self.attention_lengths()

    def declare(self, name: str, kind: int, dims: list[int | str]) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, kind, dims))
        return name

    def carried(self, name: str, *dims: int | str) -> tuple[str, str]:
        later = ["T" if it == "P" else it for it in dims]
        self.graph.output.append(helper.make_tensor_value_info(f"present.{name}", HALF, ["B", *later]))
        return self.declare(f"past.{name}", HALF, ["B", *dims]), f"present.{name}"

    def once(self, name: str, make: Any) -> Any:
        """The layers of a mixture of experts share their weights, which keeps its file small."""
        key = re.sub(r"\.\d+\.", ".", name) if "num_experts" in self.sizes else name
        if key not in self.drawn:
            self.drawn[key] = make()
        return self.drawn[key]

    def matrix(self, parts: dict[str, int], columns: int, gain: float = 1) -> list[str]:
        """One matrix here, of which mlx-lm has each part's rows as a layer."""

        def make() -> tuple[list[str], list[Matrix]]:
            packed, scales = draw_matrix(self.rng, sum(parts.values()), columns, gain)
            cuts = np.cumsum(list(parts.values()))[:-1]
            return [self.constant(packed), self.constant(scales)], list(
                zip(np.split(packed, cuts), np.split(scales, cuts))
            )

        names, pieces = self.once(next(iter(parts)), make)
        self.for_mlx_lm.update(zip(parts, pieces))
        return names

    def product(self, x: str, parts: dict[str, int], columns: int = 0, gain: float = 1) -> str:
        columns = columns or self.width
        layout = {"N": sum(parts.values()), "K": columns, "bits": BITS, "block_size": BLOCK}
        return self.node(f"{MICROSOFT}.MatMulNBits", x, *self.matrix(parts, columns, gain), **layout)

    def weight(self, name: str, shape: list[int], mean: float = 1, deviation: float = 0.05) -> np.ndarray:
        value = self.once(name, lambda: self.rng.normal(mean, deviation, shape).astype("f2"))
        self.for_mlx_lm[name] = value
        return value

    def split(self, x: str, *sizes: int) -> list[str]:
        others = tuple(f"part{len(self.graph.node)}.{n}" for n in range(1, len(sizes)))
        return [self.node("Split", x, self.constant(sizes), also=others, axis=-1), *others]

    def reshape(self, x: str, *dims: int) -> str:
        return self.node("Reshape", x, self.constant(dims))

    def norm(self, x: str, gain: str) -> str:
        return self.node("SimplifiedLayerNormalization", x, gain, epsilon=EPSILON)

    def add_and_norm(self, stream: str, x: str, gain: str) -> tuple[str, str]:
        total, op = f"sum{len(self.graph.node)}", f"{MICROSOFT}.SkipSimplifiedLayerNormalization"
        return total, self.node(op, stream, x, gain, also=("", "", total), epsilon=EPSILON)

    def tables(self, base: float, size: int, dtype: str) -> list[str]:
        angles = np.outer(range(POSITIONS), base ** -(np.arange(0, size, 2) / size))
        return [self.constant(table(angles).astype(dtype)) for table in (np.cos, np.sin)]

    def attend(self, n: int, qkv: list[str], more: list[str], **attributes: object) -> str:
        pasts, presents = zip(
            *(self.carried(f"{n}.{it}", self.key_heads, "P", self.head) for it in ("key", "value"))
        )
        attributes |= {"num_heads": self.heads, "kv_num_heads": self.key_heads}
        op = f"{MICROSOFT}.GroupQueryAttention"
        return self.node(op, *qkv, *pasts, *self.lengths, *more, also=presents, **attributes)

    def feed_forward(self, x: str, name: str, hidden: int) -> str:
        gate, up = (self.product(x, {f"{name}.{it}_proj": hidden}) for it in ("gate", "up"))
        return self.product(
            self.node("Mul", self.activate(gate), up), {f"{name}.down_proj": self.width}, hidden
        )

    def activate(self, x: str) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def layers(self, words: str) -> str:
        raise NotImplementedError

    def save(self, folder: Path) -> Path:
        vocabulary = self.sizes["vocab_size"]
        packed, scales = self.matrix({"model.embed_tokens": vocabulary}, self.width)
        table, op = self.reshape(packed, vocabulary, -1), f"{MICROSOFT}.GatherBlockQuantized"
        x = self.layers(self.node(op, table, "input_ids", scales, block_size=BLOCK))
        self.product(x, {"model.embed_tokens": vocabulary})
        self.graph.node[-1].output[0] = "logits"
        self.graph.output.insert(0, helper.make_tensor_value_info("logits", HALF, ["B", "S", vocabulary]))
        (folder / "model.onnx").write_bytes(self.model.SerializeToString())
        kinds = ("key", "value", "conv", "recurrent")
        inputs, outputs = (
            {f"{when}_{it}_names": f"{when}.%d.{it}" for it in kinds} for when in ("past", "present")
        )
        model = {"vocab_size": vocabulary, "decoder": {"inputs": inputs, "outputs": outputs}}
        (folder / "genai_config.json").write_text(json.dumps({"model": model}))
        return folder


class Gemma(Decoder):
    def gain(self, name: str, size: int = 0, dtype: str = "f4") -> str:
        return self.constant((self.weight(f"{name}.weight", [size or self.width], 0) + 1).astype(dtype))

    def activate(self, x: str) -> str:
        return self.node("Gelu", x, approximate="tanh")

    def layers(self, words: str) -> str:
        """The norms and the sums are in float32."""
        sizes, cast = self.sizes, functools.partial(self.node, "Cast")
        local, wide = (
            self.tables(sizes[it], self.head, "f2") for it in ("rope_local_base_freq", "rope_theta")
        )
        stream = cast(self.node("Mul", words, self.constant(np.float16(round(self.width**0.5)))), to=FLOAT)
        x = self.norm(stream, self.gain("model.layers.0.input_layernorm"))
        for n in range(count := sizes["num_hidden_layers"]):
            name, is_local = f"model.layers.{n}", (n + 1) % 6 > 0
            parts = {"q": self.heads * self.head, **dict.fromkeys("kv", self.key_heads * self.head)}
            x = self.product(
                cast(x, to=HALF), {f"{name}.self_attn.{it}_proj": rows for it, rows in parts.items()}
            )
            gains = [self.gain(f"{name}.self_attn.{it}_norm", self.head, "f2") for it in "qk"]
            x = self.attend(
                n,
                self.split(x, *parts.values()),
                [*(local if is_local else wide), *[""] * 5, *gains],
                local_window_size=sizes["sliding_window"] if is_local else -1,
                do_rotary=1,
                qk_norm_epsilon=EPSILON,
            )
            x = self.product(x, {f"{name}.self_attn.o_proj": self.width}, parts["q"])
            x = self.norm(cast(x, to=FLOAT), self.gain(f"{name}.post_attention_layernorm"))
            stream, x = self.add_and_norm(stream, x, self.gain(f"{name}.pre_feedforward_layernorm"))
            x = self.feed_forward(cast(x, to=HALF), f"{name}.mlp", sizes["intermediate_size"])
            x = self.norm(cast(x, to=FLOAT), self.gain(f"{name}.post_feedforward_layernorm"))
            following = f"model.layers.{n + 1}.input_layernorm" if n + 1 < count else "model.norm"
            stream, x = self.add_and_norm(stream, x, self.gain(following))
        return cast(x, to=HALF)


class Qwen(Decoder):
    def gain(self, name: str, size: int = 0) -> str:
        return self.constant(self.weight(f"{name}.weight", [size or self.width]))

    def linear_attention(self, n: int, name: str, x: str) -> str:
        key_heads, heads = self.sizes["linear_num_key_heads"], self.sizes["linear_num_value_heads"]
        size, swap = (
            self.sizes["linear_key_head_dim"],
            functools.partial(self.node, "Transpose", perm=[0, 2, 1]),
        )
        parts = [key_heads * size, key_heads * size, heads * size]
        mixed, gate = (
            self.product(x, {f"{name}.in_proj_{it}": rows})
            for it, rows in {"qkv": sum(parts), "z": parts[2]}.items()
        )
        b, a = (
            self.node(
                "MatMul",
                x,
                self.constant(self.weight(f"{name}.in_proj_{it}.weight", [heads, self.width], 0, 0.02).T),
            )
            for it in "ba"
        )
        taps = self.weight(f"{name}.conv1d.weight", [sum(parts), 4, 1], 0, 0.5).swapaxes(1, 2)
        past, present = self.carried(f"{n}.conv", sum(parts), 3)
        given = swap(mixed), self.constant(taps), self.constant(np.zeros(sum(parts), "f2")), past
        mixed = swap(
            self.node(f"{MICROSOFT}.CausalConvWithState", *given, also=(present,), activation="silu")
        )
        *qk, v = self.split(mixed, *parts)
        q, k = (
            self.reshape(
                self.node("LpNormalization", self.reshape(it, 0, 0, key_heads, size)), 0, 0, parts[0]
            )
            for it in qk
        )
        q = self.node("Mul", q, self.constant(np.float16(size**-0.5)))

        bias, log = (
            self.weight(f"{name}.{it}", [heads], -1, 0.5).astype("f4") for it in ("dt_bias", "A_log")
        )
        given = a, self.constant(bias), self.constant(-np.exp(log)), b
        decay = self.node(f"{MICROSOFT}.LinearAttentionGate", *given, also=(rate := f"rate{n}",))
        past, present = self.carried(f"{n}.recurrent", heads, size, size)
        counts = {"q_num_heads": key_heads, "kv_num_heads": heads, "scale": 1.0}
        x = self.node(f"{MICROSOFT}.LinearAttention", q, k, v, past, decay, rate, also=(present,), **counts)
        x = self.node(f"{MICROSOFT}.GatedRMSNorm", x, self.gain(f"{name}.norm", size), gate, epsilon=EPSILON)
        return self.product(x, {f"{name}.out_proj": self.width}, parts[2])

    def full_attention(self, n: int, name: str, x: str, tables: list[str]) -> str:
        head, width = self.head, self.heads * self.head
        parts = {"q": 2 * width, **dict.fromkeys("kv", self.key_heads * head)}
        both, k, v = self.split(
            self.product(x, {f"{name}.{it}_proj": rows for it, rows in parts.items()}), *parts.values()
        )
        q, gate = (
            self.reshape(it, 0, 0, width)
            for it in self.split(self.reshape(both, 0, 0, self.heads, 2 * head), head, head)
        )

        def turned(x: str, side: str, heads: int) -> str:
            x = self.norm(self.reshape(x, 0, -1, head), self.gain(f"{name}.{side}_norm", head))
            x = self.node("Cast", self.reshape(x, 0, -1, heads * head), to=FLOAT)
            layout = {"rotary_embedding_dim": head // 4, "mrope_section": [11, 11, 10], "mrope_layout": 1}
            x = self.node(
                f"{MICROSOFT}.MRotaryEmbedding", x, "position_ids", *tables, num_heads=heads, **layout
            )
            return self.node("Cast", x, to=HALF)

        x = self.attend(n, [turned(q, "q", self.heads), turned(k, "k", self.key_heads), v], [])
        x = self.node("Mul", x, self.node("Sigmoid", gate))
        return self.product(x, {f"{name}.o_proj": self.width}, width)

    def experts(self, name: str, x: str) -> str:
        count, hidden = self.sizes["num_experts"], self.sizes["moe_intermediate_size"]

        def layer(parts: list[str], rows: int, columns: int) -> list[str]:
            """The parts' rows alternate."""

            def make() -> tuple[list[str], list[Matrix]]:
                packed, scales = (
                    it.reshape(count, rows, -1) for it in draw_matrix(self.rng, count * rows, columns, 0.7)
                )
                names = [self.constant(it) for it in (packed, scales, np.zeros((count, rows), "f2"))]
                return names, [
                    (packed[:, n :: len(parts)], scales[:, n :: len(parts)]) for n in range(len(parts))
                ]

            names, pieces = self.once(f"{name}.experts.{parts[0]}", make)
            self.for_mlx_lm.update(zip((f"{name}.switch_mlp.{it}_proj" for it in parts), pieces))
            return names

        # The gains keep a near tie at the router's last choice from showing much in the logits.
        router = self.reshape(self.product(x, {f"{name}.gate": count}, gain=2), -1, count)
        weights = *layer(["gate", "up"], 2 * hidden, self.width), *layer(["down"], self.width, hidden)
        settings = {
            "k": self.sizes["num_experts_per_tok"],
            "normalize_routing_weights": 1,
            "block_size": BLOCK,
        }
        routed = self.node(
            f"{MICROSOFT}.QMoE", x, router, *weights, activation_type="swiglu", swiglu_fusion=1, **settings
        )
        shared = self.feed_forward(x, f"{name}.shared_expert", self.sizes["shared_expert_intermediate_size"])
        share = self.node("Sigmoid", self.product(x, {f"{name}.shared_expert_gate": 1}))
        return self.node(f"{MICROSOFT}.GatedAdd", routed, shared, share)

    def layers(self, words: str) -> str:
        self.declare("position_ids", TensorProto.INT64, [3, "B", "S"])
        tables = self.tables(self.sizes["rope_parameters"]["rope_theta"], self.head // 4, "f4")
        stream, x = words, self.norm(words, self.gain("model.layers.0.input_layernorm"))
        for n in range(count := self.sizes["num_hidden_layers"]):
            name = f"model.layers.{n}"
            if (n + 1) % 4:
                x = self.linear_attention(n, f"{name}.linear_attn", x)
            else:
                x = self.full_attention(n, f"{name}.self_attn", x, tables)
            stream, x = self.add_and_norm(stream, x, self.gain(f"{name}.post_attention_layernorm"))
            if "num_experts" in self.sizes:
                x = self.experts(f"{name}.mlp", x)
            else:
                x = self.feed_forward(x, f"{name}.mlp", self.sizes["intermediate_size"])
            following = f"model.layers.{n + 1}.input_layernorm" if n + 1 < count else "model.norm"
            stream, x = self.add_and_norm(stream, x, self.gain(following))
        return x


def decoder_of(sizes: dict[str, Any]) -> Decoder:
    return (Qwen if sizes["model_type"] == "qwen3_5" else Gemma)(sizes)
