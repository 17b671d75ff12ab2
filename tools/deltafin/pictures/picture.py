"""A picture that is ready for the tower, and its place in a prompt."""

import hashlib
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from deltafin.checkpoint.vision import CHANNELS, Preprocessor
from deltafin.pictures.sizes import Size, grid_of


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
    deflated: bytes = field(compare=False, repr=False)  # most pictures in a long chat are never needed again

    @classmethod
    def of(cls, rgb: np.ndarray, original: Size, limit: str, preprocessor: Preprocessor) -> "Picture":
        """`rgb` is the resized picture, uint8 [height, width, 3]."""
        rgb, resized = np.ascontiguousarray(rgb), Size(rgb.shape[1], rgb.shape[0])
        numbers = *resized, preprocessor.patch, preprocessor.merge, *preprocessor.mean, *preprocessor.deviation
        digest = hashlib.sha256(repr(numbers).encode())
        digest.update(rgb.data)
        rows, columns = grid_of(resized, preprocessor)
        deflated = zlib.compress(rgb.data, 1)
        return cls(*original, resized, rows, columns, digest.hexdigest(), limit, preprocessor, deflated)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns // self.preprocessor.merge**2

    @property
    def shrunk(self) -> bool:
        return self.resized != (self.width, self.height)

    def notice(self, name: str) -> str | None:
        """A sentence for the user if the picture was shrunk."""
        if not self.shrunk:
            return None
        sizes = f"from {self.width}x{self.height} to {self.resized.width}x{self.resized.height}"
        return f"{name} was shrunk {sizes} ({self.tokens:,} token{'s' * (self.tokens > 1)}) to fit {self.limit}."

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
