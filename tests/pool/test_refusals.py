"""What a head refuses at start, and what a worker does with callers that are not its head."""

import contextlib
import ipaddress
import os
import random
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import faulty_gloo
import support
from deltafin import pool
from deltafin.checkpoint.folder import FolderWeights
from deltafin.doctor.checks import PROBLEM
from deltafin.doctor.workers import check_pool
from deltafin.errors import DeltafinError
from deltafin.kernels.cpu import CpuBackend
from deltafin.pool import greeting, messages, peer
from deltafin.pool.greeting import LinkLost
from deltafin.pool.head import Pool
from deltafin.pool.link import HEAD, GlooProcess, Link
from deltafin.pool.messages import Channel, Probe, Task
from deltafin.pool.peer import inspect_worker, introduce
from deltafin.pool.worker import MOST_CALLERS
from deltafin.settings import Address
from poolkit import KEY, ShareOfFolder, head_settings
from support import wait_for

NO_INSTALL = {"spines": set(), "config": None, "expert_formats": {}}


def open_pool(share, *workers, weights=None, fp16_from=None, **changes):
    settings = head_settings(*workers, **changes)
    with contextlib.closing(CpuBackend(settings)) as backend:
        backend.fp16_from = fp16_from
        return contextlib.closing(Pool(weights or ShareOfFolder(share), settings, backend, print))


def assert_refused_at_start(words, worker, share="1/1", **changes):
    with pytest.raises(DeltafinError, match=words) as refusal:
        open_pool(share, worker, **changes)
    assert str(getattr(worker, "address", worker)) in str(refusal.value)


