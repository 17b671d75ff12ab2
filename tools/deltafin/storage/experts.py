"""The routed experts of the running layer: from a cache in memory, from the drive, or from the network.

A layer calls `request` as soon as its router has chosen, and then takes each expert from `arrivals` as it lands.
Each layer has a cache of its own, because one shared LRU would be flushed by every token.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.layout import Format
from deltafin.kernels.backend import Backend, Matrix
from deltafin.storage.drive import Drive
from deltafin.storage.jobs import Job, JobQueue, Priority
from deltafin.storage.reader import FileGone, window_bytes
from deltafin.storage.slots import Slots

DOWNLOAD_THREADS = 16


@dataclass(frozen=True)
class Expert:
    gate: Matrix
    down: Matrix
    up: Matrix
    slot: np.ndarray | None  # the host buffer that the matrices are views of, if they are


@dataclass(frozen=True)
class _Load:
    job: Job
    slot: np.ndarray
    queue: JobQueue


class Experts:
    def __init__(self, drive: Drive, backend: Backend) -> None:
        config = drive.weights.config
        self.reads = 0  # experts that a pass needed and did not find in memory
        self._drive = drive
        self._backend = backend
        self._matrices = layout.expert_matrices(config)
        self._nbytes = layout.expert_bytes(config)
        self._slots = Slots(backend.host_buffer, window_bytes(self._nbytes))
        self._downloads = JobQueue(DOWNLOAD_THREADS, "deltafin-fetch", beside=drive.queue)
        self._cached: dict[int, dict[int, Expert]] = {layer: {} for layer in config.moe_layers}  # most valued first
        self._capacity = dict.fromkeys(config.moe_layers, 0)
        self._layer = -1
        self._needed: Sequence[int] = ()
        self._to_keep: list[int] = []
        self._unstarted: deque[int] = deque()
        self._loading: dict[int, _Load] = {}
        self._dropped: list[_Load] = []  # their slots may still be written

    def resize(self, loading_slots: int, cache_slots: int) -> None:
        """Call between layers. The cache is split evenly, but no layer gets more slots than it has experts."""
        experts_in, left = self._drive.weights.config.experts_in, cache_slots
        for rank, layer in enumerate(sorted(self._cached, key=experts_in)):
            self._capacity[layer] = min(experts_in(layer), math.ceil(left / (len(self._cached) - rank)))
            left -= self._capacity[layer]
            self._evict(layer, list(self._cached[layer])[self._capacity[layer] :])
        self._slots.resize(loading_slots + (cache_slots if self._backend.shares_host_memory else 0))

    def holds_all(self, layer: int) -> bool:
        return len(self._cached[layer]) == self._drive.weights.config.experts_in(layer)

    def prefetch(self, layer: int, guesses: Iterable[int]) -> None:
        """Read likely experts, likeliest first, while the drive is idle. A guess is never downloaded."""
        self._turn_to(layer)
        for expert in guesses:
            if expert in self._cached[layer] or expert in self._loading or not self._slots.available:
                continue
            if (span := self._drive.weights.locate_expert(layer, expert)) is not None:
                slot = self._slots.take()
                self._loading[expert] = _Load(self._drive.submit(span, slot, Priority.GUESS), slot, self._drive.queue)

    def request(self, layer: int, recent: Sequence[int], tentative: Sequence[int]) -> None:
        """Start on the experts of this pass: `recent`, the last token's first, and `tentative`, which only a draft
        uses and so may not push others out of the cache."""
        self._turn_to(layer)
        cached = self._cached[layer]
        self._needed = [*recent, *tentative]
        needed = set(self._needed)
        self._to_keep = list(dict.fromkeys([*recent, *cached, *tentative]))[: self._capacity[layer]]
        self._evict(layer, cached.keys() - needed - set(self._to_keep))
        for expert, guess in list(self._loading.items()):
            if expert in needed and guess.job.error is None:
                guess.queue.promote(guess.job)
            else:
                self._drop(expert)
        self._unstarted = deque(sorted(needed - cached.keys() - self._loading.keys()))
        self._start_loads()

    def arrivals(self) -> Iterator[tuple[int, Expert]]:
        """Every requested expert, once, in the order in which they are ready. Each is valid until the next."""
        cached, to_keep = self._cached[self._layer], set(self._to_keep)
        for number in [number for number in self._needed if number in cached]:
            yield number, cached[number]
            if number not in to_keep:
                self._evict(self._layer, [number])
                self._start_loads()
        while self._loading or self._unstarted:
            number = self._wait_for_any()
            load = self._loading[number]
            expert = self._view(load)
            self.reads += 1
            yield number, expert
            del self._loading[number]
            if number in to_keep:
                cached[number] = expert
            if number not in to_keep or expert.slot is None:
                self._release(load.slot)
            self._start_loads()
        self._cached[self._layer] = {number: cached[number] for number in self._to_keep}

    def reset(self) -> None:
        """Give up whatever is on its way."""
        self._unstarted.clear()
        for expert in list(self._loading):
            self._drop(expert)

    def close(self) -> None:
        self._downloads.close(wait=False)  # a silent socket must not hold up the exit

    def _turn_to(self, layer: int) -> None:
        if layer != self._layer:
            self.reset()
            self._layer = layer
        self._reclaim()

    def _start_loads(self) -> None:
        self._reclaim()
        while self._unstarted and self._slots.available:
            expert = self._unstarted.popleft()
            self._loading[expert] = self._load(self._layer, expert, self._slots.take())

    def _load(self, layer: int, expert: int, slot: np.ndarray) -> _Load:
        weights, data = self._drive.weights, slot[: self._nbytes]
        span = weights.locate_expert(layer, expert)

        def work(job: Job) -> np.ndarray:
            if span is not None:
                try:
                    return self._drive.read(job, span, slot)
                except FileGone:
                    pass  # evicted, or deleted by hand; the weights know whether it can be had again
            weights.fetch_expert(layer, expert, data.data, job.dropped)
            return data

        queue = self._downloads if span is None else self._drive.queue
        return _Load(queue.submit(work, Priority.EXPERT), slot, queue)

    def _wait_for_any(self) -> int:
        with self._drive.meter("waiting for experts"):
            while True:
                self._start_loads()
                for number, load in self._loading.items():
                    if load.job.done:
                        return number
                jobs = [load.job for load in (*self._loading.values(), *self._dropped)]
                self._drive.queue.wait_any(jobs, self._drive.cancel)

    def _view(self, load: _Load) -> Expert:
        data = self._backend.upload(load.job.result())
        gate, down, up = (
            Matrix(
                Format.MXFP4, m.rows, m.columns, data[m.packed_offset : m.scale_offset], data[m.scale_offset : m.end]
            )
            for m in self._matrices
        )
        return Expert(gate, down, up, load.slot if self._backend.shares_host_memory else None)

    def _evict(self, layer: int, numbers: Iterable[int]) -> None:
        for number in numbers:
            if (slot := self._cached[layer].pop(number).slot) is not None:
                self._release(slot)

    def _drop(self, expert: int) -> None:
        load = self._loading.pop(expert)
        load.queue.drop(load.job)
        self._dropped.append(load)

    def _reclaim(self) -> None:
        for load in [load for load in self._dropped if load.job.done]:
            self._dropped.remove(load)
            self._release(load.slot)

    def _release(self, slot: np.ndarray) -> None:
        self._backend.finish_reading()
        self._slots.give_back(slot)
