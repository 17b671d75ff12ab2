"""A snapshot on disk. `docs/formats.md` gives the layout.

It is a header of JSON and raw little-endian arrays, each followed by its CRC32C. Nothing in it is executed.
"""

import json
import struct
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from deltafin.engine.snapshot import Place, Snapshot, Unfinished
from deltafin.model.model import Model
from deltafin.model.state import KdaState, LayerState, MlaState, sealed

MAGIC = b"DFSTATE\n"
VERSION = 1
_PREAMBLE = struct.Struct("<8sII")  # magic, version, the header's length
_MAX_HEADER_BYTES = 1 << 16
Checksum = Callable[[Any], int]


class NewerFormat(ValueError):
    """Written by a later release, which may still want it."""


def encode(snapshot: Snapshot, identity: str) -> list[np.ndarray]:
    """The arrays to write, in order. On the CPU they are the snapshot's own memory. Call on the device's thread."""
    header = {"identity": identity, **vars(snapshot.place)}
    if snapshot.unfinished is not None:
        header |= {"marks": list(snapshot.unfinished.marks), "blocks": snapshot.unfinished.blocks.shape[1]}
    arrays = [np.frombuffer(json.dumps(header).encode(), np.uint8), np.array(snapshot.tokens, "<i4")]
    arrays += [tensor.contiguous().cpu().numpy() for tensor in snapshot.tensors()]
    return arrays if snapshot.logits is None else [*arrays, snapshot.logits]


def encoded_bytes(arrays: list[np.ndarray]) -> int:
    return _PREAMBLE.size + sum(array.nbytes + 4 for array in arrays)


def write(file: IO[bytes], arrays: list[np.ndarray], crc32c: Checksum) -> None:
    file.write(_PREAMBLE.pack(MAGIC, VERSION, arrays[0].nbytes))
    for array in arrays:
        data = array.reshape(-1).view(np.uint8)
        file.write(data.data)
        file.write(crc32c(data).to_bytes(4, "little"))


def read(
    file: IO[bytes], identity: str, tokens: tuple[int, ...], place: Place, model: Model, crc32c: Checksum
) -> Snapshot:
    """The snapshot that the file's name promised. Raises ValueError, with the cause, if it holds anything else."""
    preamble = file.read(_PREAMBLE.size)
    magic, version, header_bytes = _PREAMBLE.unpack(preamble.ljust(_PREAMBLE.size, b"\0"))
    if magic != MAGIC or version < 1 or header_bytes > _MAX_HEADER_BYTES:
        raise ValueError("it is not a saved state")
    if version > VERSION:
        raise NewerFormat("a newer Deltafin wrote it")
    source = _Source(file, model, crc32c)
    header = json.loads(source.fill(np.empty(header_bytes, np.uint8)).tobytes())
    if not isinstance(header, dict) or not ({"identity": identity} | vars(place)).items() <= header.items():
        raise ValueError("it belongs to other weights or settings")
    if tuple(source.fill(np.empty(place.length, "<i4")).tolist()) != tokens:
        raise ValueError("it belongs to another text")
    config = model.config
    layers = tuple(source.state(n, place.length if n < place.done else place.start) for n in range(config.layers))
    if place.finished:
        return Snapshot(tokens, place, layers, source.fill(np.empty(config.vocab_size, np.float32)))
    width = place.length - place.start
    hidden, blocks = source.new(width, config.hidden_size), source.new(width, header["blocks"], config.hidden_size)

    def at_mark(mark: int, layer: int) -> LayerState:
        whole = layers[layer]
        return sealed(MlaState(whole.buffer, mark)) if isinstance(whole, MlaState) else source.state(layer, mark)

    marks = {mark: tuple(at_mark(mark, layer) for layer in range(place.done)) for mark in header["marks"]}
    return Snapshot(tokens, place, layers, unfinished=Unfinished(hidden, blocks, marks))


class _Source:
    def __init__(self, file: IO[bytes], model: Model, crc32c: Checksum) -> None:
        self._file: Any = file
        self._model = model
        self._crc32c = crc32c

    def fill(self, array: np.ndarray) -> np.ndarray:
        data = array.reshape(-1).view(np.uint8)
        if self._file.readinto(data.data) != data.nbytes or len(checksum := self._file.read(4)) != 4:
            raise ValueError("it is cut short")
        if self._crc32c(data) != int.from_bytes(checksum, "little"):
            raise ValueError("it is damaged")
        return array

    def into(self, tensor: Tensor) -> Tensor:
        if tensor.device.type != "cpu":
            return tensor.copy_(torch.from_numpy(self.fill(np.empty(tensor.shape, np.float32))))
        self.fill(tensor.numpy())
        return tensor

    def new(self, *shape: int) -> Tensor:
        return self.into(torch.empty(shape, device=self._model.backend.device))

    def state(self, layer: int, length: int) -> LayerState:
        c, memory = self._model.config, self._model.memory
        if layer in c.mla_layers:
            return MlaState(self.into(memory.latents(length)), length)
        return KdaState(self.into(memory.matrix()), self.new(3, c.conv_width - 1, c.kda_heads * c.kda_dim))
