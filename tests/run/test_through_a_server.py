"""kimi_run.py, the terminal chat and batches give through a running server what they give alone."""

import argparse
import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
from dataclasses import replace

import pytest
import requests

import support
import warm
from chatting import COLOUR, MOONS, SATURN, PageServer, plain
from deltafin import remote
from deltafin.batch.results import Results
from deltafin.client import find_servers, listen_for_commands, service_file
from deltafin.commands import batch
from deltafin.errors import DeltafinError
from deltafin.protocol import relay
from deltafin.settings import Settings
from runkit import PATIENCE_S, Terminal, run_here
from serving import CHAT, COMPLETIONS, MESSAGES, Server, assert_error, user

USING, OWN_ENGINE = "Using the server", "Memory:"
QUESTION = ("--demo", "--chat", "--prompt", SATURN)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """With a key, a short queue, and defaults that must not reach a command's prompt."""
    options = ("--demo", "--parallel", 2, "--queue", 0, "--reasoning-effort", "none")
    with PageServer(tmp_path_factory.mktemp("shared"), *options, key="secret", env={"K3_IMAGE_TOKENS": "1"}) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared_server, monkeypatch):
    monkeypatch.setenv("DELTAFIN_ROOT", str(shared_server.root))
    monkeypatch.setenv("HOME", shared_server.home)
    yield shared_server
    shared_server.release()
    shared_server.wait_until_idle()


@pytest.fixture
def alone(root):
    """Calls a function on a root that has no server."""

    def call(function, *words):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DELTAFIN_ROOT", str(root.with_name("alone")))
            return function(*words)

    return call


@contextlib.contextmanager
def started(program, *words):
    """`program` is a script's name or a whole command."""
    command = [*(support.script_command(program) if isinstance(program, str) else program), *map(str, words)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with warm.start(command, env=os.environ | {"PYTHONPATH": str(support.TOOLS)}, text=True, **streams) as run:
        try:
            yield run
        finally:
            run.kill()


def read_until(stream, words):
    while words not in (line := stream.readline()):
        assert line, f"it never said {words!r}"


def batch_here(*words):
    parser = argparse.ArgumentParser()
    batch.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert batch.run(parser.parse_args([*map(str, words), "--json"]), Settings.from_env()) == 0
    return json.loads(out.getvalue()), err.getvalue()


def results(path):
    """Without what differs from run to run."""
    text = re.sub(
        r'"(id|request_id)": "(?!batch)[^"]*"|"(created\w*|completed_at|cache\w*|input_tokens)": \d+',
        '"": 0',
        path.read_text(),
    )
    return sorted(text.splitlines())


def routes(root):
    lines = (root / "k3-meta" / "router_trace.jsonl").read_text().splitlines()
    return [json.loads(line) | {"run": None} for line in lines]


def test_a_run_has_the_same_result_and_trace_and_other_clients_leave_no_trace(server, alone, root):
    words = ("--demo", "--chat", "--prompt", "What is the capital of Peru?", "--max-new", 1, "--json")
    assert server.post(COMPLETIONS, {"prompt": "Once upon", "max_tokens": 2}, authorization="Bearer secret").ok
    served, own = run_here(*words), alone(run_here, *words)
    assert USING in served.stderr and OWN_ENGINE not in served.stderr and USING not in own.stderr
    first, second = json.loads(served.stdout), json.loads(own.stdout)
    assert first["stats"].keys() == second["stats"].keys() and first["stats"]["passes"] == second["stats"]["passes"]
    assert first | {"stats": None} == second | {"stats": None}
    assert routes(server.root) == routes(root.with_name("alone")) != []


def test_text_samples_budgets_and_pictures_are_the_same(server, alone, tmp_path):
    (picture := tmp_path / "red.png").write_bytes(plain("red", size=(64, 64)))
    sampled = (*QUESTION, "--temperature", 2.5, "--seed", 5, "--think-tokens", 3, "--max-new", 20)
    for words in (sampled, ("--demo", "--image", picture, "--prompt", COLOUR, "--max-new", 20)):
        served, own = run_here(*words), alone(run_here, *words)
        assert USING in served.stderr and served.stdout == own.stdout
        foreseen = json.loads(run_here(*words, "--dry-run", "--json").stdout)
        assert foreseen["server"] and foreseen["saved_tokens"] == foreseen["prompt_tokens"]
        assert re.findall("Thinking.*|seed 5", served.stderr) == re.findall("Thinking.*|seed 5", own.stderr) != []


@pytest.mark.slow
def test_pictures_beyond_the_limit_on_a_body_go_through_the_server_as_they_do_alone(tmp_path, alone):
    for colour in ("red", "blue"):
        (tmp_path / f"{colour}.png").write_bytes(plain(colour, size=(64, 64)))
    words = ("--demo", "--image", tmp_path / "red.png", "--image", tmp_path / "blue.png", "--prompt", COLOUR)
    program = support.hasty_command("serve", server__guards__MAX_BODY_BYTES=100)
    with Server(tmp_path, "--demo", env={"PYTHONPATH": str(support.TOOLS)}, program=program).ready() as server:
        assert_error(server.post(CHAT, {"messages": user(100 * "a")}), 413)
        assert json.loads(run_here(*words, "--dry-run", "--json").stdout)["server"]
        served = run_here(*words, "--max-new", 20)
    assert USING in served.stderr and served.stdout == alone(run_here, *words, "--max-new", 20).stdout


def test_a_batch_larger_than_the_queue_has_the_same_results(server, alone, tmp_path):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "boolean"}}}
    bodies = [
        (COMPLETIONS, {"prompt": "The capital of France is", "stop": "."}),
        (COMPLETIONS, {"prompt": ["One", "Two"], "n": 2, "temperature": 1, "seed": 3, "logit_bias": {"9": 5}}),
        (COMPLETIONS, {"prompt": "The moon", "echo": True, "logprobs": 2, "max_tokens": 0}),
        (CHAT, {"messages": user(SATURN), "reasoning_effort": "none", "response_format": schema}),
        (CHAT, {"messages": user(SATURN), "logprobs": True, "top_logprobs": 1}),
        (MESSAGES, {"messages": user("Hello")}),
    ]
    (rows := tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"url": u, "body": b}) for u, b in bodies))
    counts, said = batch_here(rows, "--demo", "--max-new", 4, "--output", tmp_path / "served.jsonl")
    alone(batch_here, rows, "--demo", "--max-new", 4, "--output", tmp_path / "own.jsonl")
    assert USING in said and counts["finished"] == len(bodies) and counts["passes"] > 0
    assert results(tmp_path / "served.jsonl") == results(tmp_path / "own.jsonl")


