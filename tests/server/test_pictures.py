"""Pictures through a real server, with OpenAI's and Anthropic's SDKs. Moonshot's goldens say what the answers are."""

import contextlib
import socket
import sqlite3

import anthropic
import pytest
import requests

from chatting import PageServer
from deltafin.answers import items
from deltafin.answers.store import MIGRATIONS
from deltafin.checkpoint.vision import PREPROCESSOR_NAME
from deltafin.protocol.body import MAX_TEXT_BYTES
from deltafin.text.parts import to_data_url
from picture_requests import CASES, as_chat, as_messages, as_responses, image_part
from responseskit import RESPONSES
from serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    MODEL,
    NO_STOP,
    NO_THINKING,
    HastyServer,
    Server,
    assert_error,
    together,
    user,
)
from support import slow, wait_for
from textkit import mini_tokenizer, parse
from visionkit import MINI_VISION, MOONSHOT, copy_mini_vision, data_url, picture_bytes

NEW = 12
FINGERPRINT = "k3 9 64 24 832"  # the mini model's


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_mini_vision(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("seeing"), "--model", model, env=MOONSHOT) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


def golden_text(name):
    return parse(mini_tokenizer(), CASES[name]["greedy"], thinking=False)[1]


def ended(server, answer_id):
    return wait_for(
        lambda: (r := server.client.responses.retrieve(answer_id)).status not in ("queued", "in_progress") and r
    )


@pytest.mark.parametrize("name", ["one", slow("twin"), "tool"])
def test_each_api_counts_and_answers_as_moonshots_code_does(server, claude, name):
    ids, text = CASES[name]["widened_ids"], golden_text(name)
    assert server.ask("/tokenize", **as_chat(name))["tokens"] == ids
    assert claude.messages.count_tokens(model=MODEL, **as_messages(name)).input_tokens == len(ids)
    assert server.client.responses.input_tokens.count(model=MODEL, **as_responses(name)).input_tokens == len(ids)

    messages = as_chat(name)["messages"]
    chat = server.client.chat.completions.create(model=MODEL, messages=messages, max_tokens=NEW, extra_body=NO_THINKING)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (text, len(ids))
    response = server.client.responses.create(model=MODEL, max_output_tokens=NEW, **as_responses(name))
    assert response.output_text == text
    with claude.messages.stream(model=MODEL, max_tokens=NEW, **as_messages(name)) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == text
    assert message.usage.cache_read_input_tokens > len(ids) - ids[::-1].index(mini_tokenizer().media_end) - 1


@pytest.mark.slow
def test_a_later_turn_has_the_pictures_of_the_kept_answer_before_it(server):
    """The two pictures have one size, so only their pixels tell the conversations apart."""
    options = {"model": MODEL, "max_output_tokens": NEW}

    def second_turn(name):
        request = as_responses(name)
        first = ended(server, server.client.responses.create(background=True, **request, **options).id)
        assert first.output_text == golden_text(name)
        (asked,) = server.client.responses.input_items.list(first.id).data
        assert asked.content[1].image_url == request["input"][0]["content"][1]["image_url"]
        second = server.client.responses.create(previous_response_id=first.id, **request | {"input": "So?"}, **options)
        whole = [*request["input"], {"role": "assistant", "content": first.output_text}, *user("So?")]
        assert second.output_text == server.client.responses.create(**request | {"input": whole}, **options).output_text
        return second.output_text

    one, twin = together(second_turn, ("one", "twin"))
    assert one != twin


def test_placeholders_in_a_raw_prompt_are_ordinary_tokens_and_get_no_pictures_state(server):
    def raw():
        return server.ask(COMPLETIONS, prompt=CASES["alpha"]["widened_ids"], max_tokens=NEW)["choices"][0]["text"]

    before = raw()
    seen = server.ask(CHAT, **as_chat("alpha"), max_tokens=NEW)["choices"][0]["message"]["content"]
    assert raw() == before != seen == golden_text("alpha")


