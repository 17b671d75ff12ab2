"""Local files that go with a message: pictures, documents and folders.

The dialects read only files whose bytes are in the request. A command or the Python API puts them there first, with
what is here. The server calls none of it, so no client can make it open a path.
"""

import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deltafin import console
from deltafin.documents.folders import read_folder
from deltafin.errors import InputError
from deltafin.pictures.picture import Picture
from deltafin.pictures.reader import file_bytes, format_of
from deltafin.text.conversation import Image, printable
from deltafin.text.media import ImageProcessor
from deltafin.text.parts import FILE_TYPES, PICTURE_TYPES, file_part, holder_of, is_low_detail, picture_part, url_of

_HOLDERS = ("messages", "input", "content", "output")  # the keys that lead to parts, in any API
_DEEPEST = 4  # lists: messages, their blocks, those of a tool's result, and those of a document in it
_SCHEME = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]*://)", re.IGNORECASE)
_say_once = functools.lru_cache(maxsize=64)(console.say)  # every row of a batch may name the same folder


class AttachedFile(NamedTuple):
    path: Path
    data: bytes
    name: str | None = None  # a document's, in the prompt. A picture has none.

    @classmethod
    def read(cls, path: Path) -> "AttachedFile":
        """A picture."""
        return cls(path, file_bytes(path))

    def check(self, images: ImageProcessor) -> Picture:
        """Call it for a picture before the message is rendered, so that a refusal or a notice names the file."""
        return images.picture(Image(self.data, "image"), str(self.path))

    def part(self) -> dict[str, Any]:
        return picture_part(self.data) if self.name is None else file_part(self.name, self.data)


def attach(paths: Sequence[Path], say: Callable[[str], object] = console.say) -> list[AttachedFile]:
    """Documents, the text files of folders, and pictures. Each has its own name, and more of its path if two would."""
    wholes, files = [Path(os.path.abspath(path)) for path in paths], list[AttachedFile]()
    shared: dict[str, Path | str] = {}  # for each name, the folder that holds all that have it
    for whole in wholes:
        shared[whole.name] = os.path.commonpath([whole.parent, shared.get(whole.name, whole.parent)])
    for path, whole in zip(paths, wholes, strict=True):
        name = whole.relative_to(shared[whole.name]).as_posix()
        if os.path.isdir(path):
            files += _folder(path, name, say)
        else:
            data = file_bytes(path, "the document")
            files.append(AttachedFile(path, data, None if format_of(data) else name))
    return files


def _folder(path: Path, name: str, say: Callable[[str], object]) -> list[AttachedFile]:
    taken, left = read_folder(path)
    if taken:
        say(printable(f"Taken from {path}: {', '.join(taken)}"))
    for reason in dict.fromkeys(left.values()):
        say(printable(f"Left out of {path} ({reason}): {', '.join(each for each in left if left[each] == reason)}"))
    if not taken:
        raise InputError(f"The folder {path} gives no text file; name each document that you mean, such as a PDF.")
    return [AttachedFile(path / each, data, f"{name}/{each}") for each, data in taken.items()]


def user_message(pieces: Sequence[str | AttachedFile]) -> dict[str, Any]:
    if len(pieces) == 1 and isinstance(pieces[0], str):
        return {"role": "user", "content": pieces[0]}
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each.part() for each in pieces]
    return {"role": "user", "content": parts}


def local_path(text: str, folder: Path) -> Path | None:
    """For a path or a file: URL of this machine. None for any other URL."""
    if local := re.match(r"file://(localhost)?(?=/)", text, re.IGNORECASE):
        return Path(os.fsdecode(urllib.parse.unquote_to_bytes(os.fsencode(text[local.end() :]))))
    return None if _SCHEME.match(text) or not text else folder / os.path.expanduser(text)


def with_files_read(value: dict[str, Any], folder: Path | None, field: str = "") -> dict[str, Any]:
    """A copy of a request, or of a part of one, with a data: URL for each picture or document that is given as a file.

    A relative path starts from `folder`. With None, only a path object or bytes count, and a string is left as it is.
    """
    copy = dict(value)
    for key in (key for key in _HOLDERS if isinstance(value.get(key), list) and field.count("[") < _DEEPEST):
        places = ((item, f"{field}.{key}[{index}]".lstrip(".")) for index, item in enumerate(value[key]))
        copy[key] = [read for item, place in places for read in _read(item, folder, place)]
    return copy


def _read(part: Any, folder: Path | None, field: str) -> list[Any]:
    """A folder is several parts."""
    if not isinstance(part, dict):
        return [part]
    if part.get("type") not in (*PICTURE_TYPES, *FILE_TYPES):
        return [with_files_read(part, folder, field)]
    try:
        return _documents(part, folder) if part["type"] in FILE_TYPES else [_picture(part, folder)]
    except InputError as error:
        raise InputError(f"`{field}`: {error}", field) from None
    except ValueError:  # a NUL, or half of a surrogate pair
        raise InputError(f"`{field}` has a character that no path can; correct the path.", field) from None


def _path(given: Any, folder: Path | None) -> Path | None:
    if isinstance(given, str):
        return None if folder is None else local_path(given, folder)
    return Path(os.path.expanduser(given)) if isinstance(given, os.PathLike) else None


def _picture(part: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    data = file_bytes(path) if (path := _path(given := url_of(part), folder)) else given
    if not isinstance(data, bytes):
        return part
    read = picture_part(data)
    if is_low_detail(part):
        read["image_url"]["detail"] = "low"
    return read


def _documents(part: dict[str, Any], folder: Path | None) -> list[dict[str, Any]]:
    given = holder_of(part).get("file_url")
    paths = [_path(each, folder) for each in (given if isinstance(given, list) else [given])]
    if not paths or None in paths:
        return [part]
    return [file.part() for file in attach(list(filter(None, paths)), _say_once)]
