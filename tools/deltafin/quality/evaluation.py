"""Scores passages under one set-up, or under two, one after the other, and survives being stopped.

Passages share passes, and each finished one is a file in the evaluation's folder. In a comparison the reference also
leaves its logits there until the other set-up has been through that passage, so the KL is exact and only one engine
is ever in memory.

The folder is named by a hash of the set-ups' identities and the passages. SIDE-N.json has the nll, top and kl of
passage N under set-up SIDE, and N.logits the reference's logits in fp32.
"""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from tqdm import tqdm

from deltafin import host
from deltafin.console import progress, say, size
from deltafin.engine.identity import ARITHMETIC_VERSION, ModelIdentity
from deltafin.engine.request import Progress
from deltafin.errors import DeltafinError, InputError
from deltafin.files import atomic_write, make_folder
from deltafin.loaded import LoadedModel
from deltafin.protocol import COMPLETIONS
from deltafin.protocol.answer import Answer, AnswerListener
from deltafin.protocol.parsing import ParsedRequest
from deltafin.quality.measures import PassageScores
from deltafin.quality.passages import Passage
from deltafin.settings import FIELDS, Settings, SpineKind

VERSION = 2  # part of the folder's name
_VERSION_1_ARITHMETIC = ("cpu-1", 1)  # the kernel's and ARITHMETIC_VERSION, when it was exact and on the CPU
LOGIT = np.dtype("<f4")
SHORTHANDS = {kind.value: f"K3_SPINE={kind}" for kind in SpineKind} | {"exact": "K3_APPROX=0", "approx": "K3_APPROX=1"}


class NamedSetup(NamedTuple):
    """The user's settings with a few of them changed."""

    name: str
    settings: Settings


def parse_setup(text: str, base: Settings) -> NamedSetup:
    """`text` is shorthands and VARIABLE=value pairs, joined by commas."""
    changes = {}
    for part in re.split(r"\s*,\s*", text.strip()):
        variable, equals, value = SHORTHANDS.get(part.lower(), part).partition("=")
        if not equals or not variable.upper().startswith("K3_") or variable.upper() not in FIELDS:
            raise DeltafinError(
                f"--compare does not know {part!r}; give {', '.join(SHORTHANDS)} or a setting such as K3_EXPERTS=12."
            )
        changes[variable.upper()] = value
    parsed, names = Settings.from_env(changes), [FIELDS[variable].name for variable in changes]
    return NamedSetup(text, replace(base, **{name: getattr(parsed, name) for name in names}))


class Evaluation:
    """A context manager. Leaving it without an error deletes the progress, so use the results inside it.

    The folder is named for the passages and for each engine's `logits_key`, so scores of two arithmetics never mix.
    """

    def __init__(
        self, passages: list[Passage], setups: list[NamedSetup], open_model: Callable[[Settings], LoadedModel]
    ) -> None:
        self._passages, self._setups, self._open_model = passages, setups, open_model
        self._models = contextlib.ExitStack()  # holds one at a time
        self._locks = contextlib.ExitStack()

    def __enter__(self) -> "Evaluation":
        with self._locks, self._models:
            # The folder's name needs an engine, which a second process should not load only to be refused.
            self._lock(self._folder_for([*map(self._key_without_engine, self._setups)]).with_suffix(".lock"))
            # Starting the other set-up first also finds one that cannot run, before the reference has taken hours.
            identities = [self._start(setup) for setup in reversed(self._setups)][::-1]
            self._folder = self._folder_for([VERSION, *(identity.logits_key for identity in identities)])
            self._adopt_version_1(identities)
            self._lock(self._folder / "lock")
            for leftover in self._folder.glob(".*.tmp"):
                leftover.unlink(missing_ok=True)  # on exFAT, macOS deletes a file's `._` twin along with it
            self._models, self._locks = self._models.pop_all(), self._locks.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._models.close()
        if error_type is None or not any(self._folder.glob("*.json")):
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            say(f"The finished passages are kept in {self._folder}; the same command goes on from there.")
        self._locks.close()

    def run(self) -> dict[str, list[PassageScores]]:
        return {setup.name: self._run_setup(side) for side, setup in enumerate(self._setups)}

    def _key_without_engine(self, setup: NamedSetup) -> object:
        with self._open_model(setup.settings) as model:
            return model.identity.model_key, setup.settings.device, setup.settings.modeling

    def _lock(self, path: Path) -> None:
        make_folder(self._setups[0].settings.meta_dir)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # logits give the text away
        try:
            self._locks.enter_context(FileLock(path, timeout=0))
        except Timeout:
            raise DeltafinError("Another process is scoring the same file in the same way; wait for it.") from None
        self._locks.callback(path.unlink, missing_ok=True)

    def _start(self, setup: NamedSetup) -> ModelIdentity:
        self._models.close()
        self._model = self._models.enter_context(self._open_model(setup.settings))
        engine = self._model.start()
        self._requests = [self._request(passage) for passage in self._passages]
        return engine.identity

    def _request(self, passage: Passage) -> ParsedRequest:
        try:  # the last token is checked too, though it is never fed
            parsed = self._model.parse(COMPLETIONS, {"prompt": passage.ids, "max_tokens": 0})
        except InputError as error:
            hint = " A smaller --window cuts texts shorter." if error.code == "context_length_exceeded" else ""
            raise DeltafinError(f"{passage.origin}: {error}{hint}") from None
        return parsed.with_options(prompt_ids=passage.ids[:-1], prompt_logits=True, first_scored=passage.targets[0] - 1)

    def _folder_for(self, keys: list[object]) -> Path:
        digest = hashlib.sha256("".join(map(repr, keys)).encode())
        for passage in self._passages:
            is_text = passage.recorded_nll is None  # version 1 spelt its targets as a range
            digest.update(repr((passage.ids, range(1, len(passage.ids)) if is_text else passage.targets)).encode())
        return self._setups[0].settings.meta_dir / "perplexity" / digest.hexdigest()[:16]

    def _adopt_version_1(self, identities: list[ModelIdentity]) -> None:
        """Its folder's name covered only the settings, so it is renamed only if they leave no doubt about the bits."""
        keys: list[object] = [(1, "0.1.0")]
        is_same = True
        for (_, given), model in zip(self._setups, identities, strict=True):
            routing = [model.fewer_experts] if model.fewer_experts else []
            keys.append((model.weights, model.spine, (given.device, given.modeling, given.approx), *routing))
            is_same &= (given.device, given.modeling) == ("cpu", "builtin")
            is_same &= (model.arithmetic, ARITHMETIC_VERSION) == _VERSION_1_ARITHMETIC
        if (old := self._folder_for(keys)).exists() and not self._folder.exists():
            if is_same:
                old.rename(self._folder)
            else:
                say(f"Starting again, since an earlier Deltafin did not record how it computed {old}; delete that.")

    def _run_setup(self, side: int) -> list[PassageScores]:
        setup, is_reference = self._setups[side], side == 0 and len(self._setups) == 2
        scorers = [
            _Scorer(passage, self._folder, number, side, is_reference, self._model.config.vocab_size)
            for number, passage in enumerate(self._passages)
        ]
        pending = {number: scorer for number, scorer in enumerate(scorers) if not scorer.resume()}
        if done := len(scorers) - len(pending):
            say(f"Going on: {done} of {len(scorers)} passages are already scored for {setup.name}.")
        if pending:
            needed = sum(scorer.logits_bytes for scorer in pending.values())
            if is_reference and needed > (free := shutil.disk_usage(self._folder).free):
                raise DeltafinError(
                    f"The comparison needs {size(needed)} in {self._folder.parent} for now, and {size(free)} is free; "
                    "free some space, or score less with --max-tokens."
                )
            if side > 0:  # the engine that is open is the reference's
                self._start(setup)
            self._score(pending)
        return [scorer.scores for scorer in scorers]

    def _score(self, scorers: "dict[int, _Scorer]") -> None:
        tokens = sum(len(self._passages[number].ids) - 1 for number in scorers)
        with progress("Scoring", tokens, "token", leave=False) as bar:
            answers = []
            for number, scorer in scorers.items():
                scorer.bar = bar
                answers.append(self._model.submit(self._requests[number], scorer))
            for answer in answers:
                self._model.engine.run_until(lambda: answer.ended)  # noqa: B023
                if error := answer.sequences[0].error:
                    raise error


