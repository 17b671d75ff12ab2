"""Each page's commands and examples run in order, with the toy standing in for K3 and loopback for the network."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
from PIL import Image

from installing import Hub
from support import DEMO, REPO, TOOLS, wait_for

pytestmark = pytest.mark.slow

# The lines that cannot run here, by the test that runs them in its own way.
ELSEWHERE = {
    "make |pip install": "project/test_readme.py",
    "pytest": "gpu",
    "tools/bench.py": "bench",
    "service.py install": "*/test_service.py",
    "--drafter": "*/test_drafter*.py",  # the toy has none
    "--known-answer": "doctor",  # it has none of that either
    "--host 0.0.0.0": "server",
}
NEEDS_A_SERVER = ("demo", "quality", "responses", "service")
PAGES = sorted({page.stem for page in REPO.glob("docs/*.md") if "```sh" in page.read_text()} | {"responses"})
PAGES.remove("clients")  # server/test_agents.py runs those
PAGES.remove("performance")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Terminal:
    """A checkout with the files that the pages name. Its exported variables last from block to block."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.port, self.exports = folder, stack, free_port(), ""
        self.names = {
            "/Volumes/": f"{folder}/volumes/",
            "192.168.1.20:7100": f"127.0.0.1:{free_port()}",
            "127.0.0.1:8000": f"127.0.0.1:{self.port}",
            "https://api.example.com": f"http://127.0.0.1:{self.port}",
            " --port 8000": "",
            "serve_openai.py": f"serve_openai.py --port {self.port}",
            "--recommended": "--recommended --yes",
            "setup_k3.py": "setup_k3.py --min-free-gb 0",
        }
        shutil.copytree(TOOLS, folder / "tools", ignore=shutil.ignore_patterns("*.dylib", "*.so"))
        shutil.copytree(REPO / "docs", folder / "docs")
        shutil.copy(REPO / "README.md", folder)
        python = folder / "venv" / "bin" / "python"
        python.parent.mkdir(parents=True)
        python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        for drive in ("Fast", "Big", "A", "B"):
            (folder / "volumes" / drive).mkdir(parents=True)
        Image.new("RGB", (64, 64), "blue").save(folder / "photo.jpg")
        (folder / "key.txt").write_text("none\n")
        (folder / "prompts.jsonl").write_text('{"prompt": "The capital of France is"}\n')

    def paste(self, line, language="sh"):
        for name, here in self.names.items():
            line = line.replace(name, here)
        if line.startswith("export "):
            self.exports += f"{line}\n"
        elif re.search(r"serve_openai\.py|worker\.py", line):
            self.start(line)
        else:
            command = ["sh", "-ec", self.exports + line] if language == "sh" else [sys.executable, "-c", line]
            typed = "Hello!" if "chat.py" in line else "http://127.0.0.1:9/secret" if "config.py set" in line else ""
            result = subprocess.run(command, cwd=self.folder, input=typed, capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"

    def start(self, line):
        """A server or a worker, in a terminal of its own."""
        log = self.folder / "started.log"
        output = self.stack.enter_context(log.open("w"))
        process = subprocess.Popen(["sh", "-c", f"{self.exports}exec {line}"], cwd=self.folder, stderr=output)
        self.stack.enter_context(process)
        self.stack.callback(process.send_signal, signal.SIGTERM)
        wait_for(lambda: process.poll() is not None or re.search("Ready|Listening", log.read_text()))
        assert process.poll() is None, log.read_text()


def pieces(page):
    """Each line of the page's shell blocks, and each Python example whole."""
    text = (REPO / "docs" / f"{page}.md").read_text()
    for language, block in re.findall(r"^ *```(sh|python)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
        block = textwrap.dedent(block)
        for piece in block.replace("\\\n", " ").splitlines() if language == "sh" else [block]:
            if not re.search("|".join(ELSEWHERE), piece):
                yield piece, language


def test_what_is_left_out_has_its_own_tests():
    assert [place for place in ELSEWHERE.values() if not any((REPO / "tests").glob(place))] == []


@pytest.mark.parametrize("page", [page for page in PAGES if any(pieces(page))])
def test_a_pages_commands_run(page, tmp_path, monkeypatch):
    if page == "kernels" and not shutil.which("clang"):
        pytest.skip("needs clang")
    with contextlib.closing(Hub(DEMO)) as hub, contextlib.ExitStack() as stack:
        for name, value in {"K3_HF_HOST": hub.url, "K3_MODELING": "builtin", "BROWSER": "true"}.items():
            monkeypatch.setenv(name, value)
        terminal = Terminal(tmp_path, stack)
        if page not in ("install", "pool"):
            terminal.paste("./venv/bin/python tools/setup_k3.py && ./venv/bin/python tools/convert_spine_int8.py")
        if page in NEEDS_A_SERVER:
            terminal.paste("./venv/bin/python tools/serve_openai.py")
        for piece, language in pieces(page):
            prepare(terminal, piece)
            terminal.paste(piece, language)


def prepare(terminal, line):
    """What the text around a command tells the reader to have, or to do first."""
    if "--from" in line:
        shutil.copytree(DEMO, os.path.expanduser(line.split()[-1]))
        terminal.paste(f"export DELTAFIN_ROOT={terminal.folder}/adopted")
    elif line.startswith("K3_SPINE_DIR"):
        terminal.exports = ""
    elif "--share 1/2" in line:
        terminal.paste(f"export DELTAFIN_ROOT={terminal.folder}/head")
    elif "set DELTAFIN_ROOT" in line:
        shutil.move(os.environ["DELTAFIN_ROOT"], terminal.folder / "volumes" / "Big" / "k3")
    elif line.startswith("perl"):
        terminal.paste("echo Hello | ./venv/bin/python tools/batch.py - --max-new 2 --output answers.csv")
    elif "trace_report" in line:
        terminal.paste("./venv/bin/python tools/kimi_run.py --save-logits logits.npy")
