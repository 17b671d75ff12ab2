"""A message's content in a prompt: its text, its pictures and its documents, within the limits on those.

A picture takes one placeholder for each of its features. K3's markup has no element for a document, so one stands in
a wrapper of plain text.

A part that cannot be read is refused while its message ends the conversation, and is a note once a message follows.
That way the sender learns of it, an agent can still go on, and every later prompt has the same note.
"""

import functools
import hashlib
import html
import importlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from deltafin import console, memory
from deltafin.checkpoint.weights import Weights
from deltafin.documents.document import MOST_DOCUMENTS, MOST_TEXT_BYTES, TEXT_LIMIT, Document, pages_in_words
from deltafin.documents.reader import read_document, with_scans_drawn
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures.picture import Picture, Placed
from deltafin.pictures.reader import MOST_PICTURES, MOST_REMEMBERED, NOT_NOW, PictureReader, Recent, check_count
from deltafin.settings import Settings
from deltafin.text.conversation import File, Image, Message, Part, Text, Unreadable, note_on_unreadable
from deltafin.text.tokenizer import CHARACTER_BYTES, Tokenizer

_NO_PICTURES = "This prompt cannot hold a picture; leave it out."
_BLANK_PAGE = "[This page is blank.]"
_UNSEEN_PAGE = "[This page is a picture, which this model cannot read.]"


class ImageSettings(NamedTuple):
    """The settings that decide which tokens and pixels a file becomes."""

    tokens: int
    upright: bool


class ImageProcessor:
    """Prepares pictures for one model, on any thread. Nothing of the vision tower's is opened until a picture comes."""

    def __init__(self, weights: Weights, settings: Settings, say: Callable[[str], object] = console.say) -> None:
        """`say` gets a picture's notice: once, though every turn of a conversation brings it again."""
        self.image_settings = ImageSettings(settings.image_tokens, settings.image_upright)
        self.weights, self._settings, self._say = weights, settings, say
        self._announced: set[tuple[str, int, int]] = set()
        self.recent = Recent()  # documents are kept there too, so that one limit covers both

    def with_settings(self, wanted: ImageSettings) -> "ImageProcessor":
        settings = replace(self._settings, image_tokens=wanted.tokens, image_upright=wanted.upright)
        return self if wanted == self.image_settings else ImageProcessor(self.weights, settings, self._say)

    @property
    def problem(self) -> str | None:
        """Why this model cannot take pictures, and the fix. None if it can."""
        try:
            self.weights.vision()
            importlib.import_module("PIL")
        except InputError as error:
            return str(error)
        except ImportError as error:
            return import_problem(error)
        return None

    @property
    def placeholder_id(self) -> int:
        return self.weights.vision().tower.placeholder_id

    def picture(self, image: Image, name: str | None = None, after: Iterable[Picture] = ()) -> Picture:
        """Raises InputError, which calls it `name` if that is given. `after` holds its prompt's earlier pictures."""
        name = name or image.label
        if problem := self.problem:
            raise InputError(f"{name} cannot be read. {problem}", image.field, NOT_NOW)
        if image.fault:
            raise InputError(image.fault, image.field)
        reader = PictureReader(self.weights.vision().preprocessor, self._settings, self.recent)
        picture = reader.read(image.data, name, image.low_detail, image.field, after)
        key = picture.digest, picture.width, picture.height
        if (notice := picture.notice(name)) and key not in self._announced:
            self._announced = {key, *self._announced} if len(self._announced) < MOST_REMEMBERED else {key}
            self._say(notice)
        return picture


class DocumentSummary(NamedTuple):
    """What a user is told of a document."""

    name: str
    kind: str  # as in `Document`
    pages: int | None  # of a PDF
    tokens: int  # all that it adds to a prompt
    picture_pages: int  # those that go in as pictures
    picture_tokens: int
    notice: str | None  # what the user should know of how the model sees it

    @classmethod
    def of(cls, file: File, document: Document, tokens: int) -> "DocumentSummary":
        drawn = [page.picture for page in document.pages if page.picture]
        cost, remarks = sum(picture.tokens for picture in drawn), list(document.remarks)
        if scans := [index + 1 for index in document.scans]:
            goes = "so it goes in as a picture" if len(scans) == 1 else "so they go in as pictures"
            seen = f"{goes}: {cost:,} tokens of prefill, and the vision tower's time"
            fate = seen if drawn else "and this model cannot see pictures"
            remarks.insert(0, f"has little or no text on {pages_in_words(scans)}, {fate}.")
        notice = " ".join(f"{file.label} {remark}" for remark in remarks) or None
        pages = len(document.pages) if document.kind == "PDF" else None
        return cls(file.name, document.kind, pages, tokens, len(drawn), cost, notice)

    def __str__(self) -> str:
        pages = f"{self.pages:,} {'page' if self.pages == 1 else 'pages'}, " if self.pages else ""
        scans = f"{self.picture_pages:,} as pictures, " if self.picture_pages else ""
        return f"{self.name} ({pages}{scans}{self.tokens:,} tokens)"


