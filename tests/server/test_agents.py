"""The real OpenCode, Claude Code and Codex, set up as the docs say, through a tool call and a second turn."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

import support
from scripted import scripted_server
from serving import MODEL

pytestmark = pytest.mark.slow

NOTE = "The answer is 4711."


class Agent:
    """Runs a program in a project of one file, with an empty home, and a proxy that shows any other request."""

    def __init__(self, name, package, folder):
        self._program = shutil.which(name) or pytest.skip(f"needs `{name}` on the PATH: npm install -g {package}")
        self.project, self._home = folder / "project", folder / "home"
        self.project.mkdir()
        self._home.mkdir()
        self.note = self.project / "note.txt"
        self.note.write_text(NOTE)

    def run(self, *arguments, env):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            env = env | {"HOME": str(self._home), "PATH": os.environ["PATH"], "PWD": str(self.project)}
            env |= {"HTTP_PROXY": url, "HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1"}
            command = [self._program, *arguments]
            result = subprocess.run(
                command, cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=900
            )
            proxy.setblocking(False)
            with pytest.raises(BlockingIOError):
                print(proxy.accept()[0].recv(200))
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def turns(tool, arguments):
    call = {"function": {"name": tool, "arguments": json.dumps(arguments)}}
    return [
        {"reasoning_content": "I should read it.", "content": "One moment.", "tool_calls": [call]},
        {"reasoning_content": "Now I know.", "content": "It names a number."},
        {"reasoning_content": "Be polite.", "content": "You are welcome."},
    ]


def assert_three_requests_each_reused_the_last(server):
    lines = re.findall(r"(\d+) tokens in \((\d+) reused\), (\d+) out", server.log)
    counts = [tuple(map(int, line)) for line in lines]
    assert len(counts) == 3, server.log
    for (prompt, _, new), (_, reused, _) in zip(counts, counts[1:], strict=False):
        assert reused >= prompt + new - 1, server.log


def test_opencode(tmp_path):
    agent = Agent("opencode", "opencode-ai", tmp_path)
    with scripted_server(tmp_path, turns("read", {"filePath": str(agent.note)})) as server:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{server.ready().url}/v1", "timeout": False},
            "models": {MODEL: {"reasoning": True, "limit": {"context": 131072, "output": 32000}}},
        }
        config = {
            "model": f"deltafin/{MODEL}",
            "provider": {"deltafin": provider},
            "agent": {"title": {"disable": True}},
            "autoupdate": False,
        }
        (agent.project / "opencode.json").write_text(json.dumps(config))
        # Offline, npm gives up on the package for plugins that OpenCode installs at its first start.
        env = {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"}
        first = agent.run("run", "--format", "json", "What does note.txt say?", env=env)
        assert NOTE in first and "It names a number." in first
        assert "You are welcome." in agent.run("run", "--continue", "Thank you.", env=env)
        assert_three_requests_each_reused_the_last(server)


def test_claude_code(tmp_path):
    agent = Agent("claude", "@anthropic-ai/claude-code", tmp_path)
    with scripted_server(tmp_path, turns("Read", {"file_path": str(agent.note)}), "--api-key", "secret") as server:
        env = {
            "ANTHROPIC_BASE_URL": server.ready().url,
            "ANTHROPIC_API_KEY": "secret",
            "ANTHROPIC_MODEL": MODEL,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_DISABLE_TERMINAL_TITLE": "1",
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
            "API_TIMEOUT_MS": "86400000",
        }
        options = ("--tools", "Bash,Edit,Read,Write", "--print")
        first = agent.run(*options, "--output-format", "stream-json", "--verbose", "What does note.txt say?", env=env)
        assert NOTE in first and "It names a number." in first
        assert "You are welcome." in agent.run(*options, "--continue", "Thank you.", env=env)
        assert_three_requests_each_reused_the_last(server)


def test_codex(tmp_path):
    """Its patience is cut to seconds, so that only the keep-alives get it through the first prompt."""
    agent = Agent("codex", "@openai/codex", tmp_path)
    recipe = re.search(r"```toml\n(.*?)```", (support.REPO / "docs" / "clients.md").read_text(), re.DOTALL)[1]
    with scripted_server(tmp_path, turns("exec_command", {"cmd": "cat note.txt"})) as server:
        provider = f'{server.ready().url}/v1"\nstream_idle_timeout_ms = 6000\nstream_max_retries = 0'
        (tmp_path / "codex").mkdir()
        config = recipe.replace('http://127.0.0.1:8000/v1"', provider) + "daemon_auto_start = false\n"
        (tmp_path / "codex" / "config.toml").write_text(config)
        options, env = ("exec", "--strict-config", "--skip-git-repo-check"), {"CODEX_HOME": str(tmp_path / "codex")}
        first = agent.run(*options, "--json", "What does note.txt say?", env=env)
        assert NOTE in first and "It names a number." in first
        assert "You are welcome." in agent.run(*options, "resume", "--last", "Thank you.", env=env)
        assert_three_requests_each_reused_the_last(server)
        assert "does not support" not in server.log
