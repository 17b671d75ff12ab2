"""The size to which a picture is resized, and the tokens that it then takes. Nothing is enlarged."""

import math
from fractions import Fraction
from typing import NamedTuple

from deltafin.checkpoint.vision import Preprocessor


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
