"""The README's commands work as written, and the Japanese one says the same."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import openai
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import warm
from installing import Hub
from interpreters import run_without
from serving import MODEL, user
from support import DEMO, REPO, TOOLS, slow, wait_for


def command_blocks(page="README.md"):
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / page).read_text(), re.DOTALL)
    return [block.splitlines() for block in blocks]


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The project's files, with a ./venv that is this test run's Python."""
    folder = tmp_path / "deltafin"
    shutil.copytree(TOOLS, folder / "tools", ignore=shutil.ignore_patterns("*.dylib", "*.so"))
    (folder / "venv" / "bin").mkdir(parents=True)
    (folder / "venv" / "bin" / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (folder / "venv" / "bin" / "python").chmod(0o755)
    monkeypatch.setenv("K3_MODELING", "builtin")
    monkeypatch.chdir(folder)
    return folder


def shell(line):
    result = subprocess.run(["sh", "-c", line], capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600)
    assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
    return result.stdout


def recipe(make_line):
    """What make would run once ./venv is set up. test_make.py covers the set-up."""
    lines = shell(f"{make_line} --dry-run --no-print-directory -f {shlex.quote(str(REPO / 'Makefile'))}").splitlines()
    return [line for line in lines if "make_venv.sh" not in line]


@pytest.mark.parametrize("through_a_shell", [False, slow(True)])
def test_make_demo_answers_and_make_test_is_what_ci_runs(checkout, through_a_shell):
    demo, test = command_blocks()[0]
    (question,) = recipe(demo)
    python, *words = shlex.split(question)
    answer = shell(question) if through_a_shell else warm.run([sys.executable, *words], cwd=REPO).stdout
    assert Path(python).is_file() and "Titan, Rhea and Iapetus" in answer
    assert "pytest" in recipe(test)[0] and f"\n{test}\n" in (REPO / ".ci" / "run").read_text()


@pytest.mark.slow
def test_the_real_install_works_with_the_toy_as_its_source(checkout, tmp_path, monkeypatch):
    """Each command has a shell of its own, in which no variable names the root."""
    setup, run = command_blocks()[1]
    (serve,) = re.findall(r"`(tools/serve_openai.py) --open`", (REPO / "README.md").read_text())
    monkeypatch.delenv("DELTAFIN_ROOT")
    with contextlib.closing(Hub(DEMO)) as hub:
        shell(f"DELTAFIN_ROOT={shlex.quote(str(tmp_path / 'k3'))} K3_HF_HOST={hub.url} {setup} --yes --min-free-gb 0")
    assert "It is in use." in shell("./venv/bin/python tools/doctor.py")
    assert "Titan, Rhea and Iapetus" in shell(run)
    assert (tmp_path / "k3" / "k3-resident-packed").is_dir()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path / "server.log"
    line = f"exec ./venv/bin/python {serve} --port {port}"
    with open(log, "w") as output, subprocess.Popen(["sh", "-c", line], stderr=output) as server:
        try:
            wait_for(lambda: server.poll() is not None or "Ready" in log.read_text())
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as client:
                assert (
                    "toy"
                    in client.chat.completions.create(model=MODEL, messages=user("Hello!")).choices[0].message.content
                )
        finally:
            server.send_signal(signal.SIGTERM)


def brought_by(requirements):
    """The distributions that pip installs for these."""
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            names.add(canonicalize_name(requirement.name))
            with contextlib.suppress(metadata.PackageNotFoundError):
                names |= brought_by(metadata.requires(requirement.name) or ())
    return names


def test_the_packages_of_the_manual_install_are_enough_to_set_up_convert_and_run():
    present = brought_by(shlex.split(command_blocks()[2][1])[2:])
    absent = set()
    for module, distributions in metadata.packages_distributions().items():
        if present.isdisjoint(map(canonicalize_name, distributions)):
            absent |= {module, *distributions}
    absent -= {"deltafin", *sys.stdlib_module_names}
    assert {"chardet", "psutil", "fastapi", "PIL"} <= absent
    with contextlib.closing(Hub(DEMO)) as hub:
        for command in (["setup_k3.py", "--min-free-gb", 0], ["convert_spine_int8.py"], ["kimi_run.py"]):
            result = run_without(absent, *command, env={"K3_HF_HOST": hub.url, "K3_MODELING": "builtin"})
            assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout and "int8 spine" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_the_manual_install_is_enough_to_run_the_demo(checkout, monkeypatch):
    shutil.rmtree(checkout / "venv")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    monkeypatch.setenv("PIP_CONSTRAINT", str(REPO / "constraints.txt"))
    for line in command_blocks()[2]:
        shell(line)
    assert "Paris" in shell("CC=false ./venv/bin/python tools/kimi_run.py --demo")


def test_the_japanese_readme_has_the_same_commands_links_and_figures():
    english, japanese = ((REPO / name).read_text() for name in ("README.md", "README.ja.md"))
    assert command_blocks("README.ja.md") == command_blocks()
    for pattern in (r"\]\(((?!README)[^)]+)\)", r"[0-9]+\.[0-9]+"):
        assert set(re.findall(pattern, japanese)) == set(re.findall(pattern, english))
