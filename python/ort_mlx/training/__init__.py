"""Gradients of any model, and fine-tuning with LoRA."""

from ._finetune import finetune
from ._gradient import Gradient, gradient
from ._state import Losses

__all__ = ["Gradient", "Losses", "finetune", "gradient"]
