"""What drafting costs on this machine, as shares of a pass that checks no draft."""

import statistics
from collections import deque

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.storage.plan import MemoryPlan

EXTRA_SHARES = np.geomspace(0.05, 1, 48)  # a position has experts of its own, so less than these is noise
LEAST_ASSUMED = 0.2
NOISE = 0.05  # of one pass's time
STALL = 3  # times the noise: a pass that is slower still says nothing about its width
DOUBT = 0.3  # of the logarithm of the assumed share
MEMORY_SPEED = 8  # times the drive's
UNSHARED_EXPERTS = 0.8  # of a position's experts: those that the position before does not use too
MODEL_SHARE = 0.05  # until measured; it is the drafter's share of a token's bytes
MODEL_GROWTH = 0.5  # of the drafter's time, for each further sequence: they share its reads, but not its arithmetic


def assumed_extra_share(config: ModelConfig, plan: MemoryPlan) -> float:
    """What one more position adds to a pass, by the bytes that it reads: its experts, and none of the spine."""
    missed = len(config.moe_layers) * config.experts_per_token * (1 - plan.cache_slots / max(1, config.total_experts))
    experts = missed * layout.expert_bytes(config)
    spine = plan.streamed_bytes + plan.pinned_bytes / MEMORY_SPEED
    return max(LEAST_ASSUMED, UNSHARED_EXPERTS * experts / (experts + spine))


class DraftCosts:
    """A pass of n rows is taken to last `seconds * (1 + share * (n - 1))`, with both fitted to the recent passes."""

    def __init__(self, assumed_share: float = LEAST_ASSUMED) -> None:
        self._assumed_share = assumed_share
        self._passes: deque[tuple[int, float]] = deque(maxlen=128)
        self._model_runs: deque[float] = deque(maxlen=5)  # seconds, as if for one sequence
        self._fit: tuple[float, float] | None = None

    @property
    def has_seen_two_widths(self) -> bool:
        return len({rows for rows, _ in self._passes}) > 1

    def longest_draft(self, sequences: int) -> int:
        """For each of them, in a pass at most twice as wide as any that was timed. A wider one may cost far more."""
        widest = max((rows for rows, _ in self._passes), default=0)
        return max(1, 2 * widest // sequences - 1)

    def knows_only(self, rows: int) -> bool:
        """Whether so many of the recent passes had this width that they say nothing about any other."""
        alike = sum(width == rows for width, _ in self._passes)
        return alike >= 12 and len(self._passes) - alike < 2

    def record(self, rows: int, seconds: float) -> None:
        """A pass in which every sequence was decoding."""
        self._passes.append((rows, max(seconds, 1e-9)))
        self._fit = None

    def record_model(self, sequences: int, seconds: float) -> None:
        self._model_runs.append(seconds / _model_growth(sequences))

    def extra_position(self, rows: int) -> float:
        """As a share of a pass of `rows`."""
        share = self._fitted()[1] if self._passes else self._assumed_share
        return share / (1 + share * (rows - 1))

    def model_run(self, sequences: int, rows: int) -> float:
        """One draft for so many sequences, as a share of a pass of `rows`."""
        share, one = self._assumed_share, MODEL_SHARE
        if self._passes and self._model_runs:
            seconds, share = self._fitted()
            one = statistics.median_low(self._model_runs) / seconds
            if len(self._model_runs) == 1:  # the first run also fills its buffers, and perhaps pins it
                one = min(one, MODEL_SHARE)
        return one * _model_growth(sequences) / (1 + share * (rows - 1))

    def _fitted(self) -> tuple[float, float]:
        """The seconds and the share that leave the least error, where straying from the assumed share is one too."""
        if self._fit is None:
            rows, seconds = np.array(self._passes).T
            shares = np.append(self._assumed_share, EXTRA_SHARES)
            of_one_row = np.log(seconds / (1 + np.outer(shares, rows - 1)))  # [shares, passes]
            typical = np.sort(of_one_row)[:, (len(rows) - 1) // 2]
            errors = np.abs(np.minimum((of_one_row - typical[:, None]) / NOISE, STALL)).sum(axis=1)
            best = np.argmin(errors + np.abs(np.log(shares / self._assumed_share)) / DOUBT)
            self._fit = float(np.exp(typical[best])), float(shares[best])
        return self._fit


def _model_growth(sequences: int) -> float:
    return 1 + MODEL_GROWTH * (sequences - 1)