@dataclass
class ChatPrompt:
    thinking: bool  # whether the reply starts inside `think`
    ids: list[int] = field(default_factory=list)
    branch_points: tuple[int, ...] = ()  # the ends of the preamble, the last document and the messages
    begun: tuple[int, ...] = ()  # its last ids, if they are the start of the section that the reply goes on with
    pictures: tuple[Placed, ...] = ()
    had_images: bool = False  # whether any picture's file was opened, even one that proved unreadable
    documents: tuple[DocumentSummary, ...] = ()  # those that were read from a file


class ContentWriter:
    """Appends the content of a conversation's `messages` to its `prompt`. `recent` keeps the documents it reads."""

    def __init__(
        self,
        prompt: ChatPrompt,
        messages: Sequence[Message],
        tokenizer: Tokenizer,
        images: ImageProcessor | None,
        recent: Recent,
    ) -> None:
        self.prompt, self.tokenizer, self._images, self._recent = prompt, tokenizer, images, recent
        self.documents_end = self._document_bytes = self._scans = 0
        self._held = memory.Reservation("The documents' text")  # for as long as this writer lives
        results = itertools.takewhile(lambda message: message.role == "tool", reversed(messages))
        self._newest = {id(message) for message in (*results, *messages[-1:])}
        if sum(isinstance(part, File) for message in messages for part in message.parts) > MOST_DOCUMENTS:
            raise InputError(f"The prompt has more than {MOST_DOCUMENTS:,} documents; leave some out.")
        self._image_numbers: dict[int, int] = {}  # each picture's place among the prompt's, from 1, by its `id()`
        found = ((message, image) for message in messages for image in _images_in(message.parts))
        for number, (message, image) in enumerate(found, 1):
            self._image_numbers[id(image)] = number
            if self.is_newest(message) and not self._image_problem:
                check_count(number, image.field)  # before any is decoded

    @functools.cached_property
    def _image_problem(self) -> str | None:
        return self._images.problem if self._images else _NO_PICTURES

    def is_newest(self, message: Message) -> bool:
        """Whether it is the last message, or one of the tool results that end the conversation."""
        return id(message) in self._newest

    def text(self, text: str) -> None:
        self.prompt.ids += self.tokenizer.encode_each(text)

    def content(self, message: Message, parts: Iterable[Part | Picture] | None = None) -> None:
        """Its own parts, or these of a document in it."""
        for part in message.parts if parts is None else parts:
            match part:
                case Text():
                    self.text(part.text)
                case Image():
                    self._image(part, message)
                case File():
                    self._file(part, message)
                case Unreadable():
                    error = InputError(f"`{part.field}` is {part.what}, but {part.problem}.")
                    self._refuse_or_note(part.what, part.field, message, error)
                case Picture():
                    self._picture(part)

    def _refuse_or_note(self, what: str, field: str, message: Message, error: InputError, told: str = "") -> None:
        from_tool = message.role == "tool"
        if self.is_newest(message):
            way_out = " To go on without it, add a message after this one." if from_tool else ""
            raise InputError(f"{error}{way_out}", field, error.code) from None
        self.text(note_on_unreadable(what, str(error), told, from_tool).text)

    def _image(self, image: Image, message: Message) -> None:
        from_tool = message.role == "tool"
        if self._image_problem and (from_tool or not self.is_newest(message)):
            return self.text(note_on_unreadable("an image", self._image_problem, from_tool=from_tool).text)
        if self._images is None:
            raise InputError(_NO_PICTURES, image.field)
        self.prompt.had_images = True
        try:
            check_count(self._image_numbers[id(image)] + self._scans, image.field)
            picture = self._images.picture(image, after=(placed.picture for placed in self.prompt.pictures))
        except InputError as error:
            return self._refuse_or_note("an image", image.field, message, error, _verdict(error, image.label))
        self._picture(picture)

    def _picture(self, picture: Picture) -> None:
        assert self._images is not None
        tokenizer, ids = self.tokenizer, self.prompt.ids
        size = tokenizer.encode_each(f"image {picture.width}x{picture.height}")
        ids += [tokenizer.media_begin, *size, tokenizer.media_content]
        self.prompt.pictures += (Placed(len(ids), picture),)
        ids += [self._images.placeholder_id] * picture.tokens + [tokenizer.media_end]

    def _file(self, file: File, message: Message) -> None:
        """What a tool returned cannot be corrected by the client, so an unreadable file of it becomes a note."""
        if file.parts is not None:
            return self._in_wrapper(file, file.parts, message)
        must_be_whole, start = self.is_newest(message) and not file.from_tool, len(self.prompt.ids)
        try:
            document = self._read(file, must_be_whole)
        except InputError as error:
            if must_be_whole:
                raise
            return self.text(note_on_unreadable("a file", str(error), _verdict(error, file.label), file.from_tool).text)
        self._in_wrapper(file, list(_pieces_of(document)), message)
        summary = DocumentSummary.of(file, document, len(self.prompt.ids) - start)
        self.prompt.documents += (summary,)
        if summary.notice:
            console.warn_once(summary.notice)

    def _read(self, file: File, must_be_whole: bool) -> Document:
        """With its scanned pages drawn, if the model can see."""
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
        self.prompt.had_images = True
        if len(self.prompt.pictures) + len(document.scans) > MOST_PICTURES:
            problem = f"has {len(document.scans):,} pages without text, and a prompt holds {MOST_PICTURES} pictures"
            raise InputError(f"{file.label} {problem}; give fewer, or have OCR add their text.", file.field)
        preprocessor, tokens = self._images.weights.vision().preprocessor, self._images.image_settings.tokens
        document = with_scans_drawn(document, file.data, file.label, file.field, preprocessor, tokens, self._recent)
        self._scans += len(document.scans)
        return document

    def _in_wrapper(self, file: File, pieces: Sequence[Part | Picture], message: Message) -> None:
        """If the text has a <document> tag, the wrapper's tag gets a suffix, so that the text needs no escaping."""
        tag, text = "document", "".join(piece.text for piece in pieces if isinstance(piece, Text))
        self._document_bytes += len(text.encode(errors="replace"))
        if self._document_bytes > MOST_TEXT_BYTES:
            problem = f"The documents have over {TEXT_LIMIT} of text, which no context holds; leave some out."
            raise InputError(problem, file.field, "context_length_exceeded")
        self._held.resize(CHARACTER_BYTES * self._document_bytes)
        if re.search(r"<\s*/?\s*document", text, re.IGNORECASE):
            tag += f"-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"
        opening = f"<{tag}{_attribute('name', file.name)}{_attribute('context', file.context)}>\n"
        self.content(message, [Text(opening), *pieces, Text(f"\n</{tag}>\n\n")])
        self.documents_end = len(self.prompt.ids)


def _images_in(parts: Sequence[Part]) -> Iterator[Image]:
    for part in parts:
        if isinstance(part, Image):
            yield part
        elif isinstance(part, File):
            yield from _images_in(part.parts or ())


def _pieces_of(document: Document) -> Iterator[Text | Picture]:
    for number, page in enumerate(document.pages, 1):
        if document.kind == "PDF":
            yield Text("[Page 1]\n" if number == 1 else f"\n\n[Page {number}]\n")
        if page.scan:
            yield page.picture or Text(_UNSEEN_PAGE)
        yield Text(page.text if page.text or page.scan else _BLANK_PAGE)


def _attribute(key: str, value: str) -> str:
    escaped = html.escape(value, quote=False).replace('"', "&quot;")
    return f' {key}="{escaped}"' if value else ""


def _verdict(error: InputError, label: str) -> str:
    """What the model is told of a file that was refused. Raises the error if the file may be read later."""
    if error.code in (NOT_NOW, memory.BUSY):
        raise error
    return re.split(r" \(|;", str(error).replace(label, "it", 1))[0]  # a decoder's own words may change
