import numpy as np
from harness import Node
from onnx import helper

from .draw import EVERY_TYPE, FLOATS, INTEGERS, NUMBERS, generator


def pair(g, dtype, other=None, **bounds):
    shape = g.shape(g.int(0, 4))
    return g.tensor(g.broadcastable(shape), dtype, **bounds), g.tensor(
        g.broadcastable(shape), other or dtype, **bounds
    )


def nonzero(values):
    return np.where(values == 0, values.dtype.type(3), values)


@generator()
def arithmetic(g):
    return Node(g.pick("Add", "Sub", "Mul", "Max", "Min"), *pair(g, g.pick(*NUMBERS, *INTEGERS)))


@generator()
def variadic(g):
    shape, dtype = g.shape(g.int(0, 3)), g.pick("f4", "f4", "f8")
    return Node(
        g.pick("Sum", "Mean", "Max", "Min"),
        *(g.tensor(g.broadcastable(shape), dtype) for _ in range(g.int(1, 4))),
    )


@generator()
def division(g):
    a, b = pair(g, g.pick(*NUMBERS, *INTEGERS))
    return g.pick(
        Node("Div", a, nonzero(b)), Node("Mod", a, nonzero(b), fmod=g.flag() or int(a.dtype.kind == "f"))
    )


@generator()
def power(g):
    base, exponent = pair(g, g.pick("f4", "f8", "i4", "i8"), g.pick("f4", "i4", "i8"), low=-3, high=3)
    if exponent.dtype.kind == "f":
        base = np.asarray(np.abs(base))
    fixed = g.stored_or_fed(g.pick(2, 3, 1, 0), exponent.dtype)
    return Node("Pow", nonzero(base), g.pick(exponent, fixed))


@generator()
def math(g):
    anywhere = [
        "Abs",
        "Neg",
        "Floor",
        "Ceil",
        "Round",
        "Sign",
        "Exp",
        "Sinh",
        "Cosh",
        "Tanh",
        "Asinh",
        "Atan",
        "Sin",
        "Cos",
        "Erf",
    ]
    op = g.pick(*anywhere, "Sqrt", "Reciprocal", "Log", "Tan", "Asin", "Acos", "Atanh", "Acosh")
    low, high = (-4, 4) if op in anywhere else (1.1, 9) if op == "Acosh" else (0.05, 0.9)
    wide = ["f8"] if op in ("Abs", "Neg", "Floor", "Round", "Exp", "Log", "Sqrt", "Tanh") else []
    integers = ["i1", "i4", "i8"] if op in ("Abs", "Neg", "Sign") else []
    return Node(op, g.tensor(g.shape(g.int(0, 4)), g.pick("f4", "f2", *wide, *integers), low, high))


@generator()
def activation(g):
    x, alpha = g.tensor(g.shape(g.int(0, 4)), g.pick("f4", "f4", "f2"), -8, 8), g.pick(None, 0.3, 1.7)
    return g.pick(
        Node(g.pick("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", "ms.Gelu"), x),
        Node(g.pick("LeakyRelu", "ThresholdedRelu", "Elu", "ms.QuickGelu"), x, alpha=alpha),
        Node("Celu", x.astype("f4"), alpha=alpha),
        Node("Selu", x, alpha=alpha, gamma=g.pick(None, 2.0)),
        Node("HardSigmoid", x, alpha=alpha, beta=g.pick(None, 0.1)),
        Node("Gelu", x, approximate=g.pick("none", "tanh")),
        Node("Shrink", x.astype(g.pick("f4", "i4")), bias=g.pick(None, 1.5), lambd=g.pick(None, 2.0)),
        Node("PRelu", x, g.tensor(g.broadcastable(x.shape), x.dtype)),
    )


@generator()
def biased_gelu(g):
    shape = g.shape(g.int(1, 3), least=1)
    return Node(g.pick("ms.BiasGelu", "ms.FastGelu"), g.tensor(shape), g.tensor(shape[-1:]))


@generator()
def clip(g):
    x = g.tensor(g.shape(g.int(0, 4)), g.pick(*NUMBERS, "i1", "u1"))
    low, high = (g.pick(None, g.weight([], x.dtype)) for _ in range(2))
    return g.pick(
        Node("Clip", x, low, high), Node("Clip", x.astype("f4"), opset=10, min=-0.5, max=g.pick(None, 0.25))
    )


@generator()
def logic(g):
    (a, b), flags = pair(g, g.pick(*NUMBERS), low=-2, high=2), pair(g, "?")
    special = np.where(a > 1, np.inf, np.where(a < -1, -np.inf, np.where(a > 0, np.nan, a))).astype("f4")
    return g.pick(
        Node(g.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), a, b),
        Node(g.pick("And", "Or", "Xor", "Equal"), *flags),
        Node("Not", flags[0]),
        Node("Where", g.tensor(g.broadcastable(a.shape), "?"), a, b),
        Node(g.pick("IsNaN", "Sign", "Relu", "Abs"), special),
        Node("IsInf", special, detect_negative=g.flag(), detect_positive=g.flag()),
    )


@generator()
def bits(g):
    shape, dtype, unsigned = g.shape(g.int(0, 3)), g.pick(*INTEGERS), np.dtype(g.pick("u1", "u4", "u8"))
    amounts = g.tensor(g.broadcastable(shape), unsigned, 0, 8 * unsigned.itemsize - 1)
    return g.pick(
        Node(
            g.pick("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
            g.whole_range(shape, dtype),
            g.whole_range(shape, dtype),
        ),
        Node("BitwiseNot", g.whole_range(shape, dtype)),
        Node("BitShift", g.whole_range(shape, unsigned), amounts, direction=g.pick("LEFT", "RIGHT")),
    )


@generator()
def cast(g):
    source, target = np.dtype(g.pick(*EVERY_TYPE, *INTEGERS)), np.dtype(g.pick(*EVERY_TYPE, *INTEGERS))
    x = g.tensor(g.shape(g.int(0, 3)), source, 0 if target.kind == "u" and source.kind == "f" else -100, 100)
    return g.pick(
        Node("Cast", x, to=helper.np_dtype_to_tensor_dtype(target)), Node("CastLike", x, np.zeros(1, target))
    )


@generator()
def inference_dropout(g):
    x = g.tensor(g.shape(g.int(0, 3)), g.pick(*FLOATS))
    return Node(
        "Dropout", x, g.pick(None, np.array(0.3, "f4")), g.pick(None, np.array(False)), outputs=g.int(1, 2)
    )
