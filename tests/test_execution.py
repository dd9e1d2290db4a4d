"""Signatures, compiled graphs, sync points and checks on computed indices."""

import itertools
import mmap
import os
import time

import numpy as np
import onnxruntime as ort
import ort_mlx
import pytest
from harness import (
    Const,
    Node,
    assert_same,
    check,
    check_error,
    f32,
    i64,
    make_model,
    normal,
    on_cpu,
    on_mlx,
    parse,
    session_options,
)
from onnx import helper


def ways(graphs):
    return [it["way"] for it in graphs()]


def stages(graphs):
    return {(it["stage"], it["stages"]) for it in graphs()}


def test_the_log_tells_how_a_graph_was_made(capfd):
    on_mlx(parse("g (float[N] x) => (y) { y = Neg(x) }"), log_level=0).run(None, {"x": normal(2)})
    assert "built stage 1 of 1: 1 steps, 0 attention calls that Metal fuses" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("compile", "want"),
    [
        ("auto", ["built", "compiled", "built"]),
        ("ALWAYS", ["compiled", "compiled"]),
        ("never", ["built"] * 5),
    ],
)
def test_a_signature_is_compiled_when_the_option_says(compile, want, graphs):
    session = on_mlx(parse("g (float[N] x) => (y) { y = Neg(x) }"), compile=compile)
    for size in (2, 2, 2, 3, 2):
        x = normal(size)
        assert_same(session.run(None, {"x": x}), [-x])
    assert ways(graphs) == want


def test_the_least_recently_used_signature_goes_first(graphs):
    session = on_mlx(parse("g (float[N] x) => (y) { y = Neg(x) }"))

    def run(*sizes):
        for size in sizes:
            session.run(None, {"x": normal(size)})
        return ways(graphs)

    run(1, 1, 2, 2)
    for size in range(3, 1100):
        assert run(size, 2) == ["built"]
    assert run(1) == ["built"]


def test_new_signatures_are_recorded_at_once_while_others_come_back(graphs):
    session = on_mlx(parse("g (float[N] x) => (y) { y = Neg(x) }"))

    def run(*sizes):
        for x in map(normal, sizes):
            assert_same(session.run(None, {"x": x}), [-x])
        return ways(graphs)

    assert run(*np.repeat(range(1, 21), 2)) == ["built", "compiled"] * 20
    assert run(*range(21, 29), *range(21, 29)) == ["built"] * 8 + ["recorded"] * 8
    assert run(29, 30, 29) == ["recorded"] * 2
    assert run(29) == ["compiled"]
    assert run(*[30, 29] * 8) == []
    assert run(30, 29, 30) == ["compiled"]
    run(*range(31, 1025))
    assert run(1025) == ["built"]


def callers_busy_share(spinning):
    layers = " ".join(f"v{n + 1} = Softmax(v{n})" for n in range(100))
    model, options = parse(f"g (float[4] v0) => (v100) {{ {layers} }}"), session_options()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", spinning)
    session, feed = ort_mlx.session(model.SerializeToString(), options), {"v0": normal(4)}
    for _ in range(3):
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))
    busy, start = time.thread_time(), time.perf_counter()
    while time.perf_counter() < start + 0.5:
        session.run(None, feed)
    return (time.thread_time() - busy) / (time.perf_counter() - start)


def test_the_caller_spins_during_short_runs_only_if_it_may():
    asleep, awake = map(callers_busy_share, "01")
    assert asleep < 0.5
    # Elsewhere a container's quota may leave no core free.
    if ort_mlx.get_device() != "cpu" and os.cpu_count() >= 4:
        assert awake > 2 * asleep


def test_shape_arithmetic_cuts_no_stage(graphs):
    model = parse(
        """g (float[A,B,C] x, int64[1] k) => (y) <int64[1] first = {0}, int64[1] rest = {-1}> {
            r = Relu(x) dims = Shape(r) lead = Slice(dims, first, rest)
            rows = ReduceProd(lead) parts = Mul(rows, k)
            real = Cast <to = 1> (parts) whole = Ceil(real) count = Cast <to = 7> (whole)
            target = Concat <axis = 0> (count, rest) y = Reshape(r, target) }"""
    )
    check(model, *({"x": normal(2, 3, 4), "k": i64([k])} for k in (1, 2, 4, 1)))
    assert stages(graphs) == {(1, 1)}


