name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Tests and lint, with the Metal kernels in emulation
        run: .ci/run
      - name: Triton's interpreter, sm_80 and sm_90, and the long Metal goldens
        run: |
          venv/bin/python -m pip install --constraint constraints.txt triton
          venv/bin/python -m pytest tests/gpu -m slow

  macos:
    name: macOS arm64 (clang, NEON, F_NOCACHE)
    runs-on: macos-15
    timeout-minutes: 60
    env:
      CC: clang
      # The runner's virtual GPU may be absent or wrong, so only the job below uses it.
      PYTEST_ADDOPTS: -k "not real-mps"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test
      - name: The NEON kernel answers
        run: make demo
        env:
          K3_DEV: cpu
          K3_KERNEL: neon

  mps:
    name: MPS (may fail)
    runs-on: macos-15
    timeout-minutes: 45
    continue-on-error: true # GitHub does not support MPS on its runners
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make development
      - name: Apple's compiler accepts the shaders
        run: |
          venv/bin/python -c "from deltafin.kernels.metal import shader_source; print(shader_source())" >"$RUNNER_TEMP/all.metal"
          xcrun -sdk macosx metal -std=metal3.1 -fno-fast-math -c "$RUNNER_TEMP/all.metal" -o "$RUNNER_TEMP/all.air"
        env:
          PYTHONPATH: tools
      - name: MPS computes, so the tests will not skip
        run: venv/bin/python -c "import sys, gpus; sys.exit(not gpus.mps_computes())"
        env:
          PYTHONPATH: tools:tests
      - run: venv/bin/python -m pytest tests/gpu -m "" -k real-mps
