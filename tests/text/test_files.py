"""Prompt and message files as editors, Windows and shells save them."""

import json
import sys

import chardet
import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from deltafin.errors import DeltafinError
from deltafin.text.files import read_text
from deltafin.text.message_files import is_saved_conversation, read_messages, write_messages

TEXT = "  Café 東京 🌧\n\n\tsecond line "
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
@pytest.mark.parametrize(("newline", "tail"), [("\n", ""), ("\r\n", "\n"), ("\r", "\n\n \t\n")])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, newline, tail):
    path = tmp_path / "my file"
    path.write_text(TEXT + tail, encoding, newline=newline)
    assert read_text(path) == TEXT
    path.write_text(json.dumps(MESSAGES, indent=1, ensure_ascii=False) + tail, encoding, newline=newline)
    assert read_messages(path) == MESSAGES


@pytest.mark.parametrize(
    ("text", "encoding", "named"),
    [
        ("Wie groß ist München? “Ein Café” kostet 5 €.", "cp1252", "cp1252"),
        ('日本の首都はどこですか？ "a\\n~b" を説明してください。', "shift_jis", "cp932"),
        ("中国的首都是哪里？请用一句话回答。", "gbk", "gb18030"),
        ("Привет! Расскажи о спутниках Сатурна.", "cp1251", "cp1251"),
        ("Plain English, as Notepad saves it.", "utf-16", "utf-16"),
        ("Plain English.", "ascii", None),
        (TEXT, "utf-8", None),
        (TEXT, "utf-8-sig", None),
    ],
)
def test_an_encoding_other_than_utf8_is_read_and_named(tmp_path, capsys, text, encoding, named):
    (tmp_path / "f").write_text(text, encoding)
    assert read_text(tmp_path / "f") == text
    said = capsys.readouterr().err
    assert f"is read as {named};" in said if named else said == ""


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("one\ntwo".encode("utf-16")[:-1], r"not text in utf-16 \(see line 2\)"),
        ("one\nvoilà, un café".encode()[:-1], r"not text in utf-8 \(see line 2\)"),
        (b"PK\x03\x04\x00\x00\x00\x00", "is a ZIP archive, and not plain text"),
        (b"a" * 5000 + b"\0", "does not look like text"),
        (bytes(range(1, 7)) + b"\x10", "does not look like text"),
        (b"\x89PNG\r\n\x1a\n", "is a picture, .* with --image"),
    ],
    ids=["cut utf-16", "cut utf-8", "zip", "nul", "controls", "png"],
)
def test_a_file_that_is_not_text_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(DeltafinError, match=cause):
        read_text(tmp_path / "f")


LOOKALIKES = [
    '<meta charset="shift_jis">',
    "# coding: cp1251\n",
    "+AGE-",
    "~{<:~}",
    "\\",
    "Ã©",
    "5×3÷2",
    "\t",
    "\n",
    "0",
]


@seed(7)
@settings(max_examples=100)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"])) | st.sampled_from(LOOKALIKES)).map("".join))
@example("x" * 300_000 + "é")
def test_utf8_is_never_taken_for_another_encoding(tmp_path, middle):
    (tmp_path / "f").write_text(f"a{middle}z", "utf-8")
    assert read_text(tmp_path / "f") == f"a{middle}z"


@pytest.mark.parametrize("text", ["\x1b[31mred\x1b(B\x1b[m", "\x1b$B$3$s\x1b(B", "%PDF-1.4 starts a PDF"])
def test_utf8_that_looks_binary_is_read(tmp_path, text):
    (tmp_path / "f").write_text(text, "utf-8")
    assert read_text(tmp_path / "f") == text


@pytest.mark.parametrize("version", [None, "5.2.0"])
def test_a_chardet_that_is_missing_or_too_old_gets_the_command_that_installs_it(tmp_path, monkeypatch, version):
    (tmp_path / "f").write_text("Hello")
    monkeypatch.setattr(chardet, "__version__", version)
    monkeypatch.setitem(sys.modules, "chardet", version and chardet)
    with pytest.raises(DeltafinError, match="pip install 'chardet>=7.8'"):
        read_text(tmp_path / "f")


@pytest.mark.parametrize("count", [1, 3])
def test_messages_are_read_as_a_list_as_lines_and_as_a_request(tmp_path, count, capsys):
    messages = MESSAGES * count
    forms = {
        "list": json.dumps(messages),
        "lines": "\n\n".join(map(json.dumps, messages)),
        "as jq prints them": "\n".join(json.dumps(message, indent=2) for message in messages),
        "request": json.dumps({"model": "kimi-k3", "messages": messages}),
    }
    for form, text in forms.items():
        (tmp_path / "f").write_text(text)
        assert read_messages(tmp_path / "f") == messages
        assert is_saved_conversation(tmp_path / "f") == (form == "list")
        assert ('not "model"' in capsys.readouterr().err) == (form == "request")


def test_a_file_without_end_is_refused():
    with pytest.raises(DeltafinError, match="over 3 MiB"):
        read_text("/dev/zero", 3 << 20)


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
        ('[{"role": "user", "text": "Hi", "at": 1, "by": 2}]', 'no "content", only "text"'),
        ('{"messages": "Hi"}', "not a list"),
        ('{"messages": []}\n{"messages": []}', "more than one conversation"),
        ('{"role": "user", "content": "Hi"}\n{"role": "user",\n', "not JSON.* line 2"),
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
