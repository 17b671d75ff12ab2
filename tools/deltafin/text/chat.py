"""A conversation as K3's prompt: the markup around each message's content, which `media` writes.

A prompt is control ids and text segments, and each segment is encoded alone in plain mode. So markup that a user
types stays text, and BPE never merges across an edge. The notes are the exact texts that the model was trained on.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.pictures.reader import Recent
from deltafin.text import markup
from deltafin.text.conversation import Conversation, JsonFormat, Message, Tool, ToolCall
from deltafin.text.media import ChatPrompt, ContentWriter, ImageProcessor
from deltafin.text.tokenizer import Tokenizer

_LATE = "[This answers an earlier call, whose arguments were {}]\n"
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    add_generation_prompt: bool = True,
    images: ImageProcessor | None = None,
    default_effort: str | None = None,
    recent: Recent | None = None,
) -> ChatPrompt:
    """Raises InputError, naming the field at fault. `recent` keeps the documents that are read."""
    messages, effort = list(conversation.messages), conversation.thinking.told(default_effort)
    unfinished = messages.pop() if conversation.continues else None
    prompt = ChatPrompt(thinking=effort is not None)
    writer = _Writer(prompt, conversation.messages, tokenizer, images, recent or Recent())
    if conversation.tools:
        writer.note("tool-declare", _TOOLS.format(_declarations(conversation.tools)))
    if effort:
        writer.note("thinking-effort", _EFFORT.format(effort))

    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    writer.messages(leading)
    preamble_end = len(prompt.ids)
    writer.messages(messages[len(leading) :])
    prompt.branch_points = tuple(sorted({preamble_end, writer.documents_end, len(prompt.ids)} - {0}))

    if conversation.choice.mode in _TOOL_CHOICES:  # K3 has no note for a named function
        writer.note("tool-choice", _TOOL_CHOICES[conversation.choice.mode])
    if conversation.format is not None:
        writer.note("response-format", _format_note(conversation.format))
    if unfinished or add_generation_prompt:
        writer.open_reply(unfinished or Message("assistant", ""))
    return prompt


class _Writer(ContentWriter):
    def note(self, kind: str, text: str) -> None:
        self._element("message", text, role="system", type=kind)

    def messages(self, messages: list[Message]) -> None:
        calls = _CallHistory()
        for is_result, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
            if is_result:
                for result in calls.pair(list(run)):
                    self._result(*result)
                continue
            for message in run:
                if message.role == "assistant":
                    calls.add_turn(message.calls)
                    self._assistant(message)
                elif message.tools:
                    self.note("tool-declare", _MORE_TOOLS.format(_declarations(message.tools)))
                else:
                    with self._inside("message", **_speaker(message)):
                        self.content(message)

    def open_reply(self, message: Message) -> None:
        """Write a turn as far as `message` has it, and leave its last section open."""
        if message.calls:
            fix = "add the results of its calls, or leave the calls out"
            raise InputError(f"`{message.field}` has tool calls, so it cannot be continued; {fix}.", message.field)
        prompt = self.prompt
        self._open("message", **_speaker(message))
        if prompt.thinking and message.has_content:
            self._element("think", message.reasoning)
            prompt.thinking = False
        self._open("think" if prompt.thinking else "response")
        start = len(prompt.ids)
        if prompt.thinking:
            self.text(message.reasoning)
        else:
            self.content(message)
        prompt.begun = tuple(prompt.ids[start:])

    def _assistant(self, message: Message) -> None:
        with self._inside("message", **_speaker(message)):
            if self.prompt.thinking:
                self._element("think", message.reasoning)
            with self._inside("response"):
                self.content(message)
            if message.calls:
                with self._inside("tools"):
                    for index, call in enumerate(message.calls, 1):
                        self._call(call, index)

    def _call(self, call: ToolCall, index: int) -> None:
        arguments = markup.split_arguments(call.arguments) if call.arguments else []
        with self._inside("call", tool=call.name, index=str(index)):
            if arguments is None:
                self._element("json", call.arguments, type="object")
            for argument in arguments or ():
                self._element("argument", argument.text, key=argument.key, type=argument.type)

    def _result(self, message: Message, tool: str, index: int, remark: str) -> None:
        if not tool:
            reason = f"`{message.field}` is a tool result that answers no call"
            if self.is_newest(message):
                raise InputError(f"{reason}; put it after the assistant's message that has its call.", message.field)
            warn_once(f"{reason}, so the model is shown it as an unknown tool's.")
        with self._inside("message", role="tool", tool=tool or "unknown", index=str(index)):
            self.text(remark)
            self.content(message)

    def _open(self, tag: str, **attributes: str) -> None:
        self.prompt.ids += markup.opening(self.tokenizer, tag, **attributes)

    @contextlib.contextmanager
    def _inside(self, tag: str, **attributes: str) -> Iterator[None]:
        self._open(tag, **attributes)
        yield
        self.prompt.ids += markup.closing(self.tokenizer, tag)
        if tag == "message":
            self.prompt.ids.append(self.tokenizer.end)

    def _element(self, tag: str, text: str, **attributes: str) -> None:
        with self._inside(tag, **attributes):
            self.text(text)


class _Place(NamedTuple):
    turn: int  # among the assistant's messages
    call: int


class _CallHistory:
    """Pairs results with the calls of the turns so far. The model sees no ids, only a tool's name and an index."""

    def __init__(self) -> None:
        self._turns: list[Sequence[ToolCall]] = [()]
        self._places: dict[str, deque[_Place]] = {}  # of the latest turn's calls with each id, since ids may repeat
        self._last_called: dict[str, int] = {}  # the turn, for each tool
        self._repeats_a_tool = False  # this and the next two are of the last turn
        self._results = 0
        self._unanswered: list[_Place] = []

    def add_turn(self, calls: Sequence[ToolCall]) -> None:
        turn, names = len(self._turns), {call.name for call in calls}
        self._turns.append(calls)
        self._last_called |= dict.fromkeys(names, turn)
        self._repeats_a_tool, self._results = len(names) < len(calls), 0
        self._unanswered = [_Place(turn, number) for number in range(len(calls))]
        self._places |= {call.id: deque() for call in calls if call.id}
        for call, place in zip(calls, self._unanswered, strict=True):
            if call.id:
                self._places[call.id].append(place)

    def pair(self, run: list[Message]) -> Iterator[tuple[Message, str, int, str]]:
        """Consecutive results, in the order of their calls if the ids tell that.

        Each comes with its tool's name (empty if that is unknown), its index, and a remark to go before its content.
        """
        places = [self._take_place(message.call_id) for message in run]
        if None in places and len(run) == len(self._unanswered) and {*places} <= {None, *self._unanswered}:
            places = [None] * len(run)  # one result for each call, with ids that do not fit: Moonshot goes by order
        pairs, taken, free = list(zip(places, run, strict=True)), set(places), iter(self._unanswered)
        if None not in places:
            pairs.sort(key=lambda pair: pair[0] or ())
        for place, message in pairs:
            own_name = "" if place else message.name
            place = place or next((each for each in free if each not in taken), None)
            taken.add(place)
            is_late = place is not None and place.turn < len(self._turns) - 1
            self._results += not is_late
            if own_name or not place:
                yield message, own_name, self._results, ""
                continue
            call = self._turns[place.turn][place.call]
            # Moonshot's index only counts results, so it would point at another call in these cases.
            index = place.call + 1 if is_late or self._repeats_a_tool else self._results
            was_called_since = self._last_called[call.name] > place.turn
            yield message, call.name, index, _LATE.format(call.arguments or "{}") if was_called_since else ""
        self._unanswered = [place for place in self._unanswered if place not in taken]

    def _take_place(self, call_id: str) -> _Place | None:
        """Calls that share an id are answered in order, and the last of them takes any further results."""
        places = self._places.get(call_id, deque())
        return places.popleft() if len(places) > 1 else next(iter(places), None)


def _format_note(wanted: JsonFormat) -> str:
    if wanted.schema is None:
        return _FORMAT.format("json_object")
    return _FORMAT.format("json_schema") + _SCHEMA.format(_compact_json(wanted.schema.document, wanted.schema.field))


def _declarations(tools: Sequence[Tool]) -> str:
    return "[" + ",".join(_compact_json(tool.declaration, tool.field) for tool in tools) + "]"


def _speaker(message: Message) -> dict[str, str]:
    return {"role": message.role, "name": message.name} if message.name else {"role": message.role}


def _compact_json(value: Any, field: str) -> str:
    return markup.dump_json(value, field, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
