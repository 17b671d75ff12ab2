"""A picture that is ready for the tower, and the size that it is resized to. Nothing is enlarged."""

import hashlib
import math
import zlib
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from deltafin.checkpoint.vision import CHANNELS, Preprocessor


class Refused(Exception):
    """Its words are the rest of a sentence that starts with the file's name."""


class Size(NamedTuple):
    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def transposed(self) -> "Size":
        return Size(self.height, self.width)


def grid_of(size: Size, preprocessor: Preprocessor) -> tuple[int, int]:
    """The rows and columns of patches, once the picture is padded to whole tokens."""
    side, merge = preprocessor.token_side, preprocessor.merge
    return math.ceil(size.height / side) * merge, math.ceil(size.width / side) * merge


def tokens_of(size: Size, preprocessor: Preprocessor) -> int:
    return math.prod(grid_of(size, preprocessor)) // preprocessor.merge**2


def moonshot_size(size: Size, preprocessor: Preprocessor) -> Size:
    """What Moonshot's preprocessor chooses. Its roundings in doubles decide the odd pixel, so keep their order."""
    patch, longest = preprocessor.patch, preprocessor.most_patches_a_side * preprocessor.patch
    patches = max(1, size.width // patch) * max(1, size.height // patch)
    scale = min(1.0, math.sqrt(preprocessor.most_patches / patches), longest / size.width, longest / size.height)
    return Size(*(min(longest, max(1, int(side * scale))) for side in size))


def size_within(size: Size, most_tokens: int, preprocessor: Preprocessor) -> Size:
    """The largest size of these proportions that is within Moonshot's limits and takes at most `most_tokens`."""
    largest = moonshot_size(size, preprocessor)
    if tokens_of(largest, preprocessor) <= most_tokens:
        return largest
    side = preprocessor.token_side
    scale = max(
        min(Fraction(across * side, size.width), Fraction(most_tokens // across * side, size.height))
        for across in range(1, min(most_tokens, math.ceil(largest.width / side)) + 1)
    )
    return Size(*(max(1, min(most, int(length * scale))) for length, most in zip(size, largest, strict=True)))


@dataclass(frozen=True)
class Picture:
    """Two are equal if the model sees the same in both, whatever files they came from."""

    width: int  # upright and before resizing, as the prompt's markup gives them
    height: int
    resized: Size
    rows: int  # of patches
    columns: int
    digest: str  # of all that the patches depend on: the resized pixels, their shape and the preprocessor's numbers
    limit: str = field(compare=False)  # what chose `resized`, in words
    preprocessor: Preprocessor = field(compare=False, repr=False)
    deflated: bytes = field(compare=False, repr=False)  # compressed, since a long chat keeps many
    has_more_frames: bool = field(default=False, compare=False)  # in its file, which the model does not see

    @classmethod
    def of(cls, rgb: np.ndarray, original: Size, limit: str, preprocessor: Preprocessor) -> "Picture":
        """`rgb` is the resized picture, uint8 [height, width, 3]."""
        rgb, resized = np.ascontiguousarray(rgb), Size(rgb.shape[1], rgb.shape[0])
        numbers = *resized, preprocessor.patch, preprocessor.merge, *preprocessor.mean, *preprocessor.deviation
        digest = hashlib.sha256(repr(numbers).encode())
        digest.update(rgb.data)
        grid, deflated = grid_of(resized, preprocessor), zlib.compress(rgb.data, 1)
        return cls(*original, resized, *grid, digest.hexdigest(), limit, preprocessor, deflated)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns // self.preprocessor.merge**2

    @property
    def nbytes(self) -> int:
        return len(self.deflated)

    @property
    def shrunk(self) -> bool:
        return self.resized != (self.width, self.height)

    def notice(self, name: str) -> str | None:
        """What the user should know of how the model sees it: that it was shrunk, or that frames were left out."""
        sizes = f"from {self.width}x{self.height} to {self.resized.width}x{self.resized.height}"
        tokens = "1 token" if self.tokens == 1 else f"{self.tokens:,} tokens"
        sentences = [f"{name} was shrunk {sizes} ({tokens}) to fit {self.limit}."] if self.shrunk else []
        if self.has_more_frames:
            sentences.append(f"{name} has several pages or frames, and the model sees only the first.")
        return " ".join(sentences) or None

    def rgb(self) -> np.ndarray:
        """The resized picture: uint8 [height, width, 3]."""
        return np.frombuffer(zlib.decompress(self.deflated), np.uint8).reshape(self.resized.height, -1, CHANNELS)

    def pixels(self) -> np.ndarray:
        """The same, padded with black to whole tokens."""
        (width, height), side = self.resized, self.preprocessor.patch
        padded = np.zeros((self.rows * side, self.columns * side, CHANNELS), np.uint8)
        padded[:height, :width] = self.rgb()
        return padded

    def patches(self) -> np.ndarray:
        """Normalised float32 [rows * columns, 3 * patch * patch], row by row, each laid out as [channel, y, x]."""
        side = self.preprocessor.patch
        cut = self.pixels().reshape(self.rows, side, self.columns, side, CHANNELS).transpose(0, 2, 4, 1, 3)
        patches = cut.astype(np.float32, order="C")
        patches /= np.float32(255)
        patches -= np.array(self.preprocessor.mean, np.float32)[:, None, None]
        patches /= np.array(self.preprocessor.deviation, np.float32)[:, None, None]
        return patches.reshape(self.rows * self.columns, -1)


class Placed(NamedTuple):
    """A picture whose placeholders are the positions from `start` up to `end`."""

    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + self.picture.tokens
