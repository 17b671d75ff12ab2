"""What a command and the server on its root say to each other.

The command parses a request itself, and sends token ids and prepared pictures. So none of the server's defaults can
change a prompt. Both must run the same source, which is why this format needs no version.
"""

import functools
import hashlib
from dataclasses import asdict, dataclass, replace
from typing import IO, Any

from deltafin import memory
from deltafin.checkpoint.weights import Weights
from deltafin.engine.request import Request, Sampling, Score, Setup, thinking_budget
from deltafin.pictures.picture import Picture, Size
from deltafin.protocol.body import Document
from deltafin.protocol.parsing import Limits, ParsedRequest, RequestParser
from deltafin.settings import PACKAGE_DIR
from deltafin.text.conversation import ReplyRules, Schema, Tool

ABOUT, ANSWER, CLOSE, ESTIMATE = (f"/commands/{name}" for name in ("about", "answer", "close", "estimate"))
_PLAIN_FIELDS = ("max_new", "branch_points", "top_logprobs", "score_prompt", "first_scored")


@functools.cache
def source_digest() -> str:
    """Of the package's Python files, which hold the versions of the arithmetic too."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE_DIR.rglob("*.py")))).hexdigest()


@dataclass(frozen=True)
class Offer:
    """All that decides which tokens a server gives."""

    label: str
    model_key: str
    choices: list[Any]  # as `LoadedModel.choices`
    layer_class: str
    setup: Setup
    limits: Limits
    max_context: int
    ram_gb: float | None
    saves_state: bool
    image_settings: list[Any]
    parallel: int  # the replies of a batch that it writes at once

    @classmethod
    def read(cls, document: Document) -> "Offer":
        setup = Setup(**document["setup"] | {"lossy": tuple(document["setup"]["lossy"])})
        return replace(cls(**document), setup=setup, limits=Limits(**document["limits"]))


def write_request(parsed: ParsedRequest, marks: Document) -> Document:
    """Each prompt is written once, however many samples it has. `marks` are fields for all of its requests."""
    return {
        "id": parsed.id,
        "thinking": parsed.thinking,
        "stop": parsed.stop,
        "n": parsed.samples,
        "marks": marks,
        "rules": asdict(parsed.rules) if parsed.rules.bind else None,
        "begun": parsed.begun,
        "prompts": [_write_prompt(request) for request in parsed.requests[:: parsed.samples]],
    }


def write_pixels(parsed: ParsedRequest) -> list[bytes]:
    """They follow the request as they are, since in JSON a long scan would take several times its memory."""
    return [picture.deflated for request in parsed.requests[:: parsed.samples] for _, picture in request.pictures]


def read_request(document: Document, parser: RequestParser, weights: Weights, pixels: IO[bytes]) -> ParsedRequest:
    """Raises InputError for what does not fit in this server."""
    thinking, requests = document["thinking"], []
    for prompt in document["prompts"]:
        biases = {int(token): bias for token, bias in prompt["sampling"]["logit_bias"].items()}
        request = Request(
            (),
            sampling=Sampling(**prompt["sampling"] | {"logit_bias": biases}),
            stop_ids=frozenset(prompt["stop_ids"]),
            thinking_budget=thinking_budget(parser.tokenizer, prompt["think_tokens"], thinking),
            pictures=[(start, _read_picture(picture, weights, pixels)) for start, picture in prompt["pictures"]],
            **{name: prompt[name] for name in _PLAIN_FIELDS},
            **document["marks"],
        )
        if rules := document["rules"]:
            request = replace(request, constraint=parser.constraint(_read_rules(rules), thinking, document["begun"]))
        requests.append(parser.with_prompt(request, prompt["ids"], "prompt"))
    return ParsedRequest(requests, thinking, document["stop"], id=document["id"]).with_samples(document["n"])


def write_score(score: Score | None) -> list[Any] | None:
    return None if score is None else [score.logprob, score.top]


def read_score(score: list[Any]) -> Score:
    return Score(score[0], tuple(map(tuple, score[1])))


def _write_prompt(request: Request) -> Document:
    return {name: getattr(request, name) for name in _PLAIN_FIELDS} | {
        "ids": request.prompt.ids,
        "sampling": asdict(request.sampling),
        "stop_ids": sorted(request.stop_ids),
        "think_tokens": request.thinking_budget and request.thinking_budget.tokens,
        "pictures": [(start, _write_picture(picture)) for start, picture in request.pictures],
    }


def _write_picture(picture: Picture) -> Document:
    fields = {name: value for name, value in vars(picture).items() if name != "preprocessor"}
    return fields | {"deflated": picture.nbytes}


def _read_picture(fields: Document, weights: Weights, pixels: IO[bytes]) -> Picture:
    decoded: Document = {"resized": Size(*fields["resized"]), "deflated": pixels.read(fields["deflated"])}
    picture = Picture(**fields | decoded, preprocessor=weights.vision().preprocessor)
    memory.reserve(picture.nbytes, "A picture").tie(picture)
    return picture


def _read_rules(fields: Document) -> ReplyRules:
    tools = [Tool(**tool | {"parameters": Schema(**tool["parameters"])}) for tool in fields["tools"]]
    decoded: Document = {"answer": fields["answer"] and Schema(**fields["answer"]), "tools": tools}
    return ReplyRules(**fields | decoded)
