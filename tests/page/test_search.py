"""Search over the stored conversations, and through the server."""

import contextlib

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from chatting import SATURN, new_id
from deltafin.answers.database import Database
from deltafin.answers.store import MIGRATIONS, Store
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.page.chat import COPIED_WHEN_ASKING
from deltafin.server.page.conversations import Conversations, Question, TurnSettings
from deltafin.server.page.search import MAX_QUERY_CHARACTERS, MOST_OF_A_CONVERSATION, MOST_RESULTS, Search


class Shelf:
    def __init__(self, folder=None):
        self.store = Store(Database(folder and folder / "answers.sqlite", MIGRATIONS), 10**10)
        self.conversations = Conversations(folder)
        self.search = Search(self.conversations, self.store)

    def add(self, text, content, conversation=None, parent=None, status="completed"):
        """Returns the turn's id, which is also its answer's."""
        self.store.add(KeptAnswer(turn := new_id(), "planted", "planted", 0, 0, 1), {"input": []})
        self.store.append(turn, 0, [KeptPiece(1, "Reasoning.", content)])
        self.store.end(turn, status)
        self.conversations.add(turn, Question(conversation, parent, text, TurnSettings("", "low", None)), turn)
        return turn

    def found(self, query):
        return [(each["turn"], each["part"], each["snippet"][1]) for each in self.search.find(query)["results"]]

    def close(self):
        self.store.database.close()
        self.conversations.database.close()


@pytest.fixture
def shelf():
    yield (shelf := Shelf())
    shelf.close()


@pytest.mark.parametrize(
    ("query", "match"),
    [
        ("星", "星"),
        ("土星", "土星"),
        ("ガス", "ｶﾞｽ"),
        ("衛星　ＴＩＴＡＮ", "Titan"),
        ("cafe", "Café"),
        ("STRASSE", "Straße"),
        ('"very big"', "very big"),
        ("50%", "50%"),
        ("a_b", "a_b"),
        ("重要：これ", "重要：**これ"),
        ('"run make now"', "run `make` now"),
        ('"big very"', None),
        ("titan rhea", None),
        ("カス", None),
        ("%%", None),
        ("t_tan", None),
        ("t*n", None),
        ("' OR 1=1 --", None),
        ("reasoning", None),
        (' "  " ', None),
    ],
)
def test_words_are_found_in_any_language_and_a_query_is_only_text(shelf, query, match):
    turn = shelf.add(
        "?", "ﬁ… 土星はｶﾞｽ惑星で、衛星は Titan. Café Straße is very\n big, 50% of a_b. **重要：**これ run `make` now"
    )
    assert shelf.found(query) == ([(turn, "content", match)] if match else [])


@given(st.text(max_size=40), st.text("aÉß土ｶ%\\'\0\ud800", min_size=1, max_size=5), st.text(max_size=200))
def test_any_word_of_a_message_is_found_and_marked(before, word, after):
    shelf, word = Shelf(), f"qq{word}qq"
    turn = shelf.add(f"{before} {word} {after}", "")
    assert shelf.found(word) == [(turn, "text", word)]
    shelf.close()


def test_a_result_names_its_turn_on_any_branch_and_a_title_the_one_that_is_shown(shelf):
    first = shelf.add("Moons?", "Titan.")
    hidden, last = shelf.add("Why?", "Methane.", first, first), shelf.add("How?", "Ice.", first, first)
    assert shelf.found("methane why") == [(hidden, "content", "Methane")]
    for title in ("Homework", "Taxes"):
        shelf.conversations.rename(first, title)
        assert shelf.found(title) == [(last, "title", title)]
    assert shelf.found("homework") == []


def test_an_answer_is_found_as_far_as_it_has_got(shelf):
    turn = shelf.add("Moons?", "Titan", status="cancelled")
    assert shelf.found("titan") and not shelf.found("rhea")
    shelf.store.reopen(turn)
    shelf.store.append(turn, 1, [KeptPiece(2, "", " and Rhea")])
    assert shelf.found("rhea") == [(turn, "content", "Rhea")]


def test_the_newest_come_first_and_one_conversation_does_not_crowd_out_the_others(shelf, monkeypatch):
    monkeypatch.setattr("deltafin.server.page.search.TURNS_AT_ONCE", 9)
    others = [shelf.add("moon", "") for _ in range(MOST_RESULTS)]
    turns = [shelf.add("moon long", "", others[0]) for _ in range(MOST_OF_A_CONVERSATION + 1)]
    expected = [*turns[:0:-1], *others[::-1]][:MOST_RESULTS]
    assert [turn for turn, _, _ in shelf.found("moon")] == expected
    assert [shelf.search.find(query)["more"] for query in ("moon", "long", "sun")] == [True, True, False]


def test_the_route_finds_a_real_answer_and_is_guarded_as_the_list_is(toy):
    toy.last_turn(turn := toy.send(SATURN, effort="none"))
    (result,) = toy.do("search", query="iapetus")["results"]
    assert (result["conversation"], result["turn"], result["snippet"][1:]) == (turn, turn, ["Iapetus", "."])
    for headers in ({"authorization": "Bearer wrong"}, {"origin": "http://other.example"}):
        refusals = {toy.call("POST", path, {"query": "a"}, **headers).status_code for path in ("search", "sync")}
        assert refusals in ({401}, {403})
    for query in (7, "a" * (MAX_QUERY_CHARACTERS + 1)):
        assert toy.call("POST", "search", {"query": query}).status_code == 400


def test_asking_copies_the_newest_turns_so_that_few_are_left_for_the_first_search(toy):
    first = toy.plant([(f"Message {n}", "", "Quokka.") for n in range(COPIED_WHEN_ASKING + 2)])
    toy.hold_after(0)
    toy.send("Another")
    with contextlib.closing(Conversations(toy.folder / "root" / "k3-answers").database) as database:
        assert len(database.rows("SELECT * FROM search")) == COPIED_WHEN_ASKING
    assert [each["turn"] for each in toy.do("search", query='"message 0" quokka')["results"]] == [first]


def test_what_is_deleted_leaves_nothing_in_any_file(toy):
    def stored(word):
        return [file.name for file in toy.folder.glob("root/k3-answers/*.sqlite*") if word in file.read_bytes().lower()]

    kept = toy.plant([(f"Kept {n}", "", "Filler. " * 9 * n) for n in range(20)] + [("Last", "", "Quokka.")])
    gone = toy.plant([(f"Wombat {n}", "", "Numbat. " * 70 * n) for n in range(20)])
    assert toy.do("search", query="wombat numbat")["results"] and "conversations" in "".join(stored(b"quokka"))
    assert toy.call("DELETE", f"conversations/{gone}").ok
    assert stored(b"wombat") == stored(b"numbat") == toy.do("search", query="wombat")["results"] == []

    headers = {"authorization": f"Bearer {toy.key}"}
    newest = requests.get(f"{toy.url}/v1/responses", headers=headers).json()["data"][0]["id"]
    assert requests.delete(f"{toy.url}/v1/responses/{newest}", headers=headers).ok
    assert stored(b"quokka") == toy.do("search", query="quokka")["results"] == []
    assert [each["conversation"] for each in toy.do("search", query="last")["results"]] == [kept]