@pytest.fixture
def nobody():
    """A port of this test's own, on which nothing listens."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield Address(*taken.getsockname())


@contextlib.contextmanager
def linked(worker):
    channel = Channel(*greeting.greet(worker.address, KEY))
    with contextlib.closing(channel), contextlib.closing(GlooProcess()) as child:
        child.wait_until_ready()
        introduce(channel, worker.address, "this test")
        with contextlib.closing(Link(channel, child, HEAD, pool.SILENCE_S)) as link:
            yield link


def test_an_inspection_gives_holdings_rates_and_the_link(second, monkeypatch):
    monkeypatch.setattr(peer, "INSPECTION_S", 0.0)
    found, weights = inspect_worker(second.address, head_settings()), ShareOfFolder("2/3")
    assert [set(np.flatnonzero(row)) for row in found.held[1:]] == [weights.held_experts(n) for n in range(1, 9)]
    assert "scalar" in found.device and found.mismatch(weights) is None
    assert all(0 < figure < np.inf for figure in (*found.rates, *found.link))


@pytest.mark.parametrize("key", ["another key that is long enough", None])
def test_a_wrong_key(second, key):
    assert_refused_at_start("another key", second, cluster_key=key)


def test_other_weights_of_the_same_shape(second, tmp_path):
    folder = shutil.copytree(support.MINI, tmp_path / "other", ignore=shutil.ignore_patterns("golden"))
    shard = folder / "model-00003-of-000012.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[: len(data) // 3] + bytes(byte ^ 1 for byte in data[len(data) // 3 :]))
    assert_refused_at_start("other weights", second, weights=FolderWeights(folder))


def test_another_arithmetic(second):
    assert_refused_at_start("another arithmetic .*K3_APPROX", second, approx=True)


def test_a_gpu_in_fp16(second):
    with pytest.raises(DeltafinError, match="K3_APPROX=1 a GPU"):
        open_pool("1/1", second, fp16_from=64)


def test_the_doctor_refuses_a_gpu_in_fp16_too(second, monkeypatch):
    monkeypatch.setattr(CpuBackend, "fp16_from", 64, raising=False)
    (check,) = check_pool(SimpleNamespace(**NO_INSTALL, settings=head_settings(second))).checks
    assert check.status == PROBLEM and "K3_APPROX=1 a GPU" in check.detail


def test_another_version_of_the_protocol(second, monkeypatch):
    monkeypatch.setattr(greeting, "PROTOCOL_VERSION", greeting.PROTOCOL_VERSION + 1)
    assert_refused_at_start("protocol", second)


def test_another_system(second, monkeypatch):
    monkeypatch.setattr(messages.platform, "system", lambda: "Darwin" if sys.platform == "linux" else "Linux")
    assert_refused_at_start("only Macs, or only Linux", second)


def test_experts_that_nobody_holds_unless_the_head_may_download_them(second):
    assert_refused_at_start("No machine holds 64 of the 192 experts", second, share="1/3")
    weights = ShareOfFolder("1/3")
    weights.may_download = True
    with open_pool(None, second, weights=weights) as opened:
        assert not opened.holds_all


def test_a_worker_that_cannot_be_reached_stops_the_head_only_if_it_is_needed(nobody, monkeypatch, capfd):
    monkeypatch.setattr(pool, "START_S", 0.3)
    assert_refused_at_start("cannot be reached", nobody, share="1/2")
    with open_pool("1/1", nobody):
        assert f"going on without a worker for now. The worker at {nobody}" in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["abort", pytest.param("hang", marks=pytest.mark.slow)])
def test_a_gloo_that_never_connects_gives_the_head_and_the_doctor_a_sentence(second, head_orders, monkeypatch, fault):
    if fault == "hang":
        monkeypatch.setattr(pool, "GREETING_S", 1.5)
    monkeypatch.setattr(pool, "RETRY_S", 3.0)
    (head_orders / "gloo-form").write_text(fault)
    (check, _) = check_pool(SimpleNamespace(**NO_INSTALL, settings=head_settings(second))).checks
    assert f"{second.address} cannot be reached (gloo could not connect, perhaps because of a firewall" in check.detail
    assert faulty_gloo.has_ended(faulty_gloo.pid(head_orders))

    (head_orders / "gloo-form").write_text(fault)
    monkeypatch.setattr(pool, "START_S", 3.0 if fault == "hang" else 0.5)
    assert_refused_at_start("firewall", second, share="1,3/3")


def test_a_second_head_is_told_of_the_first_and_served_after_it(second):
    with open_pool("1,3/3", second):
        assert_refused_at_start("serving another head, at 127.0.0.1", second, share="1,3/3")
    with open_pool("1,3/3", second) as opened:
        assert opened.holds_all


def test_a_key_is_required_off_loopback(monkeypatch, nobody):
    support.assert_refused(support.run_script("worker.py", "--demo", "--listen", "0.0.0.0:0"), "K3_CLUSTER_KEY")
    monkeypatch.setattr(greeting, "_is_loopback", lambda place: False)
    assert_refused_at_start("K3_CLUSTER_KEY", nobody, cluster_key=None)


def test_a_worker_that_cannot_start_says_why(second):
    support.assert_refused(support.run_script("worker.py", "--demo", "--listen", second.address), "a free port")
    support.assert_refused(support.run_script("worker.py", "--listen", "127.0.0.1:0"), "No model is installed")
    support.assert_refused(support.run_script("worker.py", "--listen", "7100"), "HOST:PORT")


@pytest.mark.slow
def test_a_worker_refuses_a_budget_that_is_too_small():
    result = support.run_script("worker.py", "--demo", "--listen", "127.0.0.1:0", env={"K3_RAM_GB": 0.05})
    support.assert_refused(result, "too little for a worker")


def answer_to(worker, data):
    with socket.create_connection(worker.address, timeout=60) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        return b"".join(iter(lambda: connection.recv(4096), b""))
    return b""


def test_garbage_a_replay_and_silence_get_nothing_and_block_nobody(second, monkeypatch):
    said, send = [], socket.socket.sendall
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendall", lambda connection, data: said.append(data) or send(connection, data))
        greeting.greet(second.address, KEY)[0].close()
    assert len(answer_to(second, b"".join(said[:2]))) == greeting.OPENING_BYTES  # a public key, and no proof
    for garbage in (b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(5000)):
        assert answer_to(second, garbage) == b""
    assert len(answer_to(second, said[0][:-32] + bytes(32))) == greeting.OPENING_BYTES  # no valid public key
    with contextlib.ExitStack() as silent:
        for number in range(MOST_CALLERS + 10):
            silent.enter_context(socket.create_connection(second.address)).sendall(said[0][: number % 2 * 20])
        with linked(second) as link:
            link.post([Probe(3)])
            assert len(link.receive().data) == 3


def test_a_task_that_makes_no_sense_ends_the_link_and_not_the_worker(second):
    one, pid = np.ones(1), second.service_pid
    task = Task(job=0, layer=1, experts=one, certain=1, counts=one, tokens=0 * one, inputs=1)
    faults = {"layer": 0}, {"experts": 24 * one}, {"tokens": one}, {"inputs": 1 << 40}, {"counts": 2 * one}
    for message in [*(task._replace(**fault) for fault in faults), Probe(1 << 40)]:
        with linked(second) as link, pytest.raises(LinkLost):
            link.post([message])
            link.receive()
    assert second.service_pid == pid and "Traceback" not in second.log


def test_a_missing_message_ends_the_link(second):
    with linked(second) as link, pytest.raises(LinkLost):
        link._channel.cipher.encrypt(messages.encode(Probe(3)))  # as if this one were dropped on its way
        link.post([Probe(3)])
        link.receive()


def listening_hosts(pid):
    inodes = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes.add(os.readlink(path))
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    hosts = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes]
    return [str(ipaddress.ip_address(bytes.fromhex(host)[::-1])) for host in hosts]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_only_one_port_is_open_without_a_head_and_none_elsewhere_than_told(second):
    with linked(second):
        assert listening_hosts(second.process.pid) == ["127.0.0.1"]
        assert listening_hosts(second.service_pid) == []
        assert listening_hosts(used := faulty_gloo.pid(second.orders)) == ["127.0.0.1"]
    wait_for(lambda: faulty_gloo.has_ended(used) and faulty_gloo.pid(second.orders) != used)
    assert listening_hosts(faulty_gloo.pid(second.orders)) == []
