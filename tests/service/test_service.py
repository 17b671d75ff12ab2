"""`deltafin service`, with stand-ins for launchd and systemd that run its units' commands for real."""

import contextlib
import json
import os
import plistlib
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import service_manager
import warm
from deltafin import host
from deltafin.commands import service_job
from deltafin.commands.service import Launchd, Systemd
from deltafin.commands.service_job import Service
from installing import given_install
from support import DEMO, TOOLS, assert_refused, run_script, wait_for

ODD = 'it\'s 100%h "$HOME" ${X} \\n ; é\nb'
# Only the service's own code takes this for a Mac, and the real caffeinate is not needed.
AS_ON_A_MAC = f"""
import sys, types; sys.path.insert(0, {str(TOOLS)!r})
from deltafin.commands import main, service
service.host = types.SimpleNamespace(**vars(service.host) | {{"ON_MAC": True}})
main("service")
"""
ONLY_ONE_LETTER = {"97": 100}  # a reply that never ends, and whose every token shows
on_linux = pytest.mark.skipif(host.ON_MAC, reason="uses systemd's units")


class Machine:
    def __init__(self, folder):
        self.folder, self.is_mac = folder, False
        self.server, self.worker = (
            Service(host.user_dir("data", os.environ) / "service" / f"{name}.json") for name in ("server", "worker")
        )

    def service(self, *words, env=None, **options):
        program = ["-c", AS_ON_A_MAC] if self.is_mac else [str(TOOLS / "service.py")]
        return warm.run([sys.executable, *program, *map(str, words)], env=os.environ | (env or {}), **options)

    def install(self, *words, **options):
        result = self.service("install", *words, **options)
        assert result.returncode == 0, result.stderr + result.stdout
        return result

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def unit(self, name="server"):
        return (Launchd if self.is_mac or host.ON_MAC else Systemd)(name).path

    def start_again(self):
        """What a manager does when the process has ended."""
        wait_for(lambda: not self.server.is_running())
        pid = service_manager.start(self.unit()).pid
        (self.folder / f"{self.unit().name.removesuffix('.plist')}.pid").write_text(str(pid))
        wait_for(lambda: self.server.state().pid == pid)

    def ready(self):
        url = wait_for(lambda: self.server.state().address).partition("#")[0]
        wait_for(lambda: requests.get(f"{url}health").ok)
        return url


@pytest.fixture
def machine(tmp_path, monkeypatch):
    folder = tmp_path / "manager"
    folder.mkdir()
    for program in ("systemctl", "loginctl", "launchctl"):
        command = shlex.join([sys.executable, "-S", service_manager.__file__, program])
        (folder / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MANAGER_FOLDER", str(folder))
    monkeypatch.setenv("K3_MODELING", "builtin")
    yield Machine(folder)
    for pid in folder.glob("*.pid"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid.read_text()), signal.SIGKILL)


@given(st.lists(st.text(ODD + "\t\r\x7f\udcff語"), min_size=1))
def test_any_words_stay_text_in_a_systemd_unit(tmp_path, words):
    path = tmp_path / "a.service"
    path.write_bytes(Systemd("server").unit(words, {"PYTHONPATH": words[0]}, tmp_path))
    command, variables = service_manager.read_unit(path)
    assert (command[3:], variables) == (words, {"PYTHONPATH": words[0]})


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_has_no_complaint_and_reads_the_words_as_they_were_meant(tmp_path):
    path = tmp_path / "deltafin-server.service"
    path.write_bytes(Systemd("server").unit([f"/{ODD}/python", ODD], {"PYTHONPATH": ODD}, tmp_path))
    verify = ["systemd-analyze", "verify", "--man=no", "--generators=no", str(path)]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert result.returncode == 0 and "deltafin" not in result.stderr + result.stdout, result.stderr
    dump = subprocess.run(verify, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    assert f"Environment: PYTHONPATH={ODD}\n" in dump.stdout


@on_linux
def test_the_unit_waits_for_a_python_that_is_on_the_drive(tmp_path):
    path, python = tmp_path / "a.service", tmp_path / ODD
    path.write_bytes(Systemd("server").unit([str(python), ODD], {"PATH": str(tmp_path)}, tmp_path))
    (tmp_path / "sleep").write_text(f"#!/bin/sh\n/bin/ln -s /bin/echo {shlex.quote(str(python))}\n")  # the drive comes
    (tmp_path / "sleep").chmod(0o755)
    assert service_manager.start(path, stdout=subprocess.PIPE, text=True).communicate()[0] == f"{ODD}\n"


def test_the_agent_is_kept_alive_unthrottled_and_given_time_to_save(tmp_path):
    agent = plistlib.loads(Launchd("server").unit(["/python", ODD], {}, tmp_path / ODD))
    assert agent["ProgramArguments"] == ["/python", ODD] and agent["StandardErrorPath"] == str(tmp_path / ODD)
    assert agent["KeepAlive"] and agent["RunAtLoad"] and agent["ProcessType"] == "Interactive"
    assert agent["ExitTimeOut"] >= 120 and Launchd("server").path.name == f"{agent['Label']}.plist"


def test_a_full_log_keeps_its_newest_whole_lines_and_stays_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr(service_job, "LOG_BYTES", 1000)
    with open(tmp_path / "log", "a+b", buffering=0) as log:
        for number in range(1000):
            log.write(f"line {number}\n".encode())
            service_job.trim(log.fileno())
            assert (tmp_path / "log").stat().st_size <= 1000
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) > 50 and lines == [f"line {number}" for number in range(1000 - len(lines), 1000)]


