# Sourced by the other scripts: moves to the repository, and makes and enters .venv.
set -euo pipefail
called_in=$PWD
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export ORT_DISABLE_TELEMETRY=1
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"

# Builds the wheel into dist/ and installs it, with any other packages that are named.
install_project() {
  echo "Building ort-mlx; the first build takes a few minutes." >&2
  rm -f dist/ort_mlx-*.whl
  python -m pip wheel -q --no-deps -w dist .
  python -m pip install -q dist/ort_mlx-*.whl "$@"
  python -m pip install -q --force-reinstall --no-deps dist/ort_mlx-*.whl
}

# Runs a Python file of the repository in the caller's folder, which relative paths refer to.
run_where_called() {
  local file=$PWD/$1
  shift
  cd "$called_in"
  python "$file" "$@"
}
