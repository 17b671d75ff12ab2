"""What a section reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class Unmeasurable(Exception):
    """This machine cannot give the section an honest figure. The message says why, and the rest still runs."""


@dataclass
class Findings:
    """A figure's name ends in its unit. Its value is a number, a text, a list of rounds, or more figures."""

    figures: dict[str, Any] = field(default_factory=dict)
    ratios: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Each round is divided by itself first, since a machine's speed drifts from one round to the next."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))
