"""The probe's results for one GPU and one set of versions, kept between runs.

A driver can kill the process without an exception. So a trial is first recorded as having done that, and the record
is put right when the trial ends: the next start then takes the CPU, instead of dying in the same place.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm

from deltafin.console import progress, say, warn
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object

FORMAT_VERSION = 2
FASTER = 1.15  # a smaller difference between two timings may be noise
DECODE, PREFILL = "layer for one token", "layer for a prompt"
PACKING = "packed arithmetic"
CRASHED = "ended the process when it was checked"


@dataclass(frozen=True)
class Trial:
    fault: str | None = None  # as a clause: "differs from ..."
    seconds: float = 0.0
    rival_seconds: float = 0.0  # of the other way to do the same

    @property
    def faster(self) -> bool:
        return FASTER * self.seconds < self.rival_seconds


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


class Record:
    def __init__(self, cache_dir: Path, identity: str) -> None:
        self.path = cache_dir / f"gpu-probe-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        self._identity = identity
        self._trials: dict[str, Trial] = {}
        self._writable = True
        self._bar: tqdm | None = None  # from the first trial that is not on record

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the record, since a second process would spoil the timings and take a running trial for a crash."""
        with contextlib.ExitStack() as held:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self.path.with_suffix(".lock"))
                try:
                    held.enter_context(lock.acquire(timeout=1))
                except Timeout:
                    say("Waiting for another Deltafin process to finish checking the GPU.")
                    held.enter_context(lock)
            except (OSError, NotImplementedError):
                pass  # go on without a lock; `_save` warns of a folder that cannot be written
            self._load()
            self._take_over_crashes()
            try:
                yield
            finally:
                if self._bar is not None:
                    self._bar.close()

    def trial(self, name: str, measure: Callable[[], Trial]) -> Trial:
        """The recorded result, or a new one. An exception is not recorded: its cause may be gone next time."""
        if name in self._trials:
            return self._trials[name]
        if self._bar is None:
            say("Checking the GPU against the CPU; this is done once for each version of the software.")
            self._bar = progress("GPU check", None, " trials", leave=False)
        self._bar.set_postfix_str(name)
        self._save(self._trials | {name: Trial(CRASHED)})
        try:
            self._trials[name] = measure()
            return self._trials[name]
        except Exception as error:
            return Trial(f"failed ({first_line(error)})")
        finally:
            self._save(self._trials)
            self._bar.update()

    def _load(self) -> None:
        document = _read(self.path)
        version = document.get("format")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise DeltafinError(f"{self.path} was written by a newer Deltafin; update Deltafin, or delete that file.")
        if version == FORMAT_VERSION:
            self._trials = _trials_of(document)

    def _take_over_crashes(self) -> None:
        """Keep the crashes that records made with other kernels hold for this machine, and delete those records.

        Their other trials are run again. One of today's format that holds no crash stays, since another install of
        Deltafin may be using it.
        """
        machine = self._identity.partition(", ")[2]  # without the kernels' digest
        for path in self.path.parent.glob("gpu-probe-*.json"):
            document = _read(path)
            crashes = [name for name, trial in _trials_of(document).items() if trial.fault == CRASHED]
            is_current = document.get("format") == FORMAT_VERSION
            is_outdated = document.get("format") == 1 or (is_current and crashes and path != self.path)
            if not is_outdated or str(document.get("for")).partition(", ")[2] != machine:
                continue
            self._trials |= {DECODE if name.startswith("layer with") else name: Trial(CRASHED) for name in crashes}
            self._save(self._trials)
            if self._writable and path != self.path:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _save(self, trials: dict[str, Trial]) -> None:
        if not self._writable:
            return
        document = {
            "format": FORMAT_VERSION,
            "for": self._identity,
            "trials": {n: asdict(t) for n, t in trials.items()},
        }
        try:
            with atomic_write(self.path) as file:
                file.write(json.dumps(document, indent=1).encode())
        except OSError as error:
            self._writable = False
            warn(f"Cannot write {self.path} ({error.strerror}), so the GPU will be checked again at every start.")


def _read(path: Path) -> dict[str, Any]:
    """Nothing, if the file is absent or damaged: the trials are then run again."""
    try:
        return read_json_object(path, "it will be made again")
    except DeltafinError:
        return {}


def _trials_of(document: dict[str, Any]) -> dict[str, Trial]:
    try:
        return {
            name: Trial(t["fault"] and str(t["fault"]), float(t["seconds"]), float(t["rival_seconds"]))
            for name, t in document["trials"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
