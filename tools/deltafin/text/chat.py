"""A conversation as K3's prompt.

A prompt is control ids and text segments, and each segment is encoded alone in plain mode. So markup that a user
types stays text, and BPE never merges across an edge. The notes are the exact texts that the model was trained on.
A picture takes one placeholder for each of its features, and a document stands in a wrapper of plain text.
"""

import contextlib
import functools
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deltafin import memory
from deltafin.console import warn_once
from deltafin.documents.document import MOST_DOCUMENTS, MOST_TEXT_BYTES, TEXT_LIMIT, Document, pages_in_words
from deltafin.documents.reader import read_document, with_scans_drawn
from deltafin.errors import InputError
from deltafin.pictures.picture import Picture, Placed
from deltafin.pictures.reader import MOST_PICTURES, NOT_NOW, Recent, check_count
from deltafin.text import markup
from deltafin.text.conversation import (
    Call,
    Conversation,
    File,
    Function,
    Image,
    JsonFormat,
    Message,
    Part,
    Text,
    Unreadable,
    note_on_unreadable,
)
from deltafin.text.documents import Summary, pieces_of, wrapper
from deltafin.text.images import ImageProcessor
from deltafin.text.tokenizer import CHARACTER_BYTES, Tokenizer

_NO_PICTURES = "This prompt cannot hold a picture; leave it out."
_GO_ON = "To go on without it, add a message after this one."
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


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    branch_points: tuple[int, ...]  # the ends of the preamble, the last document and the messages
    thinking: bool  # whether the reply starts inside `think`
    begun: tuple[int, ...] = ()  # its last ids, if they are the start of the section that the reply goes on with
    pictures: tuple[Placed, ...] = ()
    had_images: bool = False  # whether any picture's file was opened, even one that proved unreadable
    documents: tuple[Summary, ...] = ()  # those that were read from a file


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    add_generation_prompt: bool = True,
    images: ImageProcessor | None = None,
    default_effort: str | None = None,
    recent: Recent | None = None,
) -> ChatPrompt:
    """Raises InputError, naming the field at fault. `recent` keeps the documents that are read."""
    messages, effort = list(conversation.messages), conversation.effort.told(default_effort)
    thinking = effort is not None
    unfinished = messages.pop() if conversation.continues else None
    writer = _Writer(tokenizer, images, conversation.messages, recent or Recent())
    if conversation.functions:
        writer.note("tool-declare", _TOOLS.format(_declarations(conversation.functions)))
    if thinking:
        writer.note("thinking-effort", _EFFORT.format(effort))

    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    _write_messages(writer, leading, thinking)
    preamble_end = len(writer.ids)
    _write_messages(writer, messages[len(leading) :], thinking)
    branch_points = tuple(sorted({preamble_end, writer.documents_end, len(writer.ids)} - {0}))

    if conversation.choice.mode in _TOOL_CHOICES:  # K3 has no note for a named function
        writer.note("tool-choice", _TOOL_CHOICES[conversation.choice.mode])
    if conversation.format is not None:
        writer.note("response-format", _format_note(conversation.format))
    in_think, begun = thinking, tuple[int, ...]()
    if unfinished or add_generation_prompt:
        in_think, begun = _open_reply(writer, unfinished or Message("assistant", ""), thinking)
    pictures, documents = tuple(writer.pictures), tuple(writer.documents)
    return ChatPrompt(writer.ids, branch_points, in_think, begun, pictures, writer.had_images, documents)


