"""The tokenizer's rules, on the mini vocabulary."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from deltafin.errors import DeltafinError
from deltafin.text.tokenizer import Tokenizer
from textkit import mini_tokenizer


@pytest.fixture
def folder(tmp_path):
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copyfile(support.MINI / name, tmp_path / name)
    return tmp_path


def doubling_tokenizer():
    """Merges runs of `a` and of blanks into sixteens, so that a cut after 25,000 = 16n + 8 shows in the ids."""
    merges = [character * 2**power for character in (b"a", b" ") for power in range(1, 5)]
    return Tokenizer({token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merges)})


def test_special_ids_follow_the_vocabulary():
    tokenizer = mini_tokenizer()
    assert (tokenizer.eos, tokenizer.end, tokenizer.open, tokenizer.close, tokenizer.sep) == (577, 578, 579, 580, 581)
    assert (tokenizer.vocab_size, tokenizer.stop_ids) == (832, {577, 578})
    assert doubling_tokenizer().end == 266


def test_special_spellings_are_ids_only_in_special_mode():
    tokenizer, text = mini_tokenizer(), "[BOS]<|sep|><|reserved_token_600|>[PAD]"
    assert tokenizer.encode(text, special=True) == [576, 581, 600, 831]
    assert max(tokenizer.encode(text, special=False)) < 576
    assert tokenizer.decode([576, 581, 600, 831]) == text


@given(st.text())
def test_any_text_comes_back_with_nothing_added(text):
    assert mini_tokenizer().decode(mini_tokenizer().encode(text, special=False)) == text


def test_broken_characters_become_the_replacement_character():
    tokenizer = mini_tokenizer()
    assert tokenizer.encode("a\ud800", special=False) == tokenizer.encode("a\ufffd", special=False)
    assert tokenizer.decode(tokenizer.encode("𩸽", special=False)[:-1]) == "\ufffd"


def test_an_id_beyond_the_vocabulary_has_no_text():
    assert mini_tokenizer().decode([-1, 832]) == ""


@pytest.mark.parametrize(
    "pieces",
    [["a" * 25_000, "a" * 25_000, "a" * 9], ["b" + " " * 25_000, " " * 9], ["aaaa " * 79_999 + "b, aa", "aa"]],
    ids=["run", "blank run", "slice"],
)
def test_long_input_is_cut_where_moonshot_cuts_it(pieces):
    tokenizer, text = doubling_tokenizer(), "".join(pieces)
    expected = [i for piece in pieces for i in tokenizer.encoding.encode_ordinary(piece)]
    assert expected != tokenizer.encoding.encode_ordinary(text)
    assert tokenizer.encode(text, special=False) == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"".join(data.splitlines(keepends=True)[:-1]),
        lambda data: data.replace(b" 300\n", b" 301\n"),
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
    ids=["empty", "cut", "cut at a line's end", "rank twice", "LFS pointer"],
)
def test_a_damaged_vocabulary_is_named(folder, damage):
    path = folder / "tiktoken.model"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DeltafinError, match="tiktoken.model.*download"):
        Tokenizer.load(folder)


@pytest.mark.parametrize("added", [None, [], {"x": 1}, {"578": {"content": 5}}, {"578": {"content": "<|im_end|>"}}])
def test_a_damaged_or_foreign_list_of_special_tokens_is_named(folder, added):
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with pytest.raises(DeltafinError, match="tokenizer_config.json.*download"):
        Tokenizer.load(folder)


def test_a_vocabulary_checked_out_with_crlf_is_the_same(folder):
    path = folder / "tiktoken.model"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Tokenizer.load(folder).decode(range(832)) == mini_tokenizer().decode(range(832))
