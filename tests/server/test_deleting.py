"""What is deleted is gone, and what is moved or damaged takes nothing else with it."""

import contextlib
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from batchkit import begin, bodies, rows_in_engine, upload, when
from chatting import COLOUR, PageServer, plain
from deltafin.answers.store import Store
from deltafin.engine.cache.erasure import Erasure, StoredPrompt, marks_of
from deltafin.engine.request import Prompt
from deltafin.protocol.errors import ApiError
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept import service
from deltafin.settings import Settings
from deltafin.text.parts import to_data_url
from responseskit import RESPONSES
from serving import CHAT, NO_STOP, user
from support import wait_for

BRIEF = {"max_output_tokens": 2, "reasoning": {"effort": "none"}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deleting")
    subprocess.run(["git", "init", "-q", folder / "root"], check=True)
    with PageServer(folder, "--demo", env={"K3_SERVER_MAX_TOKENS": "6"}) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def places(server, text):
    """The files under the root with the text, or with its token ids in any form that is stored."""
    ids = server.ask("/tokenize", prompt=f" {text}")["tokens"]
    packed = np.array(ids, "<i4").tobytes()
    forms = [text.encode(), packed, packed.hex().encode(), ",".join(map(str, ids)).encode()]
    return files_with(server.root, *forms)


def files_with(root, *forms):
    found = set()
    for file in root.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = file.read_bytes()
            found |= {file.name for form in forms if form in data}
    return found


def states(server, text):
    return {name for name in places(server, text) if name.endswith(".state")}


def ended(server, answer_id):
    def look():
        response = server.client.responses.retrieve(answer_id)
        return response.status not in ("queued", "in_progress") and response

    return wait_for(look)


def reused(server, text):
    """The share of a prompt that saved states supply, those in memory too."""
    usage = server.ask(RESPONSES, input=text, store=False, **BRIEF)["usage"]
    return usage["input_tokens_details"]["cached_tokens"] / usage["input_tokens"]


@contextlib.contextmanager
def database(server):
    with contextlib.closing(sqlite3.connect(server.root / "k3-answers" / "answers.sqlite")) as db, db:
        yield db


def test_a_deleted_answer_leaves_no_byte_and_no_state_in_memory_and_others_keep_theirs(server):
    secret, other = "PIN is 4821", "Saturn has many moons, and what are the three largest of them called?"
    question = f"My {secret}, so please keep that to yourself and tell nobody."
    assert reused(server, other) < 1
    first = server.ask(RESPONSES, input=question, **BRIEF)["id"]
    second = server.ask(RESPONSES, input="And code 7305?", previous_response_id=first, **BRIEF)["id"]
    assert reused(server, question) == 1
    names = wait_for(lambda: states(server, "code 7305")) | states(server, secret)
    crashed = np.array(server.ask("/tokenize", prompt=question)["tokens"], "<i4")
    (server.root / "k3-state" / f".{min(names)}.crash.tmp").write_bytes(crashed.tobytes())

    server.client.responses.delete(second)
    assert not places(server, "code 7305") and reused(server, question) == 1
    server.client.responses.delete(first)
    assert not places(server, secret) and not files_with(server.root, *(name.encode() for name in names))
    assert reused(server, question) < 0.5 and reused(server, other) == 1


def test_the_journal_of_an_earlier_try_goes_too(server):
    body = {"input": "My other PIN is 1234.", "reasoning": {"effort": "none"}}
    server.hold_after(9)
    with server.abandoned(RESPONSES, body | {"temperature": 1, "logit_bias": NO_STOP}):
        server.wait_until_running(lambda running: running["new_tokens"])
    wait_for(lambda: not server.health()["running"])
    server.release()
    server.wait_until_idle()
    answer_id = server.ask(RESPONSES, **body, max_output_tokens=1)["id"]
    assert list(server.root.glob("k3-state/*.reply"))
    server.client.responses.delete(answer_id)
    assert not list(server.root.glob("k3-state/*.reply")) and not places(server, "PIN is 1234")


def test_a_conversation_that_is_deleted_in_the_middle_of_a_pass_leaves_no_text_and_no_picture(server):
    def states_with_pictures():
        return {name for name in files_with(server.root, b'"pictures": 1') if name.endswith(".state")}

    twin = server.send(COLOUR, files=[server.upload(plain("red"))], effort="none")
    server.last_turn(twin)
    wait_for(lambda: len(states_with_pictures()) >= 4)
    picture = plain("blue")
    first = server.send(COLOUR, files=[server.upload(picture)], effort="none")
    server.last_turn(first)
    server.hold_after(2)
    server.send("My password is Zq7 xylophone", first, first, effort="none")
    server.wait_until_running(lambda running: running["layer"] == 2)
    assert server.call("DELETE", f"conversations/{first}").ok
    server.release()
    server.wait_until_idle()
    server.ask(CHAT, messages=user("Hi"), max_tokens=1)  # whatever was left to write has had its turn
    assert not places(server, "Zq7 xylophone") and not files_with(server.root, picture[-60:-12])
    left = states_with_pictures()
    assert len({tuple(name.split("-")[:3]) for name in left}) == len(left) >= 4  # only the twin's, at each position


def test_a_batch_goes_with_its_files_or_in_the_middle_of_a_pass_and_leaves_nothing(server):
    def row(text):
        return {"messages": user(f"My {text}, so please tell nobody."), "reasoning_effort": "none", "max_tokens": 1}

    batch = when(server, begin(server, {"code 6127": row("PIN is 3390"), "code 6128": {"prompt": "PIN is 3391"}}))
    wait_for(lambda: states(server, "PIN is 3390"))
    server.client.files.delete(batch.input_file_id)
    assert not places(server, "PIN is 339") and list(bodies(server, batch)) == ["code 6127"]
    for file_id in (batch.output_file_id, batch.error_file_id):
        server.client.files.delete(file_id)
    assert not places(server, "code 612") and reused(server, "My PIN is 3390, so please tell nobody.") < 0.5

    server.hold_after(2)
    batch = begin(server, {"a": row("password is Kw9 zither")})
    wait_for(lambda: [each["layer"] for each in rows_in_engine(server)] == [2])
    server.client.files.delete(batch.input_file_id)
    assert requests.delete(f"{server.url}/v1/batches/{batch.id}").ok
    server.release()
    server.wait_until_idle()
    server.ask(CHAT, messages=user("Hi"), max_tokens=1)  # whatever was left to write has had its turn
    assert not places(server, "Kw9 zither")


def test_an_upload_takes_the_saved_states_of_the_requests_that_named_it(server):
    file = upload(server, b"My safe opens with 5072, and only with that.", "safe.txt", "user_data")
    parts = [{"type": "file", "file": {"file_id": file.id}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": user(parts), "max_tokens": 1, "reasoning_effort": "none"}
    alone, batch = server.ask(CHAT, **body), when(server, begin(server, {"a": body}))
    assert bodies(server, batch)["a"]["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]
    server.client.files.delete(batch.input_file_id)
    server.ask(CHAT, **body)
    wait_for(lambda: states(server, "opens with 5072"))
    server.client.files.delete(file.id)
    assert not places(server, "opens with 5072") and server.post(CHAT, body).status_code == 400


@pytest.mark.slow
def test_an_upload_keeps_no_text_of_the_requests_that_named_it(server):
    files = [upload(server, f"The door opens with {n}.".encode(), "door.txt", "user_data") for n in (8143, 9254)]
    parts = [{"type": "input_file", "file_id": file.id} for file in files]
    body = {"input": user([*parts, {"type": "input_text", "text": "Is my code 2718?"}]), **BRIEF}
    server.client.responses.delete(server.ask(RESPONSES, **body)["id"])
    assert not places(server, "my code 2718")
    server.ask(RESPONSES, **body, store=False)
    assert wait_for(lambda: states(server, "my code 2718")) and all(
        ".state" in name for name in places(server, "my code 2718")
    )
    server.client.files.delete(files[0].id)
    assert not places(server, "opens with 8143") and not places(server, "my code 2718")


@pytest.mark.slow
@pytest.mark.parametrize("with_picture", [False, True])
def test_an_upload_that_is_deleted_while_a_request_reads_it_leaves_no_state(server, with_picture):
    file = upload(server, b"My bike's lock is 6410.", "bike.txt", "user_data")
    picture = {"type": "image_url", "image_url": {"url": to_data_url(plain("green"))}}
    parts = [{"type": "file", "file": {"file_id": file.id}}, *[picture] * with_picture]
    server.hold_after(2)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.ask, CHAT, messages=user(parts), max_tokens=1, reasoning_effort="none")
        server.wait_until_running(lambda running: running["layer"] == 2)
        server.client.files.delete(file.id)
        server.release()
    server.ask(CHAT, messages=user("Hi"), max_tokens=1)  # whatever was left to write has had its turn
    assert reply.result()["choices"] and not places(server, "lock is 6410")


@given(*[st.lists(st.integers(0, 1), max_size=100)] * 2, st.integers(0, 100))
def test_a_prompts_marks_find_all_that_its_text_finds_and_no_text_that_differs_for_a_block(ids, other, shared):
    prompt = StoredPrompt(Prompt(tuple(ids)).data, 4 * len(ids))
    by_text, by_marks = Erasure([prompt], lambda _: False), Erasure([], lambda _: False, marks_of(prompt))
    near = {Prompt((*ids[:shared], *other)).data, Prompt(tuple(ids[:shared])).data}
    assert by_marks.among(near) >= by_text.among(near) and by_marks.prompt_keys == by_text.prompt_keys
    assert not ids or not by_marks.among({Prompt((*ids[:-1][:shared], *[2] * 32)).data})


def test_a_large_batch_is_deleted_in_several_transactions_and_one_cut_short_cannot_be_resumed(monkeypatch):
    def be_killed(seconds):
        raise KeyboardInterrupt

    settings = Settings.from_env({"K3_STATE_GB": "0"})
    kept = service.ResponseService(Store.of(settings), Dispatcher(1), settings)
    with contextlib.closing(kept.store.database):
        rows = [(str(number), CHAT, "{}") for number in range(service.ROWS_ERASED_TOGETHER + 1)]
        batch = kept.batches.add("file-1", {"model": "m"}, rows, "model", None, (1, True))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(service, "time", SimpleNamespace(sleep=be_killed))
            kept.delete_batch(batch)
        assert len(kept.batches.row_ids(batch)) == 1
        with pytest.raises(ApiError, match="create a new one"):
            kept.batches.reopen(batch)
        kept.delete_batch(batch)
        assert kept.batches.listed(9) == kept.files.listed(9) == []


def test_an_answer_of_an_earlier_release_takes_its_states_with_it(server):
    answer_id = server.ask(RESPONSES, input="My old PIN is 5566.", **BRIEF)["id"]
    wait_for(lambda: states(server, "PIN is 5566"))
    with database(server) as db:
        db.execute("UPDATE answers SET ids = NULL WHERE id = ?", (answer_id,))
        while db.execute(
            """DELETE FROM items WHERE item LIKE '"%' AND number NOT IN
            (SELECT parent FROM items WHERE parent UNION SELECT ids FROM answers WHERE ids)"""
        ).rowcount:
            pass
    before = set(server.root.glob("k3-state/*.state"))
    server.client.responses.delete(answer_id)
    assert not places(server, "PIN is 5566") and before & set(server.root.glob("k3-state/*.state"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("UPDATE pieces SET piece = 'Z' || substr(piece, 2) WHERE answer = :n AND position = 1", "text is damaged"),
        ("UPDATE items SET item = 'z' || substr(item, 2) WHERE number = :fields", "request is damaged"),
    ],
)
def test_a_flipped_bit_fails_that_answer_with_a_sentence_and_the_rest_go_on(server, damage, words):
    body = {"input": "Hello!", "background": True, "max_output_tokens": 4}
    sound = ended(server, answer_id := server.ask(RESPONSES, **body)["id"])
    with database(server) as db:  # as a server that was killed would have left it
        number, fields = db.execute("SELECT number, fields FROM answers WHERE id = ?", (answer_id,)).fetchone()
        db.execute("DELETE FROM pieces WHERE answer = ? AND position >= 3", (number,))
        db.execute("UPDATE answers SET status = 'in_progress', text = NULL, tokens = 3 WHERE number = ?", (number,))
        db.execute(damage, {"n": number, "fields": fields})
    failed = ended(server, answer_id)
    assert failed.status == "failed" and words in failed.error.message
    assert requests.get(server.url + RESPONSES, headers=server.authorization).ok
    assert ended(server, server.ask(RESPONSES, **body)["id"]).status == "incomplete"
    assert requests.post(f"{server.url}{RESPONSES}/{answer_id}/resume").ok
    assert ended(server, answer_id).output == sound.output


def test_git_clean_spares_what_the_server_has_stored(server):
    server.ask(RESPONSES, input="My hat is mauve", **BRIEF)
    wait_for(lambda: states(server, "hat is mauve"))
    (server.root / "untracked").touch()
    subprocess.run(["git", "-C", server.root, "clean", "-qfdx"], check=True)
    assert {path.name for path in server.root.iterdir()} == {".git", "k3-answers", "k3-meta", "k3-state"}


@pytest.mark.parametrize("take", [shutil.rmtree, lambda folder: folder.rename(folder.with_name("away"))])
def test_what_is_asked_after_the_folder_was_taken_away_is_kept_in_a_new_one(server, take):
    server.last_turn(server.send("Before", effort="none"))
    take(server.root / "k3-answers")
    answer_id, turn = server.ask(RESPONSES, input="Hi", background=True, **BRIEF)["id"], server.send("After")
    assert ended(server, answer_id).usage.output_tokens == 2 and server.last_turn(turn)["tokens"]
    with database(server) as db:
        db.execute("ATTACH ? AS page", (str(server.root / "k3-answers" / "conversations.sqlite"),))
        assert db.execute("SELECT id FROM turns").fetchall() == [(turn,)]
        assert db.execute("SELECT id, status FROM answers").fetchall()[0] == (answer_id, "incomplete")


@pytest.mark.slow
def test_deleting_through_another_server_that_is_still_loading_reaches_the_first_ones_memory(server, tmp_path):
    question = "My third PIN is 9042, so please keep that to yourself and tell nobody."
    answer_id = server.ask(RESPONSES, input=question, **BRIEF)["id"]
    wait_for(lambda: states(server, "PIN is 9042"))
    with PageServer(tmp_path, "--demo", loading=True, env={"DELTAFIN_ROOT": str(server.root)}) as other:
        other.client.responses.delete(answer_id)
        wait_for(lambda: not places(server, "PIN is 9042"))
    for _ in range(2):  # the second begins in a later look at the store than the one that saw the deletion
        ended(server, server.ask(RESPONSES, input="Hi", background=True, **BRIEF)["id"])
    assert reused(server, question) < 0.5
