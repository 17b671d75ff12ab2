"""The third stage: the tower and the projector learn to turn a picture into the cue of its colour."""

import random

import torch

from demo_training import colours, export
from demo_training.cues import Cues
from demo_training.stage import Stage
from demo_training.tower import Tower

MUON_RATE = 1e-2
ADAM_RATE = 1e-2
STEPS = 100  # in a round
PICTURES = 32  # in a step


class Sight(Stage):
    name = "tower"

    def __init__(self, seed: int, rounds: int, cues: Cues) -> None:
        super().__init__(seed, rounds)
        self.tower = Tower(export.tower_config())
        self._directions = cues.directions().detach()
        self._gain = self.tower.weights["post_norm.weight"] = cues.gain().detach()
        self.weights = [weight for weight in self.tower.weights.values() if weight.requires_grad]
        matrices, others = ([w for w in self.weights if (w.ndim == 2) == wanted] for wanted in (True, False))
        self.optimizers = [
            torch.optim.Muon(matrices, MUON_RATE, weight_decay=0.01, momentum=0.92, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
        ]

    def train_round(self) -> float:
        rng = random.Random(f"{self.seed}/tower/{self.rounds_done}")
        return sum(self._step(rng, (self.rounds_done + step / STEPS) / self.rounds) for step in range(STEPS)) / STEPS

    def _step(self, rng: random.Random, share_done: float) -> float:
        pictures = colours.random_pictures(rng, PICTURES, export.PREPROCESSOR)
        tokens = torch.tensor(pictures.grids).prod(1, keepdim=True) // self.tower.config.merge**2
        wanted = self._directions[pictures.colours][torch.arange(self._directions.shape[1]) < tokens]
        errors = self.tower.features(pictures.patches, pictures.grids) / self._gain - wanted
        # Not squared: between two colours that would favour a blend of their cues, which spells neither.
        loss = (errors.square().mean(-1) + 1e-4).sqrt().mean()
        self.descend(loss, min(50 * share_done + 0.01, 1 - share_done))
        return loss.item()
