"""The page's routes on a real server, without a browser."""

import itertools
import re
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import support
from brakes import READ_FAILURE
from chatting import FRANCE, MOONS, PARIS, SATURN, PageServer, new_id, plain
from deltafin.server.page.conversations import Conversations
from deltafin.server.page.routes import TOY_QUESTIONS
from deltafin.text.message_files import read_messages
from serving import assert_error
from support import wait_for

KEY = {"authorization": "Bearer sesame"}


def quickly(server, *place, text=FRANCE):
    """Send a message whose answer takes a quarter of the passes of SATURN's. Returns the turn's id."""
    return server.send(text, *place, effort="none")


def kept_responses(server):
    """The oldest first, as the Responses API has them."""
    return requests.get(f"{server.url}/v1/responses", headers=KEY if server.key else server.authorization).json()[
        "data"
    ][::-1]


def test_the_page_and_all_that_it_names_are_served_without_a_key_under_a_strict_policy(toy):
    assert f"Chat page: {toy.url}/\n" in toy.log
    wanted, served = {"/"}, set()
    while wanted:
        response = requests.get(toy.url + (path := wanted.pop()))
        served.add(path)
        policy = response.headers["content-security-policy"]
        assert response.ok and "default-src 'none'" in policy and not re.search(r"unsafe|\*|:", policy)
        named = re.findall(r'(?:(?:src|href)="page/static/|from "\./)([^"]+)"', response.text)
        wanted |= {f"/page/static/{name}" for name in named} - served
        assert requests.get(toy.url + path, headers={"if-none-match": response.headers["etag"]}).status_code == 304
    assert len(served) == len(list((support.TOOLS / "deltafin/server/page/static").glob("[!.]*")))


def test_without_the_key_no_conversation_can_be_read_or_changed(toy):
    first = quickly(toy)
    posts = ["sync", "estimate", "turns", "files", f"turns/{first}/stop", f"conversations/{first}/title"]
    asks = [("POST", path) for path in posts] + [("DELETE", f"conversations/{first}")]
    asks += [(method, f"files/{toy.upload(plain('red'))}") for method in ("GET", "DELETE")]
    for method, path in [*asks, ("GET", f"conversations/{first}/export.md")]:
        assert_error(toy.call(method, path, {"open": first}, authorization="Bearer other"), 401, "--api-key")
    assert requests.get(f"{toy.url}/page/static/%2e%2e%2fconversations/{first}/export.md").status_code == 404
    assert toy.last_turn(first)["content"] == PARIS


def test_the_servers_own_origin_is_accepted_and_no_other(toy):
    own = f"studio.test:{toy.port}"
    assert toy.call("POST", "sync", {}, host=own, origin=f"http://{own}").ok
    assert toy.post("/tokenize", {"prompt": "a"}, host=own, origin=f"http://{own}", **KEY).ok
    for origin in ("http://studio.test:1", "https://other.example", "null", "http://localhost:3000"):
        assert_error(toy.call("POST", "sync", {}, host=own, origin=origin), 403, f"--allow-origin {origin}")
    assert_error(toy.call("POST", "sync", {}, host="other.example", origin="http://other.example"), 403, "--allow-host")


@pytest.mark.slow
def test_the_toy_is_marked_and_answers_what_it_offers(toy):
    model = toy.do("sync")["model"]
    assert model["toy"] and "toy" in model["name"] and model["temperature"] == 0
    answers = [toy.last_turn(toy.send(question))["content"] for question in model["questions"]]
    assert answers == [MOONS, PARIS, "こんにちは、世界！ 🪐", TOY_QUESTIONS[-1].partition(": ")[2]]


@pytest.mark.parametrize("effort", ["low", "none"])
def test_a_second_turn_reuses_the_first_as_the_estimate_says(toy, effort):
    settings = {"effort": effort, "system": "You are terse."}  # no other test leaves a saved state for this one
    first = toy.send(FRANCE, **settings)
    assert bool(toy.last_turn(first)["reasoning"]) == (effort != "none")
    question = {"conversation": first, "parent": first, "text": FRANCE}
    estimate = toy.do("estimate", **question, settings=settings)
    changed = toy.do("estimate", **question, settings=settings | {"system": "Be terse."})
    toy.send(FRANCE, first, first, **settings)
    assert toy.last_turn(first)["html"] == f"<p>{PARIS}</p>\n"
    usage = kept_responses(toy)[-1]["usage"]
    computed = usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
    assert abs(estimate["new_tokens"] - computed) <= 1 and not estimate["rereads"] and not estimate["is_long"]
    assert changed["rereads"] and changed["new_tokens"] >= usage["input_tokens"] - 3
    assert changed["seconds"] > estimate["seconds"] > 0


