"""A large output is MLX's own buffer, which the caller may keep, write to and feed back."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import ort_mlx
import pytest
from harness import RUNTIME, assert_same, check_error, normal, on_cpu, on_mlx, parse, placement, with_fallback
from ort_mlx.cli import report

ROWS, WIDTH = 1024, 128
SIZE = 4 * ROWS * WIDTH
SHARES = RUNTIME >= (1, 28)
needs_allocator = pytest.mark.skipif(not SHARES, reason="needs ONNX Runtime 1.28")
WEIGHTS = {"w": normal(WIDTH, WIDTH, std=0.1), "table": normal(ROWS, WIDTH), "yes": np.array(True)}
WEIGHTS |= {
    "zero": np.int64([0]),
    "half": np.int64([ROWS]),
    "same": np.int64([-1, WIDTH]),
    "two": np.int64(2),
}


def model(body="y = MatMul(x, w)", outputs="y", inputs=f"float[R,{WIDTH}] x"):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **WEIGHTS)


def held():
    """By the newest session."""
    return ort_mlx.memory()[-1]["cache"]


def copied_by(work):
    with report.collecting(count=True) as events:
        result = work()
    return result, sum(it["bytes"] for it in report.of_kind(events, "copy"))


@needs_allocator
@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "t = MatMul(x, w) y = Reshape(t, same)",
        "y = If(yes) <then_branch = a () => (float[?,?] p) { p = MatMul(x, w) },"
        " else_branch = b () => (float[?,?] q) { q = Neg(x) }>",
    ],
)
def test_an_output_that_is_fed_back_is_never_copied(body):
    ours, theirs = on_mlx(model(body)), on_cpu(model(body))
    got = want = normal(ROWS, WIDTH)
    for turn in range(5):
        [got], copied = copied_by(lambda x=got: ours.run(None, {"x": x}))
        [want] = theirs.run(None, {"x": want})
        assert copied == 0 if turn else copied <= SIZE
        assert_same([got], [want])


@needs_allocator
def test_an_output_that_later_nodes_read_is_not_copied_nor_one_from_another_session():
    first, second = on_mlx(model()), on_mlx(both := model("y = MatMul(x, w) z = MatMul(y, w)", "y, z"))
    [x] = first.run(None, {"x": normal(ROWS, WIDTH)})
    for _ in range(20):
        got, copied = copied_by(lambda: second.run(None, {"x": x}))
        assert copied == 0
    assert_same(got, on_cpu(both).run(None, {"x": x}))


ALIASES = {
    "two names": "y = MatMul(x, w) z = Identity(y)",
    "a view": "y = MatMul(x, w) z = Reshape(y, same)",
    "halves": "t = Concat <axis = 0> (x, table) u = MatMul(t, w) y, z = Split <num_outputs = 2> (u)",
    "a part": "y = MatMul(x, w) z = Slice(y, zero, half)",
    "the input": "y = MatMul(x, w) z = Identity(x)",
    "a weight": "y = MatMul(x, w) z = Identity(table)",
    "a weight's view": "y = Add(x, table) s = Shape(x) z = Reshape(table, s)",
    "a folded value": "z = Neg(table) y = Add(x, z)",
    "the same work twice": "y = MatMul(x, w) z = MatMul(x, w)",
    "what the shape decides": "s = Shape(x) t = ConstantOfShape(s) z = Cos(t) y = Add(x, z)",
}


@pytest.mark.parametrize("body", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize("written", [0, 1])
def test_writing_to_an_output_changes_nothing_else(body, written):
    ours, theirs = on_mlx(model(body, "y, z")), on_cpu(model(body, "y, z"))
    kept, x = [], normal(ROWS, WIDTH)
    for turn in range(5):
        got, want = ours.run(None, {"x": x}), theirs.run(None, {"x": x})
        for outputs in got, want:
            outputs[written][turn::7] = turn
        kept.append((got, want))
        x = got[written]
        for earlier in kept:
            assert_same(*earlier)


@pytest.mark.parametrize(
    "part",
    [lambda y: y[:600], lambda y: y[1:], lambda y: y[::-1], lambda y: y.T.reshape(-1, WIDTH)],
    ids=["start", "rest", "reversed", "transposed"],
)
def test_a_part_of_an_output_is_read_as_that_part(part):
    ours = on_mlx(model())
    feed = {"x": part(ours.run(None, {"x": normal(ROWS, WIDTH)})[0])}
    assert_same(ours.run(None, feed), on_cpu(model()).run(None, feed))


@pytest.mark.parametrize("kind", ["int32[R,C]", "float[N]"])
def test_an_output_is_read_with_the_type_and_shape_that_it_is_fed_with(kind):
    [y] = on_mlx(model()).run(None, {"x": normal(ROWS, WIDTH)})
    second = model("y = Neg(x)", inputs=f"{kind} x")
    feed = {"x": y.view("i4") if "int" in kind else y.ravel()}
    assert_same(on_mlx(second).run(None, feed), on_cpu(second).run(None, feed))


def test_an_output_may_be_bound_as_input_and_output_at_once():
    ours, theirs, want = on_mlx(model()), on_cpu(model()), normal(ROWS, WIDTH)
    binding = ours.io_binding()
    binding.bind_cpu_input("x", want)
    binding.bind_output("y")
    ours.run_with_iobinding(binding)
    [value] = binding.get_outputs()
    binding = ours.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    for _ in range(3):
        [want] = theirs.run(None, {"x": want})
        assert_same(binding.copy_outputs_to_cpu(), [want])
        assert_same([value.numpy()], [want])
        ours.run_with_iobinding(binding)


def test_an_output_goes_to_a_session_of_the_cpu_provider_as_an_ort_value():
    ours, theirs, x = on_mlx(model()), on_cpu(model()), normal(ROWS, WIDTH)
    [value] = ours.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(x)})
    want = theirs.run(None, {"x": theirs.run(None, {"x": x})[0]})
    assert_same([theirs.run_with_ort_values(["y"], {"x": value})[0].numpy()], want)
    binding = theirs.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    theirs.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), want)
    assert value.device_name() == "cpu"
    value.update_inplace(x)
    assert_same([ours.run_with_ort_values(["y"], {"x": value})[0].numpy()], theirs.run(None, {"x": x}))


def test_values_pass_between_partitions_and_the_cpu_provider():
    body = """a = MatMul(x, w) text = Cast <to = 8> (a) b = Cast <to = 1> (text)
        c = Add(a, b) y = MatMul(c, w)"""
    ours, theirs = with_fallback(model(body)), on_cpu(model(body))
    assert placement(ours) == ([["MatMul"], ["Add", "MatMul"]], ["Cast", "Cast"])
    for _ in range(3):
        feed = {"x": normal(ROWS, WIDTH)}
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    assert held() == 0


ON_THE_CPU = {
    "If": """u = MatMul(x, w)
        z = If(go) <then_branch = a () => (MATRIX p) { r = Relu(u) h = MatMul(r, w) p = MatMul(h, w) },
            else_branch = b () => (MATRIX q) { k = MatMul(u, w) q = Relu(k) }>""",
    "Scan": """all = Unsqueeze(x, zero)
        last, each = Scan(x, all) <num_scan_inputs = 1, body = a (MATRIX u, MATRIX v) => (MATRIX p, MATRIX q)
            { r = Relu(u) h = MatMul(r, w) p = MatMul(h, w) q = MatMul(v, w) }>
        z = Add(last, each)""",
    "Loop": """z = Loop(two, yes, x) <body = a (int64 i, bool c, MATRIX u) => (bool d, MATRIX p)
        { d = Identity(c) r = Relu(u) p = MatMul(r, w) }>""",
}


@pytest.mark.parametrize("op", ON_THE_CPU)
@pytest.mark.parametrize("rows", ["R", ROWS])
@pytest.mark.parametrize("end", ["y = MatMul(z, w)", "y = Relu(z)"])
def test_control_flow_on_the_cpu_gets_what_its_bodies_computed(op, rows, end):
    matrix = f"float[{rows},{WIDTH}]"
    nested = model(f"{ON_THE_CPU[op].replace('MATRIX', matrix)} {end}", "y, z", f"{matrix} x, bool go")
    ours, theirs = with_fallback(nested, cpu_nodes="Relu"), on_cpu(nested)
    partitions, left = placement(ours)
    assert op in left and any("MatMul" in it for it in partitions)
    for go in True, False, True:
        feed = {"x": normal(ROWS, WIDTH), "go": np.array(go)}
        assert_same(ours.run(None, feed), theirs.run(None, feed))


@needs_allocator
def test_held_outputs_count_until_they_are_dropped():
    ours, feed = on_mlx(model()), {"x": normal(ROWS, WIDTH)}
    outputs = [ours.run(None, feed)[0] for _ in range(3)]
    assert held() == 3 * SIZE
    ort_mlx.release_memory()
    del outputs[0]
    assert held() == 2 * SIZE
    del ours
    gc.collect()
    assert_same(outputs, on_cpu(model()).run(None, feed) * 2)
    before = ort_mlx.process_memory()["active"]
    outputs.clear()
    assert before - ort_mlx.process_memory()["active"] >= 2 * SIZE


@needs_allocator
def test_collected_outputs_cannot_fill_the_budget():
    ours, feed = on_mlx(model()), {"x": normal(ROWS, WIDTH)}
    ort_mlx.set_memory_budget(budget := 400 * SIZE, 0)
    try:
        outputs = [ours.run(None, feed)[0] for _ in range(100)]
        assert 0 < held() <= budget / 8
    finally:
        ort_mlx.set_memory_budget()
    assert_same(outputs, on_cpu(model()).run(None, feed) * 100)


def test_a_failed_run_leaves_what_was_fed_back_whole():
    checked = model("t = Gather(x, at) y = MatMul(t, w)", inputs=f"float[R,{WIDTH}] x, int64[N] at")
    ours, at = on_mlx(checked), np.arange(ROWS)
    [x] = ours.run(None, {"x": normal(ROWS, WIDTH), "at": at})
    want = on_cpu(checked).run(None, {"x": x, "at": at})
    check_error(ours, {"x": x, "at": at + 1}, str(ROWS))
    assert_same(ours.run(None, {"x": x, "at": at}), want)


def test_threads_get_their_own_outputs():
    def chain(session, x):
        for _ in range(6):
            [x] = session.run(None, {"x": x})
        return x

    ours, theirs, starts = on_mlx(model()), on_cpu(model()), [normal(ROWS, WIDTH) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(chain, [ours] * 8, starts)), [chain(theirs, it) for it in starts])


def outlive_everything():
    """Also runs under valgrind."""
    ours, feed = on_mlx(model()), {"x": normal(ROWS, WIDTH)}
    [large], [small] = ours.run(None, feed), ours.run(None, {"x": feed["x"][:1]})
    [again] = ours.run(None, {"x": large})
    del ours
    gc.collect()
    ort.unregister_execution_provider_library(ort_mlx.get_ep_name())
    theirs = on_cpu(model())
    [want] = theirs.run(None, feed)
    assert_same([large, small, again], [want, want[:1], *theirs.run(None, {"x": want})])
    large += 1
    del large, small
    return again


def test_outputs_outlive_their_session_and_the_registration():
    program = "import test_shared_outputs; kept_until_exit = test_shared_outputs.outlive_everything()"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)
