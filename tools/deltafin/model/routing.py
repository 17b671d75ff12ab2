"""From the router's choices to the experts' weighted sum, and a guess at the choices before they are made."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from deltafin.kernels.backend import Backend, Situ
from deltafin.storage.experts import Expert
from deltafin.storage.meter import Meter


class Routes:
    """The experts that one layer chose in one pass."""

    def __init__(self, chosen: np.ndarray, shares: Tensor) -> None:
        self.chosen = chosen  # [tokens, k], each token's best first
        self.shares = shares  # their weights

    def by_recency(self, certain_rows: Sequence[int]) -> tuple[list[int], list[int]]:
        """The experts of those rows, in their order; and the experts that only other rows use."""
        recent = dict.fromkeys(self.chosen[list(certain_rows)].ravel().tolist())
        return list(recent), [e for e in dict.fromkeys(self.chosen.ravel().tolist()) if e not in recent]

    def mix(
        self,
        backend: Backend,
        meter: Meter,
        for_each_expert: Callable[[Callable[[int, Expert], None]], None],
        x: Tensor,
        situ: Situ,
    ) -> Tensor:
        """Each expert runs once, on all of its tokens, whenever it arrives. Each token's results are then added
        in the router's order, so the order of arrival changes no bit."""
        tokens, k = self.chosen.shape
        order = np.argsort(self.chosen.ravel(), kind="stable")  # of the results' rows: by expert, then by token
        rows, start = {}, 0
        for expert, count in Counter(self.chosen.ravel()[order].tolist()).items():
            rows[expert], start = slice(start, start + count), start + count
        token_of_row = backend.to_device(torch.from_numpy(order // k))
        row_of_choice = backend.to_device(torch.from_numpy(np.argsort(order)))
        results = x.new_empty(tokens * k, x.shape[1])

        def run(number: int, expert: Expert) -> None:
            inputs = x if tokens == 1 else x.index_select(0, token_of_row[rows[number]])
            backend.expert(inputs, *expert, situ, results[rows[number]])

        with meter("expert matmuls"):
            for_each_expert(run)
        by_token = results.index_select(0, row_of_choice)
        return backend.weighted_sum(self.shares, by_token.view(tokens, k, -1))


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