class _Scorer(AnswerListener):
    """One passage under one set-up, and its files. In a comparison, side 0 writes its logits for side 1 to read."""

    bar: tqdm  # set before the passage is submitted

    def __init__(self, passage: Passage, folder: Path, number: int, side: int, is_reference: bool, vocab: int) -> None:
        self.scores = PassageScores()
        self.logits_bytes = len(passage.targets) * vocab * LOGIT.itemsize
        self._ids, self._targets = passage.ids, set(passage.targets)
        self._position = passage.targets[0]  # of the token that the next logits predict
        self._side, self._is_reference = side, is_reference
        self._results = [folder / f"{each}-{number}.json" for each in (0, 1)]  # by side
        self._logits = folder / f"{number}.logits"
        self._shown = 0

    def resume(self) -> bool:
        """Take the scores of an earlier run, unless the other set-up still needs the logits and they have gone."""
        has_logits = self._logits.exists() and self._logits.stat().st_size == self.logits_bytes
        needs_logits = self._is_reference and self._stored(1) is None
        if (scores := self._stored(self._side)) is None or (needs_logits and not has_logits):
            return False
        self.scores = scores
        return True

    def on_progress(self, progress: Progress) -> None:
        done = progress.prompt_done + progress.pass_tokens * progress.layer // progress.layers
        self.bar.update(done - self._shown)
        self._shown = done

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        rows = {position: row for position, row in enumerate(logits, self._position) if position in self._targets}
        self._position += len(logits)
        if self._is_reference:
            with open(self._logits, "ab" if self.scores.nll else "wb") as file:
                file.writelines(row.astype(LOGIT).tobytes() for row in rows.values())
                file.flush()
                host.sync(file.fileno())  # before the scores' file, which marks the passage as finished
        for position, row in rows.items():
            offset = len(self.scores.nll) * len(row) * LOGIT.itemsize
            reference = np.fromfile(self._logits, LOGIT, len(row), offset=offset) if self._side else None
            self.scores.add(row, self._ids[position], reference)

    def on_end(self, answer: Answer) -> None:
        if answer.error is None:
            with atomic_write(self._results[self._side]) as file:
                file.write(json.dumps(asdict(self.scores)).encode())
            if self._side:
                self._logits.unlink()

    def _stored(self, side: int) -> PassageScores | None:
        try:
            scores = PassageScores(**json.loads(self._results[side].read_bytes()))
            return scores if len(scores.nll) == len(self._targets) else None
        except (OSError, ValueError, TypeError):
            return None
