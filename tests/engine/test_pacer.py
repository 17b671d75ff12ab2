"""The pacer, with numbers. At full size the model drafter costs about 5% of a pass, and a position 20 to 30%."""

import itertools
import math
import operator
from statistics import fmean, harmonic_mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.checkpoint import synthetic
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import PUBLISHED_TOKENS
from deltafin.engine.acceptance import PUBLISHED_CHANCES, ModelGuesses, ModelRecord
from deltafin.engine.draft_costs import DraftCosts, assumed_extra_share
from deltafin.engine.pacer import LEAST_GAIN, best_picks
from deltafin.settings import GIB, Settings
from deltafin.spines import SpineKind
from deltafin.storage.plan import Planner
from pacing import NEVER, Machine, ModelDrafter, TextDrafter

ALWAYS = (1.0,) * 7
CHANCES = st.lists(st.floats(0, 1), max_size=4)


def mean_speed(length, model, seeds=30, **machine):
    return harmonic_mean([Machine(seed=seed, **machine).reply(length, None, model).speed for seed in range(seeds)])


def best_fixed_speed(extra):
    return max(tokens / (1.05 + extra * width) for width, tokens in enumerate(PUBLISHED_TOKENS, start=1))


# The text drafter alone


def text_widths(wrong, extra, length=60):
    return Machine(extra, assumed=0.2).reply(length, TextDrafter(wrong)).widths


def test_passes_widen_from_two_to_eight_while_drafts_are_right():
    assert text_widths(wrong=(), extra=0.15)[:5] == [2, 4, 8, 8, 8]


def test_drafting_stops_while_it_is_wrong_and_starts_again_when_it_is_right():
    widths = text_widths(wrong=range(30), extra=0.15)
    assert widths[:29] == [2] + [1] * 28 and max(widths[29:]) == 8


def test_drafting_backs_off_when_wider_passes_cost_too_much():
    assert fmean(text_widths(wrong=range(0, 200, 4), extra=1.0, length=200)) < 1.3
    assert fmean(text_widths(wrong=range(0, 200, 4), extra=0.05, length=200)) > 4


def test_a_draft_must_be_likelier_where_it_delays_other_sequences():
    def drafted(sequences):
        result = Machine(0.2, assumed=0.2).reply(100, TextDrafter(range(0, 200, 2)), sequences=sequences)
        return sum(map(len, result.drafts))

    assert drafted(sequences=16) < 5 and drafted(sequences=1) > 40


# The model drafter


@pytest.mark.parametrize("extra", [0.2, 0.25, 0.3])
@pytest.mark.parametrize("length", [16, 20, 24, 200])
def test_a_model_that_is_always_wrong_costs_under_three_percent(extra, length):
    result = Machine(extra).reply(length, TextDrafter(range(300), confidence=0.1), ModelDrafter(NEVER))
    assert result.speed >= 0.97 and result.model_runs <= 3 + length / 16


@pytest.mark.parametrize("extra", [0.2, 0.25])
def test_the_published_acceptance_gives_one_and_a_half_times_within_thirty_tokens(extra):
    assert mean_speed(31, ModelDrafter(), extra=extra, noise=0.03) >= 1.5


@pytest.mark.parametrize("extra", [0.1, 0.3, 0.5])
def test_a_long_reply_comes_close_to_the_best_fixed_width(extra):
    assert mean_speed(500, ModelDrafter(), seeds=2, extra=extra, noise=0.03) > 0.95 * best_fixed_speed(extra)


def test_confidences_cut_each_draft_where_it_turns_unlikely():
    def truth(position, random):
        sure = random.randrange(7)
        return (0.97,) * sure + (0.1,) * (7 - sure)

    cut = mean_speed(400, ModelDrafter(truth, says=lambda chances: chances), seeds=1)
    assert cut > 1.2 * mean_speed(400, ModelDrafter(truth), seeds=1)


@pytest.mark.parametrize("confidence", [0.05, 0.5, 1.0])
def test_confidences_that_are_off_are_calibrated(confidence):
    model = ModelDrafter(says=lambda chances: (confidence,) * 7)
    assert mean_speed(500, model, seeds=2) > 0.92 * best_fixed_speed(0.25)


def test_with_the_spine_in_memory_it_drafts_one_token_or_none():
    some, none = (Machine(extra, assumed=0.63).reply(300, None, ModelDrafter()) for extra in (0.6, 0.95))
    assert 1.5 < fmean(some.widths) < 2.5 and some.speed > 1.05
    assert fmean(none.widths) < 1.15 and none.model_runs < 60 and none.speed > 0.96


def test_a_model_that_costs_more_than_it_gives_is_hardly_run():
    result = Machine(model_share=1.5).reply(300, None, ModelDrafter())
    assert result.model_runs <= 3 and result.speed > 0.98


def test_the_model_rests_while_it_is_wrong_and_comes_back_when_it_is_right():
    result = Machine().reply(500, None, ModelDrafter(lambda at, _: NEVER if 100 < at < 300 else ALWAYS))
    assert result.widths.count(1) > 170 and fmean(result.widths[-20:]) > 6 and result.model_runs < 90


