# Builds the wheels on Apple Silicon, and runs the tests, the self-test and the benchmarks there.
name: macOS

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        macos: ["14", "26"]
    runs-on: macos-${{ matrix.macos }}
    timeout-minutes: 120
    env:
      ORT_DISABLE_TELEMETRY: "1"
      ORT_MLX_MACOS: ${{ matrix.macos }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the wheel and test it
        run: scripts/test
      - name: Self-test
        if: ${{ !cancelled() }}
        run: .venv/bin/ort-mlx doctor | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Benchmarks
        if: ${{ !cancelled() }}
        run: |
          scripts/benchmark | tee -a "$GITHUB_STEP_SUMMARY"
          scripts/benchmark decode --models 135M | tee -a "$GITHUB_STEP_SUMMARY"
          scripts/benchmark kernels --lengths 1024 2048 | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Bundle for C and C++
        run: .venv/bin/ort-mlx bundle dist/bundle
      - uses: actions/upload-artifact@v4
        with:
          name: ort-mlx-macos-${{ matrix.macos }}
          path: dist/
