"""`deltafin answers`, and the leaving of a question, with a real server and without one."""

import json
import signal
import subprocess

import pytest

import warm
from deltafin.client import find_servers
from deltafin.commands import answers
from deltafin.errors import DeltafinError
from deltafin.settings import Settings
from deltafin.text.attachments import AttachedFile, user_message
from runkit import builtin_layers, run_here  # noqa: F401
from serving import CHAT, Server, user
from support import REPO, assert_refused, run_script, script_command

ONLY_ONE_LETTER = {"97": 100}  # a reply that never ends, and whose every token shows
ENDLESS = {"input": "Go\n on \x1b[2J", "background": True, "max_output_tokens": 10**6, "logit_bias": ONLY_ONE_LETTER}
OPTIONS = {"think_tokens": 4, "max_new": 30, "temperature": 0.9, "top_p": 0.9, "seed": 7}
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    *user("Look up."),
    {"role": "assistant", "reasoning_content": "I will.", "content": "Yes.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "blue"},
    {"role": "assistant", "content": "It is blue."},
    user_message([AttachedFile.read(REPO / "tests/data/mini-vision/pictures/photo.jpg"), "What is this?"]),
]


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path, "--demo", "--api-key", "key", "--reasoning-effort", "none") as server:
        yield server.ready()


def own():
    return find_servers(Settings.load())[0]


def test_a_question_that_is_left_gets_the_reply_of_the_same_chat_and_is_read_with_and_without_a_server(
    server, tmp_path
):
    (history := tmp_path / "history.json").write_text(json.dumps(HISTORY))
    words = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    left = run_script("kimi_run.py", "--demo", "--background", "--messages", history, *words, env={"K3_EFFORT": "low"})
    assert left.returncode == 0 and f"follow {(answer_id := left.stdout.strip())}" in left.stderr
    followed = run_script("answers.py", "follow")
    fields = {name.replace("max_new", "max_tokens"): value for name, value in OPTIONS.items()}
    chat = own().call("POST", CHAT, {"messages": HISTORY, "reasoning_effort": "low", **fields})
    reply = chat["choices"][0]["message"]
    assert reply["content"] and followed.returncode == 0 and followed.stdout.strip() == reply["content"].strip()
    assert reply["reasoning_content"] in followed.stderr

    history.write_text(json.dumps([{"role": "user", "name": "Ann", "content": "Hi"}]))
    with pytest.raises(DeltafinError, match="speakers' names"):  # which a kept answer would drop
        run_here("--demo", "--background", "--messages", history)

    commands = (["list"], ["show", answer_id[:12]], ["show", answer_id, "--json"])
    listed, shown, whole = served = [run_script("answers.py", *words).stdout for words in commands]
    assert listed.startswith(answer_id) and listed.endswith("[picture] What is this?\n") and shown == followed.stdout
    assert json.loads(whole)["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]
    server.stop()
    assert [run_script("answers.py", *words).stdout for words in commands] == served


@pytest.mark.slow
def test_following_ends_with_ctrl_c_a_cancellation_or_the_server_and_only_cancelling_stops_the_answer(server):
    answer_id = own().call("POST", "/v1/responses", ENDLESS | {"reasoning": {"effort": "none"}})["id"]

    def follow_until(event):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with warm.start(script_command("answers.py", "follow", answer_id), **pipes) as follower:
            assert follower.stdout.read(1)
            event(follower)
            return follower.communicate()[1], follower.returncode

    log, status = follow_until(lambda follower: follower.send_signal(signal.SIGINT))
    assert status == 130 and "goes on" in log
    log, status = follow_until(lambda _: run_script("answers.py", "cancel", answer_id))
    assert status == 1 and "cancelled" in log
    assert run_script("answers.py", "resume", answer_id).returncode == 0
    log, status = follow_until(lambda _: server.stop())
    assert status == 1 and "goes on when it is back" in log

    listed, followed = run_script("answers.py"), run_script("answers.py", "follow")
    assert listed.stdout.endswith("Go on \\x1b[2J\n") and "No server is running" in listed.stderr
    assert followed.returncode == 1 and followed.stdout and "No server is running" in followed.stderr
    assert_refused(run_script("answers.py", "cancel", "../health"), "No kept answer")
    assert json.loads(run_script("answers.py", "cancel", answer_id, "--json").stdout)["status"] == "cancelled"


def test_an_empty_root_has_no_answers_and_stays_empty(root):
    listed = run_script("answers.py")
    assert (listed.returncode, listed.stdout) == (0, "") and "No answers are kept" in listed.stderr
    assert_refused(run_script("answers.py", "show"), "No answers are kept")
    assert_refused(run_script("answers.py", "cancel"), "needs an answer's id")
    assert not root.exists()


def test_a_batchs_errors_cannot_drive_the_terminal():
    errors = {"data": [{"line": 2, "message": "Unknown \x1b[2J"}]}
    assert answers._problems({"errors": errors}) == "Line 2: Unknown \\x1b[2J"


def test_a_damaged_database_is_named(root):
    (root / "k3-answers").mkdir(parents=True)
    (root / "k3-answers" / "answers.sqlite").write_bytes(b"not a database" * 100)
    assert_refused(run_script("answers.py"), "answers.sqlite is damaged")