@pytest.mark.slow
def test_a_batch_is_as_wide_as_alone_and_leaves_a_place_for_a_question(tmp_path, alone):
    (rows := tmp_path / "in.txt").write_text("\n".join(f"{n}: {SATURN}" for n in range(66)))
    words = (rows, "--demo", "--max-new", 2, "--output")
    with PageServer(tmp_path, "--demo").ready() as server:
        wide, narrow = (batch_here(rows, "--demo", "--dry-run", *more)[0] for more in ([], ["--parallel", 2]))
        assert wide["server"] and wide["seconds"] < narrow["seconds"]
        server.hold_after(0)
        with started("batch.py", *words, tmp_path / "served.jsonl", "--json") as run:
            support.wait_for(lambda: len(server.health()["requests"]) == 64)
            assert server.health()["parallel"] == 65
            server.release()
            served = json.loads(run.communicate(timeout=PATIENCE_S)[0])
        assert server.health()["parallel"] == 8
    own, _ = alone(batch_here, *words, tmp_path / "own.jsonl")
    assert served["passes"] <= 3 * own["passes"]  # 8 at a time would take 18
    assert results(tmp_path / "served.jsonl") == results(tmp_path / "own.jsonl")


def test_ctrl_c_keeps_the_reply_and_the_same_command_carries_on(server):
    words = (*QUESTION, "--system", "Be brief.", "--temperature", 0.1, "--json")
    server.hold_after(4 * 3)
    with started("kimi_run.py", *words) as run:
        server.wait_until_running(lambda running: running["new_tokens"] >= 3)
        run.send_signal(signal.SIGINT)
        support.wait_for(lambda: not server.health()["requests"])
        server.release()
        out, err = run.communicate(timeout=PATIENCE_S)
    stopped = json.loads(out)
    assert (run.returncode, stopped["finish_reason"]) == (130, "interrupted") and "interrupted]" in err
    foreseen = json.loads(run_here(*words, "--dry-run").stdout)
    assert foreseen["server"] and foreseen["saved_reply_tokens"] == len(stopped["ids"]) >= 3
    assert foreseen["saved_tokens"] == foreseen["prompt_tokens"] == len(stopped["prompt_ids"])
    again = run_here(*words)
    assert f"{len(stopped['ids'])} tokens were saved" in again.stderr
    assert json.loads(again.stdout)["ids"][: len(stopped["ids"])] == stopped["ids"]
    assert re.search(r"seed \d+", err)[0] in again.stderr


