"""The inputs of `check`, `diff` and `bench`: from files, and drawn."""

from argparse import Namespace

import more_models
import numpy as np
import onnx
import pytest
from harness import CORPUS, i64, normal, parse
from ort_mlx.cli.inputs import make_feed
from ort_mlx.cli.model import on_cpu
from test_command import command

TWO_INPUTS = "g (float[N] x, int32[N] k) => (y) { f = Cast <to = 1> (k) y = Add(x, f) }"


@pytest.fixture
def feed_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def feed_of(graph, inputs=(), dim=(), **weights):
        onnx.save(parse(graph, **weights), "model.onnx")
        return make_feed(on_cpu("model.onnx"), "model.onnx", Namespace(inputs=inputs, dim=dim))

    return feed_of


def shapes(feed):
    return [list(it.shape) for it in feed.values()]


def test_sizes_follow_from_the_graph_and_from_trying(feed_of):
    convolution = "g (float[N,C,L] x) => (y) { a = Add(x, x) y = Conv <group = 2> (a, w) }"
    assert shapes(feed_of(convolution, w=normal(4, 5, 100))) == [[1, 10, 128]]
    joined = """g (float[B,P] past, float[B,S] x, float[B,T] mask) => (y) {
        all = Concat <axis = 1> (past, x) y = Mul(all, mask) }"""
    graph = parse(joined)
    graph.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "P + S"
    onnx.save(graph, "joined.onnx")
    feed = make_feed(on_cpu("joined.onnx"), "joined.onnx", Namespace(inputs=[], dim=[("S", "3")]))
    assert shapes(feed) == [[1, 16], [1, 3], [1, 19]]


def test_a_model_that_takes_no_guess_gets_the_shapes_and_the_flags(feed_of):
    graph, size = "g (float[N,L] x) => (y) { y = Reshape(x, size) }", i64([7, 11])
    with pytest.raises(
        ValueError, match=r"x \[1, 16\]; give real ones with --inputs FILE.*--dim NAME=N for L, N"
    ):
        feed_of(graph, size=size)
    assert shapes(feed_of(graph, dim=[("L", "77")], size=size)) == [[1, 77]]


def test_bench_draws_what_every_provider_takes(tmp_path):
    graph = 'g (float[N,L] x) => (y) { y = Pad <mode = "reflect"> (x, pads) }'
    onnx.save(parse(graph, pads=i64([0, 0, 0, 40])), path := tmp_path / "model.onnx")
    printed = command("bench", path, "--runs", 1).stdout
    assert "CPU" in printed and "failed" not in printed


def test_single_arrays_are_matched_and_converted_without_harm(feed_of):
    for name, value in {"x": [0.1, 2], "a": [1.0, -3.0], "half": [1.5, 0], "huge": [2**31, 0]}.items():
        np.save(name, np.array(value))
    feed = feed_of(TWO_INPUTS, ["x.npy", "k=a.npy"])
    assert [(it.dtype, it.tolist()) for it in feed.values()] == [
        ("f4", [np.float32(0.1), 2]),
        ("i4", [1, -3]),
    ]
    assert shapes(feed_of("g (float[N] only) => (y) { y = Neg(only) }", ["a.npy"])) == [[2]]
    for given, message in [
        ("a.npy", "could be any of x, k; say which with --inputs NAME=a.npy"),
        ("k=half.npy", "has the value 1.5, expected what int32 can hold"),
        ("k=huge.npy", "has the value 2147483648"),
        ("model.onnx", "is no .npy or .npz file"),
    ]:
        with pytest.raises(ValueError, match=message):
            feed_of(TWO_INPUTS, [given])


@pytest.mark.full
@pytest.mark.parametrize("name", [it.name for it in more_models.MODELS if not it.name.startswith("sd-")])
def test_every_real_model_accepts_drawn_inputs(name):
    session = on_cpu(path := str(CORPUS / name / "model.onnx"))
    assert session.run(None, make_feed(session, path, Namespace(inputs=[], dim=[])))
