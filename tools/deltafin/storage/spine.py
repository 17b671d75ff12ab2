"""The spine's matrices, each multiplied where it lies: pinned in memory, or block by block in a ring of buffers.

The ring reads ahead in the order of use, and runs on from the head into the next token's first layer. A layer is
pinned by keeping its blocks as they pass through, so pinning costs no read of its own. A pinned tensor is one
matrix, unless it is packed: each packed block is a matrix of its own.
"""

from collections import deque
from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import Format, Role
from deltafin.checkpoint.weights import Block, StoredTensor
from deltafin.kernels.backend import Backend, Matrix
from deltafin.storage.drive import Drive
from deltafin.storage.plan import MemoryPlan
from deltafin.storage.reader import window_bytes
from deltafin.storage.reads import Priority, Read
from deltafin.storage.slots import Slots


class Spine:
    def __init__(self, drive: Drive, backend: Backend, preload: bool) -> None:
        self._drive = drive
        self._backend = backend
        self._preload = preload
        self.matrices = [
            {t.spec.key: t for t in drive.weights.tensors(unit) if t.spec.role is not Role.VECTOR}
            for unit in range(layout.head_unit(drive.weights.config) + 1)
        ]
        self._unit = {tensor: unit for unit, tensors in enumerate(self.matrices) for tensor in tensors.values()}
        self._order = [(tensor, block) for tensor in self._unit for block in tensor.blocks]
        self._first_place = {tensor: n for n, (tensor, block) in enumerate(self._order) if block.first_row == 0}
        self.slots = Slots(backend, window_bytes(max(block.span.length for _, block in self._order)))
        self._ring: deque[tuple[int, Read]] = deque()  # each with its block's place in the order of use
        self._next_place = 0
        self._to_pin: set[StoredTensor] = set()
        self._to_host: set[StoredTensor] = set()
        self._pinned: dict[StoredTensor, list[tuple[int, Matrix]]] = {}  # each matrix with its first row
        self._in_host: dict[StoredTensor, np.ndarray] = {}  # for a device with memory of its own: the second tier
        self._filling: StoredTensor | None = None
        self._unconfirmed: list[StoredTensor] = []  # pinned by copies that the device may have lost

    def resize(self, plan: MemoryPlan) -> None:
        """Call between layers. What is no longer pinned is freed at once."""
        self._backend.finish_reading()
        self.slots.resize(plan.ring_slots)
        start = self._tensors_of([plan.pinned_start.unit])[: plan.pinned_start.matrices]
        self._to_pin = {*self._tensors_of(plan.pinned_units), *start}
        self._to_host = set(self._tensors_of(plan.host_units))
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
        """x [tokens, columns] -> [tokens, rows]"""
        with self._drive.meter("spine matmuls"):
            if (pinned := self._pinned.get(tensor)) is not None and len(pinned) == 1:
                return self._backend.matmul(x, pinned[0][1])
            out = x.new_empty(x.shape[0], tensor.spec.shape[0])
            self.for_each_block(tensor, lambda first, m: self._backend.matmul(x, m, out[:, first : first + m.rows]))
            return out

    def for_each_block(self, tensor: StoredTensor, use: Callable[[int, Matrix], object]) -> None:
        """Call `use` with each block's first row and its rows, which are valid only during the call."""
        if tensor in self._pinned:
            for first_row, matrix in self._pinned[tensor]:
                use(first_row, matrix)
        elif tensor in self._in_host:
            for block in tensor.blocks:
                rows = self._backend.upload(self._in_host[tensor][_bytes_of(tensor, block)])
                use(block.first_row, _matrix(block, rows))
        else:
            self._stream(tensor, use)

    def reset(self) -> None:
        """Forget what was read ahead, and any error that came with it."""
        while self._ring:
            self._release_first()
        self._filling = None

    def _tensors_of(self, units: Iterable[int]) -> list[StoredTensor]:
        return [tensor for unit in units for tensor in self.matrices[unit].values()]

    def _stream(self, tensor: StoredTensor, use: Callable[[int, Matrix], object]) -> None:
        on_device = self._backend.device_buffer(tensor.nbytes) if tensor in self._to_pin else None
        in_host = self._backend.host_buffer(tensor.nbytes) if tensor in self._to_host else None
        self._filling = None if on_device is None and in_host is None else tensor
        for place, block in enumerate(tensor.blocks, self._first_place[tensor]):
            data = self._wait_for(place)
            rows = self._backend.upload(data)
            if on_device is not None:
                on_device[_bytes_of(tensor, block)].copy_(rows)
            if in_host is not None:
                in_host[_bytes_of(tensor, block)] = data
            use(block.first_row, _matrix(block, rows))
            self._release_first()
            self._read_ahead(place)
        if on_device is not None:
            self._pinned[tensor] = _pinned_matrices(tensor, on_device)
            self._unconfirmed.append(tensor)
        if in_host is not None:
            self._in_host[tensor] = in_host
        self._filling = None

    def _wait_for(self, place: int) -> np.ndarray:
        """Leaves that block's read at the front of the ring."""
        with self._drive.meter("waiting for spine"):
            while self._ring and self._ring[0][0] != place:
                self._release_first()
            if not self._ring:
                self._start(place)
                self._read_ahead(place)
            _, read = self._ring[0]
            self._drive.wait_any([read])
            return read.future.result()

    def _read_ahead(self, current: int) -> None:
        """Fill the free slots with what follows `current`, stopping short of a whole lap."""
        current_unit = self._unit[self._order[current][0]]
        while self.slots.available and self._next_place != current:
            tensor = self._order[self._next_place][0]
            if not self._preload and self._unit[tensor] != current_unit:
                break
            kept_by_then = tensor is self._filling and self._next_place < current
            if kept_by_then or self.holds(tensor):
                self._next_place = (self._next_place + 1) % len(self._order)
            else:
                self._start(self._next_place)

    def _start(self, place: int) -> None:
        self._ring.append((place, self._drive.read(self._order[place][1].span, self.slots, Priority.SPINE)))
        self._next_place = (place + 1) % len(self._order)

    def _release_first(self) -> None:
        self._ring.popleft()[1].release()


def _bytes_of(tensor: StoredTensor, block: Block) -> slice:
    start = block.span.offset - tensor.offset
    return slice(start, start + block.span.length)


def _matrix(block: Block, data: Tensor) -> Matrix:
    return Matrix(block.format, block.rows, block.columns, data)


def _pinned_matrices(tensor: StoredTensor, data: Tensor) -> list[tuple[int, Matrix]]:
    if tensor.format is Format.PACKED:
        return [(block.first_row, _matrix(block, data[_bytes_of(tensor, block)])) for block in tensor.blocks]
    return [(0, Matrix(tensor.format, tensor.spec.shape[0], tensor.columns, data))]
