"""K3_RAM_GB caps a real server's peak resident memory, with its children's, whatever its clients ask."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from batchkit import begin_raw, bodies, upload
from deltafin.text.parts import to_data_url
from serving import CHAT, COMPLETIONS, Server, assert_error, together, user
from visionkit import copy_mini_vision, encoded, noise

pytestmark = pytest.mark.slow

RAM_GB = 0.6
SCORED = {"prompt": [5 + n % 500 for n in range(1000)], "echo": True, "logprobs": 20, "max_tokens": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"K3_RAM_GB": str(RAM_GB), "K3_STATE_GB": "0", "K3_IMAGE_TOKENS": "4"}
    model = copy_mini_vision(tmp_path_factory.mktemp("model"))
    with Server(tmp_path_factory.mktemp("capped"), "--model", model, env=env) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(autouse=True)
def within_the_cap(server):
    process, over, sizes = psutil.Process(server.process.pid), threading.Event(), []

    def watch():
        while not over.wait(0.02):
            with contextlib.suppress(psutil.Error):
                own = process.memory_info().rss
                children = [child for child in process.children() if child.cmdline() != process.cmdline()]
                sizes.append(own + sum(child.memory_info().rss for child in children))

    (watcher := threading.Thread(target=watch)).start()
    yield
    over.set()
    watcher.join()
    assert max(sizes, default=0) <= RAM_GB * 2**30


def photo(seed):
    """A PNG of 4 MB."""
    return to_data_url(encoded(noise(1150, 1150, seed=seed), compress_level=0))


def test_scores_that_can_never_fit_are_refused_before_any_work(server):
    assert_error(server.post(COMPLETIONS, SCORED | {"n": 128}), 413, "log-probabilities", "K3_RAM_GB")
    chat = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 1000}
    assert_error(server.post(CHAT, chat), 413, "K3_RAM_GB")
    assert not server.health()["busy"]


def test_replies_that_wait_for_slow_clients_count_and_small_requests_pass_them(server):
    needed, most = map(float, re.findall(r"([0-9.]+) MiB", server.post(COMPLETIONS, SCORED | {"n": 64}).text))
    slow_n, later_n = (int(share * 64 * most / needed) for share in (0.4, 0.9))
    with server.abandoned(COMPLETIONS, SCORED | {"n": slow_n}) as slow:
        server.wait_until_running()
        server.wait_until_idle()
        with ThreadPoolExecutor(1) as pool:
            later = pool.submit(server.post, COMPLETIONS, SCORED | {"n": later_n})
            assert server.ask(COMPLETIONS, prompt=[1, 2], max_tokens=1)["choices"] and not later.done()
        assert_error(later.result(), 429, "K3_RAM_GB")
        assert len(json.load(slow.getresponse())["choices"]) == slow_n


def test_a_body_that_can_never_fit_is_refused(server):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000_000}}]
    body = json.dumps({"messages": user(picture)}).encode()
    in_chunks = (body[start : start + 2**20] for start in range(0, len(body), 2**20))
    for data in (body, in_chunks, {"messages": user("word " * 3_000_000)}):
        assert_error(server.post(CHAT, data), 413, "K3_RAM_GB")
    assert_error(server.post(COMPLETIONS, {"prompt": [300] * 3_000_000}), 413, "K3_RAM_GB")


def test_large_bodies_take_turns(server):
    def ask(seed):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        return server.ask(CHAT, messages=user(parts), max_tokens=1, seed=seed)["choices"]

    url = photo(0)
    assert all(together(ask, range(12)))


def test_an_agents_history_is_read(server):
    turns = [{"role": role, "content": "def f(x): return [x]\n" * 100} for role in ("user", "assistant") * 200]
    assert server.ask("/tokenize", messages=[*turns, *user("Go on.")])["count"] > 200_000


def test_uploads_and_batches_count(server):
    def post(size):
        return requests.post(f"{server.url}/v1/files", files={"file": ("a", bytes(size))})

    assert_error(post(150_000_000), 413, "K3_RAM_GB")
    responses = together(post, [4_000_000] * 24)
    assert {each.status_code for each in responses} == {200, 507}
    for response in responses:
        if response.ok:
            assert len(server.client.files.content(response.json()["id"]).read()) == 4_000_000
            server.client.files.delete(response.json()["id"])
    tiny_rows = upload(server, b"a\n" * 2_000_000)
    refused = server.post("/v1/batches", {"input_file_id": tiny_rows.id, "endpoint": CHAT})
    assert_error(refused, 413, "K3_RAM_GB", param="input_file_id")
    server.client.files.delete(tiny_rows.id)
    batch = begin_raw(server, {"too large": SCORED | {"n": 128}, "small": {"prompt": [1, 2], "max_tokens": 1}})
    assert list(bodies(server, batch)) == ["small"]


def test_stored_answers_with_pictures_count(server):
    for seed in range(80):
        content = [{"type": "input_image", "image_url": photo(seed)}]
        response = server.post("/v1/responses", {"input": user(content), "max_output_tokens": 1})
        if response.status_code != 200:
            assert response.status_code == 507 and "K3_RAM_GB" in response.text, response.text
            break
    assert seed > 4 and requests.get(f"{server.url}/v1/responses", headers=server.authorization).ok
    assert server.ask(COMPLETIONS, prompt=[1, 2], max_tokens=1)["choices"]
