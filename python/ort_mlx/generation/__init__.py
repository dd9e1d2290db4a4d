"""Generates text with the cache and the sampling on the device: `ort_mlx.generate(folder, prompt)`."""

from ._model import Model, generate, load_model
from ._reply import Reply, Token
from ._transcript import Segment, transcribe

__all__ = ["Model", "Reply", "Segment", "Token", "generate", "load_model", "transcribe"]
