"""`/tokenize` and `/detokenize`."""

from deltafin.engine.request import check_ids
from deltafin.errors import InputError
from deltafin.server.body import Fields
from deltafin.server.dialects.chat_request import read_conversation
from deltafin.server.dialects.completions import read_ids, read_prompts
from deltafin.server.parsing import RequestParser


def tokenize(parser: RequestParser, body: Fields) -> list[int]:
    """What the model would be fed, even if it is beyond the context."""
    if body.get("prompt") is None:
        return parser.tokens(read_conversation(body), body.flag("add_generation_prompt", default=True))
    if body.get("messages") is not None:
        raise InputError("Both `prompt` and `messages` are given; send one of them.", "prompt")
    ids, *others = read_prompts(body, parser.tokenizer)
    if others:
        body.refuse("prompt", "one prompt")
    check_ids(ids, parser.config.vocab_size, "prompt")
    return ids


def detokenize(parser: RequestParser, body: Fields) -> str:
    ids = read_ids(body, "tokens", body.get("tokens"), "a list of token ids")
    check_ids(ids, parser.config.vocab_size, "tokens")
    return parser.tokenizer.decode(ids)
