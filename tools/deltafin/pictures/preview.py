"""A small copy of a picture, for a browser, which may not know the picture's own format."""

import io
from dataclasses import replace

from deltafin.checkpoint.vision import Chessboard, Preprocessor
from deltafin.pictures.reader import PictureReader
from deltafin.settings import Settings

# To the reader, a preview is a picture of 256 tokens, each of 32 by 32 pixels. It is never normalised.
_SQUARES = 256
_PREVIEW = Preprocessor(32, 1, 1 << 16, 256, mean=(), deviation=(), board=Chessboard(8, 255, 180))


def preview(data: bytes, name: str, settings: Settings, field: str | None = None) -> bytes:
    """A JPEG of up to a quarter of a megapixel, turned as the model sees it. It refuses what `PictureReader` does."""
    picture = PictureReader(_PREVIEW, replace(settings, image_tokens=_SQUARES)).read(data, name, field=field)
    from PIL import Image  # an extra, which the reader has just used

    file = io.BytesIO()
    Image.fromarray(picture.rgb()).save(file, "JPEG", quality=85)
    return file.getvalue()
