"""Search over every turn of every conversation: its message, its answer, and the names of its files and conversation.

It scans a folded copy of that text. So a word of one character is found as any other, in a language with no blanks too,
and a deleted row is gone at once, which it is not from a full-text index. A turn waits in `search_queue` until its
answer is complete and copied. Each search brings the copy up to date.
"""

import contextlib
import json
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from deltafin.answers.store import Store
from deltafin.errors import InputError
from deltafin.protocol.errors import ApiError
from deltafin.server.page.conversations import Conversations

MAX_QUERY_CHARACTERS = 200
MOST_RESULTS, MOST_OF_A_CONVERSATION = 50, 5
BEFORE_CHARACTERS, AFTER_CHARACTERS = 24, 100  # of a snippet
TURNS_AT_ONCE = 500  # in one transaction, so that other tabs are served while many are copied
_TERM = re.compile(r'["“]([^"“”]+)["”]|(\S+)')
_ACCENTS = re.compile("[\u0300-\u036f]")
_WAITING = """
    SELECT turn, answer, tokens FROM search_queue CROSS JOIN turns ON number = turn WHERE turn >= ? ORDER BY 1 LIMIT ?
"""
_TURN = """
    SELECT turns.id, conversation, answer, text, title, last, updated_at,
        (SELECT group_concat(name) FROM attachments JOIN pictures ON id = picture WHERE turn = turns.id) AS names
    FROM turns JOIN conversations ON conversations.id = conversation WHERE number = ?
"""


class Search:
    def __init__(self, conversations: Conversations, store: Store) -> None:
        self._database, self._store = conversations.database, store

    def find(self, query: str) -> dict[str, Any]:
        """The newest turns that have every word or "quoted phrase" of the query."""
        if len(query) > MAX_QUERY_CHARACTERS:
            raise InputError(f"A search can have up to {MAX_QUERY_CHARACTERS} characters; shorten it.", "query")
        terms = [term for phrase, word in _TERM.findall(query) if (term := fold(_one_line(phrase or word)).strip())]
        if not terms:
            return {"results": [], "more": False}
        self.catch_up()
        scan = f"""
            SELECT turn, conversation FROM search CROSS JOIN turns ON number = turn
            WHERE {" AND ".join(["instr(words, ?)"] * len(terms))} ORDER BY turn DESC
        """
        results, counts, more = list[dict[str, Any]](), Counter[str](), False
        with self._database.read() as db, contextlib.closing(db.execute(scan, list(map(_bytes, terms)))) as rows:
            for number, conversation in rows:
                if len(results) == MOST_RESULTS:
                    return {"results": results, "more": True}
                counts[conversation] += 1
                if counts[conversation] > MOST_OF_A_CONVERSATION:
                    more = True
                elif result := self._result(db.execute(_TURN, (number,)).fetchone(), max(terms, key=len)):
                    results.append(result)
        return {"results": results, "more": more}

    def forget(self, answer_ids: Sequence[str]) -> None:
        """Erase the copies of answers that are about to be deleted, and make none again."""
        query, rows = "SELECT number FROM turns WHERE answer IN (SELECT value FROM json_each(?))", []
        with contextlib.suppress(ApiError):  # unreadable conversations must not keep the API's answers from deletion
            rows = self._database.rows(query, json.dumps(list(answer_ids)))
        if rows:
            with self._database.write() as db:
                for (number,) in rows:
                    _copy(db, number, "", None)
                self._database.scrub()

    def catch_up(self, most: int = -1) -> None:
        """Copy the waiting turns that have changed, or only those among the `most` newest."""
        waiting = self._database.rows("SELECT turn FROM search_queue ORDER BY turn DESC LIMIT ?", most)[::-1]
        for (first,) in waiting[::TURNS_AT_ONCE]:  # each run of turns is read again inside its transaction
            with self._database.write(durable=False) as db:
                rows = db.execute(_WAITING, (first, TURNS_AT_ONCE)).fetchall()
                statuses = self._store.statuses(row["answer"] for row in rows)
                for number, answer_id, copied in rows:
                    if statuses.get(answer_id) == "completed":  # only such an answer can never grow
                        _copy(db, number, self._content(answer_id), None)
                        continue
                    tokens = self._store.row(answer_id)["tokens"] if answer_id in statuses else 0
                    if tokens != copied:
                        _copy(db, number, self._content(answer_id), tokens)
            self._database.settle(self._database.reserve(0))

    def _content(self, answer_id: str) -> str:
        with self._store.database.read():
            return self._store.get(answer_id).content if self._store.statuses([answer_id]) else ""

    def _result(self, turn: sqlite3.Row, term: str) -> dict[str, Any] | None:
        """With a snippet around the term. None if the answer has gone since it was copied."""
        for part, text in _parts(turn, self._content(turn["answer"])).items():
            if (place := fold(text).find(term)) >= 0:
                start, end = _unfolded(text, place), _unfolded(text, place + len(term) - 1) + 1
                before = f"…{text[start - BEFORE_CHARACTERS : start]}" if start > BEFORE_CHARACTERS else text[:start]
                after = f"{text[end : end + AFTER_CHARACTERS]}…" if end + AFTER_CHARACTERS < len(text) else text[end:]
                return {
                    "conversation": turn["conversation"],
                    "turn": turn["last" if part == "title" else "id"],
                    "title": json.loads(turn["title"]),
                    "updated_at": turn["updated_at"],
                    "part": part,
                    "snippet": [before, text[start:end], after],
                }
        return None


def _copy(db: sqlite3.Connection, number: int, content: str, tokens: int | None) -> None:
    """`tokens` are those of the answer so far, or None if it will not change."""
    if (turn := db.execute(_TURN, (number,)).fetchone()) is None:  # it was deleted meanwhile
        return
    words = "\n".join(map(fold, _parts(turn, content).values()))
    db.execute("REPLACE INTO search VALUES (?, ?)", (number, _bytes(words)))
    if tokens is None:
        db.execute("DELETE FROM search_queue WHERE turn = ?", (number,))
    else:
        db.execute("REPLACE INTO search_queue VALUES (?, ?)", (number, tokens))


def _parts(turn: sqlite3.Row, content: str) -> dict[str, str]:
    """The title counts as a part of the first turn."""
    names = json.loads(f"[{turn['names'] or ''}]")  # each is stored as JSON
    parts = {"text": " ".join([*names, json.loads(turn["text"])]), "content": content}
    if turn["id"] == turn["conversation"]:
        parts["title"] = json.loads(turn["title"])
    return {name: _one_line(text) for name, text in parts.items()}


def fold(text: str) -> str:
    """Without differences of case, width and accent. The voicing marks of kana stay, since they make another word.

    The marks of bold text and code go, since the page does not show them.
    """
    text = text.replace("*", "").replace("`", "")
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _unfolded(text: str, place: int) -> int:
    """The index in `text` of the character that is at `place` in `fold(text)`, found by bisection."""
    low, high = 0, len(text)
    while high - low > 1:
        middle, previous = (low + high) // 2, max(0, low - 1)  # a mark may join the character before it
        if (length := len(fold(text[previous:middle])) - len(fold(text[previous:low]))) <= place:
            low, place = middle, place - length
        else:
            high = middle
    return low


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
