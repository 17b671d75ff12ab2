"""The list and the open conversation as a tab shows them, less whatever that tab already has.

A turn's stamp changes whenever its view would, and is known without reading its text. So asking what is new costs
little, however long the conversation is.
"""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from deltafin.server.body import to_json
from deltafin.server.kept.answer import OPEN, KeptAnswer
from deltafin.server.page import markdown
from deltafin.server.page.chat import Chat
from deltafin.server.page.conversations import Summary, Tree, Turn

TURNS_AT_ONCE = 20  # so that the end of a long conversation shows before the rest is rendered
_MISSING = "missing"  # the status of an answer that was deleted through the API
_STATUSES = {"queued": "waiting", "in_progress": "working"}
_NEWSWORTHY = ("completed", "incomplete", "failed")


def listing(chat: Chat) -> list[dict[str, Any]]:
    summaries = chat.conversations.listing()
    statuses = chat.keeper.store.statuses(summary.answer for summary in summaries)
    return [_entry(summary, statuses.get(summary.answer, _MISSING)) for summary in summaries]


def tag(view: object) -> str:
    return hashlib.sha256(to_json(view)).hexdigest()[:16]


def thread(chat: Chat, conversation: str, have: Mapping[str, object]) -> dict[str, Any]:
    """`have` has the stamp of each turn that the tab holds. Call it within one read of the conversations."""
    summary, tree = chat.conversations.get(conversation), chat.conversations.tree(conversation)
    branch, store = tree.branch(summary.last), chat.keeper.store
    with store.database.read():
        statuses = store.statuses(turn.answer for turn in branch)
        tokens = store.tokens(summary.answer) if summary.answer in statuses else 0
    stamps = {turn.id: _stamp(tree, turn, statuses.get(turn.answer, _MISSING)) for turn in branch}
    stamps[summary.last] += f" {tokens}"
    changed = [turn for turn in branch if have.get(turn.id) != stamps[turn.id]]
    return {
        "id": summary.id,
        "title": summary.title,
        "order": list(stamps),
        "turns": [_turn(chat, tree, turn) | {"stamp": stamps[turn.id]} for turn in changed[-TURNS_AT_ONCE:]],
        "more": len(changed) > TURNS_AT_ONCE,
        "settings": asdict(chat.conversations.question(branch[-1]).settings),
        "progress": _progress(chat, summary, statuses.get(summary.answer)),
    }


def _entry(summary: Summary, status: str) -> dict[str, Any]:
    state = {"status": _STATUSES.get(status, status), "unread": summary.unread and status in _NEWSWORTHY}
    return {"id": summary.id, "title": summary.title, "updated_at": summary.updated_at, **state}


def _stamp(tree: Tree, turn: Turn, status: str) -> str:
    return f"{status} {len(tree.children[turn.parent])} {len(tree.children[turn.id])}"


def _turn(chat: Chat, tree: Tree, turn: Turn) -> dict[str, Any]:
    answer = chat.answer(turn) or KeptAnswer(turn.answer, "", "", 0, 0, 0, status=_MISSING)
    return {
        "id": turn.id,
        "parent": turn.parent,
        "text": chat.conversations.question(turn).text,
        "pictures": [attachment._asdict() for attachment in chat.conversations.attachments(turn)],
        "versions": _versions(tree.children[turn.parent], turn.id),
        "status": _STATUSES.get(answer.status, answer.status),
        "can_continue": answer.status in ("cancelled", "failed") and not tree.children[turn.id],
        "error": answer.error,
        "reasoning": answer.reasoning,
        "content": answer.content,
        "html": markdown.render(answer.content),
        "tokens": answer.tokens,
        "cached_tokens": answer.cached_tokens,
        "seconds": answer.ended_at and answer.ended_at - answer.created_at,
    }


def _versions(siblings: list[str], turn_id: str) -> dict[str, Any]:
    number, padded = siblings.index(turn_id) + 1, [None, *siblings, None]
    return {"number": number, "count": len(siblings), "earlier": padded[number - 1], "later": padded[number + 1]}


def _progress(chat: Chat, summary: Summary, status: str | None) -> dict[str, Any]:
    """`seconds` are counted here, since a phone's clock may differ."""
    progress = chat.keeper.progress(summary.answer) if status in OPEN else None
    return {**(progress or {}), "seconds": time.time() - summary.updated_at}
