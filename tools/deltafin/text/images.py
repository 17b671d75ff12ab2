"""The pictures in a conversation: their parts in JSON, and a model's view of them."""

import base64
import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from deltafin import console
from deltafin.checkpoint.vision import Preprocessor
from deltafin.checkpoint.weights import Weights
from deltafin.errors import InputError
from deltafin.packages import import_problem
from deltafin.pictures.picture import Picture
from deltafin.pictures.reader import MOST_REMEMBERED, NOT_NOW, PictureReader, Recent, format_of
from deltafin.settings import Settings
from deltafin.text.conversation import Image

PICTURE_TYPES = ("image", "image_url", "input_image")


class ImageSettings(NamedTuple):
    """The settings that decide which tokens and pixels a file becomes."""

    tokens: int
    upright: bool


class ImageProcessor:
    """Prepares pictures for one model, on any thread. Nothing of the vision tower's is opened until a picture comes."""

    def __init__(self, weights: Weights, settings: Settings, say: Callable[[str], object] = console.say) -> None:
        """`say` gets a picture's notice: once, though every turn of a conversation brings it again."""
        self.image_settings = ImageSettings(settings.image_tokens, settings.image_upright)
        self._weights, self._settings, self._say = weights, settings, say
        self._announced: set[tuple[str, int, int]] = set()
        self.recent = Recent()  # documents are kept there too, so that one limit covers both

    def with_settings(self, wanted: ImageSettings) -> "ImageProcessor":
        settings = replace(self._settings, image_tokens=wanted.tokens, image_upright=wanted.upright)
        return self if wanted == self.image_settings else ImageProcessor(self._weights, settings, self._say)

    @property
    def problem(self) -> str | None:
        """Why this model cannot take pictures, and the fix. None if it can."""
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

    @property
    def preprocessor(self) -> Preprocessor:
        return self._weights.vision().preprocessor

    @functools.cached_property
    def _reader(self) -> PictureReader:
        return PictureReader(self.preprocessor, self._settings, self.recent)

    def picture(self, image: Image, name: str | None = None, after: Iterable[Picture] = ()) -> Picture:
        """Raises InputError, which calls it `name` if that is given. `after` holds its prompt's earlier pictures."""
        name = name or image.name
        if problem := self.problem:
            raise InputError(f"{name} cannot be read. {problem}", image.field, NOT_NOW)
        if image.fault:
            raise InputError(image.fault, image.field)
        picture = self._reader.read(image.data, name, image.low_detail, image.field, after)
        key = picture.digest, picture.width, picture.height
        if (notice := picture.notice(name)) and key not in self._announced:
            self._announced = {key, *self._announced} if len(self._announced) < MOST_REMEMBERED else {key}
            self._say(notice)
        return picture


def to_data_url(data: bytes) -> str:
    media_type = f"image/{kind.lower()}" if (kind := format_of(data)) else "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def picture_part(data: bytes) -> dict[str, Any]:
    """For the content of a chat completion's message."""
    return {"type": "image_url", "image_url": {"url": to_data_url(data)}}


def is_data_url(url: object) -> bool:
    return isinstance(url, str) and url[:64].lstrip().lower().startswith("data:")


def url_of(part: dict[str, Any]) -> Any:
    """What a picture's part has for its URL, in OpenAI's two forms, Anthropic's or Moonshot's."""
    given = next((part[key] for key in ("image_url", "source", "image", "url") if part.get(key) is not None), None)
    return given.get("url") if isinstance(given, dict) else given


def is_low_detail(part: dict[str, Any]) -> bool:
    inner = part.get("image_url")
    return "low" in (part.get("detail"), isinstance(inner, dict) and inner.get("detail"))
