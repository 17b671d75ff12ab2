"""What happens to an answer, in no API's words, and the encoder that puts it in one API's.

Each choice gives `Started`, then `Wrote` any number of times, then `Finished`. Several choices interleave.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Any

from deltafin.engine.request import Score, Token
from deltafin.protocol.body import Document, to_json
from deltafin.protocol.errors import ApiError
from deltafin.text.conversation import ToolCall

if TYPE_CHECKING:
    from deltafin.protocol.answer import Transcript


@dataclass(frozen=True)
class Delta:
    """What one token added. A last delta without a token carries text that had been held back."""

    token: Token | None
    reasoning: str
    content: str
    calls: list[ToolCall]


@dataclass(frozen=True)
class Usage:
    """Tokens. A prompt counts once, however many samples it has."""

    prompt: int = 0
    cached: int = 0  # of the prompt's, those that came from saved state
    new: int = 0
    reasoning: int = 0  # of the new ones

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Started:
    """The choice's prompt has been read."""

    choice: int
    cached_tokens: int
    prompt_scores: Sequence[Score] | None  # of each token but the first, if they were asked for


@dataclass(frozen=True)
class Wrote:
    """One for each token, though it may add no text, and perhaps a last one with text that had been held back."""

    choice: int
    delta: Delta


@dataclass(frozen=True)
class Finished:
    choice: int
    reason: str  # "stop", "length" or "tool_calls"
    stop_string: str | None  # the request's, if one ended it
    reply: "Transcript"  # the sum of its deltas
    usage: Usage  # of all the choices that have finished
    last: bool  # no event follows


Event = Started | Wrote | Finished


class Encoder(ABC):
    """Writes one answer. It belongs to the one thread that receives the events, and never touches the engine."""

    @abstractmethod
    def take(self, event: Event) -> list[Document]:
        """Called for every event, streamed or not. Returns what a stream sends for it."""

    @abstractmethod
    def whole(self) -> Document:
        """The reply to a request that is not streamed, after the last event."""

    @abstractmethod
    def keep_alive(self) -> list[Document]:
        """What a silent stream sends, which this API's clients count as life. It may come before any event."""

    @abstractmethod
    def failure(self, error: ApiError) -> list[Document]:
        """The end of a stream that fails."""

    def frame(self, documents: Iterable[Document]) -> bytes:
        """As server-sent events, each named for its `type` if it has one."""
        return b"".join(map(server_sent, documents))

    def closing(self, documents: Iterable[Document]) -> bytes:
        """As `frame`, for what the last event gave."""
        return self.frame(documents)


def server_sent(document: Document) -> bytes:
    name = f"event: {document['type']}\n".encode() if "type" in document else b""
    return name + b"data: " + to_json(document) + b"\n\n"


def activity(progress: Mapping[str, Any]) -> str | None:
    """What holds a request up, in words, from the fields of its `Progress`. None during an ordinary pass."""
    if waiting_for := progress.get("waiting_for"):
        return f"waiting for {waiting_for}"
    if progress.get("phase") == "picture":
        done = progress["layer"] / max(1, progress["layers"])
        return f"looking at picture {progress['picture']} of {progress['pictures']}, {done:.0%}"
    return None
