"""The pictures of the page's messages, in the conversations' database.

A picture is stored as soon as it is put in the message box, so that a draft needs only its id. The file goes to the
model and into the JSON export. A browser is shown a preview, which is made here from the pixels alone.
"""

import io
import json
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from deltafin.checkpoint.vision import Chessboard, Preprocessor
from deltafin.pictures.picture import Picture
from deltafin.pictures.reader import PictureReader
from deltafin.server.errors import ApiError
from deltafin.server.kept.database import Database
from deltafin.settings import Settings

UNSENT_DAYS = 30  # a picture that no message has is kept for so long, since a draft may have it
PREVIEW_TYPE = "image/jpeg"
# A preview is read as the model's picture is, with the same refusals. It has 400 squares of 32 pixels, and 40 a side.
_PREVIEW_SQUARES = 400
_PREVIEWING = Preprocessor(32, 1, 2**31, 40, (0, 0, 0), (1, 1, 1), Chessboard(8, 255, 220))
_UNSENT = "NOT EXISTS (SELECT 1 FROM attachments WHERE picture = pictures.id)"


class Stored(NamedTuple):
    name: str
    data: bytes


class Album:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._reader = PictureReader(_PREVIEWING, replace(settings, image_tokens=_PREVIEW_SQUARES))

    def add(self, picture_id: str, name: str, data: bytes) -> None:
        """Raises InputError for a file that is no picture. An id that exists stays as it is: browsers try again."""
        picture = self._reader.read(data, name, field="data")
        row = picture_id, json.dumps(name), picture.width, picture.height, time.time(), _as_jpeg(picture), data
        with self._database.write() as db:
            db.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            query = f"SELECT id FROM pictures WHERE added_at < ? AND {_UNSENT}"
            self.discard([old for (old,) in db.execute(query, (time.time() - UNSENT_DAYS * 86400,))])

    def file(self, picture_id: str) -> Stored:
        with self._database.read() as db:
            row = db.execute("SELECT name, file FROM pictures WHERE id = ?", (picture_id,)).fetchone()
        if row is None:
            raise _missing()
        return Stored(json.loads(row["name"]), row["file"])

    def preview(self, picture_id: str) -> bytes:
        with self._database.read() as db:
            row = db.execute("SELECT preview FROM pictures WHERE id = ?", (picture_id,)).fetchone()
        if row is None:
            raise _missing()
        return row["preview"]

    def discard(self, picture_ids: Iterable[str]) -> None:
        """Those that a message has are kept."""
        with self._database.write() as db:
            for picture_id in picture_ids:
                if db.execute(f"DELETE FROM pictures WHERE id = ? AND {_UNSENT}", (picture_id,)).rowcount:
                    self._database.scrub()


def _as_jpeg(picture: Picture) -> bytes:
    from PIL import Image  # an extra, without which the reader has refused the file

    file = io.BytesIO()
    Image.fromarray(picture.pixels()).crop((0, 0, *picture.resized)).save(file, "JPEG", quality=85)
    return file.getvalue()


def _missing() -> ApiError:
    return ApiError(404, "A picture of this message is not on the server; remove it, and add it again.", "no_picture")
