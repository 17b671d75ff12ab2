"""Generated ids as reasoning, content and tool calls: one state machine, so chunking cannot change the result.

A regular reply starts inside the element that the prompt opened:

    reasoning, close(think), open(response), content, close(response), [tools], close(message), END

Only the control ids are structure. The model sometimes skips a closing tag, so an opening one alone is enough.
`StopFilter` then cuts the content at a stop string.
"""

import codecs
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from deltafin.text import markup
from deltafin.text.conversation import ToolCall
from deltafin.text.tokenizer import Tokenizer


@dataclass
class Piece:
    """What some ids added to a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass
class _OpenCall:
    name: str
    values: list[tuple[str, dict[str, str], bytearray]] = field(default_factory=list)  # tag, attributes, body
    in_value: bool = False

    def finish(self) -> ToolCall:
        arguments, whole = [], None
        for tag, attributes, body in self.values:
            text = body.decode(errors="replace")
            if tag == "json":
                whole = text
            elif "key" in attributes:
                arguments.append(markup.Argument(attributes["key"], attributes.get("type", ""), text))
        text = markup.join_arguments(arguments) if whole is None else whole
        return ToolCall(f"call_{secrets.token_hex(12)}", self.name, text)


class ReplyParser:
    """Feed it ids as they come, then call `finish`. `thinking=None` reads a raw completion, which is all content."""

    def __init__(self, tokenizer: Tokenizer, thinking: bool | None) -> None:
        self.section = "think" if thinking else "response"  # or "tools", or "over" after close(message)
        self.reasoning_tokens = 0  # of its text, without the markup around it
        self._tokenizer = tokenizer
        self._raw = thinking is None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._header: bytearray | None = None  # the bytes since OPEN or CLOSE
        self._opening = False
        self._call: _OpenCall | None = None
        self._piece = Piece()

    @property
    def in_tag(self) -> bool:
        """Whether an OPEN or CLOSE has come without its SEP yet."""
        return self._header is not None

    def feed(self, ids: Iterable[int]) -> Piece:
        for token_id in ids:
            self._step(token_id)
        piece, self._piece = self._piece, Piece()
        return piece

    def finish(self) -> Piece:
        """The end of the ids: a character that was cut becomes U+FFFD, and an unfinished call is dropped."""
        self._enter("over")
        return self.feed([])

    def _step(self, token_id: int) -> None:
        tokenizer = self._tokenizer
        if token_id in tokenizer.stop_ids:
            self._enter("over")
        elif self.section == "over":
            return
        elif self._raw or token_id < tokenizer.first_special:
            self._take(tokenizer.token_bytes(token_id))
        elif token_id in (tokenizer.open, tokenizer.close):
            self._header, self._opening = bytearray(), token_id == tokenizer.open
        elif token_id == tokenizer.sep and self._header is not None:
            tag, attributes = markup.parse_header(self._header.decode(errors="replace"))
            self._header = None
            if self._opening:
                self._open(tag, attributes)
            else:
                self._close(tag)

    def _take(self, data: bytes) -> None:
        if self._header is not None:
            self._header += data
        elif self.section != "tools":
            self.reasoning_tokens += self.section == "think"
            self._emit(self._decoder.decode(data))
        elif self._call and self._call.in_value:
            self._call.values[-1][2].extend(data)

    def _open(self, tag: str, attributes: dict[str, str]) -> None:
        if tag in ("think", "response", "tools"):
            self._enter(tag)
        elif tag == "call":
            self._enter("tools")
            self._call = _OpenCall(attributes.get("tool", ""))
        elif tag in ("argument", "json") and self._call:
            self._call.values.append((tag, attributes, bytearray()))
            self._call.in_value = True

    def _close(self, tag: str) -> None:
        if tag == "message":
            self._enter("over")
        elif tag == self.section:
            self._enter("response")
        elif tag in ("argument", "json") and self._call:
            self._call.in_value = False
        elif tag == "call" and self._call:
            if self._call.name:
                self._piece.calls.append(self._call.finish())
            self._call = None

    def _enter(self, section: str) -> None:
        self._emit(self._decoder.decode(b"", final=True))
        self.section, self._call = section, None

    def _emit(self, text: str) -> None:
        if self.section == "think":
            self._piece.reasoning += text
        else:
            self._piece.content += text


class StopFilter:
    """Passes on the text before the first stop string to be completed, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def feed(self, text: str) -> str:
        if self.found:
            return ""
        text, self._held = self._held + text, ""
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        """No more text will follow, so what was held back was no stop string."""
        text, self._held = self._held, ""
        return text