def test_a_tab_is_sent_only_what_it_lacks_and_the_end_first(toy):
    conversation = toy.plant([(f"Message {number}", "", f"Answer {number}") for number in range(30)])
    news = toy.do("sync", open=conversation)
    have = {turn["id"]: turn["stamp"] for turn in news["thread"]["turns"]}
    assert news["thread"]["more"] and list(have) == news["thread"]["order"][10:]
    nearest = toy.thread(conversation, around=conversation)["turns"]
    assert [turn["id"] for turn in nearest] == news["thread"]["order"][:20]
    have |= {turn["id"]: turn["stamp"] for turn in toy.thread(conversation, have=have)["turns"]}
    again = toy.do("sync", open=conversation, have=have, list_tag=news["list_tag"])
    assert again["conversations"] is None and again["thread"]["turns"] == [] and not again["thread"]["more"]


def test_an_answer_is_unread_until_somebody_looks_at_its_end(toy):
    def state(**body):
        (entry,) = toy.do("sync", **body)["conversations"]
        return entry["status"], entry["unread"]

    toy.hold_after(1)
    first = quickly(toy)
    wait_for(lambda: state(open=first, watching=True) == ("in_progress", False))
    toy.release()
    toy.last_turn(first)
    assert state(watching=True) == state(open=first) == ("completed", True)
    assert state(open=first, watching=True) == state() == ("completed", False)


def test_sending_again_asks_once(toy):
    body = {"id": new_id(), "text": SATURN}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: toy.do("turns", **body), range(4))) == [{"conversation": body["id"]}] * 4
    assert len(kept_responses(toy)) == 1


def test_sending_again_finds_the_answer_of_a_turn_that_a_kill_kept_from_being_stored(toy):
    first = quickly(toy)
    conversations = Conversations(toy.folder / "root" / "k3-answers")
    conversations.delete(first)
    conversations.database.close()
    toy.do("turns", id=first, text=FRANCE)
    assert toy.last_turn(first)["content"] == PARIS and len(kept_responses(toy)) == 1


def test_editing_and_regenerating_replace_nothing(toy):
    first = quickly(toy)
    toy.last_turn(first)
    second = quickly(toy, first, first)
    toy.last_turn(first)
    edited = toy.send(FRANCE, first, effort="max")
    assert toy.last_turn(first)["versions"] == {"number": 2, "count": 2, "earlier": first, "later": None}
    assert (toy.thread(first)["order"], toy.thread(first)["settings"]["effort"]) == ([edited], "max")
    for _ in range(2):
        toy.do(f"turns/{first}/show")
        assert (toy.thread(first)["order"], toy.thread(first)["settings"]["effort"]) == ([first, second], "max")


def test_a_message_for_the_end_never_becomes_a_version_of_a_turn_that_its_author_has_not_seen(toy):
    first = toy.plant([("One", "", "1"), ("Two", "", "2")])
    order = toy.thread(first)["order"]
    body = {"id": new_id(), "conversation": first, "parent": first, "text": "Three", "at_end": True}
    assert_error(toy.call("POST", "turns", body), 409, "send your message again")
    for _ in range(2):
        toy.do("turns", **body | {"parent": order[-1]})
    toy.do(f"turns/{first}/show")  # as a search does, while the answer is being written
    assert toy.thread(first)["order"] == [*order, body["id"]]


def test_the_list_has_the_newest_and_the_open_one_and_a_tab_hears_which_drafts_have_lost_their_conversation(toy):
    ids = [toy.plant([(f"Message {number}", "", "")]) for number in range(4)]
    news = toy.do("sync", listed=2, open=ids[0], known=[ids[1], "0" * 16, "\ud800"])
    assert [each["id"] for each in news["conversations"]] == [ids[3], ids[2], ids[0]] and news["has_more"]
    assert news["gone"] == ["0" * 16, "\ud800"] and not toy.do("sync", listed=4)["has_more"]


