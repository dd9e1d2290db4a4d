"""Time 200 layers of tiny tensors on MLX's CPU device, through this provider and from MLX's Python module.

The arithmetic is next to nothing, so this shows what each side spends on getting the work to MLX.
"""

import argparse
import functools
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import engines
import mlx.core as mx
import numpy as np
import onnx.parser
import timing
from report import table

LAYERS, WIDTH = 200, 8


def model_of(weights: np.ndarray, biases: np.ndarray) -> bytes:
    body = " ".join(
        f"p{n} = MatMul(x{n}, w{n}) s{n} = Add(p{n}, b{n}) x{n + 1} = Tanh(s{n})" for n in range(LAYERS)
    )
    graph = f"g (float[N,{WIDTH}] x0) => (float[N,{WIDTH}] x{LAYERS}) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 22]> {graph}')
    for letter, tensors in (("w", weights), ("b", biases)):
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(it, f"{letter}{n}") for n, it in enumerate(tensors)
        )
    return model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds, rng = parser.parse_args().rounds, np.random.default_rng(0)
    weights, biases, x = (
        rng.normal(0, 0.3, it).astype("f4") for it in [(LAYERS, WIDTH, WIDTH), (LAYERS, WIDTH), (4, WIDTH)]
    )
    mx.set_default_device(mx.cpu)
    layers = [(mx.array(w), mx.array(b)) for w, b in zip(weights, biases)]

    def forward(x: mx.array) -> mx.array:
        for w, b in layers:
            x = mx.tanh(mx.addmm(b, x, w))
        return x

    works = {}
    for label, mode, native in (("compiled", "auto", mx.compile(forward)), ("uncompiled", "never", forward)):
        session = engines.session(engines.OURS, model_of(weights, biases), device="cpu", compile=mode)
        works[f"ort-mlx, {label}"] = functools.partial(session.run, None, {"x0": x})
        works[f"MLX's Python module, {label}"] = lambda native=native: [np.array(native(mx.array(x)))]
    want = [np.array(forward(mx.array(x)))]
    for name, work in list(works.items()) * timing.WARM_UP_RUNS:
        if not timing.difference(work(), want) <= 1e-5:
            sys.exit(f"{name} gives another result")
    times = timing.in_turns(works, rounds, 0.1)
    print(table(["Side", "Milliseconds"], [[name, str(it)] for name, it in times.items()]))


if __name__ == "__main__":
    main()
