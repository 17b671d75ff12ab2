"""Reads pictures from a path, base64 or a data: URL: the limits, the child that decodes, a sentence for each refusal.

Nothing here fetches a URL, and no decoder sees a file's bytes in this process. Documents use the same means.
"""

import base64
import contextlib
import hashlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from deltafin import bounded, console, memory
from deltafin.checkpoint.vision import Chessboard, Preprocessor
from deltafin.errors import InputError
from deltafin.packages import import_problem, pip_command
from deltafin.pictures.formats import format_of as format_of
from deltafin.pictures.formats import unreadable
from deltafin.pictures.picture import Picture, Refused
from deltafin.settings import Settings

Result = TypeVar("Result")

MOST_BYTES = 100_000_000  # of one file; a 200-megapixel phone's JPEG has up to about 80 MB
MOST_PICTURES = 500  # in one prompt
MOST_CPU_S = 30  # for the header, and again for the pixels
MOST_SECONDS = 120  # for both, by the clock, which a busy machine may use up
MOST_DECODING_BYTES = 4 << 30
MOST_AT_ONCE = 4
LOW_DETAIL_TOKENS = 256  # at most
REMEMBERED_BYTES = 64 << 20
MOST_REMEMBERED = 4 * MOST_PICTURES
NOT_NOW = "picture_not_readable_now"  # the code of a refusal whose cause lies in this machine, and not in the file

_CHILD_BYTES = 64 << 20  # Python, numpy, the decoders and their tables
_FILE_COPIES = 3
_SECOND_TRY = 4  # times the memory, for a file that takes more than its header let us expect
_WEBP_CANVAS_BYTES = 3 << 30  # which libwebp maps while it reads the header, and does not touch
_VERDICTS = {
    "cpu": f"takes over {MOST_CPU_S} s to decode; save a smaller copy of it.",
    "crash": "is damaged (it crashed its decoder); save or copy it again.",
}
_DATA_URL = re.compile(r"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
# A preview is read as a picture of 256 tokens, each of 32 by 32 pixels. It is never normalised.
_PREVIEW_TOKENS = 256
_PREVIEW = Preprocessor(32, 1, 1 << 16, 256, mean=(), deviation=(), board=Chessboard(8, 255, 180))
_children = bounded.Children(MOST_AT_ONCE)


def check_count(pictures: int, field: str | None = None) -> None:
    if pictures > MOST_PICTURES:
        raise InputError(f"The prompt has more than {MOST_PICTURES} pictures; leave some out.", field)


def check_bytes(nbytes: int, name: str, field: str | None = None) -> None:
    if nbytes > MOST_BYTES:
        limit = console.size(MOST_BYTES)
        raise InputError(f"{name} is over the limit of {limit} for one file; save a smaller copy of it.", field)


def file_bytes(path: Path, what: str = "the picture") -> bytes:
    """A file that the user named, which may be a pipe. A client's string must never get here."""
    try:
        with open(path, "rb") as file:
            check_bytes(path.stat().st_size, str(path))
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"Cannot read {what} {path} ({cause}); check its path.") from None
    check_bytes(len(data), str(path))
    return data


