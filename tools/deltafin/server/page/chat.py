"""What the page can do to a conversation. Each turn's answer is a kept one, so it goes on without the page.

Only the last turn of the shown branch is ever being answered: until that ends or is stopped, nothing else changes.
"""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deltafin import memory
from deltafin.errors import InputError
from deltafin.protocol.errors import ApiError
from deltafin.protocol.responses_output import OPEN, KeptAnswer
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.conversations import Album, Attachment, Conversations, Question, Turn
from deltafin.server.page.search import Search
from deltafin.settings import EFFORTS, Settings
from deltafin.text.conversation import Conversation, Image, Message
from deltafin.text.parts import input_file, to_data_url

# Moonshot's own evaluations of K3 sample so.
TEMPERATURE = 1.0
TOP_P = 0.95
FILE_COPIES = 5  # of a file while a request is made of it: in base64, as JSON, and decoded again


class Chat:
    """For any thread. Each change is one transaction of the conversations, so two tabs cannot interleave theirs."""

    def __init__(self, kept: ResponseService, settings: Settings, toy: bool = False, greedy: bool = False) -> None:
        self.kept, self.store, self.toy, self.greedy = kept, kept.store, toy, greedy
        self.temperature = 0.0 if toy or greedy else TEMPERATURE  # the toy has one right answer to each question
        self.effort = "none" if settings.effort == "none" else EFFORTS[settings.effort or "low"]  # at first
        answers = kept.store.database.path
        self.conversations = Conversations.at(answers and answers.parent)
        self.album = Album(self.conversations.database, settings)
        self.search = Search(self.conversations, self.store)
        kept.before_deletion = self.search.forget
        self._measured = functools.lru_cache(256)(self._measure)  # the estimate asks at each pause in typing

    def attach(self, file_id: str) -> Attachment:
        """How the model takes a file of the album. Raises InputError if it cannot."""
        return self._measured(file_id, self.album.is_document(file_id))

    def _measure(self, file_id: str, is_document: bool) -> Attachment:
        model = self.kept.dispatcher.model
        with self.room_for_files([file_id]):
            name, data = self.album.file(file_id)
            if is_document:
                summary = model.parser.measure(name, data)
                details = {"pages": summary.pages, "pictures": summary.picture_pages, "notice": summary.notice}
                return Attachment(file_id, name, 0, 0, summary.tokens, None, details)
            picture = model.images.picture(image := Image(data, "files"), name)
        holding, empty = (model.parser.tokens(Conversation([Message("user", "", parts)])) for parts in ([image], []))
        shrunk = picture.resized._asdict() | {"limit": picture.limit} if picture.shrunk else None
        return Attachment(file_id, name, picture.width, picture.height, len(holding) - len(empty), shrunk)

    def ask(
        self, turn_id: str, question: Question, attachments: Sequence[Attachment] = (), at_end: bool = False
    ) -> Turn:
        """A turn that exists is not asked again: the browser repeats a request whose reply was lost.

        `at_end` says that its author took the parent for the last turn, and meant to make no version of another.
        """
        answer_id = f"resp_{hashlib.sha256(turn_id.encode()).hexdigest()[:32]}"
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
                for file in question.files:
                    self.album.name(file)  # refuses one that has been discarded meanwhile
                if not self.store.statuses([answer_id]):  # a kill may have come between the two commits
                    self._require_room()
                    self.kept.enqueue(replace(parsed, id=answer_id))
                del parsed  # before the history is read again to be answered
                on_failure.callback(self._delete_answers, [answer_id])
                turn = self.conversations.add(turn_id, question, answer_id, attachments)
            on_failure.pop_all()
        self.kept.background.wake()
        return turn

    def _known_turn(self, turn_id: str, question: Question, at_end: bool) -> Turn | None:
        """None if it is new and may be asked now."""
        known = self.conversations.find_turn(turn_id)
        if not known and question.conversation is not None:
            if at_end and self.conversations.get(question.conversation).last != question.parent:
                raise _changed_elsewhere()
            self._require_idle(question.conversation)
        return known

    def room_for_files(
        self, files: Sequence[str], conversation: str | None = None, last: str | None = None
    ) -> memory.Reservation:
        """The memory to read these files in, and those of the branch that ends at `last`."""
        with self.conversations.database.read():
            tree = self.conversations.tree(conversation)
            turns = tree.branch(last if last in tree.turns else None)
            earlier = [each.id for turn in turns for each in self.conversations.attachments(turn)]
            nbytes = self.conversations.file_bytes([*earlier, *files])
        return memory.reserve(FILE_COPIES * nbytes, "Reading this conversation's files")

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
            if turn in tree.branch(self.conversations.get(turn.conversation).last):
                return
            self._require_idle(turn.conversation)
            self.conversations.show(turn.conversation, tree.newest_end(turn.id))

    def delete(self, conversation: str) -> None:
        """The answers go first, so that a kill in between leaves none that the page does not list."""
        with self.conversations.database.write():
            turns = self.conversations.tree(conversation).turns.values()
            files = {each.id for turn in turns for each in self.conversations.attachments(turn)}
            self._delete_answers([turn.answer for turn in turns])
            self.conversations.delete(conversation)
            self.album.discard(files)

    def answer(self, turn: Turn) -> KeptAnswer | None:
        """None if it was deleted through the API."""
        with self.store.database.read():
            return self.store.get(turn.answer) if self.store.statuses([turn.answer]) else None

    def request(self, question: Question, with_files: bool = True) -> dict[str, Any]:
        """The body for the Responses API. The store keeps the history that it shares with earlier ones only once."""
        items: list[dict[str, Any]] = []
        for message in filter(is_said, self._history(question.conversation, question.parent)):
            if reasoning := message.get("reasoning_content"):
                items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
            items.append(
                self._item(message["role"], message["content"], message.get("files", ()) if with_files else ())
            )
        settings = question.settings
        return {
            "background": True,
            "instructions": settings.system or None,
            "input": [*items, self._item("user", question.text, question.files if with_files else ())],
            "reasoning": {"effort": settings.effort},
            "temperature": self.temperature if settings.temperature is None else settings.temperature,
            "top_p": TOP_P,
        }

    def messages(self, conversation: str) -> list[dict[str, Any]]:
        """The shown branch as OpenAI's messages, with the conversation's system prompt.

        A user's message also has `files`, which are ids in the album, and an answer has its `status`.
        """
        with self.conversations.database.read():
            last, system = self.conversations.get(conversation).last, self.conversations.settings(conversation).system
            return [*([{"role": "system", "content": system}] if system else []), *self._history(conversation, last)]

    def _item(self, role: str, text: str, files: Sequence[str]) -> dict[str, Any]:
        parts = [*map(self._part, files), {"type": "input_text", "text": text}]
        return {"role": role, "content": parts if files else text}

    def _part(self, file_id: str) -> dict[str, Any]:
        name, data = self.album.file(file_id)
        if self.album.is_document(file_id):
            return input_file(name, data)
        return {"type": "input_image", "image_url": to_data_url(data)}

    def _history(self, conversation: str | None, last: str | None) -> list[dict[str, Any]]:
        messages = []
        with self.conversations.database.read():
            tree = self.conversations.tree(conversation)
            if last is not None and last not in tree.turns:
                raise InputError("`parent` is not a turn of this conversation; reload the page.", "parent")
            for turn in tree.branch(last):
                question = self.conversations.question(turn)
                messages.append({"role": "user", "content": question.text, "files": question.files})
                if kept := self.answer(turn):
                    written = {"content": kept.content, "reasoning_content": kept.reasoning, "status": kept.status}
                    messages.append({"role": "assistant", **written})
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


def is_said(message: dict[str, Any]) -> bool:
    """To the model, an answer that was stopped counts as far as it got, and one with no text not at all."""
    return message["role"] != "assistant" or bool(message["content"] or message["reasoning_content"])
