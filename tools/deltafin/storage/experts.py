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
from dataclasses import dataclass, field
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


@dataclass
class _LayerCache:
    slots: Slots  # of the size of this layer's experts
    view: Callable[[Tensor], Expert]
    is_two_bit: bool
    capacity: int = 0
    experts: dict[int, _Cached] = field(default_factory=dict)  # by number, the most valued first

    def evict(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (read := self.experts.pop(number).read) is not None:
                read.release()


class Experts:
    def __init__(self, drive: Drive, backend: Backend) -> None:
        weights = drive.weights
        self.reads = 0  # experts that a pass needed and did not find in memory
        self.bytes_read = 0  # of those
        self.unreadable: int | None = None  # the expert of this request whose read failed
        self._drive = drive
        self._backend = backend
        formats = {layer: weights.expert_format(layer) for layer in weights.config.moe_layers}
        self.slots = Slots(backend, ExpertSizes(weights.config, list(formats.values())).loading)
        self._slots_by_size = {nbytes: Slots(backend, nbytes) for nbytes in map(slot_bytes, formats.values())}
        self._slots_by_size[self.slots.slot_bytes] = self.slots
        self._caches = {
            layer: _LayerCache(self._slots_by_size[slot_bytes(each)], expert_viewer(each), each.is_two_bit)
            for layer, each in formats.items()
        }
        if any(each.is_two_bit for each in formats.values()):
            importlib.import_module("gguf")  # the kernels take their tables from it, so fail now if it is missing
        self._layer = -1  # the running one, which the rest is about
        self._needed: Sequence[int] = ()
        self._to_keep: list[int] = []  # what its cache will hold afterwards
        self._unstarted: deque[int] = deque()
        self._loading: dict[int, Read] = {}

    def resize(self, loading_slots: int, cache_slots: int) -> None:
        """Call between layers. The cache is split evenly, but no layer gets more slots than it has experts."""
        experts_in, left, in_ram = self._drive.weights.config.experts_in, cache_slots, self._backend.shares_host_memory
        layers = [layer for layer, cache in self._caches.items() if in_ram or not cache.is_two_bit]
        # What does not divide evenly goes to the first, and the plan has counted experts of the mean size.
        layers.sort(key=lambda layer: (experts_in(layer), self._caches[layer].slots.slot_bytes))
        limits = Counter({self.slots: loading_slots})
        for rank, layer in enumerate(layers):
            cache = self._caches[layer]
            cache.capacity = min(experts_in(layer), math.ceil(left / (len(layers) - rank)))
            left -= cache.capacity
            limits[cache.slots] += cache.capacity if in_ram else 0  # a card's copy needs no slot
            cache.evict(list(cache.experts)[cache.capacity :])
        for slots, limit in limits.items():
            slots.resize(limit)

    @property
    def lent(self) -> int:
        """The buffers that hold an expert, or are about to."""
        return sum(slots.lent for slots in self._slots_by_size.values())

    def holds_all(self, layer: int) -> bool:
        return len(self.cached(layer)) == self._drive.weights.config.experts_in(layer)

    def cached(self, layer: int) -> Collection[int]:
        return self._caches[layer].experts.keys()

    def prefetch(self, layer: int, guesses: Iterable[int]) -> None:
        """Read likely experts, likeliest first, behind every read that is needed. A guess is never downloaded."""
        cached = self._turn_to(layer).experts
        for number in guesses:
            if number in cached or number in self._loading or not self.slots.available:
                continue
            if (span := self._drive.weights.locate_expert(layer, number)) is not None:
                self._loading[number] = self._drive.read(span, self.slots, Priority.PREFETCH)

    def request(self, layer: int, recent: Sequence[int], tentative: Sequence[int]) -> None:
        """Start on the experts of this pass: `recent`, the last token's first, and `tentative`, which only a draft
        uses and so may not push others out of the cache."""
        cache = self._turn_to(layer)
        self.unreadable = None
        self._needed = [*recent, *tentative]
        needed = set(self._needed)
        self._to_keep = list(dict.fromkeys([*recent, *cache.experts, *tentative]))[: cache.capacity]
        cache.evict(cache.experts.keys() - needed - set(self._to_keep))
        for number in list(self._loading):
            if number in needed:
                self._drive.promote(self._loading[number])
            else:
                self._loading.pop(number).release()
        self._unstarted = deque(sorted(needed - cache.experts.keys() - self._loading.keys()))
        self._start_reads(cache)

    def ready(self) -> Iterator[tuple[int, Expert]]:
        """Each requested expert with its number, in the order of arrival. It is valid until the next is asked for.

        Run it to its end, since that is what fills the cache. After an error, call `reset`.
        """
        cache, to_keep = self._caches[self._layer], set(self._to_keep)
        backend = self._backend.cpu if cache.is_two_bit else self._backend
        for number in [number for number in self._needed if number in cache.experts]:
            yield number, cache.experts[number].expert
            if number not in to_keep:
                cache.evict([number])
                self._start_reads(cache)
        while self._loading:
            number = self._next_arrival()
            keeps_buffer = number in to_keep and self._backend.shares_host_memory
            if keeps_buffer and len((read := self._loading[number]).buffer) != cache.slots.slot_bytes:
                self._loading[number] = cache.slots.copy(read.future.result())  # a guess lands in a larger slot
                read.release()
            data = backend.upload(self._loading[number].future.result())
            expert = cache.view(data)
            self.reads += 1
            self.bytes_read += len(data)
            yield number, expert
            read = self._loading.pop(number)
            if number in to_keep:
                cache.experts[number] = _Cached(expert, read if keeps_buffer else None)
            if not keeps_buffer:
                read.release()
            self._start_reads(cache)
        cache.experts = {number: cache.experts[number] for number in self._to_keep}

    def reset(self) -> None:
        """Give up whatever is on its way."""
        self._unstarted.clear()
        while self._loading:
            self._loading.popitem()[1].release()

    def clear(self) -> None:
        for cache in self._caches.values():
            cache.evict(list(cache.experts))

    def _turn_to(self, layer: int) -> _LayerCache:
        if layer != self._layer:
            self.reset()
            self._layer = layer
        return self._caches[layer]

    def _start_reads(self, cache: _LayerCache) -> None:
        """As many as there are slots for, and one even if abandoned reads still hold every slot."""
        while self._unstarted and (self.slots.available or not self._loading):
            number = self._unstarted.popleft()
            lands_in_cache = cache.slots is not self.slots and cache.slots.available and number in self._to_keep
            slots = cache.slots if lands_in_cache else self.slots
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
