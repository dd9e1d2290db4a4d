"""Builds small models, runs them on MLX alone, and compares with ONNX Runtime's CPU provider."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import ort_mlx
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from ort_mlx.cli import report
from ort_mlx.cli.model import settings, without_small_calls

# The CPU provider's faster QMoE kernels quantize its weights again, or its activations, and are no reference.
os.environ.update(ORT_USE_MLAS_Q4_GEMM_MOE="0", ORT_QMOE_CPU_QNBIT_GEMM="0")

MICROSOFT = "com.microsoft"
CORPUS = Path(os.environ.get("MLX_EP_CORPUS", "~/.cache/mlx-ep-corpus")).expanduser()
EXAMPLES = Path(__file__).parent.parent / "examples"
# A share of the largest expected magnitude.
TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}
RUNTIME = tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))
REFUSALS = (Fail, InvalidArgument, RuntimeException)
_rng = np.random.default_rng(0)


def restart_draws():
    _rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, dtype="f4", mean=0, std=1):
    return np.asarray(_rng.normal(mean, std, shape)).astype(dtype)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


@dataclass
class Const:
    """An input that is stored in the model."""

    value: np.ndarray


class Node:
    """One node with its input values. An op named `ms.X` is com.microsoft's, and `ort_mlx.X` is ours."""

    def __init__(self, op, *inputs, opset=22, outputs=1, **attributes):
        self.op, self.inputs, self.opset = op, inputs, opset
        self.outputs = [True] * outputs if isinstance(outputs, int) else outputs
        self.attributes = {key: value for key, value in attributes.items() if value is not None}

    def with_attribute(self, name, value):
        """For a name that the constructor takes for itself."""
        self.attributes[name] = value
        return self

    def __repr__(self):
        def show(it):
            value = it.value if isinstance(it, Const) else it
            if value is None:
                return "-"
            text = f"{value.dtype}{list(value.shape)}" + (f"={value.tolist()}" if 0 < value.size <= 8 else "")
            return f"const {text}" if isinstance(it, Const) else text

        return f"{self.op}-{self.opset}({', '.join(map(show, self.inputs))}) {self.attributes}"

    def feed(self):
        return {
            f"x{n}": it for n, it in enumerate(self.inputs) if it is not None and not isinstance(it, Const)
        }

    def model(self):
        inputs = ["" if it is None else f"x{n}" for n, it in enumerate(self.inputs)]
        outputs = [f"y{n}" if wanted else "" for n, wanted in enumerate(self.outputs)]
        prefix, _, op = self.op.rpartition(".")
        domain = MICROSOFT if prefix == "ms" else prefix
        node = helper.make_node(op, inputs, outputs, "node", domain=domain, **self.attributes)
        weights = {name: it.value for name, it in zip(inputs, self.inputs) if isinstance(it, Const)}
        return ort_mlx.functions.attach(
            make_model([node], self.feed(), filter(None, outputs), weights, self.opset)
        )


