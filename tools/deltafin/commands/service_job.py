"""What a service runs: the server or a worker, once its settings are valid and its drives are there.

It is one process, which launchd or systemd starts again whenever it ends. Its files are in a private folder of the
user's, since the root may be away. docs/service.md describes them.
"""

import argparse
import contextlib
import io
import json
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from deltafin import console, host
from deltafin.commands import serve, worker
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object
from deltafin.packages import version_problem
from deltafin.settings import ROOT, Settings, adopt_variables, command_line, holds_install

COMMANDS = {"server": serve, "worker": worker}
VERSION = 1
LOG_BYTES = 4 << 20
LOOK_EVERY_S = 2.0
QUICK_STARTS = 3  # in an hour; after those, each start that follows a failure waits twice as long as the last
FIRST_PAUSE_S, LONGEST_PAUSE_S = 15.0, 900.0
_ANNOUNCED = re.compile(rb"^Chat page: (.+)\n|^Listening at ([^,]+),", re.MULTILINE)  # by the server, or by a worker


@dataclass(frozen=True)
class Job:
    """What `service install` was given. It is the only place for the secrets among that."""

    words: list[str]
    variables: dict[str, str]
    keep_awake: bool


@dataclass
class State:
    """What the process tells `service status`, and its next start."""

    pid: int = 0
    problem: str | None = None  # what it waits for, or what it ended with
    starts: list[float] = field(default_factory=list)  # since it was last stopped on purpose
    address: str | None = None  # once it listens


