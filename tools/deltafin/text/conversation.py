"""A chat request in no API's words: what `render_chat` writes, and what a reply is held to.

Equal conversations give equal tokens, whichever API they came from. A `field` says where the request has a thing, so
that an error can name it.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.settings import DEFAULT_EFFORT, EFFORTS

MAX_TOOLS = 1024
MAX_NAME_CHARACTERS = 500  # of a document; the rest is dropped
# Claude Code opens its system prompt with a line that differs in every request, so that no prefix could be reused.
# A gateway may join the next block to it with no line break, so it ends after its last `key=value;`.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:(?:(?: *\w+=[^;\s]*(?:;|$))+ *|.*)\n*", re.MULTILINE)


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True, repr=False)
class Image:
    data: bytes  # a picture's file, not yet decoded
    field: str
    low_detail: bool = False
    fault: str = ""  # why it gave no bytes; `render_chat` makes that a refusal or a note

    @property
    def label(self) -> str:
        return f"The image in `{self.field}`"


@dataclass(frozen=True, repr=False)
class File:
    """A document."""

    name: str  # it may be empty, and is never a path to open
    data: bytes  # its file, not yet read
    field: str
    fault: str = ""  # as in Image
    from_tool: bool = False
    context: str = ""  # what its sender says about it
    parts: "Sequence[Text | Image | Unreadable] | None" = None  # in place of `data`, if it came in pieces

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", printable(unicodedata.normalize("NFC", self.name[:MAX_NAME_CHARACTERS])))

    @property
    def label(self) -> str:
        return self.name or f"The document in `{self.field}`"


@dataclass(frozen=True)
class Unreadable:
    """A part that no prompt can hold. `render_chat` makes it a refusal or a note."""

    what: str  # such as "an image"
    problem: str  # with its fix
    field: str

    def as_note(self, from_tool: bool) -> Text:
        return note_on_unreadable(self.what, f"{self.problem}.", from_tool=from_tool)


Part = Text | Image | File | Unreadable


@dataclass(frozen=True)
class ToolCall:
    id: str  # pairs it with its result, and never reaches the prompt
    name: str
    arguments: str  # JSON text, as the model wrote it

    def entry(self) -> dict[str, Any]:
        """For the `tool_calls` of an OpenAI message."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Schema:
    document: dict[str, Any]
    field: str


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool  # its schema holds even when the model is free not to call
    declaration: dict[str, Any] = dataclasses.field(repr=False)  # what the model is shown: an entry of a chat's `tools`
    field: str = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    field: str
    parts: Sequence[Part] = ()
    name: str = ""  # the speaker's; or the tool's, for a result that no id pairs with a call
    reasoning: str = ""  # an assistant's, as are the calls
    calls: Sequence[ToolCall] = ()
    call_id: str = ""  # the call that a tool's message answers
    tools: Sequence[Tool] = ()  # a system message that has some declares them, in place of its content

    @property
    def has_content(self) -> bool:
        return any(part != Text("") for part in self.parts)


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none", "required", or "named": exactly one call, of the one tool in `names`
    names: Sequence[str] | None = None  # the tools that may be called; None is all of them
    parallel: bool = True
    field: str = "tool_choice"


@dataclass(frozen=True)
class JsonFormat:
    field: str
    schema: Schema | None = None  # None: any object
    strict: bool = True  # False: what cannot be enforced is skipped, and not refused


@dataclass(frozen=True)
class ReplyRules:
    """What a reply is held to. A stored journal's name hashes its repr, so keep that and its parts' reprs."""

    answer: Schema | None = None
    tools: Sequence[Tool] = ()
    choice: str = "auto"  # or "none" or "required"
    parallel: bool = True
    only_these: bool = False  # the prompt declares other tools too, which must not be called
    strict_answer: bool = True  # False: what cannot be enforced of `answer` is skipped

    @property
    def fixes_the_ending(self) -> bool:
        """Whether a reply that stopped early would break these rules."""
        return self.answer is not None or self.choice == "required"

    @property
    def bind(self) -> bool:
        """Whether these rules exclude some replies, and so need a constraint."""
        limits_calls = not self.parallel or any(tool.strict for tool in self.tools)
        return self.fixes_the_ending or self.choice == "none" or self.only_these or (bool(self.tools) and limits_calls)


