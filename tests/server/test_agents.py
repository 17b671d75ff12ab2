"""Real clients, set up by the manual's own recipes, against a server whose replies are scripted."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

import support
from scripted import scripted_server

pytestmark = pytest.mark.slow

NOTE = "The answer is 4711."
QUESTION = "What does note.txt say?"
ANSWER = {"reasoning_content": "Now I know.", "content": "It names a number."}


def recipes(client, server):
    """The code blocks under a client's heading, with this server's address."""
    page = (support.REPO / "docs" / "clients.md").read_text().replace("http://127.0.0.1:8000", server.ready().url)
    section = page.partition(f"\n## {client}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)\n```", section, re.DOTALL)


class Shell:
    """Runs commands in a project of one file, with an empty home, and a proxy that shows any other request."""

    def __init__(self, folder):
        self.project, self.home = folder / "project", folder / "home"
        self.project.mkdir()
        self.home.mkdir()
        self.note = self.project / "note.txt"
        self.note.write_text(NOTE)

    def run(self, script, *arguments, **env):
        """The arguments go to the script's last command."""
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            env |= {"HOME": str(self.home), "PATH": os.environ["PATH"]}
            env |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
            command = ["sh", "-ec", f'{script} "$@"', "sh", *arguments]
            result = subprocess.run(
                command, cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=900
            )
            proxy.setblocking(False)
            with pytest.raises(BlockingIOError):
                print(proxy.accept()[0].recv(200))
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


def needs(program, how):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs `{program}` on the PATH: {how}")


def turns(tool, arguments):
    call = {"function": {"name": tool, "arguments": json.dumps(arguments)}}
    return [
        {"reasoning_content": "I should read it.", "content": "One moment.", "tool_calls": [call]},
        ANSWER,
        {"reasoning_content": "Be polite.", "content": "You are welcome."},
    ]


def efforts(server):
    return re.findall(r"The effort is (\w+)", server.log)


def assert_three_requests_at_low_effort_each_reused_the_last(server):
    lines = re.findall(r"(\d+) tokens in \((\d+) reused\), (\d+) out", server.log)
    counts = [tuple(map(int, line)) for line in lines]
    assert len(counts) == 3 and set(efforts(server)) == {"low"}, server.log
    for (prompt, _, new), (_, reused, _) in zip(counts, counts[1:], strict=False):
        assert reused >= prompt + new - 1, server.log


@needs("opencode", "npm install -g opencode-ai")
def test_opencode(shell, tmp_path):
    with scripted_server(tmp_path, turns("read", {"filePath": str(shell.note)})) as server:
        config, opencode = recipes("OpenCode", server)
        (shell.project / "opencode.json").write_text(config)
        # Offline, npm gives up on the package for plugins that OpenCode installs at its first start.
        opencode = f"export npm_config_offline=true; {opencode}"
        first = shell.run(opencode, "run", "--format", "json", QUESTION)
        assert NOTE in first and ANSWER["content"] in first
        assert "You are welcome." in shell.run(opencode, "run", "--continue", "Thank you.")
        assert_three_requests_at_low_effort_each_reused_the_last(server)
        assert '"context": 131072' in shell.run(opencode, "models", "deltafin", "--verbose")


@needs("claude", "npm install -g @anthropic-ai/claude-code")
def test_claude_code(shell, tmp_path):
    with scripted_server(tmp_path, turns("Read", {"file_path": str(shell.note)}), "--api-key", "secret") as server:
        claude = recipes("Claude Code", server)[0].replace("=none", "=secret")
        first = shell.run(claude, "--print", "--output-format", "stream-json", "--verbose", QUESTION)
        assert NOTE in first and ANSWER["content"] in first and '"contextWindow":131072' in first
        assert "You are welcome." in shell.run(claude, "--print", "--continue", "Thank you.")
        assert_three_requests_at_low_effort_each_reused_the_last(server)


@needs("codex", "npm install -g @openai/codex")
def test_codex(shell, tmp_path):
    """Its patience is cut to seconds, so that only the keep-alives get it through the first prompt."""
    with scripted_server(tmp_path, turns("exec_command", {"cmd": "cat note.txt"})) as server:
        config = recipes("Codex", server)[0].replace(
            '/v1"', '/v1"\nstream_idle_timeout_ms = 6000\nstream_max_retries = 0'
        )
        (shell.home / ".codex").mkdir()
        (shell.home / ".codex" / "config.toml").write_text(f"{config}\ndaemon_auto_start = false\n")
        codex = "codex exec --strict-config --skip-git-repo-check"
        first = shell.run(codex, "--json", QUESTION)
        assert NOTE in first and ANSWER["content"] in first
        assert "You are welcome." in shell.run(codex, "resume", "--last", "Thank you.")
        assert_three_requests_at_low_effort_each_reused_the_last(server)
        assert "does not support" not in server.log
    (session,) = shell.home.rglob("rollout-*.jsonl")
    windows = set(map(int, re.findall(r'"model_context_window":(\d+)', session.read_text())))
    assert windows and all(0.9 * 131072 < window <= 131072 for window in windows)  # it keeps a margin


@needs("aider", "pip install aider-chat, in a venv of its own")
def test_aider(shell, tmp_path):
    edit = f"note.txt\n```\n<<<<<<< SEARCH\n{NOTE}\n=======\nThe answer is 42.\n>>>>>>> REPLACE\n```"
    # Its prompt holds a varying number of the assistant's turns, as examples.
    with scripted_server(tmp_path, [{"reasoning_content": "An easy one.", "content": edit}] * 9) as server:
        aider = recipes("aider", server)[0]
        options = ("--no-git", "--yes-always", "note.txt", "--message")
        shell.run(aider, *options, "Correct the answer.")
        assert shell.note.read_text().strip() == "The answer is 42." and efforts(server) == ["low"]
        assert re.search(r"131,072 tokens max context", shell.run(aider, *options, "/tokens"))


def test_langchain(tmp_path):
    pytest.importorskip("langchain_openai", reason="needs langchain-openai")
    with scripted_server(tmp_path, [ANSWER]) as server:
        script = recipes("LangChain", server)[0]
        exec(script, names := {})
        assert names["model"].invoke(QUESTION).text == ANSWER["content"]
        assert names["model"].profile["max_input_tokens"] == 131072 and efforts(server) == ["low", "low"]