def test_a_size_computed_from_data_is_a_sync_point_inside_the_partition(graphs):
    model = parse(
        """g (float[N] x) => (y) <int64 zero = {0}, int64 one = {1}> {
            total = ReduceSum <keepdims = 0> (x) count = Cast <to = 7> (total)
            steps = Range(zero, count, one) real = Cast <to = 1> (steps) y = Mul(real, total) }"""
    )
    check(model, *({"x": f32([1, value])} for value in (2, 4.5, -9, 2000, 2)))
    assert stages(graphs) == {(1, 2), (2, 2)}


def test_indices_computed_on_the_device_are_checked():
    model = parse("g (float[4] x, int64[K] i) => (y) { j = Neg(i) [look] y = Gather(x, j) }")
    session, x = on_mlx(model), normal(4)
    for bad in (4, -5, 2**40, 1 - 2**63):
        check_error(
            session,
            {"x": x, "i": i64([0, -bad])},
            f'Gather "look": index {bad} is out of range, expected -4 to 3',
        )
        assert_same(session.run(None, {"x": x, "i": i64([4, -3])}), [x[[-4, 3]]])


@pytest.mark.parametrize(
    "value", [f32(16777215), f32(1.0000001), f32(-np.inf), i64(2**62 + 1), i64(-(2**63))], ids=str
)
def test_a_constant_stays_exact_in_a_fused_kernel(value):
    kind = "float" if value.dtype == "f4" else "int64"
    session = on_mlx(
        parse(f"g ({kind}[N] x) => (y) {{ a = Abs(x) y = Add(a, c) }}", c=value), compile="always"
    )
    assert session.run(None, {"x": np.zeros(3, value.dtype)})[0].tolist() == [value.item()] * 3


def test_an_attribute_stays_exact_in_a_fused_kernel():
    model = parse("g (float[N] x) => (y) { y = LeakyRelu <alpha = 1.0000001> (x) }")
    feed = {"x": f32([-1, 1])}
    assert (
        on_mlx(model, compile="always").run(None, feed)[0].tolist()
        == on_cpu(model).run(None, feed)[0].tolist()
    )


def test_float64_runs_beside_float32_at_full_precision():
    model = parse(
        """g (float[N] x) => (wide, y) {
            r = Relu(x) d = Cast <to = 11> (r) wide = Exp(d) n = Cast <to = 1> (wide) y = Add(n, x) }"""
    )
    check(model, {"x": normal(50)})


def test_a_fault_among_constants_fails_the_load_and_names_the_node():
    model = parse(
        "g (float[1] x) => (y) { [early] c = Gather(table, at) y = Add(x, c) }",
        table=normal(2000),
        at=i64([2000]),
    )
    with pytest.raises(Exception, match='Gather "early": index 2000 is out of range'):
        on_mlx(model)


@pytest.mark.parametrize("groups", [1, 2])
def test_transposed_convolutions_that_differ_only_in_stride(groups):
    x, weights = normal(2, 4, 3, 5), normal(4, 3, 3, 2)
    for strides in [2, 2], [3, 2], [1, 1], [2, 2]:
        node = Node("ConvTranspose", x, weights, strides=strides, group=groups)
        check(node.model(), node.feed())