class _Writer:
    def __init__(
        self, tokenizer: Tokenizer, images: ImageProcessor | None, messages: Sequence[Message], recent: Recent
    ) -> None:
        self.tokenizer, self._images, self._recent = tokenizer, images, recent
        self.ids: list[int] = []
        self.pictures: list[Placed] = []
        self.had_images = False
        self.documents: list[Summary] = []
        self.documents_end = self._document_bytes = self._scans = 0
        self._held = memory.Reservation("The documents' text")  # for as long as this writer lives
        results = itertools.takewhile(lambda message: message.role == "tool", reversed(messages))
        self._newest = {id(message) for message in (*results, *messages[-1:])}
        if sum(isinstance(part, File) for message in messages for part in message.parts) > MOST_DOCUMENTS:
            raise InputError(f"The prompt has more than {MOST_DOCUMENTS:,} documents; leave some out.")
        parts = [(message, image) for message in messages for image in _images_in(message.parts)]
        self._counts = {id(image): count for count, (_, image) in enumerate(parts, 1)}
        for message, image in parts:  # before any is decoded
            if self.is_newest(message) and not self._image_problem:
                check_count(self._counts[id(image)], image.field)

    @functools.cached_property
    def _image_problem(self) -> str | None:
        return self._images.problem if self._images else _NO_PICTURES

    def is_newest(self, message: Message) -> bool:
        """Whether it is the last message, or one of the tool results that end the conversation."""
        return id(message) in self._newest

    def text(self, *segments: str) -> None:
        self.ids += self.tokenizer.encode_each(*segments)

    def content(self, message: Message) -> None:
        """A bad part is refused while its message ends the conversation, and is a note once a message follows.

        That way the sender learns of it, an agent can still go on, and every later prompt has the same note.
        """
        for part in message.parts:
            self._part(part, message)

    def _part(self, part: Part | Picture, message: Message) -> None:
        if isinstance(part, Text):
            self.text(part.text)
        elif isinstance(part, Unreadable):
            self._replace(part, message, InputError(f"`{part.field}` is {part.what}, but {part.problem}."))
        elif isinstance(part, File):
            self._file(part, message)
        elif isinstance(part, Image):
            self._image(part, message)
        else:
            self._picture(part)

    def _replace(self, part: Image | Unreadable, message: Message, error: InputError, told: str = "") -> None:
        if self.is_newest(message):
            raise InputError(str(error) + f" {_GO_ON}" * (message.role == "tool"), part.field, error.code) from None
        what = "an image" if isinstance(part, Image) else part.what
        self.text(note_on_unreadable(what, str(error), told, from_tool=message.role == "tool").text)

    def _image(self, image: Image, message: Message) -> None:
        images, problem = self._images, self._image_problem
        if problem and message.role == "tool":
            return self.text(note_on_unreadable("an image", problem).text)
        if images is None or (problem and not self.is_newest(message)):
            return self._replace(image, message, InputError(problem or _NO_PICTURES))
        self.had_images = True
        try:
            check_count(self._counts[id(image)] + self._scans, image.field)
            picture = images.picture(image, after=(placed.picture for placed in self.pictures))
        except InputError as error:
            return self._replace(image, message, error, _verdict(error, image.name))
        self._picture(picture)

    def _file(self, file: File, message: Message) -> None:
        """What a tool returned is not its caller's to mend, so if that cannot be read it is a note from the start."""
        must_be_whole = self.is_newest(message) and not file.from_tool
        try:
            document = None if file.parts is not None else self._document(file, must_be_whole)
        except InputError as error:
            if must_be_whole:
                raise
            return self.text(note_on_unreadable("a file", str(error), _verdict(error, file.label), file.from_tool).text)
        pieces: list[Part | Picture] = [*pieces_of(document)] if document else list(file.parts or ())
        texts, start = [piece.text for piece in pieces if isinstance(piece, Text)], len(self.ids)
        self._document_bytes += sum(len(text.encode(errors="replace")) for text in texts)
        if self._document_bytes > MOST_TEXT_BYTES:
            problem = f"The documents have over {TEXT_LIMIT} of text, which no context holds; leave some out."
            raise InputError(problem, file.field, "context_length_exceeded")
        self._held.resize(CHARACTER_BYTES * self._document_bytes)
        opening, closing = wrapper(file, texts)
        for piece in (Text(opening), *pieces, Text(closing)):
            self._part(piece, message)
        self.documents_end = len(self.ids)
        if document:
            self.documents.append(summary := Summary.of(file, document, len(self.ids) - start))
            if summary.notice:
                warn_once(summary.notice)

    def _document(self, file: File, must_be_whole: bool) -> Document:
        if file.fault:
            raise InputError(file.fault, file.field)
        document = read_document(file.data, file.label, file.field, self._recent)
        if not document.scans:
            return document
        if self._images is None or self._image_problem:
            if must_be_whole and (empty := [index + 1 for index in document.scans if not document.pages[index].text]):
                problem = f"{file.label} has no text on {pages_in_words(empty)}, which can go in only as a picture."
                raise InputError(f"{problem} {self._image_problem}", file.field)
            return document
        self.had_images = True
        if len(self.pictures) + len(document.scans) > MOST_PICTURES:
            problem = f"has {len(document.scans):,} pages without text, and a prompt holds {MOST_PICTURES} pictures"
            raise InputError(f"{file.label} {problem}; give fewer, or have OCR add their text.", file.field)
        view = self._images.preprocessor, self._images.image_settings.tokens
        document = with_scans_drawn(document, file.data, file.label, file.field, *view, self._recent)
        self._scans += len(document.scans)
        return document

    def _picture(self, picture: Picture) -> None:
        assert self._images is not None
        tokenizer = self.tokenizer
        self.ids.append(tokenizer.media_begin)
        self.text(f"image {picture.width}x{picture.height}")
        self.ids.append(tokenizer.media_content)
        self.pictures.append(Placed(len(self.ids), picture))
        self.ids += [self._images.placeholder_id] * picture.tokens + [tokenizer.media_end]

    def open(self, tag: str, **attributes: str) -> None:
        self.ids += [self.tokenizer.open, *markup.header(self.tokenizer, tag, **attributes)]

    @contextlib.contextmanager
    def inside(self, tag: str, **attributes: str) -> Iterator[None]:
        self.open(tag, **attributes)
        yield
        self.ids += [self.tokenizer.close, *markup.header(self.tokenizer, tag)]
        if tag == "message":
            self.ids.append(self.tokenizer.end)

    def element(self, tag: str, *segments: str, **attributes: str) -> None:
        with self.inside(tag, **attributes):
            self.text(*segments)

    def note(self, kind: str, text: str) -> None:
        self.element("message", text, role="system", type=kind)


