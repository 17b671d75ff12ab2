"""What the routes and the chat page can do with kept answers. Any thread may call it; most calls wait for the disk."""

import contextlib
import json
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from deltafin import console
from deltafin.errors import InputError
from deltafin.server.answers import Answer
from deltafin.server.body import Fields, to_json
from deltafin.server.dialects import responses
from deltafin.server.dialects.responses_output import ResponseWriter, owner_of
from deltafin.server.errors import NO_RETRY, ApiError
from deltafin.server.events import Document, Finished, Wrote
from deltafin.server.kept.answer import KeptAnswer, Piece
from deltafin.server.kept.background import Background
from deltafin.server.kept.store import Store
from deltafin.server.parsing import ParsedRequest, RequestParser
from deltafin.server.worker import Worker

LARGE_HISTORY_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Prepared:
    request: Document  # the body, with the whole conversation as its `input`
    parsed: ParsedRequest

    @property
    def prompt_tokens(self) -> int:
        return len(self.parsed.requests[0].prompt)


class Keeper:
    """Until the model is loaded, answers can be read, stopped and deleted, but not started."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._background: Background | None = None
        self._large_turn = threading.Lock()

    @contextlib.contextmanager
    def working(self, worker: Worker, parser: RequestParser) -> Iterator[None]:
        background = Background(self.store, worker, parser, _fingerprint(parser))
        self._announce(background.fingerprint)
        self._background = background
        with background.running():
            yield

    def prepare(self, body: Document) -> Prepared:
        """Check a Responses body, and look up what it refers to."""
        parser, (fields, earlier) = self._require_model().parser, self._resolve(body)
        parsed = replace(responses.DIALECT, parse=partial(responses.parse, earlier=earlier)).read(parser, fields)
        return Prepared(body | {"input": earlier + [item.values for item in responses.read_input(fields)]}, parsed)

    def count_tokens(self, body: Document) -> int:
        with self._turn_for(body):
            return len(self._require_model().parser.tokens(responses.read_conversation(*self._resolve(body))))

    def start(self, body: Document, answer_id: str | None = None) -> KeptAnswer:
        """An answer in the background. Once this returns, it survives a kill. An `answer_id` must be unused."""
        with self._turn_for(body):
            return self._start(body, answer_id)

    def _start(self, body: Document, answer_id: str | None) -> KeptAnswer:
        prepared, background = self.prepare(body | {"background": True}), self._require_model()
        answer = background.stamped(responses.new_answer(prepared.parsed), prepared.parsed)
        answer = replace(answer, id=answer_id or answer.id)
        with self.store.database.write():
            self.store.require_room()
            self.store.add(answer, prepared.request)
        background.wake()
        return answer

    def foreground(self, body: Document, worker: Worker) -> Answer:
        """An answer that its client waits for. Unless `store` is false, it is kept before its last bytes go."""
        with self._turn_for(body) as is_large:
            return self._foreground(body, worker, is_large)

    def _foreground(self, body: Document, worker: Worker, is_large: bool) -> Answer:
        prepared, background = self.prepare(body), self._require_model()
        tokenizer = background.parser.tokenizer
        encoder = responses.ResponseEncoder(prepared.parsed, prepared.request, tokenizer)
        work = Answer(replace(prepared.parsed, make_encoder=lambda parsed: encoder), tokenizer, worker.stopping)
        if body.get("store") is False:
            return work
        try:
            self.store.require_room()
        except ApiError as error:
            message = f'{error} A request with "store": false needs none of that.'
            raise ApiError(error.status, message, error.code, "store", error.headers) from None
        answer, pieces = background.stamped(encoder.answer, prepared.parsed), list[Piece]()
        request = self._set_aside(prepared.request, is_large)

        def record(event: Wrote) -> None:
            pieces.append(responses.piece_of(event, tokenizer))

        def keep(finished: Finished) -> None:
            try:
                with self.store.database.write():
                    self.store.add(answer, request())
                    self.store.append(answer.id, 0, pieces, finished.usage.cached, finished.usage.reasoning)
                    self.store.end(answer.id, responses.status_of(finished))
            except (ApiError, OSError) as error:  # it may have taken hours, so its client still gets it
                console.warn(f"{answer.id[:16]} is sent but not kept. {error}")
                encoder.writer.echo["store"] = False

        work.on_wrote, work.before_end = record, keep
        return work

    def response(self, answer_id: str) -> Document:
        """As the Responses API shows it. `error` also says what holds an unfinished one up."""
        answer, request, pieces = self.store.whole(answer_id)
        if answer.is_open and (progress := self.progress(answer_id)):
            answer = replace(answer, error=progress["problem"])
        return ResponseWriter(request, answer).whole(answer, pieces)

    def progress(self, answer_id: str) -> dict[str, Any] | None:
        """None unless it is unfinished.

        `place` is 0 while it runs, n for the n-th that waits, and None if this server cannot write it now. `problem`
        says what holds it up, if anything does. While this server's engine has it, its entry in /health is there too.
        """
        line = self.store.unfinished()
        for place, answer in enumerate(line, 1):
            if answer.id == answer_id:
                return (
                    self._background.progress(answer, line) if self._background else {"place": place, "problem": None}
                )
        return None

    def pass_progress(self, answer_id: str) -> dict[str, Any] | None:
        """Where this server's engine is with it, if that is writing it. This does not wait for the disk."""
        return self._background.pass_progress(answer_id) if self._background else None

    def stop(self, answer_id: str) -> None:
        """Its text stays. One that has ended is left as it is."""
        self.store.end(answer_id, "cancelled")
        self._wake()

    def resume(self, answer_id: str) -> None:
        """One that was stopped or has failed goes on from its last token."""
        self.store.reopen(answer_id)
        self._wake()

    def delete(self, answer_id: str) -> None:
        self.store.delete(answer_id)
        self._wake()

    @contextlib.contextmanager
    def _turn_for(self, body: Document) -> Iterator[bool]:
        """A tiny body may bring a history of many photos, so those take turns. Yields whether this is one."""
        previous = Fields(body).text("previous_response_id")
        is_large = self.store.input_bytes(previous) > LARGE_HISTORY_BYTES if previous else False
        with self._large_turn if is_large else contextlib.nullcontext():
            yield is_large

    def _set_aside(self, request: Document, is_large: bool) -> Callable[[], Document]:
        """Returns what brings it back. A large one spends the hours of its answer in a file that has no name."""
        if not is_large or (path := self.store.database.path) is None:
            return lambda: request
        fields = {name: value for name, value in request.items() if name != "input"}

        def load() -> Document:
            with file:
                file.seek(0)
                return fields | {"input": [json.loads(line) for line in file]}

        try:
            with contextlib.ExitStack() as on_failure:
                file = on_failure.enter_context(tempfile.TemporaryFile(dir=path.parent))
                file.writelines(to_json(item) + b"\n" for item in request["input"])
                file.flush()
                on_failure.pop_all()
        except OSError as error:
            fix = 'make room there, or send "store": false'
            message = f"The history cannot be written to {path.parent} ({error.strerror}); {fix}."
            raise ApiError(507, message, "answers_full", "store", NO_RETRY) from None
        weakref.finalize(load, file.close)
        return load

    def _wake(self) -> None:
        if self._background is not None:
            self._background.wake()

    def _require_model(self) -> Background:
        if self._background is None:
            message = "The model is still loading; try again when /health answers 200."
            raise ApiError(503, message, "model_loading", headers={"retry-after": "5"})
        return self._background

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

    def _announce(self, fingerprint: str) -> None:
        if (path := self.store.database.path) is None:
            console.say("Answers: kept in memory only, since K3_STATE_GB=0; they are gone when the server stops")
            return
        with contextlib.suppress(ApiError):  # the first look at the store reports it
            line = self.store.unfinished()
            ours = sum(answer.fingerprint == fingerprint for answer in line)
            counts = {"unfinished, carrying on": ours, "waiting for another model": len(line) - ours}
            console.say("; ".join([f"Answers: kept in {path}", *(f"{n} {what}" for what, n in counts.items() if n)]))


def _fingerprint(parser: RequestParser) -> str:
    """The same for every spine, device and copy of one model, and in every release."""
    config = parser.config
    return f"{config.release} {config.layers} {config.hidden_size} {config.experts} {config.vocab_size}"
