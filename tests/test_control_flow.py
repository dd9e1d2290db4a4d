"""If, Loop, Scan and sequences run inside one partition."""

import numpy as np
import pytest
from harness import (
    RUNTIME,
    assert_same,
    check,
    check_error,
    f32,
    i64,
    normal,
    on_cpu,
    on_mlx,
    parse,
    placement,
    primitives,
    with_fallback,
)

pytestmark = pytest.mark.skipif(
    RUNTIME < (1, 27), reason="older releases keep control flow; see test_install.py"
)
YES, NO = np.array(True), np.array(False)


def check_whole(model, *feeds):
    check(model, *feeds)
    partitions, left = placement(with_fallback(model))
    assert (len(partitions), left) == (1, [])


def test_nested_branches_read_outer_values_and_weights():
    model = parse(
        """g (bool outer, float[N,40] x) => (float[?,?] y) {
            h = Relu(x)
            y = If(outer) <
                then_branch = a () => (float[?,?] p) { p = MatMul(h, w) },
                else_branch = b () => (float[?,?] q) {
                    total = ReduceSum <keepdims = 0> (x) positive = Greater(total, zero)
                    q = If(positive) <
                        then_branch = c () => (float[?,?] r) { m = MatMul(x, w) r = Add(m, h) },
                        else_branch = d () => (float[?,?] s) { s = Transpose(w) }> }> }""",
        w=normal(40, 40),
        zero=f32(0),
    )
    check_whole(
        model,
        *(
            {"outer": flag, "x": normal(n, 40, mean=mean)}
            for flag, n, mean in [(YES, 2, 0), (NO, 2, 1), (NO, 2, -1), (YES, 0, 0)]
        ),
    )


def test_a_branch_on_a_shape_can_give_a_shape():
    model = parse(
        """g (float[A,B] x) => (float[?,?] y) <int64 first = {0}, int64 one = {1}> {
            dims = Shape(x) rows = Gather(dims, first) single = Equal(rows, one)
            target = If(single) <
                then_branch = a () => (int64[2] p) { p = Constant <value_ints = [-1, 1]> () },
                else_branch = b () => (int64[2] q) { q = Identity(dims) }>
            y = Reshape(x, target) }"""
    )
    check_whole(model, {"x": normal(1, 4)}, {"x": normal(2, 3)})


def test_a_loop_may_grow_its_state_and_use_its_counter_as_a_size():
    model = parse(
        """g (int64 turns, float[N] x) => (float[?] grown, float[?] picked) <int64[1] start = {0}> {
            grown, picked = Loop(turns, "", x) <body = b (int64 i, bool go, float[?] v)
                => (bool again, float[?] next, float one) {
                again = Identity(go) end = Unsqueeze(i, start) head = Slice(x, start, end)
                next = Concat <axis = 0> (v, head) one = Gather(x, i) }> }"""
    )
    check_whole(model, *({"turns": i64(turns), "x": normal(5)} for turns in (3, 0, 5, -1)))
    session = on_mlx(model)
    check_error(
        session,
        {"turns": i64(6), "x": normal(5)},
        'Loop (output "grown"): Gather (output "one"): index 5 is out of range',
    )
    assert session.run(None, {"turns": i64(1), "x": f32([7])})[1] == [7]


def test_nested_loops_with_more_turns_than_one_block_of_outputs():
    model = parse(
        """g (int64 rows, int64 columns) => (int64[?,?] table) {
            table = Loop(rows, "") <body = a (int64 i, bool go) => (bool again, int64[?] row) {
                again = Identity(go)
                row = Loop(columns, "") <body = b (int64 j, bool on) => (bool more, int64 cell) {
                    more = Identity(on) cell = Sub(j, i) }> }> }"""
    )
    check_whole(model, {"rows": i64(3), "columns": i64(2)}, {"rows": i64(1), "columns": i64(1030)})


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_axes = [-1], scan_input_directions = [1],",
        "scan_output_axes = [1], scan_output_directions = [1],",
    ],
)
def test_scan(attributes):
    model = parse(
        f"""g (float[3] first, float[3,3] x) => (float[3] last, float[3,3] all) {{
            last, all = Scan(first, x) <num_scan_inputs = 1, {attributes}
                body = b (float[3] s, float[3] row) => (float[3] next, float[3] out) {{
                scaled = Mul(s, first) next = Add(scaled, row) out = Neg(next) }}> }}"""
    )
    check_whole(model, {"first": normal(3), "x": normal(3, 3)})


