"""Time our own kernels on arrays that are already on the device, against MLX's.

Ours can only be reached through a model. So each time is the difference between a model that repeats the op
and one that does everything else, which leaves out the crossing to the host. MLX's are timed the same way.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import mlx.core as mx
import numpy as np
import onnx.parser
import onnxruntime as ort
import ort_mlx

Work = Callable[[], object]
REPEATS, RUNS = 16, 15
FLOAT, INT8, FLOAT16 = 1, 3, 10


def model_run(lines: list[str], results: list[str], declined: str = "") -> Work:
    """`lines` can call `fill`'s arrays by name. One element of each result crosses to the host."""
    ends = [f"flat{n} = Reshape({it}, all) last{n} = Gather(flat{n}, all)" for n, it in enumerate(results)]
    outputs = ", ".join(f"last{n}" for n in range(len(results)))
    body = "\n".join([*lines, *ends])
    text = f"""<ir_version: 10, opset_import: ["" : 22]>
        g (float seed) => ({outputs}) <int64[1] all = {{-1}}> {{ {body} }}"""
    model, options = ort_mlx.functions.attach(onnx.parser.parse_model(text)), ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    # Uncompiled, the ops around the timed one are not fused away.
    session = ort_mlx.session(model.SerializeToString(), options, compile="never", cpu_nodes=declined)
    return functools.partial(session.run, None, {"seed": np.array(0.5, "f4")})


def fill(name: str, shape: list[int], to: int = FLOAT) -> str:
    """An array that the device computes, so that it is packed and is no constant."""
    return f"""{name}_noise = RandomUniform <shape = {shape}, seed = 1.0> ()
        {name}_wide = Mul({name}_noise, seed) {name} = Cast <to = {to}> ({name}_wide)"""


def seconds_each(*pairs: tuple[Work, Work], repeats: int = REPEATS) -> list[float]:
    """Each pair is the work with the repeats, and without them."""
    times = np.zeros((RUNS + 2, len(pairs), 2))
    for run, pair, side in np.ndindex(times.shape):
        start = time.perf_counter()
        pairs[pair][side]()
        times[run, pair, side] = time.perf_counter() - start
    return [float(it[0] - it[1]) / repeats for it in np.median(times[2:], axis=0)]


def mlx_chain(op: Callable[[mx.array], mx.array], shape: list[int]) -> tuple[Work, Work]:
    x = mx.random.uniform(shape=shape)
    mx.eval(x)

    def repeat(count: int) -> None:
        mx.eval(functools.reduce(lambda it, _: op(it), range(count), x))

    return functools.partial(repeat, REPEATS + 1), functools.partial(repeat, 1)


def time_scans(side: int) -> None:
    print(
        "| CumSum | Ours, ms | mx.cumsum, ms | Ratio | Share of a copy's bandwidth |\n|---|---|---|---|---|"
    )
    for shape, axis in ([side, side], 0), ([side, side], 1), ([side * side], 0):

        def chain(count: int, shape: list[int] = shape, axis: int = axis) -> Work:
            sums = [f"x{n + 1} = CumSum(x{n}, axis)" for n in range(count)]
            return model_run(
                [fill("x0", shape), f"axis = Constant <value_int = {axis}> ()", *sums], [f"x{count}"]
            )

        native = mlx_chain(functools.partial(mx.cumsum, axis=axis), shape)
        ours, theirs, copy = seconds_each(
            (chain(REPEATS + 1), chain(1)), native, mlx_chain(mx.negative, shape)
        )
        cells = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.2f} | {copy / ours:.0%}"
        print(f"| {shape}, axis {axis} | {cells} |", flush=True)


def time_blockwise(size: int) -> None:
    print(f"\n| {size * 4 >> 20} MiB of float32 | ms | Share of a copy's bandwidth |\n|---|---|---|")
    # Each repeat needs an input of its own, or the provider would merge them.
    floats, integers = (
        [fill("x0", [size], to), *(f"x{n + 1} = Neg(x{n})" for n in range(REPEATS))] for to in (FLOAT, INT8)
    )
    integers.append(fill("scales", [size // 256], FLOAT16))
    calls = {
        "quantize": (floats, "y{0}, s{0}, o{0} = ort_mlx.BlockwiseQuantize(x{0})"),
        "dequantize": (integers, "y{0} = ort_mlx.BlockwiseDequantize(x{0}, scales)"),
    }
    for name, (inputs, call) in calls.items():
        with_calls = model_run(
            [*inputs, *map(call.format, range(REPEATS))], [f"y{n}" for n in range(REPEATS)]
        )
        without = model_run(inputs, [f"x{n}" for n in range(REPEATS)])
        ours, copy = seconds_each((with_calls, without), mlx_chain(mx.negative, [size]))
        # A copy moves 8 bytes for each value, and these move 5.
        print(f"| {name} | {ours * 1e3:.3f} | {(5 / ours) / (8 / copy):.0%} |", flush=True)


def time_attention(lengths: list[int]) -> None:
    print(
        "\n| AttentionGrad, 8 heads of 64 | Peak, MiB | Composed, MiB | ms | Composed, ms |\n"
        + "|---" * 5
        + "|"
    )
    names = ["Q", "K", "V", "Y", "dY"]
    for length in lengths:
        inputs = [fill(name, [1, 8, length, 64]) for name in names]
        call = f"a, b, c = ort_mlx.AttentionGrad({', '.join(names)})"
        # A declined call is replaced by its body, which then runs on MLX.
        forms = [model_run([*inputs, call], ["a", "b", "c"], it) for it in ("", "AttentionGrad")]
        without = model_run(inputs, names)
        times = seconds_each(*((form, without) for form in forms), repeats=1)
        peaks = [it["working_peak"] / 2**20 for it in ort_mlx.memory()[-3:-1]]
        cells = [*(f"{it:.0f}" for it in peaks), *(f"{it * 1e3:.1f}" for it in times)]
        print(f"| length {length} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--side", type=int, default=4096, help="of the scanned matrix; four times it is quantized"
    )
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8192])
    args = parser.parse_args()
    device = ort_mlx.get_device()
    print(device + (": SIMD-group matrices are emulated with shuffles" if "CUDA" in device else "") + "\n")
    time_scans(args.side)
    time_blockwise(4 * args.side**2)
    time_attention(args.lengths)


if __name__ == "__main__":
    main()
