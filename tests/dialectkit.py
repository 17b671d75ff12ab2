"""The dialects with no server and no model: a body's prompt, and what is sent for a recorded reply."""

import functools
import json

import support
from deltafin.checkpoint.config import ModelConfig
from deltafin.engine.request import Token
from deltafin.server.answers import Answer
from deltafin.server.body import parse_body, to_json
from deltafin.server.dialects import dialect_at
from deltafin.server.parsing import RequestParser
from textkit import mini_tokenizer


@functools.cache
def mini_parser():
    return RequestParser(ModelConfig.load(support.MINI), mini_tokenizer())


def parsed(path, body):
    return dialect_at(path).read(mini_parser(), parse_body(json.dumps(body).encode()))


def written(path, body, ids, finish_reason="stop"):
    """What the server would send if the engine gave these tokens."""
    request = parsed(path, body)
    answer, encoder, sent = Answer(request, mini_tokenizer()), request.encoder(), []
    answer.send = lambda event: sent.append(encoder.frame(encoder.take(event)))
    (sequence,) = answer.sequences
    for token_id in ids:
        sequence.reply.append(token_id)
        if sequence.listener.on_token(Token(token_id)):
            break
    sequence.finish_reason = finish_reason
    sequence.listener.on_end(sequence)
    sent.append(encoder.closing(encoder.take(answer.finished())))
    return (b"".join(sent) if request.stream else to_json(encoder.whole())).decode()
