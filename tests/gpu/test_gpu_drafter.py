"""The drafter on the GPU backends."""

import contextlib
import dataclasses

import pytest

import gpus
from deltafin.checkpoint.folder import FolderWeights
from deltafin.drafter.drafter import DSpark
from deltafin.engine.engine import Engine
from deltafin.install.drafter import open_drafter_folder
from deltafin.settings import Settings
from drafterkit import MINI_DRAFTER, assert_meets_goldens, golden_ask
from metal_emulation import EmulatedMps
from support import MINI


@contextlib.contextmanager
def drafter_on(backend):
    settings = dataclasses.replace(Settings.from_env(), state_gb=0, spec=False, ram_gb=2, modeling="builtin")
    with Engine(FolderWeights(MINI), settings, backend=backend) as engine:
        weights = open_drafter_folder(MINI_DRAFTER, engine.config)
        with contextlib.closing(DSpark(weights, engine.model, engine.drive)) as drafter:
            yield drafter


@pytest.mark.parametrize("any_gpu", ["emulated-metal", *gpus.HARDWARE], indirect=True)
def test_the_drafter_meets_the_goldens(gpu):
    with drafter_on(gpu) as drafter:
        forward = drafter.forward([golden_ask("prefix1"), golden_ask("prefix17")])
    assert_meets_goldens(forward, "prefix1", 0)
    assert_meets_goldens(forward, "prefix17", 1)


@pytest.mark.slow
def test_an_abort_while_the_drafter_is_pinned_leaves_no_stale_weight():
    mps = EmulatedMps()
    with gpus.opened("foreign-metal", mps) as metal, drafter_on(metal) as drafter:
        drafter.pin(True)
        mps.abort(40)
        (first,) = drafter.propose([golden_ask("prefix9")])
        assert_meets_goldens(drafter.forward([golden_ask("prefix9", first.session)]), "prefix9")
    assert mps.aborts == 1 and mps.unguarded_copies == []
