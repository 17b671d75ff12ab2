"""The database of kept answers, without a model."""

import contextlib
import json
import random
import shutil
import sqlite3
import stat
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin import memory
from deltafin.answers.batches import Batches, result_files
from deltafin.answers.database import Database
from deltafin.answers.store import MIGRATIONS, Store
from deltafin.engine.cache.erasure import StoredPrompt
from deltafin.protocol.errors import ApiError
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.kept.eraser import Eraser
from deltafin.text.reply import ToolCall


@contextlib.contextmanager
def opened(path, cap_bytes=10**9, migrations=MIGRATIONS):
    with contextlib.closing(Database(path, migrations)) as database:
        yield Store(database, cap_bytes)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "k3-answers" / "answers.sqlite"


def add(store, name, *texts, **fields):
    store.add(KeptAnswer(name, "model", "f", 7, 1, 3), {"input": [{"content": text} for text in texts], **fields})


def refusal(status, work, *arguments):
    with pytest.raises(ApiError) as caught:
        work(*arguments)
    assert caught.value.status == status
    return str(caught.value)


def test_an_answer_opens_again_as_it_was_and_only_for_its_owner(path):
    pieces = [KeptPiece(5, "think \ud800"), KeptPiece(6, "", "日本\0"), KeptPiece(7, calls=(ToolCall("c", "f", "{}"),))]
    with opened(path) as store:
        add(store, "a", "question \udfff", temperature=1)
        assert store.append("a", 0, pieces[:2], cached_tokens=2) and store.append("a", 2, pieces[2:], cached_tokens=3)
        modes = {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
        assert (modes, stat.S_IMODE(path.parent.stat().st_mode)) == ({0o600}, 0o700)
    with opened(path) as store:
        so_far = store.get("a")
        store.end("a", "completed")
        for answer in (so_far, store.get("a")):
            assert (answer.reasoning, answer.content, answer.calls) == ("think \ud800", "日本\0", pieces[2].calls)
            assert (answer.tokens, answer.cached_tokens, answer.seed) == (3, 2, 7)
        assert store.pieces("a", 1) == pieces[1:]
        assert store.request("a") == {"temperature": 1, "input": [{"content": "question \udfff"}]}


def test_tokens_are_added_only_in_order_and_only_while_the_answer_is_open():
    with opened(None) as store:
        add(store, "a")
        assert store.append("a", 0, [KeptPiece(1, content="x")])
        assert not store.append("a", 0, [KeptPiece(1)]) and not store.append("a", 2, [KeptPiece(1)])
        store.end("a", "cancelled")
        store.end("a", "completed")
        assert not store.append("a", 1, [KeptPiece(2)]) and store.statuses(["a", "b"]) == {"a": "cancelled"}
        store.reopen("a")
        assert store.append("a", 1, [KeptPiece(2, content="y")]) and store.get("a").content == "xy"
        store.end("a", "completed")
        store.reopen("a")
        assert store.unfinished() == []
        store.delete("a")
        assert not store.append("a", 2, [KeptPiece(3)])
        refusal(404, store.get, "a\ud800")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("ab", max_size=4), min_size=1, max_size=6), st.randoms())
def test_shared_history_is_stored_once_and_goes_with_its_last_answer(inputs, random):
    with opened(None) as store:
        left = {str(n): texts for n, texts in enumerate(inputs)}
        for name, texts in left.items():
            add(store, name, *texts)
        while left:
            gone = random.choice(sorted(left))
            store.delete(gone)
            del left[gone]
            assert {name: "".join(item["content"] for item in store.request(name)["input"]) for name in left} == left
            prefixes = {texts[: n + 1] for texts in left.values() for n in range(len(texts))}
            with store.database.read() as db:
                assert db.execute("SELECT count(*) FROM items").fetchone()[0] == len(prefixes) + bool(left)


def test_at_the_cap_a_new_answer_is_refused_and_deleting_makes_room_and_leaves_no_text(path):
    with opened(path, cap_bytes=200_000) as store:
        add(store, "a", "a secret " * 30_000)
        assert store.append("a", 0, [KeptPiece(1, content="a secret too")])
        assert "DELETE /v1/responses/ID" in refusal(507, store.require_room)
        store.delete("a")
        store.require_room()
        assert not any(b"a secret" in file.read_bytes() for file in path.parent.iterdir())
        assert sum(file.stat().st_size for file in path.parent.iterdir()) < 200_000


def test_no_copy_is_left_of_a_deleted_row_that_had_moved_between_pages(path):
    chance, names = random.Random(1), [f"<{number}>" for number in range(24)]
    with opened(path) as store:
        with store.database.write():
            for name in names:
                add(store, name, name * chance.randint(1, 150))
            for position in range(40):
                for name in names:
                    store.append(name, position, [KeptPiece(1, content=name * chance.randint(1, 9))])
        chance.shuffle(names)
        while len(names) > 4:
            store.delete(gone := names.pop())
            assert not any(gone.encode() in file.read_bytes() for file in path.parent.iterdir())
    with opened(path) as store:
        assert all(len(store.pieces(name)) == 40 for name in names)
        assert store.database.rows("PRAGMA integrity_check")[0][0] == "ok"


@pytest.mark.parametrize("moved", ["k3-answers", "k3-answers/answers.sqlite"])
def test_what_is_moved_away_is_whole_and_can_be_moved_back(path, tmp_path, moved):
    with opened(path) as store:
        add(store, "a", "kept")
        (tmp_path / moved).rename(tmp_path / "away")
        assert store.newest(5) == [] and not store.append("a", 0, [KeptPiece(1)]) and not (tmp_path / moved).exists()
        (tmp_path / "away").rename(tmp_path / moved)
        add(store, "b", "later")
    with opened(path) as store:
        assert store.newest(5) == ["b", "a"]


