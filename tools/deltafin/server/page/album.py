"""The pictures of the page's messages, in the conversations' database.

A picture is stored as soon as it is put in the message box, so that a draft needs only its id. The file goes to the
model and into the JSON export. A browser is shown a preview, a JPEG that the server made from the pixels alone.
"""

import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from deltafin.pictures.preview import preview
from deltafin.server.errors import ApiError
from deltafin.server.kept.database import Database
from deltafin.settings import Settings

UNSENT_DAYS = 30  # a picture that no message has is kept for so long, since a draft may have it
_UNSENT = "NOT EXISTS (SELECT 1 FROM attachments WHERE picture = pictures.id)"


class Stored(NamedTuple):
    name: str
    data: bytes


class Album:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings

    def add(self, picture_id: str, name: str, data: bytes) -> None:
        """Raises InputError for a file that is no picture. An id that exists stays as it is: browsers try again."""
        row = picture_id, json.dumps(name), time.time(), preview(data, name, self._settings, "image"), data
        with self._database.write() as db:
            db.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?, ?)", row)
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


def _missing() -> ApiError:
    return ApiError(404, "A picture of this message is not on the server; remove it, and add it again.", "no_picture")
