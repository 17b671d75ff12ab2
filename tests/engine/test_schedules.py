"""One answer, however it is scheduled; and each switch really switches its mechanism."""

import contextlib
import json
import platform
import random
import shutil
import threading
import time
from pathlib import Path

import pytest

from checkpoints import write_tiny
from deltafin.checkpoint import layout
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.storage.drive import PHASES, Drive, Priority, Reader
from deltafin.storage.plan import Planner
from deltafin_bench.generation import Tokens, forced_logits
from engines import all_logits, assert_equals_cold_run, generate, open_engine, prompt
from support import LAYER_CLASSES, MINI

VECTOR_KERNEL = "neon" if platform.machine() in ("arm64", "aarch64") else "avx2"
SCHEDULES = [
    {"kernel": "scalar", "threads": 1, "pass_tokens": 7},
    {"kernel": VECTOR_KERNEL, "pass_tokens": 2, "prefetch": True, "cache_experts": False},
    {"pass_tokens": 1, "templates": False},
    {"pin_layers": 0, "cache_experts": False},
    {"pin_layers": 4, "preload": False, "cache_experts": False},
]


@pytest.fixture
def submitted(monkeypatch):
    """The span and priority of every read that goes through the queue."""
    reads, submit = [], Drive.read

    def record(drive, span, buffer, priority):
        reads.append((span, priority))
        return submit(drive, span, buffer, priority)

    monkeypatch.setattr(Drive, "read", record)
    return reads


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: "-".join(schedule))
def test_no_setting_changes_a_bit(modeling, schedule):
    with open_engine(modeling=modeling, **schedule) as engine:
        assert_equals_cold_run(generate(engine, prompt(), 6), prompt(), modeling)


def worker_cpu_ns():
    """Of the threads that Python does not know of."""
    tasks = {int(task.name) for task in Path("/proc/self/task").iterdir()}
    native = tasks - {thread.native_id for thread in threading.enumerate()}
    times = {}
    for task in native:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a closed engine's thread has just ended
            times[task] = int(Path(f"/proc/self/task/{task}/schedstat").read_text().split()[0])
    return times


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's time for each thread")
def test_threads_that_really_share_the_work_change_no_bit(tmp_path):
    """The mini model's matrices are too small to wake a second thread."""
    model, ids = write_tiny(tmp_path / "wide", hidden_size=512, vocab_size=2048), list(range(48))
    with open_engine(model, threads=1) as engine:
        alone = all_logits(engine, ids)
    others = worker_cpu_ns()
    with open_engine(model, threads=3) as engine:
        time.sleep(0.1)  # until the new threads have stopped spinning
        before = {task: ns for task, ns in worker_cpu_ns().items() if task not in others}
        assert all_logits(engine, ids).tobytes() == alone.tobytes()
        time.sleep(0.02)
        assert len(before) == 2 and all(worker_cpu_ns()[task] > ns for task, ns in before.items())


def test_blocks_and_the_order_in_which_reads_finish_change_no_bit(monkeypatch):
    read, delays = Reader.read, random.Random(0)
    monkeypatch.setattr(Reader, "read", lambda *arguments: time.sleep(delays.random() / 2000) or read(*arguments))
    with open_engine(state_gb=0) as engine:
        assert_equals_cold_run(generate(engine, prompt(), 3), prompt())
    monkeypatch.setattr(layout, "BLOCK_BYTES", 5000)
    with open_engine(pin_layers=3, cache_experts=False) as engine:
        assert len(engine.model.spine.matrices[1]["self_attn.q_proj.weight"].blocks) > 2
        assert_equals_cold_run(generate(engine, prompt(), 3), prompt())


def test_a_pass_reads_the_spine_once_and_each_expert_once(root):
    with open_engine(pin_layers=0, cache_experts=False, preload=False, trace=True) as engine:
        stats = generate(engine, prompt("len70"), 1)[2].stats
        spine_bytes, expert_bytes = engine.plan.streamed_bytes, engine.weights.mean_expert_bytes
    lines = map(json.loads, (root / "k3-meta" / "router_trace.jsonl").read_text().splitlines())
    assert (stats.passes, stats.expert_reads) == (1, sum(len(set(line["ids"])) for line in lines))
    embedding_bytes = 832 * 64 * 2  # one block
    assert stats.bytes_read == spine_bytes + stats.expert_reads * expert_bytes + embedding_bytes


