"""Scores passages under one set-up, or under two, one after the other, and survives being stopped.

Passages share passes, and each finished one is a file in the evaluation's folder. In a comparison the reference also
leaves its logits there until the other set-up has been through that passage, so the KL is exact and only one engine
is ever in memory.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

import deltafin
from deltafin.checkpoint.weights import Weights
from deltafin.console import progress, say, size
from deltafin.engine.engine import Engine
from deltafin.engine.lossy import routing_identity
from deltafin.engine.request import Progress, Request
from deltafin.engine.sequence import Listener, Sequence
from deltafin.errors import DeltafinError, InputError
from deltafin.files import atomic_write, sync
from deltafin.quality.measures import Scores
from deltafin.quality.passages import Passage
from deltafin.quality.setups import NamedSetup
from deltafin.settings import Settings

VERSION = 1  # part of the folder's name, so another version's progress is never read
LOGIT = np.dtype("<f4")


class Evaluation:
    """A context manager. Leaving it without an error deletes the progress, so use the results inside it."""

    def __init__(
        self,
        passages: list[Passage],
        setups: list[NamedSetup],
        open_weights: Callable[[Settings], Weights],
        trust_remote_code: bool = False,
    ) -> None:
        self._passages, self._setups = passages, setups
        self._open_weights, self._trust_remote_code = open_weights, trust_remote_code
        digest = hashlib.sha256(repr((VERSION, deltafin.__version__)).encode())
        for setup in setups:  # this also finds a set-up that cannot run before the other has taken hours
            with contextlib.closing(open_weights(setup.settings)) as weights:
                arithmetic = (setup.settings.device, setup.settings.modeling, setup.settings.approx)
                routing = routing_identity(weights, setup.settings)
                digest.update(repr((weights.identity, weights.spine.values, arithmetic, *routing)).encode())
                self._row_bytes = weights.config.vocab_size * LOGIT.itemsize
        for passage in passages:
            digest.update(repr((passage.ids, passage.targets)).encode())
        self._folder = setups[0].settings.meta_dir / "perplexity" / digest.hexdigest()[:16]
        self._lock = FileLock(self._folder / "lock", timeout=0)

    def __enter__(self) -> "Evaluation":
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # logits give the text away
        try:
            self._lock.acquire()
        except Timeout:
            raise DeltafinError("Another process is scoring the same file in the same way; wait for it.") from None
        for leftover in self._folder.glob(".*.tmp"):
            leftover.unlink()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None or not any(self._folder.glob("*.json")):
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            say(f"The finished passages are kept in {self._folder}; the same command goes on from there.")
        self._lock.release()

    def run(self) -> dict[str, list[Scores]]:
        return {setup.name: self._run_setup(side) for side, setup in enumerate(self._setups)}

    def _run_setup(self, side: int) -> list[Scores]:
        numbers = range(len(self._passages))
        results = {n: scores for n in numbers if (scores := self._load(side, n)) and not self._lacks_logits(side, n)}
        pending = [number for number in numbers if number not in results]
        if results:
            say(
                f"Going on: {len(results)} of {len(numbers)} passages are already scored for {self._setups[side].name}."
            )
        if pending:
            self._check_space(side, pending)
            tokens = sum(len(self._passages[number].ids) - 1 for number in pending)
            with self._engine(side) as engine, progress("Scoring", tokens, "token", leave=False) as bar:
                scorers = {number: self._scorer(side, number, bar) for number in pending}
                for scorer in scorers.values():
                    engine.submit(scorer.sequence)
                while next_up := engine.scheduler.candidates():
                    engine.step()
                    for error in filter(None, (sequence.error for sequence in next_up)):
                        raise error
            results |= {number: scorer.scores for number, scorer in scorers.items()}
        return [results[number] for number in numbers]

    @contextlib.contextmanager
    def _engine(self, side: int) -> Iterator[Engine]:
        settings = self._setups[side].settings
        with Engine(self._open_weights(settings), settings, self._trust_remote_code) as engine:
            for passage in self._passages:
                try:
                    engine.check(Request(passage.ids, max_new=0))
                except InputError as error:
                    hint = " A smaller --window cuts texts shorter." if len(passage.ids) > engine.max_context else ""
                    raise DeltafinError(f"{passage.origin}: {error}{hint}") from None
            yield engine

    def _scorer(self, side: int, number: int, bar: tqdm) -> "_Scorer":
        logits_path = self._logits_path(number)
        keeps, compares = logits_path if self._is_reference(side) else None, logits_path if side == 1 else None
        return _Scorer(self._passages[number], self._scores_path(side, number), keeps, compares, bar)

    def _load(self, side: int, number: int) -> Scores | None:
        try:
            scores = Scores(**json.loads(self._scores_path(side, number).read_bytes()))
            return scores if len(scores.nll) == len(self._passages[number].targets) else None
        except (OSError, ValueError, TypeError):
            return None

    def _lacks_logits(self, side: int, number: int) -> bool:
        """Whether the other set-up still needs this passage's logits, and they have gone."""
        if not self._is_reference(side) or self._load(1, number):
            return False
        path = self._logits_path(number)
        return not path.exists() or path.stat().st_size != len(self._passages[number].targets) * self._row_bytes

    def _check_space(self, side: int, pending: list[int]) -> None:
        needed = sum(len(self._passages[number].targets) for number in pending) * self._row_bytes
        if self._is_reference(side) and needed > (free := shutil.disk_usage(self._folder).free):
            raise DeltafinError(
                f"The comparison needs {size(needed)} in {self._folder.parent} for now, and {size(free)} is free; "
                "free some space, or score less with --max-tokens."
            )

    def _is_reference(self, side: int) -> bool:
        return side == 0 and len(self._setups) == 2

    def _scores_path(self, side: int, number: int) -> Path:
        return self._folder / f"{side}-{number}.json"

    def _logits_path(self, number: int) -> Path:
        return self._folder / f"{number}.logits"


