"""Generators of random nodes, one module for each group of op families."""

from . import attention, decoders, elementwise, functions, indexing, layers, movement, quantized, spatial
from .comparison import RUNS, compare_seeds
from .draw import PROPERTIES, Draw

__all__ = [
    "PROPERTIES",
    "RUNS",
    "Draw",
    "attention",
    "compare_seeds",
    "decoders",
    "elementwise",
    "functions",
    "indexing",
    "layers",
    "movement",
    "quantized",
    "spatial",
]