def test_keeping_awake_asks_for_mains_power_only(monkeypatch):
    commands, start = [], host.start
    monkeypatch.setattr(host, "ON_MAC", True)
    monkeypatch.setattr(host, "start", lambda command: commands.append(command) or start(["sleep", "100"]))
    with host.keep_awake(on_mains=True):
        assert commands == [["/usr/bin/caffeinate", "-s", "-w", str(os.getpid())]]


@pytest.mark.parametrize(
    "words, env, named",
    [
        ([], {}, "No model is installed"),
        (["--demo", "--prot", "1"], {}, "--prot"),
        (["--demo", "--open"], {}, "--open"),
        (["--demo", "--host", "0.0.0.0"], {}, "K3_API_KEY"),
        (["--demo"], {"K3_THREADS": "many"}, "K3_THREADS"),
        (["worker", "--demo"], {}, "--listen"),
        (["worker", "--demo", "--listen", "0.0.0.0:7100"], {}, "K3_CLUSTER_KEY"),
    ],
)
def test_what_could_not_start_is_refused_and_nothing_is_installed(machine, words, env, named):
    assert_refused(machine.service("install", *words, env=env), named)
    assert not list(Path.home().iterdir()) and not (machine.folder / "calls").exists()


@on_linux
def test_keys_stay_out_of_the_unit_and_a_missing_manager_is_named(machine, tmp_path):
    (machine.folder / "systemctl.refusal").write_text("Failed to connect to bus: No medium found")
    env = {"HF_TOKEN": "hf_secret", "XDG_CONFIG_HOME": str(tmp_path / "config")}
    assert_refused(machine.service("install", "--demo", "--api-key", "my-secret", env=env), "No medium found")
    unit = tmp_path / "config" / "systemd" / "user" / "deltafin-server.service"
    assert "secret" not in unit.read_text() and "secret" not in str(machine.server.job().words)
    assert {path.stat().st_mode & 0o077 for path in (machine.server.path, machine.server.log)} == {0}

    status = machine.service("status", env=env | {"K3_THREADS": "many"})
    assert status.returncode == 3 and "not running" in status.stdout
    assert "K3_API_KEY" in status.stdout and "secret" not in status.stdout
    assert machine.service("remove", env=env).returncode == 0
    assert not unit.exists() and not list(machine.server.path.parent.iterdir())
    assert "No Deltafin service is installed" in machine.service("status").stderr


@pytest.mark.slow
@pytest.mark.parametrize("system", [pytest.param("systemd", marks=on_linux), "launchd"])
def test_an_answer_outlives_a_kill_and_a_new_install_of_the_service(machine, system, tmp_path, monkeypatch):
    home, model = tmp_path / ODD, tmp_path / "work" / f"a model {ODD}"
    home.mkdir()
    shutil.copytree(DEMO, model)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("DELTAFIN_ROOT", f"root {ODD}")
    machine = Machine(machine.folder)
    machine.is_mac = system == "launchd"
    words, key = ["--model", model.name, "--port", 0, "--api-key=my-secret"], {"authorization": "Bearer my-secret"}

    said = machine.install(*words, cwd=model.parent).stdout
    url = machine.ready()
    assert f"Chat page: {url}" in said and f"Chat page: {url}" in machine.service("status").stdout
    assert (system == "systemd") == ("loginctl --no-ask-password enable-linger" in machine.calls())
    assert requests.get(f"{url}v1/models").status_code == 401
    assert "secret" not in subprocess.check_output(["ps", "-ww", "-p", str(machine.server.state().pid)], text=True)
    body = {"input": "Hello", "background": True, "max_output_tokens": 10**6, "logit_bias": ONLY_ONE_LETTER}
    answer = "v1/responses/" + requests.post(f"{url}v1/responses", json=body, headers=key).json()["id"]

    def grows_past(length):
        url = machine.ready()
        return wait_for(lambda: (now := len(requests.get(url + answer, headers=key).text)) > length + 20 and now)

    length = grows_past(1000)
    os.kill(machine.server.state().pid, signal.SIGKILL)
    machine.start_again()
    length = grows_past(length)
    assert "Replaced" in machine.install(*words, cwd=model.parent).stderr
    assert "\nStopped.\n" in machine.server.log.read_text()
    grows_past(length)

    assert machine.service("remove").returncode == 0
    assert not machine.server.is_running() and not machine.unit().exists() and not list(machine.folder.glob("*.link"))
    assert (model.parent / f"root {ODD}" / "k3-answers" / "answers.sqlite").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [False, True])
