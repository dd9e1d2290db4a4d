"""Models whose answer depends on the order in which elements are visited. They differ only on a GPU.

The form is that of field_cases.py.
"""

import numpy as np
from field_cases import Case, Draw, build


def case_argmax_among_nans() -> Case:
    """A NaN is somewhere along the axis, or everywhere."""
    draw = Draw(27)
    model = build(
        """g (float[R,C] x) => (int64[C] down, int64[R] across, int64[R] least) {
            down = ArgMax <axis = 0, keepdims = 0> (x)
            across = ArgMax <axis = 1, keepdims = 0> (x)
            least = ArgMin <axis = 1, keepdims = 0> (x)
        }"""
    )
    first, later = draw(4, 60), draw(4, 60)
    first[0, 0], later[2, 7] = np.nan, np.nan
    return model, [{"x": x} for x in (np.full((4, 60), np.nan, "f4"), first, later)]


def case_scatter_with_repeated_indices() -> Case:
    """Exported `x[i] = v` repeats an index; the CPU provider and PyTorch keep the last update."""
    draw = Draw(29)
    model = build(
        """g (float[8,16] x, int64[N,1] rows, float[N,16] new, int64[N,16] cells)
            => (float[8,16] by_row, float[8,16] by_cell) {
            by_row = ScatterND(x, rows, new)
            by_cell = ScatterElements(x, cells, new)
        }"""
    )
    feeds = [
        {
            "x": draw(8, 16),
            "rows": draw.rng.integers(0, 8, (n, 1)),
            "new": draw(n, 16),
            "cells": draw.rng.integers(0, 8, (n, 16)),
        }
        for n in (3, 8, 40)
    ]
    return model, feeds
