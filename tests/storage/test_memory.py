"""The memory plan at K3's real sizes, and the budget of a running engine."""

import dataclasses
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.releases import k3_config
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError, InputError
from deltafin.settings import GIB, Settings, SpineKind
from deltafin.storage import budget
from deltafin.storage.plan import Demand, Planner
from deltafin.storage.sizes import Sizes
from deltafin_bench.generation import Tokens
from deltafin_bench.synthetic import write_checkpoint
from engines import assert_equals_cold_run, generate, open_engine, prompt
from support import LAYER_CLASSES, MINI, assert_refused, run_script

K3 = ModelConfig.parse(k3_config())


def planner(gib, spine="int8", device_bytes=None, **changes):
    settings = dataclasses.replace(Settings.from_env(), ram_gb=gib, **changes)
    return Planner(K3, spine, settings, int(gib * GIB), device_bytes=device_bytes)


def test_sizes_are_those_of_the_released_model():
    sizes = Sizes(K3, "bf16")
    assert sizes.units[-1] == 2_348_810_240
    assert sum(sizes.units[:-1]) == pytest.approx(108_811_877_376, rel=1e-3)  # less the vectors
    assert sizes.recurrent_state - 4 * K3.vocab_size == 434_110_464 + 30_523_392
    assert sizes.latent_row * len(K3.mla_layers) == 55_296


@pytest.mark.parametrize("spine", list(SpineKind))
def test_k3_runs_in_8_gb_with_passes_of_5000_tokens_or_8_sequences(spine):
    eight = planner(8, spine)
    eight.check()
    assert eight.pass_tokens(0) >= 5200 and eight.pass_tokens(4096) >= 5000 and eight.max_context > 32_000
    assert eight.most_sequences(8) == 8 > planner(5, spine).most_sequences(8) > 1


@given(st.floats(4, 400), st.sampled_from(SpineKind), st.floats(0, 1), st.floats(0, 1))
def test_a_plan_never_exceeds_its_budget(gib, spine, context_share, pass_share):
    plans = planner(gib, spine)
    start = int(context_share * (plans.max_context - 1))
    tokens = max(1, int(pass_share * plans.pass_tokens(start)))
    plan = plans.plan(Demand((start + tokens,), tokens))
    assert plan.total_bytes <= plan.budget_bytes


@given(st.floats(4, 100), st.sampled_from(SpineKind))
def test_while_the_spine_streams_no_room_is_left_for_its_next_matrix(gib, spine):
    plans = planner(gib, spine)
    plan = plans.plan()
    unit, matrices = plan.pinned_start
    spare_bytes = plan.budget_bytes - plan.total_bytes + plan.cache_bytes
    assert not plan.streamed_bytes or 0 <= spare_bytes < plans.sizes.matrices[unit][matrices]


def test_the_least_budget_that_is_named_really_holds_a_sequence():
    config, settings = ModelConfig.parse(k3_config(num_hidden_layers=4, num_experts=64)), Settings.from_env()
    least = Planner(config, "int8", settings, 0).least_bytes
    assert all(Planner(config, "int8", settings, least + (more << 20)).max_context >= 256 for more in range(0, 200, 10))


def test_memory_goes_to_evenly_spread_layers_and_then_to_experts():
    small, half, large = (planner(gib).plan() for gib in (8, 32, 128))
    assert set(small.pinned_units) < set(half.pinned_units) < set(large.pinned_units)
    assert np.diff(sorted(half.pinned_units)).max() <= 3
    assert large.streamed_bytes == 0 and large.cache_bytes > 55 * GIB


@pytest.mark.parametrize(
    ("spine", "gb", "mac_gib", "smaller_gib"), [("int8", 57.9, 96, 64), ("int6", 44.1, 64, 48), ("int4", 35.4, 64, 48)]
)
def test_which_macs_hold_a_spine_whole_in_their_default_budget(spine, gb, mac_gib, smaller_gib):
    plan, smaller = (planner(host.MAC_BUDGET_SHARE * gib, spine).plan() for gib in (mac_gib, smaller_gib))
    assert plan.streamed_bytes == 0 < smaller.streamed_bytes and plan.loading_slots >= K3.experts_per_token
    assert plan.total_bytes <= plan.budget_bytes and round(plan.pinned_bytes / 1e9, 1) == gb


