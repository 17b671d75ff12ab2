"""What the page says is loaded, and how it samples from that."""

from dataclasses import dataclass

from deltafin.checkpoint.weights import Weights
from deltafin.engine.request import Setup

# Moonshot's own evaluations of K3 sample so.
TEMPERATURE = 1.0
TOP_P = 0.95
TOY_QUESTIONS = (
    "What are the three largest moons of Saturn?",
    "What is the capital of France?",
    "Say hello in Japanese.",
    "Repeat this passage: The fishing boats turned for home, and the harbour slowly grew quiet.",
)
TOY_PICTURE_QUESTION = "What colour is this?"


@dataclass
class About:
    """Written by the model's thread as the model loads."""

    toy: bool = False
    greedy: bool = False
    release: str | None = None
    setup: str = ""
    key: str = ""  # under which its speeds are stored

    def describe(self, weights: Weights, setup: Setup, max_context: int) -> None:
        source = "" if self.toy else f"{weights.label} · "
        self.release, self.key = weights.config.release, f"{weights.label} {setup}"
        self.setup = f"{source}{setup.device} · {setup.spine} spine · context of {max_context:,} tokens"
        if setup.lossy:
            self.setup += f" · lossy: {', '.join(setup.lossy)}"

    @property
    def name(self) -> str:
        if self.toy:
            return "The toy model, not Kimi K3"
        return f"Kimi {self.release.upper()}" if self.release else "Loading"

    @property
    def temperature(self) -> float:
        """The toy has one right answer to each question, so it takes the likeliest token."""
        return 0.0 if self.toy or self.greedy else TEMPERATURE
