"""How a graph with unsupported nodes is divided."""

import numpy as np
import pytest
from harness import assert_same, make_model, normal, on_cpu, parse, placement, with_fallback
from onnx import helper

# MLX's float64 sine is inexact, which makes it a handy node to decline.
SQUARE = "double[4,4]"


def divide(body, outputs="y", **options):
    model, feed = parse(f"g ({SQUARE} x) => ({outputs}) {{ {body} }}"), {"x": normal(4, 4, dtype="f8")}
    session = with_fallback(model, **options)
    for _ in range(3):
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))
    return placement(session)


def test_a_path_through_the_cpu_cuts_the_partition():
    assert divide("a = MatMul(x, x) s = Sin(a) y = MatMul(a, s)") == ([["MatMul"], ["MatMul"]], ["Sin"])


def test_unconnected_work_shares_a_partition():
    body = "a = MatMul(x, x) s = Sin(x) b = MatMul(s, x) y = Sin(a) z = Sin(b)"
    assert divide(body, "y, z") == ([["MatMul", "MatMul"]], ["Sin", "Sin", "Sin"])


def test_a_small_island_stays_on_the_cpu():
    assert divide("a = MatMul(x, x) s = Sin(a) n = Neg(s) y = Sin(n)") == (
        [["MatMul"]],
        ["Neg", "Sin", "Sin"],
    )


def test_a_small_graph_that_is_wholly_supported_is_taken():
    assert divide("y = Neg(x)") == ([["Neg"]], [])


def test_dead_nodes_do_no_harm():
    assert divide("y = Sin(x) unused = MatMul(y, y)")[1] == ["Sin"]


@pytest.mark.parametrize("cpu_nodes", ["middle", "abs", " nothing , ABS", ["nothing", "middle"]])
def test_cpu_nodes_leaves_exactly_those(cpu_nodes):
    assert divide("a = Neg(x) [middle] b = Abs(a) y = Sqrt(b)", cpu_nodes=cpu_nodes) == (
        [["Neg"], ["Sqrt"]],
        ["Abs"],
    )


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_divide_without_cycles(seed):
    rng, names, nodes = np.random.default_rng(seed), ["x"], []
    for index in range(30):
        op, count = [("Tanh", 1), ("Sub", 2), ("Mul", 2), ("Neg", 1)][rng.integers(4)]
        nodes.append(helper.make_node(op, list(map(str, rng.choice(names[-6:], count))), [f"v{index}"]))
        names.append(f"v{index}")
    feed = {"x": np.tanh(normal(3))}
    model = make_model(nodes, feed, names[1:], {})
    session = with_fallback(model, cpu_nodes="Tanh")
    assert placement(session)[1] == [node.op_type for node in nodes if node.op_type == "Tanh"]
    assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


def test_a_function_is_expanded_before_its_body_is_claimed():
    model = parse(
        """g (float[R,8] x) => (y) {
            s = SequenceConstruct(x, x)
            mapped = SequenceMap(s) <body = f (float[R,8] u) => (float[R,8] p)
                { r = Relu(u) p = MatMul(r, w) }>
            y = ConcatFromSequence <axis = 0> (mapped)
        }""",
        w=normal(8, 8),
    )
    ours, feed = with_fallback(model, cpu_nodes="Relu"), {"x": normal(3, 8)}
    assert_same(ours.run(None, feed), on_cpu(model).run(None, feed))
    assert placement(ours)[0] == [["Identity", "MatMul"]]
