"""`ort_mlx.session(path)` maps the file while it loads, and must never read it afterwards."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import assert_same, f32, i64, normal, on_cpu, parse
from onnx import numpy_helper
from ort_mlx import _session
from ort_mlx._mapped import outline

SIDE = 1100
FEED = {"x": normal(3, SIDE)}
MAPPED, PLAIN, TRIED = ["mapped"], ["plain"], ["mapped", "plain"]


def matrix():
    return normal(SIDE, SIDE, std=SIDE**-0.5)


def layers(outputs="y", inputs=""):
    body = "h = MatMul(x, w) t = Tanh(h) v = Mul(u, two) y = MatMul(t, v)"
    graph = f"g (float[N,{SIDE}] x {inputs}) => ({outputs}) {{ {body} }}"
    return parse(graph, w=matrix(), u=matrix(), two=f32(2))


def branches():
    result = f"(float[N,{SIDE}] p)"
    model = parse(
        f"""g (float[N,{SIDE}] x) => (y) {{ s = ReduceSum <keepdims = 0> (x) c = Greater(s, zero)
        y = If(c) <then_branch = a () => {result} {{ p = MatMul(x, inner) }},
                   else_branch = b () => {result} {{ p = MatMul(x, outer) }}> }}""",
        outer=matrix(),
        zero=f32(0),
    )
    model.graph.node[-1].attribute[0].g.initializer.append(numpy_helper.from_array(matrix(), "inner"))
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "módel one.onnx"


@pytest.fixture
def loads(monkeypatch):
    """How each try at a session got its model."""
    ways, create = [], _session._create

    def recording(model, *settings):
        ways.append("mapped" if isinstance(model, bytes) else "plain")
        return create(model, *settings)

    monkeypatch.setattr(_session, "_create", recording)
    return ways


def load(path, **options):
    return ort_mlx.session(path, device="gpu" if ort_mlx.get_device() != "cpu" else "cpu", **options)


def assert_runs(session, model):
    for feed in (FEED, {"x": -FEED["x"]}) * 2:
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


@pytest.mark.parametrize("spoil", [lambda it: it.truncate(0), lambda it: it.write(bytes(8 << 20))])
@pytest.mark.parametrize(
    ("make", "options", "ways"),
    [
        (layers, {}, MAPPED),
        (branches, {}, MAPPED),
        (lambda: layers(outputs="y, w"), {}, MAPPED),
        (lambda: layers(inputs=f", float[{SIDE},{SIDE}] w"), {}, MAPPED),
        (layers, {"cpu_nodes": "h"}, TRIED),
        (layers, {"cpu_nodes": "MatMul,Tanh"}, TRIED),
    ],
    ids=["plain", "branches", "weight as output", "weight as input", "partly on the CPU", "all on the CPU"],
)
def test_the_file_may_change_after_loading(make, options, ways, spoil, path, loads, capfd):
    onnx.save(model := make(), path)
    session = load(path, **options)
    assert loads == ways
    assert "[E:" not in capfd.readouterr().err
    with path.open("r+b") as file:
        spoil(file)
    assert_runs(session, model)
    ort_mlx.release_memory()
    assert_runs(session, model)


def test_the_outline_is_the_same_model(path):
    onnx.save(model := branches(), path)
    light = outline(str(path))
    assert len(light.model) < 1000
    assert (light.weight_sizes, light.transposed_sizes) == ([4 * SIDE**2] * 2, [])
    again = onnx.load_from_string(light.model)
    onnx.load_external_data_for_model(again, str(path.parent))
    for tensor in (again.graph.initializer[0], again.graph.node[-1].attribute[0].g.initializer[0]):
        tensor.ClearField("data_location")
    assert again == model


def test_a_file_that_changes_while_loading_is_read_again(path, loads, monkeypatch):
    def replacing(file):
        light = outline(file)
        onnx.save(newer, path)
        os.utime(path, ns=(0, 0))
        return light

    onnx.save(layers(), path)
    newer = layers()
    newer.doc_string = "moves the weights"
    monkeypatch.setattr(_session, "outline", replacing)
    assert_runs(load(path), newer)
    assert loads == TRIED


def test_it_looks_like_a_session_from_the_path(path, loads):
    onnx.save(model := layers(), path)
    (link := path.parent / "elsewhere").mkdir()
    (link := link / "model.onnx").symlink_to(path)
    session = load(link)
    assert loads == MAPPED
    assert type(session) is ort.InferenceSession
    assert ort_mlx.memory()[-1]["model"] == session._model_path == str(link)
    with pytest.raises(RuntimeError, match="does not have configuration"):
        session.get_session_options().get_session_config_entry("session.disable_cpu_ep_fallback")
    session.set_providers(["CPUExecutionProvider"])
    assert_runs(session, model)


def test_external_data_and_the_callers_options_load_plainly(path, loads):
    onnx.save(model := layers(), path)
    assert_runs(ort_mlx.session(path, ort.SessionOptions()), model)
    partly = onnx.load(path)
    onnx.external_data_helper.set_external_data(partly.graph.initializer[0], "w.bin")
    onnx.save(partly, path)
    assert_runs(load(path), model)
    assert loads == PLAIN * 2


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"weights": "int8"}])
def test_a_large_tied_table_is_held_once(options, path, loads, capfd):
    body = "e = Gather(table, ids) head = Transpose <perm = [1, 0]> (table) y = MatMul(e, head)"
    table, feed = normal(8200, 512, std=0.05), {"ids": i64([0, 8199])}
    onnx.save(model := parse(f"g (int64[N] ids) => (y) {{ {body} }}", table=table), path)
    session = load(path, **options)
    assert loads == MAPPED
    assert outline(str(path)).transposed_sizes == [table.nbytes]
    assert not capfd.readouterr().err
    share = {"precision": 1 / 2, "weights": 1 / 4}.get(next(iter(options), None), 1)
    assert ort_mlx.memory()[-1]["weights"] == pytest.approx(table.nbytes * share, rel=0.2)
    assert_same(session.run(None, feed), on_cpu(model).run(None, feed), 2e-2 if options else None)


@pytest.mark.parametrize("damage", ["cut", "noise", "short weight", "missing", "option"])
def test_errors_are_those_of_a_plain_load(damage, path):
    model = layers()
    if damage == "short weight":
        model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    data = model.SerializeToString()
    if damage != "missing":
        path.write_bytes(
            {"cut": data[:-999], "noise": np.random.default_rng(0).bytes(5 << 20)}.get(damage, data)
        )
    options, messages = {"compile": "perhaps"} if damage == "option" else {}, []
    for settings in (None, ort.SessionOptions()):
        with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
            ort_mlx.session(path, settings, **options)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