class _Scorer(Listener):
    """One passage under one set-up. It `keeps` its logits in a file, or `compares` them with those in one."""

    def __init__(self, passage: Passage, result: Path, keeps: Path | None, compares: Path | None, bar: tqdm) -> None:
        self.scores = Scores()
        self._position = passage.targets[0]  # of the token that the next logits predict
        self.sequence = Sequence(
            Request(passage.ids[:-1], 0, prompt_logits=True, first_scored=self._position - 1), self
        )
        self._ids, self._targets = passage.ids, set(passage.targets)
        self._result, self._keeps, self._compares = result, keeps, compares
        self._bar, self._shown = bar, 0

    def on_progress(self, progress: Progress) -> None:
        done = progress.prompt_done + progress.pass_tokens * progress.layer // progress.layers
        self._bar.update(done - self._shown)
        self._shown = done

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        offset = len(self.scores.nll) * logits.shape[1] * LOGIT.itemsize
        with contextlib.ExitStack() as files:
            kept = files.enter_context(open(self._keeps, "ab" if offset else "wb")) if self._keeps else None
            earlier = files.enter_context(open(self._compares, "rb")) if self._compares else None
            if earlier:
                earlier.seek(offset)
            for position, row in enumerate(logits, self._position):
                if position in self._targets:
                    reference = np.frombuffer(earlier.read(len(row) * LOGIT.itemsize), LOGIT) if earlier else None
                    self.scores.add(row, self._ids[position], reference)
                    if kept:
                        kept.write(row.astype(LOGIT).tobytes())
            if kept:
                kept.flush()
                sync(kept.fileno())  # before the result, which vouches for it
        self._position += len(logits)

    def on_end(self, sequence: Sequence) -> None:
        if sequence.error is None:
            with atomic_write(self._result) as file:
                file.write(json.dumps(asdict(self.scores)).encode())
            if self._compares:
                self._compares.unlink()
