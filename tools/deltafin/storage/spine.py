"""The spine: its matrices, each multiplied where it lies; its vectors and embedding rows; and its blocks' encoding.

A matrix is pinned in memory, or passes block by block through a ring of buffers, which reads ahead in the order of
use. It is pinned by keeping its blocks as they pass through, so pinning costs no read of its own. A pinned tensor is
one matrix, unless it is packed: each packed block is a matrix of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.weights import Block, StoredTensor
from deltafin.kernels.backend import Backend, Matrix
from deltafin.kernels.native import Library
from deltafin.storage.drive import Drive, Priority, Read, Reader, Slots, window_bytes
from deltafin.storage.plan import MemoryPlan

if TYPE_CHECKING:  # setup encodes blocks without torch
    from torch import Tensor


class Matrices(ABC):
    """What the spine and the drafter have in common. Each has a ring of its own, and says how that reads ahead."""

    def __init__(self, drive: Drive, backend: Backend, tensors: Iterable[StoredTensor]) -> None:
        self._drive = drive
        self._backend = backend
        self.slots = Slots(backend, window_bytes(max(tensor.longest_block for tensor in tensors)))
        self._ring: deque[tuple[int, Read]] = deque()  # each with its block's index in the order of use
        self._to_pin: set[StoredTensor] = set()
        self._to_host: set[StoredTensor] = set()
        self._pinned: dict[StoredTensor, list[tuple[int, Matrix]]] = {}  # each matrix with its first row
        self._in_host: dict[StoredTensor, np.ndarray] = {}  # for a device with memory of its own: the second tier
        self._filling: StoredTensor | None = None  # the one that is being pinned now
        self._unconfirmed: list[StoredTensor] = []  # pinned by copies that the device may have lost

    def pin(self, on_device: Iterable[StoredTensor], in_host: Iterable[StoredTensor] = ()) -> None:
        """These stay in memory from their next use on. Any others are freed at once."""
        self._to_pin, self._to_host = set(on_device), set(in_host)
        self._pinned = {t: held for t, held in self._pinned.items() if t in self._to_pin}
        self._in_host = {t: held for t, held in self._in_host.items() if t in self._to_host}

    def is_pinned(self, tensor: StoredTensor) -> bool:
        return tensor in self._pinned

    def holds(self, tensor: StoredTensor) -> bool:
        """Whether using it reads nothing from the drive."""
        return tensor in self._pinned or tensor in self._in_host

    def confirm_pins(self) -> None:
        self._unconfirmed.clear()

    def drop_unconfirmed_pins(self) -> None:
        while self._unconfirmed:
            self._pinned.pop(self._unconfirmed.pop(), None)

    def matmul(self, x: Tensor, tensor: StoredTensor) -> Tensor:
        """x [..., tokens, columns] -> [..., tokens, rows]"""
        with self._drive.meter("spine matmuls"):
            if (pinned := self._pinned.get(tensor)) is not None and len(pinned) == 1:
                return self._backend.linear(x, pinned[0][1])
            rows = x.flatten(0, -2)
            out = self._backend.empty(rows.shape[0], tensor.spec.shape[0])
            for first_row, matrix in self.blocks(tensor):
                self._backend.matmul(rows, matrix, out[:, first_row : first_row + matrix.rows])
            return out.view(*x.shape[:-1], out.shape[1])

    def blocks(self, tensor: StoredTensor) -> Iterator[tuple[int, Matrix]]:
        """Each block's first row and its rows, which are valid until the next is asked for.

        Run it to its end, since that is what pins the tensor and moves the ring on. After an error, call `reset`.
        """
        if tensor in self._pinned:
            yield from self._pinned[tensor]
        elif tensor in self._in_host:
            for block in tensor.blocks:
                rows = self._backend.upload(self._in_host[tensor][_bytes_of(tensor, block)])
                yield block.first_row, _matrix(block, rows)
        else:
            yield from self._stream(tensor)

    def reset(self) -> None:
        """Forget what was read ahead, and any error that came with it."""
        while self._ring:
            self._release_first()
        self._filling = None

    def _set_order(self, tensors: Iterable[StoredTensor]) -> None:
        """The order of use, while the ring is empty."""
        self._order = [(tensor, block) for tensor in tensors for block in tensor.blocks]
        self._first_index = {tensor: n for n, (tensor, block) in enumerate(self._order) if block.first_row == 0}
        self._next_index = 0  # of the block after the last that was started

    def _stream(self, tensor: StoredTensor) -> Iterator[tuple[int, Matrix]]:
        on_device = self._backend.device_buffer(tensor.nbytes) if tensor in self._to_pin else None
        in_host = self._backend.host_buffer(tensor.nbytes) if tensor in self._to_host else None
        self._filling = None if on_device is None and in_host is None else tensor
        for index, block in enumerate(tensor.blocks, self._first_index[tensor]):
            data = self._wait_for(index)
            rows = self._backend.upload(data)
            if on_device is not None:
                on_device[_bytes_of(tensor, block)].copy_(rows)
            if in_host is not None:
                in_host[_bytes_of(tensor, block)] = data
            yield block.first_row, _matrix(block, rows)
            self._release_first()
            self._read_ahead(index)
        if on_device is not None:
            self._pinned[tensor] = _pinned_matrices(tensor, on_device)
            self._unconfirmed.append(tensor)
        if in_host is not None:
            self._in_host[tensor] = in_host
        self._filling = None

    def _wait_for(self, index: int) -> np.ndarray:
        """Leaves that block's read at the front of the ring."""
        with self._drive.meter("waiting for spine"):
            while self._ring and self._ring[0][0] != index:
                self._release_first()
            if not self._ring:
                self._start(index)
                self._read_ahead(index)
            _, read = self._ring[0]
            self._drive.wait_any([read])
            return read.future.result()

    def _start(self, index: int) -> None:
        self._ring.append((index, self._read(*self._order[index])))
        self._next_index = index + 1

    def _release_first(self) -> None:
        self._ring.popleft()[1].release()

    @abstractmethod
    def _read(self, tensor: StoredTensor, block: Block) -> Read:
        """Start to read a block into one of the `slots`."""

    @abstractmethod
    def _read_ahead(self, current: int) -> None:
        """Fill the free slots with the blocks that follow the one with this index."""


