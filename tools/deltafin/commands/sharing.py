"""What `kimi_run.py`, the terminal chat and batches share: their model, `--dry-run`, and word of a long wait."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from typing import Any

from deltafin import console
from deltafin.client import ServerError, ServerGone
from deltafin.engine.estimate import Estimate
from deltafin.remote import Requests, SharedModel
from deltafin.settings import Settings, command_line
from deltafin.text.attachments import AttachedFile

LONG_S = 60.0
MOST_DESCRIBED = 10  # documents, one by one
_NOTHING = Estimate(0, 0, 0, 0, 0.0, 0.0, 0, 0.0, measured=True)


def open_shared(arguments: argparse.Namespace, settings: Settings, **options: Any) -> SharedModel:
    return SharedModel(settings, arguments.model, arguments.demo, arguments.trust_remote_code, **options)


def describe(model: SharedModel, files: Sequence[AttachedFile], pictures: bool = True) -> list[str]:
    """What they cost. Call it before their message is rendered, so that a refusal names the file."""
    summaries = [model.parser.measure(file.name, file.data) for file in files if file.name is not None]
    words = list(map(str, summaries))
    if len(words) > MOST_DESCRIBED:
        words = [f"a set of {len(words):,} documents ({sum(each.tokens for each in summaries):,} tokens)"]
    for file in (file for file in files if file.name is None):
        picture = file.check(model.images)
        words += [f"{file.path.name} ({picture.width}x{picture.height}, {picture.tokens} tokens)"] * pictures
    return words


def say_if_long(model: SharedModel, work: Requests) -> None:
    with contextlib.suppress(ServerError, ServerGone):  # the run itself deals with either
        if (estimate := model.estimate(work)).seconds > LONG_S:
            console.say(_wait_in_words(estimate, work))
        if model.server:  # an engine says this itself, but the server's says it to its log
            _say_downloads(model, estimate)


def dry_run(model: SharedModel, work: Requests, as_json: bool, rows: int | None = None) -> int:
    """`rows` counts all of a batch's, and `work` is then those that are not finished."""
    if work:
        model.join_server(work, dry_run=True)
    estimate = model.estimate(work) if work else _NOTHING
    _say_downloads(model, estimate)
    counts = {} if rows is None else {"rows": rows, "already_finished": rows - len(work)}
    if as_json:
        print(json.dumps({"dry_run": True, **counts, **estimate._asdict(), "server": model.server is not None}))
        return 0
    if counts:
        print("{rows:,} rows, of which {already_finished:,} are finished already.".format(**counts))
    if work:
        print(f"{estimate.prompt_tokens:,} prompt tokens, of which {estimate.saved_tokens:,} are saved already.")
        if estimate.saved_reply_tokens:
            print(f"{estimate.saved_reply_tokens:,} tokens of unfinished replies are saved too.")
        print(_wait_in_words(estimate, work))
    return 0


def _say_downloads(model: SharedModel, estimate: Estimate) -> None:
    """Those of a streaming install. With a pool, the workers may hold what is missing here."""
    missing = estimate.prompt_tokens - estimate.saved_tokens
    if missing and not model.settings.workers and (notice := model.weights.download_notice(missing)):
        console.say(notice)


def _wait_in_words(estimate: Estimate, work: Requests) -> str:
    whole, first = console.duration(estimate.seconds), console.duration(estimate.first_token_seconds)
    replies = "a reply of" if sum(len(parsed.requests) for parsed in work) == 1 else "replies of up to"
    behind = f", behind {estimate.requests_ahead} on the server" * bool(estimate.requests_ahead)
    sentences = [
        f"This will take about {whole} for {replies} {estimate.reply_tokens:,} tokens:",
        f"{first} until the first token{behind}, then {estimate.seconds_per_token:.2f} s for each.",
    ]
    if any(parsed.had_images for parsed in work):
        sentences.append("Looking at the pictures comes on top.")
    if not estimate.measured:
        sentences.append(f"That is a guess until a run or `{command_line('doctor')}` has measured this machine.")
    return " ".join(sentences)
