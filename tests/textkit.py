"""What the tests of the tokenizer, the chat prompt and the reply parser share."""

import functools

from hypothesis import strategies as st

import support
from deltafin.protocol.chat import read_chat
from deltafin.text.chat import render_chat
from deltafin.text.reply import ReplyParser
from deltafin.text.tokenizer import Tokenizer

_TRAPS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>", "[EOS]", "think", '"', "&quot;", "&", ' k="v"', "\r\n"]
TRICKY_TEXT = st.lists(st.sampled_from(_TRAPS) | st.text(max_size=4), max_size=5).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TRICKY_TEXT,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(TRICKY_TEXT, values, max_size=2),
    max_leaves=4,
)


@functools.cache
def mini_tokenizer():
    return Tokenizer.load(support.MINI)


def render_request(tokenizer, request, add_generation_prompt=True):
    """The prompt for a chat completion's body."""
    return render_chat(tokenizer, read_chat(request), add_generation_prompt)


def parse(tokenizer, ids, thinking=True, chunk=1):
    """Reasoning, content, and the name and arguments of each call."""
    parser = ReplyParser(tokenizer, thinking)
    pieces = [parser.feed(ids[start : start + chunk]) for start in range(0, len(ids), chunk)] + [parser.finish()]
    calls = [(call.name, call.arguments) for piece in pieces for call in piece.calls]
    return "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces), calls
