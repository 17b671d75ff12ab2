"""The forecast and the advice, on machines whose rates are given."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin import host
from deltafin.checkpoint.folder import FolderWeights
from deltafin.doctor import report
from deltafin.doctor.advice import best_change, best_spine, spine_advice
from deltafin.doctor.examination import Findings
from deltafin.doctor.forecast import Case, forecast, token_seconds
from deltafin.doctor.location import find_location
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.settings import GIB, Settings
from deltafin.spines import SpineKind
from doctoring import TOKEN_EXPERT_BYTES, case, machine
from support import MINI


def test_a_token_reads_the_bytes_that_the_engine_reads():
    settings = replace(Settings.from_env(), pin_layers=3, prefetch=False, preload=False, spec=False)
    weights = FolderWeights(MINI)
    with Engine(weights, settings, cache_experts=False) as engine, engine.generate(Request([1, 2], 4)) as generation:
        read = [engine.bytes_read for _ in generation]
        mini = Case(weights.config, settings, SpineKind.BF16)
        vars(mini)["plan"] = engine.plan  # without an expert cache, whose hits are K3's and not this model's
    predicted = token_seconds(mini, machine(1e-9))  # at a byte a second
    embedding_bytes = weights.config.vocab_size * weights.config.hidden_size * 2
    assert 0 <= read[3] - read[2] - round(predicted) <= embedding_bytes


def test_fewer_experts_are_forecast_to_read_less():
    fewer = replace(case(), settings=replace(case().settings, experts=12))
    expected = (fewer.plan.streamed_bytes + TOKEN_EXPERT_BYTES * 12 / 16) / 5e9
    assert token_seconds(fewer, machine(5)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("now", "best", "steps"),
    [
        ({"ram_gb": 8}, "int4", "convert_spine_int8.py --to int4` and set K3_SPINE=int4."),
        ({"ram_gb": 512}, "bf16", "as fast as the fastest here."),
        ({"ram_gb": 160}, "packed", "convert_spine_int8.py --to packed`."),
        ({"ram_gb": 8, "local_share": 0.0}, "bf16", "while experts are downloaded."),
    ],
)
def test_the_most_exact_spine_that_is_nearly_as_fast_as_the_best_is_recommended(now, best, steps):
    now = case(**now, spine=SpineKind.BF16)
    assert best_spine(now, machine(5)) == best
    location, _ = find_location(Settings.from_env())
    assert steps in spine_advice(location, now, SpineKind(best))


def test_a_fast_processor_leaves_the_drives_time():
    expected = forecast(case(), machine(5, compute_gb_s=40))
    assert expected.token_s == pytest.approx((expected.plan.streamed_bytes + TOKEN_EXPERT_BYTES) / 5e9, rel=0.01)


def test_a_slow_processor_leaves_its_own_time():
    assert forecast(case(), machine(50, compute_gb_s=2)).token_s == pytest.approx(
        (case().spine_bytes + TOKEN_EXPERT_BYTES) / 2e9
    )


def test_experts_cannot_be_read_while_attention_runs():
    expected = forecast(case(ram_gb=64), machine(5, compute_gb_s=20))
    assert expected.plan.streamed_bytes == 0
    assert forecast(case(ram_gb=64), machine(5)).token_s + case().spine_bytes / 20e9 == pytest.approx(expected.token_s)


def test_a_streaming_token_waits_for_its_download():
    assert forecast(case(local_share=0.75), machine()).token_s == pytest.approx(
        TOKEN_EXPERT_BYTES / 4 / 100e6, rel=0.01
    )


def test_an_answer_takes_its_prompt_and_then_each_token_of_its_thinking_and_reply():
    expected = forecast(case(ram_gb=64), machine(5, compute_gb_s=40))
    low, most, agent = (expected.task_s[name] for name in ("chat_low", "chat_max", "agent_first_prompt"))
    assert expected.first_token_s[64] < low - 299 * expected.token_s < expected.first_token_s[2000]
    assert most - low == pytest.approx(1700 * expected.token_s)
    assert agent > 3 * expected.first_token_s[2000]


def test_a_task_that_the_memory_cannot_hold_gets_no_time_and_the_report_says_why():
    least = next(gb / 20 for gb in range(60, 100) if fits(gb / 20))
    expected = forecast(case(least), machine())
    assert expected.plan.max_context < 7000 and expected.task_s["agent_first_prompt"] is None
    text = report.as_text(Findings([], modes={("full", "int8"): expected}))
    assert re.search(r"Coding agent.* no room\n", text) and '"no room" means' in text


def fits(ram_gb):
    try:
        return bool(case(ram_gb).plan)
    except DeltafinError:
        return False


@given(st.floats(0.1, 20), st.floats(1, 200), st.sampled_from([4, 16, 64, 256]))
def test_better_hardware_is_never_forecast_slower(drive, compute, ram_gb):
    before = token_seconds(case(ram_gb), machine(drive, compute))
    assert token_seconds(case(2 * ram_gb), machine(2 * drive, 2 * compute)) <= before / 2 * 1.000001


def test_a_prompt_that_needs_several_passes_reads_the_experts_several_times():
    small, large = (forecast(case(ram_gb), machine()) for ram_gb in (4, 64))
    assert small.first_token_s[64] == large.first_token_s[64] > small.token_s
    assert small.first_token_s[2000] > 2 * large.first_token_s[2000]


@pytest.mark.parametrize(
    ("now", "hardware", "words"),
    [
        ({"ram_gb": 56, "local_share": 0.0}, (5, 40), "to have the whole model on disk"),
        ({"ram_gb": 56, "spine": SpineKind.BF16}, (5, 40), "For the smaller int4 weights"),
        ({"ram_gb": 8}, (5, 40), "Unset K3_RAM_GB"),
        ({"ram_gb": 56}, (0.5, 40), "Move the install to a drive"),
        ({"ram_gb": 56}, (6, 2), "processor twice as fast"),
        ({"ram_gb": 56}, (6, 200), "Double the memory to 128.00 GiB"),
    ],
)
def test_the_advice_names_what_holds_this_machine_back(now, hardware, words, monkeypatch):
    monkeypatch.setattr(host, "total_memory_bytes", lambda: 64 * GIB)
    location, _ = find_location(Settings.from_env())
    assert words in best_change(location, case(**now), machine(*hardware))
