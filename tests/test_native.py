"""The C++ and Rust examples, on a bundle that was moved."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from harness import EXAMPLES, normal, parse

REPOSITORY = EXAMPLES.parent
SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
RUNTIME = next(
    Path(ort.__file__).parent.glob(
        f"capi/libonnxruntime*{SUFFIX}*.*" if SUFFIX == ".so" else "capi/libonnxruntime.*.dylib"
    )
)
WEIGHTS = normal(300, 4)


@pytest.fixture
def folder(tmp_path):
    subprocess.run([sys.executable, "-m", "ort_mlx", "bundle", tmp_path / "first"], check=True)
    (tmp_path / "first").rename(tmp_path / "moved")
    model = parse("g (float[N,300] x) => (float[N,4] y) { y = MatMul(x, w) }", w=WEIGHTS)
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path


def assert_prints_the_product(*command):
    """With an empty environment, so that nothing finds Python or the checkout."""
    output = subprocess.check_output(command, text=True, env={"ORT_DISABLE_TELEMETRY": "1"})
    np.testing.assert_allclose(
        [float(it) for it in output.splitlines()[0].split()], WEIGHTS.sum(0), 1e-4, 1e-4
    )
    return output


def test_the_cpp_example(folder):
    # An installation of ONNX Runtime, made of the wheel's library and the headers that the build fetched.
    (folder / "ort/lib").mkdir(parents=True)
    for name in {f"libonnxruntime{SUFFIX}", "libonnxruntime.so.1", "libonnxruntime.1.dylib", RUNTIME.name}:
        (folder / "ort/lib" / name).symlink_to(RUNTIME)
    headers = next(REPOSITORY.glob("target/third-party/onnxruntime-*/onnxruntime_cxx_api.h")).parent
    (folder / "ort/include").symlink_to(headers)
    subprocess.run(
        [
            "cmake",
            "-S",
            EXAMPLES / "cpp",
            "-B",
            folder / "build",
            f"-DCMAKE_PREFIX_PATH={folder}/moved;{folder}/ort",
        ],
        check=True,
    )
    subprocess.run(["cmake", "--build", folder / "build"], check=True)
    assert "weights on MLX: " in assert_prints_the_product(folder / "build/run_on_mlx", folder / "model.onnx")
    assert {"ort-mlx-LICENSE", "mlx-c-LICENSE"} <= set(os.listdir(folder / "moved/licenses"))


@pytest.mark.full
def test_the_rust_example(folder):
    target = REPOSITORY / "target/example"
    subprocess.run(["cargo", "build", "--locked", "--target-dir", target], cwd=EXAMPLES / "rust", check=True)
    assert_prints_the_product(
        target / "debug/run-on-mlx", RUNTIME, folder / f"moved/lib/libort_mlx{SUFFIX}", folder / "model.onnx"
    )