def test_it_stops_when_its_drive_goes_and_waits_for_the_drive_and_for_valid_settings(
    machine, root, monkeypatch, recorded
):
    if recorded:
        root.mkdir()
        monkeypatch.delenv("DELTAFIN_ROOT")
        assert run_script("config.py", "set", "DELTAFIN_ROOT", root).returncode == 0
    machine.install("--demo", "--port", 0)
    assert requests.post(f"{machine.ready()}v1/completions", json={"prompt": "A long time ago"}).ok
    away = root.rename(root.with_name("away"))
    machine.start_again()
    pid, status = machine.server.state().pid, machine.service("status")
    assert status.returncode == 3 and f"waiting. The root {root} is away" in status.stdout
    assert not root.exists()

    (away / "k3-settings").mkdir(exist_ok=True)
    (away / "k3-settings" / "settings.env").write_text("K3_RAM_GB=lots\n")
    away.rename(root)
    wait_for(lambda: "K3_RAM_GB='lots'" in machine.server.state().problem)
    (root / "k3-settings" / "settings.env").write_text("")
    machine.ready()
    assert machine.server.state().pid == pid
    assert machine.server.log.read_text().count("Waiting.") == 2

    with open(machine.server.log, "ab") as log:
        log.write(b"noise\n" * service_job.LOG_BYTES)
    wait_for(lambda: machine.server.log.stat().st_size <= service_job.LOG_BYTES)


@pytest.mark.slow
def test_the_commands_use_a_service_on_an_install_and_it_waits_for_that_install(machine, root):
    given_install(source=DEMO)
    question = ("kimi_run.py", "--chat", "--prompt", "What are the three largest moons of Saturn?")
    own = run_script(*question)
    machine.install("--port", 0)
    served, left = run_script(*question), run_script(*question, "--background")  # the first waits while it loads
    assert "Using the server" in served.stderr and "Memory:" not in served.stderr
    assert "Titan" in own.stdout == served.stdout == run_script("answers.py", "follow", left.stdout).stdout

    away = root.rename(root.with_name("away"))
    machine.start_again()
    assert machine.service("status").returncode == 3 and not root.exists()
    away.rename(root)
    machine.ready()
    assert json.loads(run_script(*question, "--dry-run", "--json").stdout)["server"]


@pytest.mark.slow
def test_repeated_failures_are_followed_by_a_pause_and_restart_ends_it(machine):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = machine.service("install", "--demo", "--port", taken.getsockname()[1])
        assert result.returncode == 1 and "it is in use" in result.stdout
        for _ in range(service_job.QUICK_STARTS):
            machine.start_again()
        assert re.search("waiting.* it is in use.* pauses", machine.service("status").stdout)
    assert machine.service("restart").returncode == 0
    machine.ready()


@on_linux
@pytest.mark.slow
def test_a_worker_runs_beside_the_server_and_a_refusal_to_linger_is_reported(machine):
    (machine.folder / "loginctl.refusal").write_text("Could not enable linger: Access denied")
    assert "sudo loginctl enable-linger" in machine.install("worker", "--demo", "--listen", "127.0.0.1:0").stderr
    machine.install("--demo", "--port", 0)
    address = wait_for(lambda: machine.worker.state().address)
    socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))).close()
    status = machine.service("status")
    assert status.returncode == 0 and f"Address:   {address}" in status.stdout and "Chat page" in status.stdout
    assert "#token=" not in status.stdout and "#token=" in machine.server.state().address
    assert machine.service("remove", "worker").returncode == 0
    assert not machine.worker.is_running() and machine.server.is_running()
