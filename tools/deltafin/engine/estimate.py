"""What requests would cost before they are submitted: their tokens, what is saved of them, and the wait.

It reads the names of snapshots, the journals and the stored cost of a pass, and no weight.
"""

import contextlib
import copy
import math
from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from deltafin.checkpoint.weights import Weights
from deltafin.engine.cost import USUAL_REPLY_TOKENS, Line, PassCost, Waits, Work
from deltafin.engine.identity import ModelIdentity
from deltafin.engine.request import Prompt, Request
from deltafin.engine.scheduler import MOST_PARALLEL, Turns
from deltafin.engine.sequence import LEAST_SHARED, PrefillPosition
from deltafin.settings import GB, Settings

if TYPE_CHECKING:
    from deltafin.engine.cache.folder import StateFolder
    from deltafin.engine.cache.snapshot import SnapshotName
    from deltafin.engine.engine import Engine

GUESSED_BYTES_PER_S = 3e9  # an ordinary SSD, until the doctor or a pass has measured this machine


class Estimate(NamedTuple):
    prompt_tokens: int  # a prompt counts once, however many samples it has
    saved_tokens: int  # of those
    saved_reply_tokens: int  # of unfinished replies, which are replayed at once
    requests_ahead: int
    first_token_seconds: float
    seconds_per_token: float
    reply_tokens: int  # the longest reply that `seconds` allows for
    seconds: float
    measured: bool  # False: the times are a guess


@dataclass(frozen=True)
class Estimator:
    """For any thread."""

    weights: Weights
    identity: ModelIdentity
    cost: PassCost
    folder: "StateFolder"
    snapshots_of: "Callable[[Prompt], Iterable[SnapshotName]]"
    parallel: int
    max_context: int
    ahead: Line = ()
    turns: Turns | None = None

    @classmethod
    def of_engine(cls, engine: "Engine", parallel: int | None = None) -> "Estimator":
        saves, scheduler = engine.saves, engine.scheduler
        saved = saves.states.folder, saves.snapshots_of
        limits = engine.budget.planner.most_sequences(parallel or scheduler.parallel), engine.max_context
        return cls(engine.weights, engine.identity, engine.cost, *saved, *limits, scheduler.ahead(), scheduler.turns)

    @classmethod
    def of_settings(cls, weights: Weights, settings: Settings, trust: bool, parallel: int | None) -> "Estimator":
        """For the engine that would start. It chooses the layer class and the device as that one would."""
        from deltafin.engine.cache.folder import StateFolder
        from deltafin.kernels.select import open_backend
        from deltafin.model.moonshot import layer_class_identity
        from deltafin.model.trial import TrialLayer
        from deltafin.storage.budget import Claim, choose_planner

        layer_class = layer_class_identity(weights, settings, trust)
        with (
            contextlib.closing(open_backend(settings, TrialLayer())) as backend,
            contextlib.closing(Claim(settings.user_cache_dir / "engines")) as claim,
        ):
            identity = ModelIdentity.of(weights, settings).computed_by(layer_class, backend)
            planner = choose_planner(weights, settings, backend, claim)
        cost = PassCost(weights.config.routed_to(settings.experts), planner.plan(), weights.mean_expert_bytes)
        cost.use_store(settings, weights.spine, identity.logits_key)
        folder = StateFolder(settings.state_dir, int(settings.state_gb * GB))
        limits = planner.most_sequences(parallel or MOST_PARALLEL), planner.max_context
        return cls(weights, identity, cost, folder, folder.snapshots_of, *limits)

    def estimate(self, requests: abc.Sequence[Request]) -> Estimate:
        """The samples of a prompt must follow one another, and share its `prompt_ids`."""
        self.folder.scan()
        has_journals = self.folder.enabled and any(self.folder.path.glob("*-*.reply"))
        prompt_tokens = saved_tokens = 0
        work, last = list[Work](), Request(())
        for request in (request.with_tower(self.weights) for request in requests):
            request.check(self.weights.config, self.max_context)
            reply = self._saved_reply(request) if has_journals else []
            text = request.prompt.extended(reply)
            position = self._furthest(text, first_wanted=request.first_scored if request.scores else len(text) - 1)
            if request.prompt_ids is not last.prompt_ids:
                prompt_tokens += len(request.prompt)
                saved_tokens += min(position.computed_tokens, len(request.prompt))
            shared = 0 if request.scores else text.shared_length(last.prompt.data)  # a batch's system prompt, say
            done = max(position.worth(self.weights.config.layers), shared if shared >= LEAST_SHARED else 0)
            work.append(Work(math.ceil(len(text) - done), request.max_new, len(reply)))
            last = request
        return Estimate(prompt_tokens, saved_tokens, sum(w.replied for w in work), len(self.ahead), *self._times(work))

    def _saved_reply(self, request: Request) -> list[int]:
        from deltafin.engine.cache.journal import Journals

        journal = Journals(self.identity.reply_key, self.folder).open(request)
        journal.release()
        return [] if request.keep_logits else [token.id for token in journal.tokens[: request.max_new]]

    def _furthest(self, text: Prompt, first_wanted: int) -> PrefillPosition:
        own = (name.position for name in self.snapshots_of(text) if name.identity == self.identity.logits_key)
        usable = (position for position in own if position.serves(first_wanted))
        return max(usable, key=lambda at: at.worth(self.weights.config.layers), default=PrefillPosition())

    def _times(self, work: list[Work]) -> tuple[float, float, int, float, bool]:
        """The fields of an `Estimate` from `first_token_seconds` on."""
        cost = copy.copy(self.cost)
        measured, cost.is_known = cost.is_known, True  # until it is known, it counts bytes
        unit_s = 1 if measured else 1 / GUESSED_BYTES_PER_S
        line, waits = [*self.ahead, *work], Waits(cost, self.turns)
        first = waits.first_tokens(line[: len(self.ahead) + 1], self.parallel)[-1] or 0
        token = cost.seconds(min(self.parallel, len(line)))
        longest = math.ceil(max(each.expected_length(USUAL_REPLY_TOKENS) for each in work))
        whole = first + (longest - work[0].replied) * token if len(work) == 1 else waits.time_left(line, self.parallel)
        return first * unit_s, token * unit_s, longest, (whole or 0) * unit_s, measured
