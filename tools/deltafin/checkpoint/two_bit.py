"""Unsloth's 2-bit experts of K3: where they are published, their GGUF headers, and whether they are a model's own.

Only the routed experts are taken from those files. Each of a layer's three tensors is [experts, rows, columns], so an
expert is three runs of bytes, which may lie in different files.
"""

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from deltafin.checkpoint import downloads, layout
from deltafin.checkpoint.config import MXFP4_GROUP, REFETCH, ModelConfig
from deltafin.checkpoint.layout import IQ_BLOCK, TWO_BIT_FORMATS, ExpertFormat, ExpertMatrix, Format
from deltafin.checkpoint.releases import RELEASES, Release
from deltafin.errors import DeltafinError

RELEASE = Release("Unsloth's 2-bit experts", "unsloth/Kimi-K3-GGUF", "main")
BUILD, PUBLISHED_FILES = "UD-Q2_K_XL", 19
ARCHITECTURE = "kimi-k3"
LEAST_CORRELATION = 0.8  # rounding to 2 bits keeps over 0.9, and another expert has none
MAX_HEADER_BYTES = 32 << 20  # the first file's holds the tokenizer, which takes a few MB
_ROLES = ("gate", "down", "up")  # in the order of `ExpertFormat.matrices`
_WIDE_DOWN_LAYERS, _WIDE_LAYER = {12, 24, 25, 28, 36, 37, 48, 60, 72, 84}, 91  # published in IQ3_XXS
_SAMPLED_WEIGHTS = 8192
_MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # GGUF's codes, and struct's
_STRING, _ARRAY = 8, 9
_NUMBERING = re.compile(r"(-[0-9]{5}-of-[0-9]{5})?\.gguf$")
_USE_PUBLISHED = f"use the {BUILD} build of {RELEASE.repository} with Kimi K3 as it was released"

ReadAt = Callable[[int, int], bytes]  # from an offset and a length


class ExpertTensor(NamedTuple):
    offset: int  # in its file
    nbytes: int
    experts: int
    format: Format


def why_not(config: ModelConfig) -> str | None:
    """The sentence on why this model can have no 2-bit experts, if it cannot."""
    if config.release != "k3":
        return only_for_k3(config.release)
    if config.expert_latent % IQ_BLOCK or config.expert_width % IQ_BLOCK:
        return (
            f"This model's experts are of another size ({config.expert_width} by {config.expert_latent}) than any "
            f"2-bit ones, which need multiples of {IQ_BLOCK}; leave out --two-bit and --two-bit-from."
        )
    return None


def only_for_k3(release: str) -> str:
    return (
        f"The 2-bit experts are Kimi K3's, and would give wrong answers in {RELEASES[release].title}, whose weights "
        "differ; leave out --two-bit and --two-bit-from, or install Kimi K3."
    )


def published_format(config: ModelConfig, layer: int) -> ExpertFormat:
    """For a plan that is made without the files."""
    narrow, wide = TWO_BIT_FORMATS
    if layer == _WIDE_LAYER:
        return layout.expert_format(config, wide, wide, wide)
    return layout.expert_format(config, narrow, wide if layer in _WIDE_DOWN_LAYERS else narrow, narrow)


def published_name(number: int, count: int) -> str:
    return f"{BUILD}/Kimi-K3-{BUILD}-{number:05d}-of-{count:05d}.gguf"


def tensor_names(layer: int) -> list[str]:
    return [f"blk.{layer}.ffn_{role}_exps.weight" for role in _ROLES]


def find_files(given: Path) -> list[Path]:
    """The files of one build, given one of them, their folder, or a download of their repository."""

    def build_of(path: Path) -> Path:
        return path.with_name(_NUMBERING.sub("", path.name))

    folder = given.parent if given.is_file() else downloads.find_snapshot(given)
    found = [path for pattern in ("[!.]*.gguf", "*/[!.]*.gguf") for path in folder.glob(pattern) if path.is_file()]
    builds = {build_of(path) for path in ([given] if given.is_file() else found) if "mmproj" not in path.name}
    builds = {build for build in builds if BUILD in build.name} or builds
    if len(builds) > 1:
        raise DeltafinError(f"{given} holds several GGUF builds; give --two-bit-from a file of the one to use.")
    if not (paths := sorted(path for path in found if build_of(path) in builds)):
        raise DeltafinError(f"There is no GGUF file at {given}; give --two-bit-from the folder of the {BUILD} build.")
    return paths