def test_page_aligned_inputs_that_are_also_outputs():
    """Metal reads such inputs in place. Each output is bound over the input that the other one is made of."""
    session = on_mlx(parse("g (float[N] a, float[N] b) => (c, d) { c = Identity(b) d = Neg(a) }"))
    pages = np.frombuffer(mmap.mmap(-1, 2**21), "f4")
    a, b = pages[-pages.ctypes.data % 2**14 // 4 :][: 2**18].reshape(2, -1)
    for _ in range(3):
        a[:], b[:] = before = normal(2, 2**17)
        assert_same(session.run(None, {"a": a, "b": b}), [before[1], -before[0]])
        binding = session.io_binding()
        for source, result, array in [("a", "c", a), ("b", "d", b)]:
            value = ort.OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(source, value)
            binding.bind_ortvalue_output(result, value)
        session.run_with_iobinding(binding)
        assert_same([a, b], [before[1], -before[0]])


def test_an_exported_decoder_compiles_nothing_for_later_tokens(graphs):
    model = parse(
        """g (float[1,2,1,8] x, float[1,2,P,8] past) => (y, present) {
            a = Tanh(x) q = Mul(a, x) present = Concat <axis = 2> (past, a)
            keys = Transpose <perm = [0, 1, 3, 2]> (present) s = MatMul(q, keys) w = Softmax(s)
            mixed = MatMul(w, present) gate = Sigmoid(mixed) y = Mul(mixed, gate) }"""
    )
    ours, reference = on_mlx(model), on_cpu(model)
    for generation in range(2):
        for length in range(1, 9):
            feed = {"x": normal(1, 2, 1, 8), "past": normal(1, 2, length, 8)}
            assert_same(ours.run(None, feed), reference.run(None, feed))
        assert ways(graphs) == ([] if generation else ["built", "compiled"])


@pytest.mark.parametrize(
    ("start", "scales", "attributes"),
    [
        (0.1, [0.5, 3], {"nearest_mode": "round_prefer_ceil"}),
        (0.1000002, [0.5, 3], {"nearest_mode": "round_prefer_floor"}),
        (-0.2, [1.3, 2], {"mode": "linear", "antialias": 1}),
    ],
)
def test_cropping_near_a_tie_and_along_an_axis_whose_length_stays(start, scales, attributes):
    attributes |= {"coordinate_transformation_mode": "tf_crop_and_resize", "axes": [2, 3]}
    node = Node(
        "Resize",
        normal(2, 1, 6 if start > 0 else 3, 4),
        f32([start, start, 1.3, 1.3]),
        f32(scales),
        **attributes,
    )
    check(node.model(), node.feed())


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool", "LpPool"])
def test_long_windows_that_overlap_or_interleave(op):
    for dilation, stride in itertools.product((1, 2, 3), repeat=2):
        for rest in ([], [2]):
            sizes = {"kernel_shape": 9, "dilations": dilation, "strides": stride}
            attributes = {name: [size, *[1] * len(rest)] for name, size in sizes.items()}
            shapes = itertools.product((1, 2), (1, 3), range(29, 33))
            feeds = [{"x0": normal(*shape, *rest)} for shape in shapes]
            check(Node(op, feeds[0]["x0"], **attributes).model(), *feeds)


@pytest.mark.parametrize("dtype", ["?", "f2", "i8"])
def test_tensors_that_several_threads_copy_arrive_whole(dtype):
    x = np.random.default_rng(0).integers(0, 3, (3, 1_500_007)).astype(dtype)
    node = Node("Concat", x, Const(x[::-1]), axis=1)
    check(node.model(), node.feed())


def test_many_middling_tensors_are_copied_together():
    """More outputs than are fetched at once, and together enough for several threads."""
    feed = {f"x{n}": normal(17_000 + n) for n in range(300)}
    nodes = [helper.make_node("Neg", [name], [f"{name}_out"]) for name in feed]
    check(make_model(nodes, feed, [f"{name}_out" for name in feed], {}), feed)


def test_outputs_that_the_caller_bound_to_one_buffer():
    session = on_mlx(parse("g (float[N] x) => (a, b, c) { a = Neg(x) b = Abs(x) c = Relu(x) }"))
    x, binding = normal(1 << 20), session.io_binding()
    ignored, wanted = np.zeros_like(x), np.zeros_like(x)
    binding.bind_cpu_input("x", x)
    for name, memory in zip("abc", [ignored, ignored, wanted]):
        binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(memory))
    session.run_with_iobinding(binding)
    assert_same([wanted], [x.clip(0)])
    assert np.array_equal(ignored, -x) or np.array_equal(ignored, np.abs(x))
