"""How one model sees the pictures in a conversation, or why it cannot."""

import copy
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from deltafin import console
from deltafin.checkpoint.weights import Weights
from deltafin.errors import InputError
from deltafin.pictures.picture import Picture
from deltafin.pictures.prepare import prepare
from deltafin.settings import Settings
from deltafin.text.conversation import Image

REMEMBERED_BYTES = 128 * 2**20  # about 70 photos at the default size, which is 70,000 tokens
_ENTRY_BYTES = 1024  # beside its pixels


class Viewing(NamedTuple):
    """The settings that decide which tokens and pixels a file becomes."""

    tokens: int
    upright: bool


class Sight:
    """For any thread. Every turn of a conversation brings all its pictures again, so the latest are remembered.

    One picture is decoded at a time, since a phone's can take half a gigabyte until it is shrunk.
    """

    def __init__(self, weights: Weights, settings: Settings, say: Callable[[str], object] = console.say) -> None:
        """`say` is told of each picture that is shrunk."""
        self.viewing = Viewing(settings.image_tokens, settings.image_upright)
        self._weights, self._say = weights, say
        self._decoding = threading.Lock()
        self._remembered = _Remembered()

    def with_viewing(self, viewing: Viewing) -> "Sight":
        other = copy.copy(self)
        other.viewing = viewing
        return other

    @property
    def problem(self) -> str | None:
        """A sentence on what to do, if this model cannot see."""
        try:
            self._weights.vision()
        except InputError as error:
            return str(error)
        return _decoder_problem()

    @property
    def placeholder_id(self) -> int:
        return self._weights.vision().tower.placeholder_id

    def picture(self, image: Image, name: str | None = None) -> Picture:
        """Raises InputError for the image's field. `name` is what messages call it, if not by that field."""
        if problem := self.problem:
            raise InputError(problem, image.field)
        key = hashlib.sha256(image.data).digest(), image.low_detail, self.viewing
        if known := self._remembered.get(key):
            return known
        with self._decoding:
            if known := self._remembered.get(key):  # another request had brought it too
                return known
            name = name or f"The image in `{image.field}`"
            picture = self._prepare(image, name)
            self._remembered.add(key, picture)
        if notice := picture.notice(name):
            self._say(notice)
        return picture


class _Remembered:
    """Drops the pictures that were used longest ago."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pictures: OrderedDict[Hashable, Picture] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable) -> Picture | None:
        with self._lock:
            if key in self._pictures:
                self._pictures.move_to_end(key)
            return self._pictures.get(key)

    def add(self, key: Hashable, picture: Picture) -> None:
        with self._lock:
            self._pictures[key] = picture
            self._bytes += len(picture.deflated) + _ENTRY_BYTES
            while self._bytes > REMEMBERED_BYTES:
                self._bytes -= len(self._pictures.popitem(last=False)[1].deflated) + _ENTRY_BYTES
