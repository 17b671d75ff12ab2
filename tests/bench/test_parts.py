import contextlib
import errno
import io
import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import formats
from checkpoints import tiny_config
from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import PUBLISHED_TOKENS
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.releases import k3_config
from deltafin.commands import bench
from deltafin.errors import DeltafinError
from deltafin.install.shares import Share
from deltafin.kernels import native
from deltafin.settings import Settings, SpineKind
from deltafin_bench import (
    acceptance,
    cgroup,
    context,
    full_drafts,
    full_size,
    mapped,
    scratch,
    spines,
    suite,
    table,
    targets,
)
from deltafin_bench.runner import Runner
from deltafin_bench.sizes import TINY, Sizes
from deltafin_bench.workbench import Workbench, model_bytes, narrowed, slice_config, token_bytes
from deltafin_bench.worker import Worker


def test_a_token_of_k3_needs_the_published_bytes():
    config = ModelConfig.parse(k3_config())
    assert token_bytes(config, SpineKind.BF16) == pytest.approx(136_990_317_568, rel=1e-3)  # less the vectors


@pytest.mark.parametrize("spine", ["auto", "bf16", "packed"])
def test_every_section_stays_under_30_gb(spine):
    assert suite.disk_bytes(bench.SECTIONS, Sizes(), Settings.from_env(os.environ | {"K3_SPINE": spine})) < 30e9


class InThisProcess(contextlib.closing):
    """In place of a Worker, whose process takes seconds to import torch."""

    def __init__(self, make, *arguments):
        super().__init__(make(*arguments))

    def __enter__(self):
        return self

    def call(self, method, *arguments):
        return getattr(self.thing, method)(*arguments)


def run_section(name, folder, **environment):
    report, settings = {}, Settings.from_env(os.environ | {"K3_MODELING": "builtin", "K3_THREADS": "1"} | environment)
    suite.run(settings, [name], TINY, folder, report)
    if "skipped" in report["sections"][name]:
        pytest.skip(report["sections"][name]["skipped"])
    assert list(folder.iterdir()) == []
    return report["sections"][name], report


@pytest.mark.slow
def test_full_size_runs_at_both_budgets_and_says_that_it_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(full_size, "Worker", InThisProcess)
    figures, report = run_section("full-size", tmp_path / "scratch")
    assert figures["8gb"]["budget_gib"] != figures["default"]["budget_gib"]
    assert figures["batch"]["timed_passes"] <= 2 and report["ratios"]["batch8_of_single"] > 0
    assert report["ratios"]["batch_scoring_of_single"] == pytest.approx(
        figures["scoring"]["one_by_one_gb"] / figures["scoring"]["together_gb"]
    )
    assert "mapped onto" in report["notes"][-1]


