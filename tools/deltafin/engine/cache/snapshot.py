"""A sequence's state at one moment, which it or a later request can continue from; and that state's file.

The file is LENGTH-START-DONE-PROMPT-IDENTITY.state: the first START tokens have been through every layer, and the rest
through DONE layers. It has a preamble and then these parts, each followed by its CRC32C. Nothing in it is executed.

    header         JSON: identity, length, start, done, pictures and, if unfinished, blocks and marks
    prompt         int32 `Prompt.data`. The other arrays are fp32, and all are little-endian.
    a KDA layer    the matrix [heads, value, key], then the filters' inputs [3, width - 1, channels]
    an MLA layer   the latents [tokens, kv_rank + rope_dim]; in K3.1 each row ends with its index key
    if finished    the last token's logits
    if unfinished  the residual stream, [length - start, hidden] and [length - start, blocks, hidden]; then, for each
                   length in marks, each finished KDA layer's state after that many tokens

A `.pass` file was only scoring a text, and has no layers. Version 2 has no pictures, and version 1 also lacks `.pass`
files and index keys.

What the model drafter knows of the text lies in a *side file* of the same make, whose header names its arrays: the
latents.P and taps.P from position P on, and pass.L for layer L of an unfinished pass. No logit depends on that, so it
is no part of the state's identity, and losing it costs only drafts.
"""

import functools
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deltafin.drafter.session import Session
from deltafin.engine.request import ID, RECORD_BYTES, Prompt
from deltafin.engine.sequence import PrefillPosition
from deltafin.model.binding import Stream
from deltafin.model.model import Model
from deltafin.model.state import KdaState, LayerState, MlaState, tensors_of, trimmed


class FileKind(NamedTuple):
    magic: bytes
    version: int
    most_header_bytes: int


STATE_FILE = FileKind(b"DFSTATE\n", version=3, most_header_bytes=1 << 16)
SIDE_FILE = FileKind(b"DFDRAFT\n", version=1, most_header_bytes=1 << 22)
SIDE_SUFFIX = ".draft"  # after the whole name of the state's file
_PREAMBLE = struct.Struct("<8sII")  # magic, version, the header's length
_NAME = re.compile(r"([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,4})-([0-9a-f]{32})-([0-9a-f]{32})\.(state|pass)")
_IN_PASS = "pass."  # and a layer: in a side file, the name of that layer's taps in an unfinished pass


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One that lies between two passes has `logits`. One inside a pass has a `stream`, `inner` and `taps` instead.

    `inner` has, by their lengths, the finished layers of the snapshots that the pass is taking on its way.
    """

    prompt: Prompt  # of `position.end` tokens
    position: PrefillPosition
    layers: tuple[LayerState, ...]
    logits: np.ndarray | None = None  # of the last token
    stream: Stream | None = None  # the pass's rows, after the layers that are done
    inner: Mapping[int, tuple[LayerState, ...]] = field(default_factory=dict)
    taps: Mapping[int, np.ndarray] = field(default_factory=dict)  # for the drafter, by layer: [rows, hidden] in RAM
    session: Session | None = None  # the drafter's, in a snapshot that is saved. A running sequence has its own.
    scores: np.ndarray | None = None  # a `score_table` of every token but the first, if they were scored. In no file.

    def trimmed(self) -> "Snapshot":
        """The same without room to grow, which makes it safe to share with other sequences."""
        return replace(self, layers=tuple(map(trimmed, self.layers)))

    def tensors(self) -> Iterator[Tensor]:
        """The model's, in the order of its file."""
        for state in () if self.position.stateless else self.layers:
            yield from tensors_of(state)
        yield from self.stream or ()
        for state in itertools.chain(*self.inner.values()):
            if isinstance(state, KdaState):  # an inner snapshot's latents are the start of the pass's own
                yield from tensors_of(state)

    def memory(self) -> list[Tensor]:
        """All that it keeps alive."""
        arrays = [*(self.session.buffers() if self.session else ()), *self.taps.values(), self.scores]
        return [*self.tensors(), *(torch.from_numpy(array) for array in arrays if array is not None)]