def test_pinned_layers_and_cached_experts_are_not_read_again():
    with open_engine(state_gb=0, spec=False) as engine:
        generate(engine, prompt("len150"), 2)
        list(forced_logits(engine, prompt("len70")))
        stats = generate(engine, prompt("len70")[:20], 1)[2].stats
    assert (stats.expert_reads, stats.bytes_read) == (0, 832 * 64 * 2)


def test_a_layer_that_fits_in_part_is_pinned_in_part_and_only_its_rest_is_read_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Planner, "room", lambda planner, *_, **__: sum(planner.sizes.units) // 3)
        with open_engine(cache_experts=False, preload=False, state_gb=0, spec=False) as engine:
            generate(engine, prompt("len5"), 1)
            run = generate(engine, prompt(), 3)
            plan, stats, expert_bytes = engine.plan, run[2].stats, engine.weights.mean_expert_bytes
    assert plan.pinned_units and plan.pinned_start.matrices
    assert stats.bytes_read == stats.passes * (plan.streamed_bytes + 832 * 64 * 2) + stats.expert_reads * expert_bytes
    assert_equals_cold_run(run, prompt())


def test_passes_hold_at_most_the_tokens_asked_for():
    widths = set()
    with open_engine(pass_tokens=7) as engine:
        list(Tokens(engine, Request(prompt("repeat")[:35], 12), on_progress=lambda p: widths.add(p.pass_tokens)))
    assert max(widths) == 7


@pytest.mark.parametrize("preload", [True, False])
def test_preload_reads_the_next_layer_and_the_next_tokens_first(preload, submitted):
    shards_asked = {}

    def note(progress):
        shards_asked[progress.layer] = [span.path.name[6:11] for span, _ in submitted]

    with open_engine(pin_layers=0, preload=preload) as engine:
        list(Tokens(engine, Request(prompt(), 1), on_progress=note))
    assert ("00002" in shards_asked[1]) == preload
    assert (submitted[-1][0].path.name[6:11] != "00010") == preload


@pytest.mark.parametrize("templates, count", [(True, 3), (False, 9)])
def test_layers_of_one_shape_share_a_template(templates, count):
    with open_engine(templates=templates) as engine:
        assert len({id(template) for template in engine.model.templates}) == count


@pytest.mark.parametrize("prefetch", [True, False])
def test_prefetch_guesses_experts_for_pinned_layers(prefetch, submitted):
    with open_engine(prefetch=prefetch, cache_experts=False) as engine:
        assert_equals_cold_run(generate(engine, prompt(), 6), prompt())
    assert any(priority is Priority.PREFETCH for _, priority in submitted) == prefetch


def test_profile_prints_each_pass_by_phase(capsys):
    with open_engine(profile=True, spec=False, pin_layers=0, cache_experts=False) as engine:
        generate(engine, prompt(), 2)
        assert all(seconds > 0 for seconds in engine.profile.values())
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("pass ")]
    assert len(lines) == 2 and all(phase in lines[1] for phase in PHASES)


def test_a_read_error_is_an_error_and_the_engine_goes_on_once_it_is_mended(tmp_path):
    model = shutil.copytree(MINI, tmp_path / "model")
    shard = model / "model-00005-of-000012.safetensors"
    with open_engine(model, pin_layers=0, cache_experts=False) as engine:
        shard.rename(tmp_path / "away")
        with pytest.raises(DeltafinError, match=shard.name):
            generate(engine, prompt(), 3)
        (tmp_path / "away").rename(shard)
        assert_equals_cold_run(generate(engine, prompt(), 3), prompt())


def test_non_finite_logits_are_an_error_and_are_never_saved(tmp_path, root):
    model = shutil.copytree(MINI, tmp_path / "model")
    tensor = next(t for t in FolderWeights(model).tensors(4) if t.spec.key == "self_attn.o_proj.weight")
    with open(tensor.path, "r+b") as file:
        file.seek(tensor.offset)
        file.write(b"\xc0\x7f")
    with open_engine(model) as engine, pytest.raises(DeltafinError, match="non-finite"):
        next(Tokens(engine, Request(prompt())))
    assert not list(root.glob("k3-state/*"))


def test_closing_the_engine_ends_its_threads():
    before = set(threading.enumerate())
    with open_engine(pin_layers=0) as engine:
        next(Tokens(engine, Request(prompt())))
    assert set(threading.enumerate()) <= before
