"""Generates text with the cache and the sampling on the device: `ort_mlx.generate(folder, prompt)`."""

from ._model import Model, generate, load_model
from ._reply import Reply, Token

__all__ = ["Model", "Reply", "Token", "generate", "load_model"]