def test_a_list_built_in_a_loop():
    model = parse(
        """g (float[N,2] x) => (float[?,2] joined, float[?,2] stacked, float[2] second_last)
            <int64 back = {-2}, int64 front = {0}> {
            rows = SplitToSequence <keepdims = 0> (x) count = SequenceLength(rows) none = SequenceEmpty()
            list = Loop(count, "", none) <body = b (int64 i, bool go, seq(float[2]) l)
                => (bool again, seq(float[2]) more) {
                again = Identity(go) row = SequenceAt(rows, i) bent = Tanh(row)
                more = SequenceInsert(l, bent, front) }>
            second_last = SequenceAt(list, back) shorter = SequenceErase(list)
            stacked = ConcatFromSequence <axis = 0, new_axis = 1> (shorter)
            pair = SequenceConstruct(x, stacked) joined = ConcatFromSequence <axis = 0> (pair) }"""
    )
    check_whole(model, {"x": normal(4, 2)}, {"x": normal(2, 2)})


def test_a_position_outside_a_sequence_is_an_error():
    model = parse("g (float[N] x, int64 at) => (y) { items = SplitToSequence(x) y = SequenceAt(items, at) }")
    check_error(
        on_mlx(model), {"x": normal(1), "at": i64(-2)}, "position -2 is out of range for a sequence of 1"
    )


def test_a_sequence_that_leaves_the_graph_stays_on_the_cpu():
    model = parse(
        """g (float[4,4] x) => (seq(float[?,4]) parts) <int64 size = {3}> {
            h = MatMul(x, x) parts = SplitToSequence(h, size) }"""
    )
    session, feed = with_fallback(model), {"x": normal(4, 4)}
    assert placement(session) == ([["MatMul"]], ["SplitToSequence"])
    assert_same(session.run(None, feed)[0], on_cpu(model).run(None, feed)[0])


def test_the_bodies_of_a_declined_node_still_run_on_mlx(capfd):
    model = parse(
        """g (bool c, double[4,4] x) => (double[4,4] y) {
            y = If(c) <then_branch = a () => (double[4,4] p) { p = MatMul(x, x) },
                       else_branch = b () => (double[4,4] q) { s = Sin(x) q = MatMul(s, x) }> }"""
    )
    session = with_fallback(model, log_level=1)
    assert placement(session) == ([["MatMul"], ["MatMul"]], ["If", "Sin"])
    assert (
        'declined If (output "y"): in its body, Sin (output "s"): input 0 is float64'
        in capfd.readouterr().err
    )
    for flag in (YES, NO):
        feed = {"c": flag, "x": normal(4, 4, dtype="f8")}
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


CHAINED_BRANCHES = """g (float[N] x, int64[K] i, bool c) => (y) <int64 two = {2}> {
    j = Neg(i) [look] a = Gather(x, j) count = Size(a) many = Greater(count, two)
    b = If(c) <then_branch = t () => (float[K] p) { p = Exp(a) },
               else_branch = e () => (float[K] q) { q = Abs(a) }>
    d = If(many) <then_branch = t () => (float[K] r) { r = Sin(b) },
                  else_branch = e () => (float[K] s) { s = Cos(b) }>
    y = Add(d, a) }"""


@pytest.mark.skipif(RUNTIME < (1, 27), reason="the bodies are partitions of their own")
def test_branches_on_host_values_join_one_graph():
    model = parse(CHAINED_BRANCHES)
    feeds = [{"x": normal(4), "i": i64(i), "c": np.array(c)} for i in ([1], [0, 3, 2]) for c in (True, False)]
    check(model, *feeds)
    session = on_mlx(model)
    assert [len(primitives(session, feed)) for feed in feeds] == [1] * 4
    check_error(session, feeds[0] | {"i": i64([9])}, 'Gather "look": index -9 is out of range')
