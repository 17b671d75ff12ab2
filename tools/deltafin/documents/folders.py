"""The text files of a folder, in the order of their names, without what git would ignore.

No link is followed. A target inside the folder is judged under its own name, so a link to `.env` leaks nothing.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from deltafin.documents import formats
from deltafin.documents.document import MOST_DOCUMENTS, MOST_TEXT_BYTES, TEXT_LIMIT
from deltafin.errors import InputError
from deltafin.pictures.picture import Refused

MOST_ENTRIES = 50_000  # files and folders that are looked at
_HEAD_BYTES = 8192


class Folder(NamedTuple):
    """The keys are paths relative to the folder."""

    taken: dict[str, bytes]
    left: dict[str, str]  # with the reason


class _Rule(NamedTuple):
    """A line of a .gitignore."""

    depth: int  # the parts of a path that lead to its folder
    patterns: list[str]  # one for each part below that
    ignores: bool
    only_folders: bool


def read_folder(path: Path) -> Folder:
    """Raises InputError as soon as it is past a limit."""
    top, folder, nbytes = path.resolve(), Folder({}, {}), 0
    try:
        waiting = _entries(top, _rules_above(top))
    except OSError as error:
        raise InputError(f"Cannot read the folder {path} ({error.strerror}); check its permissions.") from None
    while waiting:
        entry, rules = waiting.pop()
        is_folder = not entry.is_symlink() and entry.is_dir()
        name = entry.relative_to(top).as_posix() + ("/" if is_folder else "")
        try:
            if entry.name.startswith("."):
                raise Refused("hidden")
            if _is_ignored(entry, is_folder, rules):
                raise Refused("in .gitignore")
            if is_folder:
                waiting += _entries(entry, rules)
            else:
                folder.taken[name] = _text_file(entry)
                nbytes += len(folder.taken[name])
        except (Refused, OSError) as reason:
            folder.left[name] = str(getattr(reason, "strerror", reason))
        for count, most, what in (
            (nbytes, MOST_TEXT_BYTES, f"{TEXT_LIMIT} of text"),
            (len(folder.taken), MOST_DOCUMENTS, f"{MOST_DOCUMENTS:,} text files"),
            (len(folder.taken) + len(folder.left) + len(waiting), MOST_ENTRIES, f"{MOST_ENTRIES:,} files"),
        ):
            if count > most:
                raise InputError(f"The folder {path} has over {what}; name the folders or the files that matter.")
    return folder


def _entries(folder: Path, rules: list[_Rule]) -> list[tuple[Path, list[_Rule]]]:
    """Each with the rules that apply to it, in reverse order, since they are popped from a stack."""
    rules = rules + _rules_in(folder / ".gitignore", folder)
    return [(folder / name, rules) for name in sorted(os.listdir(folder), reverse=True)]


def _text_file(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file():
        raise Refused("a link" if path.is_symlink() else "not a plain file")
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
        if (kind := formats.kind_of(head)) or not formats.may_be_text(head):
            raise Refused(kind or "not text")
        if len(data := head + file.read(MOST_TEXT_BYTES)) > MOST_TEXT_BYTES:
            raise Refused(f"over {TEXT_LIMIT}")
    try:
        text = formats.decode(data)[0] if (plain := formats.utf8_text(data)) is None else plain
    except Refused:
        raise Refused("not text") from None
    if not text.strip():
        raise Refused("empty")
    return data


def _rules_above(top: Path) -> list[_Rule]:
    """The rules that the folder inherits, if it lies in a git repository."""
    root = next((folder for folder in (top, *top.parents) if os.path.exists(folder / ".git")), None)
    if root is None:
        return []
    above = (folder for folder in reversed(top.parents) if folder.is_relative_to(root))
    own = _rules_in(root / ".git/info/exclude", root)
    return own + [rule for folder in above for rule in _rules_in(folder / ".gitignore", folder)]


def _rules_in(file: Path, folder: Path) -> list[_Rule]:
    rules, lines = [], []
    with contextlib.suppress(OSError):
        if file.is_file() and not file.is_symlink():
            lines = os.fsdecode(file.read_bytes()).removeprefix("\ufeff").splitlines()
    for line in lines:
        line = re.sub(r"(?<!\\) +$", "", line)
        if line.startswith("#") or not (pattern := line.removeprefix("!").removesuffix("/")):
            continue
        pattern = re.sub(r"(?<!\\)\[\^", "[!", pattern)  # fnmatch negates a set only with !, and has no backslash
        pattern = re.sub(r"\\(.)", lambda m: f"[{m[1]}]" if m[1] in "*?[" else m[1], pattern)
        patterns = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
        if patterns[-1] == "**":  # it matches what is inside a folder, and not the folder itself
            patterns.append("*")
        rules.append(_Rule(len(folder.parts), patterns, not line.startswith("!"), line.endswith("/")))
    return rules


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rule]) -> bool:
    """The last rule that matches decides."""
    fitting = (rule for rule in reversed(rules) if is_folder or not rule.only_folders)
    return next((rule.ignores for rule in fitting if _matches(rule.patterns, path.parts[rule.depth :])), False)


def _matches(patterns: list[str], names: Sequence[str]) -> bool:
    reached = {0}  # the numbers of names that the patterns so far can stand for
    for pattern in patterns:
        if pattern == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatch.fnmatchcase(names[n], pattern)}
    return len(names) in reached
