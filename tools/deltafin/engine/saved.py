"""Saved snapshots, in memory and on disk, found by the token ids that they start with.

A file's name says what it holds, so a search lists the folder and opens only the best match.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from deltafin.engine import state_file
from deltafin.engine.snapshot import Place, Snapshot
from deltafin.engine.state_folder import StateFolder
from deltafin.model.model import Model

_NAME = re.compile(r"([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,4})-([0-9a-f]{32})-([0-9a-f]{32})\.state")
MOST_IN_MEMORY = 64
MOST_COPIED_BYTES = 1 << 30


class _Held(NamedTuple):
    snapshot: Snapshot
    storages: dict[int, int]  # bytes by address: snapshots of one sequence share their latents


class SavedStates:
    """`identity` stands for the weights and the arithmetic. A state is used only under the one that made it."""

    def __init__(self, model: Model, identity: str, folder: StateFolder, crc32c: state_file.Checksum) -> None:
        self._model = model
        self._identity = identity
        self._folder = folder
        self._crc32c = crc32c
        self._memory: dict[str, _Held] = {}  # by file name, least recently used first
        self._writing: list[tuple[Future[None], dict[int, int]]] = []
        self._skipped: set[str] = set()

    def save(self, snapshot: Snapshot, replaces: Collection[str] = ()) -> str:
        """Returns its name. `replaces` names earlier stages of the same work, which nobody will want again."""
        name = self._name(snapshot.tokens, snapshot.place)
        replaces = [stage for stage in replaces if stage != name]
        held = self._remember(name, snapshot)
        if name not in self._skipped and name in self._folder.names():  # the same bits, so spare the SSD
            self._folder.touch(name)
            for stage in replaces:
                self._folder.delete(stage)
        elif self._folder.enabled:
            self._write(name, held, replaces)
        for stage in replaces:
            self._memory.pop(stage, None)
        return name

    def discard(self, name: str) -> None:
        self._memory.pop(name, None)
        self._folder.delete(name)

    def find(
        self, tokens: tuple[int, ...], usable: Callable[[Place], bool], before_loading: Callable[[], None]
    ) -> tuple[str, Snapshot] | None:
        """The snapshot that holds most of the work of `tokens`."""
        for name, place in self._matches(tokens, usable):
            if not name.endswith(f"{self._identity}.state"):
                message = "a saved state for this text belongs to other weights, settings or arithmetic; recomputing."
                self._folder.warn_once("foreign", message)
                continue
            if name in self._memory:
                snapshot: Snapshot | None = self._memory[name].snapshot
            else:
                before_loading()
                snapshot = self._load(name, tokens[: place.length], place)
            if snapshot is not None:
                self._remember(name, snapshot)
                self._folder.touch(name)
                return name, snapshot
        return None

    def trim(self, allowed_bytes: int, in_use: Iterable[Tensor] = ()) -> None:
        """Forget the least recently used until the rest, beyond what is `in_use` anyway, fits. Only when writes
        that are still under way hold too much does this wait for them."""
        free_of_charge = _storages(in_use).keys()
        while True:
            self._writing = [entry for entry in self._writing if not entry[0].done()]
            groups = [held.storages for held in self._memory.values()] + [storages for _, storages in self._writing]
            charged = {address: n for group in groups for address, n in group.items() if address not in free_of_charge}
            if sum(charged.values()) <= max(0, allowed_bytes):
                return
            if self._memory:
                del self._memory[next(iter(self._memory))]
            else:
                self._writing[0][0].result()

    def _write(self, name: str, held: _Held, replaces: Collection[str]) -> None:
        """On the CPU the writer reads the snapshot itself. From a GPU it gets a copy, so those may not pile up."""
        copied = self._model.backend.device.type != "cpu"
        while copied and sum(sum(kept.values()) for _, kept in self._writing) > MOST_COPIED_BYTES:
            self._writing.pop(0)[0].result()
        self._skipped.discard(name)
        arrays = state_file.encode(held.snapshot, self._identity)
        nbytes = state_file.encoded_bytes(arrays)
        done = self._folder.write(name, nbytes, lambda file: state_file.write(file, arrays, self._crc32c), replaces)
        self._writing.append((done, {id(done): nbytes} if copied else held.storages))

    def _remember(self, name: str, snapshot: Snapshot) -> _Held:
        self._memory.pop(name, None)
        self._memory[name] = _Held(snapshot, _storages(snapshot.tensors()))
        if len(self._memory) > MOST_IN_MEMORY:
            del self._memory[next(iter(self._memory))]
        return self._memory[name]

    def _matches(self, tokens: tuple[int, ...], usable: Callable[[Place], bool]) -> list[tuple[str, Place]]:
        ids, layers, matches = np.array(tokens, "<i4"), self._model.config.layers, []
        for name in {*self._memory, *self._folder.names()} - self._skipped:
            if parts := _NAME.fullmatch(name):
                place = Place(int(parts[1]), int(parts[2]), int(parts[3]))
                if place.length <= len(ids) and usable(place) and parts[4] == _digest(ids[: place.length]):
                    matches.append((place.worth(layers), parts[5] == self._identity, name, place))
            elif not name.endswith(".reply"):
                self._skip(name, "it is not a saved state")
        return [(name, place) for _, _, name, place in sorted(matches, reverse=True)]

    def _load(self, name: str, tokens: tuple[int, ...], place: Place) -> Snapshot | None:
        try:
            with open(self._folder.path / name, "rb") as file:
                return state_file.read(file, self._identity, tokens, place, self._model, self._crc32c)
        except FileNotFoundError:
            pass  # another process evicted it
        except OSError as error:
            self._skip(name, str(error.strerror))
        except ValueError as error:
            self._skip(name, str(error))
            if not isinstance(error, state_file.NewerFormat):
                self._folder.delete(name)
        return None

    def _skip(self, name: str, cause: str) -> None:
        self._skipped.add(name)
        self._folder.warn_once(name, f"skipping {str(self._folder.path / name)!r}: {cause}.")

    def _name(self, tokens: Sequence[int], place: Place) -> str:
        return f"{place.length}-{place.start}-{place.done}-{_digest(np.array(tokens, '<i4'))}-{self._identity}.state"


def _digest(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.data).hexdigest()[:32]


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {storage.data_ptr(): storage.nbytes() for storage in (tensor.untyped_storage() for tensor in tensors)}
