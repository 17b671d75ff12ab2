"""A generation as text: the one loop from tokens to a reply that the command line, the server and the API share."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from deltafin.engine.request import Progress, Request, Token
from deltafin.errors import Cancelled, DeltafinError
from deltafin.text.reply import Piece, ReplyParser, ToolCall
from deltafin.text.stops import StopFilter
from deltafin.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine


@dataclasses.dataclass(frozen=True)
class Delta:
    """What one token added. A last delta without a token carries text that had been held back."""

    token: Token | None
    reasoning: str
    content: str
    calls: list[ToolCall]


class Reply:
    """Enter it, then iterate. The attributes always hold the reply so far, also after an error or a cancellation.

    `thinking` is the chat prompt's, or None for a raw completion. Stop strings apply to the content only.
    Without a tokenizer there are ids and no text.
    """

    def __init__(
        self,
        engine: "Engine",
        tokenizer: Tokenizer | None,
        request: Request,
        thinking: bool | None,
        stop: Sequence[str] = (),
        cancel: threading.Event | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self.ids: list[int] = []
        self.reasoning = ""
        self.content = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: str | None = None  # "stop", "length" or "tool_calls"; None until then, or if cut short
        if tokenizer and thinking is not None:
            request = dataclasses.replace(request, stop_ids=request.stop_ids | tokenizer.stop_ids)
        self.generation = engine.generate(request, cancel, on_progress)
        self._parser = ReplyParser(tokenizer, thinking) if tokenizer else None
        self._stops = StopFilter(stop)
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(self.generation)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.__exit__(*exception)

    def __iter__(self) -> Iterator[Delta]:
        try:
            for token in self.generation:
                self.ids.append(token.id)
                delta = self._add(token, self._parser.feed([token.id]) if self._parser else Piece())
                if self._stops.stopped:
                    self.generation.finish()
                    self.finish_reason = "stop"
                    yield delta
                    return
                yield delta
        except (Cancelled, DeltafinError):
            yield from self._flush()
            raise
        reason = self.generation.finish_reason
        self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls else reason
        yield from self._flush()

    def message(self) -> dict[str, Any]:
        """The reply as an OpenAI message. Sent back unchanged, it lets the next turn reuse this one's state."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def _flush(self) -> Iterator[Delta]:
        delta = self._add(None, self._parser.finish() if self._parser else Piece())
        if delta.reasoning or delta.content:
            yield delta

    def _add(self, token: Token | None, piece: Piece) -> Delta:
        content = self._stops.feed(piece.content)
        if token is None or piece.calls:  # the content is over, and a stream should end it before a call
            content += self._stops.flush()
        self.reasoning += piece.reasoning
        self.content += content
        self.tool_calls += piece.calls
        return Delta(token, piece.reasoning, content, piece.calls)