def _images_in(parts: Sequence[Part]) -> Iterator[Image]:
    for part in parts:
        if isinstance(part, Image):
            yield part
        elif isinstance(part, File):
            yield from _images_in(part.parts or ())


def _verdict(error: InputError, name: str) -> str:
    """What the model is told of a file that was refused. Raises the error if the file may be read later."""
    if error.code in (NOT_NOW, memory.BUSY):
        raise error
    return re.split(r" \(|;", str(error).replace(name, "it", 1))[0]  # a decoder's own words may change


class _Place(NamedTuple):
    turn: int  # among the assistant's messages
    call: int


class _Results:
    """Pairs tool messages with the calls of the turns so far."""

    def __init__(self) -> None:
        self._turns: list[Sequence[Call]] = [()]
        self._places: dict[str, deque[_Place]] = {}  # of the latest turn's calls with each id, since ids may repeat
        self._last_turns: dict[str, int] = {}  # in which each tool was called
        self._repeats_a_tool = False  # in the last turn
        self._count = 0  # of the last turn's results
        self._unanswered: list[_Place] = []  # of its calls

    def add_turn(self, calls: Sequence[Call]) -> None:
        self._count, self._unanswered = 0, [_Place(len(self._turns), number) for number in range(len(calls))]
        names = {call.name: len(self._turns) for call in calls}
        self._last_turns |= names
        self._repeats_a_tool = len(names) < len(calls)
        self._turns.append(calls)
        self._places |= {call.id: deque() for call in calls if call.id}
        for call, place in zip(calls, self._unanswered, strict=True):
            if call.id:
                self._places[call.id].append(place)

    def write(self, writer: _Writer, run: list[Message]) -> None:
        """Consecutive results stand in the order of their calls, if the ids tell that."""
        places = [self._take_place(message.call_id) for message in run]
        if None in places and len(run) == len(self._unanswered) and {*places} <= {None, *self._unanswered}:
            places = [None] * len(run)  # one result for each call, with ids that do not fit: Moonshot goes by order
        pairs = list(zip(places, run, strict=True))
        taken = set(places)
        free = iter(self._unanswered)
        for place, message in pairs if None in places else sorted(pairs, key=lambda pair: pair[0] or ()):
            name = "" if place else message.name
            place = place or next((each for each in free if each not in taken), None)
            taken.add(place)
            self._write_result(writer, message, place, name)
        self._unanswered = [place for place in self._unanswered if place not in taken]

    def _write_result(self, writer: _Writer, message: Message, place: _Place | None, name: str) -> None:
        """The model sees no ids, so the name and the index must point at the right call."""
        is_late = place is not None and place.turn < len(self._turns) - 1
        self._count += not is_late
        index, note = self._count, ""
        if place and not name:
            calls = self._turns[place.turn]
            name = calls[place.call].name
            if is_late or self._repeats_a_tool:  # Moonshot's index only counts results
                index = place.call + 1
            if self._last_turns[name] > place.turn:
                note = _LATE.format(calls[place.call].arguments or "{}")
        if not name:
            reason = f"`{message.field}` is a tool result that answers no call"
            if writer.is_newest(message):
                raise InputError(f"{reason}; put it after the assistant's message that has its call.", message.field)
            warn_once(f"{reason}, so the model is shown it as an unknown tool's.")
        with writer.inside("message", role="tool", tool=name or "unknown", index=str(index)):
            writer.text(note)
            writer.content(message)

    def _take_place(self, call_id: str) -> _Place | None:
        places = self._places.get(call_id)
        return None if places is None else places.popleft() if len(places) > 1 else places[0]