def test_a_stopped_answer_goes_on_and_the_queue_is_counted(toy):
    toy.hold_after(24)
    first = toy.send(FRANCE, system="Answer in one sentence.")
    begun = toy.last_turn(first, lambda turn: turn["reasoning"])
    behind = quickly(toy)
    assert toy.thread(first)["progress"]["place"] == 0
    assert wait_for(lambda: (progress := toy.thread(behind)["progress"]).get("wait_seconds") and progress["place"]) == 1
    refused = toy.call("POST", "turns", {"id": new_id(), "conversation": first, "parent": first, "text": FRANCE})
    assert_error(refused, 409, "stop it first")
    toy.do(f"turns/{first}/stop")
    toy.release()
    assert toy.last_turn(behind)["content"] == PARIS
    stopped = toy.last_turn(first)
    assert (stopped["status"], stopped["can_continue"], stopped["content"]) == ("cancelled", True, "")
    toy.do(f"turns/{first}/continue")
    done = toy.last_turn(first)
    assert done["content"] == PARIS and done["reasoning"].startswith(begun["reasoning"])


def test_the_wait_counts_every_answer_ahead_though_most_are_only_in_the_store(toy):
    toy.last_turn(quickly(toy))  # so that the speed is known
    toy.hold_after(0)
    toy.send("Hold on.")
    toy.wait_until_running(lambda running: running["layers"])
    turns, estimates = [], []
    for _ in range(6):
        estimates.append(toy.do("estimate", text=SATURN)["seconds"])
        turns.append(toy.send(SATURN))
    steps = [later - earlier for earlier, later in itertools.pairwise(estimates)]
    assert steps[0] > 0 and steps == pytest.approx([steps[0]] * 5)
    shown = [toy.thread(turn)["progress"] for turn in turns]
    assert toy.health()["waiting"] <= 1 and [progress["place"] for progress in shown] == [1, 2, 3, 4, 5, 6]
    assert [progress["wait_seconds"] for progress in shown] == pytest.approx(estimates, abs=0.11)


def test_an_engine_error_is_shown_and_later_turns_pin_the_answer(toy):
    toy.fail_next_layer()
    first = toy.send("Hello there!")
    failed = toy.last_turn(first)
    assert failed["status"] == "failed" and READ_FAILURE in failed["error"] and failed["can_continue"]
    quickly(toy, first, first)
    toy.last_turn(first)
    assert not toy.thread(first)["turns"][0]["can_continue"]
    assert_error(toy.call("POST", f"turns/{first}/continue", {}), 409, "regenerate")


def test_exports_hold_the_text_exactly_and_the_command_line_reads_the_json(toy, tmp_path):
    text = "<b>土星</b> \ud83e \x00"
    first = toy.send(text, system="Be brief.")
    turn = toy.last_turn(first)
    toy.do(f"conversations/{first}/title", title=" Moons\n\udc00 ")
    assert toy.thread(first)["title"] == "Moons \udc00"
    (tmp_path / "chat.json").write_bytes(toy.call("GET", f"conversations/{first}/export.json").content)
    assert read_messages(tmp_path / "chat.json") == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": text},
        {"role": "assistant", "content": turn["content"], "reasoning_content": turn["reasoning"]},
    ]
    markdown = toy.call("GET", f"conversations/{first}/export.md").text
    assert markdown.startswith("# Moons") and "土星" in markdown and turn["content"] in markdown


def test_exports_mark_an_answer_that_is_running_or_was_stopped(toy):
    toy.hold_after(24)
    first = toy.send(FRANCE, system="Answer at length.")
    toy.last_turn(first, lambda turn: turn["reasoning"])
    for status, words in (("in_progress", "was still being written"), ("cancelled", "was stopped here")):
        assert toy.call("GET", f"conversations/{first}/export.json").json()[-1]["status"] == status
        assert toy.call("GET", f"conversations/{first}/export.md").text.endswith(f"not complete: it {words}.**\n")
        toy.do(f"turns/{first}/stop")


