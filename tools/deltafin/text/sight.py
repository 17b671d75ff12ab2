"""How one model sees the pictures in a conversation, or why it cannot."""

import importlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from deltafin import console
from deltafin.checkpoint.weights import Weights
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures.picture import Picture
from deltafin.pictures.reader import MOST_REMEMBERED, NOT_NOW, PictureReader
from deltafin.settings import Settings
from deltafin.text.conversation import Image


class Viewing(NamedTuple):
    """The settings that decide which tokens and pixels a file becomes."""

    tokens: int
    upright: bool


class Sight:
    """For any thread. Nothing of the tower's is opened until a picture comes."""

    def __init__(self, weights: Weights, settings: Settings, say: Callable[[str], object] = console.say) -> None:
        """`say` is told that a picture was shrunk: once, though every turn of a conversation brings it again."""
        self.viewing = Viewing(settings.image_tokens, settings.image_upright)
        self._weights, self._settings, self._say = weights, settings, say
        self._lock = threading.Lock()
        self._reader: PictureReader | None = None
        self._told: set[tuple[str, int, int]] = set()

    def with_viewing(self, viewing: Viewing) -> "Sight":
        settings = replace(self._settings, image_tokens=viewing.tokens, image_upright=viewing.upright)
        return self if viewing == self.viewing else Sight(self._weights, settings, self._say)

    @property
    def problem(self) -> str | None:
        """A sentence on what to do, if this model cannot see."""
        try:
            self._weights.vision()
            importlib.import_module("PIL")
        except InputError as error:
            return str(error)
        except ImportError as error:
            return import_problem(error)
        return None

    @property
    def placeholder_id(self) -> int:
        return self._weights.vision().tower.placeholder_id

    def picture(self, image: Image, name: str | None = None, after: Iterable[Picture] = ()) -> Picture:
        """Raises InputError for the image's field. `name` is what messages call it, if not by that field.

        `after` has the pictures before it in its prompt.
        """
        name = name or image.name
        if problem := self.problem:
            raise InputError(f"{name} cannot be read. {problem}", image.field, NOT_NOW)
        if image.fault:
            raise InputError(image.fault, image.field)
        with self._lock:
            reader = self._reader = self._reader or PictureReader(self._weights.vision().preprocessor, self._settings)
        picture = reader.read(image.data, name, image.low_detail, image.field, after)
        if (notice := picture.notice(name)) and self._is_new(picture):
            self._say(notice)
        return picture

    def _is_new(self, picture: Picture) -> bool:
        with self._lock:
            if (key := (picture.digest, picture.width, picture.height)) in self._told:
                return False
            if len(self._told) >= MOST_REMEMBERED:
                self._told.clear()
            self._told.add(key)
        return True
