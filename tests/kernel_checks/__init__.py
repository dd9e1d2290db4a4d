"""Runs the text of kernels/metal on the host, behind the signature that MLX generates for Metal."""

from .runner import Runner

__all__ = ["Runner"]