class SnapshotName(NamedTuple):
    """A file's name says what it holds, so a search opens only the best match."""

    position: PrefillPosition
    key: str  # the prompt's
    identity: str

    def __str__(self) -> str:
        at, suffix = self.position, "pass" if self.position.stateless else "state"
        return f"{at.end}-{at.computed_tokens}-{at.layers_done}-{self.key}-{self.identity}.{suffix}"

    @classmethod
    def parse(cls, name: str) -> "SnapshotName | None":
        if not (parts := _NAME.fullmatch(name)):
            return None
        position = PrefillPosition(int(parts[1]), int(parts[2]), int(parts[3]), stateless=parts[6] == "pass")
        parsed = cls(position, parts[4], parts[5])
        return parsed if str(parsed) == name else None  # a leading zero would make it the name of another file


class NewerFormat(ValueError):
    """Written by a later release, which may still want it."""


class Encoded(NamedTuple):
    """A file that is ready to be written, on any thread. On the CPU its arrays are the snapshot's own memory."""

    kind: FileKind
    arrays: list[np.ndarray]  # the first is the header
    crc32c: Callable[[Any], int]

    @property
    def nbytes(self) -> int:
        return _PREAMBLE.size + sum(array.nbytes + 4 for array in self.arrays)

    def write(self, file: IO[bytes]) -> None:
        file.write(_PREAMBLE.pack(self.kind.magic, self.kind.version, self.arrays[0].nbytes))
        for array in self.arrays:
            data = array.reshape(-1).view(np.uint8)
            file.write(data.data)
            file.write(self.crc32c(data).to_bytes(4, "little"))


