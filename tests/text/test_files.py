"""Prompt and message files as editors, Windows and shells save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.errors import DeltafinError
from deltafin.text.files import read_text
from deltafin.text.message_files import is_saved_conversation, read_messages, write_messages

TEXT = "  Café 東京 🌧\n\n\tsecond line "
MESSAGES = [{"role": "user", "content": TEXT}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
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
        ("東京は日本の首都、北京是中国的首都\n".encode("utf-16-le"), "may be UTF-16 without a byte order mark"),
        (bytes(range(1, 7)) + b"\x10", "control characters"),
    ],
)
def test_a_file_that_is_not_unicode_text_is_refused_with_the_cause(tmp_path, data, cause):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(DeltafinError, match=cause):
        read_text(tmp_path / "f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    "text",
    ["Привет", "ПРИВЕТ", "Я", "Γειά", "שלום", "مرحبا", "สวัสดี", "გამარჯობა", "नमस्ते दुनिया", "こんにちは 世界", "Hi"],
)
def test_any_alphabet_is_read_without_a_byte_order_mark(tmp_path, text, encoding):
    (tmp_path / "f").write_text(text, encoding)
    assert read_text(tmp_path / "f") == text


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\t\n\x1b0")))
def test_utf8_is_never_taken_for_another_encoding(tmp_path, middle):
    (tmp_path / "f").write_text(f"a{middle}z", "utf-8")
    assert read_text(tmp_path / "f") == f"a{middle}z"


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
