"""What the routes and the chat page can do with kept answers. Any thread may call it; most calls wait for the disk."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from deltafin import console, memory
from deltafin.answers.batches import RUNNING
from deltafin.answers.store import Store
from deltafin.engine.cache.erasure import marks_of
from deltafin.errors import InputError
from deltafin.protocol import responses
from deltafin.protocol.answer import Answer
from deltafin.protocol.body import Document, Fields, document_bytes
from deltafin.protocol.dialect import Dialect
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.events import Event, Finished, Wrote
from deltafin.protocol.parsing import ParsedRequest, Upload
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece, ResponseWriter, owner_of
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept.background import Background
from deltafin.server.kept.eraser import Eraser
from deltafin.server.replies import KeepAliveResponse
from deltafin.settings import Settings

ROWS_ERASED_TOGETHER = 100  # their prompts are in memory meanwhile
PAUSE_S = 0.005  # between two such groups, or whoever waits for the database would not get it
MARK_BYTES = 64  # in the database


class ResponseService:
    """Until the model is loaded, answers can be read, stopped and deleted, but not started."""

    def __init__(self, store: Store, dispatcher: Dispatcher, settings: Settings) -> None:
        self.store, self.dispatcher, self.eraser = store, dispatcher, Eraser(store, dispatcher, settings)
        self.background = Background(store, dispatcher, self.eraser)
        self.before_deletion: Callable[[Sequence[str]], None] = lambda answer_ids: None  # the page erases its copies
        self.batches, self.files = self.background.batches, self.background.batches.files

    def upload(self, file_id: str) -> Upload | None:
        """For the parser."""
        if not self.files.has(file_id):
            return None
        file = self.files.get(file_id)
        return Upload(file["filename"], file["bytes"], lambda: b"".join(self.files.content(file_id)))

    def read(self, dialect: Dialect, body: Fields, **more: Any) -> ParsedRequest:
        """Parse a client's request, and note its prompt's digests beside each upload that it names."""
        parser, named = copy.copy(self.dispatcher.model.parser), set[str]()

        def look_up(file_id: str) -> Upload | None:
            named.update([file_id] if (upload := self.upload(file_id)) else [])
            return upload

        parser.uploads = look_up
        parsed = dialect.read(parser, body, **more)
        if named:
            marks = marks_of(self.eraser.prompt_of(parsed))
            room = self.store.database.reserve(len(named) * len(marks) * MARK_BYTES)
            self.files.add_marks(named, marks)
            self.store.database.settle(room)
        return parsed

    def parse(self, body: Document) -> ParsedRequest:
        """Check a body, and look up what it refers to. The result's `body` has the whole conversation as `input`."""
        fields, earlier = self._resolve(body)
        return self.read(responses.DIALECT, fields, earlier=earlier)

    def count_tokens(self, body: Document) -> int:
        with self._room_for_history(body):
            parser, (fields, earlier) = self.dispatcher.model.parser, self._resolve(body)
            return len(parser.tokens(responses.read_conversation(parser.fill_uploads(fields), earlier)))

    def start(self, body: Document) -> KeptAnswer:
        """An answer in the background. Once this returns, it survives a kill."""
        with self._room_for_history(body):
            answer = self.enqueue(self.parse(body | {"background": True}))
        self.background.wake()  # only now, so that a large history is freed before the next one is read
        return answer

    def enqueue(self, parsed: ParsedRequest) -> KeptAnswer:
        """The part of `start` that reads no file. The request's id must be unused."""
        answer = self.stamped(responses.new_answer(parsed), parsed)
        prompt, room = self.eraser.prompt_of(parsed), self.store.database.reserve(document_bytes(parsed.body))
        with self.store.database.write():
            self.store.require_room()
            self.store.add(answer, parsed.body)
            self.store.set_prompt(answer.id, prompt)
        self.store.database.settle(room)
        return answer

    def foreground(self, body: Document) -> KeepAliveResponse:
        """An answer that its client waits for. Unless `store` is false, it is kept."""
        with self._room_for_history(body):
            if body.get("store") is False:
                return KeepAliveResponse(self.dispatcher, self.parse(body))
            return _KeptResponse(self, self.parse(body))

    def stamped(self, answer: KeptAnswer, parsed: ParsedRequest) -> KeptAnswer:
        """Add what a later server needs to build the same prompt from the stored request."""
        model = self.dispatcher.model
        tokens, upright = model.images.image_settings if parsed.had_images else (None, None)
        return replace(answer, fingerprint=model.identity.shape_key, image_tokens=tokens, image_upright=upright)

    def response(self, answer_id: str) -> Document:
        """As the Responses API shows it. `error` also says what holds an unfinished one up."""
        answer, request, pieces = self.store.whole(answer_id)
        if answer.is_open and (progress := self.background.progress(answer_id)):
            answer = replace(answer, error=progress["problem"])
        return ResponseWriter(request, answer).whole(answer, pieces)

    def stop(self, answer_id: str) -> None:
        """Its text stays. One that has ended is left as it is."""
        self.store.end(answer_id, "cancelled")
        self.background.wake()

    def resume(self, answer_id: str, past_the_cap: bool = False) -> None:
        """One that was stopped or has failed goes on from its last token. Only the chat page may go past the cap."""
        if self.store.reopen(answer_id, past_the_cap):
            self.background.resumed(answer_id)

    def delete(self, *answer_ids: str) -> None:
        """With their saved states. Those go before the commit, so that a kill leaves none that nobody can find."""
        self.before_deletion(answer_ids)
        erasure = self.eraser.erasure(map(self.background.prompt, answer_ids))
        with self.store.database.write():
            for answer_id in answer_ids:
                self.store.delete(answer_id)
            self.eraser.erase(erasure, answer_ids, self.background.sequences(answer_ids))
        self.background.wake()

    def delete_batch(self, batch_id: str) -> None:
        """With its rows, their saved states and its results. Its input is a file of its own, and stays."""
        self.batches.end(batch_id, "cancelled")
        self._delete_rows(batch_id)
        self.batches.delete(batch_id)
        self.background.wake()

    def delete_file(self, file_id: str) -> None:
        """With the saved states of the prompts that held it, and the rows of each ended batch whose file it is."""
        owner = self.files.row(file_id)["batch"]
        for batch_id in [owner] if owner else self.batches.ended_with_input(file_id):
            self._delete_rows(batch_id)
        with self.store.database.write():
            self.eraser.erase_marked(self.files.marks(file_id))
            self.files.delete(file_id)

    def _delete_rows(self, batch_id: str) -> None:
        """A group in each transaction, since the model's thread needs the database too. The caller must then scrub.

        After a kill the rest can be deleted again. A row that never began has no stored prompt, and no saved state.
        """
        while True:
            with self.store.database.write(durable=False):
                if self.batches.get(batch_id)["status"] == RUNNING:
                    message = "A batch is still writing its files; cancel that batch first."
                    raise ApiError(409, message, "conflict", headers=NO_RETRY)
                if not (some := self.batches.row_ids(batch_id, ROWS_ERASED_TOGETHER)):
                    return
                erasure = self.eraser.erasure(filter(None, map(self.store.prompt, some)))
                for row_id in some:
                    self.store.delete(row_id, scrub=False)
                if erasure.prompt_keys:
                    self.eraser.erase(erasure, some, self.background.sequences(some))
            time.sleep(PAUSE_S)

    def _room_for_history(self, body: Document) -> memory.Reservation:
        """A tiny body may refer to a history of many photos."""
        return self.store.room_for(Fields(body).text("previous_response_id"))

    def _resolve(self, body: Document) -> tuple[Fields, list[Document]]:
        """The body with items in place of its references, and the items that come before its own."""
        if isinstance(body.get("input"), list):
            body = body | {"input": [self._referred_to(item) for item in Fields(body).children("input")]}
        fields = Fields(body)
        if not (previous := fields.text("previous_response_id")):
            return fields, []
        output = self._output(previous, "previous_response_id", "previous_response_not_found")
        return fields, self.store.request(previous)["input"] + output

    def _referred_to(self, item: Fields) -> Document:
        if item.get("type") != "item_reference" and item.values.keys() != {"id"}:
            return item.values
        item_id, field = item.required_text("id"), item.path("id")
        for known in self._output(owner_of(item_id), field, "item_not_found"):
            if known["id"] == item_id:
                return known
        raise InputError(f"`{field}` names no item of a kept answer; send the item itself.", field, "item_not_found")

    def _output(self, answer_id: str, field: str, missing_code: str) -> list[Document]:
        try:
            answer, request, pieces = self.store.whole(answer_id)
        except ApiError as error:
            if error.status != 404:
                raise
            fix = "send the whole conversation as `input`"
            raise InputError(f"`{field}` names nothing that this server keeps; {fix}.", field, missing_code) from None
        if answer.is_open:
            raise InputError(f"`{field}` names an answer that is not finished; wait for it, or cancel it.", field)
        unscored = (piece._replace(logprob=None) for piece in pieces)
        return ResponseWriter(request | {"include": None}, answer).whole(answer, unscored)["output"]


