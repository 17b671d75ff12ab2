"""Workers that are killed, frozen, slow or damaged. No token is lost or changed."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import faulty_gloo
import installing
from deltafin import pool
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import Cancelled, DeltafinError
from deltafin.install.source import open_experts
from deltafin.pool import head as head_module
from deltafin.pool.dealing import LinkSpeed
from deltafin_bench.generation import Tokens
from engines import assert_equals_cold_run, generate, interrupt, prompt
from installing import read_span
from poolkit import ShareOfFolder, WorkerProcess, head_settings, open_head
from support import wait_for

pytestmark = pytest.mark.usefixtures("head_orders")

IDS = prompt("len5")


def assert_replies_as_one_machine(head):
    """In a prefill, and in a pass of one token."""
    assert_equals_cold_run(generate(head, IDS, 2), IDS)


@pytest.fixture
def idle_head(monkeypatch):
    """The head runs only the experts that no worker can."""
    monkeypatch.setattr(head_module, "NO_LINK", LinkSpeed(1e9, 1.0))


def reply_while(head, mishap):
    """A reply, whose every wait is noted in the list that `mishap` is given on another thread."""
    waits, stop = [], threading.Event()
    with ThreadPoolExecutor(1) as threads:
        outcome = threads.submit(mishap, waits)
        outcome.add_done_callback(lambda _: outcome.exception() and stop.set())
        try:
            with Tokens(head, Request(IDS, 2, keep_logits=True), stop, lambda p: waits.append(p.waiting_for)) as reply:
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


@pytest.mark.slow
def test_a_frozen_workers_experts_go_to_another_holder(second, third, idle_head, monkeypatch, capfd):
    monkeypatch.setattr(pool, "SILENCE_S", 1.0)
    with open_head("1,2/3", second, third) as head:
        with second.frozen():
            assert_replies_as_one_machine(head)
            assert f"lost the worker at {second.address} (nothing came from it for 1 s)" in capfd.readouterr().err
        wait_for(lambda: f"{second.address} is back" in capfd.readouterr().err)


@pytest.mark.slow
def test_a_worker_that_is_only_slow_is_named_but_not_dropped(second, monkeypatch, capfd):
    monkeypatch.setattr(pool, "SILENCE_S", 2.0)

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


def test_a_worker_goes_on_serving_when_its_second_process_crashes_in_a_job(second):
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


@pytest.mark.parametrize(
    ("side", "call", "fault"),
    [
        ("head", "recv", "abort"),
        ("worker", "send", "abort"),
        *(
            pytest.param(side, call, fault, marks=pytest.mark.slow)
            for side in ("head", "worker")
            for call, fault in (("send", "hang"), ("recv", "hang with the lock"), ("form", "hang"), ("form", "abort"))
        ),
    ],
)
def test_a_gloo_call_that_hangs_or_aborts_costs_only_its_link(second, head_orders, monkeypatch, side, call, fault):
    if fault != "abort":
        monkeypatch.setattr(pool, "SILENCE_S", 1.5)
        monkeypatch.setattr(pool, "GREETING_S", 1.5)
    orders, service_pid = head_orders if side == "head" else second.orders, second.service_pid
    with open_head("1,3/3", second) as head:
        first_pid = faulty_gloo.pid(orders)
        (order := orders / f"gloo-{call}").write_text(fault)
        if call == "form":
            os.kill(first_pid, signal.SIGKILL)
        assert_replies_as_one_machine(head)
        assert not order.exists() and faulty_gloo.has_ended(first_pid)
    assert second.service_pid == service_pid  # so the worker's cache stays warm
    assert faulty_gloo.has_ended(faulty_gloo.pid(head_orders))


def test_a_streaming_head_downloads_only_what_no_present_worker_holds(second, monkeypatch, capfd):
    monkeypatch.setattr(pool, "SILENCE_S", 1.0)
    weights, source, fetched = ShareOfFolder("1,3/3"), ShareOfFolder("1/1"), []

    def fetch(layer, expert, into, cancel):
        fetched.append(expert)
        into[:] = read_span(source.locate_expert(layer, expert))

    weights.may_download, weights.fetch_expert = True, fetch
    with Engine(weights, head_settings(second)) as head:
        generate(head, [7], 1)
        assert not fetched or "lost" in capfd.readouterr().err
        with second.frozen():
            assert_replies_as_one_machine(head)
    assert fetched and "downloaded until it is back" in capfd.readouterr().err


def test_a_damaged_expert_names_its_machine_and_neither_it_nor_a_cancelled_job_leaves_anything_behind(second):
    with open_head("1,3/3", second) as head:
        with second.ordered("hold"), ThreadPoolExecutor(1) as threads, pytest.raises(Cancelled):
            cancel = threading.Event()
            threads.submit(second.wait_until_holding).add_done_callback(lambda _: cancel.set())
            list(Tokens(head, Request(prompt(), 3), cancel))
        assert_replies_as_one_machine(head)
        with second.ordered("damaged"), pytest.raises(DeltafinError, match=f"{second.address}: .* is damaged"):
            generate(head, IDS, 3)
        assert_replies_as_one_machine(head)


def test_a_damaged_expert_runs_on_another_holder(second, idle_head, capfd):
    with open_head("1/1", second) as head, second.ordered("damaged"):
        assert_replies_as_one_machine(head)
    assert f"On the worker at {second.address}" in capfd.readouterr().err


@pytest.mark.slow
def test_the_heads_own_damaged_expert_runs_on_a_worker_that_has_it(second, third, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(head_module, "NO_LINK", LinkSpeed(-1e9, 1.0))  # the head takes all that it holds
    (tmp_path / "damaged").touch()
    weights = ShareOfFolder("1,2/3")
    damaged = ShareOfFolder("2/3", orders=tmp_path)
    weights.locate_expert = lambda *at, sound=weights.locate_expert: damaged.locate_expert(*at) or sound(*at)
    with Engine(weights, head_settings(second, third)) as head:
        assert_replies_as_one_machine(head)
    assert "a worker runs expert" in capfd.readouterr().err
    with Engine(weights, head_settings(third)) as head, pytest.raises(DeltafinError, match="is damaged"):
        generate(head, IDS, 3)


@pytest.mark.slow
def test_a_running_worker_or_head_does_not_download_an_expert_that_was_removed(hub):
    installing.install(share="1/2")
    with (
        contextlib.closing(open_experts(installing.settings())) as worker,
        installing.weights(K3_WORKERS="127.0.0.1:1") as head,
    ):
        expert = min(worker.held_experts(1))
        worker.locate_expert(1, expert).path.unlink()
        hub.forget()
        for weights in (worker, head):
            with pytest.raises(DeltafinError, match="has gone .* restart"):
                installing.fetch_expert(weights, 1, expert)
    assert hub.seen == []


def test_a_worker_out_of_memory_lives_on_and_its_experts_run_elsewhere_if_they_can(second, idle_head, capfd):
    pid = second.service_pid
    with second.ordered("fails", "CUDA out of memory"):
        with open_head("1/1", second) as head:
            assert_replies_as_one_machine(head)
        assert f"{second.address}: Out of memory" in capfd.readouterr().err
        with open_head("1,3/3", second) as head, pytest.raises(DeltafinError, match=f"{second.address}: Out of memory"):
            generate(head, IDS, 3)
    assert second.service_pid == pid


@pytest.mark.slow
def test_a_stalled_workers_experts_go_to_another_holder(second, monkeypatch, capfd):
    monkeypatch.setattr(pool, "SILENCE_S", 1.0)
    monkeypatch.setattr(head_module, "NO_LINK", LinkSpeed(0.5, 1e9))  # slower than a worker, unless that has stalled
    with open_head("1/1", second) as head, second.ordered("hold"):
        assert_replies_as_one_machine(head)
    assert f"{second.address} answers, but its work has stalled" in capfd.readouterr().err


@pytest.mark.slow
def test_a_job_that_crashes_its_only_holder_every_time_ends_the_request(tmp_path):
    with WorkerProcess(tmp_path / "w", "2/2", cache_experts=False) as worker, open_head("1/2", worker) as head:
        with worker.ordered("fails", "a bug"), pytest.raises(DeltafinError, match=f"{worker.address}: .* lost 3 times"):
            generate(head, IDS, 3)
        assert_replies_as_one_machine(head)


@pytest.mark.slow
def test_a_process_that_hangs_in_a_cancelled_job_is_replaced(tmp_path):
    with WorkerProcess(tmp_path / "w", "2/2", cache_experts=False) as worker, open_head("1/2", worker) as head:
        with worker.ordered("hold"), ThreadPoolExecutor(1) as threads:
            cancel = threading.Event()
            threads.submit(worker.wait_until_holding).add_done_callback(lambda _: cancel.set())
            with pytest.raises(Cancelled):
                list(Tokens(head, Request(prompt(), 3), cancel))
            wait_for(lambda: "does not end" in worker.log)
        assert_replies_as_one_machine(head)


@pytest.mark.slow
def test_a_process_that_hangs_is_replaced_when_a_head_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "START_S", 60.0)
    with WorkerProcess(tmp_path / "w") as worker:
        os.kill(worker.service_pid, signal.SIGSTOP)
        with open_head(None, worker) as head:
            assert_replies_as_one_machine(head)
        assert "stopped answering" in worker.log


@pytest.mark.slow
def test_an_idle_head_keeps_its_link_and_neither_side_spins(second, head_orders, monkeypatch, capfd):
    def busy_s(pid):
        with open(f"/proc/{pid}/stat") as file:
            return sum(map(int, file.read().rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")

    if not os.path.isdir("/proc/self"):
        pytest.skip("needs /proc")
    monkeypatch.setattr(pool, "SILENCE_S", 3.0)
    with open_head("1,3/3", second) as head:
        pids = os.getpid(), second.process.pid, second.service_pid, *map(faulty_gloo.pid, (head_orders, second.orders))
        before = sum(map(busy_s, pids))
        time.sleep(10)
        assert sum(map(busy_s, pids)) - before < 1.0
        assert_replies_as_one_machine(head)
    assert "lost" not in capfd.readouterr().err
