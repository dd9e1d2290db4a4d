import numpy as np
from harness import Const, Node, f32, i64

from .draw import FLOATS, generator


@generator()
def matmul(g):
    (m, k, n), batch, dtype = g.shape(3), g.shape(g.int(0, 2), 1, 3), g.pick(*FLOATS, "i4", "i8")
    a_is_vector, b_is_vector = g.pick(0, 0, 1), g.pick(0, 0, 1)
    # The CPU provider leaves empty sums unwritten in a batch, and in a product with a vector.
    k = max(k, len(batch), b_is_vector)
    a = [k] if a_is_vector else [*g.broadcastable(batch), m, k]
    b = [k] if b_is_vector else [*g.broadcastable(batch), k, n]
    return Node("MatMul", g.tensor(a, dtype), g.tensor(b, dtype))


@generator()
def gemm(g):
    (m, k, n), dtype, turn_a, turn_b = g.shape(3, 1), g.pick(*FLOATS), g.flag(), g.flag()
    a, b = g.tensor([k, m] if turn_a else [m, k], dtype), g.tensor([n, k] if turn_b else [k, n], dtype)
    common = {"transA": turn_a, "transB": turn_b, "alpha": g.pick(1.0, 0.5)}
    plain = Node(
        "Gemm",
        a,
        b,
        g.pick(None, g.tensor(g.broadcastable([m, n]), dtype)),
        beta=g.pick(1.0, 0.0, -2.0),
        **common,
    )
    return g.pick(plain, plain, Node("ms.FusedMatMul", a.astype("f4")[None], b.astype("f4"), **common))


@generator()
def activated_gemm(g):
    (m, k, n), alpha = g.shape(3, 1), {"activation_alpha": 0.3}
    name, parameters = g.pick(
        *((name, {}) for name in ["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"]),
        *((name, alpha) for name in ["LeakyRelu", "ThresholdedRelu", "Elu"]),
        ("Selu", alpha | {"activation_gamma": 1.2}),
        ("HardSigmoid", alpha | {"activation_beta": 0.4}),
    )
    inputs = g.tensor([m, k]), g.tensor([n, k]), g.pick(None, g.tensor([n]))
    return Node("ms.FusedGemm", *inputs, transB=1, alpha=g.pick(1.0, 0.5), activation=name, **parameters)


@generator()
def fused_matmul_batches(g):
    (m, k, n, batch), first_a, first_b = g.shape(4, 1), g.flag(), g.flag()
    a, b = (
        g.tensor([m, batch, k] if first_a else [batch, m, k]),
        g.tensor([k, batch, n] if first_b else [batch, k, n]),
    )
    return Node("ms.FusedMatMul", a, b, transBatchA=first_a, transBatchB=first_b)


@generator()
def einsum(g):
    equation = g.pick(
        "ij,jk->ik",
        "bhqd,bhkd->bhqk",
        "ii->i",
        "ii",
        "ij->",
        "...i,...i->...",
        "i,j",
        "ij,jk,kl->li",
        "Ab,bc",
        "b i j -> j b",
        "...ij,jk",
    )
    sizes, dtype = {label: g.dim(1, 4) for label in "Abcdhijklq*"}, g.pick("f4", "f8")
    terms = equation.replace(" ", "").replace("...", "**").split("->")[0].split(",")
    return Node(
        "Einsum", *(g.tensor([sizes[label] for label in term], dtype) for term in terms), equation=equation
    )


@generator()
def determinant(g):
    side = g.dim(1)
    return Node("Det", g.tensor([*g.shape(g.int(0, 2), 1), side, side]))


@generator()
def softmax(g):
    op = g.pick("Softmax", "LogSoftmax", "Hardmax")
    x = g.tensor(g.shape(g.int(1, 4)), "f4" if op == "Hardmax" else g.pick(*FLOATS), -9, 9)
    return Node(op, x, axis=g.axis(x.ndim), opset=g.pick(11, 13))


# Dividing by the deviation of two or three close values magnifies float32's rounding.
NORM_TOLERANCE = 2e-4