class _KeptResponse(KeepAliveResponse):
    """Stores the answer before its last bytes go to the client."""

    _encoder: responses.ResponseEncoder

    def __init__(self, service: ResponseService, parsed: ParsedRequest) -> None:
        super().__init__(service.dispatcher, parsed)
        try:
            service.store.require_room()
            self._room = service.store.database.reserve(document_bytes(parsed.body))
        except ApiError as error:
            message = f'{error} A request with "store": false needs none of that.'
            raise ApiError(error.status, message, error.code, "store", error.headers) from None
        self._store, self._kept = service.store, service.stamped(self._encoder.answer, parsed)
        self._request, self._eraser, self._prompt = parsed.body, service.eraser, service.eraser.prompt_of(parsed)
        self._pieces: list[KeptPiece] = []

    def on_event(self, event: Event) -> None:
        if isinstance(event, Wrote):
            self._pieces.append(responses.piece_of(event, self._dispatcher.model.parser.tokenizer))
        elif isinstance(event, Finished):
            try:
                with self._store.database.write():
                    self._store.add(self._kept, self._request)
                    self._store.set_prompt(self._kept.id, self._prompt)
                    self._store.append(self._kept.id, 0, self._pieces, event.usage.cached, event.usage.reasoning)
                    self._store.end(self._kept.id, responses.status_of(event))
                self._store.database.settle(self._room)
                self._eraser.watch(self._kept.id, self._prompt)
            except (ApiError, OSError) as error:  # it may have taken hours, so its client still gets it
                console.warn(f"{self._kept.id[:16]} is sent but not kept. {error}")
                self._encoder.writer.echo["store"] = False
        super().on_event(event)

    def on_end(self, answer: Answer) -> None:
        self._room.release()  # if it was not stored. This object is in a cycle, and may be freed much later.
        super().on_end(answer)
