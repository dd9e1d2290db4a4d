"""float16 models whose inputs and outputs fit the type, while a value in between does not.

The form is that of field_cases.py. The CPU provider keeps float32 between such nodes, and gets them right.
"""

import numpy as np
from field_cases import Case, Draw, build


def f16(value: object) -> np.ndarray:
    return np.array(value, np.float16)


def with_outliers(draw: Draw, *shape: int, peak: float) -> np.ndarray:
    x = draw(*shape, std=4)
    x[..., 3] = peak
    return x.astype(np.float16)


def case_fp16_spelled_layer_norm_with_outliers() -> Case:
    """One channel is near 800, so its square is beyond float16. Two spellings of the same norm."""
    draw = Draw(21)
    model = build(
        """g (float16[B,S,64] x) => (float16[B,S,64] usual, float16[B,S,64] moments) {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub(x, mean)
            squares = Pow(centred, two)
            variance = ReduceMean <axes = [-1]> (squares)
            padded = Add(variance, epsilon)
            spread = Sqrt(padded)
            unit = Div(centred, spread)
            usual = Mul(unit, gain)
            raw = Mul(x, x)
            second = ReduceMean <axes = [-1]> (raw)
            first = Mul(mean, mean)
            other = Sub(second, first)
            root = Sqrt(other)
            moments = Div(centred, root)
        }""",
        opset=14,
        two=f16(2),
        epsilon=f16(1e-5),
        gain=draw(64, mean=1, std=0.1, dtype="f2"),
    )
    return model, [{"x": with_outliers(draw, 1, n, 64, peak=790)} for n in (5, 1)]


def case_fp16_unit_length_embedding() -> Case:
    """Each square fits float16 but their sum does not; the result is a unit vector."""
    draw = Draw(23)
    model = build(
        """g (float16[B,1536] x) => (float16[B,1536] y) <int64[1] last = {-1}> {
            squares = Mul(x, x)
            total = ReduceSum(squares, last)
            length = Sqrt(total)
            y = Div(x, length)
        }"""
    )
    return model, [{"x": draw(n, 1536, std=7, dtype="f2")} for n in (1, 3)]


def case_fp16_residual_beyond_its_range() -> Case:
    """The residual stream passes 65,504 between two layers, and a norm brings it back."""
    draw = Draw(24)
    model = build(
        """g (float16[B,S,32] x) => (float16[B,S,32] y) {
            grown = Mul(x, gain)
            once = Add(x, grown)
            twice = Add(once, grown)
            shrunk = Mul(twice, small)
            y = SimplifiedLayerNormalization <axis = -1, epsilon = 1e-6> (shrunk, weight)
        }""",
        gain=f16(60),
        small=f16(0.01),
        weight=draw(32, mean=1, std=0.1, dtype="f2"),
    )
    return model, [{"x": with_outliers(draw, 1, n, 32, peak=900)} for n in (4, 1)]
