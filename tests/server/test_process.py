"""Flags, start-up, failures and stopping: each needs a server of its own."""

import contextlib
import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import requests

import installing
import support
from chatting import PageServer
from deltafin.text.tokenizer import Tokenizer
from serving import CHAT, COMPLETIONS, ENDLESS, MESSAGES, MODEL, NO_STOP, HastyServer, Server, assert_error, user
from support import wait_for

LONG = {"prompt": [[n % 500, n // 500] for n in range(2000)]}  # whatever the ceiling on each reply


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--port", "70000"], ["--port", "65535"]),
        (["--queue", "-1"], ["--queue"]),
        (["--api-key", ""], ["--api-key"]),
        (["--allow-origin", "*"], ["--allow-origin"]),
        (["--host", "0.0.0.0", "--port", "0"], ["K3_API_KEY"]),
        (["--port", "0", "--model", "no such folder"], ["no such folder"]),
    ],
)
def test_a_bad_start_is_one_sentence(arguments, words):
    support.assert_refused(support.run_script("serve_openai.py", *arguments), *words)


def test_a_port_in_use_is_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        support.assert_refused(support.run_script("serve_openai.py", "--demo", "--port", port), port, "in use")


def test_while_loading_health_is_503_with_progress_and_a_signal_stops_it(tmp_path):
    model = shutil.copytree(support.MINI, tmp_path / "model")
    (model / "tiktoken.model").unlink()
    os.mkfifo(model / "tiktoken.model")  # reading it blocks, as a slow drive would
    with Server(tmp_path, "--model", model) as server:
        wait_for(lambda: server.health()["progress"] == "opening the weights and the tokenizer")
        assert requests.get(f"{server.url}/health").status_code == 503
        assert server.client.models.list().data[0].id == MODEL
        assert_error(server.post(CHAT, {"messages": user("Hi")}), 503, "loading")
        assert server.stop(signal.SIGINT) == 0
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    flags = ["--greedy", "--parallel", 1, "--queue", 50, "--api-key", "none", "--allow-host", "Studio.local:8000"]
    flags += ["--allow-origin", "https://chat.example/", "--think-tokens", 2, "--model", support.MINI]
    with HastyServer(tmp_path_factory.mktemp("flagged"), *flags, env={"K3_SERVER_MAX_TOKENS": "5"}) as server:
        yield server.ready()


def test_start_up_prints_its_choices_and_the_url(flagged):
    for words in ("greedy whatever", "at most 5 tokens", "up to 50 requests", "key required", f"at {flagged.url}/v1"):
        assert words in flagged.log


def test_the_key_is_required_everywhere_but_health(flagged):
    for authorization in (None, "Bearer other", "Bearer é", "Basic none", "none"):
        assert_error(flagged.post("/tokenize", {"prompt": "a"}, authorization=authorization), 401, "--api-key")
    assert requests.get(f"{flagged.url}/v1/models").status_code == 401
    assert flagged.health()["status"] == "ok"


def test_with_no_key_only_the_token_opens_the_conversations_and_the_list(demo):
    asks = [("GET", "/v1/responses"), ("GET", "/v1/responses%0A"), ("POST", "/page/sync"), ("GET", "/page/files/a")]
    for method, path in asks:
        for wrong in ({}, {"authorization": "Bearer none"}, {"cookie": f"token={demo.token}"}):
            assert_error(requests.request(method, demo.url + path, headers=wrong), 401, "k3-meta/server-token")
        allowed = requests.request(method, demo.url + path, headers=demo.authorization)
        assert allowed.status_code in (200, 404) and not allowed.cookies
    for path in ("/", "/page/static/main.js", "/health", "/v1/models"):
        assert (response := requests.get(demo.url + path)).ok and demo.token not in response.text


def test_the_key_may_come_as_x_api_key(flagged):
    assert flagged.post("/tokenize", {"prompt": "a"}, **{"x-api-key": "none", "authorization": "Bearer other"}).ok
    refusal = flagged.post(MESSAGES, {}, **{"x-api-key": "other"})
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (401, "authentication_error")


def test_think_tokens_is_a_ceiling_on_every_request(flagged):
    def reasoning_tokens(budget):
        body = {"messages": user("Hi"), "reasoning": {"max_tokens": budget}}
        return flagged.post(CHAT, body, authorization="Bearer none").json()["usage"]["completion_tokens_details"]

    assert [reasoning_tokens(budget)["reasoning_tokens"] for budget in (None, 99, 1)] == [2, 2, 1]
    assert "reasoning of at most 2 tokens" in flagged.log


def test_a_stream_that_waits_gets_events_of_its_api_and_then_its_reply(flagged):
    client = anthropic.Anthropic(base_url=flagged.url, api_key="none", max_retries=0)
    with client, flagged.abandoned(COMPLETIONS, LONG, authorization="Bearer none") as first:
        flagged.wait_until_running()
        chunks = flagged.client.chat.completions.create(model=MODEL, messages=user("Hi"), stream=True)
        with client.messages.stream(model=MODEL, messages=user("Hi"), max_tokens=9) as events:
            assert next(events).type == "message_start" and next(chunks).choices[0].delta.role == "assistant"
            assert flagged.health()["waiting"] == 2
            first.close()
            assert events.get_final_message().usage.output_tokens == 5
    assert list(chunks)[-1].choices[0].finish_reason == "length"


def test_the_allow_flags_admit_what_they_name(flagged):
    headers = {"host": "studio.local:9", "origin": "https://chat.example", "authorization": "Bearer none"}
    assert flagged.post("/tokenize", {"prompt": "a"}, **headers).ok
    assert flagged.post("/tokenize", {"prompt": "a"}, **headers | {"origin": "http://chat.example"}).status_code == 403


def test_greedy_ignores_sampling_and_the_ceiling_is_hard(flagged):
    golden = support.golden_prompts()["len5"]
    sampling = {"temperature": 9, "top_p": 0.5, "seed": 1, "presence_penalty": -2, "logit_bias": {"97": 100}}
    reply = flagged.client.completions.create(model=MODEL, prompt=golden["ids"], max_tokens=99, **sampling)
    assert reply.choices[0].text == Tokenizer.load(support.MINI).decode(golden["greedy"][:5])
    reply = flagged.client.chat.completions.create(model=MODEL, messages=user("Hi"))
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")


@pytest.mark.slow
def test_fifty_clients_wait_their_turn_for_longer_than_their_timeout(flagged):
    timeout_s = 2
    client = flagged.client.with_options(timeout=timeout_s)

    def ask(number):
        reply = client.completions.create(
            model=MODEL, prompt=f"{number}", echo=True, max_tokens=0, stream=number % 2 == 0
        )
        return "".join(part.choices[0].text for part in ([reply] if number % 2 else reply))

    with (
        ThreadPoolExecutor(50) as pool,
        flagged.abandoned(COMPLETIONS, LONG, authorization="Bearer none") as first,
    ):
        flagged.wait_until_running()
        with flagged.abandoned(COMPLETIONS, LONG, authorization="Bearer none"):
            wait_for(lambda: flagged.health()["waiting"] == 1)
        wait_for(lambda: flagged.health()["waiting"] == 0)
        answers = pool.map(ask, range(50))
        wait_for(lambda: flagged.health()["waiting"] == 50)
        with pytest.raises(openai.RateLimitError, match="a longer --queue"):
            ask(51)
        time.sleep(timeout_s + 0.5)
        first.close()
        assert list(answers) == [str(number) for number in range(50)]


def test_an_engine_error_reaches_the_client_once_and_the_server_lives_on(tmp_path):
    model = shutil.copytree(support.MINI, tmp_path / "model")
    shard = model / "model-00005-of-000012.safetensors"
    shard.chmod(0o600)
    intact = shard.read_bytes()
    env = {"K3_PIN_LAYERS": "0", "K3_STATE_GB": "0"}
    with Server(tmp_path, "--model", model, env=env) as server, ThreadPoolExecutor(1) as pool:
        client = server.ready().client.with_options(max_retries=2, timeout=8)

        def ask(stream, **fields):
            return list(client.completions.create(model=MODEL, stream=stream, **ENDLESS | fields))

        for stream, raised in ((True, openai.APIError), (False, openai.APIConnectionError)):
            # A client that says it is impatient gets the status line after a quarter of a second, as a stream does.
            asking = pool.submit(ask, stream, prompt=[5 + stream], extra_headers={"x-stainless-read-timeout": "1"})
            server.wait_until_running(lambda running: running["seconds"] > 0.6)
            shard.write_bytes(b"")
            assert type(asking.exception()) is raised
            shard.write_bytes(intact)
        shard.write_bytes(b"")
        with pytest.raises(openai.InternalServerError, match=shard.name):
            ask(False, prompt=[9])
        shard.write_bytes(intact)
        assert server.ask(COMPLETIONS, prompt=[9], max_tokens=2, logit_bias=NO_STOP)["usage"]["completion_tokens"] == 2
        assert server.log.count(": failed after") == 3 and "Traceback" not in server.log


def test_closing_the_terminal_saves_a_prefill_though_the_signal_comes_twice(tmp_path):
    with PageServer(tmp_path, "--demo") as server:
        server.ready().hold_after(1)
        with server.abandoned(COMPLETIONS, {"prompt": "The moons of Saturn"}):
            server.wait_until_running(lambda running: running["layer"])
            for _ in range(2):
                server.process.send_signal(signal.SIGHUP)
                time.sleep(0.1)
            server.release()
            assert server.process.wait(120) == 0
        assert server.log.endswith("Stopped.\n") and list(server.root.glob("k3-state/*.state"))


def test_a_streaming_install_warns_and_sigint_tells_every_client(tmp_path):
    with contextlib.closing(installing.Hub()) as hub:
        installing.install("stream", K3_HF_HOST=hub.url)
        with Server(tmp_path, "--queue", 1, env={"K3_HF_HOST": hub.url}) as server:
            assert "warning: this is a streaming install" in server.ready().log
            assert_sigint_stops_it_cleanly(server)


def assert_sigint_stops_it_cleanly(server):
    streams = [server.client.completions.create(model=MODEL, **ENDLESS, stream=True) for _ in range(2)]
    assert server.stop(signal.SIGINT) == 0
    for stream in streams:
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
    assert server.log.endswith("Stopped.\n") and "Traceback" not in server.log
