"""Prompts are the same exactly as far as the model's input is, which ids alone do not tell."""

import hashlib
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.checkpoint.config import ModelConfig
from deltafin.engine.request import Request
from deltafin.errors import InputError
from support import MINI

PAD = 1  # also an ordinary token here
PARTS = st.lists(st.integers(0, 2) | st.tuples(st.sampled_from("ab"), st.integers(1, 3)), max_size=6)


def laid_out(parts, tower="one"):
    """The prompt of some ids and (pixels, tokens), and what the model is fed at each position."""
    ids, pictures, fed = [], [], []
    for part in parts:
        if isinstance(part, int):
            ids, fed = [*ids, part], [*fed, part]
        else:
            pictures.append((len(ids), SimpleNamespace(digest=repr(part), tokens=part[1])))
            ids, fed = ids + [PAD] * part[1], fed + [(part, row, tower) for row in range(part[1])]
    return Request(ids, pictures=pictures, tower=tower).prompt, fed


@given(PARTS, PARTS, PARTS, st.sampled_from(["one", "one", "another"]))
def test_two_prompts_share_exactly_the_positions_at_which_the_model_is_fed_alike(start, end, other_end, tower):
    (first, fed), (second, other_fed) = laid_out(start + end), laid_out(start + other_end, tower)
    lengths = range(min(len(fed), len(other_fed)) + 1)
    for length in lengths:
        is_same = fed[:length] == other_fed[:length]
        assert (first.key(length) == second.key(length)) == second.data.startswith(first.prefix(length).data) == is_same
        assert first.key(length) == first.prefix(length).key() == first.extended([7]).key(length)
        assert first.shared_length(first.prefix(length).data) == length
    assert first.shared_length(second.data) == max(n for n in lengths if fed[:n] == other_fed[:n])


def test_the_key_of_a_text_is_the_hash_of_its_ids_even_if_a_picture_follows():
    prompt, _ = laid_out([2, 0, ("a", 2)])
    assert prompt.key(2) == hashlib.sha256(struct.pack("<2i", 2, 0)).hexdigest()[:32]


@pytest.mark.parametrize("starts", [(-1,), (4,), (0, 1), (3, 0)])
def test_pictures_that_do_not_fit_their_placeholders_are_refused(starts):
    pictures = [(start, SimpleNamespace(digest="a", tokens=2)) for start in starts]
    with pytest.raises(InputError, match="overlap or run past"):
        Request([PAD] * 5, pictures=pictures).check(ModelConfig.load(MINI))
