"""Which files a folder gives."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin.documents import folders
from deltafin.documents.folders import read_folder
from deltafin.errors import InputError
from deltafin.text.attachments import attach
from documentkit import BLANK, pdf


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def test_a_folder_gives_its_text_in_order_and_lists_what_it_took_and_left(tmp_path):
    fill(
        tmp_path,
        {"outside/secret.txt": "x", ".git/info/exclude": "mine.txt", ".gitignore": "*.log\r\n/project/top.txt"},
    )
    texts = dict.fromkeys(
        ["z.py", "a/b.py", "a/keep.log", "a/gen/x.py", "gen/y.py", "a.log", "top.txt", "mine.txt"], "x"
    )
    others = {".env": "KEY", "a/.gitignore": "!keep.log\ngen/", "a.pdf": pdf(BLANK), "a.bin": b"\1\0", "e\x1b.py": ""}
    folder = fill(tmp_path / "project", texts | others | {"notes.txt": "Café".encode("utf-16")})
    for name, target in (("out", tmp_path / "outside"), ("out.txt", tmp_path / "outside/secret.txt"), ("env", ".env")):
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe")
    said = []
    names = [file.name for file in attach([folder], said.append)]
    assert names == [f"project/{name}" for name in ("a/b.py", "a/keep.log", "gen/y.py", "notes.txt", "z.py")]
    assert [line.replace(str(folder), "it") for line in said] == [
        "Taken from it: a/b.py, a/keep.log, gen/y.py, notes.txt, z.py",
        "Left out of it (hidden): .env, a/.gitignore",
        "Left out of it (in .gitignore): a/gen/, a.log, mine.txt, top.txt",
        "Left out of it (not text): a.bin",
        "Left out of it (a PDF document): a.pdf",
        "Left out of it (empty): e .py",
        "Left out of it (a link): env, out, out.txt",
        "Left out of it (not a plain file): pipe",
    ]


def test_files_of_one_name_are_told_apart(tmp_path):
    fill(tmp_path, dict.fromkeys(names := ["v1/src/a.py", "v2/src/a.py", "v2/b.py"], "x"))
    assert [file.name for file in attach([tmp_path / name for name in names])] == [*names[:2], "b.py"]


def test_a_folder_with_too_much_or_nothing_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="gives no text file"):
        attach([fill(tmp_path, {".hidden": "x"})])
    fill(tmp_path, dict.fromkeys("abc", "x"))
    for limit in ("MOST_ENTRIES", "MOST_DOCUMENTS", "MOST_TEXT_BYTES"):
        with monkeypatch.context() as patch, pytest.raises(InputError, match="has over"):
            patch.setattr(folders, limit, 2)
            read_folder(tmp_path)


NAMES = ["a", "b", "ab", "a.c", "#b", "a b", "*"]
GLOBS = st.sampled_from(["a", "b", "*", "**", "a*", "?", "*.c", "[ab]", "[^a]", "[!b]*", "\\#b", "#b", "a\\ b", "\\*"])
RULES = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/"]),
    st.lists(GLOBS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", "  "]),
).map("".join)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    paths = [Path(*parts, name) for parts in ("", "a", "b", "ab", "aa", "aba") for name in NAMES]
    files = {str(path): "x" for path in paths if not any(path in other.parents for other in paths)}
    subprocess.run(["git", "init", "-q", folder := fill(tmp_path_factory.mktemp("repository"), files)], check=True)
    return folder


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@settings(max_examples=int(os.environ.get("EXAMPLES", 30)))
@given(outer=st.lists(RULES, max_size=4), inner=st.lists(RULES, max_size=3))
def test_a_folder_leaves_out_what_git_does(repository, outer, inner):
    fill(repository, {".gitignore": "\n".join(outer), "a/.gitignore": "\n".join(inner)})
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "--others", "--exclude-standard"], cwd=repository, text=True
    )
    assert set(read_folder(repository).taken) == {name for name in listed.split("\0") if name and ".git" not in name}
