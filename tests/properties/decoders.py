import ml_dtypes
import numpy as np
from harness import RUNTIME, Const, Node

from .draw import generator


def maybe(g, value):
    return g.pick(None, value)


@generator()
def group_query_attention(g):
    key_heads, head, dtype, packed, rotary = (
        g.int(1, 2),
        g.pick(16, 64),
        g.pick("f4", "f4", "f2"),
        g.flag(),
        g.flag(),
    )
    heads, (batch, new, earlier) = (
        key_heads * g.int(1, 3),
        [(g.dim(1, 3), g.dim(1, 12), 0), (g.dim(1, 3), 1, g.dim(1, 9)), (1, g.dim(2, 12), g.dim(1, 9))][
            g.free(0, 2)
        ],
    )
    total, capacity = new + earlier, earlier + (new + 3) * g.free(0, 1)
    last = g.tensor([batch], "i4", 0 if new == 1 else total - 1, total - 1)
    last[0] = total - 1
    widths = [heads + 2 * key_heads] if packed else [heads, key_heads, key_heads]
    inputs = [*(g.tensor([batch, new, count * head], dtype) for count in widths), None, None][:3]
    inputs += [
        *(g.tensor([batch, key_heads, capacity, head], dtype) for _ in range(2)),
        last,
        np.array(total, "i4"),
    ]
    pairs = g.pick(head // 2, 8)
    tables = [g.weight([40, pairs], dtype, -1, 1) for _ in range(2)]
    inputs += [*tables, maybe(g, g.tensor([batch, new], "i8", 0, 20))] if rotary else [None] * 3
    inputs += [maybe(g, g.tensor([1, heads, new, total], dtype)), maybe(g, g.weight([heads], dtype))]
    attributes = {
        "do_rotary": rotary,
        "rotary_interleaved": g.flag(),
        "scale": maybe(g, 0.1),
        "softcap": g.pick(None, None, 2.0),
    }
    attributes |= {"local_window_size": maybe(g, g.int(1, 5)), "smooth_softmax": maybe(g, 1)}
    return Node(
        "ms.GroupQueryAttention", *inputs, num_heads=heads, kv_num_heads=key_heads, outputs=3, **attributes
    )


@generator()
def matmul_n_bits(g):
    bits, block, columns, rows, dtype = (
        g.pick(2, 4, 4, 8),
        g.pick(16, 32, 64, 128, 256),
        g.int(1, 300),
        g.int(1, 20),
        g.pick("f4", "f4", "f2"),
    )
    blocks, reordered = -(-columns // block), bits == 4 and g.int(0, 4) == 0
    weights, scales = (
        g.weight([rows, blocks, block * bits // 8], "u1", 0, 255),
        g.weight([rows, blocks], dtype, -0.02, 0.02),
    )
    packed, fractional = (
        g.weight([rows, -(-blocks * bits // 8)], "u1", 0, 255),
        g.weight([rows, blocks], dtype, 0, 3),
    )
    zeros = g.pick(None, None if reordered else packed, fractional if bits == 4 else None)
    order = g.weight([columns], "i4", 0, blocks - 1) if reordered else None
    x = g.tensor([*g.shape(g.int(1, 2), 1, 9), columns], dtype)
    return Node(
        "ms.MatMulNBits",
        x,
        weights,
        scales,
        zeros,
        order,
        maybe(g, g.weight([rows], dtype)),
        K=columns,
        N=rows,
        bits=bits,
        block_size=block,
    )


@generator()
def gather_block_quantized(g):
    rows, blocks, bits, dtype = g.int(2, 40), g.int(1, 3), g.pick(4, 8), g.pick("f4", "f2")
    indices, scales = g.indices(g.shape(g.int(0, 2), 1), rows), g.weight([rows, blocks], dtype)
    data, zeros = (g.weight([rows, -(-count * bits // 8)], "u1", 0, 255) for count in (16 * blocks, blocks))
    nibbles = [
        Const(g.tensor([rows, count], "i1", -8, 7, g.model).astype(ml_dtypes.int4))
        for count in (16 * blocks - 3, blocks)
    ]
    return g.pick(
        Node("ms.GatherBlockQuantized", data, indices, scales, maybe(g, zeros), bits=bits, block_size=16),
        Node(
            "ms.GatherBlockQuantized",
            nibbles[0],
            indices % 2,
            scales,
            maybe(g, nibbles[1]),
            block_size=16,
            gather_axis=g.flag(),
        ),
    )


@generator()
def matmul_bnb4(g):
    rows, columns, block = g.int(1, 9), g.int(1, 70), g.pick(16, 64)
    weights, peaks = (
        g.weight([-(-rows * columns // 2)], "u1", 0, 255),
        g.weight([-(-rows * columns // block)], "f4", 0.1, 2),
    )
    return Node(
        "ms.MatMulBnb4",
        g.tensor([g.dim(1), columns]),
        weights,
        peaks,
        K=columns,
        N=rows,
        block_size=block,
        quant_type=g.flag(),
    )


@generator()
def causal_conv(g):
    (batch, length), channels, taps = g.shape(2, 1), g.int(1, 4), g.int(2, 4)
    inputs = [
        g.tensor([batch, channels, length]),
        g.weight([channels, 1, taps]),
        maybe(g, g.weight([channels])),
    ]
    state = maybe(g, g.tensor([batch, channels, taps - 1]))
    return Node("ms.CausalConvWithState", *inputs, state, activation=g.pick("none", "silu"), outputs=2)


@generator()
def linear_attention(g):
    (batch, length), depth, width = g.shape(2, 1), g.int(2, 4), g.int(1, 4)
    heads, key_heads, states = g.pick((2, 2, 2), (4, 2, 2), (2, 2, 4))
    inputs = [
        g.tensor([batch, length, count], low=-0.5, high=0.5)
        for count in (heads * depth, key_heads * depth, states * width)
    ]
    inputs += [
        maybe(g, g.tensor([batch, states, depth, width])),
        g.tensor([batch, length, states * g.pick(1, depth)], low=-1, high=0),
    ]
    inputs += [g.tensor([batch, length, g.pick(1, states)], low=0, high=1)]
    rule = g.pick("linear", "gated", "delta", "gated_delta")
    return Node(
        "ms.LinearAttention",
        *inputs,
        q_num_heads=heads,
        kv_num_heads=states,
        update_rule=rule,
        scale=maybe(g, 0.3),
        outputs=2,
    )


@generator()
def linear_attention_gate(g):
    shape, dtype, has_rate = [*g.shape(2), g.int(1, 4)], g.pick("f4", "f2"), g.flag()
    a, b = (g.tensor(shape, dtype, -30, 30) for _ in range(2))
    vectors = [g.weight(shape[2:]) for _ in range(2)]
    return Node("ms.LinearAttentionGate", a, *vectors, b if has_rate else None, outputs=1 + has_rate)


@generator()
def gated_norm(g):
    group, dtype = g.int(1, 8), g.pick("f4", "f2")
    shape = [*g.shape(g.int(0, 2)), group * g.int(1, 3)]
    return Node(
        "ms.GatedRMSNorm",
        g.tensor(shape, dtype),
        g.weight([group], dtype),
        g.tensor(shape, dtype),
        activation=g.pick(None, "silu", "swish", "sigmoid") if RUNTIME >= (1, 32) else None,
        epsilon=maybe(g, 0.1),
    )


@generator()
def gated_add(g):
    shape, dtype = g.shape(g.int(1, 3)), g.pick("f4", "f2")
    return Node("ms.GatedAdd", *(g.tensor(it, dtype) for it in (shape, shape, [*shape[:-1], 1])))


@generator()
def mixture_of_experts(g):
    experts, hidden, inner, activation = (
        g.int(2, 5),
        g.pick(64, 128),
        g.pick(64, 192),
        g.pick("relu", "gelu", "silu", "identity", "swiglu"),
    )
    # With many tokens, they are sorted by expert.
    x = g.tensor([*g.shape(g.int(0, 1), 1), g.dim(1, g.pick(5, 80)), hidden])
    inputs, shapes = (
        [x, g.tensor([x.size // hidden, experts])],
        [(inner * (1 + (activation == "swiglu")), hidden), (hidden, inner)],
    )
    attributes = {
        "k": g.int(1, experts),
        "activation_type": activation,
        "normalize_routing_weights": g.flag(),
    }
    if activation == "swiglu":
        attributes |= {
            "swiglu_fusion": 1,
            "swiglu_limit": maybe(g, 0.7),
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
        }
    if g.flag():
        for rows, columns in shapes:
            inputs += [
                g.weight([experts, rows, columns], "f4", -0.1, 0.1),
                maybe(g, g.weight([experts, rows])),
            ]
        return Node("ms.MoE", *inputs, **attributes)
    bits, block, zeros = g.pick(4, 8), g.pick(None, 32), []
    for rows, columns in shapes:
        blocks = [columns // block] if block else []
        inputs += [Const(g.tensor([experts, rows, columns * bits // 8], "u1", 0, 255, g.model))]
        inputs += [
            Const(g.tensor([experts, rows, *blocks], "f4", 0, 0.2 / 2**bits, g.model)),
            maybe(g, g.weight([experts, rows])),
        ]
        zeros += [block and maybe(g, g.weight([experts, rows, blocks[0] * bits // 8], "u1", 0, 255))]
    return Node(
        "ms.QMoE", *inputs, None, None, None, *zeros, expert_weight_bits=bits, block_size=block, **attributes
    )
