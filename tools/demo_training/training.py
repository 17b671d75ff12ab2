"""The training loop. Each round's data depends only on the seed and the round's number, so a run can resume."""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F

from deltafin import console
from deltafin.checkpoint.config import ModelConfig
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.text.tokenizer import Tokenizer
from demo_training import export, vocabulary
from demo_training.batches import POLISH_FROM_ROUND, Batch, make_round
from demo_training.model import Model

MUON_RATE = 4e-3
ADAM_RATE = 6e-3
WARM_UP_ROUNDS = 1.45
HALVING_ROUNDS = 15  # after this much polishing the rate is a half, after twice as much a third
COOL_DOWN_ROUNDS = 20
USUAL_TARGETS = 600  # a fixed divisor, so that a token counts the same in a batch with few taught tokens
PROGRESS_VERSION = 1


class Trainer:
    def __init__(self, seed: int, rounds: int) -> None:
        torch.set_num_threads(1)  # the order of a sum, and so the weights, would depend on the thread count
        torch.set_flush_denormal(True)
        torch.manual_seed(seed)
        self.seed, self.rounds, self.rounds_done = seed, rounds, 0
        self.ranks = vocabulary.learn_ranks(seed)
        self.tokenizer = Tokenizer(self.ranks)
        self.model = Model(ModelConfig.parse(export.toy_document()))
        self.weights = [weight for _, weight in self.model.named_weights()]
        matrices = [w for w in self.weights if w.ndim == 2 and len(w) > 8 and w is not self.model.embedding]
        others = [w for w in self.weights if w.requires_grad and not any(w is matrix for matrix in matrices)]
        self.optimizers = [
            torch.optim.Muon(matrices, MUON_RATE, weight_decay=0.03, momentum=0.92, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
        ]

    def train_round(self) -> float:
        """Returns the mean loss of a taught token."""
        batches = make_round(self.tokenizer, self.seed, self.rounds_done)
        loss = 0.0
        for place, batch in enumerate(batches):
            loss += self._step(batch, self.rounds_done + (place + 0.5) / len(batches))
        self.rounds_done += 1
        return loss / sum(len(batch.targets) for batch in batches)

    def _step(self, batch: Batch, at_round: float) -> float:
        logits = self.model.logits(batch.ids, batch.wanted, batch.key_bias)
        loss = F.cross_entropy(logits, batch.targets, reduction="sum")
        (loss / USUAL_TARGETS).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, error_if_nonfinite=True)
        schedule = min(at_round / WARM_UP_ROUNDS, 1, (self.rounds - at_round) / COOL_DOWN_ROUNDS)
        schedule /= 1 + max(0, at_round - POLISH_FROM_ROUND) / HALVING_ROUNDS
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * schedule
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def save(self, path: Path) -> None:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        with atomic_write(path, durable=False) as file:
            torch.save({"run": self._run(), "done": self.rounds_done, "weights": self.weights, "states": states}, file)

    def resume(self, path: Path) -> None:
        try:
            saved = torch.load(path, weights_only=True)
            run = saved["run"]
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError):
            run = None
        if run != self._run():
            raise DeltafinError(f"{path} is damaged, or from another seed, length or version of training; delete it.")
        self.rounds_done = saved["done"]
        for weight, value in zip(self.weights, saved["weights"], strict=True):
            weight.data.copy_(value.data)
        for optimizer, state in zip(self.optimizers, saved["states"], strict=True):
            optimizer.load_state_dict(state)

    def _run(self) -> dict[str, int]:
        return {"version": PROGRESS_VERSION, "seed": self.seed, "rounds": self.rounds}


def train(folder: Path, progress_file: Path, seed: int, rounds: int) -> None:
    trainer = Trainer(seed, rounds)
    if progress_file.exists():
        trainer.resume(progress_file)
        console.say(f"Resuming from {progress_file}.")
    for place in (folder, progress_file.parent):  # a bad path should fail now, not after the training
        place.mkdir(parents=True, exist_ok=True)
    with console.progress("training", rounds, unit="round", initial=trainer.rounds_done) as bar:
        while trainer.rounds_done < rounds:
            bar.set_postfix(loss=f"{trainer.train_round():.4f}", refresh=False)
            trainer.save(progress_file)
            bar.update()
    export.write_folder(folder, trainer.model, trainer.ranks)
    progress_file.unlink()
    console.say(f"Wrote the toy to {folder}.")
