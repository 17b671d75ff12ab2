"""Metal memory for weights, cut from slabs that hold nothing else.

torch packs buffers under 512 MiB into heaps of 1 GiB, and frees only an empty heap. Left to torch, weights would share
their heaps with a sequence's state, and dropping them would free nothing. A slab is large enough to get a heap of its
own, so it goes back to the system with its last buffer. The place of a dropped buffer is never handed out again,
because views of it may remain. Instead the budget watches `stranded_bytes`, and drops every weight if that grows.
"""

import math
import weakref

import torch
from torch import Tensor

from deltafin import host

SLAB_BYTES = 512 << 20  # at least
SMALL_BYTES = 1 << 20  # torch keeps buffers up to this size apart, in small heaps


class _Slab:
    def __init__(self, storage: torch.UntypedStorage, kind: object) -> None:
        self.storage = weakref.ref(storage)  # only its buffers keep it alive
        self.kind = kind
        self.free_bytes = storage.nbytes()
        self.buffers: list[tuple[weakref.ref[Tensor], int]] = []  # with their sizes


class Slabs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slabs: list[_Slab] = []

    def take(self, nbytes: int, kind: object) -> Tensor:
        """uint8 memory. Only buffers of one `kind` share a slab, so give one to those that are dropped together."""
        if nbytes <= SMALL_BYTES:
            return self._empty(nbytes)
        size = math.ceil(nbytes / host.ALIGNMENT) * host.ALIGNMENT
        slab, storage = self._with_room(size, kind)
        buffer = self._empty(0).set_(storage, storage.nbytes() - slab.free_bytes, (nbytes,), (1,))
        slab.free_bytes -= size
        slab.buffers.append((weakref.ref(buffer), size))
        return buffer

    def stranded_bytes(self) -> int:
        """The dropped buffers of slabs that are still in use."""
        in_use = (slab for slab in self._slabs if slab.storage() is not None)
        return sum(size for slab in in_use for buffer, size in slab.buffers if buffer() is None)

    def _with_room(self, size: int, kind: object) -> tuple[_Slab, torch.UntypedStorage]:
        self._slabs = [slab for slab in self._slabs if slab.storage() is not None]
        for slab in self._slabs:
            if slab.kind == kind and slab.free_bytes >= size and (storage := slab.storage()) is not None:
                return slab, storage
        storage = self._empty(math.ceil(SLAB_BYTES / size) * size).untyped_storage()  # equal buffers leave no gap
        self._slabs.append(_Slab(storage, kind))
        return self._slabs[-1], storage

    def _empty(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)
