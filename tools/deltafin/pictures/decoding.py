"""From a picture's file to resized RGB bytes, with Pillow, in Moonshot's order of steps.

`survey`, `decode` and `preview` run in a child process, which bounds their time and memory, and they change Pillow's
own limits there. A file goes straight to the one decoder that its first bytes name, so no other plugin sees it.
"""

import contextlib
import importlib
import io
import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin

from deltafin.checkpoint.vision import Chessboard, Preprocessor
from deltafin.pictures import formats
from deltafin.pictures.picture import Picture, Refused, Size, moonshot_size, size_within

MOST_PIXELS = 250_000_000  # the largest phone cameras have 200 million
MOST_SIDE = 200_000  # resizing takes memory for each pixel along a side, however thin the picture is

_PIXEL_BYTES = 4  # at most, in an image of Pillow's
# For each pixel, beside that image.
_DECODER_BYTES = {"PNG": 0, "JPEG": 0, "GIF": 1, "BMP": 2, "TIFF": 8, "HEIF": 10, "WEBP": 13, "AVIF": 16}
_RESIZED_COPIES = 6  # all that are made on the way, since a fragmented heap may reuse the memory of none
_MOST_METADATA_BYTES = 16 << 20  # of a PNG's profile, and of the texts that are searched for its turn
_DECODER_THREADS = 4
_BAND_ROWS = 64
_PREMULTIPLIED = {"RGBA": "RGBa", "LA": "La"}
_PLAIN_MODES = {"RGBa": "RGBA", "La": "LA", "PA": "RGBA", "LAB": "RGB"}  # for those that the later steps would misread
_TAGS = ExifTags.Base
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_UPRIGHT[tag] for tag in (5, 6, 7, 8)}


class Job(NamedTuple):
    data: bytes
    format_name: str
    preprocessor: Preprocessor
    most_tokens: int  # 0 leaves only Moonshot's limits
    limit: str  # the same in words
    as_viewed: bool  # upright, in sRGB and with its transparent colour; or else as Moonshot's code reads it


def survey(job: Job) -> tuple[int, bool]:
    """From the header: the most memory that decoding takes beside the file, and whether further frames follow."""
    with _refusing():
        opened = _Opened(job)
        return opened.peak_bytes(), opened.has_more_frames()


def decode(job: Job, has_more_frames: bool) -> Picture:
    with _refusing():
        opened = _Opened(job)
        limit = job.limit if opened.takes_shortcuts else "the model's limits"
        picture = Picture.of(opened.rgb(), opened.original, limit, job.preprocessor)
        return replace(picture, has_more_frames=has_more_frames)