def test_no_path_is_opened_and_no_url_is_fetched(server):
    path = MINI_VISION / "pictures" / "dot.png"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/dot.png"):
            chat = server.post(CHAT, as_chat("one", lambda _, url=url: url))
            assert_error(chat, 400, "fetches no URL", param="messages[0].content[1]")
            response = server.post(RESPONSES, as_responses("one", lambda _, url=url: url))
            assert_error(response, 400, "fetches no URL", param="input[0].content[1]")
            block = {"type": "image", "source": {"type": "url", "url": url}}
            assert "fetches no URL" in server.post(MESSAGES, {"messages": user([block])}).json()["error"]["message"]
            from_tools = server.ask("/tokenize", **as_chat("tool", lambda _, url=url: url))["tokens"]
            assert mini_tokenizer().decode(from_tools).count("[The tool returned an image") == 2
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("url", "words"),
    [
        (to_data_url(picture_bytes("odd.png")[:-40]), "damaged"),
        (to_data_url(b"%PDF-1.7"), "not a PNG"),
        ("data:image/png;base64,%%%", "base64"),
        ("data:image/png,raw", "base64"),
    ],
    ids=["cut", "pdf", "not base64", "not encoded"],
)
def test_a_bad_picture_is_refused_by_its_field_in_each_apis_shape(server, url, words):
    in_a_result = as_chat("tool", lambda name: url if name.endswith("dot.png") else data_url(name))
    assert_error(server.post(CHAT, in_a_result), 400, words, param="messages[2].content[0]")
    background = as_responses("one", lambda _: url) | {"background": True}
    assert_error(server.post(RESPONSES, background), 400, words, param="input[0].content[1]")
    refusal = server.post(MESSAGES, {"messages": user([{"type": "image", "source": {"type": "url", "url": url}}])})
    assert (refusal.status_code, refusal.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "messages[0].content[0]" in refusal.json()["error"]["message"]


def test_a_kept_answer_whose_only_pictures_are_notes_has_the_prompt_that_it_was_asked_with(server):
    request = as_responses("tool", lambda _: to_data_url(b"<svg/>")) | {"max_output_tokens": NEW, "logit_bias": NO_STOP}
    request["input"] += user("Go on.")
    whole, kept = (server.ask(RESPONSES, **request, background=background)["id"] for background in (False, True))
    assert ended(server, kept).output_text == ended(server, whole).output_text


def test_a_body_may_be_large_with_pictures_but_not_with_text(server):
    url = to_data_url(picture_bytes("photo.jpg") + bytes(MAX_TEXT_BYTES))
    large = server.ask("/tokenize", messages=user([image_part(url)]))
    assert large == server.ask("/tokenize", messages=user([image_part(data_url("photo.jpg"))]))
    assert "messages[0].content[0]` was shrunk from 139x95" in server.log
    assert_error(server.post(CHAT, {"messages": user(url)}), 413, "16 MiB beside its pictures")
    assert_error(server.post(COMPLETIONS, b'{"prompt":[' + b"1," * MAX_TEXT_BYTES + b"1]}"), 413, "16 MiB")


@pytest.mark.slow
def test_unfinished_answers_go_on_from_their_own_prompts_after_a_kill_and_a_change_of_settings(server, model, tmp_path):
    """One of them is in a store of version 1, from a release that showed a note for a tool's picture.

    The others wait while the second server cannot open the tower.
    """
    options, names = {"max_output_tokens": NEW, "logit_bias": NO_STOP, "background": True}, ("one", "twin", "two")
    store_version_1(tmp_path / "root" / "k3-answers" / "answers.sqlite", as_responses("tool") | options)
    with PageServer(tmp_path, "--model", model, "--parallel", 1, loading=True, env=MOONSHOT) as first:
        first.hold_after(0)
        (tmp_path / "brakes" / "loading").unlink()
        ids = [first.ready().ask(RESPONSES, **as_responses(name), **options)["id"] for name in names]
    aside = (copy_mini_vision(tmp_path / "model") / PREPROCESSOR_NAME).rename(tmp_path / "aside")
    with HastyServer(tmp_path, "--model", tmp_path / "model", env={"K3_IMAGE_TOKENS": "2"}) as second:
        retrieve = second.ready().client.responses.retrieve
        held_up = wait_for(lambda: (r := retrieve(ids[-1])).error and r)
        assert held_up.status == "queued" and PREPROCESSOR_NAME in held_up.error.message
        aside.rename(tmp_path / "model" / PREPROCESSOR_NAME)
        answers = [ended(second, answer_id) for answer_id in ids]
        assert second.log.count("waits until its pictures can be read") == len(ids)
        assert [answer.output_text for answer in answers] == [golden_text(name) for name in names]
        noted = server.ask(RESPONSES, **as_responses("tool", lambda _: "elsewhere"), **options)
        assert ended(second, "resp_old").output_text == ended(server, noted["id"]).output_text != golden_text("tool")
        assert second.ask("/tokenize", **as_chat("one"))["count"] < len(CASES["one"]["widened_ids"])
        assert requests.delete(f"{second.url}{RESPONSES}/{ids[0]}").ok


def store_version_1(path, request):
    path.parent.mkdir(parents=True)
    fields = {name: value for name, value in request.items() if name != "input"}
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        for statement in ("PRAGMA journal_mode = WAL", *MIGRATIONS[0], "PRAGMA user_version = 1"):
            db.execute(statement)
        columns = "id, status, model, fingerprint, fields, input, seed, created_at, prompt_tokens"
        values = (
            "resp_old",
            "queued",
            MODEL,
            FINGERPRINT,
            items.save(db, [fields]),
            items.save(db, request["input"]),
            0,
            0,
            0,
        )
        db.execute(f"INSERT INTO answers ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
