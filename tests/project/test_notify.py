"""K3_NOTIFY, against a server of our own on loopback. A minute counts as no time here, except where a test says so."""

import http.server
import os
import re
import socket
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import deltafin
import support
import warm
from batchkit import ENDLESS_ROW, begin, begin_raw, tokens_of_rows, when
from deltafin import notify
from deltafin.answers.store import Store
from deltafin.errors import DeltafinError
from deltafin.protocol.responses_output import KeptAnswer
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept.service import ResponseService
from deltafin.settings import Settings
from responseskit import RESPONSES
from runkit import Terminal, builtin_layers  # noqa: F401
from serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, Server, user
from support import MINI, assert_refused, run_script, wait_for

TOPIC, SECRET = "topic-7f3a", "My PIN is 4821"
ANSWER, BATCH = "an answer finished (2 tokens)", "a batch finished (3 rows answered, 0 failed)"
ASK = ("--model", MINI, "--prompt", SECRET, "--max-new", 2)


class Inbox(http.server.ThreadingHTTPServer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.posts.append((self.path, self.rfile.read(int(self.headers["content-length"])).decode()))
            self.server.may_answer.wait(120)
            self.send_response(self.server.status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url, self.posts, self.status = f"http://127.0.0.1:{self.server_port}/{TOPIC}", [], 200
        self.may_answer = threading.Event()
        self.may_answer.set()

    def lines(self):
        """Without what varies. All the rest is compared, so no line can hold a user's text."""
        assert {path for path, _ in self.posts} <= {f"/{TOPIC}"}
        return sorted(re.sub(r"^Deltafin: |(?<=_)[0-9a-f]{10,11}| after [0-9.]+ s|\.$", "", t) for _, t in self.posts)


@pytest.fixture
def inbox(monkeypatch):
    with Inbox() as inbox:
        threading.Thread(target=inbox.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("K3_NOTIFY", inbox.url)
        yield inbox
        inbox.may_answer.set()
        inbox.shutdown()


def hasty(verb, *words, stdin="", **seconds):
    command = [*support.hasty_command(verb, notify__LONG_S=0, **seconds), *map(str, words)]
    return warm.run(command, stdin, env=os.environ | {"PYTHONPATH": str(support.TOOLS)})


def batch_py(tmp_path):
    (tmp_path / "secret.txt").write_text(f"{SECRET}\nb\nc\n")
    return hasty("batch", tmp_path / "secret.txt", "--model", MINI, "--max-new", 2, "--output", tmp_path / "out.jsonl")


def test_only_work_of_over_a_minute_is_posted_and_only_if_there_is_a_url(inbox):
    for settings, seconds in ((Settings.from_env(), 50), (Settings.from_env({}), 300), (Settings.from_env(), 300)):
        notice = notify.Notice(settings, "an answer", time.time() - seconds)
        notice.post(True)
        notice.post(False)
    notify._wait_for_lines()
    assert inbox.posts == [(f"/{TOPIC}", "Deltafin: an answer failed after 5 min.")]


def test_work_that_is_resumed_is_timed_from_then(inbox):
    settings, dispatcher = Settings.from_env({"K3_STATE_GB": "0", "K3_NOTIFY": inbox.url}), Dispatcher(1)
    dispatcher.loaded = SimpleNamespace(settings=settings)
    kept = ResponseService(Store.of(settings), dispatcher, settings)
    for name in ("stopped", "running"):
        kept.store.add(KeptAnswer(name, "m", "model", 0, int(time.time()) - 300, 1), {"input": []})
    kept.stop("stopped")
    for name in ("stopped", "running"):
        kept.resume(name)
        kept.background.fail(name, "A fault.")
    kept.store.database.close()
    notify._wait_for_lines()
    assert [line.partition(" after")[0] for _, line in inbox.posts] == ["Deltafin: the answer running failed"]


def test_a_command_posts_before_it_exits_and_a_batch_posts_once(inbox, tmp_path):
    assert hasty("run", *ASK).returncode == 0 and inbox.lines() == [ANSWER]
    assert batch_py(tmp_path).returncode == 0 and inbox.lines() == [BATCH, ANSWER]


@pytest.mark.slow
def test_python_posts_for_a_reply_that_ends_and_not_for_one_that_is_closed(inbox, monkeypatch):
    monkeypatch.setattr(notify, "LONG_S", 0)
    inbox.may_answer.clear()  # which holds nothing up
    with deltafin.load(MINI) as model:
        next(unwanted := model.complete(SECRET, max_new=100))
        unwanted.close()
        model.complete(SECRET, max_new=2).wait()
        model.score([SECRET, "Another text"])
    inbox.may_answer.set()
    notify._wait_for_lines()
    assert inbox.lines() == ["a scoring finished", ANSWER]


@pytest.mark.slow
def test_a_failure_to_post_is_a_warning_without_the_url(inbox):
    inbox.status = 403
    refused = hasty("run", *ASK)
    inbox.may_answer.clear()
    silent = hasty("run", *ASK, notify__EXIT_WAIT_S=0.2)
    for result, words in ((refused, "answered 403"), (silent, "has not answered")):
        assert result.returncode == 0 and result.stdout and re.search(f"warning: .*{words}", result.stderr)
        assert TOPIC not in result.stderr and "Traceback" not in result.stderr


def test_config_keeps_the_url_secret_and_sends_a_test(inbox, monkeypatch):
    monkeypatch.delenv("K3_NOTIFY")
    assert_refused(run_script("config.py", "notify"), "K3_NOTIFY is not set")
    assert_refused(refused := run_script("config.py", "notify", env={"K3_NOTIFY": TOPIC}), "K3_NOTIFY is not valid")
    results = [run_script("config.py", "set", "K3_NOTIFY", stdin=inbox.url), run_script("config.py", "notify")]
    results.append(run_script("config.py"))
    assert [each.returncode for each in results] == [0] * 3 and inbox.lines() == ["this is a test"]
    assert not any(TOPIC in each.stdout + each.stderr for each in (refused, *results))
    assert Settings.from_env({"K3_NOTIFY": "ntfy.sh/a"}).notify == "https://ntfy.sh/a"
    inbox.status = 301
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed, tls = f"http://127.0.0.1:{unused.getsockname()[1]}/{TOPIC}", inbox.url.replace("http", "https")
        for url, words in ((inbox.url, "answered 301"), (closed, "cannot be reached"), (tls, "no secure connection")):
            with pytest.raises(DeltafinError, match=words) as caught:
                notify.send(url, "A line")
            assert TOPIC not in str(caught.value)


@pytest.mark.slow
def test_every_way_into_a_server_posts_once_and_what_is_stopped_does_not(inbox, tmp_path):
    code = (
        f"import sys, pathlib; sys.path.append({str(support.REPO / 'tests')!r}); import brakes, deltafin.notify\n"
        f"deltafin.notify.LONG_S = 0; brakes.serve(pathlib.Path({str(tmp_path)!r}))"
    )
    env = {"PYTHONPATH": str(support.TOOLS), "K3_SERVER_MAX_TOKENS": "2"}
    brief, expected = {"max_tokens": 2}, []

    def posted(*lines):
        expected.extend(lines)
        wait_for(lambda: len(inbox.posts) >= len(expected))
        assert inbox.lines() == sorted(expected)

    with Server(tmp_path, "--model", MINI, env=env, program=[sys.executable, "-c", code]) as server:
        server.ready().ask(COMPLETIONS, prompt=SECRET)
        server.ask(RESPONSES, input=SECRET)
        for path in (CHAT, MESSAGES):
            server.ask(path, messages=user(SECRET), **brief)
        posted(*[ANSWER] * 4)
        server.ask(RESPONSES, input=SECRET, background=True)
        server.ask("/page/turns", id="a" * 16, text=SECRET, settings={"temperature": 0})
        posted(*["the answer resp_ finished (2 tokens)"] * 2)
        rows = {SECRET: {"messages": user(SECRET)}, "b": {"messages": user("b")}, "bad": {"messages": SECRET}}
        begin(server, rows, name=SECRET)
        posted("the batch batch_ finished (2 rows answered, 1 failed)")
        for result in (hasty("run", *ASK), batch_py(tmp_path)):
            assert "Using the server" in result.stderr
        posted(ANSWER, BATCH)

        for ask, line in (
            (lambda: server.post(COMPLETIONS, {"prompt": "Another"}), "an answer failed (0 tokens)"),
            (lambda: server.ask(RESPONSES, input="Another", background=True), "the answer resp_ failed (0 tokens)"),
            (lambda: begin_raw(server, {"a": {"prompt": "A"}}), "the batch batch_ failed (0 rows answered, 1 failed)"),
        ):
            (tmp_path / "fail").touch()
            ask()
            posted(line)
        assert server.stop() == 0 and inbox.lines() == sorted(expected) and TOPIC not in server.log

    with Server(
        tmp_path, "--model", MINI, env=env | {"K3_SERVER_MAX_TOKENS": "0"}, program=[sys.executable, "-c", code]
    ) as server:
        batch = begin_raw(server.ready(), {"endless": ENDLESS_ROW})
        wait_for(lambda: tokens_of_rows(server))
        assert server.client.batches.cancel(batch.id).status == when(server, batch).status == "cancelled"
        server.wait_until_idle()
        with server.abandoned(COMPLETIONS, ENDLESS):
            server.wait_until_running()
        assert server.stop() == 0 and inbox.lines() == sorted(expected)


@pytest.mark.slow
def test_the_terminal_chat_posts_for_each_reply_and_perplexity_once(inbox, tmp_path):
    (tmp_path / "text.txt").write_text(SECRET * 20)
    assert hasty("perplexity", tmp_path / "text.txt", "--model", MINI, "--window", 32).returncode == 0
    assert inbox.lines() == ["a perplexity run finished"]
    (script := tmp_path / "chat.py").write_text(f"import sys; sys.path[0] = {str(support.TOOLS)!r}\n")
    script.write_text(script.read_text() + support.hasty_command("chat", notify__LONG_S=0)[-1])
    with Terminal(script, "--model", MINI, "--max-new", 2) as terminal:
        for _ in range(2):
            terminal.type(f"{SECRET}\r")
            terminal.expect(r"\[2 new token.*\]")
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert inbox.lines() == ["a perplexity run finished", ANSWER, ANSWER]
