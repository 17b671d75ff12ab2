"""What a tab is shown: the model, the list, the open conversation, the wait of a message, and the exports.

A tab is sent only what it does not have. A turn's stamp changes whenever its view would, and is known without reading
its text. So asking what is new costs little, however long the conversation is.
"""

import hashlib
import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from deltafin.errors import InputError
from deltafin.pictures.reader import MOST_BYTES
from deltafin.protocol.body import to_json
from deltafin.protocol.responses_output import OPEN, KeptAnswer
from deltafin.server.page import markdown
from deltafin.server.page.chat import Chat, is_said
from deltafin.server.page.conversations import ConversationSummary, Question, Tree, Turn
from deltafin.text.message_files import as_markdown
from deltafin.text.parts import file_part, picture_part, to_data_url

TOY_QUESTIONS = (
    "What are the three largest moons of Saturn?",
    "What is the capital of France?",
    "Say hello in Japanese.",
    "Repeat this passage: The fishing boats turned for home, and the harbour slowly grew quiet.",
)
TOY_PICTURE_QUESTION = "What colour is this?"
LONG_TOKENS = 500  # from here on a message's wait is shown even if it is short or unknown
TURNS_AT_ONCE = 20  # so that the end of a long conversation shows before the rest is rendered
_MISSING = "missing"  # the status of an answer that was deleted through the API
_FOR_NOW = "?"  # ends the stamp of a turn with formulas that could not be typeset just then
_STATUSES = {"queued": "waiting", "in_progress": "working"}
_NEWSWORTHY = ("completed", "incomplete", "failed")
_UNFINISHED = {"cancelled": "was stopped here", "incomplete": "was cut off here", "failed": "failed here"}


def model(chat: Chat) -> dict[str, Any]:
    dispatcher, name, setup = chat.kept.dispatcher, "Loading", ""
    if loaded := dispatcher.loaded:
        chosen, source = loaded.engine.setup, "" if chat.toy else f"{loaded.weights.label} · "
        name = f"Kimi {loaded.config.release.upper()}"
        setup = f"{source}{chosen.device} · {chosen.spine} spine · context of {loaded.engine.max_context:,} tokens"
        setup += f" · lossy: {', '.join(chosen.lossy)}" if chosen.lossy else ""
    return {
        "ready": loaded is not None,
        "stage": dispatcher.stage,
        "name": "The toy model, not Kimi K3" if chat.toy else name,
        "setup": setup,
        "toy": chat.toy,
        "questions": TOY_QUESTIONS if chat.toy else (),
        "picture_question": TOY_PICTURE_QUESTION if chat.toy else None,
        "most_file_bytes": MOST_BYTES,
        "effort": chat.effort,
        "greedy": chat.greedy,
        "temperature": chat.temperature,
        "token_s": loaded.engine.cost.seconds() if loaded and loaded.engine.cost.is_known else None,
        "in_memory": chat.conversations.database.path is None,
    }


def listing(chat: Chat, most: int, open_id: str | None) -> tuple[list[dict[str, Any]], bool]:
    """The newest conversations and the open one, and whether there are older ones."""
    newest = chat.conversations.listing(most + 1)
    summaries = newest[:most]
    if open_id and all(summary.id != open_id for summary in summaries):
        summaries.append(chat.conversations.get(open_id))
    statuses = chat.store.statuses(summary.answer for summary in summaries)
    return [_entry(summary, statuses.get(summary.answer, _MISSING)) for summary in summaries], len(newest) > most


def tag(view: object) -> str:
    return hashlib.sha256(to_json(view)).hexdigest()[:16]


def thread(chat: Chat, conversation: str, have: Mapping[str, object], around: str | None) -> dict[str, Any]:
    """Call it within one read of the conversations, and `add_html` for each of its turns afterwards.

    `have` has the stamp of each turn that the tab holds. It gets those nearest to the turn `around`, or to the end.
    """
    summary, tree = chat.conversations.get(conversation), chat.conversations.tree(conversation)
    branch, store = tree.branch(summary.last), chat.store
    with store.database.read():
        statuses = store.statuses(turn.answer for turn in branch)
        tokens = store.status_and_tokens(summary.answer)[1] if summary.answer in statuses else 0
    stamps = {turn.id: _stamp(tree, turn, statuses.get(turn.answer, _MISSING)) for turn in branch}
    stamps[summary.last] += f" {tokens}"
    changed = [place for place, turn in enumerate(branch) if have.get(turn.id) != stamps[turn.id]]
    retries = {place for place in changed if have.get(branch[place].id) == stamps[branch[place].id] + _FOR_NOW}
    changed = [place for place in changed if place not in retries] or sorted(retries)[-1:]
    middle = list(stamps).index(around if around in stamps else summary.last)
    nearest = [branch[at] for at in sorted(sorted(changed, key=lambda at: abs(at - middle))[:TURNS_AT_ONCE])]
    return {
        "id": summary.id,
        "title": summary.title,
        "order": list(stamps),
        "turns": [_turn(chat, tree, turn) | {"stamp": stamps[turn.id]} for turn in nearest],
        "more": len(changed) > TURNS_AT_ONCE,
        "settings": asdict(chat.conversations.settings(conversation)),
        "progress": _progress(chat, summary, statuses.get(summary.answer)),
    }


