"""The settings of a fine-tuning run."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..generation._sampling import checked_count, checked_number

SCHEDULES = ("cosine", "linear", "constant")
# A run may go on with other values of these.
_FREE = ("steps", "eval_every", "save_every")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    steps: int = 200
    learning_rate: float = 2e-4
    batch_size: int = 4
    accumulate: int = 1
    schedule: str = "cosine"
    warmup: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    rank: int = 8
    alpha: float | None = None
    targets: Sequence[str] = ()
    max_length: int | None = None
    seed: int = 0
    eval_every: int = 50
    save_every: int = 50

    def __post_init__(self) -> None:
        def tidy(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        counts = dict.fromkeys(["steps", "batch_size", "accumulate", "rank", "eval_every", "save_every"], 1)
        for name, least in (counts | {"seed": 0, "warmup": 0, "max_length": 2}).items():
            if name not in ("warmup", "max_length") or getattr(self, name) is not None:
                tidy(name, checked_count(name, getattr(self, name), least))
        tidy("alpha", 2 * self.rank if self.alpha is None else self.alpha)
        for name in "learning_rate", "alpha":
            tidy(name, checked_number(name, getattr(self, name), "above 0", lambda it: it > 0))
        for name in "weight_decay", "max_grad_norm":
            tidy(name, checked_number(name, getattr(self, name), "of at least 0", lambda it: it >= 0))
        if self.schedule not in SCHEDULES:
            raise ValueError(f"schedule is {self.schedule!r}, expected {', '.join(SCHEDULES)}")
        tidy("targets", [self.targets] if isinstance(self.targets, str) else list(self.targets))

    def rate(self, done: int) -> float:
        """For the step that follows that many."""
        warmup = min(self.steps // 20, 100) if self.warmup is None else self.warmup
        if done < warmup:
            return self.learning_rate * (done + 1) / (warmup + 1)
        way = (done - warmup) / (self.steps - warmup)
        shares = {"cosine": (1 + math.cos(math.pi * way)) / 2, "linear": 1 - way, "constant": 1}
        return self.learning_rate * shares[self.schedule]

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must have been made with."""
        return {name: it for name, it in dataclasses.asdict(self).items() if name not in _FREE}
