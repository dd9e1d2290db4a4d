"""The ways to run a workload: three providers of ONNX Runtime, and hand-written MLX."""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort
import ort_mlx
from ort_mlx.cli import report
from workloads import Run, Workload

OURS, NATIVE, WEBGPU, CPU = "ort-mlx", "hand-written MLX", "WebGPU provider", "CPU provider"
# By default the smallest calls run on the CPU provider, and this keeps them on MLX.
ALL_ON_MLX = "ort-mlx, all on MLX"
# As many as a Mac has fast cores.
CPU_THREADS = 4
_WEBGPU_PLUGIN = "onnxruntime_ep_webgpu"


def other_providers() -> list[str]:
    return [WEBGPU, CPU] if importlib.util.find_spec(_WEBGPU_PLUGIN) else [CPU]


def available(workload: Workload) -> list[str]:
    return [OURS, *[NATIVE] * bool(workload.native), *other_providers()]


def _options(engine: str) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, CPU_THREADS
    if engine == OURS:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    elif engine == ALL_ON_MLX:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


def generating_model(folder: Path) -> ort_mlx.generation.Model:
    model = ort_mlx.load_model(folder, _options(ALL_ON_MLX))
    if not model.keeps_cache_on_device:
        raise SystemExit(f"{folder} is not one partition on MLX")
    return model


def session(engine: str, model: str | bytes, **our_options: str) -> ort.InferenceSession:
    options = _options(engine)
    if engine == ALL_ON_MLX:
        return ort_mlx.session(model, options, **our_options)
    if engine == OURS:
        ours = ort_mlx.session(model, options, **our_options)
        if {it.ep_name for it in ours.get_provider_graph_assignment_info()} != {ort_mlx.get_ep_name()}:
            raise SystemExit("some nodes were left to the CPU provider")
        return ours
    if engine == CPU:
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    plugin = importlib.import_module(_WEBGPU_PLUGIN)
    options.append_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    return ort.InferenceSession(model, options, enable_fallback=False)


def makes_small_calls(work: Callable[[], object]) -> bool:
    with report.collecting() as events:
        work()
    return bool(report.small_calls(events))


def prepare(workload: Workload, corpus: Path, scratch: Path) -> list[str]:
    """Writes what the engines load, and returns the paths of the ONNX models."""
    models = workload.models(corpus, scratch)
    if workload.native:
        import mlx.core as mx

        weights = importlib.import_module(f"native.{workload.native}").convert(*models)
        arrays = {name: mx.array(np.ascontiguousarray(it)) for name, it in weights.items()}
        mx.save_safetensors(scratch / workload.native, arrays)
    return models


def open_device(engine: str) -> None:
    """What a process pays once for MLX: its library, the device, and the product that ort-mlx starts with."""
    if engine == OURS:
        ort_mlx.get_device()
    elif engine == NATIVE:
        import mlx.core as mx

        square = mx.ones((128, 128))
        np.array(square @ square)


def preload(engine: str, workload: Workload) -> None:
    """Imports the hand-written model's code, which is not part of loading it."""
    if engine == NATIVE:
        importlib.import_module(f"native.{workload.native}")


def load(engine: str, workload: Workload, models: list[str], scratch: Path, settled: bool = True) -> Run:
    if engine != NATIVE:
        return workload.drive(*(session(engine, model, **workload.options) for model in models))
    import mlx.core as mx
    from native.layers import Layer

    model = Layer(mx.load(scratch / f"{workload.native}.safetensors"))
    mx.eval(model.weights)
    return importlib.import_module(f"native.{workload.native}").build(model.settled() if settled else model)
