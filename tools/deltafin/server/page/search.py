"""Search over every turn of every conversation: its message, its answer, and the names of its files and conversation.

It scans a folded copy of that text. So a word of one character is found as any other, in a language with no blanks too,
and a deleted row is gone at once, which it is not from a full-text index. Each search brings the copy up to date.
"""

import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from deltafin.answers.store import Store
from deltafin.errors import InputError
from deltafin.protocol.errors import ApiError
from deltafin.server.page.conversations import Conversations, Turn

MAX_QUERY_CHARACTERS = 200
MOST_RESULTS, MOST_OF_A_CONVERSATION = 50, 5
BEFORE_CHARACTERS, AFTER_CHARACTERS = 24, 100  # of a snippet
TURNS_AT_ONCE = 500  # in one transaction, so that other tabs are served while many are copied
_TERM = re.compile(r'["“]([^"“”]+)["”]|(\S+)')
_ACCENTS = re.compile("[\u0300-\u036f]")
_TURN = "id, conversation, parent, answer"


class Search:
    def __init__(self, conversations: Conversations, store: Store) -> None:
        self._conversations, self._database, self._store = conversations, conversations.database, store

    def find(self, query: str) -> dict[str, Any]:
        """The newest turns that have every word or "quoted phrase" of the query."""
        if len(query) > MAX_QUERY_CHARACTERS:
            raise InputError(f"A search can have up to {MAX_QUERY_CHARACTERS} characters; shorten it.", "query")
        terms = [term for phrase, word in _TERM.findall(query) if (term := fold(_one_line(phrase or word)).strip())]
        if not terms:
            return {"results": [], "more": False}
        self._catch_up()
        scan = f"""
            SELECT {_TURN} FROM search CROSS JOIN turns ON number = turn
            WHERE {" AND ".join(["instr(words, ?)"] * len(terms))} ORDER BY turn DESC
        """
        results, counts, more = list[dict[str, Any]](), Counter[str](), False
        with self._database.read() as db, contextlib.closing(db.execute(scan, list(map(_bytes, terms)))) as rows:
            for turn in map(Turn._make, rows):
                if len(results) == MOST_RESULTS:
                    return {"results": results, "more": True}
                counts[turn.conversation] += 1
                if counts[turn.conversation] > MOST_OF_A_CONVERSATION:
                    more = True
                elif result := self._result(turn, terms):
                    results.append(result)
        return {"results": results, "more": more}

    def forget(self, answer_ids: Sequence[str]) -> None:
        """Erase the copies of answers that are about to be deleted, and make none again."""
        rows = []
        with contextlib.suppress(ApiError):  # unreadable conversations must not keep the API's answers from deletion
            query = f"SELECT number, {_TURN} FROM turns WHERE answer IN (SELECT value FROM json_each(?))"
            rows = self._database.rows(query, json.dumps(list(answer_ids)))
        if rows:
            with self._database.write():
                for number, *turn in rows:
                    self._copy(number, Turn(*turn), "", None)
                self._database.scrub()

    def _catch_up(self) -> None:
        query = f"SELECT number, tokens, {_TURN} FROM search_queue CROSS JOIN turns ON number = turn"
        waiting = self._database.rows(query)
        for start in range(0, len(waiting), TURNS_AT_ONCE):
            with self._database.write(durable=False) as db:
                batch = waiting[start : start + TURNS_AT_ONCE]
                statuses = self._store.statuses(row["answer"] for row in batch)
                for number, copied, *columns in batch:
                    turn = Turn(*columns)
                    status = statuses.get(turn.answer)
                    tokens: int | None = None  # only a completed answer can never grow
                    if status != "completed":
                        tokens = self._store.status_and_tokens(turn.answer)[1] if status else 0
                    is_waiting = db.execute("SELECT 1 FROM search_queue WHERE turn = ?", (number,)).fetchone()
                    if (tokens is None or tokens != copied) and is_waiting and self._conversations.find_turn(turn.id):
                        self._copy(number, turn, self._content(turn), tokens)
            self._database.settle(self._database.reserve(0))

    def _copy(self, number: int, turn: Turn, content: str, tokens: int | None) -> None:
        """`tokens` are those of the answer so far, or None if it will not change."""
        words = "\n".join(map(fold, self._parts(turn, content).values()))
        with self._database.write() as db:
            db.execute("REPLACE INTO search VALUES (?, ?)", (number, _bytes(words)))
            db.execute("DELETE FROM search_queue WHERE turn = ?", (number,))
            if tokens is not None:
                db.execute("INSERT INTO search_queue VALUES (?, ?)", (number, tokens))

    def _content(self, turn: Turn) -> str:
        with self._store.database.read():
            return self._store.get(turn.answer).content if self._store.statuses([turn.answer]) else ""

    def _parts(self, turn: Turn, content: str) -> dict[str, str]:
        """The title counts as a part of the first turn."""
        names = [attachment.name for attachment in self._conversations.attachments(turn)]
        parts = {"text": " ".join([*names, self._conversations.question(turn).text]), "content": content}
        if turn.id == turn.conversation:
            parts["title"] = self._conversations.get(turn.conversation).title
        return {name: _one_line(text) for name, text in parts.items()}

    def _result(self, turn: Turn, terms: list[str]) -> dict[str, Any] | None:
        """It shows the longest term. None if the answer has gone since it was copied."""
        summary, term = self._conversations.get(turn.conversation), max(terms, key=len)
        for part, text in self._parts(turn, self._content(turn)).items():
            if (place := fold(text).find(term)) >= 0:
                start, end = _unfolded(text, place), _unfolded(text, place + len(term) - 1) + 1
                before = "…" * (start > BEFORE_CHARACTERS) + text[max(0, start - BEFORE_CHARACTERS) : start]
                after = text[end : end + AFTER_CHARACTERS] + "…" * (end + AFTER_CHARACTERS < len(text))
                return {
                    "conversation": summary.id,
                    "turn": summary.last if part == "title" else turn.id,
                    "title": summary.title,
                    "updated_at": summary.updated_at,
                    "part": part,
                    "snippet": [before, text[start:end], after],
                }
        return None


def fold(text: str) -> str:
    """Without differences of case, width and accent. The voicing marks of kana stay, since they make another word.

    The marks of bold text and code go, since the page does not show them.
    """
    text = text.replace("*", "").replace("`", "")
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _unfolded(text: str, place: int) -> int:
    """The character of the text that becomes this one of `fold(text)`."""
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
