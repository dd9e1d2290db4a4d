"""EP context models are saved, and load again."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import ALL_ON_MLX, RUNTIME, assert_same, normal, on_cpu, parse, placement, session_options
from ort_mlx.cli import report
from small_decoders import Reference, build, load, save

STORED = Path(__file__).parent / "stored"
LAYER = parse(
    "g (float[N,64] x, float[N,1] z) => (y, h) { h = MatMul(x, w) a = Elu<alpha=0.3>(h) y = Sub(a, z) }",
    w=normal(64, 48),
)
FEED = {"x": normal(3, 64), "z": normal(3, 1)}


def options(**entries):
    settings = session_options()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for key, value in entries.items():
        settings.add_session_config_entry(f"ep.context_{key}", str(value))
    return settings


def compiled(model, folder, embed=0, **provider_options):
    """Its source is gone, and it has moved."""
    (first := folder / "first").mkdir()
    onnx.save(model, first / "model.onnx")
    ort_mlx.session(first / "model.onnx", options(enable=1, embed_mode=embed), **provider_options)
    (first / "model.onnx").unlink()
    return first.rename(folder / "moved") / "model_ctx.onnx"


def assert_loads(path, model, feed, partitions=1, left=(), **entries):
    session = ort_mlx.session(path, options(**entries), **ALL_ON_MLX)
    assert placement(session) == ([["EPContext"]] * partitions, list(left))
    for _ in range(3):
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


@pytest.mark.parametrize("embed", [0, 1])
def test_a_saved_model_loads_again(tmp_path, embed):
    assert_loads(path := compiled(LAYER, tmp_path, embed), LAYER, FEED)
    assert len(list(path.parent.iterdir())) == 2 - embed
    assert_loads(path.read_bytes(), LAYER, FEED, file_path=path)


@pytest.mark.parametrize("to_file", [False, True])
def test_the_model_compiler_makes_one(tmp_path, to_file):
    settings = options()
    settings.append_execution_provider_library(ort_mlx.get_ep_name(), ort_mlx.get_library_path())
    compiler = ort.ModelCompiler(settings, LAYER.SerializeToString())
    if to_file:
        compiler.compile_to_file(model := str(tmp_path / "out.onnx"))
    assert_loads(model if to_file else compiler.compile_to_bytes(), LAYER, FEED)


def test_partitions_around_a_node_on_the_cpu_are_each_saved(tmp_path):
    model = parse(
        "g (float[N,64] x) => (y) { a = MatMul(x, w) b = Erf(a) y = MatMul(b, w) }", w=normal(64, 64)
    )
    path = compiled(model, tmp_path, cpu_nodes="Erf")
    session = ort_mlx.session(path, options(), **ALL_ON_MLX, cpu_nodes="Erf")
    assert placement(session) == ([["EPContext"]] * 2, ["Erf"])
    assert_same(session.run(None, {"x": FEED["x"]}), on_cpu(model).run(None, {"x": FEED["x"]}))


@pytest.mark.parametrize("cpu_nodes", ["", "If"])
def test_control_flow_is_saved_whoever_runs_it(tmp_path, cpu_nodes):
    if ((1, 32) if cpu_nodes else (1, 27)) > RUNTIME:
        pytest.skip("ONNX Runtime does not save the type of what its own bodies read")
    branch = "{}_branch = b () => (float[N,N] r) {{ s = Gemm<transB=1>(h, h) r = {}(s) }}"
    body = f"h = MatMul(x, w) y = If<{branch.format('then', 'Neg')}, {branch.format('else', 'Abs')}>(c)"
    model = parse(f"g (float[N,64] x, bool c) => (y) {{ {body} }}", w=normal(64, 64))
    session = ort_mlx.session(compiled(model, tmp_path, cpu_nodes=cpu_nodes), options(), **ALL_ON_MLX)
    assert placement(session) == ([["If"], ["EPContext"]] if cpu_nodes else [["EPContext"]], [])
    for feed in ({"x": FEED["x"], "c": np.array(it)} for it in (True, False)):
        assert_same(session.run(None, feed), on_cpu(model).run(None, feed))


def test_options_apply_when_it_is_loaded(tmp_path):
    path, want = compiled(LAYER, tmp_path, precision="fp16"), on_cpu(LAYER).run(None, FEED)
    assert_loads(path, LAYER, FEED)
    rounded = ort_mlx.session(path, precision="fp16").run(None, FEED)
    assert 1e-4 < np.abs(rounded[1] - want[1]).max() < 0.1


def test_a_saved_decoder_generates(tmp_path):
    saved = compiled(model := build("grouped"), tmp_path, embed=1)
    (folder := tmp_path / "decoder").mkdir()
    shutil.copy(saved, save(folder, model) / "model.onnx")
    with report.collecting() as events:
        reply = ort_mlx.generate(load(folder), [3, 4, 5], max_tokens=8, end_tokens=[]).tokens()
    assert reply == Reference(model).greedy([3, 4, 5], 8) and len(report.of_kind(events, "partition")) == 1


def rename_file(path, name):
    model = onnx.load(path)
    next(it for it in model.graph.node[0].attribute if it.name == "ep_cache_context").s = name.encode()
    onnx.save(model, path)


def of_another_save(path, file):
    (other := path.parent / "other").mkdir()
    shutil.copy(next(compiled(LAYER, other).parent.glob("*.bin")), file)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda _, file: file.unlink(), r"\.bin: No such file"),
        (lambda _, file: file.write_bytes(file.read_bytes()[:-1]), r"\.bin: it is cut short"),
        (lambda _, file: file.write_text("version https://git-lfs"), "not written by ort-mlx"),
        (
            lambda _, file: file.write_bytes(file.read_bytes().replace(b"\1", b"\2", 1)),
            "version 2, expected 1",
        ),
        (lambda _, file: file.write_bytes(file.read_bytes().replace(b"nodes", b"knots", 1)), "it is damaged"),
        (of_another_save, "written with another model"),
        (lambda path, file: rename_file(path, str(file)), "inside the model's folder"),
        (lambda path, file: rename_file(path, f"../moved/{file.name}"), "inside the model's folder"),
    ],
)
def test_a_bad_file_is_named(tmp_path, harm, message):
    path = compiled(LAYER, tmp_path)
    harm(path, next(path.parent.glob("*.bin")))
    with pytest.raises(Exception, match=f"ort-mlx: EPContext .*{message}"):
        ort_mlx.session(path, options())


def test_a_model_in_memory_needs_its_path_to_find_its_file(tmp_path):
    with pytest.raises(Exception, match=r"set ep\.context_file_path"):
        ort_mlx.session(compiled(LAYER, tmp_path).read_bytes(), options())


def with_every_kind_of_field():
    steps = """
        a = MatMul(x, w) b = LeakyRelu<alpha=0.25>(a) c = Transpose<perm=[1,0]>(b) s = Shape(c)
        d = ConstantOfShape<value=float[1]{2}>(s) e = Einsum<equation="ij,ij->ij">(c, d)
        f = com.microsoft.Gelu(e) q = SplitToSequence(f) g = ConcatFromSequence<axis=1>(q)
        h = Reshape(g, shape)
        r, _ = RNN<hidden_size=2, activations=["LeakyRelu"], activation_alpha=[0.5]>(h, u, v)
        k = DequantizeLinear(nibbles, half) m = Mul(r, k)
        y = If<then_branch=b () => (float[A,B,C,D] t) { t = Mul(m, half) },
               else_branch=b () => (float[A,B,C,D] t) { t = Neg(m) }>(flag)"""
    ramp = np.sin(np.arange(1280, dtype="f4"))
    weights = {"w": ramp.reshape(40, 32), "u": ramp[:8].reshape(1, 2, 4), "v": ramp[:4].reshape(1, 2, 2)}
    text = f"g (float[N,40] x, bool flag) => (y) {{ {steps} }}"
    model = parse(text, **weights, shape=np.array([-1, 1, 4]), half=np.float32(0.5))
    model.graph.initializer.append(onnx.helper.make_tensor("nibbles", onnx.TensorProto.INT4, [2], [-3, 7]))
    return model


@pytest.mark.parametrize("version", [1])
def test_each_version_of_the_format_opens(version):
    """Each file is `with_every_kind_of_field()`, embedded by the commit that began its version."""
    feed = {"x": normal(2, 40), "flag": np.array(True)}
    assert_loads(STORED / f"context-{version}.onnx", with_every_kind_of_field(), feed)
