"""A kept answer, and the pieces that it grows by. Data only."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from deltafin.server.body import to_json
from deltafin.text.reply import ToolCall

OPEN = ("queued", "in_progress")  # the other statuses are completed, incomplete, cancelled and failed


class Piece(NamedTuple):
    """What one token added. A finished answer may end with one that has no token, for text that was held back."""

    token: int | None
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    logprob: dict[str, Any] | None = None  # the token's entry in OpenAI's list

    def dump(self) -> str:
        return to_json([self.token, self.reasoning, self.content, [*map(astuple, self.calls)], self.logprob]).decode()

    @classmethod
    def load(cls, dumps: Iterable[str]) -> "list[Piece]":
        """All at once, since a client may ask for a long answer every second."""
        return [
            cls(token, reasoning, content, tuple(ToolCall(*call) for call in calls) if calls else (), logprob)
            for token, reasoning, content, calls, logprob in json.loads(f"[{','.join(dumps)}]")
        ]

    @classmethod
    def join(cls, pieces: "Sequence[Piece]") -> "Piece":
        reasoning, content = "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces)
        return cls(None, reasoning, content, tuple(call for piece in pieces for call in piece.calls))


@dataclass(frozen=True)
class KeptAnswer:
    id: str
    model: str
    fingerprint: str  # of the model that it was asked of; no other may continue it
    seed: int  # used if the request samples and names none, so that it is the same sample after a restart
    created_at: int
    prompt_tokens: int
    number: int = 0  # in the order of arrival, and never used twice
    status: str = "queued"
    ended_at: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    tokens: int = 0
    image_tokens: int | None = None  # the settings that its pictures were read with; None if its prompt has none
    image_upright: bool | None = None
    error: str | None = None
    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.status in OPEN