@dataclass(frozen=True)
class Thinking:
    effort: str | None = None  # one of `EFFORTS`
    switch: bool | None = None  # outranks the effort
    most_tokens: int | None = None  # the reasoning is closed after so many

    def told(self, default: str | None = None) -> str | None:
        """The effort that K3 is told: low, high or max. None is no thinking. `default` is for a request with none."""
        effort = self.effort or default or DEFAULT_EFFORT
        return None if self.switch is False or (self.switch is None and effort == "none") else EFFORTS[effort]


@dataclass(frozen=True)
class Conversation:
    """The pieces of one assistant's turn may be given as several messages. They are joined here."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: Thinking = Thinking()
    choice: ToolChoice = ToolChoice()
    format: JsonFormat | None = None
    continues: bool = False  # the reply goes on with the last message, which is an assistant's

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", _join_turns(map(_documents_first, _unattributed(self.messages))))

    def rules(self) -> ReplyRules:
        """Raises InputError if the choice of tools does not fit those that are declared."""
        choice, wanted = self.choice, self.format
        declared = [*self.tools, *(tool for message in self.messages for tool in message.tools)]
        if len(declared) > MAX_TOOLS:
            raise InputError(f"There are {len(declared)} `tools`, over the limit of {MAX_TOOLS}; send fewer.", "tools")
        by_name = {tool.name: tool for tool in declared}
        names = dict.fromkeys(by_name if choice.names is None else choice.names)
        if unknown := [name for name in names if name not in by_name]:
            problem = f"`{choice.field}` names {unknown[0]!r:.80}, which is not in `tools`"
            raise InputError(f"{problem}; declare it there.", choice.field)
        if choice.mode == "required" and not names:
            raise InputError(f"`{choice.field}` forces a call, but there is no tool; add `tools`.", choice.field)
        answer = (wanted.schema or Schema({"type": "object"}, wanted.field)) if wanted else None
        tools, strict = [by_name[name] for name in names], wanted is None or wanted.strict
        if choice.mode == "named":
            return ReplyRules(answer, tools, "required", parallel=False, strict_answer=strict)
        return ReplyRules(answer, tools, choice.mode, choice.parallel, choice.names is not None, strict)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def note_on_unreadable(what: str, reason: str, told: str = "", from_tool: bool = True) -> Text:
    """The text that replaces an unreadable part. An agent resends its history, so a refusal would recur for good.

    `reason` goes to the log. `told` goes to the model, so it must be the same on every turn and every machine.
    """
    place, opening = ("a tool's result", "The tool returned") if from_tool else ("an earlier message", "Here stood")
    warn_once(f"{what} in {place} is replaced by a note: {reason}")
    return Text(f"[{opening} {what}, which this model cannot read{f': {told}' if told else ''}.]")


def without_attribution(parts: Iterable[Part]) -> list[Part]:
    """For the parts of a system message."""
    stripped = (Text(_ATTRIBUTION.sub("", part.text)) if isinstance(part, Text) else part for part in parts)
    return [part for part in stripped if part != Text("")]


def _unattributed(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message.role != "system" or not message.has_content:
            yield message
        elif parts := without_attribution(message.parts):
            yield replace(message, parts=parts)


def _documents_first(message: Message) -> Message:
    """Move a user's documents to the front, so that another question about them shares their prefill. Text between
    two of them may say which is which, so such a message keeps its order."""
    parts = [part for part in message.parts if part != Text("")]
    places = [place for place, part in enumerate(parts) if isinstance(part, File)]
    if message.role != "user" or not places or any(isinstance(part, Text) for part in parts[places[0] : places[-1]]):
        return message
    before, after = parts[: places[0]], [part for part in parts[places[0] :] if not isinstance(part, File)]
    seam = [Text("\n")] if before and after and isinstance(before[-1], Text) and isinstance(after[0], Text) else []
    return replace(message, parts=[*(parts[place] for place in places), *before, *seam, *after])


def _join_turns(messages: Iterable[Message]) -> list[Message]:
    """Join an assistant's text and its calls. As two turns they teach K3 to stop early, and match no saved state."""
    joined: list[Message] = []
    for message in messages:
        if joined and _same_turn(first := joined[-1], message):
            parts, calls = [*first.parts, *message.parts], [*first.calls, *message.calls]
            joined[-1] = replace(first, reasoning=first.reasoning + message.reasoning, parts=parts, calls=calls)
        else:
            joined.append(message)
    return joined


def _same_turn(first: Message, second: Message) -> bool:
    if not (first.role == second.role == "assistant" and first.name == second.name):
        return False
    return bool(first.calls) or not (first.has_content and (second.has_content or second.reasoning))
