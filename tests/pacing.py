"""The cost of a pass and the draft policy at K3's size, on a simulated machine with a clock of its own."""

import functools
import itertools
import random
from dataclasses import dataclass, field

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import PUBLISHED_TOKENS
from deltafin.checkpoint.releases import k3_config
from deltafin.drafter.session import Proposal, Session
from deltafin.engine.cost import PassCost
from deltafin.engine.speculation import Draft, DraftPolicy, DraftTurn
from deltafin.settings import GIB, Settings, SpineKind
from deltafin.storage.plan import Planner

K3 = ModelConfig.parse(k3_config())
EXPERT_BYTES = 17_547_264
NEVER = (0.0,) * 7
# Each guess's chance in the published figures. The last figure is noise: it would make a chance above 1.
_REACHED = [after - before for before, after in itertools.pairwise((0, 1, *PUBLISHED_TOKENS[:-1]))]
PUBLISHED_CHANCES = (*(after / before for before, after in itertools.pairwise(_REACHED)), 0.5)


@functools.cache
def k3_plan(ram_gb):
    return Planner(K3, SpineKind.INT8, Settings.from_env({}), ram_gb * GIB).plan()


class TimedCost(PassCost):
    def __init__(self, ram_gb=8):
        self.now = 0.0
        super().__init__(K3, k3_plan(ram_gb), EXPERT_BYTES, lambda: self.now)

    def run(self, tokens, seconds, decoding=True, layers=K3.layers):
        """The first `layers` of a pass that takes `seconds` in all."""
        self.begin_pass(tokens, decoding)
        for _ in range(layers):
            self.now += seconds / K3.layers
            self.after_layer()
        if layers == K3.layers:
            self.end_pass()


def guesses(ids, rights):
    """The simulated text has token 2n at position n."""
    return [2 * position + (not right) for position, right in enumerate(rights, len(ids))]


class TextDrafter:
    def __init__(self, wrong=(), confidence=0.5):
        self.wrong, self.confidence = set(wrong), confidence

    def propose(self, ids, limit):
        return Draft(guesses(ids, [len(ids) + n not in self.wrong for n in range(limit)]), self.confidence)


class ModelDrafter:
    """`truth(position, random)` gives a draft's true chances, and `says(chances)` its confidences."""

    def __init__(self, truth=PUBLISHED_CHANCES, says=lambda chances: PUBLISHED_CHANCES):
        self.truth = truth if callable(truth) else lambda position, random: truth
        self.says, self.machine = says, None

    def propose(self, asks):
        machine, proposals = self.machine, []
        machine.cost.now += machine.model_share * (1 + len(asks)) / 2
        machine.model_runs += 1
        for ask in asks:
            chances = self.truth(len(ask.ids), machine.random)
            tokens = guesses(ask.ids, [machine.random.random() < chance for chance in chances])
            proposals.append(Proposal(tokens, self.says(chances), ask.session))
        return proposals


@dataclass
class Result:
    speed: float = 0.0  # of plain decoding's
    model_runs: int = 0
    drafts: list = field(default_factory=list)  # the first sequence's, for each pass

    @property
    def widths(self):
        return [1 + len(draft) for draft in self.drafts]


class Machine:
    """A plain pass of one sequence takes a second, and each further row adds `extra`."""

    def __init__(self, extra=0.25, model_share=0.05, ram_gb=8, fixed_width=None, noise=0.0, seed=0):
        self.extra, self.model_share, self.noise, self.random = extra, model_share, noise, random.Random(seed)
        self.cost, self.model_runs = TimedCost(ram_gb), 0
        self.cost.run(1, 1.0)
        self.policy = DraftPolicy(self.cost, fixed_width)

    def reply(self, length, text=None, model=None, sequences=1):
        """Until each sequence has `length` tokens, of which the prompt's pass gave the first."""
        if model is not None:
            model.machine = self
        result, began, runs = Result(), self.cost.now, self.model_runs
        done = {self.policy.begin(): 1 for _ in range(sequences)}
        while going := [own for own, count in done.items() if count < length]:
            session = Session() if model else None
            turns = [DraftTurn(own, range(done[own]), min(7, length - done[own] - 1), session) for own in going]
            turns = [turn for turn in turns if turn.limit]
            choices = self.policy.choose(turns, len(going), text, model and model.propose)
            drafts = {turn.guesses: draft for turn, (draft, _) in zip(turns, choices, strict=True)}
            rows = len(going) + sum(map(len, drafts.values()))
            self.cost.run(rows, (1 + self.extra * (rows - 1)) * self.random.lognormvariate(0, self.noise))
            result.drafts.append(drafts.get(going[0], ()))
            for own in going:
                draft = drafts.get(own, ())
                assert len(draft) < length - done[own]
                right = next((n for n, token in enumerate(draft) if token % 2), len(draft))
                own.observe([2 * position for position in range(done[own], done[own] + right + 1)])
                done[own] += right + 1
        result.speed = (length - 1) * (1 + self.extra * (sequences - 1)) / (self.cost.now - began)
        result.model_runs = self.model_runs - runs
        return result
