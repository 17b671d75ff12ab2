"""What the page can do to a conversation. Each turn's answer is a kept one, so it goes on without the page.

Only the last turn of the shown branch is ever being answered: until that ends or is stopped, nothing else changes.
"""

import contextlib
import hashlib
from collections.abc import Sequence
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
from deltafin.text.images import to_data_url

# Moonshot's own evaluations of K3 sample so.
TEMPERATURE = 1.0
TOP_P = 0.95
PICTURE_COPIES = 5  # of a file while a request is made of it: in base64, as JSON, and decoded again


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

    def attach(self, picture_id: str) -> Attachment:
        """How the model takes a picture of the album. Raises InputError if it cannot."""
        model = self.kept.dispatcher.model
        with self.room_for_pictures([picture_id]):
            name, data = self.album.file(picture_id)
            picture = model.images.picture(image := Image(data, "pictures"), name)
        holding, empty = (model.parser.tokens(Conversation([Message("user", "", parts)])) for parts in ([image], []))
        shrunk = picture.resized._asdict() | {"limit": picture.limit} if picture.shrunk else None
        return Attachment(picture_id, name, picture.width, picture.height, len(holding) - len(empty), shrunk)

    def ask(self, turn_id: str, question: Question, attachments: Sequence[Attachment] = ()) -> Turn:
        """A turn that exists is not asked again: the browser repeats a request whose reply was lost."""
        room = self.room_for_pictures(question.pictures, question.conversation, question.parent)
        with room, contextlib.ExitStack() as on_failure:
            with self.conversations.database.write():
                if known := self.conversations.find_turn(turn_id):
                    return known
                if question.conversation is not None:
                    self._require_idle(question.conversation)
                answer_id = f"resp_{hashlib.sha256(turn_id.encode()).hexdigest()[:32]}"
                if not self.store.statuses([answer_id]):  # a kill may have come between the two commits
                    self.kept.start(self.request(question), answer_id)
                on_failure.callback(self._delete_answers, [answer_id])
                turn = self.conversations.add(turn_id, question, answer_id, attachments)
            on_failure.pop_all()
        return turn

    def room_for_pictures(
        self, pictures: Sequence[str], conversation: str | None = None, last: str | None = None
    ) -> memory.Reservation:
        """The memory to read these pictures in, and those of the branch that ends at `last`."""
        with self.conversations.database.read():
            tree = self.conversations.tree(conversation)
            turns = tree.branch(last if last in tree.turns else None)
            earlier = [each.id for turn in turns for each in self.conversations.attachments(turn)]
            nbytes = self.conversations.picture_bytes([*earlier, *pictures])
        return memory.reserve(PICTURE_COPIES * nbytes, "Reading this conversation's pictures")

    def stop(self, turn_id: str) -> None:
        self.kept.stop(self._turn(turn_id).answer)

    def resume(self, turn_id: str) -> None:
        with self.conversations.database.write():
            turn = self._turn(turn_id)
            self._require_idle(turn.conversation)
            if self.conversations.tree(turn.conversation).children[turn.id]:
                raise ApiError(409, "Later messages rest on this answer as it is; regenerate it instead.", "conflict")
            self.kept.resume(turn.answer)
            self.conversations.mark_asked(turn)

    def show(self, turn_id: str) -> None:
        """Show the branch of this version of a turn, down to its newest message."""
        with self.conversations.database.write():
            turn = self._turn(turn_id)
            self._require_idle(turn.conversation)
            self.conversations.show(turn.conversation, self.conversations.tree(turn.conversation).newest_end(turn.id))

    def delete(self, conversation: str) -> None:
        """The answers go first, so that a kill in between leaves none that the page does not list."""
        with self.conversations.database.write():
            turns = self.conversations.tree(conversation).turns.values()
            pictures = {each.id for turn in turns for each in self.conversations.attachments(turn)}
            self._delete_answers([turn.answer for turn in turns])
            self.conversations.delete(conversation)
            self.album.discard(pictures)

    def answer(self, turn: Turn) -> KeptAnswer | None:
        """None if it was deleted through the API."""
        with self.store.database.read():
            return self.store.get(turn.answer) if self.store.statuses([turn.answer]) else None

    def request(self, question: Question, earlier_pictures: bool = True) -> dict[str, Any]:
        """The body for the Responses API. The store keeps the history that it shares with earlier ones only once."""
        items: list[dict[str, Any]] = []
        for message in self._history(question.conversation, question.parent):
            if reasoning := message.get("reasoning_content"):
                items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]})
            pictures = message.get("pictures", ()) if earlier_pictures else ()
            items.append(self._item(message["role"], message["content"], pictures))
        settings = question.settings
        return {
            "background": True,
            "instructions": settings.system or None,
            "input": [*items, self._item("user", question.text, question.pictures)],
            "reasoning": {"effort": settings.effort},
            "temperature": self.temperature if settings.temperature is None else settings.temperature,
            "top_p": TOP_P,
        }

    def messages(self, conversation: str) -> list[dict[str, Any]]:
        """The shown branch as OpenAI's messages, with the system prompt of its last turn.

        A user's message also has `pictures`, which are ids in the album.
        """
        with self.conversations.database.read():
            last = self._turn(self.conversations.get(conversation).last)
            system = self.conversations.question(last).settings.system
            return [*([{"role": "system", "content": system}] if system else []), *self._history(conversation, last.id)]

    def _item(self, role: str, text: str, pictures: Sequence[str]) -> dict[str, Any]:
        parts = [{"type": "input_image", "image_url": to_data_url(self.album.file(each)[1])} for each in pictures]
        return {"role": role, "content": [*parts, {"type": "input_text", "text": text}] if parts else text}

    def _history(self, conversation: str | None, last: str | None) -> list[dict[str, Any]]:
        """An answer that was stopped counts as far as it got, and one with no text not at all."""
        messages = []
        with self.conversations.database.read():
            tree = self.conversations.tree(conversation)
            if last is not None and last not in tree.turns:
                raise InputError("`parent` is not a turn of this conversation; reload the page.", "parent")
            for turn in tree.branch(last):
                question = self.conversations.question(turn)
                messages.append({"role": "user", "content": question.text, "pictures": question.pictures})
                if (kept := self.answer(turn)) and (kept.reasoning or kept.content):
                    messages.append({"role": "assistant", "content": kept.content, "reasoning_content": kept.reasoning})
        return messages

    def _turn(self, turn_id: str) -> Turn:
        if turn := self.conversations.find_turn(turn_id):
            return turn
        raise ApiError(404, "That message's conversation has been deleted; start a new one.", "conversation_not_found")

    def _require_idle(self, conversation: str) -> None:
        answer = self.conversations.get(conversation).answer
        if self.store.statuses([answer]).get(answer) in OPEN:
            raise ApiError(409, "An answer is still being written here; wait for it, or stop it first.", "conflict")

    def _delete_answers(self, answer_ids: list[str]) -> None:
        if existing := self.store.statuses(answer_ids):
            self.kept.delete(*existing)