def preview(job: Job) -> bytes:
    with _refusing():
        Image.fromarray(_Opened(job).rgb()).save(file := io.BytesIO(), "JPEG", quality=85)
        return file.getvalue()


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (Refused, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Refused("has too many pixels to decode; save a smaller copy of it.") from None
    except Exception:  # the decoders raise nearly every kind, in words that help no user
        raise Refused("is damaged; save or copy the picture again.") from None


class _Opened:
    """The first frame of a file whose header has been read."""

    def __init__(self, job: Job) -> None:
        Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow refuses twice as many
        self._job, self._keeps_coefficients = job, False
        self._image: Image.Image = self._open(job.data)
        self._stored = Size(*self._image.size)
        self._turn = self._upright_turn() if job.as_viewed else None
        self.original = self._turned(self._stored)
        if self.original.pixels > MOST_PIXELS or max(self.original) > MOST_SIDE:
            limits = f"{MOST_PIXELS // 10**6} million pixels and {MOST_SIDE:,} along a side"
            size = f"{self.original.width}x{self.original.height}"
            raise Refused(f"is {size}, and the limits are {limits}; save a smaller copy of it.")
        largest = moonshot_size(self.original, job.preprocessor)
        self._size = size_within(self.original, job.most_tokens, job.preprocessor) if job.most_tokens else largest
        # At any other size the bytes need not equal Moonshot's. A JPEG is then decoded at a fraction of its size, and a
        # picture with a palette is resized in full colour, since taking the nearest pixel breaks up its text.
        self.takes_shortcuts = self._size != largest
        if self.takes_shortcuts and job.format_name == "JPEG":
            width, height = self._turned(self._size)
            self._image.draft(None, (2 * width, 2 * height))

    def _open(self, data: bytes) -> ImageFile.ImageFile:
        format_name = self._job.format_name
        opener = _opener(format_name)
        if format_name == "PNG":
            opener(io.BytesIO(data := formats.png_without_text(data))).verify()
        image = opener(io.BytesIO(data))
        if format_name == "JPEG":  # one of several scans keeps every coefficient until its last
            ended, self._keeps_coefficients = formats.jpeg_ended(data, image.layers, "progressive" in image.info)
            return image if ended is data else opener(io.BytesIO(ended))
        if format_name == "PNG" and self._job.as_viewed:
            image.info |= _png_colours(data)
        elif format_name == "HEIF" and (given := image.info.get("nclx_profile")):
            image.info["code_points"] = given["color_primaries"], given["transfer_characteristics"]
        elif format_name == "AVIF" and (box := re.search(rb"colrnclx(....)", data[: 1 << 16], re.DOTALL)):
            image.info["code_points"] = struct.unpack(">HH", box[1])
        elif format_name == "TIFF" and _TAGS.SubIFDs in image.tag_v2 and image.tag_v2.get(_TAGS.NewSubfileType, 0) & 1:
            raise Refused(formats.unreadable(data, formats.RAW))  # of which Pillow would read only the thumbnail
        return image

    def _upright_turn(self) -> Image.Transpose | None:
        """The decoders of HEIC and TIFF apply the turn themselves. A PNG may have it among its texts."""
        images: list[Callable[[], Image.Image]] = [] if self._job.format_name == "TIFF" else [lambda: self._image]
        if self._job.format_name == "PNG":
            images.insert(0, lambda: PngImagePlugin.PngImageFile(io.BytesIO(self._job.data)))
        for image in images:
            with contextlib.suppress(Exception):  # viewers show a picture whose tags are damaged as it is stored
                # PNG's own method would decode the whole picture, in search of a tag after the pixels.
                return _UPRIGHT.get(Image.Image.getexif(image()).get(_TAGS.Orientation, 1))
        return None

    def has_more_frames(self) -> bool:
        with contextlib.suppress(Exception):  # only the first has to be whole
            return bool(getattr(self._image, "is_animated", False))
        return False

    def peak_bytes(self) -> int:
        image, decoded = self._image, Size(*self._image.size)
        decoder = _DECODER_BYTES[self._job.format_name] * decoded.pixels
        if self._keeps_coefficients:
            decoder += 2 * len(image.getbands()) * self._stored.pixels
        if image.mode in ("I", "F"):  # their range is found in a copy
            decoder += 9 * decoded.pixels
        is_converted = image.mode not in ("L", "RGB", "CMYK") or "transparency" in image.info
        narrowed = self._turned(self._size).width * decoded.height
        pixels = decoded.pixels * (1 + is_converted) + narrowed + _RESIZED_COPIES * self._size.pixels
        return decoder + _PIXEL_BYTES * pixels

    def rgb(self) -> np.ndarray:
        """uint8 [height, width, 3]. Call it once: each step drops the image before it."""
        as_viewed, info = self._job.as_viewed, dict(self._image.info)
        self._image.load()
        if as_viewed and self._image.mode in _DEEP_GREYS:
            tags = getattr(self._image, "tag_v2", {})
            bits, inverted = tags.get(_TAGS.BitsPerSample, [16])[0], tags.get(_TAGS.PhotometricInterpretation) == 0
            self._image = _eight_bit_grey(self._image, bits, inverted)
        if mode := self._mode_to_resize_in():
            self._image = self._image.convert(mode)
        self._resize(self._turned(self._size))
        if self._turn is not None:
            self._image = self._image.transpose(self._turn)
        alpha = None
        if self._is_transparent():
            self._image = self._image.convert("LA" if self._image.mode == "LA" else "RGBA")
            alpha = self._image.getchannel("A")
        if self._image.mode not in ("L", "RGB", "CMYK"):
            self._image = self._image.convert("L" if self._image.mode == "LA" else "RGB")
        if as_viewed:
            self._image = _in_srgb(self._image, info)
        if self._image.mode != "RGB":
            self._image = self._image.convert("RGB")
        if alpha is None:
            return np.asarray(self._image)
        self._image.putalpha(alpha)
        return _over_board(np.asarray(self._image), self._job.preprocessor.board)

    def _mode_to_resize_in(self) -> str | None:
        mode = self._image.mode
        if self._job.as_viewed and mode in ("L", "RGB") and "transparency" in self._image.info:
            return f"{mode}A"  # before resizing mixes that colour with its neighbours
        if self.takes_shortcuts and mode in ("P", "1"):
            return "RGBA" if self._is_transparent() else "RGB"
        return _PLAIN_MODES.get(mode)

    def _resize(self, size: Size) -> None:
        """Along x and then y. Pillow's own order depends on its version, and the bytes depend on the order."""
        mode = self._image.mode
        if self._image.size == size:
            return
        if mode in _PREMULTIPLIED:
            self._image = self._image.convert(_PREMULTIPLIED[mode])
        for step in ((size.width, self._image.height), size):
            if self._image.size != step:
                self._image = self._image.resize(step, Image.Resampling.BICUBIC)
        if mode in _PREMULTIPLIED:
            self._image = self._image.convert(mode)

    def _is_transparent(self) -> bool:
        """Moonshot's code overlooks the transparent colour that an RGB file may name."""
        image = self._image
        return image.mode != "RGB" and ("A" in image.getbands() or "transparency" in image.info)

    def _turned(self, size: Size) -> Size:
        return size.transposed() if self._turn in _SIDEWAYS else size


def _opener(format_name: str) -> Callable[[io.BytesIO], Any]:
    """Each is imported only when a file needs it."""
    if format_name == "HEIF":
        import pillow_heif

        return pillow_heif.HeifImageFile
    name = "WebP" if format_name == "WEBP" else format_name.title()
    plugin: Any = importlib.import_module(f"PIL.{name}ImagePlugin")
    if format_name == "AVIF":
        plugin.DEFAULT_MAX_THREADS = _DECODER_THREADS
    elif format_name == "PNG":
        plugin.MAX_TEXT_CHUNK = plugin.MAX_TEXT_MEMORY = _MOST_METADATA_BYTES
    return getattr(plugin, f"{name}ImageFile")


def _png_colours(data: bytes) -> dict[str, Any]:
    """What Pillow's `info` lacks: the code points, and the transparent colour in the scale of the decoded pixels."""
    found: dict[str, Any] = {}
    bits, colour_type = data[24:26]
    for kind, start, end in formats.png_chunks(data):
        if kind == b"cICP":
            found["code_points"] = tuple(data[start + 8 : start + 10])
        elif kind == b"tRNS" and (colour_type, bits) in ((0, 2), (0, 4)):
            found["transparency"] = data[start + 9] * 255 // (2**bits - 1)
        elif kind == b"tRNS" and (colour_type, bits) == (2, 16):
            found["transparency"] = tuple(data[start + 8 : end - 4 : 2])
    return found


def _over_board(rgba: np.ndarray, board: Chessboard) -> np.ndarray:
    """The blend is in fp32 and is truncated, as Moonshot's is."""
    height, width, _ = rgba.shape
    rgb, across = np.empty((height, width, 3), np.uint8), np.arange(width) // board.square
    for rows in np.array_split(np.arange(height), math.ceil(height / _BAND_ROWS)):
        levels = np.where((rows[:, None] // board.square + across) % 2, board.second, board.first).astype(np.float32)
        band = rgba[rows].astype(np.float32)
        alpha = band[..., 3:] / np.float32(255)
        rgb[rows] = alpha * band[..., :3] + (np.float32(1) - alpha) * levels[..., None]
    return rgb


# From a file's own numbers to the 8-bit sRGB that a viewer shows. Moonshot's code does none of this.

_DEEP_GREYS = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")
_BAND_PIXELS = 1 << 16
# From linear light in these primaries to sRGB's, by the numbers of ITU-T H.273: BT.2020 and Display P3.
_PRIMARIES = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
_LINEAR, _PQ, _HLG = 8, 16, 18  # its numbers for transfer functions


def _by_bands(image: Image.Image, mode: str, change: Callable[[np.ndarray], np.ndarray]) -> Image.Image:
    """`change` takes a few rows at a time, so that its arrays stay small, and gives levels from 0 to 255."""
    result, rows = Image.new(mode, image.size), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
        levels = np.nan_to_num(change(band)).clip(0, 255).round().astype(np.uint8)
        result.paste(Image.fromarray(levels), (0, top))
    return result


def _eight_bit_grey(image: Image.Image, bits: int, inverted: bool) -> Image.Image:
    """Signed and floating-point samples have no agreed white: take the first usual one that fits, or else stretch."""
    black, white = 0.0, 2.0**bits - 1
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        finite = np.isfinite(values)
        least, most = (float(extreme(values, where=finite, initial=0)) for extreme in (np.min, np.max))
        usual = [top for top in (1, 255, 65535) if least >= 0 and most <= top]
        black, white = (0, usual[0]) if usual else (least, most)
        del values, finite
    if inverted:
        black, white = white, black
    key = image.info.get("transparency")

    def change(band: np.ndarray) -> np.ndarray:
        levels = (band.astype(np.float64) - black) * (255 / (white - black))
        return levels if key is None else np.dstack([levels, 255 * (band != key)])

    return _by_bands(image, "L" if key is None else "LA", change)


def _in_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """`image` is L, RGB or CMYK, with no alpha. As in a viewer, a damaged or unfitting profile is ignored."""
    if profile := info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
            transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), image.mode, "RGB")
            return transform.apply(image) if _changes_colours(transform, image.mode) else image
    primaries, transfer = info.get("code_points", (None, None))
    if primaries in _PRIMARIES or transfer in (_LINEAR, _PQ, _HLG):
        matrix = np.array(_PRIMARIES.get(primaries, np.eye(3))).T
        light = _light(np.arange(256) / 255, transfer)
        return _by_bands(image.convert("RGB"), "RGB", lambda band: _srgb_levels(light[band] @ matrix))
    gamma = info.get("gamma")  # a PNG's, which is 1 / 2.2 in nearly all
    if gamma and "srgb" not in info and transfer is None and abs(2.2 * gamma - 1) > 0.05:
        table = _srgb_levels((np.arange(256) / 255) ** (1 / gamma)).round().astype(int).tolist()
        return image.point(table * len(image.getbands()))
    return image


def _changes_colours(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """Most profiles are one of sRGB's many copies. Their roundings would only outdate the work saved on a picture."""
    if mode == "CMYK":
        return True
    levels = bytes(itertools.chain(*itertools.product(range(0, 256, 17), repeat=len(mode))))
    probe = Image.frombytes(mode, (len(levels) // len(mode), 1), levels)
    return bool(np.abs(np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))).max() > 2)


def _light(signal: np.ndarray, transfer: int | None) -> np.ndarray:
    """Linear, with 1 for the white of a page. HDR's brighter highlights are clipped later."""
    if transfer == _PQ:  # SMPTE ST 2084, with that white at 203 of its 10,000 cd/m²
        root = signal ** (1 / 78.84375)
        return (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125) / 0.0203
    if transfer == _HLG:  # ITU-R BT.2100, with it at a signal of 75%
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return (np.where(signal <= 0.5, signal**2 / 3, upper) / 0.26496) ** 1.2
    if transfer == _LINEAR:
        return signal
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _srgb_levels(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