def read_header(config: ModelConfig, read: ReadAt, size: int, origin: object) -> dict[str, ExpertTensor]:
    """The file's tensors of experts, by name. Refuses a file of another model, size or type.

    The `gguf` package's reader needs the whole file on disk, and trusts every count in it.
    """
    import gguf

    cursor = _Cursor(read, min(size, MAX_HEADER_BYTES))
    try:
        if cursor.take(4) != b"GGUF" or cursor.number("I") not in (2, 3):
            raise ValueError
        tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
        keys = {cursor.text(): cursor.value() for _ in range(key_count)}
        table = {cursor.text(): (cursor.shape(), cursor.number("I"), cursor.number("Q")) for _ in range(tensor_count)}
        if type(alignment := keys.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError
    except (ValueError, KeyError):
        raise DeltafinError(f"{origin} has no whole GGUF header; {REFETCH}.") from None
    _require_same_kind(config, keys, [*keys, *table], origin)
    released = layout.released_expert_format(config).matrices
    shapes = {
        name: (config.experts_in(layer), matrix.rows, matrix.columns)
        for layer in config.moe_layers
        for name, matrix in zip(tensor_names(layer), released, strict=True)
    }
    types, tensors = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}, {}
    data_offset = cursor.at + -cursor.at % alignment  # the header is padded to the alignment
    for name in filter(shapes.__contains__, table):
        shape, code, offset = table[name]
        stored_as, offset = types.get(code, f"type {code}"), data_offset + offset
        if shape != shapes[name]:
            raise _other_size(origin, f"{name} is {list(shape)!r:.60}, and not {list(shapes[name])}")
        if stored_as not in (each.value for each in TWO_BIT_FORMATS):
            raise DeltafinError(
                f"{origin} has experts in another type ({name} is {stored_as}) than IQ2_XS and IQ3_XXS, the only "
                f"ones that Deltafin runs, since the smaller builds lose far more; {_USE_PUBLISHED}."
            )
        nbytes = math.prod(shape[:2]) * Format(stored_as).row_bytes(shape[2])
        if offset + nbytes > size or offset % 2:
            raise DeltafinError(f"{origin} is cut short or damaged (at {name}); {REFETCH}.")
        tensors[name] = ExpertTensor(offset, nbytes, shape[0], Format(stored_as))
    return tensors


def is_rounded_from(matrix: ExpertMatrix, read: ReadAt, released: ExpertMatrix, read_released: ReadAt) -> bool:
    """Whether a few rows correlate. `read` counts from the 2-bit matrix, and `read_released` from its whole expert."""
    import gguf

    rows, columns = min(matrix.rows, math.ceil(_SAMPLED_WEIGHTS / matrix.columns)), matrix.columns
    codes = np.frombuffer(read_released(released.offset, rows * Format.MXFP4.row_bytes(columns)), np.uint8)
    scales = np.frombuffer(read_released(released.scale_offset, rows * Format.MXFP4.scale_bytes(columns)), np.uint8)
    values = _MXFP4_VALUES[np.stack([codes & 15, codes >> 4], axis=1).ravel()]
    exact = values * np.exp2(scales.repeat(MXFP4_GROUP) - 127.0)
    blocks = np.frombuffer(read(0, rows * matrix.format.row_bytes(columns)), np.uint8)
    with np.errstate(all="ignore"):  # zeros and garbage give a NaN, which is no match
        rounded = gguf.dequantize(blocks, gguf.GGMLQuantizationType[matrix.format.value])
        return bool(np.corrcoef(exact, rounded)[0, 1] >= LEAST_CORRELATION) if exact.any() else not rounded.any()


def other_model(origin: object, finding: str) -> DeltafinError:
    return DeltafinError(f"{origin} is of another model than the one to run ({finding}); {_USE_PUBLISHED}.")


def _other_size(origin: object, finding: str) -> DeltafinError:
    return DeltafinError(f"{origin} is for a model of another size ({finding}); {_USE_PUBLISHED}.")


def _require_same_kind(config: ModelConfig, keys: dict[str, Any], names: list[str], origin: object) -> None:
    """Only the first file of a build has these keys. K3.1's experts may well correlate with K3's."""
    if (architecture := keys.get("general.architecture", ARCHITECTURE)) != ARCHITECTURE:
        raise other_model(origin, f"its architecture is {architecture!r:.40}, and not {ARCHITECTURE}")
    if any("indexer" in name for name in names):
        raise other_model(origin, f"it has an indexer, as {RELEASES['k3.1'].title} does")
    sizes = {
        "block_count": config.layers,
        "expert_count": config.experts,
        "expert_latent_length": config.expert_latent,
        "expert_feed_forward_length": config.expert_width,
    }
    for key, ours in sizes.items():
        if (theirs := keys.get(f"{ARCHITECTURE}.{key}", ours)) != ours:
            raise _other_size(origin, f"its {key} is {theirs!r:.20}, and not {ours}")


class _Cursor:
    """Goes through a header, whose length is not stated, in ever longer reads. Raises ValueError at `limit`."""

    def __init__(self, read: ReadAt, limit: int) -> None:
        self._read, self._limit, self._data, self.at = read, limit, b"", 0

    def take(self, count: int) -> bytes:
        self.at, have = self.at + count, len(self._data)
        if self.at > self._limit:
            raise ValueError
        if self.at > have:
            self._data += self._read(have, min(self._limit, max(self.at, 2 * have, 4096)) - have)
        return self._data[self.at - count : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        """In numpy's order."""
        return tuple(np.frombuffer(self.take(8 * self.number("I")), "<u8")[::-1].tolist())

    def value(self) -> Any:
        """An array is passed over, and counts as None."""
        if (kind := self.number("I")) != _ARRAY:
            return self.text() if kind == _STRING else self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind == _STRING:
            for _ in range(count):
                self.take(self.number("Q"))
        else:
            self.take(count * struct.calcsize(_SCALARS[kind]))
        return None