@pytest.mark.slow
def test_tokens_are_timed_at_full_size_with_each_spine(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(spines, "Worker", InThisProcess)
    figures, report = run_section("full-spines", tmp_path / "scratch")
    assert [len(figures[kind]["token_s"]) for kind in SpineKind] == [TINY.streamed_tokens] * 5
    assert re.findall(r"9 layers, (\w+) spine", capsys.readouterr().err) == list(SpineKind)
    assert "under a virtual disk" in report["notes"][-1]


@pytest.mark.slow
def test_a_second_turn_reuses_the_system_prompt_and_the_first_message(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "Worker", InThisProcess)
    figures, report = run_section("context", tmp_path / "scratch")
    assert figures["second_turn_reused_tokens"] == 80 + 6
    assert report["ratios"]["second_turn_reused_of_prompt"] == (80 + 6) / (80 + 3 * 6 + 4)


@pytest.mark.parametrize("width", range(1, 8))
def test_the_replayed_guesses_give_the_published_tokens_a_pass_and_are_never_lucky(width):
    tokens = 1 + np.mean(np.minimum(acceptance.right_guesses(), width))
    assert 0.97 < tokens / PUBLISHED_TOKENS[width - 1] < 1.01


@pytest.mark.slow
def test_the_real_drafter_works_while_its_guesses_are_replayed_or_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(full_drafts, "Worker", InThisProcess)
    figures, report = run_section("full-drafts", tmp_path / "scratch", K3_DRAFT_TOKENS="3")
    replayed, wrong = figures["model"]["passes"], figures["wrong_model"]["passes"]
    assert replayed["tokens"] == [1 + min(3, right) for right in acceptance.right_guesses()]
    assert wrong["tokens"] == [1] * TINY.wrong_passes and set(wrong["guesses_checked"]) == {3}
    assert min(replayed["proposing_s"] + wrong["proposing_s"]) > 0
    assert min(wrong["expert_reads_per_layer"]) >= TINY.full["num_experts_per_token"]  # no cache, though a text repeats
    assert [len(figures[name]["plain_token_s"]) for name in ("model", "wrong_model")] == list(TINY.plain_turns)
    assert figures["positions_compared"] == 1 + TINY.wrong_passes
    assert report["ratios"]["model_drafts_of_plain"] == pytest.approx(
        np.mean(figures["model"]["plain_token_s"]) * sum(replayed["tokens"]) / sum(replayed["seconds"])
    )


@pytest.mark.slow
def test_drafts_that_changed_a_logit_give_no_figure(tmp_path, monkeypatch):
    class Shifted(full_drafts.Replier):
        def __init__(self, settings, weights, drafter, text):
            super().__init__(settings, weights, drafter, text if drafter is None else [*text[:3], 0, *text[4:]])

    monkeypatch.setattr(full_drafts, "Worker", InThisProcess)
    monkeypatch.setattr(full_drafts, "Replier", Shifted)
    with pytest.raises(AssertionError, match="changed the logits"):
        run_section("full-drafts", tmp_path / "scratch")


def test_a_machine_of_the_pool_can_read_its_own_share_only(tmp_path):
    config, library = ModelConfig.parse(tiny_config()), native.load(Settings.from_env())
    experts = mapped.generate_experts(config, 1, tmp_path / "experts", library)
    weights = mapped.generate(config, SpineKind.INT8, 4, experts, tmp_path / "spine", library)
    held = [weights.holding(Share.parse(f"{n}/4")).held_experts(1) for n in range(1, 5)]
    assert sorted(expert for share in held for expert in share) == list(range(config.experts))
    assert {len(share) for share in held} == {config.experts // 4}


def test_the_narrow_slice_has_an_eighth_of_each_kind_of_work():
    def work(config):
        spine = model_bytes(config, SpineKind.INT8, experts_per_layer=0)
        return np.array([spine, token_bytes(config, SpineKind.INT8) - spine, config.mla_heads, config.kda_heads])

    assert work(slice_config(narrowed(Sizes()))) / work(slice_config(Sizes())) == pytest.approx(0.125, rel=0.02)


def test_the_narrow_slice_is_an_install_of_its_own(tmp_path):
    workbench = Workbench(Settings.from_env(), replace(TINY, narrowing={"num_attention_heads": 1}), tmp_path)
    assert ModelConfig.load(workbench.narrow.installed().meta_dir).mla_heads == 1
    assert ModelConfig.load(workbench.installed().meta_dir).mla_heads == 2
    workbench.remove_slice()
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_fewer_experts_cannot_flatter_a_ratio(tmp_path, capsys):
    run_section("resident", tmp_path / "scratch", K3_EXPERTS="1")
    said = capsys.readouterr().err
    assert said.count("K3_EXPERTS") == 1 and "K3_EXPERTS is ignored" in said


def test_who_goes_first_alternates_and_a_round_has_one_prompt(tmp_path):
    calls, workbench = [], Workbench(Settings.from_env(), Sizes(), tmp_path)
    sides = {name: lambda prompt, name=name: calls.append(name) or prompt for name in "ab"}
    results = workbench.race("Race", 0, sides, 3, Sizes().peer_rounds)
    assert "".join(calls) == "abbaabbaab"
    assert results["a"] == results["b"] and len({tuple(prompt) for prompt in results["a"]}) == 5


def test_generated_weights_pack_as_real_ones_do_and_no_two_rounded_blocks_are_alike(monkeypatch):
    monkeypatch.setattr(mapped, "POOL_WEIGHTS", 64 * 7168)
    blocks = mapped.RandomBlocks(native.load(Settings.from_env()))
    spec = layout.TensorSpec("", "q_proj.weight", (12288, 7168), layout.Role.MATRIX)
    assert 0.002 < formats.escapes(blocks.block(spec, Format.PACKED, 256), 256, 7168) / (256 * 112) < 0.006
    first, second = (formats.decode(Format.INT4, blocks.block(spec, Format.INT4, 100), 100, 7168) for _ in range(2))
    assert first.std() == pytest.approx(7168**-0.5, rel=0.02)
    assert np.all(first == second, axis=1).mean() < 0.1


def test_no_cache_profits_from_the_mapping(tmp_path):
    """Every expert is one file here, yet each that the router chooses is read, and every layer is."""
    settings = Settings.from_env(os.environ | {"K3_MODELING": "builtin", "K3_THREADS": "1"})
    config = ModelConfig.parse(tiny_config(num_hidden_layers=9))
    experts = mapped.generate_experts(config, 1, tmp_path / "experts", native.load(settings))
    weights = mapped.generate(config, SpineKind.INT8, 4, experts, tmp_path / "spine", native.load(settings))
    assert all(tensor.checksums for unit in layout.units(config) for tensor in weights.tensors(unit))
    with contextlib.closing(Runner(settings, weights)) as runner:
        run = runner.run([7], 1)
    assert run.expert_reads == [8 * config.experts_per_token]
    assert run.stats.bytes_read >= token_bytes(config, SpineKind.INT8)


def test_the_table_gives_medians_and_says_what_is_missed():
    ratios = {"mxfp4_t1_of_read": 0.5, "int8_t1_of_read": 0.5, "prefetch_of_plain": 1.04, "tower_of_prefill": 0.2}
    report = {"machine": {}, "sections": {"resident": {"token_ms": [120.0, 100.0, 400.0]}}, "ratios": ratios}
    report["rounds"] = {name: [ratio] for name, ratio in ratios.items()} | {"int8_t1_of_read": [0.4, 0.5, 0.9]}
    lines = table.lines(report | {"targets": targets.values("avx2", on_gpu=False), "notes": ["A note."]})
    rows = {words[0]: words[1:] for words in map(str.split, lines) if words}
    assert rows["token_ms"] == ["120", "(100", "to", "400)"]
    assert rows["mxfp4_t1_of_read"][:3] == ["0.500", "0.50", "met"]
    assert rows["int8_t1_of_read"][:6] == ["0.500", "(0.4", "to", "0.9)", "0.85", "MISSED"]
    assert rows["tower_of_prefill"][:3] == ["0.200", "0.10", "MISSED"]
    assert rows["prefetch_of_plain"][:2] == ["1.040", "speed,"] and rows["A"] == ["note."]


def test_a_slow_machine_does_two_rounds_and_a_quick_one_all():
    assert list(Sizes().rounds("Slow", allowed_s=0)) == [0, 1]
    assert len(list(Sizes().rounds("Quick", allowed_s=1e6))) == Sizes().most_rounds


def test_without_direct_reads_a_streamed_section_is_skipped_not_flattered(tmp_path, monkeypatch, capsys):
    def refuse(path):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(host, "open_direct", refuse)
    report = {}
    suite.run(Settings.from_env(), ["streamed"], TINY, tmp_path, report)
    assert report["ratios"] == {} and "refuses direct reads" in report["sections"]["streamed"]["skipped"]
    assert "skipping streamed" in capsys.readouterr().err


def test_too_little_room_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(DeltafinError, match="needs 1000.00 TB.*--dir"), scratch.scratch_folder(tmp_path / "a", 10**15):
        pass
    assert list(tmp_path.iterdir()) == []


def test_only_a_dead_runs_folder_is_cleared_away(tmp_path):
    dead, users = tmp_path / f"{scratch.PREFIX}dead", tmp_path / f"{scratch.PREFIX}results"
    dead.mkdir()
    users.mkdir()
    (dead / scratch.LOCK_NAME).touch()
    with scratch.scratch_folder(tmp_path, 0) as running, scratch.scratch_folder(tmp_path, 0) as second:
        assert set(tmp_path.iterdir()) == {users, running, second}
    assert list(tmp_path.iterdir()) == [users]


def test_a_worker_keeps_its_object_and_passes_errors_back(tmp_path):
    with Worker(io.StringIO, "ab") as worker:
        assert [worker.call("read", 1), worker.call("read", 1)] == ["a", "b"]
    with pytest.raises(FileNotFoundError):
        Worker(open, tmp_path / "absent")


def test_a_killed_worker_is_one_sentence():
    with pytest.raises(DeltafinError, match="was killed"):
        Worker(io.StringIO, prefix=["sh", "-c", "kill -9 $$"])


@pytest.fixture
def no_system_cgroups(tmp_path, monkeypatch):
    """Plain folders stand in for the kernel's, and the only systemd-run is the one that a test writes."""
    monkeypatch.setattr(cgroup, "V1_ROOT", tmp_path / "memory")
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("4:memory:/mine\n0::/\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "sh").symlink_to("/bin/sh")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


def test_a_limit_is_made_inside_our_own_cgroup_and_removed(tmp_path, no_system_cgroups):
    own = tmp_path / "memory" / "mine"
    own.mkdir(parents=True)
    with cgroup.memory_limit(5 << 30) as prefix:
        (group,) = own.iterdir()
        child = subprocess.run([*prefix, "sh", "-c", "echo $$"], capture_output=True, text=True, check=True)
        assert (group / "cgroup.procs").read_text() == child.stdout
        assert (group / "memory.limit_in_bytes").read_text() == str(5 << 30)
        for path in group.iterdir():
            path.unlink()  # the kernel's own files go with the folder
    assert list(own.iterdir()) == []


@pytest.mark.parametrize(("shown", "limited"), [(5 << 30, True), ("max", False), (None, False)])
def test_systemd_counts_only_if_it_really_sets_the_limit(tmp_path, no_system_cgroups, shown, limited):
    if shown is not None:
        (tmp_path / "bin" / "systemd-run").write_text(f"#!/bin/sh\necho {shown}\n")
        (tmp_path / "bin" / "systemd-run").chmod(0o755)
    with cgroup.memory_limit(5 << 30) as prefix:
        assert (f"MemoryMax={5 << 30}" in prefix) if limited else prefix is None
