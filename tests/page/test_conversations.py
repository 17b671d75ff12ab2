"""The stored conversations, and the requests that they become, with no server."""

import contextlib
import sqlite3
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from deltafin.answers.database import Database
from deltafin.answers.store import MIGRATIONS, Store
from deltafin.protocol.errors import ApiError
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import (
    TITLE_CHARACTERS,
    UNSENT_DAYS,
    Attachment,
    Conversations,
    Question,
    StoredFile,
    TurnSettings,
)
from deltafin.settings import Settings

USUAL = TurnSettings("", "low", None)


def test_version_1_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "conversations.sqlite")) as db:
        db.executescript((support.REPO / "tests" / "data" / "conversations-v1.sql").read_text())
    conversations = Conversations(tmp_path)
    (summary,) = conversations.listing()
    assert (summary.title, summary.answer, summary.unread) == ("土星", "resp_3", True)
    tree = conversations.tree(summary.id)
    assert [turn.answer for turn in tree.branch(summary.last)] == ["resp_1", "resp_3"]
    assert [conversations.question(tree.turns[each]).text for each in tree.children[summary.id]] == ["Why?", "Why not?"]
    assert conversations.question(tree.turns[summary.last]).settings == TurnSettings("Be brief.", "max", 0.5)
    conversations.database.close()


def test_version_2_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "conversations.sqlite")) as db:
        db.executescript((support.REPO / "tests" / "data" / "conversations-v2.sql").read_text())
    conversations = Conversations(tmp_path)
    (summary,) = conversations.listing()
    (attachment,) = conversations.attachments(conversations.find_turn(summary.last))
    assert attachment[1:] == ("赤.png", 32, 24, 24, {"width": 16, "height": 12, "limit": "the model's limits"}, None)
    assert conversations.file(attachment.id) == (attachment.id, "赤.png", b"preview")
    assert conversations.file_data(attachment.id) == b"file"
    conversations.database.close()


def test_settings_and_the_branch_are_those_last_asked_in():
    conversations, brief = Conversations(None), TurnSettings("Be brief.", "max", 0.5)
    conversations.add("A", Question(None, None, "A", USUAL), "resp_A")
    for turn, parent in (("B", "A"), ("B2", "A"), ("C", "B"), ("D", "C"), ("A2", None)):
        conversations.add(turn, Question("A", parent, turn, brief if turn == "A2" else USUAL), f"resp_{turn}")
    assert [conversations.tree("A").newest_end(turn) for turn in ("A", "B2", "A2")] == ["D", "B2", "A2"]
    conversations.show("A", "D")
    assert conversations.settings("A") == brief
    conversations.database.close()


def test_the_list_can_be_cut_to_the_newest():
    conversations = Conversations(None)
    for name in "abc":
        conversations.add(name, Question(None, None, name, USUAL), f"resp_{name}")
    assert [summary.id for summary in conversations.listing(2)] == ["c", "b"]
    assert conversations.missing(["a", "x"]) == ["x"]
    conversations.database.close()


def test_a_picture_that_was_never_sent_is_deleted_in_time_and_one_that_was_sent_is_not(monkeypatch):
    conversations, now = Conversations(None), time.time()
    for picture, days in (("sent", 0), ("old", 0), ("recent", 2), ("new", UNSENT_DAYS + 1)):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        conversations.add_file(StoredFile(picture, "a.png", b"preview"), b"file")
        if picture == "sent":
            conversations.add("a", Question(None, None, "", USUAL), "resp_1", [Attachment(picture, "a", 4, 4, 9, None)])
    assert all(map(conversations.file_data, ("sent", "recent", "new")))
    with pytest.raises(ApiError, match="add it again"):
        conversations.file("old")
    conversations.database.close()


@given(st.text(st.characters(exclude_categories=())).filter(str.strip), st.integers(1, 30))
def test_any_text_is_stored_exactly_and_gives_a_short_title(piece, times):
    conversations, text = Conversations(None), "|".join([piece] * times)
    turn = conversations.add("a", Question(None, None, text, USUAL), "resp_1")
    title = conversations.get("a").title
    assert conversations.question(turn).text == text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    assert 0 < len(title) <= TITLE_CHARACTERS and "\n" not in title
    conversations.database.close()


@pytest.mark.parametrize(("toy", "chosen", "temperature"), [(False, None, 1), (True, None, 0), (False, 0.0, 0)])
def test_the_page_samples_as_moonshot_recommends_except_on_the_toy(toy, chosen, temperature):
    settings = Settings.from_env()
    chat = Chat(ResponseService(Store(Database(None, MIGRATIONS), 1), Dispatcher(0), settings), settings, toy)
    request = chat.request(Question(None, None, "Hi", TurnSettings("", "low", chosen)))
    assert (request["temperature"], request["top_p"]) == (temperature, 0.95)
    chat.conversations.database.close()
