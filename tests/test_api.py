"""The Python package, the provider options and the log."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import assert_same, normal, on_mlx, parse, placement, with_fallback

MODEL = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
NAME = "MLXExecutionProvider"
HAS_GPU = ort_mlx.get_device() != "cpu"


def recording():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def assert_runs_on_mlx(session):
    x = normal(3)
    assert_same(session.run(None, {"x": x}), [-x])
    assert placement(session) == ([["Neg"]], [])


def in_new_process(code, **environment):
    start = f"import onnxruntime as ort, ort_mlx\nmodel = {MODEL.SerializeToString()!r}\n"
    command = [sys.executable, "-c", start + code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True, timeout=120
    )


def test_the_plugin_convention():
    assert (ort_mlx.get_ep_name(), ort_mlx.get_ep_names()) == (NAME, [NAME])
    assert isinstance(ort_mlx.get_library_path(), str)
    assert Path(ort_mlx.get_library_path()).is_file()


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes])
def test_session_is_a_plain_inference_session(form, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL.SerializeToString())
    session = ort_mlx.session(form(path), recording())
    assert type(session) is ort.InferenceSession
    assert_runs_on_mlx(session)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"weights": "int4"}, {"precision": "bf16"}, {"cpu_nodes": ["MatMul"]}])
def test_provider_options_are_for_one_session(options):
    w, x, settings = normal(128, 128), normal(2, 128), recording()
    model = parse("g (float[N,128] x) => (y) { y = MatMul(x, w) }", w=w).SerializeToString()
    first = ort_mlx.session(model, settings, **options)
    assert placement(first)[1] or abs(first.run(None, {"x": x})[0] - x @ w).max() > 1e-2
    for create in (
        lambda: ort_mlx.session(model, settings),
        lambda: ort_mlx.session(model, first.get_session_options()),
        lambda: ort.InferenceSession(model, settings),
    ):
        assert_same((later := create()).run(None, {"x": x}), [x @ w])
        assert placement(later) == ([["MatMul"]], [])


def test_a_refused_option_leaves_the_session_options_usable():
    with pytest.raises(Exception, match="valid values"):
        ort_mlx.session(MODEL.SerializeToString(), settings := recording(), device="tpu")
    assert_runs_on_mlx(ort_mlx.session(MODEL.SerializeToString(), settings))


def test_threads_keep_their_options_apart():
    def is_on_mlx(number):
        session = ort_mlx.session(MODEL.SerializeToString(), settings, cpu_nodes="Neg" * (number % 2))
        return not placement(session)[1]

    settings = recording()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_on_mlx, range(40))) == [True, False] * 20


@pytest.mark.parametrize("provider_options", [None, {"device": "CPU"}])
def test_appending_the_library_to_session_options(provider_options):
    options = recording()
    options.append_execution_provider_library(NAME, ort_mlx.get_library_path(), provider_options)
    assert_runs_on_mlx(ort.InferenceSession(MODEL.SerializeToString(), options))


def test_selecting_by_name_after_registering_twice():
    ort_mlx.register()
    ort_mlx.register()
    assert [device.ep_name for device in ort.get_ep_devices()].count(NAME) == 1
    assert_runs_on_mlx(
        ort.InferenceSession(MODEL.SerializeToString(), recording(), providers=[NAME, "CPUExecutionProvider"])
    )


def test_a_registration_under_another_name_is_reused():
    code = """ort.register_execution_provider_library("mine", ort_mlx.get_library_path())
print(ort_mlx.session(model).get_providers()[0])
print([it.ep_name for it in ort.get_ep_devices()].count(ort_mlx.get_ep_name()))"""
    assert in_new_process(code).stdout.split() == [NAME, "1"]


BAD_OPTIONS = [
    (
        {"devise": "gpu"},
        'option "devise", valid options: device, precision, weights, kv_cache, compile, cpu_nodes',
    ),
    ({"device": "tpu"}, 'device is "tpu", valid values: auto, gpu, cpu'),
    ({"precision": "fp8"}, 'precision is "fp8", valid values: model, fp16, bf16'),
    ({"kv_cache": "gpu"}, 'kv_cache is "gpu", valid values: host, device'),
    ({"compile": "yes"}, 'compile is "yes", valid values: auto, always, never'),
    *([] if HAS_GPU else [({"device": "gpu"}, "MLX has no GPU here")]),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_a_bad_option_raises_on_every_route(options, message):
    """Python's own fallback is on for the last two, and must not turn the error into a CPU session."""
    model, appended = MODEL.SerializeToString(), ort.SessionOptions()
    appended.append_execution_provider_library(NAME, ort_mlx.get_library_path(), options)
    for create in (
        lambda: ort_mlx.session(model, **options),
        lambda: ort.InferenceSession(model, appended),
        lambda: ort.InferenceSession(model, providers=[(NAME, options), "CPUExecutionProvider"]),
    ):
        with pytest.raises(Exception, match=message):
            create()


