"""What the tests of text and of the command line share."""

import functools

import support
from deltafin.text.reply import ReplyParser
from deltafin.text.tokenizer import Tokenizer


@functools.cache
def mini_tokenizer():
    return Tokenizer.load(support.MINI)


def parse(tokenizer, ids, thinking=True, chunk=1):
    """Reasoning, content, (name, arguments) of each call, and whether a stop token came."""
    parser = ReplyParser(tokenizer, thinking)
    pieces = [parser.feed(ids[start : start + chunk]) for start in range(0, len(ids), chunk)] + [parser.finish()]
    calls = [(call.name, call.arguments) for piece in pieces for call in piece.calls]
    return "".join(p.reasoning for p in pieces), "".join(p.content for p in pieces), calls, parser.stopped