def make_model(nodes, feed, outputs, weights, opset=22):
    """The inputs have the feed's types and ranks, and free dimensions."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in feed.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(
        nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), stored
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=imports)


def parse(graph, opset=22, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "{MICROSOFT}" : 1]> {graph}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


# For a session whose calls are small and whose test is about what MLX does with them.
ALL_ON_MLX = without_small_calls({})


def session_options(log_level=4):
    """Optimizations are off, so that each side gets the nodes as they were written."""
    options = settings(as_reference=True)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = log_level, 1
    return options


def on_cpu(model):
    return ort.InferenceSession(
        model.SerializeToString(), session_options(), providers=["CPUExecutionProvider"]
    )


def on_mlx(model, log_level=4, **provider_options):
    """Fails to load if any node is left to the CPU provider."""
    options = session_options(log_level)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort_mlx.session(model.SerializeToString(), options, **provider_options)


def with_fallback(model, log_level=4, **provider_options):
    options = session_options(log_level)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return ort_mlx.session(model.SerializeToString(), options, **without_small_calls(provider_options))


def placement(session):
    """The op types of each MLX partition, and of the nodes on the CPU provider."""
    partitions, left = [], []
    for part in session.get_provider_graph_assignment_info():
        ops = sorted(node.op_type for node in part.get_nodes())
        if part.ep_name == ort_mlx.get_ep_name():
            partitions.append(ops)
        else:
            left += ops
    return partitions, sorted(left)


def primitives(session, feed, fused=True):
    """For each evaluation of a warm run, how often it runs each of MLX's primitives. With `fused` off, a
    GPU's fused kernels count as their parts."""
    for _ in range(2):
        session.run(None, feed)
    with report.collecting(count=True) as events:
        session.run(None, feed)
    counts = [Counter(it["primitives"]) for it in report.of_kind(events, "evaluation")]
    for count in counts * (not fused):
        for name in [it for it in count if it.startswith("Compiled")]:
            count.update(re.findall("[A-Z][a-z]+", name)[1:] * count.pop(name))
    return counts


def magnitude(value):
    """The largest finite one."""
    return float(np.abs(value[np.isfinite(value)].astype("f8")).max(initial=0))


def assert_same(got, want, tolerance=None, scales=None):
    """`tolerance` replaces the default for floats. For integers it is the difference allowed.

    It is a share of each output's largest magnitude, or of its entry in `scales`."""
    assert len(got) == len(want)
    for index, (ours, theirs) in enumerate(zip(got, want)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"output {index}"
        if theirs.dtype.kind == "f":
            scale = scales[index] if scales else magnitude(theirs)
            limit = max(tolerance or 0, TOLERANCES[theirs.dtype.name]) * scale
            np.testing.assert_allclose(
                ours.astype("f8"), theirs.astype("f8"), 0, limit, err_msg=f"output {index}"
            )
        elif (tolerance or 0) >= 1:
            np.testing.assert_allclose(ours.astype("i8"), theirs, 0, tolerance, err_msg=f"output {index}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {index}")


def other_values(feed, kinds):
    """The same shapes. Tensors of those kinds turn by one on their first long axis; a lone float halves."""

    def changed(value):
        if value.size <= 1:
            return np.asarray(value / 2, value.dtype) if value.dtype.kind == "f" else value
        return np.roll(value, 1, np.argmax(np.array(value.shape) > 1)) if value.dtype.kind in kinds else value

    return {name: changed(value) for name, value in feed.items()}


def runs_for(feed, reference):
    """The feed is built directly, compiled and replayed. Other values then show a baked-in input."""
    runs = [(feed, reference.run(None, feed))] * 3
    for kinds in ("f", "fiub"):
        other = other_values(feed, kinds)
        # Moved sizes and axes need not fit any more.
        with contextlib.suppress(*REFUSALS):
            runs.append((other, reference.run(None, other)))
    return runs


def check(model, *feeds, tolerance=None, scales=None, **provider_options):
    """Results are compared only after the last run, which shows one that a later run overwrote."""
    ours, reference = on_mlx(model, **provider_options), on_cpu(model)
    runs = [run for feed in feeds for run in runs_for(feed, reference)]
    for got, (_, want) in zip([ours.run(None, feed) for feed, _ in runs], runs):
        assert_same(got, want, tolerance, scales)


def check_values(node, *want, tolerance=None):
    """For what the CPU provider has no kernel for."""
    session = on_mlx(node.model())
    for got in [session.run(None, node.feed()) for _ in range(3)]:
        assert_same(got, want, tolerance)


def check_error(session, feed, *fragments):
    """The run fails the same way when built directly, compiled and replayed."""
    import pytest  # `doctor --full` loads this file without it.

    for _ in range(3):
        with pytest.raises(Exception, match="ort-mlx: ") as caught:
            session.run(None, feed)
        assert all(fragment in str(caught.value) for fragment in fragments), str(caught.value)
        assert "internal error" not in str(caught.value)