def test_int6_has_no_room_in_a_64_gb_mac_for_its_latent_projections_in_int8():
    """If it comes to have, they should be widened as int4's are."""
    mac, columns = planner(host.MAC_BUDGET_SHARE * 64, "int6"), K3.hidden_size
    wider = (
        2 * len(K3.moe_layers) * K3.expert_latent * (Format.INT8.row_bytes(columns) - Format.INT6.row_bytes(columns))
    )
    expert_buffers = K3.experts_per_token * mac.sizes.expert_slot
    assert mac.least_bytes + expert_buffers + sum(mac.sizes.units) + wider > mac.budget_bytes


def test_a_long_context_takes_from_the_expert_cache_before_the_pinned_layers():
    short, longer, longest = (planner(80).plan(Demand((context,))) for context in (256, 100_000, 900_000))
    assert longer.cache_bytes < short.cache_bytes and longer.pinned_bytes == short.pinned_bytes
    assert longest.pinned_bytes < short.pinned_bytes


def test_a_gpus_memory_holds_layers_then_experts_and_ram_holds_the_other_layers():
    small, large = (planner(64, device_bytes=vram * GIB).plan() for vram in (24, 80))
    assert 0 < len(small.pinned_units) < 40 and len(small.pinned_units + small.host_units) == 94
    assert len(large.pinned_units) == 94 and not large.host_units and large.cache_bytes > 10 * GIB


def test_pin_layers_overrides_and_is_refused_when_it_cannot_fit():
    plan = planner(64, pin_layers=5).plan()
    assert len(plan.pinned_units) == 5 and not plan.pinned_start.matrices
    with pytest.raises(DeltafinError, match=r"K3_PIN_LAYERS=50 .* set it to \d+ or less"):
        planner(8, pin_layers=50).check()


@pytest.mark.slow
def test_an_impossible_budget_names_the_least_that_then_holds():
    arguments = ("kimi_run.py", "--model", MINI, "--prompt-ids", ",".join(map(str, prompt())), "--json")
    refused = run_script(*arguments, env={"K3_RAM_GB": 0.1})
    assert_refused(refused, "K3_RAM_GB")
    least = float(re.search(r"K3_RAM_GB=([0-9.]+) or more", refused.stderr)[1])
    result = run_script(*arguments, "--max-new", 2, env={"K3_RAM_GB": least})
    assert json.loads(result.stdout)["stats"]["peak_rss_bytes"] <= least * GIB
    assert "longest context" in result.stderr


def test_a_reply_ends_at_the_longest_context_and_a_longer_prompt_is_refused(tmp_path):
    document = json.loads((MINI / "config.json").read_text())
    document["text_config"]["max_position_embeddings"] = 20
    write_checkpoint(tmp_path / "short", document)
    with open_engine(tmp_path / "short") as engine:
        ids, _, generation = generate(engine, prompt(), 10**9)
        assert (len(ids), generation.finish_reason) == (4, "length")
        with pytest.raises(InputError, match="21 tokens.* 20"):
            engine.check(Request([1] * 21))


def test_under_pressure_the_cache_goes_first_then_pinned_layers_and_no_bit_changes(monkeypatch, capsys):
    plans = []
    with open_engine(state_gb=0) as engine:
        generate(engine, prompt("len70"), 1)
        monkeypatch.setattr(budget, "PRESSURE_CHECK_S", 0)
        monkeypatch.setattr(budget, "paging_margin_bytes", lambda: 1 << 20)
        monkeypatch.setattr(host, "available_memory_bytes", lambda: 0)
        tokens = list(Tokens(engine, Request(prompt(), 4, keep_logits=True), None, lambda _: plans.append(engine.plan)))
        monkeypatch.setattr(budget, "CALM_S", 0)
        monkeypatch.setattr(host, "available_memory_bytes", lambda: 1 << 40)
        generate(engine, prompt("len5"), 1)
        assert engine.plan.pinned_bytes == plans[0].pinned_bytes
    assert_equals_cold_run(([t.id for t in tokens], np.stack([t.logits for t in tokens])), prompt())
    first_unpinned = next(plan for plan in plans if plan.pinned_bytes < plans[0].pinned_bytes)
    assert first_unpinned.cache_bytes < plans[0].cache_bytes / 10 and plans[-1].pinned_bytes == 0
    assert "short of memory" in capsys.readouterr().err