class SnapshotCodec:
    """Turns one model's snapshots into files and back, on the model's thread.

    The readers raise ValueError, with the cause, for a file that holds anything but what its name promised.
    """

    def __init__(self, model: Model, crc32c: Callable[[Any], int]) -> None:
        self._model = model
        self._crc32c = crc32c

    def encode(self, snapshot: Snapshot, name: SnapshotName) -> Encoded:
        header = _header(name) | {"pictures": len(snapshot.prompt.pictures)}
        if snapshot.stream is not None:
            header |= {"marks": list(snapshot.inner), "blocks": snapshot.stream[1].shape[1]}
        to_host = self._model.backend.to_host
        tensors = self._model.retry_on_gpu_abort(lambda: [to_host(t).contiguous().numpy() for t in snapshot.tensors()])
        logits = [] if snapshot.logits is None else [snapshot.logits]
        return self._encoded(STATE_FILE, header, [np.frombuffer(snapshot.prompt.data, ID), *tensors, *logits])

    def encode_side(self, snapshot: Snapshot, name: SnapshotName, drafter: str) -> Encoded | None:
        """None if the drafter knows nothing of this text."""
        arrays = snapshot.session.arrays() if snapshot.session else {}
        arrays |= {f"{_IN_PASS}{layer}": taps for layer, taps in snapshot.taps.items()}
        header = {"state": str(name), "drafter": drafter, "arrays": {key: array.shape for key, array in arrays.items()}}
        return self._encoded(SIDE_FILE, header, list(arrays.values())) if arrays else None

    def read(self, file: IO[bytes], name: SnapshotName, prompt: Prompt, most_inner: int) -> Snapshot:
        """Of an unfinished pass's inner snapshots, only the first `most_inner` are read."""
        header, at, config = self._read_header(file, STATE_FILE), name.position, self._model.config
        if not _header(name).items() <= header.items():
            raise ValueError("it belongs to other weights or settings")
        if self._fill(file, np.empty(len(prompt.data), np.uint8)).tobytes() != prompt.data:
            raise ValueError("it belongs to another text")
        layers, read_layer = self._model.empty_states, functools.partial(self._read_layer, file)
        if not at.stateless:
            lengths = [at.end if layer < at.layers_done else at.computed_tokens for layer in range(config.layers)]
            layers = tuple(map(read_layer, range(config.layers), lengths))
        if at.finished:
            return Snapshot(prompt, at, layers, self._fill(file, np.empty(config.vocab_size, np.float32)))
        hidden = self._read_tensor(file, at.rows, config.hidden_size)
        blocks = self._read_tensor(file, at.rows, header["blocks"], config.hidden_size)

        def inside(length: int, layer: int) -> LayerState:
            whole = layers[layer]
            return trimmed(MlaState(whole.buffer, length)) if isinstance(whole, MlaState) else read_layer(layer, length)

        inner = {n: tuple(inside(n, layer) for layer in range(at.layers_done)) for n in header["marks"][:most_inner]}
        return Snapshot(prompt, at, layers, stream=(hidden, blocks), inner=inner)

    def read_side(self, file: IO[bytes], snapshot: Snapshot, name: SnapshotName, drafter: str) -> Snapshot:
        """The snapshot with what its side file adds to it."""
        header = self._read_header(file, SIDE_FILE)
        if header.get("state") != str(name):
            raise ValueError("it belongs to another state")
        if header.get("drafter") != drafter:
            raise ValueError("it belongs to another drafter")
        if 4 * sum(map(math.prod, header["arrays"].values())) > os.fstat(file.fileno()).st_size:
            raise ValueError("it is cut short")
        arrays = {key: self._fill(file, np.empty(shape, np.float32)) for key, shape in header["arrays"].items()}
        taps = {int(key.removeprefix(_IN_PASS)): arrays.pop(key) for key in list(arrays) if key.startswith(_IN_PASS)}
        return replace(snapshot, session=Session.from_arrays(arrays), taps=taps)

    def _encoded(self, kind: FileKind, header: dict[str, Any], arrays: list[np.ndarray]) -> Encoded:
        return Encoded(kind, [np.frombuffer(json.dumps(header).encode(), np.uint8), *arrays], self._crc32c)

    def _read_header(self, file: IO[bytes], kind: FileKind) -> dict[str, Any]:
        magic, version, header_bytes = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size, b"\0"))
        if magic != kind.magic or version < 1 or header_bytes > kind.most_header_bytes:
            raise ValueError("it is not a saved state")
        if version > kind.version:
            raise NewerFormat("a newer Deltafin wrote it")
        header = json.loads(self._fill(file, np.empty(header_bytes, np.uint8)).tobytes())
        if not isinstance(header, dict):
            raise ValueError("it is not a saved state")
        return header

    def _read_layer(self, file: IO[bytes], layer: int, length: int) -> LayerState:
        c, memory = self._model.config, self._model.memory
        if layer in c.mla_layers:
            return MlaState(self._read_into(file, memory.latents(length)), length)
        matrix = self._read_into(file, memory.matrix())
        return KdaState(matrix, self._read_tensor(file, 3, c.conv_width - 1, c.kda_heads * c.kda_dim))

    def _read_tensor(self, file: IO[bytes], *shape: int) -> Tensor:
        return self._read_into(file, torch.empty(shape, device=self._model.backend.device))

    def _read_into(self, file: IO[bytes], tensor: Tensor) -> Tensor:
        """The next array, in `tensor` on the CPU, and otherwise in another like it."""
        if tensor.device.type != "cpu":
            return self._model.backend.to_device(torch.from_numpy(self._fill(file, np.empty(tensor.shape, np.float32))))
        self._fill(file, tensor.numpy())
        return tensor

    def _fill(self, file: Any, array: np.ndarray) -> np.ndarray:
        data = array.reshape(-1).view(np.uint8)
        if file.readinto(data.data) != data.nbytes or len(checksum := file.read(4)) != 4:
            raise ValueError("it is cut short")
        if self._crc32c(data) != int.from_bytes(checksum, "little"):
            raise ValueError("it is damaged")
        return array


def peek_prompt(path: Path, tokens: int) -> bytes:
    """The `Prompt.data` in a snapshot's file, unchecked, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            header_bytes = _PREAMBLE.unpack(file.read(_PREAMBLE.size))[2]
            pictures = json.loads(file.read(min(header_bytes, STATE_FILE.most_header_bytes))).get("pictures", 0)
            file.read(4)
            return file.read(tokens * ID.itemsize + min(max(0, pictures), tokens) * RECORD_BYTES)
    except (OSError, struct.error, ValueError, TypeError, AttributeError):
        return b""


def _header(name: SnapshotName) -> dict[str, Any]:
    at = name.position
    return {"identity": name.identity, "length": at.end, "start": at.computed_tokens, "done": at.layers_done}
