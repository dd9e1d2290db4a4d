"""Small language models with drawn weights, in their exporters' folders, and a plain loop on the CPU."""

import json
import re

import numpy as np
import onnx
import ort_mlx
from harness import assert_same, on_cpu, parse, session_options

VOCABULARY, WIDTH, HEADS, HEAD, LAYERS, CONTEXT = 40, 128, 2, 64, 3, 2400
CACHES = [f"{layer}.{side}" for layer in range(LAYERS) for side in ("key", "value")]
KINDS = ["grouped", "joined"]


def _weights(seed, head):
    rng = np.random.default_rng(seed)
    names = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "qkvo"]
    angles = np.outer(range(CONTEXT), 100.0 ** -np.linspace(0, 1, head // 2))
    return {
        "words": rng.normal(size=(VOCABULARY, WIDTH)),
        "places": rng.normal(0, 0.5, (CONTEXT, WIDTH)),
        "head": rng.normal(0, 0.1, (WIDTH, VOCABULARY)),
        "gain": np.ones(WIDTH),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        **{name: rng.normal(0, 0.15, (WIDTH, WIDTH)) for name in names},
        "taps": rng.normal(0, 0.5, (WIDTH, 1, 4)),
        "gating": rng.normal(0, 0.1, (WIDTH, HEADS)),
        "tenth": 0.1,
    }


def _grouped(n, attributes, heads):
    return f"""a{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
        <num_heads = {heads}, kv_num_heads = {heads}, do_rotary = 1 {attributes}>
        (Q{n}, K{n}, V{n}, "past_key_values.{n}.key", "past_key_values.{n}.value", last, total, cos, sin)"""


def _joined(n, *_):
    heads = "\n".join(
        f"{it}{n}s = Reshape({it}{n}, split)\n {it}{n}h = Transpose <perm = [0, 2, 1, 3]> ({it}{n}s)"
        for it in "QKV"
    )
    return f"""{heads}
        "present.{n}.key" = Concat <axis = 2> ("past_key_values.{n}.key", K{n}h)
        "present.{n}.value" = Concat <axis = 2> ("past_key_values.{n}.value", V{n}h)
        turned{n} = Transpose <perm = [0, 1, 3, 2]> ("present.{n}.key")
        scores{n} = MatMul(Q{n}h, turned{n})
        scaled{n} = Mul(scores{n}, scale)
        biased{n} = Add(scaled{n}, bias)
        map{n} = Softmax(biased{n})
        mixed{n} = MatMul(map{n}, "present.{n}.value")
        back{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
        a{n} = Reshape(back{n}, merge)"""


_STARTS = {
    "grouped": """x0 = Gather(words, input_ids)
        count = ReduceSum <keepdims = 0> (attention_mask, ones)
        before = Sub(count, one)
        last = Cast <to = 6> (before)
        size = Shape(attention_mask)
        length = Gather(size, one)
        total = Cast <to = 6> (length)""",
    "joined": """word = Gather(words, input_ids)
        place = Gather(places, position_ids)
        x0 = Add(word, place)
        counted = CumSum(attention_mask, one)
        keys = Unsqueeze(counted, key_axes)
        queries = Unsqueeze(position_ids, query_axes)
        next = Add(queries, one)
        earlier = LessOrEqual(keys, next)
        flags = Cast <to = 9> (attention_mask)
        real = Unsqueeze(flags, key_axes)
        visible = And(earlier, real)
        bias = Where(visible, nothing, lowest)""",
}
# A convolution and linear attention come before the layers of "grouped".
_STARTS["hybrid"] = f"""{_STARTS["grouped"].replace("x0 =", "word =")}
    across = Transpose <perm = [0, 2, 1]> (word)
    mixed, "present.3.conv" = com.microsoft.CausalConvWithState (across, taps, "", "past.3.conv")
    back = Transpose <perm = [0, 2, 1]> (mixed)
    small = Mul(back, tenth)
    gates = MatMul(word, gating)
    rate = Sigmoid(gates)
    fading = Mul(rate, tenth)
    decay = Neg(fading)
    read, "present.3.recurrent" = com.microsoft.LinearAttention
        <q_num_heads = 2, kv_num_heads = 2, scale = 9.0> (small, small, word, "past.3.recurrent", decay, rate)
    x0 = Add(back, read)"""
_STATES = {"conv": f"[B, {WIDTH}, 3]", "recurrent": f"[B, {HEADS}, {HEAD}, {HEAD}]"}
_ENDS = {
    "all": "rows = Identity(final)",
    "last": "row = Gather <axis = 1> (final, minus_one)\n rows = Unsqueeze(row, ones)",
    # A spelling of that which the provider does not undo.
    "hidden last": "rows = Slice(final, minus_ones, far, ones)",
}


def build(kind, seed=0, logits="all", attributes="", dtype="f4", extra="", heads=HEADS, **replaced):
    """`extra` is text for nodes that turn `words_by_rows` into the logits."""
    attend, float_type = (
        _joined if kind == "joined" else _grouped,
        {"f4": "float", "f2": "float16"}[dtype],
    )
    layers = "\n".join(
        f"""n{n} = LayerNormalization(x{n}, gain)
        Q{n} = MatMul(n{n}, q{n})\n K{n} = MatMul(n{n}, k{n})\n V{n} = MatMul(n{n}, v{n})
        {attend(n, attributes, heads)}
        y{n} = MatMul(a{n}, o{n})
        x{n + 1} = Add(x{n}, y{n})"""
        for n in range(LAYERS)
    )
    inputs = ["int64[B, S] input_ids", "int64[B, T] attention_mask"]
    inputs += ["int64[B, S] position_ids"] * (kind == "joined")
    inputs += [f'{float_type}[B, {heads}, P, {WIDTH // heads}] "past_key_values.{it}"' for it in CACHES]
    outputs = [f"{float_type}[B, R, {VOCABULARY}] logits"]
    outputs += [f'{float_type}[B, {heads}, T, {WIDTH // heads}] "present.{it}"' for it in CACHES]
    outputs += [f"{float_type}[B, {HEADS}, S, T] map0"] * (kind == "joined")
    for name, dims in _STATES.items() if kind == "hybrid" else []:
        inputs.append(f'{float_type}{dims} "past.3.{name}"')
        outputs.append(f'{float_type}{dims} "present.3.{name}"')
    text = f"""g ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        {_STARTS[kind]}
        {layers}
        final = LayerNormalization(x{LAYERS}, gain)
        {_ENDS[logits]}
        {"words_by_rows" if extra else "logits"} = MatMul(rows, head)
        {extra}
    }}"""
    floats = _weights(seed, WIDTH // heads) | {"scale": HEAD**-0.5, "nothing": 0, "lowest": -6e4} | replaced
    integers = {"one": 1, "ones": [1], "minus_one": -1, "minus_ones": [-1], "far": [CONTEXT]}
    integers |= {"split": [0, 0, HEADS, HEAD], "merge": [0, 0, -1], "key_axes": [1, 2], "query_axes": [1, 3]}
    stored = {name: np.asarray(it, dtype) for name, it in floats.items()} | integers
    used = set(re.findall(r"\w+", text))
    return parse(text, **{name: it for name, it in stored.items() if name in used})


def save(folder, model, **settings):
    """As onnxruntime-genai's builder does if the model has its attention, and as optimum does otherwise."""
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    settings = {"vocab_size": VOCABULARY, **settings}
    if any(node.op_type == "GroupQueryAttention" for node in model.graph.node):
        names = {f"{when}_{it}_names": f"{when}.%d.{it}" for when in ("past", "present") for it in _STATES}
        decoder = {"filename": "model.onnx", "inputs": names}
        content = {"model": {"context_length": CONTEXT, "decoder": decoder, **settings}}
        (folder / "genai_config.json").write_text(json.dumps(content))
    else:
        (folder / "config.json").write_text(json.dumps({"n_positions": CONTEXT, **settings}))
    return folder


class Reference:
    """The CPU provider, on the whole text each time."""

    def __init__(self, session):
        self.session = session if hasattr(session, "run") else on_cpu(session)

    def logits(self, tokens):
        ids = np.array([tokens])
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "use_cache_branch": np.array([False]),
        }
        for it in self.session.get_inputs():
            if it.name.endswith(tuple(_STATES)):
                feed[it.name] = np.zeros((1, *it.shape[1:]), "f2" if "16" in it.type else "f4")
            elif it.name.startswith("past"):
                width = it.shape[3] if isinstance(it.shape[3], int) else 64
                feed[it.name] = np.zeros((1, it.shape[1], 0, width), "f2" if "16" in it.type else "f4")
        taken = {it.name: feed[it.name] for it in self.session.get_inputs()}
        return self.session.run(["logits"], taken)[0][0, -1].astype("f8")

    def greedy(self, prompt, count, adjust=lambda logits, tokens: logits):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(adjust(self.logits(tokens), tokens).argmax()))
        return tokens[len(prompt) :]


def assert_follows(reply, reference, prompt, tolerance=None):
    """Each token's logits are the reference's after the same tokens, and it is their best."""
    tokens = list(reply)
    assert tokens
    for count, token in enumerate(tokens):
        want = reference.logits([*prompt, *(it.id for it in tokens[:count])]).astype("f4")
        assert_same([token.logits], [want], tolerance)
        assert token.logits[token.id] == token.logits.max()


def load(folder, **options):
    """Fails unless the decoder is one partition on MLX."""
    settings = session_options()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = ort_mlx.load_model(folder, settings, **options)
    assert model.keeps_cache_on_device
    return model


def drawn(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, length).tolist()
