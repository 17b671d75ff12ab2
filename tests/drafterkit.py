"""The mini drafter, which fits the mini, and its goldens from the framework that trained the real one."""

import functools
import json

import numpy as np
from safetensors.numpy import load_file

from deltafin.checkpoint.config import ModelConfig
from deltafin.drafter.session import Ask, Session
from deltafin.install.drafter import open_drafter_folder
from support import MINI

MINI_DRAFTER = MINI.parent / "mini-drafter"
CASES = json.loads((MINI_DRAFTER / "golden.json").read_text())["cases"]
BOUNDS = {"hidden": 1e-4, "logits": 1e-3, "confidence": 1e-4}


@functools.cache
def mini_drafter_weights():
    """In bf16, which spares each engine the conversion to int8."""
    return open_drafter_folder(MINI_DRAFTER, ModelConfig.load(MINI))


@functools.cache
def drafter_goldens():
    return load_file(MINI_DRAFTER / "golden.safetensors")


def golden_taps(case):
    taps = drafter_goldens()[f"{case}.taps"]
    return taps.reshape(len(taps), -1)


def golden_ask(case, session=None):
    """The drafter reads no id but the last, so the others only give it its position."""
    taps = golden_taps(case)
    return Ask(session or Session().extended(0, taps), [0] * len(taps) + [CASES[case]["anchor"]])


def rows_of(session):
    return sum(map(len, session.buffers()))


def errors(forward, case, index=0):
    """How far one sequence of a run is from the goldens, in units of each bound."""
    got = {"hidden": forward.hidden, "logits": forward.logits, "confidence": forward.confidences}
    return {key: np.abs(got[key][index] - drafter_goldens()[f"{case}.{key}"]).max() / BOUNDS[key] for key in got}


def assert_meets_goldens(forward, case, index=0):
    assert forward.tokens[index].tolist() == CASES[case]["tokens"]
    assert max(errors(forward, case, index).values()) < 1, errors(forward, case, index)
