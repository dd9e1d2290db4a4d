"""What the hand-written models share."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


@dataclass
class Layer:
    """The weights whose names begin with `prefix`."""

    weights: dict[str, mx.array]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Layer":
        return Layer(self.weights, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> mx.array:
        return self.weights[self.prefix + name]

    def settled(self) -> "Layer":
        """Passing through a kernel leaves the weights where the device keeps its own results."""
        weights = {name: it * 1 for name, it in self.weights.items()}
        mx.eval(weights)
        return Layer(weights)

    def linear(self, x: mx.array) -> mx.array:
        return mx.addmm(self["bias"], x, self["weight"].T)

    def norm(self, x: mx.array, epsilon: float) -> mx.array:
        return mx.fast.layer_norm(x, self["weight"], self["bias"], epsilon)


def gelu(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x * 2**-0.5)) * 0.5


def split_heads(x: mx.array, heads: int, parts: int, padding: int = 0) -> list[mx.array]:
    x = x.reshape(*x.shape[:2], parts * heads, -1)
    if padding:
        x = mx.pad(x, [(0, 0), (0, 0), (0, 0), (0, padding)])
    return mx.split(x.swapaxes(1, 2), parts, axis=1)


def merge_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)


def attend(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    return merge_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5))


def on_numpy(model: Callable[..., list[mx.array]], *inputs: str) -> Run:
    compiled = mx.compile(model)

    def run(feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        outputs = compiled(*(mx.array(feed[name]) for name in inputs))
        mx.eval(outputs)
        return [np.array(it) for it in outputs]

    return run
