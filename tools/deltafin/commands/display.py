"""A reply as it arrives: the answer on stdout; progress, reasoning and speed on stderr."""

import re
import sys
from typing import Any, TextIO

from deltafin import console
from deltafin.engine.generation import Deltas
from deltafin.engine.reply import Delta
from deltafin.engine.request import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


class Display:
    """`form` is "text", "ids" (for a model without a tokenizer) or "nothing" (progress only)."""

    def __init__(self, form: str = "text") -> None:
        self._form = form
        self._bar: Any = None
        self._picture_bar: Any = None
        self._picture = 0  # the one that its bar is for
        self._clock: Any = None  # of a wait for a worker
        self._untimed = 0  # new tokens that decoding did not produce: replayed ones, and the prefill's own
        self._reused = 0
        self._in_reasoning = False
        self._open_line: TextIO | None = None  # the stream whose last line has no end yet

    def progress(self, progress: Progress) -> None:
        self._untimed = self._untimed or progress.new_tokens + (progress.phase != "decode")
        self._show_waiting(progress.waiting_for)
        self._show_picture(progress)
        # After a replayed reply, a bar would break into the text; that is worth it only if the prompt is fed again.
        if progress.phase != "prefill" or (self._bar is None and progress.prompt_done == progress.prompt_tokens):
            return
        if self._bar is None:
            self._reused = progress.prompt_done
            tokens = progress.prompt_tokens - self._reused
            self._bar = self._new_bar(f"Prefill, {_count(tokens, 'token')}", tokens)
        pass_tokens = min(progress.pass_tokens, progress.prompt_tokens - progress.prompt_done)
        done = progress.prompt_done - self._reused + pass_tokens * progress.layer / progress.layers
        self._bar.set_postfix_str(f"layer {progress.layer}/{progress.layers}", refresh=False)
        self._bar.update(min(done, self._bar.total) - self._bar.n)

    def show(self, delta: Delta) -> None:
        self._end_prefill()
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
        self._end_prefill()
        self._end_line()

    def closing_line(self, deltas: Deltas) -> str:
        request, reply, stats = deltas.sequence.request, deltas.reply, deltas.stats
        tokens = len(reply.ids)
        decode = _count(tokens, "new token")
        if tokens > self._untimed > 0 and stats.decode_s > 0:
            seconds = stats.decode_s / (tokens - self._untimed)
            decode += f" at {seconds:.2f} s/token" if seconds >= 1 else f" at {1 / seconds:.1f} tokens/s"
        reused = f" ({stats.reused_tokens} reused)" if stats.reused_tokens else ""
        parts = [
            decode,
            f"{_count(len(request.prompt_ids), 'prompt token')}{reused} in {console.duration(stats.prefill_s)}",
        ]
        if stats.drafted:
            parts.append(f"{stats.accepted} of {stats.drafted} drafted tokens accepted")
        parts.append(f"{console.size(stats.bytes_read)} read")
        if request.sampling.temperature > 0 and deltas.seed is not None:
            parts.append(f"seed {deltas.seed}")
        if reply.finish_reason == "length":
            parts.append("stopped by --max-new" if tokens == request.max_new else "stopped by the end of the context")
        elif reply.finish_reason is None:
            parts.append("interrupted")
        return f"[{'; '.join(parts)}]"

    def _show_waiting(self, waiting_for: str | None) -> None:
        """The pool has said why. This is a clock, so that a long wait does not look like a hang."""
        if waiting_for is None:
            return self._end_waiting()
        if self._clock is None:
            self._break_line()
            layout = "Waiting for {desc} ({elapsed}); Ctrl-C stops, and keeps the work so far"
            self._clock = console.progress(harmless(waiting_for), None, "", bar_format=layout, leave=False, miniters=0)
        self._clock.set_description_str(harmless(waiting_for), refresh=False)
        self._clock.update(0)

    def _end_waiting(self) -> None:
        if self._clock is not None:
            self._clock.close()
            self._clock = None

    def _show_picture(self, progress: Progress) -> None:
        if progress.picture != self._picture:
            self._end_picture()
        if progress.phase == "picture":
            if self._picture_bar is None:
                title = f"Picture {progress.picture} of {progress.pictures}"
                self._picture, self._picture_bar = progress.picture, self._new_bar(title, progress.layers)
            self._picture_bar.update(progress.layer - self._picture_bar.n)

    def _new_bar(self, title: str, total: int) -> Any:
        self._break_line()
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        return console.progress(title, total, "", bar_format=layout, leave=not sys.stderr.isatty())

    def _break_line(self) -> None:
        """On stderr, so that the answer on stdout stays exact."""
        if self._open_line:
            console.say("")

    def _end_picture(self) -> None:
        if self._picture_bar is not None:
            self._picture_bar.close()
            self._picture_bar = None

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

    def _end_prefill(self) -> None:
        self._end_waiting()
        self._end_picture()
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
