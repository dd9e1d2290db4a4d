from harness import Node

from .draw import generator


@generator()
def attention_gradient(g):
    key_heads, head, value_head, dtype = g.int(1, 2), g.pick(8, 32), g.pick(8, 40), g.pick("f4", "f4", "f2")
    heads, batch, queries, keys = key_heads * g.int(1, 2), g.dim(1, 2), g.dim(1, 40), g.dim(1, 40)
    sizes = [(heads, queries, head), (key_heads, keys, head), (key_heads, keys, value_head)]
    inputs = [
        g.tensor([batch, *dims], dtype, -1, 1) for dims in [*sizes, *[(heads, queries, value_head)] * 2]
    ]
    mask = g.pick(None, g.tensor([batch, 1, queries, keys], "?"), g.tensor([queries, keys], dtype))
    return Node(
        "ort_mlx.AttentionGrad", *inputs, mask, is_causal=g.flag(), scale=g.pick(None, 0.2), outputs=3
    )


@generator()
def blockwise_int8(g):
    shape = [g.dim(1, 5), g.dim(1, 300)]
    scales = g.tensor([-(-shape[0] * shape[1] // 256)], "f2")
    return g.pick(
        Node("ort_mlx.BlockwiseQuantize", g.tensor(shape, g.pick("f4", "f2")), outputs=3),
        Node("ort_mlx.BlockwiseDequantize", g.tensor(shape, "i1", -127, 127), scales),
    )
