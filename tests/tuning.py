"""Small models to fine-tune, and what the CPU provider makes of the results."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
from chat_models import CHARACTERS, END, with_tokenizer
from harness import ALL_ON_MLX, MICROSOFT, parse, session_options
from onnx import helper, numpy_helper
from small_decoders import VOCABULARY, WIDTH, build, save

TEMPLATE = "{% for it in messages %}{{ it.role[0] }}:{{ it.content }}\n{% endfor %}"
TEMPLATE += "{{ 'a:' if add_generation_prompt }}"
WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]
ANSWERS = [{"prompt": f"{it} {n}", "completion": f"no {n}."} for it in WORDS for n in range(3)]


def in_4_bits(model):
    """Each of its layers' matrices is drawn anew."""
    rng, stored = np.random.default_rng(0), {it.name: it for it in model.graph.initializer}
    for node in (it for it in model.graph.node if it.op_type == "MatMul" and it.input[1][0] in "qkvo"):
        weight, scales = node.input[1], np.full((WIDTH, WIDTH // 32), 0.03)
        scales = scales.astype(numpy_helper.to_array(stored[weight]).dtype)
        stored[weight].CopyFrom(numpy_helper.from_array(rng.integers(0, 256, (WIDTH, 4, 16), "u1"), weight))
        model.graph.initializer.append(numpy_helper.from_array(scales, f"{weight}.scales"))
        sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32}
        inputs = [*node.input, f"{weight}.scales"]
        node.CopyFrom(helper.make_node("MatMulNBits", inputs, node.output, domain=MICROSOFT, **sizes))
    return model


def decoder(folder, model=None, template=TEMPLATE):
    save(folder, model or build("grouped"), architectures=["DrawnForCausalLM"])
    with_tokenizer(folder, [*CHARACTERS[:-1], END], template)
    return folder


def encoder(folder, head=""):
    body = """e = Gather(words, input_ids) n = LayerNormalization(e, gain) a = MatMul(n, up) t = Tanh(a)
        b = MatMul(t, down) s = Add(e, b) m = Cast<to=1>(attention_mask) u = Unsqueeze(m, last) z = Mul(s, u)
        states = LayerNormalization(z, gain)"""
    outputs = "float[B,2] logits" if head else f"float[B,L,{WIDTH}] states"
    text = f"g (int64[B,L] input_ids, int64[B,L] attention_mask) => ({outputs}) {{ {body} {head} }}"
    shapes = {"words": (VOCABULARY, WIDTH), "up": (WIDTH, 64), "down": (64, WIDTH), "head": (WIDTH, 2)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.1, it).astype("f4") for name, it in shapes.items()}
    folder.mkdir()
    onnx.save(parse(text, **weights, gain=np.ones(WIDTH, "f4"), last=[2], first=0), folder / "model.onnx")
    labels = {"id2label": {"0": "early", "1": "late"}} if head else {}
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 32, **labels}))
    with_tokenizer(folder, CHARACTERS, None)
    return folder


def finetune(model, data, output, **settings):
    return ort_mlx.finetune(
        model, data, output, **({"learning_rate": 1e-2, "steps": 3} | ALL_ON_MLX | settings)
    )


class OnCpu:
    """A saved model on the CPU provider alone, perhaps with an adapter."""

    def __init__(self, model, adapter=None):
        self.session = ort.InferenceSession(model, session_options(), ["CPUExecutionProvider"])
        self.get_inputs, self.options = self.session.get_inputs, ort.RunOptions()
        if adapter:
            self.adapter = ort.LoraAdapter()
            self.adapter.Load(str(adapter))
            self.options.add_active_adapter(self.adapter)

    def run(self, names, feed):
        return self.session.run(names, feed, self.options)


def results_on_cpu(output):
    """The fused model, and the adaptable one with and without its adapter."""
    adaptable = output / "adaptable/model.onnx"
    return (
        OnCpu(output / "fused/model.onnx"),
        OnCpu(adaptable, output / "adapter.onnx_adapter"),
        OnCpu(adaptable),
    )


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype("f8"), -1, keepdims=True)


def trained_weights(output):
    with np.load(output / "checkpoint.npz") as file:
        return file["weights"]
