"""What the routes and the chat page can do with kept answers. Any thread may call it; most calls wait for the disk."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from deltafin import memory
from deltafin.answers.batches import ROW_BYTES, listed_errors, read_input
from deltafin.answers.store import Store
from deltafin.batch.tasks import MOST_NAMED, URLS
from deltafin.engine.cache.erasure import Erasure, marks_of
from deltafin.errors import InputError
from deltafin.protocol import responses
from deltafin.protocol.body import Document, Fields, document_bytes
from deltafin.protocol.dialect import Dialect
from deltafin.protocol.errors import NO_RETRY, ApiError
from deltafin.protocol.parsing import ParsedRequest, Upload
from deltafin.protocol.responses_output import KeptAnswer, ResponseWriter, owner_of
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.kept.background import Background
from deltafin.server.kept.eraser import Eraser
from deltafin.server.kept.storing import StoringResponse, stamped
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

    # Reading a request

    def upload(self, file_id: str) -> Upload | None:
        """For the parser."""
        file = self.files.find(file_id)
        return Upload(file["filename"], file["bytes"], lambda: b"".join(self.files.content(file_id))) if file else None

    def read(self, dialect: Dialect, body: Fields, **more: Any) -> ParsedRequest:
        """Parse a client's request, and note its prompt's digests beside each upload that it names."""
        parser, named = copy.copy(self.dispatcher.model.parser), set[str]()

        def look_up(file_id: str) -> Upload | None:
            if upload := self.upload(file_id):
                named.add(file_id)
            return upload

        parser.uploads = look_up
        parsed = dialect.read(parser, body, **more)
        if named:
            marks = marks_of(self.eraser.prompt_of(parsed))
            with self.store.adding(len(named) * len(marks) * MARK_BYTES):
                self.files.add_marks(named, marks)
        return parsed

    def parse(self, body: Document) -> ParsedRequest:
        """Check a body, and look up what it refers to. The result's `body` has the whole conversation as `input`."""
        fields, earlier = self._resolve(body)
        return self.read(responses.DIALECT, fields, earlier=earlier)

    def count_tokens(self, body: Document) -> int:
        with self._room_for_history(body):
            parser, (fields, earlier) = self.dispatcher.model.parser, self._resolve(body)
            return len(parser.tokens(responses.read_conversation(parser.fill_uploads(fields), earlier)))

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

    # Asking

    def start(self, body: Document) -> KeptAnswer:
        """An answer in the background. Once this returns, it survives a kill."""
        with self._room_for_history(body):
            answer = self.enqueue(self.parse(body | {"background": True}))
        self.background.wake()  # only now, so that a large history is freed before the next one is read
        return answer

    def enqueue(self, parsed: ParsedRequest) -> KeptAnswer:
        """The part of `start` that reads no file. The request's id must be unused."""
        answer = stamped(responses.new_answer(parsed), parsed, self.dispatcher.model)
        prompt = self.eraser.prompt_of(parsed)
        with self.store.adding(document_bytes(parsed.body)):
            self.store.require_room()
            self.store.add(answer, parsed.body)
            self.store.set_prompt(answer.id, prompt)
        return answer

    def foreground(self, body: Document) -> KeepAliveResponse:
        """An answer that its client waits for. Unless `store` is false, it is kept."""
        with self._room_for_history(body):
            if body.get("store") is False:
                return KeepAliveResponse(self.dispatcher, self.parse(body))
            return StoringResponse(self.background, self.parse(body))

    def add_batch(self, body: Fields) -> str:
        """Once this returns its id, it survives a kill. The caller wakes the `background`."""
        model, endpoint = self.dispatcher.model, body.required_choice("endpoint", URLS)
        file = self.files.find(body.required_text("input_file_id"))
        if not file or file["purpose"] != "batch":  # or each line of a document would become a prompt
            problem = "`input_file_id` names no file that was uploaded with the purpose `batch`"
            raise InputError(f"{problem}; upload one to /v1/files.", "input_file_id")
        fields = {"endpoint": endpoint, "model": model.parser.model, "metadata": body.document("metadata")}
        fields["completion_window"] = body.text("completion_window") or "24h"
        self.store.require_room()
        with memory.reserve(2 * file["bytes"], "Reading the batch's file", "input_file_id") as held:
            notices, parts = list[str](), self.files.content(file["id"])
            rows, faults = read_input(b"".join(parts), file["filename"], endpoint, held, notices.append)
            settings = model.identity.batch_key, model.parser.default_effort, model.images.image_settings
            with self.store.adding(nbytes := sum(ROW_BYTES + len(text) for _, _, text in rows)):
                self.store.require_room(nbytes)
                batch_id = self.batches.add(file["id"], fields | {"notices": notices[:MOST_NAMED]}, rows, *settings)
                if faults:
                    self.batches.end(batch_id, "failed", listed_errors(faults, "invalid_request"))
        return batch_id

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

    # Deleting

    def delete(self, *answer_ids: str) -> None:
        """With their saved states. Those go before the commit, so that a kill leaves none that nobody can find."""
        self.before_deletion(answer_ids)
        erasure = self.eraser.erasure(map(self.eraser.prompt_of_kept, answer_ids))
        with self.store.database.write():
            for answer_id in answer_ids:
                self.store.delete(answer_id)
            self._erase(erasure, answer_ids)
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
                if self.batches.is_running(batch_id):
                    message = "A batch is still writing its files; cancel that batch first."
                    raise ApiError(409, message, "conflict", headers=NO_RETRY)
                if not (some := self.batches.row_ids(batch_id, ROWS_ERASED_TOGETHER)):
                    return
                erasure = self.eraser.erasure(filter(None, map(self.store.prompt, some)))
                for row_id in some:
                    self.store.delete(row_id, scrub=False)
                if erasure.prompt_keys:
                    self._erase(erasure, some)
            time.sleep(PAUSE_S)

    def _erase(self, erasure: Erasure, answer_ids: Sequence[str]) -> None:
        running = [sequence for answer in self.background.answers(answer_ids) for sequence in answer.sequences]
        self.eraser.erase(erasure, answer_ids, running)
