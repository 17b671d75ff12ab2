"""The store of snapshots, in memory and on disk, found by the prompts that start with them. It has no policy."""

import functools
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from torch import Tensor

from deltafin.engine.cache.erasure import Erasure
from deltafin.engine.cache.folder import Candidate, StateFolder, least_valuable_first
from deltafin.engine.cache.snapshot import SIDE_SUFFIX, NewerFormat, Snapshot, SnapshotCodec, SnapshotName
from deltafin.engine.request import Prompt
from deltafin.kernels.native import Library
from deltafin.model.model import Model

MOST_IN_MEMORY = 64
MOST_COPIED_BYTES = 1 << 30

Storages = dict[int, int]  # bytes by address, since the snapshots of one sequence share their latents


@dataclass
class _Held:
    snapshot: Snapshot
    storages: Storages
    used_at: float
    uses: int = 0


class SavedStates:
    """`identity` stands for the weights and the arithmetic. A state is used only under the one that made it.

    `drafter` is the identity of the model drafter, if there is one. It decides only which side files are of use.
    """

    def __init__(self, model: Model, library: Library, folder: StateFolder, identity: str, drafter: str | None) -> None:
        self.folder = folder
        self.additions = 0  # grows whenever it may hold more memory than before
        self._codec, self._identity, self._drafter = SnapshotCodec(model, library.crc32c), identity, drafter
        self._writes_copies = model.backend.device.type != "cpu"
        self._memory: dict[SnapshotName, _Held] = {}  # those that were added or used last are at the end
        self._writing: dict[SnapshotName, tuple[Future[None], Storages]] = {}
        self._skipped: set[SnapshotName] = set()  # files that proved unusable

    @property
    def busy(self) -> bool:
        self._writing = {name: entry for name, entry in self._writing.items() if not entry[0].done()}
        return bool(self._writing)

    def name_of(self, snapshot: Snapshot) -> SnapshotName:
        return SnapshotName(snapshot.position, snapshot.prompt.key(), self._identity)

    def matches(self, prompt: Prompt) -> list[SnapshotName]:
        """Those that the prompt starts with, as of the folder's last scan."""
        key, length = functools.cache(prompt.key), len(prompt)
        held = [name for name in self._memory if name.position.end <= length and name.key == key(name.position.end)]
        found = [name for name in dict.fromkeys(held + self.folder.snapshots_of(prompt)) if name not in self._skipped]
        longest = max(found, key=lambda name: (name.position.end, name.identity == self._identity), default=None)
        if longest is not None and longest.identity != self._identity:
            message = "a saved state for this text belongs to other weights, settings or arithmetic; recomputing."
            self.folder.warn_once("foreign", message)
        return [name for name in found if name.identity == self._identity]

    def longest_shared(self, prompt: Prompt) -> int:
        """The most tokens that the prompt has in common with the text of any snapshot."""
        held = (entry.snapshot.prompt.data for entry in self._memory.values())
        return max(map(prompt.shared_length, [*held, *self.folder.nearest_texts(prompt, self._identity)]), default=0)

    def held(self, name: SnapshotName) -> Snapshot | None:
        return self._memory[name].snapshot if name in self._memory else None

    def hold(self, snapshot: Snapshot) -> SnapshotName:
        """Keep a trimmed snapshot in memory, until `trim` needs the room."""
        name = self.name_of(snapshot)
        uses = self._memory.pop(name).uses if name in self._memory else 0
        self._memory[name] = _Held(snapshot, _storages(snapshot.memory()), time.time(), uses)
        self.additions += 1
        if len(self._memory) > MOST_IN_MEMORY:  # of several close together, the next request shows which is of use
            self._forget_one(spare=list(self._memory)[-MOST_IN_MEMORY // 4 :])
        return name

    def load(self, name: SnapshotName, prompt: Prompt, most_inner: int) -> Snapshot | None:
        """From the disk. None if the file has gone or is unusable; no later search finds it."""
        try:
            with open(self.folder.path / str(name), "rb") as file:
                snapshot = self._codec.read(file, name, prompt.prefix(name.position.end), most_inner)
            return self._with_side_file(name, snapshot)
        except FileNotFoundError:  # it was evicted, or it left memory before its write had ended
            self.folder.forget_if_gone(str(name))
        except (OSError, ValueError) as error:
            self._skipped.add(name)
            self.folder.warn_of_skipped(str(name), _cause(error))
            if not isinstance(error, OSError | NewerFormat):
                self.folder.delete(str(name))
        return None

    def note_use(self, passed: Collection[SnapshotName], used: Collection[SnapshotName]) -> None:
        """A prompt has `passed` through these snapshots, which keeps them young, and has `used` some of them."""
        now = time.time()
        for name in [name for name in passed if name in self._memory]:
            self._memory[name].used_at = now
            if name in used:
                self._memory[name] = held = self._memory.pop(name)
                held.uses += 1
        self.folder.note_uses({str(name): int(name in used) for name in passed})

    def is_written(self, name: SnapshotName) -> bool:
        return name not in self._skipped and (self.busy and name in self._writing or self.folder.has(str(name)))

    def write(self, snapshot: Snapshot, replaces: Collection[SnapshotName]) -> int:
        """Start writing, and return the bytes. `replaces` names files that nobody will want once this one is whole.

        On the CPU the writer reads the snapshot itself. From a GPU it gets a copy, so those may not pile up.
        """
        if self.is_written(name := self.name_of(snapshot)):  # the same bits, so spare the SSD
            self.discard(replaces)
            return 0
        while self._writes_copies and self.busy and _bytes_of(self._being_written(), ()) > MOST_COPIED_BYTES:
            self._wait_for_a_write()
        self._skipped.discard(name)
        state = self._codec.encode(snapshot, name)
        side = self._codec.encode_side(snapshot, name, self._drafter) if self._drafter else None
        nbytes = state.nbytes + (side.nbytes if side else 0)
        done = self.folder.write(str(name), state, side, list(map(str, replaces)))
        self._writing[name] = (done, {id(done): nbytes} if self._writes_copies else _storages(snapshot.memory()))
        self.additions += 1
        return nbytes

    def discard(self, names: Iterable[SnapshotName]) -> None:
        for name in names:
            self._memory.pop(name, None)
            self.folder.delete(str(name))

    def erase(self, erasure: Erasure) -> None:
        texts = [held.snapshot.prompt.data for held in self._memory.values()]
        doomed = self.folder.erase(erasure, texts, self._identity)
        self._memory = {name: held for name, held in self._memory.items() if held.snapshot.prompt.data not in doomed}

    def trim(self, allowed_bytes: int, in_use: Iterable[Tensor] = ()) -> None:
        """Forget the least valuable until the rest, beyond what is `in_use` anyway, fits. Only when writes that are
        still under way hold too much does this wait for them."""
        allowed_bytes, free_of_charge = max(0, allowed_bytes), _storages(in_use).keys()
        while self.busy or self._memory:
            writing = self._being_written()
            groups = [held.storages for held in self._memory.values()]
            if _bytes_of(groups + writing, free_of_charge) <= allowed_bytes:
                return
            if self._memory and _bytes_of(writing, free_of_charge) <= allowed_bytes:
                self._forget_one()
            else:
                self._wait_for_a_write()

    def _being_written(self) -> list[Storages]:
        return [storages for _, storages in self._writing.values()]

    def _wait_for_a_write(self) -> None:
        next(iter(self._writing.values()))[0].result()

    def _with_side_file(self, name: SnapshotName, snapshot: Snapshot) -> Snapshot:
        if self._drafter is None or snapshot.position.stateless:
            return snapshot
        try:
            with open(self.folder.path / f"{name}{SIDE_SUFFIX}", "rb") as file:
                return self._codec.read_side(file, snapshot, name, self._drafter)
        except (OSError, ValueError) as error:
            problem = f"the drafter goes on without its side file of a saved state ({_cause(error)})"
            self.folder.warn_once("side file", f"{problem}, so it may guess less well.")
            return snapshot

    def _forget_one(self, spare: Collection[SnapshotName] = ()) -> None:
        candidates = (
            Candidate(name, held.snapshot.prompt.data, sum(held.storages.values()), held.uses, held.used_at)
            for name, held in self._memory.items()
            if name not in spare
        )
        del self._memory[next(least_valuable_first(candidates, time.time()))]


def _cause(error: OSError | ValueError) -> object:
    return error.strerror if isinstance(error, OSError) else error


def _storages(tensors: Iterable[Tensor]) -> Storages:
    return {storage.data_ptr(): storage.nbytes() for storage in (tensor.untyped_storage() for tensor in tensors)}


def _bytes_of(groups: list[Storages], free_of_charge: Collection[int]) -> int:
    return sum({at: nbytes for group in groups for at, nbytes in group.items() if at not in free_of_charge}.values())
