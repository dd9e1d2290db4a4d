"""Write a relocatable folder for C and C++: library, MLX's files, header, CMake config and licences."""

import argparse
import shutil
from pathlib import Path

from .._library import get_library_path
from .result import Result

_RUNTIME = "ort_mlx.libs"
_CMAKE_CONFIG = """\
get_filename_component(ort_mlx_ROOT_DIR "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)
# The path for RegisterExecutionProviderLibrary. The folder {runtime} must stay beside the file.
set(ort_mlx_LIBRARY "${{ort_mlx_ROOT_DIR}}/lib/{library}")

# Linking is needed only for the functions of ort_mlx.h.
if(NOT TARGET ort_mlx::ort_mlx)
  add_library(ort_mlx::ort_mlx SHARED IMPORTED)
  set_target_properties(ort_mlx::ort_mlx PROPERTIES
    IMPORTED_LOCATION "${{ort_mlx_LIBRARY}}"
    IMPORTED_NO_SONAME {no_soname}
    INTERFACE_INCLUDE_DIRECTORIES "${{ort_mlx_ROOT_DIR}}/include")
endif()
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a new or empty folder")


def run(args: argparse.Namespace) -> Result:
    folder, library, package = args.folder, Path(get_library_path()), Path(__file__).parent.parent
    if folder.exists() and any(folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty")
    shutil.copytree(library.with_name(_RUNTIME), folder / "lib" / _RUNTIME)
    (folder / "lib" / _RUNTIME / "licenses").rename(folder / "licenses")
    for part in ("include", "lib/cmake/ort_mlx"):
        (folder / part).mkdir(parents=True)
    shutil.copy(library, folder / "lib")
    shutil.copy(package / "ort_mlx.h", folder / "include")
    shutil.copy(package / "LICENSE", folder / "licenses/ort-mlx-LICENSE")
    config = _CMAKE_CONFIG.format(
        runtime=_RUNTIME, library=library.name, no_soname=int(library.suffix == ".so")
    )
    (folder / "lib/cmake/ort_mlx/ort_mlx-config.cmake").write_text(config)
    return Result({"folder": str(folder), "library": str(folder / "lib" / library.name)}, f"Wrote {folder}")
