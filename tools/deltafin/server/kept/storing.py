"""Puts an answer in the store while the engine writes it, and makes a stored one a request again."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from deltafin import console, memory
from deltafin.answers.batches import listed_errors
from deltafin.answers.store import ROW, Store, token_ids
from deltafin.batch.run import ROW_FAILURES
from deltafin.engine.request import Progress, Request, Token
from deltafin.errors import Cancelled, InputError
from deltafin.loaded import LoadedModel
from deltafin.pictures.reader import NOT_NOW
from deltafin.protocol import dialect_at, relay, responses
from deltafin.protocol.answer import Answer
from deltafin.protocol.body import Fields, document_bytes, parse_body
from deltafin.protocol.errors import ApiError
from deltafin.protocol.events import Event, Finished, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.protocol.responses_output import KeptAnswer, KeptPiece
from deltafin.server.dispatcher import AcceptedRequest, Output
from deltafin.server.replies import KeepAliveResponse
from deltafin.text.media import ImageSettings

if TYPE_CHECKING:
    from deltafin.server.kept.background import Background


def stamped(answer: KeptAnswer, parsed: ParsedRequest, model: LoadedModel) -> KeptAnswer:
    """With what `parse_again` needs beside the stored request."""
    tokens, upright = model.images.image_settings if parsed.had_images else (None, None)
    return replace(answer, fingerprint=model.identity.shape_key, image_tokens=tokens, image_upright=upright)


def parse_again(kept: KeptAnswer, store: Store, model: LoadedModel) -> ParsedRequest:
    """To the prompt that it began with, whatever the settings and the install are now. Call it within `room_for`."""
    is_row, images = kept.id.startswith(ROW), None
    if kept.image_tokens is not None:  # else it saw no picture, so a tool's picture must stay the note that it was
        if not is_row and (problem := model.images.problem):
            raise InputError(problem, code=NOT_NOW)
        images = model.images.with_settings(ImageSettings(kept.image_tokens, bool(kept.image_upright)))
    parser, request = model.parser.with_images(images), store.request(kept.id)
    if is_row:
        store.database.settle(store.database.reserve(0))  # results that are kept in memory only must not outgrow it
        with memory.one_request():
            body = parse_body(request["input"][0].encode())
            return dialect_at(request["url"]).read(parser.with_default_effort(request["effort"]), body)
    parsed = responses.parse(parser.with_default_effort(None), Fields(request), earlier=())
    most_new = parsed.requests[0].max_new
    return parsed.with_options(max_new=most_new and most_new + kept.capped_tokens)


class StoringResponse(KeepAliveResponse):
    """For an answer that its client waits for. It is stored whole, before its last bytes go to the client."""

    _encoder: responses.ResponseEncoder

    def __init__(self, background: "Background", parsed: ParsedRequest) -> None:
        super().__init__(background.dispatcher, parsed)
        self._store, self._eraser, self._model = background.store, background.eraser, background.dispatcher.model
        try:
            self._store.require_room()
            self._room = self._store.database.reserve(document_bytes(parsed.body))
        except ApiError as error:
            message = f'{error} A request with "store": false needs none of that.'
            raise ApiError(error.status, message, error.code, "store", error.headers) from None
        self._kept, self._request = stamped(self._encoder.answer, parsed, self._model), parsed.body
        self._prompt, self._pieces = self._eraser.prompt_of(parsed), list[KeptPiece]()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Wrote):
            self._pieces.append(responses.piece_of(event, self._model.parser.tokenizer))
        elif isinstance(event, Finished):
            try:
                self._keep(event)
            except (ApiError, OSError) as error:  # it may have taken hours, so its client still gets it
                console.warn(f"{self._kept.id[:16]} is sent but not kept. {error}")
                self._encoder.writer.echo["store"] = False
        super().on_event(event)

    def on_end(self, answer: Answer) -> None:
        self._room.release()  # if it was not stored. This object is in a cycle, and may be freed much later.
        super().on_end(answer)

    def _keep(self, finished: Finished) -> None:
        store, answer_id = self._store, self._kept.id
        with store.database.write():
            store.add(self._kept, self._request)
            store.set_prompt(answer_id, self._prompt)
            store.append(answer_id, 0, self._pieces, finished.usage.cached, finished.usage.reasoning)
            store.end(answer_id, responses.status_of(finished))
        store.database.settle(self._room)
        self._eraser.watch(answer_id, self._prompt)


class StoringRun(AcceptedRequest):
    """One stretch of work on an answer that has no client. A token is in the store before anyone can read it.

    `parsed` is what to submit: it goes on from the answer's `pieces`, with its seed.
    """

    notifies = False  # `Background` does, when the whole answer has ended

    def __init__(
        self, background: "Background", kept: KeptAnswer, pieces: list[KeptPiece], parsed: ParsedRequest
    ) -> None:
        super().__init__(background.dispatcher)
        self._background, self._store, self._id, self._stored = background, background.store, kept.id, kept.tokens
        requests = [
            self._resumed(_seeded(request, kept.seed + choice), choice, pieces)
            for choice, request in enumerate(parsed.requests)
        ]
        self.parsed = replace(parsed, id=kept.id, requests=requests, body={})
        self._to_replay = [len(request.kept_reply or ()) for request in requests]  # stored tokens that will come again
        self._held_back: list[KeptPiece] = []  # stored only at a real end, since after an interruption it comes again
        self.ended = self._begun = self._given_up = False

    def on_progress(self, progress: Progress) -> None:
        if not self._begun:
            self._begun = True
            with self._writing():
                self._append([])

    def deliver(self, output: Output) -> None:
        if isinstance(output, Wrote):
            self._add(output)
        elif isinstance(output, ApiError) or (isinstance(output, Finished) and output.last):
            try:
                with self._writing():
                    self._end(output)
            finally:
                self.ended = True
                self._background.wake()

    def _resumed(self, request: Request, choice: int, pieces: list[KeptPiece]) -> Request:
        return replace(request, kept_reply=token_ids(pieces))

    def _add(self, event: Wrote) -> None:
        piece = responses.piece_of(event, self._dispatcher.model.parser.tokenizer)
        if piece.token is None:
            self._held_back.append(piece)
        else:
            self._add_token(event.choice, piece)

    def _add_token(self, choice: int, piece: KeptPiece) -> None:
        if self._to_replay[choice]:
            self._to_replay[choice] -= 1
        else:
            with self._writing():
                if self._append([piece]):
                    self._stored += 1

    def _end(self, output: Finished | ApiError) -> None:
        if isinstance(output, Finished):
            self._finish(output)
        elif output.code == memory.BUSY:  # it stays in the queue
            self._background.report(output)
        elif not (self._given_up or isinstance(self.answer.error, Cancelled)):
            self._fail(str(output))

    def _finish(self, finished: Finished) -> None:
        with self._store.database.write():
            has_ended = self._append(self._held_back) and self._store.end(self._id, responses.status_of(finished))
        if has_ended:
            self._background.notify(self._id)

    def _fail(self, error: str) -> None:
        self._background.fail(self._id, error)

    def _append(self, pieces: list[KeptPiece]) -> bool:
        """Returns False, and gives up, if the answer has been stopped or deleted meanwhile."""
        usage = self.answer.usage()
        if self._given_up or not self._store.append(self._id, self._stored, pieces, usage.cached, usage.reasoning):
            self._give_up()
        return not self._given_up

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """If the store fails, the answer stays open, and goes on later from the last token that is in it."""
        try:
            yield
            if not self._given_up:
                self._background.report(None)
        except ApiError as error:
            self._give_up()
            self._background.report(None if error.status == 404 else error)

    def _give_up(self) -> None:
        self._given_up = True
        self.answer.cancel()


class StoringRow(StoringRun):
    """A batch's row, which may be of any API and have several choices. Its result is made from the replayed tokens and
    the new ones alike, so a piece needs only its token, and in place of a `logprob` its choice and its score."""

    def __init__(
        self, background: "Background", kept: KeptAnswer, pieces: list[KeptPiece], parsed: ParsedRequest, batch_id: str
    ) -> None:
        self._encoder, self._batch_id = parsed.encoder(), batch_id
        super().__init__(background, kept, pieces, parsed)

    def on_event(self, event: Event) -> None:
        self._encoder.take(event)
        super().on_event(event)

    def _resumed(self, request: Request, choice: int, pieces: list[KeptPiece]) -> Request:
        reply = [
            Token(piece.token, piece.logprob["score"] and relay.read_score(piece.logprob["score"]))
            for piece in pieces
            if piece.token is not None and piece.logprob and piece.logprob["choice"] == choice
        ]
        return replace(request, kept_reply=reply, in_batch=True, gives_way=True)

    def _add(self, event: Wrote) -> None:
        """A row that scores its prompt starts again, since those scores come before any token, and are not stored."""
        if (token := event.delta.token) and not self.parsed.requests[0].score_prompt:
            details = {"choice": event.choice, "score": relay.write_score(token.score)}
            self._add_token(event.choice, KeptPiece(token.id, logprob=details))

    def _finish(self, finished: Finished) -> None:
        with self._store.database.write():
            if self._append([]):
                self._background.batches.finish_row(self._id, self._encoder.whole(), finished.usage)

    def _fail(self, error: str) -> None:
        if isinstance(self.answer.error, ROW_FAILURES):
            super()._fail(error)
        else:  # every other row would fail in the same way
            self._background.end_batch(self._batch_id, "failed", listed_errors([(None, error)], "engine_error"))


def _seeded(request: Request, seed: int) -> Request:
    has_own = request.sampling.seed is not None
    return request if has_own else replace(request, sampling=replace(request.sampling, seed=seed))
