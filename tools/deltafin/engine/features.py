"""The features of pictures: made just before the first pass that feeds them, and held until the last one has."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor

from deltafin.console import memory_size
from deltafin.engine.request import Request
from deltafin.engine.sequence import Segment, Sequence
from deltafin.errors import Cancelled, InputError
from deltafin.kernels.backend import Backend
from deltafin.model.vision import Tower, tower_bytes
from deltafin.storage.budget import release_memory
from deltafin.storage.drive import Drive
from deltafin.storage.plan import MAX_DRAFT_PASS, Demand, Planner


class PictureFeatures:
    """`check` is for any thread, and the rest for the model's."""

    def __init__(self, drive: Drive, backend: Backend, planner: Planner) -> None:
        self.held: dict[bytes, Tensor] = {}  # [tokens, hidden] in RAM, by `PictureSpan.key`
        self._drive = drive
        self._backend = backend
        self._planner = planner

    def check(self, request: Request) -> None:
        """Refuse pictures that these weights cannot see, or that would not fit even with the engine to themselves."""
        prompt, peak_bytes = request.prompt, self._tower_bytes(request)
        for number, span in enumerate(prompt.pictures, 1):
            held = prompt.pictures_held(span.start - MAX_DRAFT_PASS, span.start + MAX_DRAFT_PASS)
            tokens = sum({other.key: other.tokens for other in held}.values())
            demand = Demand((len(prompt),), feature_tokens=tokens, tower_bytes=peak_bytes)
            if (room := self._planner.room(demand, alone=True)) < 0:
                raise InputError(
                    f"Picture {number} of the prompt needs {memory_size(-room)} more memory than the budget has; "
                    "lower K3_IMAGE_TOKENS, or raise K3_RAM_GB.",
                    "prompt",
                )

    def begin(self, sequence: Sequence) -> None:
        """Before anything is saved or looked up for it, since its keys must cover the tower."""
        if (request := sequence.request).pictures:
            self.check(request)
            sequence.request = request.with_tower(self._drive.weights)
            sequence.tower_bytes = self._tower_bytes(request)

    def keep_for(self, running: Iterable[Sequence], segments: Iterable[Segment]) -> None:
        """Free all but those that the plan of this pass has counted."""
        stops = {segment.sequence: segment.stop for segment in segments}
        counted = {span.key for s in running if s.resident for span in s.pictures_held(stops.get(s))}
        self.held = {key: features for key, features in self.held.items() if key in counted}

    def make_missing(self, segments: Iterable[Segment], on_progress: Callable[[], None]) -> None:
        """Run the tower once for each picture that the pass will feed. Its sequences hear how far it is, and
        `on_progress` is called each time.

        A failure is only that of the sequences that want the picture, and the tower stops when all of them must.
        """
        missing: dict[bytes, dict[Segment, int]] = {}
        for segment in segments:
            prompt = segment.sequence.request.prompt
            for span in prompt.pictures_in(segment.sequence.position.embedded_tokens, segment.stop):
                if span.key not in self.held:
                    missing.setdefault(span.key, {}).setdefault(segment, prompt.pictures.index(span))
        for key, wanting in missing.items():
            self._backend.reuse_memory(0)  # a paused pass's
            try:
                self.held[key] = self._run(wanting, on_progress)
            except Exception as error:
                for sequence in (segment.sequence for segment in wanting if segment.sequence.error is None):
                    sequence.fail(error)
            release_memory(self._backend)

    def _run(self, wanting: dict[Segment, int], on_progress: Callable[[], None]) -> Tensor:
        """`wanting` has the segments that feed one picture, each with that picture's index in its prompt."""
        told = None

        def report(fraction: float) -> None:
            nonlocal told
            if (percent := int(100 * fraction)) != told:
                told = percent
                for segment, index in wanting.items():
                    if not (sequence := segment.sequence).must_stop:
                        progress = replace(segment.progress(percent, 100), phase="picture", pass_tokens=0)
                        sequence.report(replace(progress, picture=index + 1, pictures=len(sequence.request.pictures)))
                on_progress()
            if percent < 100 and all(segment.sequence.must_stop for segment in wanting):
                raise Cancelled

        report(0)
        vision, (segment, index) = self._drive.weights.vision(), next(iter(wanting.items()))
        tower = Tower(vision.tower, vision.tensors, self._drive.reader, self._backend)
        return tower.features(segment.sequence.request.pictures[index][1], report)

    def _tower_bytes(self, request: Request) -> int:
        tower = self._drive.weights.vision().tower
        return max(tower_bytes(tower, picture) for _, picture in request.pictures)
