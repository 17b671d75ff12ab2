"""Counts over a trace: how often each expert runs, how often it runs again, and what a cache would have saved."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from deltafin.trace.reader import Routes

BUSIEST_SHARE = 0.1


class LayerUsage:
    """One layer. Tokens are taken one at a time, as in decoding, and a cache lives on from run to run."""

    def __init__(self) -> None:
        self.tokens = 0
        self.followers = 0  # choices of tokens whose predecessor is in the trace
        self.repeats = 0  # those that the predecessor had made too
        self.uses = np.zeros(0, np.int64)  # by expert
        self.hits_at_depth = np.zeros(0, np.int64)  # [d]: choices of the expert that had d more recently used ones
        self._last_used = np.zeros(0, np.int64)  # by expert; 0 is never
        self._clock = 0

    def add(self, routes: Routes) -> None:
        self.widen(int(routes.ids.max()) + 1)
        previous = routes.previous
        for chosen in routes.ids:
            self._add_token(chosen)
            if previous is not None:
                self.followers += len(chosen)
                self.repeats += len(set(chosen.tolist()).intersection(previous.tolist()))
            previous = chosen

    def widen(self, experts: int) -> None:
        if experts > len(self.uses):
            self.uses, self.hits_at_depth, self._last_used = (
                np.pad(array, (0, experts - len(array))) for array in (self.uses, self.hits_at_depth, self._last_used)
            )

    def _add_token(self, chosen: np.ndarray) -> None:
        # A least-recently-used cache of n experts holds exactly those at depths below n, so one count serves every n.
        times = self._last_used[chosen]
        depths = len(self.uses) - np.searchsorted(np.sort(self._last_used), times[times > 0], side="right")
        self.hits_at_depth[depths] += 1
        self._last_used[chosen] = np.arange(self._clock + 1, self._clock + 1 + len(chosen))
        self._clock += len(chosen)
        self.uses[chosen] += 1
        self.tokens += 1


@dataclass(frozen=True)
class Summary:
    runs: int
    tokens: int
    k: int
    layers: list[int]
    uses: np.ndarray  # [layers, experts]
    reuse: float | None  # the share of a token's experts that the token before it used
    reuse_by_layer: list[float | None]
    lru_hit_rate: np.ndarray  # [n]: with a least-recently-used cache of n experts in each layer
    fixed_hit_rate: np.ndarray  # [n]: with each layer's n most used experts loaded beforehand, chosen in hindsight

    @property
    def experts(self) -> int:
        """The highest id seen, plus one: the trace does not record how many there are."""
        return self.uses.shape[1]

    @property
    def busiest_share(self) -> float:
        """The share of choices that go to the busiest tenth of each layer's experts."""
        return float(self.fixed_hit_rate[max(1, round(self.experts * BUSIEST_SHARE))])


class Usage:
    """The runs of one model."""

    def __init__(self, k: int) -> None:
        self.k = k
        self.runs: set[str] = set()
        self._layers: defaultdict[int, LayerUsage] = defaultdict(LayerUsage)

    def add(self, routes: Routes) -> None:
        self.runs.add(routes.run)
        self._layers[routes.layer].add(routes)

    @property
    def choices(self) -> int:
        return self.k * sum(layer.tokens for layer in self._layers.values())

    def summary(self) -> Summary:
        numbers = sorted(self._layers)
        layers = [self._layers[number] for number in numbers]
        experts = max(len(layer.uses) for layer in layers)
        for layer in layers:
            layer.widen(experts)
        uses = np.stack([layer.uses for layer in layers])
        return Summary(
            runs=len(self.runs),
            tokens=max(layer.tokens for layer in layers),
            k=self.k,
            layers=numbers,
            uses=uses,
            reuse=_reuse(layers),
            reuse_by_layer=[_reuse([layer]) for layer in layers],
            lru_hit_rate=self._rate_by_size(np.stack([layer.hits_at_depth for layer in layers])),
            fixed_hit_rate=self._rate_by_size(-np.sort(-uses)),
        )

    def _rate_by_size(self, hits_by_place: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], hits_by_place.sum(axis=0).cumsum()]) / self.choices


def _reuse(layers: list[LayerUsage]) -> float | None:
    followers = sum(layer.followers for layer in layers)
    return sum(layer.repeats for layer in layers) / followers if followers else None
