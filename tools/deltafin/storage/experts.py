"""The routed experts of the running layer: from a cache in memory, from the drive, or from the network.

A layer calls `request` as soon as its router has chosen, and goes through `ready()` when it can use them.
Each layer has a cache of its own, because one shared LRU would be flushed by every token.

The buffers for loading fit an expert of any layer. Where a layer's experts are smaller, its cache has buffers of their
own size. 2-bit experts run on the CPU beside any device, so a card with its own memory caches none of them.
"""

import importlib
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from deltafin.checkpoint import layout
from deltafin.kernels.backend import Backend, Matrix
from deltafin.storage.drive import Drive, FileGone, Priority, Read, Slots
from deltafin.storage.sizes import ExpertSizes, slot_bytes


class Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


def expert_viewer(stored_as: layout.ExpertFormat) -> Callable[[Tensor], Expert]:
    """A function that gives the matrices of an expert in that format, as views of its bytes."""
    matrices = stored_as.gate, stored_as.up, stored_as.down
    places = [((m.format, m.rows, m.columns), m.offset, m.scale_offset, m.end) for m in matrices]
    return lambda data: Expert._make(
        Matrix(*shape, data[start:scales], data[scales:end] if end > scales else None)
        for shape, start, scales, end in places
    )


class _Cached(NamedTuple):
    expert: Expert
    read: Read | None  # whose buffer the matrices are views of; None if the device has a copy of its own