def test_a_finished_reply_is_kept_until_the_command_has_written_it(server, tmp_path, monkeypatch):
    def refuse(*_):
        raise DeltafinError("The disk is full.")

    def saved():
        return json.loads(run_here(*options, "--prompt", "A long time ago", "--dry-run", "--json").stdout)

    (rows := tmp_path / "in.txt").write_text("A long time ago\n")
    options, output = ("--demo", "--max-new", 3, "--temperature", 2), ("--output", tmp_path / "out.jsonl")
    journals = set((state := server.root / "k3-state").glob("*.reply"))
    with monkeypatch.context() as patch, pytest.raises(DeltafinError, match="disk is full"):
        patch.setattr(Results, "add", refuse)
        batch_here(rows, *options, *output)
    support.wait_for(lambda: saved()["saved_reply_tokens"])
    counts, said = batch_here(rows, *options, *output)
    assert "tokens were saved" in said and (counts["finished"], counts["passes"]) == (1, 0)
    support.wait_for(lambda: set(state.glob("*.reply")) <= journals, timeout_s=20)


def test_a_busy_server_is_waited_for(server):
    server.hold_after(0)
    body, key = {"prompt": "Once", "max_tokens": 2, "n": 2}, {"authorization": "Bearer secret"}
    with server.abandoned(COMPLETIONS, body, **key):
        server.wait_until_running()
        with started(support.hasty_command("run", remote__BUSY_RETRY_S=0.2), "--demo", "--max-new", 2) as run:
            read_until(run.stderr, "busy with other requests")
            server.release()
            assert run.stdout.read().startswith(" Paris") and run.wait(PATIENCE_S) == 0


def test_the_terminal_chat_uses_it(server):
    with Terminal("chat.py", "--demo", "--reasoning-effort", "none") as terminal:
        assert OWN_ENGINE not in terminal.expect(USING)
        terminal.type(f"{SATURN}\r")
        assert MOONS in (shown := terminal.expect(r"new tokens")) and USING not in shown


@pytest.mark.parametrize(
    ("variables", "words", "reason"),
    [
        ({"K3_APPROX": "1"}, (), "K3_APPROX differs"),
        ({"K3_STATE_GB": "0"}, (), "K3_STATE_GB=0"),
        ({}, ("--save-logits", "logits.npy"), "--save-logits"),
        pytest.param(
            {"K3_MODELING": "moonshot"}, (), "builtin layers", marks=[support.needs_moonshot, pytest.mark.slow]
        ),
    ],
)
def test_other_tokens_or_an_option_start_an_engine_and_say_why(server, monkeypatch, tmp_path, variables, words, reason):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = run_here("--demo", "--max-new", 1, *words)
    assert re.search(f"Not using the server.*{reason}", run.stderr) and OWN_ENGINE in run.stderr
    assert run.stdout.startswith(" P")


def test_limits_and_versions_count_only_where_they_would_change_a_reply(server, monkeypatch):
    def said(*words, **changes):
        with monkeypatch.context() as patch:
            read = relay.Offer.read
            patch.setattr(relay.Offer, "read", lambda document: replace(read(document), **changes))
            return run_here(*QUESTION, "--dry-run", *words).stderr

    limits = relay.Limits(greedy=True, max_new=8, think_tokens=4)
    assert USING in said("--max-new", 8, "--think-tokens", 4, "--seed", 1, limits=limits, choices=["other"])
    assert "K3_SERVER_MAX_TOKENS" in said("--think-tokens", 4, limits=limits)
    assert "--think-tokens" in said("--max-new", 8, limits=limits)
    assert "--greedy" in said("--max-new", 8, "--think-tokens", 4, "--temperature", 1, limits=limits)
    assert "context of 256 tokens" in said(ram_gb=0.5, max_context=256)
    monkeypatch.setattr(relay, "source_digest", lambda: "newer")
    assert "another version" in said()


def test_the_default_effort_is_the_servers_only_for_its_own_clients(server):
    reply = server.client.with_options(api_key="secret").chat.completions.create(model="k3", messages=user(SATURN))
    assert (reply.choices[0].message.content, reply.usage.completion_tokens_details.reasoning_tokens) == (MOONS, 0)
    assert "effort none" in server.log and "Thinking" in run_here(*QUESTION, "--max-new", 2).stderr


def test_the_port_does_not_have_the_commands_routes(server):
    assert requests.get(server.url + relay.ABOUT, headers={"authorization": "Bearer secret"}).status_code == 404


