"""The JSON that an install keeps about itself. Each record carries the format's version and its own checksum."""

import hashlib
import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object

VERSION = 1  # of everything in docs/install-format.md, except the manifest of a share or a worker


class NewerFormat(DeltafinError):
    """The file is sound as far as this release can tell, so it must not be replaced."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def file_digest(path: Path) -> str | None:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def refuse_newer(record: dict[str, Any], path: Path, newest: int = VERSION) -> None:
    version = record.get("version")
    if type(version) is int and version > newest:
        raise NewerFormat(
            f"{path} has format version {version}, from a newer Deltafin than this one; update Deltafin to use it."
        )


def known(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    """The keys that are fields of the dataclass, since a later release may add some without raising the version."""
    return {spec.name: record[spec.name] for spec in fields(kind) if spec.name in record}


def write_record(path: Path, content: dict[str, Any], version: int = VERSION) -> None:
    record = json.loads(json.dumps({"version": version, **content}))  # as it will be read: keys become strings
    with atomic_write(path) as file:
        file.write(json.dumps(record | {"checksum": digest(record)}).encode() + b"\n")


def read_record(path: Path, fix: str, newest: int = VERSION) -> dict[str, Any]:
    record = read_json_object(path, fix, 256 << 20)
    refuse_newer(record, path, newest)
    if record.pop("checksum", None) != digest(record):
        raise DeltafinError(f"{path} is damaged (its checksum is wrong); {fix}.")
    del record["version"]
    return record