def base64_bytes(text: str, name: str, field: str | None = None) -> bytes:
    """Either alphabet is read, with or without padding and line breaks."""
    if text.isascii():
        digits = text.translate(_URL_SAFE)
        check_bytes(len(digits) * 3 // 4, name, field)
        try:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except ValueError:
            pass
    raise InputError(f"{name} is not valid base64; send the whole file, encoded once.", field)


def data_url_bytes(url: str, name: str, field: str | None = None) -> bytes:
    if not (prefix := _DATA_URL.match(url)):
        raise InputError(
            f"{name} is not a base64 data: URL, and Deltafin fetches no address and opens no path for a request; "
            "send the file itself as data:TYPE;base64,...",
            field,
        )
    return base64_bytes(url[prefix.end() :], name, field)


class Recent:
    """Clients send a conversation's files again with each turn, so what recent ones became is kept. For any thread.

    So are refusals, or a file that used up its time would do that on every turn.
    """

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, Any] = OrderedDict()  # a refusal's words, or something with `nbytes`
        self._lock = threading.Lock()

    def recall(self, key: Hashable, make: Callable[[], Result], spared: Iterable[Result] = ()) -> Result:
        """What `make` returns or refuses. Those that are `spared` are not evicted for it."""
        with self._lock:
            if known := self._known.get(key):
                self._known.move_to_end(key)
        if known is None:
            try:
                known = make()
            except Refused as refusal:
                known = str(refusal)
            self._remember(key, known, set(spared))
        if isinstance(known, str):
            raise Refused(known)
        return known

    def _remember(self, key: Hashable, known: object, spared: set[Any]) -> None:
        most_bytes = min(REMEMBERED_BYTES, memory.most_bytes() // 8)
        if _bytes_of(known) > most_bytes:
            return
        with self._lock:
            self._known[key] = known
            nbytes = sum(map(_bytes_of, self._known.values()))
            while nbytes > most_bytes or len(self._known) > MOST_REMEMBERED:
                oldest = next((old for old, each in self._known.items() if each not in spared), None)
                nbytes -= _bytes_of(self._known.pop(oldest or next(reversed(self._known))))


class InputFile(NamedTuple):
    """A picture's or a document's bytes. A refusal starts with its `name`, and is about the request's `field`."""

    data: bytes
    name: str
    field: str | None

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def hold(self, result: Result, nbytes: int) -> Result:
        """Count what the file became against the budget, for as long as that lives."""
        memory.reserve(nbytes, self.name, self.field).tie(result)
        return result

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Refuses a file that is too large, and makes an InputError of whatever keeps the block from reading it."""
        check_bytes(len(self.data), self.name, self.field)
        try:
            yield
        except Refused as refusal:
            raise InputError(f"{self.name} {refusal}", self.field) from None
        except bounded.Ended as ended:
            busy = f"this machine was too busy for {MOST_SECONDS} s"
            why = busy if ended.cause == "clock" else "its process was stopped"
            raise InputError(f"{self.name} was not decoded, since {why}; send it again.", self.field, NOT_NOW) from None
        except ImportError as error:
            problem = import_problem(error)
            if error.name == "PIL.AvifImagePlugin":
                problem = f"Reading an AVIF needs a newer Pillow; run: {pip_command(['pillow'], '--upgrade')}"
            if problem is None:
                raise
            raise InputError(problem, self.field, NOT_NOW) from None

    @contextlib.contextmanager
    def in_child(self, children: bounded.Children) -> Iterator[Callable[..., Any]]:
        """Gives `call(function, *arguments, more_bytes=0)`, which reserves memory for the file and so much more."""
        with children.one(MOST_SECONDS) as child, memory.reserve(0, self.name, self.field, child=True) as held:

            def call(function: Callable[..., Result], *arguments: object, more_bytes: int = 0, **limits: int) -> Result:
                expected = _CHILD_BYTES + _FILE_COPIES * len(self.data) + more_bytes
                most = min(MOST_DECODING_BYTES, memory.most_bytes())
                tries = sorted({expected, min(_SECOND_TRY * expected, most)}) if expected <= most else []
                for allowed in tries:  # the second has more memory
                    held.resize(allowed)
                    try:
                        return child.call(function, *arguments, most_bytes=allowed, most_cpu_s=MOST_CPU_S, **limits)
                    except bounded.Ended as ended:
                        if ended.cause in _VERDICTS:
                            raise Refused(_VERDICTS[ended.cause]) from None
                        if ended.cause != "memory":
                            raise
                if expected <= MOST_DECODING_BYTES and most < min(_SECOND_TRY * expected, MOST_DECODING_BYTES):
                    problem = f"decoding it takes over the {console.memory_size(most)} that the budget has for it"
                    fix = "free some memory or raise K3_RAM_GB, or save a smaller copy"
                    message = f"{self.name} is too large for the memory ({problem}); {fix}."
                    raise InputError(message, self.field, memory.NEVER)
                raise Refused("takes too much memory to decode; save a smaller copy of it.")

            yield call


class PictureReader:
    """Safe from any thread."""

    def __init__(self, preprocessor: Preprocessor, settings: Settings, recent: Recent | None = None) -> None:
        self.preprocessor, self._settings, self._recent = preprocessor, settings, recent or Recent()

    def read(
        self, data: bytes, name: str, low_detail: bool = False, field: str | None = None, after: Iterable[Picture] = ()
    ) -> Picture:
        """The picture in a file's bytes, or an InputError for `field`, which starts with `name` unless it is BUSY.

        `after` holds the earlier pictures of the same prompt, which stay cached. Otherwise a prompt with more pictures
        than the cache holds would evict each one just before the next turn needs it.
        """
        file = InputFile(data, name, field)
        with file.reading():
            return self._recent.recall((file.digest, low_detail), lambda: self._read(file, low_detail), after)

    def _read(self, file: InputFile, low_detail: bool) -> Picture:
        most_tokens = self._settings.image_tokens
        limit = f"K3_IMAGE_TOKENS={most_tokens}"
        if low_detail:
            most_tokens = min(LOW_DETAIL_TOKENS, max(1, most_tokens // 4)) if most_tokens else LOW_DETAIL_TOKENS
            limit = 'the detail "low"'
        picture = _decode(file, self.preprocessor, most_tokens, limit, self._settings.image_upright)
        return file.hold(picture, picture.nbytes)


def preview(data: bytes, name: str, settings: Settings, field: str | None = None) -> bytes:
    """A JPEG of up to a quarter of a megapixel, shown as the model sees it, since a browser may not know HEIC."""
    file = InputFile(data, name, field)
    with file.reading():
        return _decode(file, _PREVIEW, _PREVIEW_TOKENS, "", settings.image_upright, as_jpeg=True)


def _decode(
    file: InputFile, preprocessor: Preprocessor, most_tokens: int, limit: str, as_viewed: bool, as_jpeg: bool = False
) -> Any:
    """Survey the header, and then decode with the memory that it calls for."""
    from deltafin.pictures import decoding  # Pillow is an extra

    if (format_name := format_of(file.data)) is None:
        raise Refused(unreadable(file.data))
    job = decoding.Job(file.data, format_name, preprocessor, most_tokens, limit, as_viewed)
    untouched = _WEBP_CANVAS_BYTES if format_name == "WEBP" else bounded.UNTOUCHED_BYTES
    with file.in_child(_children) as call:
        needed, has_more_frames = call(decoding.survey, job, untouched_bytes=untouched)
        if as_jpeg:
            return call(decoding.preview, job, more_bytes=needed)
        return call(decoding.decode, job, has_more_frames, more_bytes=needed)


def _bytes_of(known: object) -> int:
    return getattr(known, "nbytes", 0)