def test_only_a_live_socket_of_this_root_in_a_private_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / ("long" * 30)))
    settings = Settings.from_env()
    (link := tmp_path / "link").symlink_to(settings.root)
    with listen_for_commands(settings) as [listener]:
        [found] = find_servers(replace(settings, root=link))
        assert found.pid == os.getpid() and listener.family == socket.AF_UNIX
        assert find_servers(replace(settings, root=tmp_path)) == []
        for kind in ("CACHE", "DATA", "CONFIG", "STATE"):
            monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / "elsewhere"))
        assert [server.path for server in find_servers(Settings.from_env())] == [found.path]
        found.path.parent.chmod(0o755)
        assert find_servers(settings) == []
        found.path.parent.chmod(0o700)
        listener.close()  # as a kill leaves it
        assert found.path.exists() and find_servers(settings) == []


def test_background_needs_a_server():
    with pytest.raises(DeltafinError, match="needs a server.*none is running"):
        run_here(*QUESTION, "--background")


def test_a_server_that_never_answers_is_passed_over(monkeypatch):
    monkeypatch.setattr(remote, "GREETING_S", 0.05)
    with listen_for_commands(Settings.from_env()):
        assert "it does not answer" in run_here("--demo", "--dry-run").stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_loading_server_is_waited_for_and_its_death_loses_nothing(tmp_path, alone, number):
    words = (*QUESTION, "--temperature", 1, "--seed", 7, "--max-new", 16, "--json")
    with PageServer(tmp_path, "--demo", loading=True) as server, started("kimi_run.py", *words) as run:
        read_until(run.stderr, "which is loading")
        assert "it is still loading" in run_here(*words, "--dry-run").stderr
        server.hold_after(4 * 3)
        (tmp_path / "brakes" / "loading").unlink()
        server.ready().wait_until_running(lambda running: running["new_tokens"] >= 3)
        server.process.send_signal(number)
        server.release()
        err, out = run.stderr.read(), run.stdout.read()
        assert run.wait(PATIENCE_S) == 0, err
    assert re.search(f"{USING}.*has stopped.*{OWN_ENGINE}.*tokens were saved", err, re.DOTALL)
    own = json.loads(alone(run_here, *words).stdout)
    assert json.loads(out) | {"stats": None} == own | {"stats": None}


@pytest.mark.slow
def test_a_batch_waits_for_the_service_to_start_the_next_server(tmp_path, alone):
    (rows := tmp_path / "in.txt").write_text("\n".join(f"{SATURN} ({n})" for n in range(12)))
    words = (rows, "--demo", "--chat", "--max-new", 12, "--output")
    (folder := tmp_path / "second").mkdir()
    service_file("server").parent.mkdir(parents=True)
    service_file("server").touch()
    with PageServer(tmp_path, "--demo", "--parallel", 3).ready() as first:
        first.hold_after(4 * 20)
        with started("batch.py", *words, output := tmp_path / "served.jsonl") as run:
            support.wait_for(lambda: output.exists() and output.stat().st_size)
            first.process.kill()
            read_until(run.stderr, "Waiting for the service")
            with PageServer(folder, "--demo", env={"DELTAFIN_ROOT": str(first.root)}) as second:
                err = run.stderr.read()
                run.wait(PATIENCE_S)
    assert run.returncode == 0 and f"process {second.process.pid}" in err and OWN_ENGINE not in err
    alone(batch_here, *words, tmp_path / "own.jsonl")
    assert results(output) == results(tmp_path / "own.jsonl")


@pytest.mark.slow
def test_a_batch_goes_on_after_ctrl_c_and_after_a_kill(server, tmp_path, alone):
    (rows := tmp_path / "in.txt").write_text("\n".join(f"{SATURN} [{n}]" for n in range(8)))
    words, output = (rows, "--demo", "--chat", "--max-new", 12, "--output"), tmp_path / "served.jsonl"
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        server.hold_after(4 * 8)
        with started("batch.py", *words, output) as run:
            server.wait_until_running(lambda running: running["new_tokens"] >= 2)
            run.send_signal(number)
            support.wait_for(lambda: not server.health()["requests"])
            server.release()
            assert run.wait(PATIENCE_S) == status
        server.wait_until_idle()
    counts, said = batch_here(*words, output)
    assert USING in said and "tokens were saved" in said and counts["remaining"] == 0
    alone(batch_here, *words, tmp_path / "own.jsonl")
    assert results(output) == results(tmp_path / "own.jsonl")


@pytest.mark.slow
def test_a_real_ceiling_on_the_server_cuts_no_reply_short(tmp_path):
    with PageServer(tmp_path, "--demo", env={"K3_SERVER_MAX_TOKENS": "3"}).ready():
        short, whole = (run_here(*QUESTION, *words) for words in (["--max-new", 3], []))
        with pytest.raises(DeltafinError, match="cannot use.*K3_SERVER_MAX_TOKENS"):
            run_here(*QUESTION, "--background")
    assert USING in short.stderr and "K3_SERVER_MAX_TOKENS" in whole.stderr and whole.stdout.strip() == MOONS
