"""Builds the library with cargo, and puts it in the wheel with its private copy of MLX."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RUNTIME_FOLDER = "ort_mlx.libs"
# Those of the MLX wheels that we carry.
PLATFORMS = {
    ".dylib": f"macosx_{os.environ.get('ORT_MLX_MACOS', '14')}_0_arm64",
    ".so": "manylinux_2_35_x86_64",
}


def build_library(root: str) -> Path:
    if shutil.which("cargo") is None:
        sys.exit("building ort-mlx needs Rust: cargo is not on the PATH")
    # The macOS check on Linux builds with `cargo zigbuild`.
    build = os.environ.get("ORT_MLX_CARGO_BUILD", "cargo build").split()
    command = [*build, "--release", "--locked", "--message-format=json-render-diagnostics"]
    environment = {"PYTHON": sys.executable, **os.environ}
    for line in subprocess.check_output(command, cwd=root, env=environment, text=True).splitlines():
        message = json.loads(line)
        if message["reason"] == "compiler-artifact" and "cdylib" in message["target"]["kind"]:
            return Path(message["filenames"][0])
    sys.exit("cargo built no library")


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("ort-mlx has no editable install: set ORT_MLX_LIBRARY to a cargo build instead")
        library = build_library(self.root)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{PLATFORMS[library.suffix]}"
        for path in (library, library.with_name(RUNTIME_FOLDER)):
            build_data["force_include"][str(path)] = f"ort_mlx/{path.name}"