def test_saved_states_are_erased_for_a_deleted_answer_and_not_for_a_folder_that_is_away(path, tmp_path):
    with opened(path) as store:
        eraser = Eraser(store, None, None)
        eraser.erase = Mock()
        add(store, "a", "kept")
        eraser.watch("a", StoredPrompt(bytes(8), 4))
        path.parent.rename(tmp_path / "away")
        eraser.catch_up([])
        (tmp_path / "away").rename(path.parent)
        eraser.catch_up([])
        assert not eraser.erase.called
        store.delete("a")
        eraser.catch_up([])
        assert eraser.erase.call_args.args[1] == {"a"}


def test_neither_busy_memory_nor_another_model_makes_an_older_answer_stand_for_every_text(path):
    dispatcher = Mock()
    dispatcher.loaded.identity.shape_key = "f"
    with opened(path) as store:
        add(store, "a", "kept")
        store.room_for = Mock(side_effect=memory.NoMemory.busy("This"))
        with pytest.raises(memory.NoMemory):
            Eraser(store, dispatcher, None).prompt_of_kept("a")
        dispatcher.loaded.identity.shape_key = "another"
        assert Eraser(store, dispatcher, None).prompt_of_kept("a").is_foreign


def test_a_batchs_rows_cost_no_transaction_each_and_go_on_from_their_tokens_after_a_cancellation():
    with opened(None) as store:
        batches, rows = Batches(store), [(f"q{n}", "/v1/completions", f'{{"prompt": "{n % 7}"}}') for n in range(100)]
        store.database.write = writes = Mock(wraps=store.database.write)
        batch = batches.add("file-1", {"model": "m"}, rows, "f", "low", (5, True))
        ids = [row.id for row in batches.open_rows("f")]
        assert store.append(ids[1], 0, [KeptPiece(9)]) and store.end(ids[2], "failed", "A fault.")
        with store.database.write() as db:  # as if the parser had refused half of them
            db.execute("UPDATE answers SET status = 'failed', error = '\"Bad.\"' WHERE number > 50")
        assert batches.end(batch, "cancelled")
        lines = [json.loads(line) for line in b"".join(batches.files.content(result_files(batch)[1])).splitlines()]
        assert [line["custom_id"] for line in lines] == [name for name, _, _ in rows]
        assert [line["error"]["code"] for line in lines[1:3]] == ["batch_cancelled", "invalid_request"]
        assert batches.reopen(batch) and [row.id for row in batches.open_rows("f")] == ids
        assert writes.call_count < len(rows) and store.pieces(ids[1]) == [KeptPiece(9)]
        assert store.request(ids[8]) == {"url": "/v1/completions", "effort": "low", "input": ['{"prompt": "1"}']}
        assert (store.get(ids[2]).error, store.get(ids[2]).image_tokens) == (None, 5)


def test_a_write_during_which_the_folder_goes_is_refused(path):
    def add_while_it_goes():
        with store.database.write():
            add(store, "a", "kept")
            shutil.rmtree(path.parent)

    with opened(path) as store:
        assert "try again" in refusal(503, add_while_it_goes)


def test_every_flipped_bit_of_a_piece_fails_an_unfinished_answer_and_costs_a_finished_one_nothing():
    pieces = [KeptPiece(token, content=text) for token, text in enumerate("abc")]
    stored = pieces[1].dump().encode()
    with opened(None) as store:
        for bit in range(8 * len(stored)):
            add(store, name := str(bit))
            store.append(name, 0, pieces)
            if is_finished := bit % 3 == 0:
                store.end(name, "completed")
            flipped = (int.from_bytes(stored) ^ 1 << bit).to_bytes(len(stored))
            with store.database.write() as db:
                db.execute("UPDATE pieces SET piece = CAST(? AS TEXT) WHERE position = 1", (flipped,))
            store.end(name, "completed")
            answer = store.whole(name)[0]
            assert (answer.status, answer.content) == (("completed", "abc") if is_finished else ("failed", "a"))
            store.reopen(name)
            assert is_finished or store.append(name, 1, pieces[1:]) and store.get(name).content == "abc"
            store.delete(name)


def test_a_full_disk_is_named_and_loses_nothing(path):
    with opened(path) as store:
        add(store, "a", "kept")
        with store.database.read() as db:
            db.execute("PRAGMA max_page_count = 1")  # SQLite then fails just as on a full disk
        assert "is full; free some space" in refusal(507, add, store, "b", "x" * 50_000)
        assert store.newest(5) == ["a"]
        with store.database.read() as db:
            db.execute("PRAGMA max_page_count = 100000")
        add(store, "b", "x" * 50_000)
        assert (store.newest(5), store.newest(5, after="b")) == (["b", "a"], ["a"])


def test_an_older_database_is_migrated_and_a_newer_or_damaged_one_is_left_untouched(path):
    with opened(path) as store:
        add(store, "a", "kept")
    with opened(path, migrations=[*MIGRATIONS, ["CREATE TABLE later (x)"]]) as store:
        assert store.request("a")["input"] == [{"content": "kept"}]
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT count(*) FROM later").fetchone() == (0,)
    for data, words in ((path.read_bytes(), "a newer Deltafin"), (b"not a database" * 99, "is damaged")):
        path.write_bytes(data)
        with opened(path) as store:
            assert words in refusal(500, add, store, "b")
        assert path.read_bytes() == data