def add_html(turn: dict[str, Any]) -> None:
    """It may wait for a child process, so hold no lock."""
    turn["html"], is_final = markdown.render(turn["content"])
    turn["stamp"] += "" if is_final else _FOR_NOW


def _entry(summary: ConversationSummary, status: str) -> dict[str, Any]:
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
        "files": [attachment._asdict() for attachment in chat.conversations.attachments(turn)],
        "versions": _versions(tree.children[turn.parent], turn.id),
        "status": _STATUSES.get(answer.status, answer.status),
        "can_continue": _has_more_to_come(chat, answer) and not tree.children[turn.id],
        "error": answer.error,
        "reasoning": answer.reasoning,
        "content": answer.content,
        "tokens": answer.tokens,
        "cached_tokens": answer.cached_tokens,
        "seconds": answer.ended_at and answer.ended_at - answer.created_at,
    }


def _has_more_to_come(chat: Chat, answer: KeptAnswer) -> bool:
    loaded = chat.kept.dispatcher.loaded
    fills_the_context = loaded and answer.prompt_tokens + answer.tokens > loaded.engine.max_context
    return answer.status in ("cancelled", "failed") or (answer.status == "incomplete" and not fills_the_context)


def _versions(siblings: list[str], turn_id: str) -> dict[str, Any]:
    number, padded = siblings.index(turn_id) + 1, [None, *siblings, None]
    return {"number": number, "count": len(siblings), "earlier": padded[number - 1], "later": padded[number + 1]}


def _progress(chat: Chat, summary: ConversationSummary, status: str | None) -> dict[str, Any]:
    """`seconds` are counted here, since a phone's clock may differ."""
    progress = chat.kept.background.progress(summary.answer) if status in OPEN else None
    return {**(progress or {}), "seconds": time.time() - summary.updated_at}


def estimate(chat: Chat, question: Question) -> dict[str, Any]:
    """Raises InputError, as sending would, for a prompt that the context cannot hold."""
    attachments = [chat.attach(file) for file in question.files]
    tokens = chat.kept.parse(chat.request(question, with_files=False)).prompt_tokens  # it runs at each pause in typing
    tokens += sum(attachment.tokens for attachment in attachments) + _earlier_file_tokens(chat, question)
    if tokens > (most := chat.kept.dispatcher.model.engine.max_context):
        raise InputError(
            f"With its files the prompt has {tokens:,} tokens, but the context holds {most:,}; leave one out."
        )
    saved, rereads = _saved_tokens(chat, question)
    new_tokens = max(1, tokens - saved)
    return {
        "new_tokens": new_tokens,
        "seconds": chat.kept.background.wait_of_next(new_tokens),
        "rereads": rereads,
        "is_long": new_tokens >= LONG_TOKENS,
        "files": [attachment._asdict() for attachment in attachments],
    }


def _earlier_file_tokens(chat: Chat, question: Question) -> int:
    with chat.conversations.database.read():
        branch = chat.conversations.tree(question.conversation).branch(question.parent)
        return sum(attachment.tokens for turn in branch for attachment in chat.conversations.attachments(turn))


def _saved_tokens(chat: Chat, question: Question) -> tuple[int, bool]:
    """The tokens that the previous turn should have left saved, and whether changed settings make them useless."""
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


def json_export(chat: Chat, conversation: str) -> bytes:
    """What `--messages` reads. It has each file itself, so the model sees the same again."""
    messages = list(filter(is_said, chat.messages(conversation)))
    for message in messages:
        if message.get("status") == "completed":
            del message["status"]
        if files := message.pop("files", ()):
            words = [{"type": "text", "text": message["content"]}] if message["content"] else []
            message["content"] = [_part(chat, file) for file in files] + words
    text = json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes JSON's own escape


def _part(chat: Chat, file: str) -> dict[str, Any]:
    name, data = chat.album.file(file)
    return file_part(name, data) if chat.album.is_document(file) else picture_part(data)


def markdown_export(chat: Chat, conversation: str) -> bytes:
    """It has the previews, since few viewers show HEIC. They stand at the end, so that the text can still be read."""
    blocks, previews = [as_markdown([], chat.conversations.get(conversation).title)], list[str]()
    for message in chat.messages(conversation):
        parts = []
        for file in message.pop("files", ()):
            if preview := chat.album.preview(file):
                label = f"Picture {len(previews) + 1}"
                previews.append(f"[{label}]: {to_data_url(preview)}\n")
            parts.append({"text": f"![{label}]\n\n"} if preview else file_part(chat.album.name(file), b""))
        blocks.append(as_markdown([message | {"content": [*parts, {"text": message["content"]}]}]))
        if (status := message.get("status", "completed")) != "completed":
            blocks.append(
                f"**This answer is not complete: it {_UNFINISHED.get(status, 'was still being written')}.**\n"
            )
    return "\n".join(blocks + previews).encode(errors="replace")
