"""A shard's safetensors header, reduced to what the loaders need.

A real header lists 5,400 tensors. What is kept is each spine tensor's place and one offset for each expert.
Headers may come from a mirror, so every number is checked against the config and the file's size.
"""

import contextlib
import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import REFETCH, ModelConfig
from deltafin.checkpoint.weights import StoredTensor
from deltafin.errors import DeltafinError
from deltafin.files import parse_json_object, read_json_object

INDEX_NAME = "model.safetensors.index.json"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100 << 20  # the safetensors format's own limit
MAX_INDEX_BYTES = 256 << 20
_SHARD_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,200}\.safetensors")
_ITEM_BYTES = {"F32": 4, "BF16": 2, "U8": 1}


class CutShort(DeltafinError):
    """The shard does not hold all that its header describes."""


@dataclass(frozen=True)
class ShardMap:
    """Offsets count from the start of the file."""

    name: str
    size: int  # of the whole file, by its header
    data_offset: int
    tensors: dict[str, tuple[str, int]]  # spine tensor name -> (dtype, offset)
    experts: dict[int, list[int]]  # layer -> the offset of each expert's span, by expert number

    def spine_tensors(self, config: ModelConfig, folder: Path = Path()) -> Iterator[tuple[int, StoredTensor]]:
        """Each spine tensor with its unit, as it lies in the shard's file in `folder`."""
        for unit in layout.units(config):
            prefix = layout.layer_prefix(unit)
            if unit < config.layers and not any(name.startswith(prefix) for name in self.tensors):
                continue
            for spec in layout.unit_specs(config, unit):
                if spec.name in self.tensors:
                    dtype, offset = self.tensors[spec.name]
                    yield unit, StoredTensor.at(spec, folder / self.name, offset, layout.Format(dtype))

    def expert_runs(self, config: ModelConfig) -> dict[tuple[int, int], tuple[int, int]]:
        """The offset and length of each expert, by its layer and number."""
        length = layout.released_expert_format(config).nbytes
        return {(layer, n): (at, length) for layer, offsets in self.experts.items() for n, at in enumerate(offsets)}

    def to_json(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "ShardMap":
        tensors = {name: (dtype, offset) for name, (dtype, offset) in record["tensors"].items()}
        experts = {int(layer): offsets for layer, offsets in record["experts"].items()}
        return cls(record["name"], record["size"], record["data_offset"], tensors, experts)


def text_shards(index_path: Path) -> list[str]:
    """The names of the shards that text needs. Each is a plain file name, safe to join to a folder."""
    weight_map = read_json_object(index_path, REFETCH, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise DeltafinError(f"{index_path} is damaged (it has no valid weight_map); {REFETCH}.")
    names = sorted({shard for tensor, shard in weight_map.items() if tensor.startswith("language_model.")})
    _require_plain_names(index_path, names)
    if not names:
        raise DeltafinError(f"{index_path} lists no language_model tensors; use a checkpoint in Kimi K3's format.")
    shard_of_layer: dict[str, str] = {}
    for tensor, shard in weight_map.items():
        layer, is_expert, _ = tensor.partition(".block_sparse_moe.experts.")
        if is_expert and shard_of_layer.setdefault(layer, shard) != shard:
            raise unsupported_layout(f"{index_path} spreads the experts of {layer!a:.60} over several shards")
    return names


def shards_under(index_path: Path, prefixes: Iterable[str]) -> dict[str, str]:
    """The shard of each tensor whose name has one of the prefixes, in an index that `text_shards` has accepted.

    The index is searched and not parsed, since parsing K3's takes seconds and memory that a running model may lack.
    """
    patterns = [rb'"(%s[^"]{1,200})"\s*:\s*"([^"]{1,300})"' % re.escape(prefix.encode()) for prefix in prefixes]
    try:
        with open(index_path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            pairs = [pair for pattern in patterns for pair in re.findall(pattern, text)]
    except (OSError, ValueError):
        raise DeltafinError(f"Cannot read {index_path}; {REFETCH}.") from None
    found = {tensor.decode("latin-1"): shard.decode("latin-1") for tensor, shard in pairs}
    _require_plain_names(index_path, found.values())
    return found


def _require_plain_names(index_path: Path, names: Iterable[str]) -> None:
    for name in names:
        if not _SHARD_NAME.fullmatch(name):
            raise DeltafinError(f"{index_path} names the shard {name!r:.80}, which is no plain file name; {REFETCH}.")


def unsupported_layout(finding: str) -> DeltafinError:
    return DeltafinError(
        f"{finding}, and that layout is not supported; use the shards as they were released, "
        "or save them again with an index and one shard for each layer."
    )


def header_length(first_bytes: bytes, file_size: int, shard: object) -> int:
    """The length of the JSON that follows a shard's first LENGTH_BYTES."""
    length = int.from_bytes(first_bytes, "little")
    if len(first_bytes) < LENGTH_BYTES or not 2 <= length <= min(MAX_HEADER_BYTES, file_size - LENGTH_BYTES):
        raise CutShort(f"{shard} is cut short or damaged (its header does not fit in it); {REFETCH}.")
    return length


def map_shard(config: ModelConfig, name: str, header_json: bytes, file_size: int) -> ShardMap:
    header = Header(name, header_json, file_size)
    tensors = {}
    for spec in layout.spine_specs(config):
        if spec.name in header.entries:
            dtypes = ("BF16", "F32") if spec.role is layout.Role.VECTOR else ("BF16",)
            tensors[spec.name] = header.place(spec.name, dtypes, spec.shape, padded=spec.key.endswith("A_log"))
    experts = {
        layer: header.expert_offsets(config, layer)
        for layer in config.moe_layers
        if f"{layout.expert_prefix(layer, 0)}w1.weight_packed" in header.entries
    }
    return ShardMap(name, file_size, header.data_offset, tensors, experts)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[int, bytes, int]]:
    """A safetensors file's descriptor, the JSON of its header, and its size."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            yield file.fileno(), file.read(header_length(file.read(LENGTH_BYTES), size, path)), size
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); {REFETCH}.") from None


def read_header(path: Path) -> "Header":
    with opened(path) as (_, header_json, size):
        return Header(str(path), header_json, size)


def check_complete(config: ModelConfig, shards: list[ShardMap], origin: object) -> None:
    """Refuse a checkpoint whose shards, together, lack something that the config implies."""
    tensors = {name for shard in shards for name in shard.tensors}
    layers = {layer for shard in shards for layer in shard.experts}
    missing = [spec.name for spec in layout.spine_specs(config) if spec.name not in tensors]
    missing += [f"{layout.expert_prefix(n, 0)}w1.weight_packed" for n in config.moe_layers if n not in layers]
    if missing:
        raise DeltafinError(
            f"{origin} has no tensor {missing[0]}; use a whole checkpoint in Kimi K3's format, "
            "with a bf16 spine and MXFP4 experts."
        )


class Header:
    """The header of any safetensors file, checked against the file's size."""

    def __init__(self, shard: str, header_json: bytes, file_size: int) -> None:
        entries = parse_json_object(header_json, f"The header of {shard}", REFETCH)
        self.shard = shard
        self.entries = {name: entry for name, entry in entries.items() if name != "__metadata__"}
        self.data_offset = LENGTH_BYTES + len(header_json)
        size = self._file_size()
        if file_size < size:
            raise CutShort(f"{shard} is cut short ({file_size:,} bytes, not {size:,}); {REFETCH}.")
        if file_size > size:
            raise DeltafinError(f"{shard} is too long ({file_size:,} bytes, not {size:,}); {REFETCH}.")

    def tensors(self, specs: Iterable[layout.TensorSpec], path: Path) -> list[StoredTensor]:
        """Those of `specs` that are here, as they lie in the file at `path`."""
        here = [spec for spec in specs if spec.name in self.entries]
        return [StoredTensor.at(s, path, self.place(s.name, (s.format.value,), s.shape)[1]) for s in here]

    def _file_size(self) -> int:
        """Where the last tensor ends, having checked that the tensors tile the data as the format demands."""
        end = 0
        for start, stop, name in sorted((*self._offsets(name), name) for name in self.entries):
            if start != end:
                raise self._damaged(f"{name!r:.120} does not start where the tensor before it ends")
            end = stop
        return self.data_offset + end

    def place(
        self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], padded: bool = False
    ) -> tuple[str, int]:
        if name not in self.entries:
            raise self._damaged(f"it lacks {name}")
        dtype, found = self.entries[name].get("dtype"), self.entries[name].get("shape")
        if dtype not in dtypes:
            raise DeltafinError(
                f"{name} in {self.shard} has dtype {dtype!r:.20}, but Deltafin needs {' or '.join(dtypes)}; "
                "use a checkpoint in Kimi K3's released format."
            )
        if padded and isinstance(found, list) and len(found) == 1 and type(found[0]) is int and found[0] > shape[0]:
            shape = (found[0],)
        if found != list(shape):
            raise DeltafinError(
                f"{name} in {self.shard} has shape {found!r:.60}, but config.json implies {list(shape)}; "
                "take both files from the same checkpoint."
            )
        start, stop = self._offsets(name)
        if stop - start != math.prod(shape) * _ITEM_BYTES[dtype]:
            raise self._damaged(f"the length of {name} does not match its shape")
        return dtype, self.data_offset + start

    def expert_offsets(self, config: ModelConfig, layer: int) -> list[int]:
        parts = [
            (f"{matrix.key}.weight_{part}", (matrix.rows, row_bytes), offset)
            for matrix in layout.released_expert_format(config).matrices
            for part, row_bytes, offset in (
                ("packed", matrix.format.row_bytes(matrix.columns), matrix.offset),
                ("scale", matrix.format.scale_bytes(matrix.columns), matrix.scale_offset),
            )
        ]
        offsets = []
        for expert in range(config.experts_in(layer)):
            prefix = layout.expert_prefix(layer, expert)
            starts = {self.place(prefix + key, ("U8",), shape)[1] - offset for key, shape, offset in parts}
            if len(starts) != 1:
                raise unsupported_layout(f"{prefix}* in {self.shard} is not one run of bytes")
            offsets.append(starts.pop())
        return offsets

    def _offsets(self, name: str) -> tuple[int, int]:
        entry = self.entries[name]
        match entry.get("data_offsets") if isinstance(entry, dict) else None:
            case [int(start), int(stop)] if 0 <= start <= stop < 1 << 60:
                return start, stop
        raise self._damaged(f"{name!r:.120} has no valid offsets")

    def _damaged(self, cause: str) -> DeltafinError:
        return DeltafinError(f"The header of {self.shard} is damaged ({cause:.300}); {REFETCH}.")
