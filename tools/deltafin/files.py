"""Small files, read with bounds and written whole or not at all."""

import contextlib
import fcntl
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from deltafin.errors import DeltafinError

F_FULLFSYNC = 51  # macOS only, where fsync leaves data in the drive's own cache
MAX_JSON_VALUES = 1 << 22  # a parsed value can take 50 times its text; K3's index has half a million


def sync(descriptor: int) -> None:
    """Return once the file's data would survive a power cut."""
    if sys.platform == "darwin":
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextlib.contextmanager
def atomic_write(path: Path, private: bool = False, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that takes `path`'s name only when the block ends without an error."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with open(descriptor, "wb") as file:
            if not private:
                with contextlib.suppress(OSError):  # exFAT has no modes
                    os.fchmod(descriptor, 0o644)
            yield file
            file.flush()
            if durable:
                sync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def parse_json_object(data: bytes, what: object, fix: str) -> dict[str, Any]:
    """`data` as a JSON object in any Unicode encoding, or an error that names `what` and gives `fix`."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise DeltafinError(f"{what} is damaged (it has over {MAX_JSON_VALUES:,} values); {fix}.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise DeltafinError(f"{what} is damaged (it is not a JSON object); {fix}.")
    return value


def read_json_object(path: Path, fix: str, max_bytes: int = 16 << 20) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size if size <= max_bytes else 0)
    except OSError as error:
        raise DeltafinError(f"Cannot read {path} ({error.strerror}); {fix}.") from None
    if size > max_bytes:
        raise DeltafinError(f"{path} is damaged (it is over {max_bytes >> 20} MiB); {fix}.")
    return parse_json_object(data, path, fix)


def keep_newest_lines(path: Path, most_bytes: int) -> None:
    """If a private log has outgrown `most_bytes`, cut it to the whole lines that fit in half of that."""
    if path.is_file() and path.stat().st_size > most_bytes:
        with open(path, "rb") as old, atomic_write(path, private=True, durable=False) as new:
            old.seek(-(most_bytes // 2), os.SEEK_END)
            old.readline()
            new.writelines(old)
