"""Today's server on the root of the last release's, which was killed in the middle of an answer."""

from functools import partial

import pytest
import requests

import support
from batchkit import begin_raw, bodies
from releases.kit import ENV, LATEST, RELEASES, assert_holds, assert_no_warning, read_json, restore, stored
from releases.record import call, has_ended
from serving import Server

RESPONSES = "/v1/responses"


@pytest.fixture(scope="module")
def recorded():
    return read_json(stored() / "answers.json")


@pytest.fixture(scope="module")
def server(tmp_path_factory, recorded):
    folder = tmp_path_factory.mktemp("server")
    restore(folder / "root", "full", "server")
    with Server(folder, env=ENV | recorded["env"]) as server:
        ended(server.ready(), recorded["after"]["unfinished"]["id"])
        server.wait_until_idle()
        yield server


def ended(server, answer):
    return support.wait_for(lambda: has_ended(found := call(server.url, "GET", f"{RESPONSES}/{answer}")) and found)


def test_every_route_answers_with_the_same_fields_and_tokens(server):
    varying = ("id", "first_id", "last_id", "created", "created_at", "usage")
    varying += ("kernel", "seconds", "resident_bytes", "parallel")
    answer = ""
    for route in read_json(RELEASES / LATEST / "routes.json"):
        headers = server.authorization if route["path"].startswith(f"{RESPONSES}?") else None
        reply = call(server.url, route["method"], route["path"].replace("ID", answer), route["body"], headers)
        answer = reply["id"] if route["path"] == RESPONSES else answer
        if route["path"].startswith(f"{RESPONSES}?"):
            reply["has_more"] = not reply["has_more"]  # the release's store was empty, and this one is not
        assert_holds(reply, route["reply"], varying, route["path"])
    assert "<html" in call(server.url, "GET", "/")


def test_kept_answers_are_listed_and_read(server, recorded):
    listed = call(server.url, "GET", RESPONSES, headers=server.authorization)["data"]
    assert [each["id"] for each in listed] == recorded["listed"]
    assert_holds(ended(server, recorded["before"]["finished"]["id"]), recorded["before"]["finished"])
    for name, answer in recorded["before"].items():
        assert_holds(call(server.url, "GET", f"{RESPONSES}/{answer['id']}/input_items"), recorded["items"][name])


def test_an_unfinished_answer_goes_on_by_itself_from_its_picture_and_its_seed(server, recorded):
    expected = recorded["after"]["unfinished"]
    assert_holds(ended(server, expected["id"]), expected, varying=("input_tokens_details", "completed_at"))
    assert_no_warning(server.log)


def test_a_cancelled_answer_keeps_its_text_and_can_be_resumed(server, recorded):
    before, after = recorded["before"]["cancelled"], recorded["after"]["cancelled"]
    assert_holds(call(server.url, "POST", f"{RESPONSES}/{before['id']}/cancel"), before)
    call(server.url, "POST", f"{RESPONSES}/{before['id']}/resume")
    assert_holds(ended(server, before["id"]), after, varying=("input_tokens_details", "completed_at"))


def test_the_migrated_answers_take_a_batch_beside_them(server):
    before = call(server.url, "GET", RESPONSES, headers=server.authorization)
    batch = begin_raw(server, {"a": {"prompt": "Hi", "max_tokens": 1}})
    assert list(bodies(server, batch)) == ["a"]
    assert requests.delete(f"{server.url}/v1/batches/{batch.id}").ok
    assert call(server.url, "GET", RESPONSES, headers=server.authorization) == before


def test_a_conversation_keeps_its_title_picture_and_both_branches(server, recorded):
    """The page's routes are no API. When they change, change the calls here, and keep what they must find."""
    conversation, page = recorded["conversation"], partial(call, f"{server.url}/page/", headers=server.authorization)
    export = f"conversations/{conversation['id']}/export"
    assert [each["title"] for each in page("POST", "sync", {})["conversations"]] == ["土星"]
    assert_holds(page("GET", f"{export}.json"), conversation["export"])
    assert "2" * 16 in [each["turn"] for each in page("POST", "search", {"query": "why?"})["results"]]
    (found, *_) = page("POST", "search", {"query": "土"})["results"]
    assert (found["conversation"], found["snippet"][1]) == (conversation["id"], "土")
    assert "![Picture 1]" in page("GET", f"{export}.md")
    preview = requests.get(f"{server.url}/page/files/{'a' * 16}", headers=server.authorization)
    assert preview.content.startswith(b"\xff\xd8")
    page("POST", f"turns/{'2' * 16}/show", {})
    assert page("GET", f"{export}.json")[-2] == {"role": "user", "content": "Why?"}
