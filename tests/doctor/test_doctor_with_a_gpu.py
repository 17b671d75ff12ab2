"""What the doctor makes of the speeds that a GPU's first-use check measured."""

import contextlib
import io
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from deltafin import processes
from deltafin.doctor import checks, report
from deltafin.kernels import select
from deltafin.kernels.gpu import GpuBackend, MatmulSpeed
from deltafin.kernels.probe import MATMULS
from deltafin.settings import GIB, Settings
from deltafin.storage.plan import make_plan

real_device_check = checks.device


@pytest.fixture
def findings_with(examine_quickly, monkeypatch):
    def run_here(*_):
        with contextlib.redirect_stdout(io.StringIO("a driver's greeting\n")) as printed:
            printed.seek(0, io.SEEK_END)
            checks.print_device()
        return SimpleNamespace(returncode=0, stdout=printed.getvalue(), stderr="")

    def examine(further_token_s, card_bytes=None):
        gpu = mock.Mock(GpuBackend, description="mps (Apple M1), metal kernels", card_bytes=card_bytes)
        gpu.speeds = dict.fromkeys(MATMULS, MatmulSpeed(1e-11, further_token_s, 0.75))
        with monkeypatch.context() as patch:
            patch.setattr(select, "find_gpu", lambda _: "mps")
            patch.setattr(select, "open_backend", lambda *_: gpu)
            patch.setattr(processes, "run", run_here)
            check = real_device_check()
        monkeypatch.setattr(checks, "device", lambda: check)
        return report.examine(Settings.from_env(), None)

    monkeypatch.setenv("K3_RAM_GB", "4")
    return examine


def test_it_shows_the_share_of_torch_and_forecasts_with_the_gpus_rates_and_memory(findings_with):
    slow, slower = findings_with(1e-8), findings_with(2e-8)  # so slow that the drive does not matter
    text = report.as_text(slow)
    assert "the speed of torch's own: bf16 75%, packed 75%" in text and "These times are for the GPU" in text
    short, long = (each.modes["full", "int8"].task_s("agent_first_prompt") for each in (slow, slower))
    assert short > 7000 * 70e9 * 1e-8 and long / short == pytest.approx(2, rel=0.05)

    case = slow.modes["full", "int8"]
    on_cpu = make_plan(case.config, case.spine, case.settings)
    assert case.plan.pass_tokens < 0.8 * on_cpu.pass_tokens
    on_card = replace(case, machine=replace(case.machine, compute=replace(case.machine.compute, card_bytes=24 * GIB)))
    assert on_card.plan.pass_tokens > 4 * on_cpu.pass_tokens and on_card.plan.pinned_bytes > 16 * GIB


def test_a_card_too_small_for_the_model_is_a_problem_and_gets_no_forecast(findings_with):
    findings = findings_with(1e-12, card_bytes=GIB)
    assert "too little memory for this model; set K3_DEV=cpu" in findings.problems[-1].detail
    assert not findings.modes and "K3_DEV=cpu" in report.as_text(findings)
