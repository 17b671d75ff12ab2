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
      - run: make everything
      - name: Moonshot's two pinned files, for the layer class that real installs use
        run: |
          export K3_CODE_DIR="$RUNNER_TEMP/moonshot"
          PYTHONPATH=tools venv/bin/python .github/fetch_moonshot_code.py
          echo "K3_CODE_DIR=$K3_CODE_DIR" >>"$GITHUB_ENV"
      - name: Tests and lint, with the Metal kernels in emulation
        run: .ci/run
      - name: Triton's interpreter, sm_80 and sm_90, the long Metal goldens, and the C library linked for macOS
        run: |
          venv/bin/python -m pip install --constraint constraints.txt triton
          venv/bin/python -m pytest tests/gpu tests/kernels -m slow

  macos:
    name: ${{ matrix.system }} on arm64 (clang, NEON, F_NOCACHE)
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, macos-26]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    env:
      CC: clang
      # The runner's virtual GPU may be absent or wrong, so only the job below uses it.
      PYTEST_ADDOPTS: -k "not real-mps"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make development
      - name: Moonshot's two pinned files, for the layer class that real installs use
        run: |
          export K3_CODE_DIR="$RUNNER_TEMP/moonshot"
          PYTHONPATH=tools venv/bin/python .github/fetch_moonshot_code.py
          echo "K3_CODE_DIR=$K3_CODE_DIR" >>"$GITHUB_ENV"
      - run: make test
      - name: The NEON kernel answers
        run: make demo
        env:
          K3_DEV: cpu
          K3_KERNEL: neon
      - name: Apple's clang, tuned for this chip, gives the bits of every other machine
        run: venv/bin/python -m pytest tests/kernels -m slow -k "fuses and clang"
      - name: The doctor reads this Mac's memory, cores and drive
        run: venv/bin/python tools/doctor.py
        env:
          K3_DEV: cpu
          K3_RAM_GB: 4
      - name: Apple's compiler accepts the shaders
        if: matrix.system == 'macos-15' # Xcode 26 has the Metal compiler as a separate download
        run: |
          venv/bin/python -c "from deltafin.kernels.metal import shader_source; print(shader_source())" >"$RUNNER_TEMP/all.metal"
          xcrun -sdk macosx metal -std=metal3.1 -fno-fast-math -c "$RUNNER_TEMP/all.metal" -o "$RUNNER_TEMP/all.air"
        env:
          PYTHONPATH: tools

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
      - name: Moonshot's two pinned files, for the layer class that real installs use
        run: |
          export K3_CODE_DIR="$RUNNER_TEMP/moonshot"
          PYTHONPATH=tools venv/bin/python .github/fetch_moonshot_code.py
          echo "K3_CODE_DIR=$K3_CODE_DIR" >>"$GITHUB_ENV"
      - name: MPS computes, so the tests will not skip
        run: venv/bin/python -c "import sys, gpus; sys.exit(not gpus.mps_computes())"
        env:
          PYTHONPATH: tools:tests
      - run: venv/bin/python -m pytest tests/gpu -m "" -k real-mps
