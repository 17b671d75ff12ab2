"""What a command shows of the model's work: the wait ahead, and then one reply.

The answer goes to stdout; progress, reasoning and speed go to stderr; the logits may go to a file.
"""

import contextlib
import dataclasses
import json
import os
import re
import sys
import tempfile
import threading
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
from tqdm import tqdm

from deltafin import console
from deltafin.client import ServerError, ServerGone
from deltafin.engine.estimate import Estimate
from deltafin.engine.request import Progress, Setup
from deltafin.errors import Cancelled, DeltafinError
from deltafin.protocol.answer import AnswerListener, Reply
from deltafin.protocol.events import Delta, Event, Wrote
from deltafin.protocol.parsing import ParsedRequest
from deltafin.remote import Requests, SharedModel
from deltafin.settings import command_line
from deltafin.text.attachments import AttachedFile
from deltafin.text.files import writing

LONG_S = 60.0  # a longer wait is announced
MOST_DESCRIBED = 10  # more documents than this are summed up, and not listed
_NOTHING = Estimate(0, 0, 0, 0, 0.0, 0.0, 0, 0.0, measured=True)
_BAR_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def describe(model: SharedModel, files: Sequence[AttachedFile], pictures: bool = True) -> list[str]:
    """Each file with its tokens. Call it before their message is rendered, so that a refusal names the file."""
    summaries = [model.parser.measure(file.name, file.data) for file in files if file.name is not None]
    words = list(map(str, summaries))
    if len(words) > MOST_DESCRIBED:
        words = [f"a set of {len(words):,} documents ({sum(each.tokens for each in summaries):,} tokens)"]
    for file in (file for file in files if file.name is None):
        picture = file.check(model.images)
        if pictures:
            words.append(f"{file.path.name} ({picture.width}x{picture.height}, {picture.tokens} tokens)")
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
    """Say what a streaming install must download. Not with a pool, whose workers may hold what is missing here."""
    missing = estimate.prompt_tokens - estimate.saved_tokens
    if missing and not model.settings.workers and (notice := model.weights.download_notice(missing)):
        console.say(notice)


def _wait_in_words(estimate: Estimate, work: Requests) -> str:
    whole, first = console.duration(estimate.seconds), console.duration(estimate.first_token_seconds)
    replies = "a reply of" if sum(len(parsed.requests) for parsed in work) == 1 else "replies of up to"
    behind = f", behind {estimate.requests_ahead} on the server" if estimate.requests_ahead else ""
    sentences = [
        f"This will take about {whole} for {replies} {estimate.reply_tokens:,} tokens:",
        f"{first} until the first token{behind}, then {estimate.seconds_per_token:.2f} s for each.",
    ]
    if any(parsed.had_images for parsed in work):
        sentences.append("Looking at the pictures comes on top.")
    if not estimate.measured:
        sentences.append(f"That is a guess until a run or `{command_line('doctor')}` has measured this machine.")
    return " ".join(sentences)


class LogitsFile:
    """A .npy file that is whole after every row, so memory stays level and a kill loses nothing.

    It checks the path at once. It replaces only earlier logits, and only once there is something to put there.
    """

    _FIX = "give --save-logits another place"

    def __init__(self, path: Path, vocab_size: int) -> None:
        self._path, self._vocab_size, self._rows = path, vocab_size, 0
        with writing(self._path, self._FIX):
            if not path.exists():
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
            elif path.is_file():
                with open(path, "r+b") as file:
                    if not self._holds_logits(file):
                        raise DeltafinError(f"{path} holds something other than this model's logits; {self._FIX}.")
            else:
                raise DeltafinError(f"{path} is not a plain file; give --save-logits a name such as logits.npy.")

    def append(self, logits: np.ndarray) -> None:
        self._write(np.asarray(logits, dtype="<f4").reshape(1, self._vocab_size))

    def finish(self) -> None:
        if not self._rows:
            self._write(np.empty((0, self._vocab_size), dtype="<f4"))

    def _write(self, rows: np.ndarray) -> None:
        with writing(self._path, self._FIX), open(self._path, "r+b" if self._rows else "wb") as file:
            if not self._rows:
                np.lib.format.write_array_header_1_0(file, self._header(0))
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
            file.seek(0)  # the header has spare room, so that its first dimension can grow in place
            np.lib.format.write_array_header_1_0(file, self._header(self._rows + len(rows)))
        self._rows += len(rows)

    def _holds_logits(self, file: BinaryIO) -> bool:
        """An empty file counts too. After a kill, up to one row may follow those that the header counts."""
        size, row_bytes = os.fstat(file.fileno()).st_size, 4 * self._vocab_size
        try:
            np.lib.format.read_magic(file)
            shape, _, kind = np.lib.format.read_array_header_1_0(file)
        except (ValueError, tokenize.TokenError):
            return size == 0
        return kind == "<f4" and shape[1:] == (self._vocab_size,) and size <= file.tell() + (shape[0] + 1) * row_bytes

    def _header(self, rows: int) -> dict[str, object]:
        return {"descr": "<f4", "fortran_order": False, "shape": (rows, self._vocab_size)}