@generator(NORM_TOLERANCE)
def layer_norm(g):
    x = g.tensor([*g.shape(g.int(0, 2), 1), g.dim(3, 9)], g.pick("f4", "f4", "f2"))
    axis, epsilon = g.axis(x.ndim), g.pick(None, 0.1)
    scale, bias = (
        g.tensor(g.pick(x.shape[axis:], x.shape[axis:], g.broadcastable(x.shape[axis:])), x.dtype)
        for _ in range(2)
    )
    return g.pick(
        Node(
            "LayerNormalization",
            x,
            scale,
            g.pick(None, bias),
            axis=axis,
            epsilon=epsilon,
            outputs=g.pick(1, 3),
        ),
        Node("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, opset=23),
        Node("SimplifiedLayerNormalization", x, scale, axis=axis, epsilon=epsilon),
    )


@generator(NORM_TOLERANCE)
def channel_norms(g):
    groups, dtype = g.int(1, 3), g.pick("f4", "f4", "f2")
    channels = groups * g.int(1, 3)
    x = g.tensor([g.dim(1), channels, *g.shape(g.int(1, 3), 3)], dtype)
    scale, bias, mean = (g.weight([channels], dtype) for _ in range(3))
    training = g.flag()
    batch = [x, scale, bias, mean, g.weight([channels], dtype, 0.5, 2)]
    image = g.tensor([g.dim(1), *g.shape(3, 2)])
    return g.pick(
        Node("BatchNormalization", *batch, opset=g.pick(7, 9)),
        Node(
            "BatchNormalization", *batch, training_mode=training, momentum=0.7, outputs=3 if training else 1
        ),
        Node("InstanceNormalization", x, scale, bias, epsilon=g.pick(None, 0.1)),
        Node("GroupNormalization", x, scale, bias, num_groups=groups),
        Node("MeanVarianceNormalization", image, axes=g.pick(None, [1, 2, 3])),
        Node("LpNormalization", image * (image > 0), axis=g.axis(4), p=g.int(1, 2)),
        Node(
            "LRN", image, size=g.pick(1, 3, 5, 11), alpha=0.5, beta=g.pick(None, 0.5), bias=g.pick(None, 2.0)
        ),
    )


@generator(NORM_TOLERANCE)
def skip_norm(g):
    width, centred, dtype = g.int(4, 9), g.flag(), g.pick("f4", "f2")
    x = g.tensor([*g.shape(2, 1), width], dtype)
    skip = g.tensor(g.pick(x.shape, x.shape[1:]), dtype)
    vectors = [
        g.weight([width], dtype),
        *(g.pick(None, g.weight([width], dtype)) for _ in range(1 + centred)),
    ]
    op = "ms.SkipLayerNormalization" if centred else "ms.SkipSimplifiedLayerNormalization"
    return Node(
        op, x, skip, *vectors, epsilon=g.pick(None, 0.1), outputs=g.pick(1, [True, False, False, True])
    )


@generator(NORM_TOLERANCE)
def embed_norm(g):
    shape, width, segments = g.shape(2, 1), g.int(4, 9), g.flag()
    ids, kinds, places = (g.tensor(shape, "i4", 0, rows - 1) for rows in (20, 2, 6))
    words, place_table, kind_table = (Const(g.tensor([rows, width], rng=g.model)) for rows in (20, 6, 2))
    mask = (np.arange(shape[1]) < g.tensor([shape[0], 1], "i4", 0, shape[1])).astype("i4")
    inputs = [ids, kinds if segments else None, words, place_table, kind_table if segments else None]
    inputs += [Const(g.tensor([width], rng=g.model)) for _ in range(2)]
    return Node(
        "ms.EmbedLayerNormalization", *inputs, g.pick(None, mask), g.pick(None, places), outputs=g.int(2, 3)
    )


@generator()
def losses(g):
    batch, classes, rest = g.dim(1), g.dim(2), g.shape(g.int(0, 2), 1)
    scores, labels = g.tensor([batch, classes, *rest]), g.tensor([batch, *rest], "i8", 0, classes - 1)
    inputs = scores, labels, g.pick(None, g.tensor([classes], low=0.5, high=2))
    common = {"reduction": g.pick("mean", "sum", "none"), "ignore_index": g.pick(None, 1)}
    return g.pick(
        Node("NegativeLogLikelihoodLoss", *inputs, **common),
        Node("SoftmaxCrossEntropyLoss", *inputs, outputs=g.int(1, 2), **common),
    )


@generator()
def recurrent(g):
    op, gates, functions = g.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, hidden, features, (steps, batch) = (
        g.pick("forward", "reverse", "bidirectional"),
        g.int(1, 4),
        g.int(1, 3),
        g.shape(2, 1),
    )
    ways = 1 + (direction == "bidirectional")

    def maybe(value):
        return g.pick(None, value)

    inputs = [
        g.tensor([steps, batch, features]),
        *(g.weight([ways, gates * hidden, n], "f4", -1, 1) for n in (features, hidden)),
    ]
    inputs += [
        maybe(g.weight([ways, 2 * gates * hidden])),
        maybe(g.tensor([batch], "i4", 0, steps)),
        maybe(g.tensor([ways, batch, hidden])),
    ]
    attributes = {"direction": direction, "hidden_size": hidden, "clip": maybe(0.8)}
    if g.flag():
        count = functions * ways
        attributes |= {
            "activations": ["HardSigmoid"] * count,
            "activation_alpha": [0.3] * count,
            "activation_beta": [0.4] * count,
        }
    if op == "GRU":
        attributes["linear_before_reset"] = g.flag()
    if op == "LSTM":
        inputs += [maybe(g.tensor([ways, batch, hidden])), maybe(g.weight([ways, 3 * hidden]))]
        attributes["input_forget"] = g.flag()
    return Node(op, *inputs, outputs=2 + (op == "LSTM"), **attributes)


# ONNX Runtime's transforms of lengths that are no power of two lose about this much.
@generator(1e-4)
def fourier(g):
    rank, inverse, real = g.int(2, 3), g.flag(), g.flag()
    x, axis = g.tensor([*g.shape(rank, 2, 9), 2 - real]), g.int(1, rank - 1)
    length, common = (
        g.pick(None, i64(g.dim(2, 12))),
        {"inverse": inverse, "onesided": g.flag() * (real != inverse)},
    )
    if inverse and common["onesided"] and length is not None:
        length = i64(2 * x.shape[axis] - g.free(1, 2))
    return g.pick(
        Node("DFT", x, length, opset=17, axis=axis, **common),
        Node("DFT", x, length, g.parameter(axis), **common),
    )


@generator(1e-4)
def short_time_fourier(g):
    length = g.dim(2, 9)
    signal, window = g.tensor([g.dim(1, 2), g.dim(9, 30), 1]), g.pick(None, g.tensor([length]))
    return Node("STFT", signal, i64(g.dim(1)), window, i64(length), onesided=g.flag())


@generator()
def windows(g):
    mel = Node(
        "MelWeightMatrix", i64(g.dim(1, 12)), i64(g.dim(8, 200)), i64(16000), f32(g.pick(0, 50)), f32(7000)
    )
    return g.pick(
        Node(g.pick("HannWindow", "HammingWindow", "BlackmanWindow"), i64(g.dim(2, 40)), periodic=g.flag()),
        mel,
    )
