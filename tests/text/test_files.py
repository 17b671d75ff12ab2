"""Prompt and message files as editors, Windows and shells save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.errors import DeltafinError
from deltafin.text.conversation import read_messages, write_messages
from deltafin.text.files import read_text

TEXT = "  Café 東京 🌧\n\n\tsecond line "
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("tail", ["", "\n", "\n\n \t\n"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, newline, tail):
    path = tmp_path / "my file"
    path.write_text(TEXT + tail, encoding, newline=newline)
    assert read_text(path) == TEXT
    path.write_text(json.dumps(MESSAGES, indent=1, ensure_ascii=False) + tail, encoding, newline=newline)
    assert read_messages(path) == MESSAGES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\ncafé au lait".encode("cp1252"), r"not UTF-8 text \(see line 2\)"),
        ("text".encode("utf-16")[:-1], "not UTF-16 text"),
        (b"PK\x03\x04\x00\x00\x00\x00", "not text"),
    ],
)
def test_a_file_that_is_not_unicode_text_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(DeltafinError, match=cause):
        read_text(tmp_path / "f")


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "f", "wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(DeltafinError, match="over 256 MiB"):
        read_text(tmp_path / "f")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "f").write_text("x")
    assert read_text("~/f") == "x"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"role": "user",}]', "comma.* line 2"),
        ("\n", "empty"),
        ("```json\n[]\n```", "Markdown fence"),
        ("// mine\n[]", "comment"),
        ('[{"role": "user", "text": "Hi"}]', 'no "content"'),
        ('{"messages": []}', "not a list"),
        ('[{"content": "x"}]', "with roles"),
        ("[" * 100_000, "not a list"),
    ],
    ids=lambda text: text[:12],
)
def test_a_wrong_messages_file_is_refused_with_an_example(tmp_path, text, cause):
    (tmp_path / "f").write_text(text)
    with pytest.raises(DeltafinError, match=f'{cause}.*"role": "user"'):
        read_messages(tmp_path / "f")


@given(st.text(st.characters(exclude_categories=["Cs"]) | st.just("\ud800")))
def test_a_saved_conversation_loads_unchanged_and_is_private(tmp_path, content):
    messages = [{"role": "assistant", "content": content + "\r\n\n"}]
    write_messages(tmp_path / "chat.json", messages)
    assert read_messages(tmp_path / "chat.json") == messages
    assert (tmp_path / "chat.json").stat().st_mode & 0o077 == 0