def test_a_second_engine_budgets_around_the_first_and_forgets_a_dead_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 16 * GIB)
    first = budget.Claim(tmp_path / "engines")
    first.update(5 * GIB)
    (tmp_path / "engines" / "killed.claim").write_text(str(7 * GIB))
    with open_engine(user_cache_dir=tmp_path) as engine:
        beside = engine.plan.budget_bytes
    assert "another Deltafin engine" in capsys.readouterr().err
    first.close()
    with open_engine(user_cache_dir=tmp_path) as engine:
        assert engine.plan.budget_bytes - beside == pytest.approx(5 * GIB, rel=0.05)
    assert not list((tmp_path / "engines").iterdir())


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/a/b", {"a/memory.max": "1000", "a/memory.current": "700", "a/b/memory.max": "max"}),
        ("0::/a", {"a/memory.max": "5000", "a/memory.high": "1000", "a/memory.current": "700"}),
        ("4:memory:/a/b\n0::/", {"memory/a/memory.limit_in_bytes": "1000", "memory/a/memory.usage_in_bytes": "700"}),
    ],
)
def test_cgroup_limits_of_any_ancestor_count_and_file_cache_does_not(tmp_path, membership, files):
    stat = {name.rpartition("/")[0] + "/memory.stat": "inactive_file 300\nactive_file 100" for name in files}
    tree = {f"sys/fs/cgroup/{name}": text for name, text in (files | stat).items()} | {"proc/self/cgroup": membership}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(host._cgroup_memory(tmp_path)) == [(1000, 300)]


@pytest.fixture(scope="module")
def full_width_slice(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slice")
    write_checkpoint(folder, k3_config(num_hidden_layers=4, num_experts=64, vocab_size=4096))
    yield folder
    for shard in folder.glob("*.safetensors"):
        shard.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_the_full_width_slice_keeps_to_its_budget_with_the_same_bits(full_width_slice, modeling, tmp_path):
    ids = ",".join(map(str, np.random.default_rng(0).integers(0, 3000, 400)))
    for gib in (1.25, 2, 8):
        arguments = ("--model", full_width_slice, "--prompt-ids", ids, "--max-new", 6, "--json")
        env = {"K3_RAM_GB": gib, "K3_MODELING": modeling, "DELTAFIN_ROOT": tmp_path / f"root-{gib}"}
        result = run_script("kimi_run.py", *arguments, "--save-logits", tmp_path / f"{gib}.npy", env=env, timeout=900)
        assert json.loads(result.stdout)["stats"]["peak_rss_bytes"] <= gib * GIB, result.stderr
        assert (tmp_path / f"{gib}.npy").read_bytes() == (tmp_path / "1.25.npy").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("gib", [1.25, 2])
def test_a_wide_batch_keeps_to_its_budget(full_width_slice, gib, tmp_path):
    """More sequences than fit, with shared starts, snapshots and drafts."""
    random = np.random.default_rng(0)
    starts = random.integers(0, 3000, (2, 20)).tolist()
    prompts = [starts[n % 2] + random.integers(0, 3000, 3).tolist() * 2 for n in range(40)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": ids}) + "\n" for ids in prompts))
    words = (tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--model", full_width_slice, "--max-new", 3)
    result = run_script("batch.py", *words, "--json", env={"K3_RAM_GB": gib}, timeout=900)
    counts = json.loads(result.stdout)
    assert (counts["finished"], counts["cached_tokens"]) == (40, 38 * 20), result.stderr
    assert counts["peak_rss_bytes"] <= gib * GIB
