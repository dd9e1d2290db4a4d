"""Check a macOS wheel without running it: inspect_macos_wheel.py WHEEL. Needs LLVM's nm and otool."""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

EXPORTS = {"_CreateEpFactories", "_ReleaseEpFactory", "_ort_mlx_describe_device", "_ort_mlx_memory"}
PRIVATE_MLX = "@rpath/libmlx_ort.dylib"


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def symbols(library: Path, *which: str) -> set[str]:
    return set(output("llvm-nm", "--just-symbol-name", *which, library).split())


def findings(wheel: Path, package: Path) -> dict[str, bool]:
    ours, runtime = package / "libort_mlx.dylib", package / "ort_mlx.libs"
    mlx, commands = runtime / "libmlx_ort.dylib", output("llvm-otool", "-l", ours)
    from_mlx = {name for name in symbols(ours, "--undefined-only") if "mlx" in name}
    needed = re.findall(
        r"cmd LC_LOAD_DYLIB\s+cmdsize \d+\s+name (\S+)", commands + output("llvm-otool", "-l", mlx)
    )
    exported = symbols(ours, "--defined-only", "-g")
    metadata = next(package.parent.glob("*.dist-info/METADATA")).read_text()
    packages = re.findall(r"^Requires-Dist: ([\w-]+)", metadata, re.MULTILINE)
    return {
        "the tag is py3-none-macosx_14_0_arm64": wheel.stem.endswith("py3-none-macosx_14_0_arm64"),
        "it depends on ONNX Runtime and on no MLX package": "onnxruntime" in packages
        and not any("mlx" in it for it in packages),
        "it needs no more than macOS 14": float(re.findall(r"minos (\d+\.\d+)", commands)[0]) <= 14,
        f"all {len(from_mlx)} MLX symbols resolve": bool(from_mlx)
        and from_mlx <= symbols(mlx, "--defined-only", "-g"),
        "it links the private MLX": PRIVATE_MLX in needed and PRIVATE_MLX in output("llvm-otool", "-D", mlx),
        "it looks for MLX beside itself": "path @loader_path/ort_mlx.libs " in commands,
        "every library is the system's or in the wheel": all(
            name.startswith(("/usr/lib/", "/System/")) or (runtime / Path(name).name).is_file()
            for name in needed
        ),
        "it exports its entry points": exported >= EXPORTS,
        # zig's linker ignores rustc's list of exports, so the exact set is checked on Linux only.
        "it exports nothing of mlx-c": not any(name.lstrip("_").startswith("mlx_") for name in exported),
        "it has the checks of `doctor --full`": (package / "tests/cases/metal_cases.py").is_file(),
        "the Metal kernels lie beside MLX": (runtime / "mlx.metallib").is_file(),
        "MLX's and mlx-c's licences are there": len(list(runtime.glob("licenses/mlx*LICENSE"))) == 2,
    }


def main() -> int:
    wheel = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        zipfile.ZipFile(wheel).extractall(folder)
        results = findings(wheel, Path(folder, "ort_mlx"))
    for claim, holds in results.items():
        print(f"{'ok' if holds else 'FAIL':6}{claim}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
