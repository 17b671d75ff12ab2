"""What the engine tells of its work: each sequence's progress and statistics, its pace, and a pass's profile."""

import time
from collections.abc import Iterable
from dataclasses import replace

from deltafin import host
from deltafin.console import say
from deltafin.engine.pace import Pace
from deltafin.engine.passes import Pass
from deltafin.engine.request import Progress
from deltafin.engine.sequence import Segment, Sequence
from deltafin.storage.meter import Meter


class Reports:
    """For the model's thread. With `prints_profile`, each pass gets a line on stderr."""

    def __init__(self, prints_profile: bool) -> None:
        self.pace = Pace()
        self.passes = 0
        self.profile: dict[str, float] = {}  # the last pass's seconds by phase
        self._prints_profile = prints_profile
        self._began_at: float | None = None  # None for a pass that was resumed at a later layer, or had to wait
        self._reads_before = (0, 0)

    def before_pass(self, bytes_read: int, expert_reads: int) -> None:
        """What the drafter and the tower read for a pass counts as that pass's."""
        self._reads_before = bytes_read, expert_reads

    def begin_pass(self, batch: Pass) -> None:
        self._began_at = time.perf_counter() if batch.layer == 0 else None
        self.pace.begin_pass(batch.segments, batch.layers)
        self._tell_progress(batch)

    def after_layer(self, batch: Pass) -> None:
        self.pace.after_layer()
        self._tell_progress(batch)

    def tell_waiting(self, batch: Pass, machine: str | None) -> None:
        self._began_at = None
        self.pace.after_wait()
        self._tell_progress(batch, machine)

    def tell_picture(self, wanting: Iterable[tuple[Segment, int]], percent: int) -> None:
        """Each segment comes with the index of the picture among those of its prompt."""
        for segment, index in wanting:
            progress = replace(_progress(segment, percent, 100), phase="picture", pass_tokens=0)
            _tell(
                segment.sequence, replace(progress, picture=index + 1, pictures=len(segment.sequence.request.pictures))
            )

    def after_pass(self, segments: list[Segment], meter: Meter, bytes_read: int, expert_reads: int) -> float | None:
        """Every sequence counts the whole of a pass that it shared. Returns its seconds, if they are all its own."""
        seconds = None if self._began_at is None else time.perf_counter() - self._began_at
        self.passes += 1
        bytes_before, experts_before = self._reads_before
        for stats in (segment.sequence.stats for segment in segments):
            stats.passes += 1
            stats.bytes_read += bytes_read - bytes_before
            stats.expert_reads += expert_reads - experts_before
        self.profile = meter.read()
        if self._prints_profile:
            rows = sum(segment.width for segment in segments)
            phases = ", ".join(f"{phase} {spent * 1e3:.1f}" for phase, spent in self.profile.items())
            say(f"pass {self.passes} ({rows} tokens) {sum(self.profile.values()) * 1e3:.1f} ms: {phases}")
        return seconds

    def after_reply(self, sequence: Sequence) -> None:
        self.pace.after_reply(sequence)
        stats, now = sequence.stats, time.perf_counter()
        first_token = sequence.decode_began[0] if sequence.decode_began else now
        stats.prefill_s, stats.decode_s = first_token - (sequence.began_at or now), now - first_token
        stats.peak_rss_bytes = host.peak_resident_bytes()

    def _tell_progress(self, batch: Pass, waiting_for: str | None = None) -> None:
        for segment in batch.segments:
            _tell(segment.sequence, _progress(segment, batch.layers_done(segment.sequence), batch.layers, waiting_for))


def _tell(sequence: Sequence, progress: Progress) -> None:
    sequence.progress = progress
    try:
        sequence.listener.on_progress(progress)
    except Exception as error:
        sequence.fail(error)


def _progress(segment: Segment, layer: int, layers: int, waiting_for: str | None = None) -> Progress:
    sequence, rate = segment.sequence, None
    prompt, new = len(sequence.request.prompt), len(sequence.reply)
    if sequence.decode_began is not None and new > sequence.decode_began[1]:
        rate = (time.perf_counter() - sequence.decode_began[0]) / (new - sequence.decode_began[1])
    phase, done = "decode" if sequence.decoding else "prefill", min(segment.start, prompt)
    return Progress(phase, layer, layers, segment.width, done, prompt, new, rate, waiting_for=waiting_for)
