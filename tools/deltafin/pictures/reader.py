"""Reading pictures for one model: the limits, the choice of a size, and a sentence for each refusal."""

import hashlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterable

from deltafin import host
from deltafin.checkpoint.vision import Preprocessor
from deltafin.console import memory_size
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures import sources
from deltafin.pictures.picture import Picture
from deltafin.pictures.sizes import Size, moonshot_size, size_within
from deltafin.settings import GIB, Settings

MOST_PIXELS = 250_000_000  # the largest phone cameras have 200 million
MOST_SIDE = 200_000  # resizing takes memory for each pixel along a side, however thin the picture is
LOW_DETAIL_TOKENS = 256  # at most
REMEMBERED_BYTES = 64 << 20
MOST_REMEMBERED = 4 * sources.MOST_PICTURES
NOT_NOW = "picture_not_readable_now"  # the code of a refusal whose cause lies in this machine, and not in the file

_decoding = threading.Lock()  # one picture at a time in a process, so that their memory does not add up


class _Refused(Exception):
    """The rest of a sentence that starts with the picture's name."""


class _Short(_Refused):
    """Of memory, so the same file may be read later."""


class PictureReader:
    """Safe from any thread. Clients send a conversation's pictures again with each turn, so recent ones are kept."""

    def __init__(self, preprocessor: Preprocessor, settings: Settings) -> None:
        self.preprocessor = preprocessor
        self._settings = settings
        self._recent: OrderedDict[tuple[bytes, bool], Picture] = OrderedDict()
        self._lock = threading.Lock()

    def read(
        self, data: bytes, name: str, low_detail: bool = False, field: str | None = None, after: Iterable[Picture] = ()
    ) -> Picture:
        """The picture in a file's bytes, or an InputError for `field` that starts with `name`.

        `after` has those before it in its prompt. It evicts none of them, or in a prompt with more than can be kept
        each would be gone just before the next turn wants it.
        """
        sources.check_bytes(len(data), name, field)
        key = hashlib.sha256(data).digest(), low_detail
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key]
        try:
            picture = self._decode(data, low_detail)
        except _Refused as refusal:
            raise InputError(f"{name} {refusal}", field, NOT_NOW if isinstance(refusal, _Short) else None) from None
        except ImportError as error:
            if (problem := import_problem(error)) is None:
                raise
            raise InputError(problem, field, NOT_NOW) from None
        host.release_free_memory()  # or the allocator would keep what the decoder took
        self._remember(key, picture, set(after))
        return picture

    def _decode(self, data: bytes, low_detail: bool) -> Picture:
        if (format_name := sources.format_of(data)) is None:
            what = "is not a PNG, JPEG, WebP, GIF or HEIC picture" if data else "is empty"
            raise _Refused(f"{what}; save the picture as PNG or JPEG.")
        from deltafin.pictures import decoding  # Pillow is an extra

        with _decoding, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of odd tags, and of sizes within our own limits
            try:
                file = decoding.Opened(data, format_name, self._settings.image_upright)
                _check_pixels(file.size)
                size, limit = self._choose_size(file.size, low_detail)
                if size != moonshot_size(file.size, self.preprocessor):
                    file.allow_shortcuts(size)
                self._check_memory(file.size, file.peak_bytes(size))
                return Picture.of(file.rgb(size, self.preprocessor.board), file.size, limit, self.preprocessor)
            except (_Refused, ImportError):
                raise
            except MemoryError:
                raise _Short("does not fit in memory; free some, or save a smaller copy of it.") from None
            except decoding.TooLarge:
                raise _Refused("has too many pixels to decode; save a smaller copy of it.") from None
            except Exception as error:  # the decoders raise nearly every kind
                raise _Refused(f"is damaged ({_cause(error)}); save or copy the picture again.") from None

    def _choose_size(self, original: Size, low_detail: bool) -> tuple[Size, str]:
        """The size, and the limit that led to it."""
        largest, most_tokens = moonshot_size(original, self.preprocessor), self._settings.image_tokens
        limit = f"K3_IMAGE_TOKENS={most_tokens}"
        if low_detail:
            most_tokens = min(LOW_DETAIL_TOKENS, max(1, most_tokens // 4)) if most_tokens else LOW_DETAIL_TOKENS
            limit = 'the detail "low"'
        size = size_within(original, most_tokens, self.preprocessor) if most_tokens else largest
        return size, "the model's limits" if size == largest else limit

    def _check_memory(self, original: Size, needed: int) -> None:
        ram_gb, free = self._settings.ram_gb, host.available_memory_bytes()
        takes = f"({original.width}x{original.height}) takes {memory_size(needed)} to decode"
        if ram_gb and needed > ram_gb * GIB / 2:
            raise _Short(f"{takes}, which is over half of K3_RAM_GB={ram_gb:g}; raise that, or save a smaller copy.")
        if needed > free:
            raise _Short(f"{takes}, and only {memory_size(free)} is free; free some memory, or save a smaller copy.")

    def _remember(self, key: tuple[bytes, bool], picture: Picture, spared: set[Picture]) -> None:
        with self._lock:
            self._recent[key] = picture
            nbytes = sum(len(each.deflated) for each in self._recent.values())
            while nbytes > REMEMBERED_BYTES or len(self._recent) > MOST_REMEMBERED:
                oldest = next((old for old, each in self._recent.items() if each not in spared), None)
                nbytes -= len(self._recent.pop(oldest or next(reversed(self._recent))).deflated)


def _check_pixels(size: Size) -> None:
    if size.pixels > MOST_PIXELS or max(size) > MOST_SIDE:
        raise _Refused(
            f"is {size.width}x{size.height}, and the limits are {MOST_PIXELS // 10**6} million pixels and "
            f"{MOST_SIDE:,} along a side; save a smaller copy of it."
        )


def _cause(error: Exception) -> str:
    """A decoder's words, which may quote the file, as a short and printable clause."""
    words = "".join(char for char in str(error).strip().partition("\n")[0] if " " <= char <= "~")
    return words[:100].rstrip(". ") or "it cannot be decoded"
