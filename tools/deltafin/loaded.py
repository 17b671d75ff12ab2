"""The one way to open the model and to give it work: for the commands, Python, batches, perplexity and the server."""

import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from deltafin import console, memory
from deltafin.engine.identity import ModelIdentity
from deltafin.files import read_json_object
from deltafin.install.source import open_weights
from deltafin.notify import Notice
from deltafin.protocol import dialect_at
from deltafin.protocol.answer import Answer, AnswerListener, DeltaStream
from deltafin.protocol.body import Fields
from deltafin.protocol.parsing import Limits, ParsedRequest, RequestParser
from deltafin.settings import GIB, Settings
from deltafin.text.media import ImageProcessor
from deltafin.text.tokenizer import RANKS_FILE, Tokenizer

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine


class LoadedModel:
    """It loads in two steps. Creating it reads no weight and imports no torch, so `parse` refuses a bad request at
    once; `start` then makes the engine. Start, stream and close it on one thread. Any may call the rest.
    """

    def __init__(
        self,
        settings: Settings,
        folder: Path | None = None,
        demo: bool = False,
        trust_remote_code: bool = False,
        *,
        needs_tokenizer: bool = True,
        say: Callable[[str], object] = console.say,
        limits: Limits | None = None,
    ) -> None:
        """The install, unless a `folder` or the `demo` is asked for. `say` is told when a picture is shrunk."""
        self.settings, self.trust_remote_code = settings, trust_remote_code
        self._engine: Engine | None = None
        self._closed = False
        self.weights = weights = open_weights(settings, folder, demo)
        try:
            self.config, self.images = weights.config, ImageProcessor(weights, settings, say)
            self.tokenizer, stop_ids = _open_tokenizer(weights.folder, needs_tokenizer)
            self.parser = RequestParser(self.config, self.tokenizer, self.images, limits, stop_ids, settings.effort)
        except BaseException:
            weights.close()
            raise
        memory.account.cap_bytes = int((settings.ram_gb or 0) * GIB)

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """As far as it is known without an engine. The engine's own also has the keys of its arithmetic."""
        return ModelIdentity.of(self.weights, self.settings)

    @property
    def choices(self) -> list[object]:
        """Two models of one root that have these in common get the same layer class and the same device."""
        return [self.settings.device, self.settings.modeling, str(self.settings.code_dir), self.trust_remote_code]

    @property
    def engine(self) -> "Engine":
        assert self._engine is not None, "the model has not been started"
        return self._engine

    def start(self) -> "Engine":
        from deltafin.engine.engine import Engine

        self._engine = Engine(self.weights, self.settings, self.trust_remote_code)
        self.parser.check = self._engine.check  # only the engine knows what fits in memory
        return self._engine

    def parse(self, path: str, body: Fields | Mapping[str, Any]) -> ParsedRequest:
        """Read a body as the API at `path` would. Raises InputError."""
        return dialect_at(path).read(self.parser, body if isinstance(body, Fields) else Fields(dict(body)))

    def check(self, parsed: ParsedRequest) -> None:
        """Raises InputError for a request that was parsed before `start`, and does not fit in memory."""
        for request in parsed.requests[:: parsed.samples]:
            self.parser.check(request)

    def submit(
        self,
        parsed: ParsedRequest,
        listener: AnswerListener,
        cancel: threading.Event | None = None,
        checked: bool = False,
    ) -> Answer:
        """The answer is written while somebody is in `engine.run_until`. Setting `cancel` interrupts it.

        A request that was parsed after `start` is `checked` already, and need not have its ids read again.
        """
        if not checked:
            self.check(parsed)
        answer = Answer(parsed, self.tokenizer, listener, cancel)
        answer.notice = Notice(self.settings, "an answer") if listener.notifies else None
        self._enqueue(answer)
        return answer

    def _enqueue(self, answer: Answer) -> None:
        self.engine.submit(*answer.sequences)

    def stream(self, parsed: ParsedRequest) -> DeltaStream:
        """Submit a request of one choice, which is written as its deltas are asked for."""
        self.submit(parsed, deltas := DeltaStream(self.engine))
        return deltas

    def close(self) -> None:
        """Interrupts every answer, and returns once the saved state is on disk."""
        if not self._closed:
            self._closed, memory.account.cap_bytes = True, 0
            (self._engine or self.weights).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _open_tokenizer(folder: Path, needed: bool) -> tuple[Tokenizer | None, frozenset[int]]:
    """With the ids that end a reply."""
    if needed or (folder / RANKS_FILE).exists():
        tokenizer = Tokenizer.load(folder)
        return tokenizer, tokenizer.stop_ids
    console.warn(f"{folder} has no {RANKS_FILE}, so the result has ids and no text.")
    path = folder / "generation_config.json"
    ids = read_json_object(path, "download that file again").get("eos_token_id") if path.exists() else None
    return None, frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))
