"""Finds the C library, or compiles it.

A library built by hand beside the source comes first, unless the source has changed since. Otherwise one is built into
the user's cache, under a name that hashes the source and the flags.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from deltafin import host, processes
from deltafin.console import say, warn
from deltafin.errors import DeltafinError
from deltafin.settings import PACKAGE_DIR, Settings, checkout_dir

VERSION = 6  # df_version() in fused_gemv.c
FLAGS = ("-O3", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-DNO_MAIN")
HAND_BUILT = ("libmxfp4gemv.dylib", "libmxfp4gemv.so")


class _CannotBuild(DeltafinError):
    """No compiler, or one that fails."""


def source_path() -> Path:
    checkout = checkout_dir()
    return (checkout / "tools" if checkout else PACKAGE_DIR / "kernels" / "c") / "fused_gemv.c"


def source_files(source: Path) -> list[Path]:
    return [source, *sorted((source.parent / "kernel").glob("[!.]*.h"))]


def open_library(settings: Settings, source: Path) -> ctypes.CDLL:
    if not source.is_file():
        raise DeltafinError(f"The kernel's source, {source}, is missing; install Deltafin again.")
    edited = max(path.stat().st_mtime for path in source_files(source))
    outdated = None
    for path in filter(Path.is_file, map(source.with_name, HAND_BUILT)):
        try:
            library = _open(path)
        except OSError as error:
            warn(f"Ignoring {path} ({str(error).splitlines()[0]}); delete it or build it again.")
            continue
        if path.stat().st_mtime >= edited:
            return library
        outdated = path, library
    try:
        return _open_own(settings, source)
    except _CannotBuild as error:
        if outdated is None:
            raise
        warn(f"Using {outdated[0]}, which is older than its source. {error}")
        return outdated[1]


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    if not hasattr(library, "df_version") or library.df_version() != VERSION:
        raise OSError("it was built from another version of Deltafin")
    return library


def _open_own(settings: Settings, source: Path) -> ctypes.CDLL:
    digest = hashlib.sha256(repr((FLAGS, platform.system().lower(), platform.machine())).encode())
    for path in source_files(source):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    target = settings.user_cache_dir / "kernels" / f"fused_gemv-{digest.hexdigest()[:16]}.so"
    try:
        return _open_cached(settings, source, target)
    except OSError as error:
        reason = error.strerror or error
        warn(f"Cannot keep the kernel in {target.parent} ({reason}), so it is built for this run only.")
    try:
        with tempfile.TemporaryDirectory(prefix="deltafin-") as folder:
            return _open(_compile(settings, source, Path(folder) / target.name))
    except OSError as error:
        raise _CannotBuild(
            f"Cannot build and load the kernel ({error}); set XDG_CACHE_HOME to a folder where programs may be run."
        ) from None


def _open_cached(settings: Settings, source: Path, target: Path) -> ctypes.CDLL:
    if library := _open_if_whole(target):
        return library
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if library := _open_if_whole(target):  # another process built it while we waited
            return library
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            built = _compile(settings, source, Path(folder) / target.name)
            target.with_suffix(".sha256").write_bytes(_checksum(built))
            os.replace(built, target)
        return _open(target)


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def _open_if_whole(path: Path) -> ctypes.CDLL | None:
    """Loading a library that a power cut left short would kill the process, so its bytes are checked first."""
    try:
        return _open(path) if _checksum(path) == path.with_suffix(".sha256").read_bytes() else None
    except OSError:
        return None


def _how_to_get_a_compiler() -> str:
    if host.ON_MAC:
        return "install Apple's with `xcode-select --install`"
    return "install one with `sudo apt install clang` or `sudo dnf install clang`"


def find_compilers(settings: Settings) -> list[list[str]]:
    if settings.compiler is None:
        found = [[path] for name in ("clang", "cc", "gcc") if (path := shutil.which(name))]
        if not found:
            raise _CannotBuild(f"Deltafin needs a C compiler to build its kernel; {_how_to_get_a_compiler()}.")
        return found
    try:
        command = [settings.compiler] if shutil.which(settings.compiler) else shlex.split(settings.compiler)
    except ValueError:
        command = []
    if not command or not shutil.which(command[0]):
        raise _CannotBuild(f"CC={settings.compiler!r} is not a C compiler; unset it, or {_how_to_get_a_compiler()}.")
    return [command]


def _compile(settings: Settings, source: Path, target: Path) -> Path:
    compilers = find_compilers(settings)
    say("Building the CPU kernel (once, up to half a minute)...")
    # Under Rosetta, Python and the compiler may not agree on what this machine is.
    architecture = ["-arch", platform.machine()] if host.ON_MAC else []
    failures = []
    for compiler in compilers:
        result = processes.run([*compiler, *FLAGS, *architecture, "-o", str(target), str(source)])
        if result.returncode == 0:
            return target
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
        failures.append(f"{compiler[0]} could not build the kernel ({reason.strip()})")
    raise _CannotBuild(f"{failures[0]}; set CC to a working C compiler, or {_how_to_get_a_compiler()}.")
