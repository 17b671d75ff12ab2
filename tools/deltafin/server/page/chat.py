"""What the page can do to a conversation. Each turn's answer is a kept one, so it goes on without the page.

Only the last turn of the shown branch is ever being answered: until that ends or is stopped, nothing else changes.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deltafin import memory
from deltafin.documents.reader import read_document
from deltafin.errors import InputError
from deltafin.pictures.formats import format_of
from deltafin.pictures.reader import preview
from deltafin.protocol.errors import ApiError
from deltafin.protocol.responses_output import OPEN, KeptAnswer
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.conversations import Attachment, Conversations, Question, StoredFile, Turn
from deltafin.server.page.search import Search
from deltafin.settings import EFFORTS, Settings
from deltafin.text.conversation import Conversation, Image, Message
from deltafin.text.message_files import as_markdown
from deltafin.text.parts import file_part, input_file, picture_part, to_data_url

# Moonshot's own evaluations of K3 sample so.
TEMPERATURE = 1.0
TOP_P = 0.95
FILE_COPIES = 5  # of a file while a request is made of it: in base64, as JSON, and decoded again
LONG_TOKENS = 500  # from here on a message's wait is shown even if it is short or unknown
COPIED_WHEN_ASKING = 20  # each message copies so many turns for the search, which then has few left to copy
# A web page that was saved as cat.jpg must be refused, and not read as text.
_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic")
_UNFINISHED = {"cancelled": "was stopped here", "incomplete": "was cut off here", "failed": "failed here"}


class Chat:
    """For any thread. Each change is one transaction of the conversations, so two tabs cannot interleave theirs."""

    def __init__(self, kept: ResponseService, settings: Settings, toy: bool = False, greedy: bool = False) -> None:
        self.kept, self.store, self.toy, self.greedy, self._settings = kept, kept.store, toy, greedy, settings
        self.temperature = 0.0 if toy or greedy else TEMPERATURE  # the toy has one right answer to each question
        self.effort = "none" if settings.effort == "none" else EFFORTS[settings.effort or "low"]  # the default
        answers = kept.store.database.path
        self.conversations = Conversations(answers and answers.parent)
        self.search = Search(self.conversations, self.store)
        kept.before_deletion = self.search.forget
        self._measured = functools.lru_cache(256)(self._measure)  # the estimate asks at each pause in typing

    def add_file(self, file_id: str, name: str, data: bytes) -> None:
        """Raises InputError if it cannot be read. It needs no model, so a file is safe while that loads."""
        is_picture = format_of(data) or name.lower().endswith(_PICTURE_SUFFIXES)
        if not is_picture:
            read_document(data, name, "file")
        elif (loaded := self.kept.dispatcher.loaded) and loaded.images.problem:
            raise InputError(loaded.images.problem, "file")
        shown = preview(data, name, self._settings, "file") if is_picture else b""
        self.conversations.add_file(StoredFile(file_id, name, shown), data)

    def attachment(self, file_id: str) -> Attachment:
        """How the model takes a stored file. Raises InputError if it cannot."""
        file = self.conversations.file(file_id)
        return self._measured(file_id, file.name, bool(file.preview))

    def _measure(self, file_id: str, name: str, is_picture: bool) -> Attachment:
        model = self.kept.dispatcher.model
        with self.room_for_files([file_id]):
            data = self.conversations.file_data(file_id)
            if not is_picture:
                summary = model.parser.measure(name, data)
                details = {"pages": summary.pages, "pictures": summary.picture_pages, "notice": summary.notice}
                return Attachment(file_id, name, 0, 0, summary.tokens, None, details)
            picture = model.images.picture(image := Image(data, "files"), name)
        holding, empty = (model.parser.tokens(Conversation([Message("user", "", parts)])) for parts in ([image], []))
        shrunk = picture.resized._asdict() | {"limit": picture.limit} if picture.shrunk else None
        return Attachment(file_id, name, picture.width, picture.height, len(holding) - len(empty), shrunk)

    def room_for_files(
        self, files: Sequence[str], conversation: str | None = None, last: str | None = None
    ) -> memory.Reservation:
        """The memory to read these files in, and those of the branch that ends at `last`."""
        earlier = self.conversations.attachments_up_to(conversation, last)
        nbytes = self.conversations.total_bytes([*(each.id for each in earlier), *files])
        return memory.reserve(FILE_COPIES * nbytes, "Reading this conversation's files")

    def estimate(self, question: Question) -> dict[str, Any]:
        """The tokens and the wait. Raises InputError, as `ask` would, for a prompt that the context cannot hold."""
        attachments = list(map(self.attachment, question.files))
        tokens = self.kept.parse(self.request(question, with_files=False)).prompt_tokens  # so that no file is read
        earlier = self.conversations.attachments_up_to(question.conversation, question.parent)
        tokens += sum(attachment.tokens for attachment in earlier + attachments)
        if tokens > (most := self.kept.dispatcher.model.engine.max_context):
            problem = f"With its files the prompt has {tokens:,} tokens, but the context holds {most:,}"
            raise InputError(f"{problem}; leave one out.")
        saved = self._saved_tokens(question)
        new_tokens = max(1, tokens - (saved or 0))
        return {
            "new_tokens": new_tokens,
            "seconds": self.kept.background.wait_of_next(new_tokens),
            "rereads": saved is None,
            "is_long": new_tokens >= LONG_TOKENS,
            "files": [attachment._asdict() for attachment in attachments],
        }

    def _saved_tokens(self, question: Question) -> int | None:
        """The tokens that the previous turn should have left saved. None if changed settings make them useless."""
        with self.conversations.database.read():
            if (parent := self.conversations.find_turn(question.parent or "")) is None:
                return 0
            before, now = self.conversations.question(parent).settings, question.settings
        if (before.system, before.effort) != (now.system, now.effort):  # both stand at the start of the prompt
            return None
        answer = self.answer(parent)
        if answer is None or answer.tokens == 0:
            return 0
        return answer.prompt_tokens + (answer.tokens if answer.status == "completed" else 0)

    def ask(self, turn_id: str, question: Question, at_end: bool = False) -> Turn:
        """A turn that exists is not asked again, since a browser repeats a request whose reply was lost.

        `at_end` says that its author took the parent for the last turn, and meant to make no version of another.
        """
        answer_id = f"resp_{hashlib.sha256(turn_id.encode()).hexdigest()[:32]}"
        attachments = list(map(self.attachment, question.files))
        room = self.room_for_files(question.files, question.conversation, question.parent)
        with room, contextlib.ExitStack() as on_failure:
            with self.conversations.database.read():
                if known := self._known_turn(turn_id, question, at_end):
                    return known
                words = self.request(question, with_files=False)
            parsed = self.kept.parse(self.request(question))  # a document may take minutes, so no lock is held
            with self.conversations.database.write():
                if known := self._known_turn(turn_id, question, at_end):
                    return known
                if self.request(question, with_files=False) != words:
                    raise _changed_elsewhere()
                for file_id in question.files:
                    self.conversations.file(file_id)  # refuses one that has been discarded meanwhile
                if not self.store.statuses([answer_id]):  # a kill may have come between the two commits
                    self._require_room()
                    self.kept.enqueue(replace(parsed, id=answer_id))
                del parsed  # before the history is read again to be answered
                on_failure.callback(self._delete_answers, [answer_id])
                turn = self.conversations.add(turn_id, question, answer_id, attachments)
            on_failure.pop_all()
        self.kept.background.wake()
        if self.conversations.database.path:  # in memory, a copy that nobody has asked for would take from K3_RAM_GB
            with contextlib.suppress(ApiError):  # the message is stored, and the next search tries again
                self.search.catch_up(COPIED_WHEN_ASKING)
        return turn

    def _known_turn(self, turn_id: str, question: Question, at_end: bool) -> Turn | None:
        """None if it is new and may be asked now."""
        known = self.conversations.find_turn(turn_id)
        if not known and question.conversation is not None:
            if at_end and self.conversations.get(question.conversation).last != question.parent:
                raise _changed_elsewhere()
            self._require_idle(question.conversation)
        return known

    def stop(self, turn_id: str) -> None:
        self.kept.stop(self._turn(turn_id).answer)

    def resume(self, turn_id: str) -> None:
        with self.conversations.database.write():
            turn = self._turn(turn_id)
            self._require_idle(turn.conversation)
            if self.conversations.tree(turn.conversation).children[turn.id]:
                raise ApiError(409, "Later messages rest on this answer as it is; regenerate it instead.", "conflict")
            self.kept.resume(turn.answer, past_the_cap=True)
            self.conversations.mark_asked(turn)

    def show(self, turn_id: str) -> None:
        """Show the branch of this version of a turn, unless the shown branch has it."""
        with self.conversations.database.write():
            turn = self._turn(turn_id)
            tree = self.conversations.tree(turn.conversation)
            if turn not in tree.branch(self.conversations.get(turn.conversation).last):
                self._require_idle(turn.conversation)
                self.conversations.show(turn.conversation, tree.newest_end(turn.id))

    def delete(self, conversation: str) -> None:
        """The answers go first, so that a kill in between leaves none that the page does not list."""
        with self.conversations.database.write():
            self._delete_answers([turn.answer for turn in self.conversations.tree(conversation).turns.values()])
            self.conversations.delete(conversation)

    def answer(self, turn: Turn) -> KeptAnswer | None:
        """None if it was deleted through the API."""
        with self.store.database.read():
            return self.store.get(turn.answer) if self.store.statuses([turn.answer]) else None

    def request(self, question: Question, with_files: bool = True) -> dict[str, Any]:
        """The body for the Responses API. The store keeps the history that it shares with earlier ones only once."""
        items: list[dict[str, Any]] = []
        for message in filter(_is_said, [*self._history(question.conversation, question.parent), _asked(question)]):
            if reasoning := message.get("reasoning_content"):
                items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
            content = message["content"]
            if with_files and (files := message.get("files")):
                content = [*map(self._input_part, files), {"type": "input_text", "text": content}]
            items.append({"role": message["role"], "content": content})
        settings = question.settings
        return {
            "background": True,
            "instructions": settings.system or None,
            "input": items,
            "reasoning": {"effort": settings.effort},
            "temperature": self.temperature if settings.temperature is None else settings.temperature,
            "top_p": TOP_P,
        }

    def json_export(self, conversation: str) -> bytes:
        """What `--messages` reads. It has each file itself, so the model sees the same again."""
        messages = list(filter(_is_said, self._shown_messages(conversation)))
        for message in messages:
            if message.get("status") == "completed":
                del message["status"]
            if files := message.pop("files", ()):
                words = [{"type": "text", "text": message["content"]}] if message["content"] else []
                message["content"] = [*map(self._chat_part, files), *words]
        text = json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
        return text.encode(errors="backslashreplace")  # a lone surrogate becomes JSON's own escape

    def markdown_export(self, conversation: str) -> bytes:
        """It has the previews, since few viewers show HEIC. They stand at the end, so that the text can be read."""
        blocks, previews = [as_markdown([], self.conversations.get(conversation).title)], list[str]()
        for message in self._shown_messages(conversation):
            parts = []
            for file in map(self.conversations.file, message.pop("files", ())):
                if file.preview:
                    label = f"Picture {len(previews) + 1}"
                    previews.append(f"[{label}]: {to_data_url(file.preview)}\n")
                parts.append({"text": f"![{label}]\n\n"} if file.preview else file_part(file.name, b""))
            blocks.append(as_markdown([message | {"content": [*parts, {"text": message["content"]}]}]))
            if (status := message.get("status", "completed")) != "completed":
                ending = _UNFINISHED.get(status, "was still being written")
                blocks.append(f"**This answer is not complete: it {ending}.**\n")
        return "\n".join(blocks + previews).encode(errors="replace")

    def _input_part(self, file_id: str) -> dict[str, Any]:
        file, data = self.conversations.file(file_id), self.conversations.file_data(file_id)
        return {"type": "input_image", "image_url": to_data_url(data)} if file.preview else input_file(file.name, data)

    def _chat_part(self, file_id: str) -> dict[str, Any]:
        file, data = self.conversations.file(file_id), self.conversations.file_data(file_id)
        return picture_part(data) if file.preview else file_part(file.name, data)

    def _shown_messages(self, conversation: str) -> list[dict[str, Any]]:
        with self.conversations.database.read():
            last, system = self.conversations.get(conversation).last, self.conversations.settings(conversation).system
            return [*([{"role": "system", "content": system}] if system else []), *self._history(conversation, last)]

    def _history(self, conversation: str | None, last: str | None) -> list[dict[str, Any]]:
        """A branch as OpenAI's messages. A user's also has the ids of its `files`, and an answer has its `status`."""
        messages = []
        with self.conversations.database.read():
            for turn in self.conversations.tree(conversation).branch(last):
                messages.append(_asked(self.conversations.question(turn)))
                if kept := self.answer(turn):
                    written = {"content": kept.content, "reasoning_content": kept.reasoning, "status": kept.status}
                    messages.append({"role": "assistant", **written})
        if last is not None and not messages:
            raise InputError("`parent` is not a turn of this conversation; reload the page.", "parent")
        return messages

    def _turn(self, turn_id: str) -> Turn:
        if turn := self.conversations.find_turn(turn_id):
            return turn
        raise ApiError(404, "That message's conversation has been deleted; start a new one.", "conversation_not_found")

    def _require_idle(self, conversation: str) -> None:
        answer = self.conversations.get(conversation).answer
        if self.store.statuses([answer]).get(answer) in OPEN:
            raise ApiError(409, "An answer is still being written here; wait for it, or stop it first.", "conflict")

    def _require_room(self) -> None:
        try:
            self.store.require_room()
        except ApiError as error:
            if error.code != "answers_full":
                raise
            problem = str(error).partition(";")[0]  # the store's own fix is for users of the API
            raise ApiError(error.status, f"{problem}; raise that, or delete some conversations.", error.code) from None

    def _delete_answers(self, answer_ids: list[str]) -> None:
        if existing := self.store.statuses(answer_ids):
            self.kept.delete(*existing)


def _changed_elsewhere() -> ApiError:
    problem = "This conversation has changed in another tab or on another device"
    return ApiError(409, f"{problem}; read what is new, and send your message again.", "conflict")


def _asked(question: Question) -> dict[str, Any]:
    return {"role": "user", "content": question.text, "files": question.files}


def _is_said(message: dict[str, Any]) -> bool:
    """To the model, an answer that was stopped counts as far as it got, and one with no text not at all."""
    return message["role"] != "assistant" or bool(message["content"] or message["reasoning_content"])
