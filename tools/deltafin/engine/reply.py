"""From a sequence's tokens to reasoning, content and tool calls, for the commands, the server and the API alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from deltafin.engine.request import Token
from deltafin.text.reply import Piece, ReplyParser, ToolCall
from deltafin.text.stops import StopFilter
from deltafin.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Delta:
    """What one token added. A last delta without a token carries text that had been held back."""

    token: Token | None
    reasoning: str
    content: str
    calls: list[ToolCall]


class Transcript:
    """The sum of some deltas."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.reasoning = ""
        self.content = ""
        self.tool_calls: list[ToolCall] = []

    def add(self, delta: Delta) -> Delta:
        self.ids += [delta.token.id] if delta.token else []
        self.reasoning += delta.reasoning
        self.content += delta.content
        self.tool_calls += delta.calls
        return delta

    def message(self) -> dict[str, Any]:
        """As an OpenAI message. Sent back unchanged, it lets the next turn reuse this one's state."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


class Reply(Transcript):
    """`thinking` is the chat prompt's, or None for a raw completion. Stop strings apply to the content only.

    Without a tokenizer there are ids and no text.
    """

    def __init__(self, tokenizer: Tokenizer | None, thinking: bool | None, stop: Sequence[str] = ()) -> None:
        super().__init__()
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None until then, or if cut short
        self._parser = ReplyParser(tokenizer, thinking) if tokenizer else None
        self._stops = StopFilter(stop)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has come."""
        return self._stops.stopped

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def feed(self, token: Token) -> Delta:
        return self._take(token, self._parser.feed([token.id]) if self._parser else Piece())

    def finish(self, reason: str | None) -> Delta | None:
        """No more tokens come, for the engine's `reason`. Returns the text that had been held back, if any."""
        self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls and not self.stopped else reason
        if self.stopped or self._parser is None:
            return None
        delta = self._take(None, self._parser.finish())
        return delta if delta.reasoning or delta.content else None

    def _take(self, token: Token | None, piece: Piece) -> Delta:
        content = self._stops.feed(piece.content)
        if token is None or piece.calls:  # the content is over, and a stream should end it before a call
            content += self._stops.flush()
        return self.add(Delta(token, piece.reasoning, content, piece.calls))