def test_the_log_has_the_device_and_the_claim(capfd):
    with_fallback(
        parse("g (float[2,2] x) => (y) { h = MatMul(x, x) [last] y = Neg(h) }"), log_level=1, cpu_nodes="last"
    )
    log = capfd.readouterr().err
    assert f"device: {ort_mlx.get_device()}" in log
    assert "claimed 1 of 2 nodes in 1 partitions" in log
    assert 'declined Neg "last": the option cpu_nodes names it' in log


def test_a_session_is_quiet_by_default(capfd):
    on_mlx(MODEL, log_level=2, device="cpu").run(None, {"x": normal(2)})
    assert capfd.readouterr() == ("", "")


def test_finding_no_gpu_warns_once():
    log = in_new_process("ort_mlx.session(model); ort_mlx.session(model)").stderr
    assert log.count("MLX found no GPU") == (0 if HAS_GPU else 1)


def test_the_environment_is_left_as_it_was():
    code = """import ctypes
ort_mlx.session(model)
print(ctypes.CDLL(None).getenv(b"MLX_ENABLE_TF32") != 0)"""
    assert in_new_process(code).stdout.strip() == str("MLX_ENABLE_TF32" in os.environ)


def test_a_forked_child_gets_an_error_and_the_parent_goes_on():
    code = """import os, numpy
session, feed = ort_mlx.session(model), {"x": numpy.ones(1, "f4")}
session.run(None, feed)
if os.fork() == 0:
    try:
        session.run(None, feed)
    except Exception as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(session.run(None, feed)[0])"""
    output = in_new_process(code).stdout
    assert "forked after its first use" in output
    assert output.endswith("[-1.]\n")


def test_the_functions_of_the_other_mlx_provider():
    ort_mlx.register_execution_provider_library(name="another name")
    ort_mlx.append_to_session_options(options := recording(), provider_options={"compile": "never"})
    assert_runs_on_mlx(ort.InferenceSession(MODEL.SerializeToString(), options))
    assert (ort_mlx.library_path(), ort_mlx.ep_name()) == (ort_mlx.get_library_path(), NAME)
    assert ort_mlx.vendor() == "ort-mlx"
    assert f'\nversion = "{ort_mlx.version()}"' in (Path(__file__).parent.parent / "Cargo.toml").read_text()


def test_make_default_reaches_every_way_of_creating_a_session(tmp_path):
    code = f"""from onnxruntime import InferenceSession
def used(*arguments, settings=None, **named):
    settings = settings or ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = InferenceSession(model, settings, *arguments, **named)
    print(session.get_provider_graph_assignment_info()[0].ep_name[:3], end=" ")
CPU, MLX = "CPUExecutionProvider", "{NAME}"
used()
try:
    ort_mlx.make_default(device="tpu")
except Exception:
    used()
ort_mlx.make_default()
used()
used([CPU])
used(providers=[(CPU, {{"arena_extend_strategy": "kSameAsRequested"}})])
used([CPU, MLX], [{{}}, {{"device": "cpu"}}])
used(providers=[(MLX, {{"cpu_nodes": "Neg"}})])
saving = ort.SessionOptions()
saving.optimized_model_filepath = "{tmp_path}/saved.onnx"
used(settings=saving)
ort_mlx.make_default(cpu_nodes=["Neg"])
used(settings=(reused := ort.SessionOptions()))
print(ort_mlx.session(model, reused).get_provider_graph_assignment_info()[0].ep_name[:3], end=" ")
ort_mlx.make_default()
used(settings=reused)"""
    assert in_new_process(code).stdout == "CPU CPU MLX MLX MLX MLX CPU MLX CPU MLX MLX "
    assert [it.op_type for it in onnx.load(tmp_path / "saved.onnx").graph.node] == ["Neg"]


def test_a_selection_policy_chooses_the_registered_provider():
    ort_mlx.register()
    (options := recording()).set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    assert_runs_on_mlx(ort.InferenceSession(MODEL.SerializeToString(), options))


def test_a_lora_adapter_applies_to_the_runs_that_ask_for_it(tmp_path):
    body = "h = MatMul(x, w) l = MatMul(x, a) u = MatMul(l, b) y = Add(h, u)"
    weights = {"w": normal(64, 64), "a": normal(64, 0), "b": normal(0, 64)}
    session = on_mlx(parse(f"g (float[N,64] x, float[64,R] a, float[R,64] b) => (y) {{ {body} }}", **weights))
    x, a, b, stored = normal(3, 64), normal(64, 4), normal(4, 64), ort.AdapterFormat()
    stored.set_parameters(
        {name: ort.OrtValue.ortvalue_from_numpy(it) for name, it in {"a": a, "b": b}.items()}
    )
    stored.export_adapter(path := str(tmp_path / "one.onnx_adapter"))
    (adapter := ort.LoraAdapter()).Load(path)
    (adapted := ort.RunOptions()).add_active_adapter(adapter)
    for options, added in [(None, 0), (adapted, a @ b)] * 3:
        assert_same(session.run(None, {"x": x}, options), [x @ (weights["w"] + added)])
