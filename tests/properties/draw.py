"""The random source that generators draw a node from."""

import numpy as np
from harness import Const

FLOATS = ["f4", "f4", "f2", "f8"]
NUMBERS = [*FLOATS, "i4", "i8"]
INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
EVERY_TYPE = [*NUMBERS, "?", "u1", "i1"]

PROPERTIES = {}


def generator(tolerance=None):
    def register(function):
        PROPERTIES[function.__name__] = function, tolerance
        return function

    return register


class Draw:
    """Three streams, so that one node can be drawn again with new values, or with new shapes too.

    `pick`, `int`, `flag` and `weight` decide the model; `dim` and `free` decide a feed's shapes and
    parameters; `tensor` and `indices` decide its values.
    """

    def __init__(self, seed, shapes, values):
        self.model, self.shapes, self.values = (
            np.random.default_rng([seed, *key]) for key in ([0], [1, shapes], [2, values])
        )

    def pick(self, *choices):
        return choices[self.model.integers(len(choices))]

    def int(self, low, high):
        return int(self.model.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def flag(self):
        return self.int(0, 1)

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, least=0):
        chosen = self.model.permutation(rank)[: self.int(least, rank)]
        return [int(axis) - rank * self.flag() for axis in chosen]

    def free(self, low, high):
        return int(self.shapes.integers(low, high + 1))

    def dim(self, least=0, most=5):
        return 0 if least == 0 and self.shapes.random() < 0.06 else self.free(max(least, 1), most)

    def shape(self, rank, least=0, most=5):
        return [self.dim(least, most) for _ in range(rank)]

    def broadcastable(self, shape):
        return [dim if self.free(0, 3) else 1 for dim in shape[self.int(0, len(shape)) * self.flag() :]]

    def tensor(self, shape, dtype="f4", low=None, high=None, rng=None):
        rng, dtype = rng or self.values, np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(rng.random(shape) < 0.6)
        if dtype.kind == "f":
            return np.asarray(
                rng.standard_normal(shape) if low is None else rng.uniform(low, high, shape)
            ).astype(dtype)
        low, high = (-9, 9) if low is None else (low, high)
        return np.asarray(
            rng.integers(max(low, 0) if dtype.kind == "u" else low, high, shape, dtype, endpoint=True)
        )

    def whole_range(self, shape, dtype, rng=None):
        return self.tensor(shape, dtype, np.iinfo(dtype).min, np.iinfo(dtype).max, rng)

    def weight(self, shape, dtype="f4", low=None, high=None):
        return self.stored_or_fed(self.tensor(shape, dtype, low, high, self.model))

    def indices(self, shape, length, dtype="i8"):
        return self.tensor(shape, dtype, -length, max(length - 1, 0))

    def stored_or_fed(self, value, dtype=None):
        """`value` must come from the model's stream."""
        value = np.asarray(value, dtype)
        return Const(value) if self.flag() else value

    def parameter(self, values):
        return self.stored_or_fed(values, "i8")
