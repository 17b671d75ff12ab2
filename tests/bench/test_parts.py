import contextlib
import errno
import io
import os
import subprocess

import pytest

from checkpoints import tiny_config
from deltafin.bench import cgroup, disk, full_size, mapped, scratch, suite, table, targets
from deltafin.bench.runner import Runner
from deltafin.bench.sizes import TINY, Sizes
from deltafin.bench.workbench import token_bytes
from deltafin.bench.worker import Worker
from deltafin.checkpoint import layout, synthetic
from deltafin.checkpoint.config import ModelConfig
from deltafin.errors import DeltafinError
from deltafin.kernels import native
from deltafin.settings import Settings
from deltafin.spines import SpineKind


def test_a_token_of_k3_needs_the_published_bytes():
    config = ModelConfig.parse(synthetic.k3_config())
    assert token_bytes(config, "bf16") == pytest.approx(136_990_317_568, rel=1e-3)  # less the norms and other vectors


def test_full_size_stays_under_30_gb():
    assert full_size.disk_bytes(Sizes(), "int8") < full_size.disk_bytes(Sizes(), "bf16") < 25e9
    assert suite.disk_bytes(["full-size"], Sizes(), "int8") < 30e9


def test_no_cache_profits_from_the_mapping(tmp_path):
    """Every expert is one file here, yet each that the router chooses is read, and every layer is."""
    settings = Settings.from_env(os.environ | {"K3_MODELING": "builtin", "K3_THREADS": "1"})
    config = ModelConfig.parse(tiny_config(num_hidden_layers=9))
    weights = mapped.generate(config, SpineKind.INT8, 4, 1, tmp_path / "files", native.load(settings))
    assert all(tensor.checksums for unit in layout.units(config) for tensor in weights.tensors(unit))
    with contextlib.closing(Runner(settings, weights)) as runner:
        run = runner.run([7], 1)
    assert run.expert_reads == [8 * config.experts_per_token]
    assert run.stats.bytes_read >= token_bytes(config, "int8")


def test_the_table_gives_medians_and_says_what_is_missed():
    ratios = {"mxfp4_t1_of_read": 0.5, "int8_t1_of_read": 0.5, "prefetch_of_plain": 1.04}
    report = {"machine": {}, "sections": {"resident": {"token_ms": [120.0, 100.0, 400.0]}}, "ratios": ratios}
    lines = table.lines(report | {"targets": targets.least_values("avx2", on_gpu=False), "notes": ["A note."]})
    rows = {words[0]: words[1:] for words in map(str.split, lines) if words}
    assert rows["token_ms"] == ["120", "(100", "to", "400)"]
    assert rows["mxfp4_t1_of_read"][:3] == ["0.500", "0.45", "met"]
    assert rows["int8_t1_of_read"][:3] == ["0.500", "0.85", "MISSED"]
    assert rows["prefetch_of_plain"][:2] == ["1.040", "speed,"] and rows["A"] == ["note."]


def test_a_slow_machine_does_two_rounds_and_a_quick_one_all():
    assert list(Sizes().rounds("Slow", allowed_s=0)) == [0, 1]
    assert len(list(Sizes().rounds("Quick", allowed_s=1e6))) == Sizes().most_rounds


def test_without_direct_reads_a_streamed_section_is_skipped_not_flattered(tmp_path, monkeypatch, capsys):
    def refuse(path):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(disk, "open_direct", refuse)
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