@pytest.mark.slow
def test_continue_goes_past_the_servers_cap_also_after_a_restart_and_a_full_store_speaks_of_conversations(tmp_path):
    env = {"K3_SERVER_MAX_TOKENS": "6"}
    with PageServer(tmp_path, "--demo", env=env) as server:
        first = quickly(server.ready(), text=SATURN)
        assert (server.last_turn(first)["tokens"], server.last_turn(first)["status"]) == (6, "incomplete")
        assert server.do("search", query="Iapetus")["results"] == []
        server.hold_after(0)
        server.do(f"turns/{first}/continue")
    server.release()
    with PageServer(tmp_path, "--demo", env=env | {"K3_ANSWERS_GB": "0.000001"}) as server:
        assert server.ready().last_turn(first)["tokens"] == 12
        for _ in range(10):
            if server.last_turn(first)["can_continue"]:
                server.do(f"turns/{first}/continue")
        assert (server.last_turn(first)["content"], server.last_turn(first)["status"]) == (MOONS, "completed")
        assert [result["turn"] for result in server.do("search", query="Iapetus")["results"]] == [first]
        refusal = server.call("POST", "turns", {"id": new_id(), "text": "Hi"})
        assert refusal.status_code == 507 and "delete some conversations" in refusal.text and "/v1" not in refusal.text


def test_deleting_stops_the_answer_and_leaves_no_text_in_the_files(toy):
    secret = "my-very-own-secret"
    first = quickly(toy, text=secret)
    toy.last_turn(first)
    toy.hold_after(0)
    toy.send(f"{secret} again", first)
    assert toy.call("DELETE", f"conversations/{first}").ok
    toy.release()
    assert toy.thread(first) is None and kept_responses(toy) == []
    for file in (toy.folder / "root" / "k3-answers").iterdir():
        assert secret.encode() not in file.read_bytes() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert_error(toy.call("POST", "turns", {"id": new_id(), "conversation": first, "text": "Hi"}), 404, "deleted")


def test_a_conversation_outlives_an_answer_that_was_deleted_through_the_api(toy):
    first = quickly(toy)
    toy.last_turn(first)
    assert requests.delete(f"{toy.url}/v1/responses/{kept_responses(toy)[0]['id']}", headers=KEY).ok
    assert (toy.last_turn(first)["status"], toy.last_turn(first)["text"]) == ("missing", FRANCE)
    quickly(toy, first)
    assert toy.last_turn(first)["content"] == PARIS


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"text": " \n"}, "text"),
        ({"id": "../x"}, "id"),
        ({"files": "0" * 16}, "files"),
        ({"files": [{"id": 1}]}, "files"),
        ({"files": ["0" * 16] * 501}, "files"),
        ({"parent": "0" * 16}, "parent"),
        ({"settings": {"effort": "huge"}}, "settings.effort"),
        ({"settings": {"temperature": 3}}, "settings.temperature"),
    ],
)
def test_a_bad_message_is_refused_and_leaves_nothing(toy, change, param):
    assert_error(toy.call("POST", "turns", {"id": new_id(), "text": "Hi"} | change), 400, param=param)
    assert toy.do("sync")["conversations"] == kept_responses(toy) == []


@pytest.mark.slow
def test_a_real_model_is_sampled_afresh_and_a_restart_keeps_the_conversation_and_the_speed(tmp_path):
    opener = tmp_path / "browser"
    opener.write_text(f"#!{sys.executable}\nimport sys\nopen({str(tmp_path / 'opened')!r}, 'w').write(sys.argv[1])\n")
    opener.chmod(0o755)
    flags, env = ["--model", support.MINI], {"K3_SERVER_MAX_TOKENS": "8", "BROWSER": str(opener)}
    with PageServer(tmp_path, *flags, "--open", env=env) as server:
        first = server.ready().send("Hi")
        one = server.last_turn(first)
        server.send("Hi", first)
        other = server.last_turn(first)
        assert one["reasoning"] + one["content"] != other["reasoning"] + other["content"]
        assert {(each["temperature"], each["top_p"]) for each in kept_responses(server)} == {(1, 0.95)}
        opened = wait_for(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text())
        redirect = server.root / "k3-meta" / f"open-{server.port}.html"
        assert opened == redirect.as_uri() and stat.S_IMODE(redirect.stat().st_mode) == 0o600
        assert f"{server.url}/#token={server.token}" in redirect.read_text()
        before = server.thread(first)["turns"]

    with PageServer(tmp_path, *flags, loading=True, env=env) as server:
        assert server.thread(first)["turns"] == before and not server.do("sync")["model"]["ready"]
        assert_error(server.call("POST", "turns", {"id": new_id(), "text": "Hi"}), 503, "loading")
        server.release()
        estimate = server.ready().do("estimate", text="a b " * 300)
        assert estimate["is_long"] and estimate["seconds"] > 0
