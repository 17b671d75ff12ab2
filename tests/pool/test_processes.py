"""The pool's child processes: their memory is planned for, and none outlives its parent."""

import os
import signal
import subprocess
import sys

import pytest

import faulty_gloo
import support
import warm
from deltafin.pool.link import GlooProcess
from poolkit import WorkerProcess, open_head
from support import wait_for

PARENT = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import faulty_gloo
from deltafin import processes
from deltafin.pool import link, messages

processes.start_function = faulty_gloo.starter(pathlib.Path(sys.argv[2]))
child = link.GlooProcess()
child.wait_until_ready()
messages.write_packet(child.connection, b'[0, "127.0.0.1"]')
sys.stdin.read()
"""


@pytest.mark.parametrize("fault", ["hang", pytest.param("hang with the lock", marks=pytest.mark.slow)])
def test_a_hung_gloo_does_not_outlive_a_killed_parent(tmp_path, fault):
    (tmp_path / "gloo-form").write_text(fault)
    if "lock" in fault:
        (tmp_path / "gloo-stuck-s").write_text("3")
    with warm.start([sys.executable, "-c", PARENT, support.REPO / "tests", tmp_path], stdin=subprocess.PIPE) as parent:
        wait_for(lambda: not (tmp_path / "gloo-form").exists())
        parent.kill()
    wait_for(lambda: faulty_gloo.has_ended(faulty_gloo.pid(tmp_path)))


def test_the_heads_plan_counts_its_gloo(second, monkeypatch):
    wait_until_ready, more_bytes = GlooProcess.wait_until_ready, 1 << 30

    def seem_larger(child):
        wait_until_ready(child)
        assert child.nbytes > 50 << 20
        child.nbytes = 2 * more_bytes

    with open_head("1/1", second, ram_gb=5) as head:
        usual_bytes = head.plan.working_bytes
    monkeypatch.setattr(GlooProcess, "wait_until_ready", seem_larger)
    with open_head("1/1", second, ram_gb=5) as head:
        assert head.plan.working_bytes > usual_bytes + more_bytes


@pytest.mark.parametrize("number", [signal.SIGHUP, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_closed_terminal_stops_a_worker_as_sigterm_does(tmp_path, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    with WorkerProcess(tmp_path, command=support.script_command("worker.py", "--demo")) as worker:
        os.kill(worker.process.pid, number)
        assert worker.process.wait(60) == 128 + number
    assert "warning" not in worker.log and "Traceback" not in worker.log
