"""The doctor in the test's process, and machines whose rates are given."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format, released_expert_format
from deltafin.checkpoint.releases import k3_config
from deltafin.doctor import checks, rates, report
from deltafin.doctor.forecast import Case
from deltafin.doctor.rates import ComputeRate, DriveRate, Machine
from deltafin.kernels import native
from deltafin.settings import Settings, SpineKind

K3 = ModelConfig.parse(k3_config())
TOKEN_EXPERT_BYTES = 92 * 16 * 17_547_264
# For rates.py.
BRIEFLY = {
    "MOST_SPANS": 1,
    "SPAN_BYTES": 65536,
    "READING_S": 0.01,
    "ROWS": 64,
    "WEIGHT_BYTES": 4 << 20,
    "TIMING_S": 0,
}


def machine(drive_gb_s=5.0, compute_gb_s=None):
    drive = DriveRate(Path("/drive"), drive_gb_s * 1e9, 0.0)
    one = dict.fromkeys((each.value for each in Format), 1e-9 / (compute_gb_s or 1))
    compute = ComputeRate(2, one, {name: 16 * seconds for name, seconds in one.items()}) if compute_gb_s else None
    return Machine(dict.fromkeys(SpineKind, drive), (drive,), compute)


def case(ram_gb=8, drive_gb_s=5.0, compute_gb_s=None, spine=SpineKind.INT8, local_share=1.0, **changes):
    settings = replace(Settings.from_env({"K3_RAM_GB": str(ram_gb)}), **changes)
    return Case(K3, [released_expert_format(K3)], settings, spine, machine(drive_gb_s, compute_gb_s), local_share)


def by_name(document):
    return {check["name"]: check for check in document["checks"]}


@pytest.fixture
def examine_quickly(monkeypatch):
    """With short measurements and no second process. It gives the JSON document."""
    for name, value in BRIEFLY.items():
        monkeypatch.setattr(rates, name, value)
    monkeypatch.setattr("deltafin.pool.peer.INSPECTION_S", 0.03)
    monkeypatch.setattr(checks, "device", lambda: checks.GpuCheck("gpu", checks.OK, ""))
    native.load(Settings.from_env())  # before a test moves the home folder, and the kernel's cache with it

    def run(answer=None, **variables):
        settings = Settings.from_env(
            os.environ | {"K3_MODELING": "builtin"} | {name: str(value) for name, value in variables.items()}
        )
        return report.as_json(report.examine(settings, answer), settings)

    return run
