"""Time this provider beside the CPU provider, and CoreML and WebGPU where they are installed."""

import argparse
import collections
import contextlib
import importlib
import importlib.util
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from .._library import EP_NAME, get_device
from .._runtime import append_execution_provider_library
from . import model, report
from .inputs import make_feed
from .result import Result, progress, table

_CPU, _WEBGPU_PLUGIN = "CPUExecutionProvider", "onnxruntime_ep_webgpu"
_WARM_UP_RUNS, _SLOWEST_SHOWN = 2, 15


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model.add_model_arguments(parser)
    parser.add_argument("--runs", type=_count, default=20, help="timed runs for each provider")
    parser.add_argument(
        "--profile",
        nargs="?",
        const="ort-mlx-trace.json",
        metavar="TRACE",
        help="also time each node, and write a trace for Perfetto",
    )


def _providers() -> list[str]:
    built_in = [
        it
        for it in ("CoreMLExecutionProvider", "WebGpuExecutionProvider")
        if it in ort.get_available_providers()
    ]
    return [EP_NAME, _CPU, *built_in, *filter(importlib.util.find_spec, [_WEBGPU_PLUGIN])]


def _open(provider: str, path: str, options: dict[str, str]) -> ort.InferenceSession:
    if provider == EP_NAME:
        return model.on_mlx(path, options)
    if provider != _WEBGPU_PLUGIN:
        return ort.InferenceSession(path, model.settings(), providers=[provider], enable_fallback=False)
    plugin, settings = importlib.import_module(provider), model.settings()
    append_execution_provider_library(settings, plugin.get_ep_name(), plugin.get_library_path())
    return ort.InferenceSession(path, settings, enable_fallback=False)


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's rusage starts from the parent's peak.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _measure(
    provider: str, path: str, options: dict[str, str], feed: model.Feed, runs: int
) -> dict[str, Any]:
    """Runs in a process of its own, so that loading is cold and the memory is this provider's."""
    ort.set_default_logger_severity(4)
    before, times = peak_bytes(), [time.perf_counter()]
    try:
        session = _open(provider, path, options)
        times.append(time.perf_counter())
        for _ in range(1 + _WARM_UP_RUNS + runs):
            session.run(None, feed)
            times.append(time.perf_counter())
    except Exception as error:  # noqa: BLE001
        return {"provider": provider, "error": " ".join(str(error).split())}
    load, first, *later = np.diff(times) * 1e3
    low, median, high = np.percentile(later[_WARM_UP_RUNS:], [10, 50, 90])
    milliseconds = {
        "load_ms": load,
        "first_run_ms": first,
        "median_ms": median,
        "p10_ms": low,
        "p90_ms": high,
    }
    return {"provider": provider, **milliseconds, "peak_bytes": peak_bytes() - before}


def _profile(session: ort.InferenceSession, feed: model.Feed, trace: str) -> list[tuple[str, float]]:
    """Milliseconds by node, slowest first. The first pass warms the kernels."""
    for _ in range(2):
        with report.collecting(profile=True) as events:
            session.run(None, feed)
    totals, slices, clock = collections.defaultdict[str, float](float), [], 0.0
    for step in report.of_kind(events, "step"):
        microseconds = step["seconds"] * 1e6
        slices.append(
            {"name": step["label"], "ph": "X", "pid": 1, "tid": 1, "ts": clock, "dur": microseconds}
        )
        clock += microseconds
        totals[step["label"]] += microseconds / 1e3
    Path(trace).write_text(json.dumps({"traceEvents": slices}))
    return sorted(totals.items(), key=lambda it: -it[1])


def _row(result: dict[str, Any]) -> list[str]:
    name = result["provider"].removesuffix("ExecutionProvider").replace(_WEBGPU_PLUGIN, "WebGPU")
    if "error" in result:
        return [name, "failed", *[""] * 4]
    spread = "{p10_ms:.2f} to {p90_ms:.2f}".format(**result)
    times = (f"{result[key]:.0f}" for key in ("load_ms", "first_run_ms"))
    return [name, f"{result['median_ms']:.2f}", spread, *times, f"{result['peak_bytes'] / 2**20:.0f}"]


def _strictest(path: str, on_mlx: ort.InferenceSession) -> ort.InferenceSession:
    """Drawn inputs must suit the CPU provider too, which refuses some shapes that we take."""
    with contextlib.suppress(Exception):
        return model.on_cpu(path, optimize_fully=False)
    return on_mlx


def run(args: argparse.Namespace) -> Result:
    path, options, results = model.find(args.model), dict(args.option), []
    with report.collecting() as events:
        session = model.on_mlx(path, options)
    feed, placement = make_feed(_strictest(path, session), path, args), report.placement_from(events)
    with report.collecting() as ran:
        session.run(None, feed)
    if args.profile and report.small_calls(ran):
        session = model.on_mlx(path, model.without_small_calls(options))
    by_node = _profile(session, feed, args.profile) if args.profile else []
    del session
    with progress("providers timed", len(_providers())) as bar:
        for provider in _providers():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                results.append(child.submit(_measure, provider, path, options, feed, args.runs).result())
            bar.update()

    device = "cpu" if options.get("device", "").lower() == "cpu" else get_device()
    heading = ["Provider", "Run, ms", "10th to 90th", "Load, ms", "First run, ms", "Peak memory, MiB"]
    parts = [f"{placement.summary()}; device: {device}", table([heading, *map(_row, results)])]
    parts += report.small_calls(ran)
    parts += [f"{it['provider']} failed: {it['error']}" for it in results if "error" in it]
    if args.profile:
        parts.append(
            table(
                [
                    ("ms", "Slowest nodes on MLX, each evaluated alone"),
                    *((f"{ms:.3f}", label) for label, ms in by_node[:_SLOWEST_SHOWN]),
                ]
            )
        )
        parts.append(f"Open {args.profile} in Perfetto for all of them.")
    shapes = {name: it.shape for name, it in feed.items()}
    data = {"device": device, "inputs": shapes, "providers": results, "ms_by_node": dict(by_node)}
    return Result(data, "\n\n".join(parts), "error" not in results[0])
