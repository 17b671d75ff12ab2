"""From the router's choices to the experts' weighted sum, and a guess at the choices before they are made."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from deltafin.kernels.backend import Backend, Situ
from deltafin.storage.drive import Drive
from deltafin.storage.experts import Expert, Experts


class Routes:
    """The experts that one layer chose in one pass."""

    def __init__(self, chosen: np.ndarray, shares: Tensor) -> None:
        self.chosen = chosen  # [tokens, k], each token's best first
        self.shares = shares  # their weights
        # Each choice has a row of results. The rows are sorted by expert, then by token.
        self.order = chosen.ravel().argsort(kind="stable")
        self.token_of_row = self.order // chosen.shape[1]
        self.rows: dict[int, slice] = {}  # of each expert
        start = 0
        for expert, count in Counter(chosen.ravel()[self.order].tolist()).items():
            self.rows[expert], start = slice(start, start + count), start + count

    def by_recency(self, certain_rows: Sequence[int]) -> tuple[list[int], list[int]]:
        """The experts of those rows, in their order; and the experts that only other rows use."""
        recent = dict.fromkeys(self.chosen[list(certain_rows)].ravel().tolist())
        return list(recent), [e for e in dict.fromkeys(self.chosen.ravel().tolist()) if e not in recent]


class Mixture:
    """The experts' results on x [tokens, latent]. Each expert runs once, on all of its tokens, whenever and wherever
    it is ready. Each token's results are then added in the router's order, so neither changes a bit."""

    def __init__(self, routes: Routes, backend: Backend, x: Tensor, situ: Situ) -> None:
        self._routes = routes
        self._backend = backend
        self._x = x
        self._situ = situ
        self._token_of_row = backend.from_numpy(routes.token_of_row) if len(routes.chosen) > 1 else None
        self._results = backend.empty(routes.chosen.size, x.shape[1])

    def run(self, number: int, expert: Expert) -> None:
        x, rows = self._x, self._routes.rows[number]
        inputs = x if self._token_of_row is None else self._backend.gather(x, self._token_of_row[rows])
        self._backend.expert(inputs, *expert, self._situ, self._results[rows])

    def put(self, number: int, results: np.ndarray) -> None:
        """What another machine computed for this expert's tokens."""
        self._results[self._routes.rows[number]] = self._backend.from_numpy(results)

    def weighted_sum(self) -> Tensor:
        row_of_choice = self._routes.order.argsort().reshape(self._routes.chosen.shape)
        return self._backend.weigh_rows(self._routes.shares, self._results, row_of_choice)


class ExpertRunner(Protocol):
    """Runs the routed experts of one layer after another, on this machine or on several."""

    def request(self, layer: int, routes: Routes, certain_rows: Sequence[int]) -> None:
        """Start reading. `certain_rows` are those that are no draft, the latest first: their experts are cached."""

    def submit(self, x: Tensor) -> None:
        """Give those experts their input, x [tokens, latent]. The layer runs its shared expert before `collect`."""

    def collect(self) -> Tensor:
        """Wait for the experts, run them, and return their weighted sum."""

    def reset(self) -> None:
        """Give up whatever is on its way, after a layer that did not finish."""


MakeRunner = Callable[[Experts, Drive, Backend], ExpertRunner]


class LocalRunner:
    """Every expert runs here."""

    def __init__(self, experts: Experts, drive: Drive, backend: Backend) -> None:
        self._experts = experts
        self._meter = drive.meter
        self._backend = backend
        self._situ = Situ(drive.weights.config.situ_beta, drive.weights.config.situ_linear_beta)

    def request(self, layer: int, routes: Routes, certain_rows: Sequence[int]) -> None:
        self._routes = routes
        self._experts.request(layer, *routes.by_recency(certain_rows))

    def submit(self, x: Tensor) -> None:
        self._x: Tensor | None = x

    def collect(self) -> Tensor:
        x, self._x = self._x, None
        assert x is not None
        mixture = Mixture(self._routes, self._backend, x, self._situ)
        with self._meter("expert matmuls"):
            for number, expert in self._experts.ready():
                mixture.run(number, expert)
        return mixture.weighted_sum()

    def reset(self) -> None:
        self._x = None
        self._experts.reset()


class Predictor:
    """Guesses a layer's experts by running its router on the input of the router before it.

    That works at most layers and hardly at all at some, so each layer's guesses are scored, and are acted on only
    while they are right often enough to be worth their reads.
    """

    LEAST_HIT_RATE = 0.2

    def __init__(self, backend: Backend, count: int) -> None:
        self._backend = backend
        self._count = count
        self._last_input: Tensor | None = None
        self._guesses: list[int] = []
        self._hit_rate: dict[int, float] = {}

    def guess(self, layer: int, router: Callable[[Tensor], Tensor], bias: Tensor) -> list[int]:
        if self._last_input is None:
            return []
        scores = self._backend.sigmoid(router(self._last_input))[0] + bias
        self._guesses = np.argsort(-self._backend.to_host(scores).numpy())[: self._count].tolist()
        return self._guesses if self._hit_rate.get(layer, 0.5) >= self.LEAST_HIT_RATE else []

    def observe(self, layer: int, x: Tensor, routes: Routes) -> None:
        """The router's input and its choices. Guesses are for a pass's first token."""
        if self._guesses:
            best = self._guesses[: math.ceil(self._count / 2)]  # idle time rarely reaches the rest
            hit_rate = len(set(best).intersection(routes.chosen.ravel().tolist())) / len(best)
            self._hit_rate[layer] = 0.75 * self._hit_rate.get(layer, 0.5) + 0.25 * hit_rate
        self._last_input, self._guesses = x[:1].clone(), []