class Spine(Matrices):
    """With `preload` its ring reads on into the next layer, and from the head into the next token's first layer."""

    def __init__(self, drive: Drive, backend: Backend, preload: bool) -> None:
        self._preload = preload
        self.matrices = [
            {t.spec.key: t for t in drive.weights.tensors(unit) if t.spec.role is not Role.VECTOR}
            for unit in range(layout.head_unit(drive.weights.config) + 1)
        ]
        self._unit = {tensor: unit for unit, tensors in enumerate(self.matrices) for tensor in tensors.values()}
        super().__init__(drive, backend, self._unit)
        self._set_order(self._unit)

    def resize(self, plan: MemoryPlan) -> None:
        """Call between layers."""
        self._backend.finish_reading()
        self.slots.resize(plan.ring_slots)
        start = self._tensors_of([plan.pinned_start.unit])[: plan.pinned_start.matrices]
        self.pin(self._tensors_of(plan.pinned_units) + start, self._tensors_of(plan.host_units))

    def _tensors_of(self, units: Iterable[int]) -> list[StoredTensor]:
        return [tensor for unit in units for tensor in self.matrices[unit].values()]

    def _read(self, tensor: StoredTensor, block: Block) -> Read:
        return self._drive.read(block.span, self.slots, Priority.SPINE)

    def _read_ahead(self, current: int) -> None:
        """It stops short of a whole lap."""
        current_unit = self._unit[self._order[current][0]]
        while self.slots.available and (index := self._next_index % len(self._order)) != current:
            tensor = self._order[index][0]
            if not self._preload and self._unit[tensor] != current_unit:
                break
            pinned_by_then = tensor is self._filling and index < current
            if pinned_by_then or self.holds(tensor):
                self._next_index = index + 1
            else:
                self._start(index)


def read_vectors(reader: Reader, tensors: Iterable[StoredTensor]) -> dict[StoredTensor, np.ndarray]:
    """Those of the tensors that are small vectors, as fp32."""
    vectors = [tensor for tensor in tensors if tensor.spec.role is Role.VECTOR]
    buffer = host.aligned_buffer(window_bytes(max(tensor.nbytes for tensor in vectors)))
    return {t: _widen(reader.read(t.block(0).span, buffer), t.format).reshape(t.spec.shape) for t in vectors}


class Embedding:
    """A table whose rows are read from the drive when they are asked for. K3's is as large as two layers."""

    def __init__(self, table: StoredTensor, reader: Reader, library: Library) -> None:
        self._table = table
        self._reader = reader
        self._library = library
        self._buffer = host.aligned_buffer(window_bytes(table.longest_block))

    def rows(self, token_ids: Sequence[int]) -> np.ndarray:
        """fp32 [tokens, columns]"""
        table = self._table
        block_of, row_of = np.divmod(np.asarray(token_ids), table.block_rows)
        out = np.empty((len(token_ids), table.spec.shape[1]), np.float32)
        for index in set(block_of.tolist()):
            block = table.blocks[index]
            data = decode_block(self._library, block, self._reader.read(block.span, self._buffer))
            out[block_of == index] = _widen(data.reshape(block.rows, -1)[row_of[block_of == index]], table.spec.format)
        return out


def encode_block(library: Library, stored_as: Format, released: Any, rows: int) -> np.ndarray:
    """The buffer `released`, which holds so many whole rows, as the flat bytes of a tensor in that format.

    A block that packing does not shrink stays as it is, and readers tell that from its length. Raises ValueError if
    a lossy format meets a weight that is not finite.
    """
    data = np.frombuffer(released, np.uint8)
    if stored_as in (Format.F32, Format.BF16):
        return data
    encoded = library.encode(stored_as, data.view(np.uint16).reshape(rows, -1))
    return data if stored_as is Format.PACKED and len(encoded) >= len(data) else encoded


def decode_block(library: Library, block: Block, stored: Any) -> np.ndarray:
    """The flat bytes as released, from the buffer `stored`, which holds a block of a lossless format."""
    data = np.frombuffer(stored, np.uint8)
    if block.format is not Format.PACKED:
        return data
    return library.unpack(data, block.rows, block.columns).ravel().view(np.uint8)


def _bytes_of(tensor: StoredTensor, block: Block) -> slice:
    start = block.span.offset - tensor.offset
    return slice(start, start + block.span.length)


def _matrix(block: Block, data: Tensor) -> Matrix:
    return Matrix(block.format, block.rows, block.columns, data)


def _pinned_matrices(tensor: StoredTensor, data: Tensor) -> list[tuple[int, Matrix]]:
    if tensor.format is Format.PACKED:
        return [(block.first_row, _matrix(block, data[_bytes_of(tensor, block)])) for block in tensor.blocks]
    return [(0, Matrix(tensor.format, tensor.spec.shape[0], tensor.columns, data))]


def _widen(data: np.ndarray, stored_as: Format) -> np.ndarray:
    if stored_as is Format.F32:
        return data.view(np.float32).copy()
    return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