def _write_messages(writer: _Writer, messages: list[Message], thinking: bool) -> None:
    results = _Results()
    for is_tool, run in itertools.groupby(messages, key=lambda message: message.role == "tool"):
        if is_tool:
            results.write(writer, list(run))
            continue
        for message in run:
            if message.role == "assistant":
                results.add_turn(message.calls)
                _write_assistant(writer, message, thinking)
            elif message.functions:
                writer.note("tool-declare", _MORE_TOOLS.format(_declarations(message.functions)))
            else:
                with writer.inside("message", **_speaker(message)):
                    writer.content(message)


def _write_assistant(writer: _Writer, message: Message, thinking: bool) -> None:
    with writer.inside("message", **_speaker(message)):
        if thinking:
            writer.element("think", message.reasoning)
        with writer.inside("response"):
            writer.content(message)
        if message.calls:
            with writer.inside("tools"):
                for index, call in enumerate(message.calls, 1):
                    _write_call(writer, call, index)


def _write_call(writer: _Writer, call: Call, index: int) -> None:
    arguments = markup.split_arguments(call.arguments) if call.arguments else []
    with writer.inside("call", tool=call.name, index=str(index)):
        if arguments is None:
            writer.element("json", call.arguments, type="object")
        for argument in arguments or ():
            writer.element("argument", argument.text, key=argument.key, type=argument.type)


def _open_reply(writer: _Writer, message: Message, thinking: bool) -> tuple[bool, tuple[int, ...]]:
    """Write a turn as far as `message` has it. Returns whether that is inside `think`, and that section's ids."""
    if message.calls:
        fix = "add the results of its calls, or leave the calls out"
        raise InputError(f"`{message.field}` has tool calls, so it cannot be continued; {fix}.", message.field)
    in_think = thinking and not message.has_content
    writer.open("message", **_speaker(message))
    if thinking and not in_think:
        writer.element("think", message.reasoning)
    writer.open("think" if in_think else "response")
    start = len(writer.ids)
    if in_think:
        writer.text(message.reasoning)
    else:
        writer.content(message)
    return in_think, tuple(writer.ids[start:])


def _format_note(wanted: JsonFormat) -> str:
    if wanted.schema is None:
        return _FORMAT.format("json_object")
    return _FORMAT.format("json_schema") + _SCHEMA.format(_compact_json(wanted.schema.document, wanted.schema.field))


def _declarations(functions: Sequence[Function]) -> str:
    return "[" + ",".join(_compact_json(function.declaration, function.field) for function in functions) + "]"


def _speaker(message: Message) -> dict[str, str]:
    return {"role": message.role, "name": message.name} if message.name else {"role": message.role}


def _compact_json(value: Any, field: str) -> str:
    with markup.as_json(field):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
