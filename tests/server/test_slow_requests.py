"""One request at a time, long waits, and clients that leave."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import CHAT, COMPLETIONS, ENDLESS, MODEL, NO_THINKING, assert_error, user

SHORT = {"prompt": [1, 2, 3], "max_tokens": 1}


def test_a_second_request_gets_429_while_health_and_models_answer(mini):
    with mini.abandoned(COMPLETIONS, ENDLESS):
        running = mini.wait_until_running(lambda running: running["new_tokens"] > 2)
        assert running["phase"] == "decode" and running["layers"] == 9 and running["seconds_per_token"] > 0
        refusal = mini.post(COMPLETIONS, SHORT)
        assert_error(refusal, 429, "--queue")
        assert int(refusal.headers["retry-after"]) >= 1 and "429: 1 running and 0 waiting" in mini.log
        assert_error(mini.post(COMPLETIONS, SHORT | {"n": 0}), 400, param="n")
        assert mini.client.models.list().data[0].id == MODEL
        assert mini.ask("/tokenize", prompt="a")["count"] == 1


def test_back_to_back_requests_never_get_429(mini):
    for _ in range(15):
        mini.client.completions.create(model=MODEL, **SHORT)
        stream = mini.client.completions.create(model=MODEL, **SHORT, stream=True)
        assert any(chunk.choices[0].finish_reason for chunk in stream)  # read no further than that


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_prefill_frees_the_slot_for_one_that_comes_at_once(mini, stream):
    long_prompt = [7 + stream] * 3000
    with mini.abandoned(COMPLETIONS, {"prompt": long_prompt, "stream": stream}):
        running = mini.wait_until_running(lambda running: running["layers"])
    assert running["phase"] == "prefill"
    assert mini.ask(COMPLETIONS, **SHORT)["usage"]["completion_tokens"] == 1
    assert f"{running['id'][:16]}: stopped for a client that left" in mini.log


def test_fifty_clients_at_once_each_get_the_answer_or_429(mini):
    request = {"messages": user("Hi"), "max_tokens": 8, **NO_THINKING}
    start = threading.Barrier(50)

    def ask(_):
        start.wait()
        return mini.post(CHAT, request)

    with ThreadPoolExecutor(50) as pool:
        responses = list(pool.map(ask, range(50)))
    expected = mini.ask(CHAT, **request)["choices"]
    assert {response.status_code for response in responses} == {200, 429}
    assert all(response.json()["choices"] == expected for response in responses if response.ok)


def test_a_whole_reply_gets_its_headers_and_keep_alives_first(mini):
    with mini.abandoned(COMPLETIONS, ENDLESS) as connection:
        response = connection.getresponse()
        assert (response.status, response.read(3)) == (200, b"   ")


@pytest.mark.slow
def test_the_sdk_with_a_short_timeout_gets_a_long_generation_from_one_request(mini):
    client = mini.client.with_options(timeout=1, max_retries=2)
    for tokens in (250, 1000, 4000, 16000):
        started = time.monotonic()
        raw = client.completions.with_raw_response.create(model=MODEL, **ENDLESS | {"max_tokens": tokens})
        assert raw.retries_taken == 0 and raw.parse().usage.completion_tokens == tokens
        if time.monotonic() - started > 4:
            return
    pytest.fail("no generation outlasted the timeout")


@pytest.mark.slow
def test_memory_is_level_over_500_requests(mini):
    def resident_after(numbers):
        for number in numbers:
            request = {
                "messages": user(f"Question {number}"),
                "max_tokens": 3,
                "stream": number % 2 == 0,
                **NO_THINKING,
            }
            if number % 5 == 0:
                request["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"const": number}}}
            assert mini.post(CHAT, request).ok
        return mini.health()["resident_bytes"]

    warm = resident_after(range(100))
    assert resident_after(range(100, 600)) - warm < 16 * 2**20
