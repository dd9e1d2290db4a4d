"""Models that reach our own kernels, and their references in float64."""

import ml_dtypes
import numpy as np
import ort_mlx
from harness import MICROSOFT, make_model, parse
from onnx import TensorProto, helper

FLOATS = {"f4": TensorProto.FLOAT, "f2": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def model_of(op, feed, outputs, bfloat=(), transposed=(), opset=22, order=(), **attributes):
    """NumPy cannot feed bfloat16, so the `bfloat` inputs and outputs are cast inside the model. The
    `transposed` inputs are fed with their axes reversed, so that the op gets a strided view. `order` names
    the inputs where some are omitted."""
    before, after, inputs = [], [], dict(zip(feed, feed))
    for name in feed:
        for wanted, step, settings in [
            (bfloat, "Cast", {"to": TensorProto.BFLOAT16}),
            (transposed, "Transpose", {}),
        ]:
            if name in wanted:
                before.append(helper.make_node(step, [inputs[name]], [name + step], **settings))
                inputs[name] = name + step
    results = [f"{name}_narrow" if name in bfloat else name for name in outputs]
    after += [helper.make_node("Cast", [f"{it}_narrow"], [it], to=1) for it in outputs if it in bfloat]
    domain = (
        "" if op == "CumSum" else "ort_mlx" if op.startswith(("Blockwise", "AttentionGrad")) else MICROSOFT
    )
    node = helper.make_node(
        op, [inputs.get(it, "") for it in order or feed], results, "node", domain=domain, **attributes
    )
    return ort_mlx.functions.attach(
        make_model([*before, node, *after], feed, filter(None, outputs), {}, opset)
    )


def draw(rng, shape, kind, std=1):
    """For "bf16", float32 values that bfloat16 holds exactly."""
    x = np.asarray(rng.normal(0, std, shape), "f2" if kind == "f2" else "f4")
    return np.asarray(x.view("u4") & 0xFFFF0000).view("f4") if kind == "bf16" else x


def cumulative_sum(x, axis, reverse, exclusive):
    x = np.moveaxis(x.astype("f8") if x.dtype.kind == "f" else x, axis, 0)[:: -1 if reverse else 1]
    sums = np.cumsum(x, 0, x.dtype)
    if exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[:: -1 if reverse else 1], 0, axis)


def quantize(x):
    """The scale and the ratio are float32 quotients by definition; the rest is exact in float64."""
    blocks = np.pad(x.astype("f4").ravel(), (0, -x.size % 256)).reshape(-1, 256)
    peaks = np.where(np.isfinite(blocks), np.abs(blocks), 0).max(1, initial=0)
    scales = np.where(peaks < np.finfo("f4").tiny, 1, (peaks / np.float32(127)).clip(2**-24, 65504)).astype(
        "f2"
    )
    with np.errstate(over="ignore"):
        ratios = np.nan_to_num(blocks / scales[:, None].astype("f4")).astype("f8").clip(-127, 127)
    q = np.trunc(ratios + np.copysign(0.5, ratios)).astype("i1")
    return q.ravel()[: x.size].reshape(x.shape), scales, np.zeros_like(scales)


def dequantize(q, scales):
    return (q.ravel() * scales.astype("f8").repeat(256)[: q.size]).astype("f4").reshape(q.shape)


