"""`k3-state/`: a private folder with a size cap. Snapshots are written by a thread of their own, so no token waits."""

import bisect
import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from deltafin.console import size, warn
from deltafin.engine.cache.erasure import Erasure
from deltafin.engine.cache.snapshot import SIDE_SUFFIX, Encoded, SnapshotName, peek_prompt
from deltafin.engine.request import Prompt
from deltafin.files import atomic_write, make_folder

JOURNAL_SUFFIX = ".reply"
STATE_SUFFIXES = (".state", ".pass")
USES_FILE, USES_VERSION = ".uses.json", 1
ABANDONED_S = 3600  # a temporary file this old was left by a crash
AGE_STEP_S = 3600.0  # an idle hour ages a state as much as another state's use does
MANY_FILES = 256  # from here on, work on the whole folder is done now and then, and not for each request
SCAN_SHARE = 0.02  # of the time: the most that is spent on scanning such a folder for other processes' changes


class Candidate(NamedTuple):
    name: SnapshotName
    text: bytes  # starts with another's text if that state lies on the way to this one
    nbytes: int
    uses: int
    used_at: float


def least_valuable_first(candidates: Iterable[Candidate], now: float) -> Iterator[SnapshotName]:
    """A state's value is the tokens that it saves over the nearest state before it, times its uses, over its size
    and its age. So of two neighbours one goes early, and the other then counts for both."""
    left = sorted(candidates, key=lambda candidate: (candidate.text, not candidate.name.position.finished))
    while left:
        ages = {moment: rank for rank, moment in enumerate(sorted({c.used_at for c in left}, reverse=True), 1)}
        values, path = [], list[tuple[bytes, int]]()  # the text and length of each state that this one continues
        for name, text, nbytes, uses, used_at in left:
            while path and not text.startswith(path[-1][0]):
                path.pop()
            saved = name.position.end - (path[-1][1] if path else 0)
            age = ages[used_at] + max(0, now - used_at) / AGE_STEP_S
            values.append(saved * (1 + uses) / (max(1, nbytes) * age))
            if name.position.finished:
                path.append((text, name.position.end))
        victims = sorted(range(len(left)), key=values.__getitem__)[: 1 + len(left) // 100]  # ranking is slow
        yield from (left[index].name for index in victims)
        for index in sorted(victims, reverse=True):
            del left[index]


class _File(NamedTuple):
    nbytes: int  # with a snapshot's side file, which also goes when the snapshot does
    used_at: float
    snapshot: SnapshotName | None = None  # None for a journal, and for a state whose name cannot be parsed
    text: bytes = b""  # a snapshot's identity, and then its `Prompt.data`, unchecked


class _Index:
    """The folder's snapshots and journals, arranged so that no search takes longer as they become more."""

    def __init__(self) -> None:
        self.files: dict[str, _File] = {}
        self.nbytes = 0
        self.by_key: defaultdict[str, set[str]] = defaultdict(set)  # a snapshot's prompt's, or a journal's request's
        self.lengths: Counter[int] = Counter()  # of the snapshots
        self.texts: list[bytes] = []  # sorted, so the one that shares most with another is its neighbour

    def put(self, name: str, file: _File) -> None:
        self.drop(name)
        self.files[name], self.nbytes = file, self.nbytes + file.nbytes
        self.by_key[_key(name, file)].add(name)
        if file.snapshot:
            self.lengths[file.snapshot.position.end] += 1
            bisect.insort(self.texts, file.text)

    def drop(self, name: str) -> None:
        if (file := self.files.pop(name, None)) is None:
            return
        self.nbytes -= file.nbytes
        self.by_key[key := _key(name, file)].remove(name)
        if not self.by_key[key]:
            del self.by_key[key]
        if file.snapshot:
            self.lengths[file.snapshot.position.end] -= 1
            del self.texts[bisect.bisect_left(self.texts, file.text)]


class StateFolder:
    """With a cap of zero it reads and writes nothing. A failed write costs a warning, never the run."""

    def __init__(self, path: Path, cap_bytes: int) -> None:
        self.path = path
        self.enabled = cap_bytes > 0
        self._cap_bytes = cap_bytes
        self._writer = ThreadPoolExecutor(1, "deltafin-save")
        self._warned: set[str] = set()
        self._deletions: dict[str, Future[None]] = {}
        self._new_uses: Counter[str] = Counter()  # only the writer's thread touches it; it adds them to the file
        self._lock = threading.RLock()  # for the index, which both threads use
        self._index = _Index()
        self._next_scan_at = 0.0

    # Searching

    def scan(self, in_any_case: bool = False) -> None:
        """Bring the index up to date with what other processes have done. This one's changes enter it at once."""
        with self._lock:
            began = time.monotonic()
            is_due = in_any_case or len(self._index.files) < MANY_FILES or began >= self._next_scan_at
            if not (self.enabled and is_due):
                return
            found = self._list()
            for name in self._index.files.keys() - found.keys():
                self._index.drop(name)
            for name, (nbytes, used_at) in found.items():
                self._enter(name, nbytes, used_at)
            self._next_scan_at = began + (time.monotonic() - began) / SCAN_SHARE

    def snapshots_of(self, prompt: Prompt) -> list[SnapshotName]:
        """Those of any identity that the prompt starts with."""
        with self._lock:
            lengths = [length for length, count in self._index.lengths.items() if count and length <= len(prompt)]
            files = (self._index.files[name] for length in lengths for name in self._named(prompt.key(length)))
            return [file.snapshot for file in files if file.snapshot]

    def journals_of(self, key: str) -> list[str]:
        with self._lock:
            return [name for name in self._named(key) if name.endswith(JOURNAL_SUFFIX)]

    def nearest_texts(self, prompt: Prompt, identity: str) -> list[bytes]:
        """The `Prompt.data` of up to two snapshots. No other of that identity shares a longer start with the prompt."""
        with self._lock:
            texts, tag = self._index.texts, identity.encode()
            place = bisect.bisect(texts, tag + prompt.data)
            return [text.removeprefix(tag) for text in texts[max(0, place - 1) : place + 1] if text.startswith(tag)]

    def has(self, name: str) -> bool:
        return self.enabled and not self._is_doomed(name) and os.path.exists(self.path / name)

    # Changing

    def write(self, name: str, state: Encoded, side: Encoded | None, replaces: Collection[str]) -> Future[None]:
        """`replaces` names files that are deleted once this one is whole."""
        return self._later(lambda: self._write(name, state, side, replaces))

    def note_uses(self, uses: Mapping[str, int]) -> None:
        """Make these snapshots young again, and add to their counts of uses."""
        if uses:
            self._later(lambda: self._note_uses(uses))

    def delete(self, name: str) -> None:
        """After the writes that are under way. No search finds it meanwhile."""
        self._deletions = {other: deletion for other, deletion in self._deletions.items() if not deletion.done()}
        self._deletions[name] = self._later(lambda: self.remove(name))

    def remove(self, name: str) -> None:
        """At once."""
        for part in (name, name + SIDE_SUFFIX):
            (self.path / part).unlink(missing_ok=True)
        with self._lock:
            self._index.drop(name)

    def erase(self, erasure: Erasure, held: Collection[bytes] = (), identity: str = "") -> set[bytes]:
        """Delete the files that give a deleted text away, while no write is being started. Raises OSError.

        `held` has the texts of the snapshots in memory, and `identity` is theirs. Returns the texts that must go.
        """
        if not self.enabled:
            return erasure.among({*held})
        self._later(lambda: self.scan(in_any_case=True)).result()  # after the writes that are under way
        with self._lock:
            files = self._index.files.items()
            texts = {name: file.text[len(file.snapshot.identity) :] for name, file in files if file.snapshot}
            foreign = [name for name, file in files if file.snapshot and file.snapshot.identity != identity]
        for path in (path for suffix in STATE_SUFFIXES for path in self.path.glob(f".*{suffix}.*.tmp")):
            parts = SnapshotName.parse(path.name[1:].rsplit(".", 2)[0])  # a crash left it, or another process writes it
            texts[path.name] = peek_prompt(path, parts.position.end) if parts else b""
        doomed = erasure.among({*texts.values(), *held})
        names = [name for name, text in texts.items() if text in doomed]
        names += [name for name in foreign if erasure.takes_foreign(texts[name])]
        journals = self.path.glob(f"*{JOURNAL_SUFFIX}*")
        for name in [*names, *(path.name for path in journals if _prompt_key(path) in erasure.prompt_keys)]:
            self.remove(name)
        self._later(self._rewrite_uses).result()
        return doomed

    def forget_if_gone(self, name: str) -> None:
        """Drop it from the index, but delete nothing: the writer or another process may be about to make it."""
        with self._lock:
            if not os.path.exists(self.path / name):
                self._index.drop(name)

    def keep_journal(self, name: str) -> None:
        """Its writer has let go of it. From now on it is found, and counts towards the cap."""
        with contextlib.suppress(OSError):
            stat = (self.path / name).stat()
            self._enter(name, stat.st_size, stat.st_mtime)
        self._later(lambda: self._make_room(0, "", ()))

    def close(self) -> None:
        """Returns when everything is written."""
        if self.enabled:
            self._later(self._save_uses)
        self._writer.shutdown()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def warn_of_skipped(self, name: str, cause: object) -> None:
        self.warn_once(name, f"skipping {str(self.path / name)!r}: {cause}.")

    @contextlib.contextmanager
    def warning_of_failure(self) -> Iterator[None]:
        """Around a change of the folder, so that an OSError only ends the block."""
        try:
            yield
        except OSError as error:
            self.warn_once("write", f"cannot save state in {self.path} ({error.strerror}); going on without.")

    # The index

    def _named(self, key: str) -> list[str]:
        return [name for name in self._index.by_key.get(key, ()) if not self._is_doomed(name)]

    def _is_doomed(self, name: str) -> bool:
        return name in self._deletions and not self._deletions[name].done()

    def _enter(self, name: str, nbytes: int, used_at: float) -> None:
        with self._lock:
            if (known := self._index.files.get(name)) is not None:
                if (known.nbytes, known.used_at) != (nbytes, used_at):
                    self._index.put(name, known._replace(nbytes=nbytes, used_at=used_at))
            elif name.endswith(JOURNAL_SUFFIX):
                self._index.put(name, _File(nbytes, used_at))
            elif parts := SnapshotName.parse(name):
                text = parts.identity.encode() + peek_prompt(self.path / name, parts.position.end)
                self._index.put(name, _File(nbytes, used_at, parts, text))
            else:
                self.warn_of_skipped(name, "it is not a saved state")
                if name.endswith(STATE_SUFFIXES):  # it counts towards the cap, and is the first to be evicted
                    self._index.put(name, _File(nbytes, used_at))

    def _list(self) -> dict[str, tuple[int, float]]:
        """Each file's size and time. On the way, what crashes and deletions have left over is removed."""
        files, sides = {}, {}
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if entry.name.startswith("."):
                        if entry.name.endswith(".tmp") and time.time() - entry.stat().st_mtime > ABANDONED_S:
                            os.unlink(entry.path)
                    elif not entry.is_file():
                        self.warn_of_skipped(entry.name, "it is not a saved state")
                    elif entry.name.endswith(SIDE_SUFFIX):
                        sides[entry.name.removesuffix(SIDE_SUFFIX)] = entry.stat().st_size
                    else:
                        files[entry.name] = entry.stat().st_size, entry.stat().st_mtime
        for name, nbytes in sides.items():
            if name in files:
                files[name] = files[name][0] + nbytes, files[name][1]
            elif SnapshotName.parse(name) and not os.path.exists(self.path / name):
                with contextlib.suppress(OSError):
                    os.unlink(self.path / (name + SIDE_SUFFIX))
        return files

    # The writer's thread

    def _later(self, work: Callable[[], object]) -> Future[None]:
        def guarded() -> None:
            if self.enabled:
                with self.warning_of_failure():
                    work()

        return self._writer.submit(guarded)

    def _write(self, name: str, state: Encoded, side: Encoded | None, replaces: Collection[str]) -> None:
        if state.nbytes > self._cap_bytes:
            message = f"a state of {size(state.nbytes)} is larger than K3_STATE_GB, so it is not saved."
            return self.warn_once("cap", message)
        if side and state.nbytes + side.nbytes > self._cap_bytes:
            side = None
        make_folder(self.path, private=True)
        self._make_room(state.nbytes + (side.nbytes if side else 0), name, replaces)
        if not self._write_file(name, state):
            return None
        self._enter(name, state.nbytes, time.time())
        for replaced in replaces:
            self.remove(replaced)
        if side and self._write_file(name + SIDE_SUFFIX, side):  # last, so that a lone one is known to be left over
            self._enter(name, state.nbytes + side.nbytes, time.time())

    def _write_file(self, name: str, contents: Encoded) -> bool:
        if shutil.disk_usage(self.path).free < contents.nbytes:
            self.warn_once("full", f"no room for a saved state in {self.path}; going on without.")
            return False
        with atomic_write(self.path / name, private=True) as file:
            contents.write(file)
        return True

    def _make_room(self, nbytes: int, rewritten: str, replaced: Collection[str]) -> None:
        self.scan()
        with self._lock:
            old = self._index.files.get(rewritten)
            excess = nbytes + self._index.nbytes - (old.nbytes if old else 0) - self._cap_bytes
            if excess <= 0:
                return
            files = {name: file for name, file in self._index.files.items() if name != rewritten}
        if len(files) >= MANY_FILES:  # ranking them all is slow, so make room for the next writes too
            excess += self._cap_bytes // 50
        for name in self._victims(files, replaced):
            self.remove(name)
            if (excess := excess - files[name].nbytes) <= 0:
                break

    def _victims(self, files: dict[str, _File], replaced: Collection[str]) -> Iterator[str]:
        """Snapshots by their value. Then those that the new one replaces, which are all that is left of this work if
        the write fails. Journals go last, the oldest first: they are tiny, and cost the most to make again."""
        uses = self._read_uses() + self._new_uses
        candidates = [
            Candidate(parts, text, nbytes, uses[name], used_at)
            for name, (nbytes, used_at, parts, text) in files.items()
            if parts and name not in replaced
        ]
        yield from (name for name, file in files.items() if not file.snapshot and name.endswith(STATE_SUFFIXES))
        yield from map(str, least_valuable_first(candidates, time.time()))
        yield from (name for name in replaced if name in files)
        yield from sorted((name for name in files if name.endswith(JOURNAL_SUFFIX)), key=lambda n: files[n].used_at)

    def _note_uses(self, uses: Mapping[str, int]) -> None:
        now = time.time_ns()
        for name, count in uses.items():
            if (file := self._index.files.get(name)) is not None:
                with contextlib.suppress(FileNotFoundError):
                    os.utime(self.path / name, ns=(now, now))
                    self._enter(name, file.nbytes, now / 1e9)
                    self._new_uses[name] += count
        if len(self._index.files) < MANY_FILES:
            self._save_uses()

    def _save_uses(self) -> None:
        new, self._new_uses = +self._new_uses, Counter()
        if new:
            uses = {name: count for name, count in (self._read_uses() + new).items() if name in self._index.files}
            with atomic_write(self.path / USES_FILE, private=True, durable=False) as file:
                file.write(json.dumps({"version": USES_VERSION, "uses": uses}).encode())

    def _rewrite_uses(self) -> None:
        """Without the files that are gone. A name has a hash of its text, against which guesses could be tried."""
        self._new_uses += self._read_uses()
        (self.path / USES_FILE).unlink(missing_ok=True)
        self._save_uses()

    def _read_uses(self) -> Counter[str]:
        """The counts only steer eviction, so a file that cannot be understood counts as empty."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            document = json.loads((self.path / USES_FILE).read_bytes())
            if document["version"] == USES_VERSION:
                return Counter({name: int(count) for name, count in document["uses"].items()})
        return Counter()


def _prompt_key(journal: Path) -> str | None:
    """From its header, which is read even if the journal is damaged or locked."""
    with contextlib.suppress(OSError), open(journal, "rb") as file:
        if found := re.search(rb'"prompt":"(\w+)"', file.readline(1024)):
            return found[1].decode()
    return None


def _key(name: str, file: _File) -> str:
    return file.snapshot.key if file.snapshot else name[:32]
