"""A worker's memory, planned for K3's real sizes."""

import dataclasses
from types import SimpleNamespace

import pytest

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import k3_config
from deltafin.errors import DeltafinError
from deltafin.pool import service
from deltafin.settings import GIB, Settings
from deltafin.storage import budget as budgets

K3 = ModelConfig.parse(k3_config())
WEIGHTS = SimpleNamespace(config=K3, expert_formats=[layout.released_expert_format(K3)])
PROCESS_BYTES, CHILD_BYTES = 300 << 20, 200 << 20


class Slots:
    """Stands for the experts, and for a backend that shares the host's memory."""

    shares_host_memory = True

    def resize(self, loading, cached):
        self.nbytes, self.lent = (loading + cached) * WEIGHTS.expert_formats[0].nbytes, cached // 2


@pytest.fixture
def plan(monkeypatch, tmp_path):
    monkeypatch.setattr(service, "held_bytes", lambda backend: PROCESS_BYTES)
    monkeypatch.setattr(service, "release_memory", lambda backend: None)
    monkeypatch.setattr(host, "total_memory_bytes", lambda: 64 * GIB)

    def make(ram_gb):
        settings, slots = dataclasses.replace(Settings.from_env(), ram_gb=ram_gb, user_cache_dir=tmp_path), Slots()
        return service.WorkerMemory(WEIGHTS, settings, slots, slots, K3.total_experts, CHILD_BYTES), slots

    return make


@pytest.mark.parametrize("ram_gb", [1, 8, 48])
def test_the_cache_takes_what_the_process_its_child_and_one_job_leave(plan, ram_gb):
    assert 200 << 20 < ram_gb * GIB - PROCESS_BYTES - CHILD_BYTES - plan(ram_gb)[1].nbytes < 300 << 20


def test_a_budget_that_is_too_small_is_refused_with_one_that_works(plan):
    with pytest.raises(DeltafinError, match="too little") as refusal:
        plan(0.4)
    assert plan(float(str(refusal.value).split("=")[1].split()[0]))[1].nbytes > 0


def test_the_cache_shrinks_under_pressure_and_grows_again(plan, monkeypatch):
    monkeypatch.setattr(budgets, "PRESSURE_CHECK_S", 0)
    monkeypatch.setattr(budgets, "CALM_S", 0)
    monkeypatch.setattr(host, "system_reports_pressure", lambda: False)
    budget, slots = plan(48)
    full = slots.nbytes
    monkeypatch.setattr(host, "available_memory_bytes", lambda: GIB)
    budget.check()
    assert 0 < slots.nbytes < full / 2 - 3 * GIB  # only half of it had been filled
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 60 * GIB)
    budget.check()
    assert slots.nbytes == full
