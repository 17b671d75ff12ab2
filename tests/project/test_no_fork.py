"""On macOS a fork copies all locked memory, so neither we nor a library that we call may make one."""

import subprocess
import sys

import pytest

import support
import warm
from deltafin import host, processes
from serving import CHAT, Server, user
from visionkit import copy_mini_vision, data_url

# As on a Mac: multiprocessing starts new Pythons, and subprocess cannot close descriptors without a fork.
WATCH = """
import _posixsubprocess, multiprocessing, os, subprocess, sys, traceback
multiprocessing.set_start_method("spawn")
subprocess._HAVE_POSIX_SPAWN_CLOSEFROM = False

def forbid_forks():
    def refuse(*arguments):
        traceback.print_stack()
        os._exit(99)
    subprocess._fork_exec = _posixsubprocess.fork_exec = os.fork = os.system = refuse
"""


def run_watched(program):
    result = processes.run(processes.python_command(f"{WATCH}\nforbid_forks()\n{program}"), timeout_s=120)
    assert result.returncode == 0, result.stderr
    return result


def test_progress_bars_and_the_name_of_the_system_need_no_fork():
    program = """
from deltafin import console, host
console.say("a line"); console.progress("a bar", 1).close(); console.no_progress()
host.ON_MAC = True
print(host.system_name())
"""
    assert run_watched(program).stdout.strip() == host.system_name()


def test_a_child_needs_no_fork_when_the_streams_are_closed_or_handed_on():
    program = """
from deltafin import processes
os.close(0)
assert processes.run(["echo", "piped"]).stdout == "piped\\n"
processes.start(["sh", "-c", "echo out; echo err >&2"], stdin=0, stdout=sys.stderr, stderr=1).wait()
"""
    result = run_watched(program)
    assert (result.stdout, result.stderr) == ("err\n", "out\n")


@pytest.mark.slow
@pytest.mark.parametrize("modeling", support.LAYER_CLASSES)
def test_a_server_never_forks_once_it_holds_weights(modeling, tmp_path, monkeypatch):
    program = f"""{WATCH}
sys.path.insert(0, {str(support.TOOLS)!r})
from deltafin import commands, host
host.lock_in_ram = lambda *arguments, **options: forbid_forks()
commands.main("serve")
"""
    monkeypatch.setattr(warm, "start", subprocess.Popen)  # a new Python, which has imported nothing yet
    arguments, env = ("--model", copy_mini_vision(tmp_path / "model")), {"K3_MODELING": modeling}
    with Server(tmp_path, *arguments, env=env, program=[sys.executable, "-c", program]).ready() as server:
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
        picture = {"type": "image_url", "image_url": {"url": data_url("odd.png")}}
        server.ask(CHAT, messages=user("Hello"), max_tokens=2, response_format=schema)
        server.ask(CHAT, messages=user([picture]), max_tokens=2)
        server.ask("/v1/responses", input="Hello", max_output_tokens=16)
        assert server.stop() != 99, server.log
