"""The forecast and the advice, on machines whose rates are given."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin import host
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.layout import released_expert_format
from deltafin.doctor import report
from deltafin.doctor.forecast import Case
from deltafin.doctor.location import find_location
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.settings import GIB, Settings, SpineKind
from deltafin_bench.generation import Tokens
from doctoring import K3, TOKEN_EXPERT_BYTES, case, machine
from support import MINI


def test_a_token_reads_the_bytes_that_the_engine_reads():
    settings = replace(Settings.from_env(), pin_layers=3, modeling="builtin", prefetch=False, preload=False, spec=False)
    weights = FolderWeights(MINI)
    with Engine(weights, settings, cache_experts=False) as engine, Tokens(engine, Request([1, 2], 4)) as generation:
        read = [engine.bytes_read for _ in generation]
        formats = [weights.expert_format(layer) for layer in weights.config.moe_layers]
        mini = Case(weights.config, formats, settings, SpineKind.BF16, machine(1e-9))  # a byte a second
        vars(mini)["plan"] = engine.plan  # without an expert cache, whose hits are K3's and not this model's
    embedding_bytes = weights.config.vocab_size * weights.config.hidden_size * 2
    assert 0 <= read[3] - read[2] - round(mini.token_s) <= embedding_bytes


def test_fewer_experts_are_forecast_to_read_less():
    fewer = case(experts=12)
    expected = (fewer.plan.streamed_bytes + TOKEN_EXPERT_BYTES * 12 / 16) / 5e9
    assert fewer.token_s == pytest.approx(expected, rel=0.01)


def test_a_fast_processor_leaves_the_drives_time():
    assert case(8, 5, 40).token_s == pytest.approx((case().plan.streamed_bytes + TOKEN_EXPERT_BYTES) / 5e9, rel=0.01)


def spine_bytes():
    return case(64).plan.pinned_bytes


def test_a_slow_processor_leaves_its_own_time():
    assert case(8, 50, 2).token_s == pytest.approx((spine_bytes() + TOKEN_EXPERT_BYTES) / 2e9)


def test_experts_cannot_be_read_while_attention_runs():
    assert case(64).plan.streamed_bytes == 0
    assert case(64, 5, 20).token_s == pytest.approx(case(64).token_s + spine_bytes() / 20e9)


def test_a_streaming_token_waits_for_its_download():
    assert case(local_share=0.75).token_s == pytest.approx(TOKEN_EXPERT_BYTES / 4 / 100e6, rel=0.01)


def test_smaller_experts_in_half_of_the_layers_are_forecast_to_read_less():
    released, half = (released_expert_format(replace(K3, expert_width=K3.expert_width // n)) for n in (1, 2))
    saved_s = case().token_s - replace(case(), expert_formats=[released, half]).token_s
    assert saved_s == pytest.approx(TOKEN_EXPERT_BYTES / 4 / 5e9, rel=0.01)


def test_2_bit_layers_on_a_drive_of_their_own_are_read_at_its_rate_and_not_beside_the_others():
    pinned, slow_drive = case(64), machine(1).expert_drives[0]
    apart = replace(pinned, machine=replace(pinned.machine, two_bit_drives=((slow_drive, 0.5),)))
    assert apart.token_s == pytest.approx(pinned.token_s * (0.5 + 0.5 * 5))


def test_the_waits_on_a_known_machine():
    """8 GB, a drive of 5 GB/s, and a processor that multiplies 40 GB/s."""
    now = case(8, 5, 40)
    assert now.token_s == pytest.approx(15.7, rel=0.02) and now.first_token_s(2000) == pytest.approx(1000, rel=0.05)
    hours = [now.task_s(name) / 3600 for name in ("chat_low", "chat_max", "agent_first_prompt")]
    assert hours == pytest.approx([1.35, 8.8, 0.89], rel=0.06)


def test_a_task_that_the_memory_cannot_hold_gets_no_time_and_the_report_says_why():
    least = next(each for gb in range(60, 100) if (each := case(gb / 20)).fits)
    assert least.plan.max_context < 7000 and least.task_s("agent_first_prompt") is None
    text = report.as_text(report.Findings([], modes={("full", "int8"): least}))
    assert re.search(r"Coding agent.* no room\n", text) and '"no room" means' in text


@given(st.floats(0.1, 20), st.floats(1, 200), st.sampled_from([4, 16, 64, 256]))
def test_better_hardware_is_never_forecast_slower(drive, compute, ram_gb):
    assert case(2 * ram_gb, 2 * drive, 2 * compute).token_s <= case(ram_gb, drive, compute).token_s / 2 * 1.000001


def test_a_prompt_that_needs_several_passes_reads_the_experts_several_times():
    small, large = case(4), case(64)
    assert small.first_token_s(64) == pytest.approx(large.first_token_s(64)) and small.first_token_s(64) > small.token_s
    assert small.first_token_s(2000) > 2 * large.first_token_s(2000)


@pytest.mark.parametrize(
    ("now", "hardware", "words"),
    [
        ({"ram_gb": 56, "local_share": 0.0}, (5, 40), "to have the whole model on disk"),
        ({"ram_gb": 8}, (5, 40), "Unset K3_RAM_GB"),
        ({"ram_gb": 56}, (0.5, 40), "Move the install to a drive"),
        ({"ram_gb": 56}, (6, 2), "processor twice as fast"),
        ({"ram_gb": 56}, (6, 200), "Double the memory to 128.00 GiB"),
    ],
)
def test_the_advice_names_what_holds_this_machine_back(now, hardware, words, monkeypatch):
    monkeypatch.setattr(host, "total_memory_bytes", lambda: 64 * GIB)
    location, _ = find_location(Settings.from_env())
    assert words in report.best_change(location, replace(case(**now), machine=machine(*hardware)), None)