class Service:
    """The files of the "server" or the "worker"."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.stem
        self.log, self.state_path, self._lock = (path.with_suffix(end) for end in (".log", ".state", ".lock"))

    def save(self, job: Job) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log.touch(0o600)  # or launchd would make it, for all to read
        _write(self.path, asdict(job))

    def job(self) -> Job:
        fix = f"run `{command_line('service')} install` again"
        match read_json_object(self.path, fix):
            case {"version": 1, "words": list(words), "variables": dict(variables), "keep_awake": bool(keep_awake)}:
                return Job(words, variables, keep_awake)
        raise DeltafinError(f"{self.path} is damaged, or a newer Deltafin wrote it; {fix}.")

    def state(self) -> State:
        with contextlib.suppress(DeltafinError):
            match read_json_object(self.state_path, ""):
                case {"version": 1, "pid": int(pid), "problem": problem, "starts": list(starts), "address": address}:
                    return State(pid, problem, starts, address)
        return State()

    def is_running(self, patience_s: float = 0.0) -> bool:
        """Whether its process is still there after waiting so long for it to end."""
        try:
            with FileLock(self._lock, timeout=patience_s):
                return False
        except Timeout:
            return True

    def delete(self) -> None:
        for path in (self.path, self.log, self.state_path, self._lock):
            path.unlink(missing_ok=True)

    def run(self) -> int:
        job = self.job()
        adopt_variables(job.variables)
        arguments = parse_words(self.name, job.words)
        try:
            lock = FileLock(self._lock).acquire(timeout=LOOK_EVERY_S)  # `status` holds it for a moment
        except Timeout:
            raise DeltafinError(f"The {self.name} service is running already; leave it to its manager.") from None
        with lock, host.keep_awake(on_mains=True) if job.keep_awake else contextlib.nullcontext():
            log = os.open(self.log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            for stream in (1, 2):
                os.dup2(log, stream)
            trim(log)
            last = self.state()
            state = State(os.getpid(), last.problem, [at for at in last.starts if 0 <= time.time() - at < 3600])
            settings, folders = self._wait(state, arguments, log)
            state.starts.append(time.time())
            self._report(state, None)
            try:
                with self._watching(state, folders, log):
                    status = COMMANDS[self.name].run(arguments, settings)
            except SystemExit as stop:  # how a worker ends on a signal
                status = int(stop.code or 0)
            except Exception as error:
                self._keep(State(state.pid, str(error), state.starts))
                raise
            self._keep(State())
        return status

    def _wait(self, state: State, arguments: argparse.Namespace, log: int) -> tuple[Settings, list[Path]]:
        """Wait until it can start, and until the pause after repeated failures has passed or a setting has changed."""
        failures, cause = len(state.starts), state.problem or "It crashed, or was killed."
        pause_s = 0 if failures < QUICK_STARTS else min(FIRST_PAUSE_S * 2 ** (failures - QUICK_STARTS), LONGEST_PAUSE_S)
        until, first, state.problem = time.monotonic() + pause_s, None, None
        while True:
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # the command repeats any warning
                    settings = service_settings(arguments)
                    folders = check(self.name, arguments, settings)
                if settings.is_from_environment(ROOT) and not settings.meta_dir.is_dir():  # `install` made it
                    raise DeltafinError(f"The root {settings.root} is away; reconnect it, or install the service anew.")
                first = first or settings
                if time.monotonic() >= until or settings != first:
                    return service_settings(arguments), folders
                self._report(state, f"{cause} After {failures} failures, it pauses for {console.duration(pause_s)}.")
            except DeltafinError as error:
                self._report(state, str(error))
            except OSError as error:
                self._report(state, f"Cannot read {error.filename} ({error.strerror}); see docs/service.md.")
            trim(log)
            time.sleep(LOOK_EVERY_S)

    @contextlib.contextmanager
    def _watching(self, state: State, folders: list[Path], log: int) -> Iterator[None]:
        """Note the address, cap the log, and stop the command if a drive goes, since its open files stay dead."""
        devices, done = {folder: _device(folder) for folder in folders}, threading.Event()
        start = os.fstat(log).st_size

        def watch() -> None:
            while not done.wait(LOOK_EVERY_S if state.address else 0.2):
                if not state.address and (line := _ANNOUNCED.search(os.pread(log, LOG_BYTES, start))):
                    state.address = os.fsdecode(line[1] or line[2])
                    self._keep(state)
                if state.address or os.fstat(log).st_size > start + LOG_BYTES:  # trimming moves what is at `start`
                    trim(log)
                if away := [folder for folder, device in devices.items() if _device(folder) != device]:
                    _note(f"{away[0]} has gone away, so this stops, and starts again when it is back.")
                    return os.kill(os.getpid(), signal.SIGTERM)

        (thread := threading.Thread(target=watch, name="service", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _report(self, state: State, problem: str | None) -> None:
        if problem is None or problem != state.problem:
            _note(f"Waiting. {problem}" if problem else f"Starting the {self.name}.")
            state.problem = problem
            self._keep(state)

    def _keep(self, state: State) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the server
            _write(self.state_path, asdict(state))


def parse_words(name: str, words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"deltafin service: {name}")
    COMMANDS[name].add_arguments(parser)
    return parser.parse_args(words)


def service_settings(arguments: argparse.Namespace) -> Settings:
    """Unlike a command with --demo or --model, it takes no other root while its own is away: its answers are there."""
    settings = Settings.load()
    settings.require_root()
    return settings.for_another_model(arguments.demo) if arguments.demo or arguments.model else settings


def check(name: str, arguments: argparse.Namespace, settings: Settings) -> list[Path]:
    """Raises unless the model can be opened. Returns the folders that must stay there."""
    from deltafin.install import filesystem, source
    from deltafin.install.store import open_install

    if problem := version_problem(engine=True):
        raise DeltafinError(problem)
    install = None if arguments.demo or arguments.model else open_install(settings)
    if not holds_install(settings.root):  # answers must not go to an empty mount point
        filesystem.refuse_unmounted_root(settings)
    open_weights = source.open_experts if name == "worker" else source.open_weights
    open_weights(settings, arguments.model, arguments.demo).close()
    folders = [*install.drives.in_use, install.manifest.folder] if install else [settings.root, arguments.model]
    return [folder for folder in folders if folder and folder.exists()]


def trim(log: int) -> None:
    """Keep the newest half of a full log. It stays the same file, because child processes append to it too."""
    with contextlib.suppress(OSError):
        if (size := os.fstat(log).st_size) > LOG_BYTES:
            newest = os.pread(log, LOG_BYTES // 2, size - LOG_BYTES // 2)
            os.ftruncate(log, 0)
            os.write(log, newest[newest.find(b"\n") + 1 :])


def _device(folder: Path) -> int | None:
    try:
        return folder.stat().st_dev
    except OSError:
        return None


def _note(line: str) -> None:
    console.say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}")


def _write(path: Path, values: dict[str, Any]) -> None:
    with atomic_write(path, private=True) as file:
        file.write(json.dumps({"version": VERSION, **values}, indent=1).encode())
