"""Generators of random nodes, one module for each group of op families."""

from . import attention, decoders, elementwise, functions, indexing, layers, movement, quantized, spatial
from .draw import PROPERTIES, Draw

__all__ = [
    "PROPERTIES",
    "Draw",
    "attention",
    "decoders",
    "elementwise",
    "functions",
    "indexing",
    "layers",
    "movement",
    "quantized",
    "spatial",
]
