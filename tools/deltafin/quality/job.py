"""Scores passages under one set-up, or under two, one after the other, and survives being stopped.

Each finished passage is a file in the job's folder. In a comparison the reference also leaves its logits there until
the other set-up has been through that passage, so the KL is exact and only one engine is ever in memory.
"""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

import deltafin
from deltafin.checkpoint.weights import Weights
from deltafin.console import progress, say, size
from deltafin.engine.engine import Engine
from deltafin.engine.request import Progress, Request
from deltafin.errors import DeltafinError, InputError
from deltafin.files import atomic_write
from deltafin.quality.measures import Scores
from deltafin.quality.passages import Passage
from deltafin.quality.setups import NamedSetup
from deltafin.settings import Settings

VERSION = 1  # part of the folder's name, so another version's progress is never read
LOGIT = np.dtype("<f4")


class Job:
    """A context manager. Leaving it without an error deletes the progress, so use the results inside it."""

    def __init__(
        self,
        passages: Sequence[Passage],
        setups: Sequence[NamedSetup],
        open_weights: Callable[[Settings], Weights],
        trust_remote_code: bool = False,
    ) -> None:
        self._passages, self._setups = passages, setups
        self._open_weights, self._trust_remote_code = open_weights, trust_remote_code
        digest = hashlib.sha256(repr((VERSION, deltafin.__version__)).encode())
        for setup in setups:  # this also finds a set-up that cannot run before the other has taken hours
            with contextlib.closing(open_weights(setup.settings)) as weights:
                arithmetic = (setup.settings.device, setup.settings.modeling, setup.settings.approx)
                digest.update(repr((weights.identity, weights.spine, arithmetic)).encode())
                self._row_bytes = weights.config.vocab_size * LOGIT.itemsize
        for passage in passages:
            digest.update(repr((passage.ids, passage.targets)).encode())
        self._folder = setups[0].settings.meta_dir / "perplexity" / digest.hexdigest()[:16]
        self._lock = FileLock(self._folder / "lock", timeout=0)

    def __enter__(self) -> "Job":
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
                for number in pending:
                    results[number] = self._score(engine, side, number, bar)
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

    def _score(self, engine: Engine, side: int, number: int, bar: tqdm) -> Scores:
        passage, scores, logits_path = self._passages[number], Scores(), self._logits_path(number)
        with contextlib.ExitStack() as files:
            kept = files.enter_context(atomic_write(logits_path)) if self._is_reference(side) else None
            earlier = files.enter_context(open(logits_path, "rb")) if side == 1 else None
            for target, logits in _target_logits(engine, passage, bar):
                reference = np.frombuffer(earlier.read(self._row_bytes), LOGIT) if earlier else None
                scores.add(logits, passage.ids[target], reference)
                if kept:
                    kept.write(logits.astype(LOGIT).tobytes())
        with atomic_write(self._scores_path(side, number)) as file:
            file.write(json.dumps(asdict(scores)).encode())
        if side == 1:
            logits_path.unlink()
        return scores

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


def _target_logits(engine: Engine, passage: Passage, bar: tqdm) -> Iterator[tuple[int, np.ndarray]]:
    """Each target's position, with the logits that predict it."""
    start, targets, first = bar.n, set(passage.targets), passage.targets[0]

    def show(now: Progress) -> None:
        bar.update(start + now.prompt_done + now.pass_tokens * now.layer // now.layers - bar.n)

    rows = (row for rows in engine.forced_logits(passage.ids[:-1], first - 1, on_progress=show) for row in rows)
    return ((position, row) for position, row in enumerate(rows, first) if position in targets)