def attention_case(seed, sizes, kind="f4", mask=None, causal=False, scale=None):
    """Returns the feed and the gradients."""
    rng, (batch, heads, key_heads, queries, keys, head, value_head) = np.random.default_rng(seed), sizes
    shapes = {"Q": (heads, queries, head), "K": (key_heads, keys, head), "V": (key_heads, keys, value_head)}
    shapes |= dict.fromkeys(["Y", "dY"], (heads, queries, value_head))
    feed = {name: draw(rng, (batch, *dims), kind) for name, dims in shapes.items()}
    bias = np.where(causal & (np.arange(keys) > np.arange(queries)[:, None]), -np.inf, 0)
    if mask:
        dims = [dim if rng.random() < 0.7 else 1 for dim in (batch, heads, queries)][rng.integers(3) :]
        keep = rng.random([*dims, keys]) < 0.8
        keep[..., 1:2, :] = False
        given = np.where(keep, draw(rng, keep.shape, kind), -np.inf).astype(feed["Q"].dtype)
        if mask == "lowest":
            given = given.clip(np.finfo("f4").min)
        feed["mask"], bias = (
            (keep, bias + np.where(keep, 0, -np.inf)) if mask == "bool" else (given, bias + given)
        )

    q, k, v, slope = (feed[name].astype("f8") for name in ("Q", "K", "V", "dY"))
    k, v, factor = k.repeat(heads // key_heads, 1), v.repeat(heads // key_heads, 1), scale or head**-0.5
    scores = q @ k.mT * factor + bias
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True, initial=-np.inf), neginf=0))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    by_weight = slope @ v.mT
    by_score = weights * (by_weight - (weights * by_weight).sum(-1, keepdims=True)) * factor
    # Some forward passes give NaN for a query without a key.
    feed["Y"][:] = np.where(weights.any(-1, keepdims=True), weights @ v, np.nan)

    def summed(x):
        return x.reshape(batch, key_heads, heads // key_heads, *x.shape[2:]).sum(2)

    return feed, [by_score @ k, summed(by_score.mT @ q), summed(weights.mT @ slope)]


def prompt_case(sizes, kind, packed, interleaved, transposed=False):
    """GroupQueryAttention on a first prompt. Returns the model, the feed, and all three results."""
    rng, (batch, length, heads, key_heads, head, pairs) = np.random.default_rng(0), sizes
    parts = [draw(rng, (batch, length, count * head), kind) for count in (heads, key_heads, key_heads)]
    feed = {"q": np.concatenate(parts, 2)} if packed else dict(zip("qkv", parts))
    q, k, v = (it.astype("f8").reshape(batch, length, -1, head).swapaxes(1, 2) for it in parts)
    if pairs:
        feed |= {name: draw(rng, (length + 2, pairs), kind, 0.7) for name in ("cos", "sin")}
        cos, sin = feed["cos"][:length], feed["sin"][:length]
        first, second = (
            (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
            if interleaved
            else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
        )
        for x in q, k:
            a, b = x[..., first], x[..., second]
            x[..., first], x[..., second] = a * cos - b * sin, a * sin + b * cos
    keys, values = (it.repeat(heads // key_heads, 1) for it in (k, v))
    weights = np.tril(np.exp(q @ keys.mT * head**-0.5))
    y = (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(batch, length, -1)

    outputs, floats = ["y", "keys", "values"], list(feed)
    feed = {name: it.T.copy() if transposed else it for name, it in feed.items()}
    feed |= {"last": np.full(batch, length - 1, "i4"), "total": np.array(length, "i4")}
    attributes = {"num_heads": heads, "kv_num_heads": key_heads, "do_rotary": int(pairs > 0)}
    model = model_of(
        "GroupQueryAttention",
        feed,
        outputs,
        (floats + outputs) * (kind == "bf16"),
        floats * transposed,
        order=["q", "k", "v", "", "", "last", "total", "cos", "sin"],
        rotary_interleaved=int(interleaved),
        **attributes,
    )
    return model, feed, [y, k, v]


def residual_case(shape, kind, transposed=False):
    """SkipSimplifiedLayerNormalization with its sum. Returns the model, the feed and both results."""
    rng = np.random.default_rng(0)
    feed = {
        "x": draw(rng, shape, kind, 50),
        "skip": draw(rng, shape, kind),
        "gain": draw(rng, shape[-1:], kind),
    }
    total = (feed["x"] + feed["skip"]).astype(ml_dtypes.bfloat16 if kind == "bf16" else kind).astype("f8")
    y = total / np.sqrt(np.square(total).mean(-1, keepdims=True) + 0.25) * feed["gain"]
    feed["x"] = feed["x"].T.copy() if transposed else feed["x"]
    bfloat = [*feed, "y", "sum"] * (kind == "bf16")
    op = "SkipSimplifiedLayerNormalization"
    return (
        model_of(op, feed, ["y", "", "", "sum"], bfloat, ["x"] * transposed, epsilon=0.25),
        feed,
        [y, total],
    )


def mixed_residual_case(shape, norm, carried):
    """A float32 stream beyond float16's range meets a float16 addend, and a product reads their norm."""
    rng, width = np.random.default_rng(0), shape[-1]
    feed = {"x": draw(rng, shape, "f2") + 1, "skip": draw(rng, shape, "f2", 9000)}
    weights = {"gain": draw(rng, [width], "f2"), "shift": draw(rng, [width], "f2"), "large": np.float16(6e4)}
    weights |= {"w": np.eye(width, dtype="f2"), "factor": np.float16(2**-14 if carried == "s" else 1)}
    graph = f"""g (float16{shape} x, float16{shape} skip) => (y, z) {{
        stream = Mul(x, large) s = Add(stream, skip) n = {norm}
        y = MatMul(n, w) z = Mul({carried}, factor) }}"""
    total = feed["x"].astype("f8") * 6e4 + feed["skip"]
    centred = total if "Simplified" in norm else total - total.mean(-1, keepdims=True)
    y = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True)) * weights["gain"]
    y += weights["shift"] * ("shift" in norm)
    return parse(graph, **weights), feed, [y, total * 2**-14 if carried == "s" else y]
