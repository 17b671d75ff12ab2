"""A recorded answer, `{"version", "request", "response"}`, as the token ids that the endpoint's model saw.

Endpoints differ in what a chat's logprobs cover: every generated token, markup included; the reasoning and the
content; or the content alone. Whatever they leave out is put back as context and not scored.
"""

import contextlib
import itertools
import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deltafin.console import warn
from deltafin.errors import DeltafinError, InputError
from deltafin.server.dialects.chat_request import read_chat
from deltafin.text.chat import render_chat
from deltafin.text.tokenizer import Tokenizer

VERSION = 1


class RecordedToken(NamedTuple):
    spelling: bytes
    logprob: float


@dataclass
class Answer:
    ids: list[int]  # the prompt's, then the answer's
    targets: list[int] = field(default_factory=list)
    nll: float = 0.0

    def add_scored(self, ids: list[int], tokens: list[RecordedToken]) -> None:
        self.targets += range(len(self.ids), len(self.ids) + len(ids))
        self.ids += ids
        self.nll -= math.fsum(token.logprob for token in tokens)


def recorded_tokens(response: Any) -> list[RecordedToken] | None:
    """The first choice's tokens, from a chat's logprobs or a completion's. None if it has no usable ones."""
    try:
        logprobs = response["choices"][0]["logprobs"]
        if logprobs.get("content") is not None:
            pairs = [(bytes(list(t.get("bytes") or _bytes(t["token"]))), t["logprob"]) for t in logprobs["content"]]
        else:
            pairs = list(zip(map(_bytes, logprobs["tokens"]), logprobs["token_logprobs"], strict=True))
        tokens = [RecordedToken(spelling, float(logprob)) for spelling, logprob in pairs]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        return None
    return tokens if all(math.isfinite(token.logprob) for token in tokens) else None


def align(record: dict[str, Any], tokenizer: Tokenizer, origin: str) -> Answer:
    if record.get("version", VERSION) != VERSION:
        raise DeltafinError(f"{origin} is a recording of version {record['version']!r:.20}; update Deltafin.")
    request, tokens = record.get("request"), recorded_tokens(record["response"])
    if not isinstance(request, dict) or tokens is None:
        raise DeltafinError(f'{origin} lacks its "request" or the logprobs of its "response"; record it again.')
    choice = record["response"]["choices"][0]
    try:
        if "messages" in request:
            return _align_chat(request, choice.get("message"), tokens, tokenizer, origin)
        return _align_completion(request, choice.get("text"), tokens, tokenizer, origin)
    except InputError as error:
        raise DeltafinError(f"{origin}: {error}") from None


def _align_completion(
    request: dict[str, Any], text: Any, tokens: list[RecordedToken], tokenizer: Tokenizer, origin: str
) -> Answer:
    prompt = request.get("prompt")
    ids = tokenizer.encode(prompt, special=True) if isinstance(prompt, str) else prompt
    if not ids or not isinstance(ids, list) or any(type(token_id) is not int for token_id in ids):
        raise InputError("prompt must be a string or a list of token ids, and not empty.")
    if request.get("echo") or not isinstance(text, str):
        raise InputError("the answer must be the generated text alone; record it again without echo.")
    answer = Answer(list(ids))
    answer.add_scored(_token_ids(tokens, text, tokenizer, origin), tokens)
    return answer


def _align_chat(
    request: dict[str, Any], message: Any, tokens: list[RecordedToken], tokenizer: Tokenizer, origin: str
) -> Answer:
    prompt = render_chat(tokenizer, read_chat(request))
    answer = Answer(list(prompt.ids))
    markup = set(tokenizer.special_tokens.values()) - tokenizer.stop_ids
    if any(_token_id(token, tokenizer) in markup for token in tokens):
        answer.add_scored(_token_ids(tokens, _joined(tokens).decode(errors="replace"), tokenizer, origin), tokens)
        return answer

    message = message if isinstance(message, dict) else {}
    reasoning = str(message.get("reasoning_content") or message.get("reasoning") or "")
    content = str(message.get("content") or "")
    thought, said = _split_at_content(tokens, reasoning, content, tokenizer)
    if thought:
        answer.add_scored(_token_ids(thought, reasoning, tokenizer, origin), thought)
    elif prompt.thinking:
        answer.ids += tokenizer.encode(reasoning, special=False)
    if prompt.thinking:
        for control, tag in ((tokenizer.close, "think"), (tokenizer.open, "response")):
            answer.ids += [control, *tokenizer.encode(tag, special=False), tokenizer.sep]
    answer.add_scored(_token_ids(said, content, tokenizer, origin), said)
    return answer


def _split_at_content(
    tokens: list[RecordedToken], reasoning: str, content: str, tokenizer: Tokenizer
) -> tuple[list[RecordedToken], list[RecordedToken]]:
    """The reasoning's tokens, if they were recorded, and the content's."""
    text_tokens = list(itertools.takewhile(lambda t: _token_id(t, tokenizer) not in tokenizer.stop_ids, tokens))
    spelt = _joined(text_tokens).decode(errors="replace")
    if spelt == content:
        return [], text_tokens
    if spelt == reasoning + content:
        ends = itertools.accumulate(len(token.spelling) for token in text_tokens)
        reasoning_bytes = len(reasoning.encode())
        count = sum(end <= reasoning_bytes for end in ends) if content else len(text_tokens)
        return text_tokens[:count], text_tokens[count:]
    raise InputError("its logprobs spell neither its content nor its reasoning and content; leave this line out.")


def _token_ids(tokens: list[RecordedToken], text: str, tokenizer: Tokenizer, origin: str) -> list[int]:
    """The endpoint's own split if it can be recovered. Otherwise ours of the same text, so totals still compare."""
    ids = [token_id for token in tokens if (token_id := _token_id(token, tokenizer)) is not None]
    # Some endpoints spell part of a character as U+FFFD, which is also a token in its own right.
    garbled = "\ufffd".encode() in _joined(tokens) and not tokenizer.decode(ids).startswith(text)
    if len(ids) == len(tokens) and not garbled:
        return ids
    warn(f"{origin}: the recorded tokens are not all in this vocabulary, so the text is split anew.")
    return tokenizer.encode(text, special=False)


def _token_id(token: RecordedToken, tokenizer: Tokenizer) -> int | None:
    try:
        return tokenizer.encoding.encode_single_token(token.spelling)
    except KeyError:
        return None


def _bytes(token: str) -> bytes:
    """OpenAI spells a token that is not whole UTF-8 as `bytes:\\xe2\\x80`."""
    if token.startswith("bytes:") and re.search(r"\\x[0-9a-f]{2}", token):
        with contextlib.suppress(UnicodeError):
            return token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1")
    return token.encode(errors="replace")


def _joined(tokens: list[RecordedToken]) -> bytes:
    return b"".join(token.spelling for token in tokens)
