"""How long a message would wait for its answer to start.

The engine knows its speed only once it has worked, and the first message after a start is often the longest. So the
last speeds that were measured with each set-up are stored.
"""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

from deltafin.engine.pace import Speeds
from deltafin.server.errors import ApiError
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import Attachment, Question
from deltafin.server.worker import Worker

LONG_TOKENS = 500  # from here on the wait is shown even if it is short or unknown
_WORTH_STORING = 0.2  # a relative change of speed


def speeds(chat: Chat, measured: Speeds) -> Speeds:
    """Stores those that were measured, and fills in the others."""
    database, key = chat.conversations.database, json.dumps(chat.about.key)
    with database.read() as db:
        row = db.execute("SELECT prompt_token_s, token_s FROM speeds WHERE model = ?", (key,)).fetchone()
    stored = Speeds(*(row or (None, None)))
    known = Speeds(measured.prompt_token_s or stored.prompt_token_s, measured.token_s or stored.token_s)
    if not all(map(_is_near, known, stored)):
        with contextlib.suppress(ApiError), database.write(durable=False) as db:  # a full disk must not hide answers
            db.execute("INSERT OR REPLACE INTO speeds VALUES (?, ?, ?)", (key, *known))
    return known


def estimate(chat: Chat, worker: Worker, question: Question, attachments: Sequence[Attachment]) -> dict[str, Any]:
    """Raises InputError, as sending would, for a prompt that the context cannot hold."""
    request = chat.request(question, earlier_pictures=False)  # this runs at each pause in typing, and they are large
    tokens = chat.keeper.prepare(request).prompt_tokens + _earlier_picture_tokens(chat, question)
    saved, rereads = _saved_tokens(chat, question)
    new_tokens = max(1, tokens - saved)
    seconds = worker.expected_wait_s(new_tokens)
    if seconds is None and (token_s := speeds(chat, worker.speeds()).prompt_token_s):
        seconds = new_tokens * token_s
    return {
        "new_tokens": new_tokens,
        "seconds": seconds,
        "rereads": rereads,
        "is_long": new_tokens >= LONG_TOKENS,
        "pictures": [attachment._asdict() for attachment in attachments],
    }


def _earlier_picture_tokens(chat: Chat, question: Question) -> int:
    with chat.conversations.database.read():
        branch = chat.conversations.tree(question.conversation).branch(question.parent)
        return sum(attachment.tokens for turn in branch for attachment in chat.conversations.attachments(turn))


def _saved_tokens(chat: Chat, question: Question) -> tuple[int, bool]:
    """Those that the turn before should have left a saved state for, and whether new settings make that useless."""
    with chat.conversations.database.read():
        if (parent := chat.conversations.find_turn(question.parent or "")) is None:
            return 0, False
        before, now = chat.conversations.question(parent).settings, question.settings
    if (before.system, before.effort) != (now.system, now.effort):  # both stand at the start of the prompt
        return 0, True
    answer = chat.answer(parent)
    if answer is None or answer.tokens == 0:
        return 0, False
    return answer.prompt_tokens + (answer.tokens if answer.status == "completed" else 0), False


def _is_near(one: float | None, other: float | None) -> bool:
    return math.isclose(one or 0, other or 0, rel_tol=_WORTH_STORING)
