"""Workers that are killed, frozen, slow or damaged. No token is lost or changed."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import Cancelled, DeltafinError
from deltafin.pool import runner, timing
from deltafin.pool.rates import LinkSpeed
from engines import assert_equals_cold_run, generate, interrupt, prompt
from installing import read_span
from poolkit import ShareOfFolder, WorkerProcess, head_settings, open_head, wait_for

IDS = prompt("len5")


@pytest.fixture
def idle_head(monkeypatch):
    """The head runs only the experts that no worker can."""
    monkeypatch.setattr(runner, "NO_LINK", LinkSpeed(1e9, 1.0))


def reply_while(head, mishap):
    """A reply, whose every wait is noted in the list that `mishap` is given on another thread."""
    waits, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as threads:
        outcome = threads.submit(mishap, waits)
        outcome.add_done_callback(lambda _: outcome.exception() and stop.set())
        try:
            with head.generate(Request(IDS, 3, keep_logits=True), stop, lambda p: waits.append(p.waiting_for)) as reply:
                tokens = list(reply)
        finally:
            outcome.result()
    assert waits[-1] is None
    return [token.id for token in tokens], np.stack([token.logits for token in tokens])


def test_the_head_waits_for_a_killed_worker_stays_cancellable_and_carries_on(tmp_path, capfd):
    with WorkerProcess(tmp_path / "w", "2/2", cache_experts=False) as worker, open_head("1/2", worker) as head:
        whom = f"the worker at {worker.address}"

        def kill_in_a_job_and_start_again(waits):
            worker.wait_until_holding()
            worker.kill()
            wait_for(lambda: whom in waits)
            (worker.orders / "hold").unlink()
            worker.start()

        (worker.orders / "hold").touch()
        assert_equals_cold_run(reply_while(head, kill_in_a_job_and_start_again), IDS)
        worker.kill()
        interrupt(head, Request(prompt(), 3), lambda progress: progress.waiting_for == whom)
    said = capfd.readouterr().err
    assert f"lost {whom}" in said and f"Waiting for {whom}" in said and f"{worker.address} is back" in said


def test_a_frozen_workers_experts_go_to_another_holder(second, third, idle_head, monkeypatch, capfd):
    monkeypatch.setattr(timing, "SILENCE_S", 1.0)
    with open_head("1,2/3", second, third) as head:
        with second.frozen():
            assert_equals_cold_run(generate(head, IDS, 3), IDS)
            assert f"lost the worker at {second.address} (nothing came from it for 1 s)" in capfd.readouterr().err
        wait_for(lambda: f"{second.address} is back" in capfd.readouterr().err)


def test_a_worker_that_is_only_slow_is_named_but_not_dropped(second, monkeypatch, capfd):
    monkeypatch.setattr(timing, "SILENCE_S", 2.0)

    def release_when_named(waits):
        try:
            wait_for(lambda: f"the worker at {second.address}" in waits)
        finally:
            (second.orders / "hold").unlink()

    with open_head("1,3/3", second) as head:
        (second.orders / "hold").touch()
        assert_equals_cold_run(reply_while(head, release_when_named), IDS)
    said = capfd.readouterr().err
    assert "its work is slow" in said and "lost" not in said


def test_a_worker_goes_on_serving_when_its_gloo_crashes_in_a_job(second):
    def crash(waits):
        try:
            second.wait_until_holding()
            os.kill(second.service_pid, signal.SIGSEGV)
        finally:
            (second.orders / "hold").unlink()

    with open_head("1,3/3", second) as head:
        (second.orders / "holding").unlink(missing_ok=True)
        (second.orders / "hold").touch()
        assert_equals_cold_run(reply_while(head, crash), IDS)
    assert f"ended by signal {signal.SIGSEGV.value}" in second.log


def test_a_streaming_head_downloads_only_what_no_present_worker_holds(second, monkeypatch, capfd):
    monkeypatch.setattr(timing, "SILENCE_S", 1.0)
    weights, source, fetched = ShareOfFolder("1,3/3"), ShareOfFolder("1/1"), []

    def fetch(layer, expert, into, cancel):
        fetched.append(expert)
        into[:] = read_span(source.locate_expert(layer, expert))

    weights.may_download, weights.fetch_expert = True, fetch
    with Engine(weights, head_settings(second)) as head:
        generate(head, [7], 1)
        assert not fetched or "lost" in capfd.readouterr().err
        with second.frozen():
            assert_equals_cold_run(generate(head, IDS, 3), IDS)
    assert fetched and "downloaded until it is back" in capfd.readouterr().err


def test_a_cancelled_job_leaves_nothing_behind(second):
    with open_head("1,3/3", second) as head:
        with second.ordered("hold"), ThreadPoolExecutor(1) as threads, pytest.raises(Cancelled):
            cancel = threading.Event()
            threads.submit(second.wait_until_holding).add_done_callback(lambda _: cancel.set())
            list(head.generate(Request(prompt(), 3), cancel))
        assert_equals_cold_run(generate(head, IDS, 3), IDS)


def test_a_damaged_expert_is_reported_with_its_machines_name(second):
    with open_head("1,3/3", second) as head:
        with second.ordered("damaged"), pytest.raises(DeltafinError, match=f"{second.address}: .* is damaged"):
            generate(head, IDS, 3)
        assert_equals_cold_run(generate(head, IDS, 3), IDS)


def test_a_damaged_expert_runs_on_another_holder(second, idle_head, capfd):
    with open_head("1/1", second) as head, second.ordered("damaged"):
        assert_equals_cold_run(generate(head, IDS, 3), IDS)
    assert f"On the worker at {second.address}" in capfd.readouterr().err


@pytest.mark.slow
def test_a_process_that_hangs_is_replaced_when_a_head_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "START_S", 60.0)
    with WorkerProcess(tmp_path / "w") as worker:
        os.kill(worker.service_pid, signal.SIGSTOP)
        with open_head(None, worker) as head:
            assert_equals_cold_run(generate(head, IDS, 3), IDS)
        assert "stopped answering" in worker.log


@pytest.mark.slow
def test_an_idle_head_keeps_its_link_and_neither_side_spins(second, monkeypatch, capfd):
    def busy_s(pid):
        with open(f"/proc/{pid}/stat") as file:
            return sum(map(int, file.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")

    if not os.path.isdir("/proc/self"):
        pytest.skip("needs /proc")
    monkeypatch.setattr(timing, "SILENCE_S", 3.0)
    with open_head("1,3/3", second) as head:
        pids = os.getpid(), second.process.pid, second.service_pid
        before = sum(map(busy_s, pids))
        time.sleep(10)
        assert sum(map(busy_s, pids)) - before < 1.0
        assert_equals_cold_run(generate(head, IDS, 3), IDS)
    assert "lost" not in capfd.readouterr().err
