"""Child processes, locks and limits, as `host` and `processes` give them to every other module."""

import ctypes
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deltafin import host, processes


@pytest.fixture(autouse=True)
def no_fork(monkeypatch):
    def refuse(*arguments):
        raise AssertionError("it forked")

    monkeypatch.setattr(subprocess, "_fork_exec", refuse)
    monkeypatch.setattr(os, "fork", refuse)


def test_a_program_is_found_on_the_path_and_what_it_prints_is_kept():
    result = processes.run(["sh", "-c", "echo out; printf '\\377' >&2; exit 3"])
    assert (result.returncode, result.stdout, result.stderr) == (3, "out\n", "\ufffd")


def test_a_missing_program_and_one_that_never_ends_raise():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        processes.run(["no-such-program"])
    with pytest.raises(processes.TimeoutExpired):
        processes.run(["sleep", "600"], timeout_s=0.01)


def test_a_shielded_child_outlives_the_signals_of_a_terminal():
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with processes.start(["cat"], stdin=processes.PIPE, stdout=processes.PIPE, shielded=True) as child:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            child.send_signal(number)
        assert child.communicate(b"alive")[0] == b"alive"
    assert child.returncode == 0 and signal.pthread_sigmask(signal.SIG_BLOCK, ()) == before


def test_a_function_gets_its_socket_and_arguments_of_any_size_and_prints_to_stderr(capfd):
    child, channel = processes.start_function(print, "x" * 1_000_000)
    with child, channel:
        assert channel.recv(1) == b""
    out, err = capfd.readouterr()
    assert (child.returncode, out) == (0, "") and "socket" in err and "x" * 1_000_000 in err


def test_the_memory_of_a_child_is_known_until_it_ends():
    program = "held = b'x' * (64 << 20); print(flush=True); sys.stdin.read()"
    with processes.start(processes.python_command(program), stdin=processes.PIPE, stdout=processes.PIPE) as child:
        child.stdout.readline()
        assert 64 << 20 < host.child_bytes(child) < 128 << 20
    assert host.child_bytes(child) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_process_can_limit_its_own_memory():
    program = "from deltafin import host; host.limit_this_process(128 << 20, 60); bytearray(256 << 20)"
    assert "MemoryError" in processes.run(processes.python_command(program)).stderr


def test_a_locked_file_keeps_others_out_until_it_is_closed(tmp_path):
    with open(tmp_path / "data", "ab") as second:
        with open(tmp_path / "data", "ab") as first:
            assert host.try_lock(first) and not host.try_lock(second, shared=True)
        assert host.try_lock(second)


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),  # M1 Max
        ([("Super", 6), ("Performance", 12)], 18),  # M5 Max
        ([("Super", 2), ("Performance", 4), ("Efficiency", 6)], 6),
        ([(None, 4), (None, 4)], 4),  # a system that names no level
        ([], 20),
    ],
)
def test_a_mac_uses_every_core_that_is_not_for_efficiency(levels, threads, monkeypatch):
    values = {"hw.nperflevels": len(levels) or None, "hw.physicalcpu": 20}
    for number, (name, cores) in enumerate(levels):
        values |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": cores}

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, into, size, new, new_size):
        if (value := values.get(name.decode())) is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else value.to_bytes(4, "little")
        ctypes.memmove(into, data, len(data))
        return 0

    monkeypatch.setattr(host, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    assert host.default_threads() == threads
