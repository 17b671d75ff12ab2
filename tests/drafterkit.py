"""The mini drafter, which fits the mini, and its goldens from the framework that trained the real one."""

import functools
import json

from safetensors.numpy import load_file

from support import MINI

MINI_DRAFTER = MINI.parent / "mini-drafter"
CASES = json.loads((MINI_DRAFTER / "golden.json").read_text())["cases"]


@functools.cache
def drafter_goldens():
    return load_file(MINI_DRAFTER / "golden.safetensors")
