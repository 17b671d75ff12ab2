"""Token scores in the two layouts of the API: a list of objects for chat, and parallel lists for completions."""

import codecs
from collections.abc import Iterable
from typing import Any

from deltafin.engine.request import Score, Token
from deltafin.text.tokenizer import Tokenizer

_LEAST = -9999.0  # how OpenAI writes "impossible", since JSON has no infinity


def _label(piece: bytes) -> str:
    """A token that is part of a character gets a name of its own, so that two of them never share a key."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(tokenizer: Tokenizer, token: Token | None) -> dict[str, Any] | None:
    if token is None or token.score is None:
        return None

    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        piece = tokenizer.token_bytes(token_id)
        return {"token": _label(piece), "logprob": max(logprob, _LEAST), "bytes": list(piece)}

    top = [entry(*candidate) for candidate in token.score.top]
    return {"content": [entry(token.id, token.score.logprob) | {"top_logprobs": top}], "refusal": None}


class CompletionLogprobs:
    """Takes one choice's tokens in order, prompt first, and keeps count of where each starts in the text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def take(self, tokens: Iterable[Token]) -> dict[str, list[Any]]:
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            piece = self._tokenizer.token_bytes(token.id)
            lists["tokens"].append(_label(piece))
            lists["token_logprobs"].append(max(token.score.logprob, _LEAST) if token.score else None)
            lists["top_logprobs"].append(self._top(token.id, token.score) if token.score else None)
            lists["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(piece))
        return lists

    def _top(self, token_id: int, score: Score) -> dict[str, float]:
        """As at OpenAI, the token itself is listed even when it is not among the likeliest."""
        candidates = [*score.top, (token_id, score.logprob)]
        return {_label(self._tokenizer.token_bytes(other)): max(logprob, _LEAST) for other, logprob in candidates}
