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
        include:
          - { macos: "14", runner: macos-15 }
          - { macos: "26", runner: macos-26 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 180
    env:
      ORT_DISABLE_TELEMETRY: "1"
      ORT_MLX_MACOS: ${{ matrix.macos }}
      RUSTUP_TOOLCHAIN: "1.95.0"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Build the wheel, and the bundle for C and C++
        id: build
        run: |
          source scripts/setup.sh
          install_project
          ort-mlx bundle dist/bundle
      # Before any check, so that a failing one still leaves the wheel to look into.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ort-mlx-macos-${{ matrix.macos }}
          path: dist/
          if-no-files-found: error
      - name: Self-test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: .venv/bin/ort-mlx doctor --full | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Tests
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: scripts/test
      - name: Benchmarks
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          scripts/benchmark | tee -a "$GITHUB_STEP_SUMMARY"
          scripts/benchmark decode --models 135M | tee -a "$GITHUB_STEP_SUMMARY"
          scripts/benchmark kernels --lengths 1024 2048 | tee -a "$GITHUB_STEP_SUMMARY"
