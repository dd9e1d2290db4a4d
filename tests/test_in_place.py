"""Inputs that the device reads where they lie, as Metal does with large ones."""

import ctypes

import numpy as np
import onnxruntime as ort
import ort_mlx
import pytest
from harness import REFUSALS, assert_same, i64, normal, on_cpu, on_mlx, parse

pytestmark = pytest.mark.in_place

PASS_ON = "() => (float[?,?] p) { p = Identity(x) }"
BODIES = {
    "elementwise": "n = Neg(x) y = Relu(n)",
    "itself": "y = Identity(x)",
    "reshaped": "y = Reshape(x, square)",
    "transposed": "y = Transpose(x)",
    "rows": "y = Slice(x, one, square_side)",
    "scattered": "y = ScatterND(x, corner, seven)",
    "from a branch": f"y = If(yes) <then_branch = a {PASS_ON}, else_branch = b {PASS_ON}>",
    "through a loop": """y = Loop(square_side, yes, x) <body = b (int64 i, bool c, float[?,?] v) =>
        (bool d, float[?,?] w) { d = Identity(c) w = Identity(v) }>""",
}
CONSTANTS = {"square": i64([4, 4]), "one": i64([1]), "square_side": i64([4]), "corner": i64([[0, 0]])}
CONSTANTS |= {"seven": np.float32([7]), "yes": np.array(True)}
each_body = pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)


def model_of(body):
    return parse(f"g (float[A,B] x) => (float[?,?] y) {{ {body} }}", **CONSTANTS)


def loans():
    """How many have begun, and how many of those MLX still refers to."""
    count = ctypes.CDLL(ort_mlx.get_library_path()).ort_mlx_count_loans
    count.restype = ctypes.c_size_t
    return count(False), count(False) - count(True)


@each_body
def test_the_input_is_neither_written_nor_kept(body):
    ours, reference = on_mlx(model_of(body)), on_cpu(model_of(body))
    (before, _), x, runs = loans(), normal(4, 4), []
    for _ in range(4):
        x[...] = values = normal(4, 4)
        runs.append((ours.run(None, {"x": x}), reference.run(None, {"x": values})))
        assert_same([x], [values])
    assert loans() == (before + 4, 0)
    for got, want in runs:
        assert_same(got, want)


@each_body
def test_one_buffer_as_input_and_output(body):
    ours, x = on_mlx(model_of(body)), normal(4, 4)
    for _ in range(3):
        [want] = on_cpu(model_of(body)).run(None, {"x": x.copy()})
        binding, y = ours.io_binding(), x[: len(want)]
        binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        ours.run_with_iobinding(binding)
        assert_same([y], [want])


@pytest.mark.parametrize("body", ["y = Neg(x) z = Reshape(x, square)", "z = Reshape(x, square) y = Neg(x)"])
@pytest.mark.parametrize("overwriting", ["y", "z"])
def test_a_view_of_an_input_that_another_output_overwrites(body, overwriting):
    model = parse(f"g (float[A,B] x) => (y, z) {{ {body} }}", **CONSTANTS)
    ours, x = on_mlx(model), normal(4, 4)
    want, binding = {"y": -x, "z": x.copy()}, ours.io_binding()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
    got = {name: x if name == overwriting else np.zeros_like(x) for name in want}
    for name, buffer in got.items():
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(buffer))
    ours.run_with_iobinding(binding)
    assert_same(list(got.values()), list(want.values()))


def test_a_failed_run_keeps_no_input():
    session = on_mlx(parse("g (float[N] x, int64[A,B] i) => (y) { j = Neg(i) y = Gather(x, j) }"))
    for _ in range(3):
        with pytest.raises(REFUSALS, match="out of range"):
            session.run(None, {"x": normal(3), "i": i64([[9]])})
        assert loans()[1] == 0
