import numpy as np
from harness import Node, i64

from .draw import generator


def lengths(g):
    """A batch, and lengths on both sides of where Metal changes kernel."""
    return g.dim(1, 3), g.dim(1, 12), g.dim(1, 12)


@generator()
def standard_attention(g):
    (batch, queries, keys), key_heads, head, dtype = (
        lengths(g),
        g.int(1, 2),
        g.pick(4, 32, 64),
        g.pick("f4", "f4", "f2"),
    )
    heads, value_head, past, packed = (
        key_heads * g.int(1, 3),
        g.pick(head, 8),
        g.pick(None, g.dim()),
        g.flag(),
    )

    def states(count, length, width):
        return g.tensor([batch, length, count * width] if packed else [batch, count, length, width], dtype)

    causal = g.flag()
    # The CPU provider lets a single query after a past see all new keys, against the standard.
    keys = 1 if causal and queries == 1 and past is not None else keys
    total = keys + (past or 0)
    mask_shape = g.pick([queries, total], [batch, 1, queries, total], [batch, heads, queries, total])
    mask = g.pick(None, g.tensor(mask_shape, "?"), g.tensor(mask_shape, dtype))
    inputs = [
        states(heads, queries, head),
        states(key_heads, keys, head),
        states(key_heads, keys, value_head),
        mask,
    ]
    if past is None:
        inputs += [None, None, g.pick(None, g.tensor([batch], "i8", 1, keys))]
    else:
        inputs += [g.tensor([batch, key_heads, past, width], dtype) for width in (head, value_head)]
    attributes = {
        "is_causal": causal,
        "scale": g.pick(None, 0.1),
        "softcap": g.pick(None, None, 2.0),
        "qk_matmul_output_mode": g.pick(0, 1, 3),
    }
    if packed:
        attributes |= {"q_num_heads": heads, "kv_num_heads": key_heads}
    return Node(
        "Attention",
        *inputs,
        opset=24,
        outputs=[True, past is not None, past is not None, g.int(0, 2) == 0],
        **attributes,
    )


def padding_mask(g, batch, queries, total, two_sided):
    ends = g.tensor([batch], "i4", 1, total)
    bounds = np.concatenate([ends, ends // 3]) if two_sided else ends
    raw = g.tensor([batch, queries, total], "i4", 0, 1)
    # A masked score is rounded to a thousandth, so each row keeps its first key.
    raw[..., 0] = 1
    return g.pick(None, ends, bounds, raw[:, 0].copy(), raw)


@generator()
def projected_attention(g):
    (batch, length, _), heads, head, past, causal = (
        lengths(g),
        g.int(1, 3),
        g.pick(4, 32),
        g.pick(None, g.dim(1)),
        g.flag(),
    )
    widths = [heads * head] * 2 + [heads * (head if past else g.pick(head, 6))]
    total = length + (past or 0)
    inputs = [
        g.tensor([batch, length, 5]),
        g.weight([5, sum(widths)], "f4", -0.5, 0.5),
        g.weight([sum(widths)]),
        padding_mask(g, batch, length, total, not causal),
    ]
    inputs += [
        past and g.tensor([2, batch, heads, past, head]),
        None if past else g.pick(None, g.tensor([1, heads, length, total])),
    ]
    return Node(
        "ms.Attention",
        *inputs,
        num_heads=heads,
        qkv_hidden_sizes=widths,
        unidirectional=causal,
        scale=g.pick(None, 0.2),
        outputs=2 if past else 1,
    )


@generator()
def multi_head_attention(g):
    (batch, queries, keys), heads, head, form = (
        lengths(g),
        g.int(1, 3),
        g.pick(4, 32),
        g.pick("plain", "past", "heads"),
    )
    causal, past = g.flag() * (form != "heads"), g.dim(1) * (form == "past")
    keys = queries if causal else keys
    k, v = (
        g.tensor([batch, heads, keys, head] if form == "heads" else [batch, keys, heads * head])
        for _ in range(2)
    )
    inputs = [g.tensor([batch, queries, heads * head]), k, v, g.pick(None, g.weight([3 * heads * head]))]
    inputs += [
        padding_mask(g, batch, queries, keys + past, False),
        g.pick(None, g.tensor([batch, 1, queries, keys + past])),
    ]
    inputs += [g.tensor([batch, heads, past, head]) for _ in range(2 * (form == "past"))]
    return Node(
        "ms.MultiHeadAttention", *inputs, num_heads=heads, unidirectional=causal, outputs=3 if past else 1
    )


@generator()
def rotary(g):
    (batch, length, _), heads, head, dtype = lengths(g), g.int(1, 3), g.pick(4, 8), g.pick("f4", "f2")
    x, rotated = (
        g.tensor(g.pick([batch, heads, length, head], [batch, length, heads * head]), dtype),
        g.pick(0, 2),
    )
    pairs, positions = (rotated or head) // 2, g.tensor([batch, length], "i8", 0, 19)
    tables, own = (
        [make(shape, dtype) for _ in range(2)]
        for make, shape in ((g.weight, [20, pairs]), (g.tensor, [batch, length, pairs]))
    )
    common = {"num_heads": heads, "interleaved": g.flag(), "rotary_embedding_dim": rotated, "opset": 23}
    return g.pick(
        Node("RotaryEmbedding", x, *tables, positions, **common),
        Node("RotaryEmbedding", x, *own, **common),
        Node("ms.RotaryEmbedding", x, g.pick(positions, i64([g.free(0, 7)])), *tables, **common),
    )


@generator()
def multimodal_rotary(g):
    (batch, length, _), heads, head, dtype = lengths(g), g.int(1, 3), g.pick(8, 16, 24), g.pick("f4", "f2")
    x = g.tensor(g.pick([batch, heads, length, head], [batch, length, heads * head]), dtype)
    pairs = (rotated := g.pick(0, 6)) // 2 or head // 2
    first, second = sorted(g.ints(2, 0, pairs))
    return Node(
        "ms.MRotaryEmbedding",
        x,
        g.tensor([3, batch, length], "i8", 0, 19),
        *(g.weight([20, pairs], dtype) for _ in range(2)),
        num_heads=heads,
        interleaved=g.flag(),
        rotary_embedding_dim=rotated,
        mrope_section=[first, second - first, pairs - second],
        mrope_layout=g.flag(),
        scale=g.pick(1.0, 0.7),
    )
