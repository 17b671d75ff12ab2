"""Slow work for one tab holds no lock that the others need."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from chatting import new_id
from deltafin import memory
from deltafin.answers.store import Store
from deltafin.protocol.body import Fields
from deltafin.protocol.errors import ApiError
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept.service import ResponseService
from deltafin.server.page import routes
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import Question, TurnSettings
from deltafin.settings import Settings

USUAL = TurnSettings("", "low", None)


@pytest.fixture
def chat():
    settings = Settings.from_env({"K3_STATE_GB": "0"})
    yield (chat := Chat(ResponseService(Store.of(settings), Dispatcher(1), settings), settings))
    chat.store.database.close()
    chat.conversations.database.close()


@pytest.fixture
def another_tab():
    with ThreadPoolExecutor(1) as pool:
        yield lambda call, *arguments: pool.submit(call, *arguments).result(20)


def plant(chat, content):
    chat.store.add(KeptAnswer(turn := new_id(), "planted", "planted", 0, 0, 1), {"input": []})
    chat.store.append(turn, 0, [KeptPiece(1, "", content)])
    chat.store.end(turn, "cancelled")
    chat.conversations.add(turn, Question(None, None, "?", USUAL), turn)
    return turn


def test_a_formula_that_found_no_memory_is_typeset_at_a_later_poll(chat, another_tab, monkeypatch):
    def poll(*turns):
        have = {turn["id"]: turn["stamp"] for turn in turns}
        return routes._sync(chat, Fields({"open": conversation, "have": have}))["thread"]["turns"]

    def refuse(*arguments, **options):
        another_tab(chat.conversations.listing)
        raise memory.NoMemory("There is none.")

    conversation = plant(chat, "$x + 31415$")
    with monkeypatch.context() as short:
        short.setattr(memory, "reserve", refuse)
        (first,) = poll()
    (second,) = poll(first)
    assert "<math" not in first["html"] and "<math" in second["html"] and poll(second) == []


def test_a_message_is_parsed_without_the_lock_and_refused_if_its_history_changed_meanwhile(chat, another_tab):
    def go_on():
        chat.resume(first)
        chat.store.append(first, 1, [KeptPiece(2, "", " and Rhea")])
        chat.store.end(first, "completed")

    first = plant(chat, "Titan")
    chat.kept.parse = lambda body: another_tab(go_on) or SimpleNamespace()
    with pytest.raises(ApiError, match="has changed"):
        chat.ask(new_id(), Question(first, first, "Why?", USUAL))
    assert chat.store.newest(9) == [first]
