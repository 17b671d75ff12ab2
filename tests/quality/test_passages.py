import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.errors import DeltafinError
from deltafin.quality.passages import Entry, make_passages, read_entries
from deltafin.text.tokenizer import Tokenizer
from support import MINI

TOKENIZER = Tokenizer.load(MINI)
TEXTS = ["Saturn has many moons.", "土星\u2028 and <|sep|>"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def texts_in(path, content):
    path.write_bytes(content)
    return [entry.fields["text"] for entry in read_entries(str(path))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_as_people_save_them_read_as_clean_ones(encoding, line_end, tmp_path):
    def saved(text):
        return (text + "\n\n").replace("\n", line_end).encode(encoding)

    assert texts_in(tmp_path / "a.jsonl", saved(JSONL)) == TEXTS
    assert texts_in(tmp_path / "unnamed", saved("\n" + JSONL)) == TEXTS
    assert texts_in(tmp_path / "a.json", saved(json.dumps([{"text": text} for text in TEXTS], indent=2))) == TEXTS
    assert texts_in(tmp_path / "a.txt", saved("one\n\ntwo")) == ["one\n\ntwo"]


def test_a_text_that_starts_like_json_is_text(tmp_path):
    assert texts_in(tmp_path / "a.txt", b'{"text": "a"}\nis JSON.') == ['{"text": "a"}\nis JSON.']


def test_a_broken_line_of_a_jsonl_file_is_named(tmp_path):
    with pytest.raises(DeltafinError, match="a.jsonl, line 3 is not a JSON object"):
        texts_in(tmp_path / "a.jsonl", (JSONL + '{"text": "cut').encode())


@pytest.mark.parametrize("fields", [{}, {"text": 5}, {"ids": "1,2"}, {"ids": [1, 2.0]}, {"messages": []}])
def test_a_line_with_nothing_to_score_is_named(fields):
    with pytest.raises(DeltafinError, match='line 7 has nothing to score; give it "text"'):
        make_passages([Entry("line 7", fields)], TOKENIZER, 8, None)


def test_markup_in_a_text_stays_text():
    (passage,) = make_passages([Entry("", {"text": "a <|sep|>"})], TOKENIZER, 64, None)
    assert TOKENIZER.sep not in passage.ids


@given(st.integers(2, 60), st.integers(2, 12), st.none() | st.integers(1, 70))
def test_every_token_but_the_first_is_scored_once(length, window, max_tokens):
    passages = make_passages([Entry("", {"ids": list(range(length))})], TOKENIZER, window, max_tokens)
    assert [passage.ids[n] for passage in passages for n in passage.targets] == list(range(1, length))[:max_tokens]
    assert all(len(passage.ids) <= window and passage.targets[-1] == len(passage.ids) - 1 for passage in passages)