class Experts:
    def __init__(self, drive: Drive, backend: Backend) -> None:
        config = drive.weights.config
        self.reads = 0  # experts that a pass needed and did not find in memory
        self.bytes_read = 0  # of those
        self.unreadable: int | None = None  # the expert of this request whose read failed
        self._drive = drive
        self._backend = backend
        formats = {layer: drive.weights.expert_format(layer) for layer in config.moe_layers}
        self.slots = Slots(backend, ExpertSizes(config, list(formats.values())).loading)
        by_size = {nbytes: Slots(backend, nbytes) for nbytes in map(slot_bytes, formats.values())}
        by_size[self.slots.slot_bytes] = self.slots
        self._cache_slots = {layer: by_size[slot_bytes(each)] for layer, each in formats.items()}
        self._on_cpu = {layer for layer, each in formats.items() if each.is_two_bit}
        if self._on_cpu:
            importlib.import_module("gguf")  # the kernels take their tables from it, so fail now if it is missing
        self._cached: dict[int, dict[int, _Cached]] = {layer: {} for layer in config.moe_layers}  # most valued first
        self._viewers = {layer: expert_viewer(each) for layer, each in formats.items()}
        self._capacity = dict.fromkeys(config.moe_layers, 0)
        self._layer = -1
        self._needed: Sequence[int] = ()
        self._to_keep: list[int] = []
        self._unstarted: deque[int] = deque()
        self._loading: dict[int, Read] = {}

    def resize(self, loading_slots: int, cache_slots: int) -> None:
        """Call between layers. The cache is split evenly, but no layer gets more slots than it has experts."""
        experts_in, left, in_ram = self._drive.weights.config.experts_in, cache_slots, self._backend.shares_host_memory
        layers = [layer for layer in self._cached if in_ram or layer not in self._on_cpu]
        # What does not divide evenly goes to the first, and the plan has counted experts of the mean size.
        layers.sort(key=lambda layer: (experts_in(layer), self._cache_slots[layer].slot_bytes))
        limits = Counter({self.slots: loading_slots})
        for rank, layer in enumerate(layers):
            self._capacity[layer] = min(experts_in(layer), math.ceil(left / (len(layers) - rank)))
            left -= self._capacity[layer]
            limits[self._cache_slots[layer]] += self._capacity[layer] * in_ram
            self._evict(layer, list(self._cached[layer])[self._capacity[layer] :])
        for slots, limit in limits.items():
            slots.resize(limit)

    @property
    def lent(self) -> int:
        """The buffers that hold an expert, or are about to."""
        return sum(slots.lent for slots in {self.slots, *self._cache_slots.values()})

    def holds_all(self, layer: int) -> bool:
        return len(self._cached[layer]) == self._drive.weights.config.experts_in(layer)

    def cached(self, layer: int) -> Collection[int]:
        return self._cached[layer].keys()

    def prefetch(self, layer: int, guesses: Iterable[int]) -> None:
        """Read likely experts, likeliest first, behind every read that is needed. A guess is never downloaded."""
        self._turn_to(layer)
        for number in guesses:
            if number in self._cached[layer] or number in self._loading or not self.slots.available:
                continue
            if (span := self._drive.weights.locate_expert(layer, number)) is not None:
                self._loading[number] = self._drive.read(span, self.slots, Priority.PREFETCH)

    def request(self, layer: int, recent: Sequence[int], tentative: Sequence[int]) -> None:
        """Start on the experts of this pass: `recent`, the last token's first, and `tentative`, which only a draft
        uses and so may not push others out of the cache."""
        self._turn_to(layer)
        cached = self._cached[layer]
        self.unreadable = None
        self._needed = [*recent, *tentative]
        needed = set(self._needed)
        self._to_keep = list(dict.fromkeys([*recent, *cached, *tentative]))[: self._capacity[layer]]
        self._evict(layer, cached.keys() - needed - set(self._to_keep))
        for number in list(self._loading):
            if number in needed:
                self._drive.promote(self._loading[number])
            else:
                self._loading.pop(number).release()
        self._unstarted = deque(sorted(needed - cached.keys() - self._loading.keys()))
        self._start_reads()

    def ready(self) -> Iterator[tuple[int, Expert]]:
        """Each requested expert with its number, in the order of arrival. It is valid until the next is asked for.

        Run it to its end, since that is what fills the cache. After an error, call `reset`.
        """
        cached, to_keep, slots = self._cached[self._layer], set(self._to_keep), self._cache_slots[self._layer]
        backend = self._backend.cpu if self._layer in self._on_cpu else self._backend
        for number in [number for number in self._needed if number in cached]:
            yield number, cached[number].expert
            if number not in to_keep:
                self._evict(self._layer, [number])
                self._start_reads()
        while self._loading:
            number = self._next_arrival()
            stays = number in to_keep and self._backend.shares_host_memory
            if stays and len((read := self._loading[number]).buffer) != slots.slot_bytes:  # as after a guess
                self._loading[number] = slots.copy(read.future.result())
                read.release()
            data = backend.upload(self._loading[number].future.result())
            expert = self._viewers[self._layer](data)
            self.reads += 1
            self.bytes_read += len(data)
            yield number, expert
            read = self._loading.pop(number)
            if number in to_keep:
                cached[number] = _Cached(expert, read if stays else None)
            if not stays:
                read.release()
            self._start_reads()
        self._cached[self._layer] = {number: cached[number] for number in self._to_keep}

    def reset(self) -> None:
        """Give up whatever is on its way."""
        self._unstarted.clear()
        while self._loading:
            self._loading.popitem()[1].release()

    def clear(self) -> None:
        for layer, cached in self._cached.items():
            self._evict(layer, list(cached))

    def _turn_to(self, layer: int) -> None:
        if layer != self._layer:
            self.reset()
            self._layer = layer

    def _start_reads(self) -> None:
        """As many as there are slots for, and one even if abandoned reads still hold every slot."""
        while self._unstarted and (self.slots.available or not self._loading):
            number, fitting = self._unstarted.popleft(), self._cache_slots[self._layer]
            slots = (
                fitting if fitting is not self.slots and fitting.available and number in self._to_keep else self.slots
            )
            if (span := self._drive.weights.locate_expert(self._layer, number)) is None:
                self._loading[number] = self._drive.download(self._layer, number, slots)
            else:
                self._loading[number] = self._drive.read(span, slots, Priority.EXPERT)

    def _next_arrival(self) -> int:
        with self._drive.meter("waiting for experts"):
            while True:
                self._drive.wait_any(self._loading.values())
                number = next(number for number, read in self._loading.items() if read.future.done())
                error = self._loading[number].future.exception()
                if not isinstance(error, FileGone):
                    self.unreadable = None if error is None else number
                    return number
                # Its file was evicted, or deleted by hand. The weights know whether it can be had again.
                self._loading.pop(number).release()
                self._loading[number] = self._drive.download(self._layer, number, self.slots)

    def _evict(self, layer: int, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (read := self._cached[layer].pop(number).read) is not None:
                read.release()
