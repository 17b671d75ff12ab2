"""The pacer on a simulated machine, where a plain pass of one sequence takes one second."""

import random
from dataclasses import dataclass, field

from deltafin.drafter.session import Proposal, Session
from deltafin.engine.acceptance import PUBLISHED_CHANCES
from deltafin.engine.draft import Draft
from deltafin.engine.draft_costs import DraftCosts
from deltafin.engine.pacer import Pacer, Turn

NEVER = (0.0,) * 7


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
        machine.now += machine.model_share * (1 + len(asks)) / 2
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
    def __init__(self, extra=0.25, model_share=0.05, assumed=0.25, fixed_width=None, noise=0.0, seed=0):
        self.extra, self.model_share, self.noise, self.random = extra, model_share, noise, random.Random(seed)
        self.now, self.model_runs = 0.0, 0
        self.pacer = Pacer(DraftCosts(assumed), fixed_width, lambda: self.now)

    def reply(self, length, text=None, model=None, sequences=1):
        """Until each sequence has `length` tokens, of which the prompt's pass gave the first."""
        if model is not None:
            model.machine = self
        result, began, runs = Result(), self.now, self.model_runs
        done = {self.pacer.begin(): 1 for _ in range(sequences)}
        while going := [own for own, count in done.items() if count < length]:
            turns = [Turn(own, range(done[own]), min(7, length - done[own] - 1), Session()) for own in going]
            turns = [turn for turn in turns if turn.limit]
            choices = self.pacer.choose(turns, len(going), text, model)
            drafts = {turn.guesses: choice.draft for turn, choice in zip(turns, choices, strict=True)}
            rows = len(going) + sum(map(len, drafts.values()))
            self.now += (seconds := 1 + self.extra * (rows - 1))
            self.pacer.costs.record(rows, seconds * self.random.lognormvariate(0, self.noise))
            result.drafts.append(drafts.get(going[0], ()))
            for own in going:
                draft = drafts.get(own, ())
                assert len(draft) < length - done[own]
                right = next((n for n, token in enumerate(draft) if token % 2), len(draft))
                own.observe([2 * position for position in range(done[own], done[own] + right + 1)])
                done[own] += right + 1
        result.speed = (length - 1) * (1 + self.extra * (sequences - 1)) / (self.now - began)
        result.model_runs = self.model_runs - runs
        return result