def test_the_model_rests_while_the_text_repeats_and_drafts_where_it_does_not():
    repeats = Machine().reply(400, TextDrafter(confidence=0.6), ModelDrafter())
    assert repeats.model_runs < 10 and fmean(repeats.widths) > 7
    assert Machine().reply(400, TextDrafter(range(500), confidence=0.6), ModelDrafter()).speed > 1.45


def test_evidence_carries_over_to_the_next_reply_until_it_is_forgotten():
    machine, good, bad = Machine(), ModelDrafter(ALWAYS), ModelDrafter(NEVER)
    assert machine.reply(40, None, good).widths[0] == 2
    assert machine.reply(40, None, good).widths[0] > 4
    machine.pacer.forget()
    assert machine.reply(12, None, bad).widths[0] == 2
    later = machine.reply(12, None, bad)
    assert set(later.widths) == {1} and later.model_runs == 1
    assert machine.reply(60, None, good).speed > 1.8


def test_a_batch_has_one_run_of_the_model_for_each_pass_and_shorter_drafts():
    alone, four = (Machine().reply(100, None, ModelDrafter(), sequences) for sequences in (1, 4))
    assert four.model_runs <= len(four.widths) and fmean(four.widths) < fmean(alone.widths) and four.speed > 1
    assert Machine().reply(60, None, ModelDrafter(), sequences=32).speed > 0.98


@pytest.mark.parametrize("width", [0, 1, 3, 7])
@pytest.mark.parametrize("drafters", ["text", "model", "both"])
def test_a_fixed_width_holds_whatever_it_costs(width, drafters):
    text = None if drafters == "model" else TextDrafter(range(100))
    result = Machine(1.0, fixed_width=width).reply(30, text, None if drafters == "text" else ModelDrafter(NEVER))
    assert result.widths == [1 + min(width, left) for left in range(28, -1, -1)]
    assert result.model_runs == (28 if width and drafters != "text" else 0)


@settings(max_examples=15)
@given(st.floats(0.05, 1), st.floats(0.01, 0.1), st.floats(0, 1), st.floats(0, 1), st.integers(1, 3))
def test_no_drafter_on_any_machine_loses_much(extra, model_share, chance, confidence, sequences):
    model = ModelDrafter((chance,) * 7, says=lambda chances: (confidence,) * 7)
    machine = Machine(extra, model_share, assumed=max(0.2, 0.6 * extra), noise=0.03)
    assert machine.reply(150, None, model, sequences).speed > 0.9


# Its parts


@given(st.lists(st.tuples(CHANCES, CHANCES), min_size=1, max_size=3), st.floats(0.01, 1), st.floats(0, 0.5))
def test_the_picks_are_the_fastest_of_all_but_for_gains_too_small_to_count(offers, extra, overhead):
    def speed(drafts):
        tokens = len(offers) + sum(sum(itertools.accumulate(draft, operator.mul)) for draft in drafts)
        return tokens / (1 + overhead + extra * sum(map(len, drafts)))

    picks, promised = best_picks(offers, len(offers), extra, overhead)
    assert promised == pytest.approx(speed([o[p.source][: p.length] for o, p in zip(offers, picks, strict=True)]))
    starts = [[chances[:n] for chances in offer for n in range(len(chances) + 1)] for offer in offers]
    assert promised >= max(map(speed, itertools.product(*starts))) - LEAST_GAIN * len(offers) - 1e-9


def test_the_published_chances_give_the_published_tokens():
    reached = itertools.accumulate(PUBLISHED_CHANCES[:6], operator.mul)
    assert list(itertools.accumulate(reached, initial=1))[1:] == pytest.approx(PUBLISHED_TOKENS[:6])


@given(st.floats(0, 1), st.integers(1, 9))
def test_a_calibrated_confidence_comes_close_to_the_measured_rate(confidence, tenths):
    reply = ModelGuesses(ModelRecord())
    for trial in range(300):
        reply.offer([1], [confidence])
        reply.observe([int(trial * tenths % 10 < tenths)])
    assert abs(reply.chances([confidence])[0] - tenths / 10) < 0.15


@given(st.floats(0.05, 1), st.floats(1e-3, 1e3), st.integers(0, 11))
def test_the_cost_of_a_position_is_measured_through_a_stall(share, seconds, stalled):
    costs = DraftCosts(0.25)
    for number, rows in enumerate([1, 2, 4, 8] * 3):
        costs.record(rows, seconds * (1 + share * (rows - 1)) * (10 if number == stalled else 1))
    for _ in range(2):
        costs.record_model(1, 0.2 * seconds)
    assert abs(math.log(costs.extra_position(1) / share)) < 0.15
    assert costs.model_run(1, 1) == pytest.approx(0.2, rel=0.1)


def test_until_it_is_measured_a_position_costs_more_the_more_of_the_spine_is_in_memory():
    config = ModelConfig.parse(synthetic.k3_config())
    plans = (Planner(config, SpineKind.INT8, Settings.from_env(), gb * GIB).plan() for gb in (8, 96))
    streamed, in_memory = (assumed_extra_share(config, plan) for plan in plans)
    assert 0.2 < streamed < 0.3 and 0.55 < in_memory < 0.9