class Display(AnswerListener):
    """`form` is "text", "ids" (for a model without a tokenizer) or "nothing" (progress only)."""

    def __init__(self, form: str = "text", logits: LogitsFile | None = None) -> None:
        self._form, self._logits = form, logits
        self._bars: dict[str, tqdm] = {}  # "prefill", "picture", and "waiting" for a worker
        self._picture = 0  # the one that its bar is for
        self._untimed = 0  # new tokens that took no decode time: replayed ones, and the first, which the prefill gives
        self._reused = 0
        self._in_reasoning = False
        self._open_line: TextIO | None = None  # the stream whose last line has no end yet

    @property
    def reply(self) -> Reply:
        return self.answer.replies[0]

    def follow(self, model: SharedModel, parsed: ParsedRequest, cancel: threading.Event) -> DeltafinError | None:
        """Show the reply until it ends or is cancelled. An error is returned, so that the text so far comes first."""
        with contextlib.closing(self):
            answer = model.submit(parsed, self, cancel)
            model.run_until(lambda: answer.ended)
        if not isinstance(answer.error, DeltafinError | Cancelled | None):
            raise answer.error
        return answer.error if isinstance(answer.error, DeltafinError) else None

    def on_event(self, event: Event) -> None:
        if isinstance(event, Wrote):
            if self._logits and (token := event.delta.token) and token.logits is not None:
                self._logits.append(token.logits)
            self.show(event.delta)

    def on_progress(self, progress: Progress) -> None:
        self._untimed = self._untimed or progress.new_tokens + (0 if progress.phase == "decode" else 1)
        self._show_waiting(progress.waiting_for)
        self._show_picture(progress)
        # After a replayed reply, a bar would break into the text; that is worth it only if the prompt is fed again.
        is_first = "prefill" not in self._bars
        if progress.phase != "prefill" or (is_first and progress.prompt_done == progress.prompt_tokens):
            return
        self._reused = progress.prompt_done if is_first else self._reused
        tokens = progress.prompt_tokens - self._reused
        bar = self._bar("prefill", f"Prefill, {_count(tokens, 'token')}", tokens)
        pass_tokens = min(progress.pass_tokens, progress.prompt_tokens - progress.prompt_done)
        done = progress.prompt_done - self._reused + pass_tokens * progress.layer / progress.layers
        bar.set_postfix_str(f"layer {progress.layer}/{progress.layers}", refresh=False)
        bar.update(min(done, tokens) - bar.n)

    def show(self, delta: Delta) -> None:
        self._close_bars(*self._bars)
        if self._form == "ids" and delta.token:
            self._answer(f"{',' if self._open_line else ''}{delta.token.id}")
        elif self._form == "text":
            if delta.reasoning:
                self._reasoning(delta.reasoning)
            if delta.content:
                self._answer(delta.content)
            for call in delta.calls:
                self._end_line()
                self._answer(f"{call.name}({call.arguments})\n")

    def close(self) -> None:
        self._close_bars(*self._bars)
        self._end_line()

    def as_json(self, setup: Setup) -> dict[str, Any]:
        sequence, reply, failed = self.answer.sequences[0], self.reply, isinstance(self.answer.error, DeltafinError)
        result = {
            "prompt_ids": list(sequence.request.prompt_ids),
            "ids": reply.ids,
            "text": reply.content,
            "reasoning": reply.reasoning,
            "finish_reason": reply.finish_reason or ("error" if failed else "interrupted"),
            "setup": setup.summary(),
            "stats": dataclasses.asdict(sequence.stats),
        }
        return result | {"tool_calls": reply.message()["tool_calls"]} if reply.tool_calls else result

    def closing_line(self) -> str:
        sequence = self.answer.sequences[0]
        request, reply, stats = sequence.request, self.reply, sequence.stats
        tokens = len(reply.ids)
        decode = _count(tokens, "new token")
        if tokens > self._untimed > 0 and stats.decode_s > 0:
            seconds = stats.decode_s / (tokens - self._untimed)
            decode += f" at {seconds:.2f} s/token" if seconds >= 1 else f" at {1 / seconds:.1f} tokens/s"
        reused = f" ({stats.reused_tokens} reused)" if stats.reused_tokens else ""
        prompt = _count(len(request.prompt_ids), "prompt token")
        parts = [decode, f"{prompt}{reused} in {console.duration(stats.prefill_s)}"]
        if stats.drafted:
            parts.append(f"{stats.accepted} of {stats.drafted} drafted tokens accepted")
        parts.append(f"{console.size(stats.bytes_read)} read")
        if request.sampling.temperature > 0 and sequence.began_at is not None:
            parts.append(f"seed {sequence.journal.seed}")
        if reply.finish_reason == "length":
            parts.append("stopped by --max-new" if tokens == request.max_new else "stopped by the end of the context")
        elif reply.finish_reason is None:
            parts.append("interrupted")
        return f"[{'; '.join(parts)}]"

    def _show_waiting(self, waiting_for: str | None) -> None:
        """The pool has already said why it waits. This adds a clock, so that a long wait does not look like a hang."""
        if waiting_for is None:
            return self._close_bars("waiting")
        layout = "Waiting for {desc} ({elapsed}); Ctrl-C stops, and keeps the work so far"
        bar = self._bar("waiting", harmless(waiting_for), None, bar_format=layout, leave=False, miniters=0)
        bar.set_description_str(harmless(waiting_for), refresh=False)
        bar.update(0)

    def _show_picture(self, progress: Progress) -> None:
        if progress.picture != self._picture:
            self._close_bars("picture")
        if progress.phase == "picture":
            self._picture = progress.picture
            bar = self._bar("picture", f"Picture {progress.picture} of {progress.pictures}", progress.layers)
            bar.update(progress.layer - bar.n)

    def _close_bars(self, *names: str) -> None:
        for name in reversed(names):
            if name in self._bars:
                self._bars.pop(name).close()

    def _bar(self, name: str, title: str, total: int | None, **options: Any) -> tqdm:
        """The bar of that name, which is opened if need be."""
        if name not in self._bars:
            if self._open_line:
                console.say("")  # on stderr, so that the answer on stdout stays exact
            usual = {"bar_format": _BAR_LAYOUT, "leave": not sys.stderr.isatty()}
            self._bars[name] = console.progress(title, total, "", **usual | options)
        return self._bars[name]

    def _reasoning(self, text: str) -> None:
        if not self._in_reasoning:
            self._end_line()
            self._in_reasoning, text = True, f"Thinking: {text}"
        self._write(sys.stderr, harmless(text), dim=sys.stderr.isatty())

    def _answer(self, text: str) -> None:
        if self._in_reasoning:
            self._end_line()
            self._in_reasoning = False
            self._write(sys.stderr, "\n")
        self._write(sys.stdout, harmless(text) if sys.stdout.isatty() else text)  # a file or a pipe gets it exact

    def _write(self, stream: TextIO, text: str, dim: bool = False) -> None:
        stream.write(f"\x1b[2m{text}\x1b[0m" if dim else text)
        stream.flush()
        self._open_line = None if text.endswith("\n") else stream

    def _end_line(self) -> None:
        if self._open_line:
            self._write(self._open_line, "\n")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
