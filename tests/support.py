"""Paths, goldens and script runners that tests of every area share."""

import functools
import json
import os
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import warm

REPO = Path(__file__).resolve().parents[1]
TOOLS = REPO / "tools"
MINI = REPO / "tests" / "data" / "mini"
MINI_2BIT = REPO / "tests" / "data" / "mini-2bit"
VECTORS = REPO / "tests" / "data" / "vectors"
DEMO = TOOLS / "deltafin" / "demo"
REAL = REPO.parent / "shared" / "k3" / "real"  # Moonshot's metadata and vocabulary, which are not ours to ship

LOGIT_TOLERANCE = 1e-3
OP_TOLERANCE = 2e-5

needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="needs K3's real config, headers and vocabulary")
needs_moonshot = pytest.mark.skipif(not os.environ.get("K3_CODE_DIR"), reason="needs Moonshot's code in K3_CODE_DIR")
LAYER_CLASSES = ["builtin", pytest.param("moonshot", marks=needs_moonshot)]


def slow(*values):
    """A case of `parametrize` that is left to `make test-slow`, since a quick case takes the same path."""
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def golden_prompts():
    return json.loads((MINI / "golden" / "golden.json").read_text())["prompts"]


@functools.cache
def golden_tensors():
    return load_file(MINI / "golden" / "golden.safetensors")


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


def script_command(script, *arguments):
    return [sys.executable, str(TOOLS / script), *map(str, arguments)]


def hasty_command(command, **seconds):
    """For an environment with TOOLS as its PYTHONPATH. `remote__POLL_S=0` sets `deltafin.remote.POLL_S` first."""
    lines = ["from deltafin.commands import main"]
    # All are imported before any is changed, since one may import another's value.
    lines += [f"import deltafin.{'.'.join(key.split('__')[:-1])}" for key in seconds]
    for key, value in seconds.items():
        *module, name = "deltafin", *key.split("__")
        lines += [f"import {'.'.join(module)} as module", f"assert module.{name} > {value}", f"module.{name} = {value}"]
    return [sys.executable, "-c", "\n".join([*lines, f"main({command!r})"])]


def run_script(script, *arguments, env=None, stdin=None, timeout=300):
    """Run a real script from tools/, with `env` added to the environment."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return warm.run(script_command(script, *arguments), stdin or "", timeout, env=environment)


def assert_refused(result, *words):
    """Bad input: a non-zero exit, no traceback, no result, and a last line that names each of `words`."""
    assert result.returncode != 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert result.stdout == ""
    for word in words:
        assert str(word) in result.stderr.strip().splitlines()[-1], result.stderr
