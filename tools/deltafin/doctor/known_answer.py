"""Compares the installed model's next-token logits with an answer that another program recorded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import k3_config
from deltafin.console import progress
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.engine.request import Progress, Request
from deltafin.errors import DeltafinError
from deltafin.files import parse_json_object
from deltafin.loaded import LoadedModel
from deltafin.protocol.answer import AnswerListener
from deltafin.protocol.parsing import ParsedRequest
from deltafin.settings import Settings, command_line
from deltafin.text.files import display_name, read_text

if TYPE_CHECKING:
    from deltafin.engine.engine import Engine

SAME = 0.01  # the largest difference of a logit that is only rounding
LOSSY = 0.04  # the relative error that the int8 spine and K3_APPROX are held to


@dataclass(frozen=True)
class KnownAnswer:
    prompt_ids: list[int]
    top_ids: list[int]
    top_logits: list[float]

    @classmethod
    def load(cls, path: str) -> "KnownAnswer":
        wanted = "give an object with the lists prompt_ids, top_ids and top_logits, the last two of one length"
        document = parse_json_object(read_text(path).encode(), display_name(path), wanted)
        prompt_ids, top_ids, top_logits = (document.get(key) for key in ("prompt_ids", "top_ids", "top_logits"))
        ids, top, logits = _numbers(prompt_ids, (int,)), _numbers(top_ids, (int,)), _numbers(top_logits, (int, float))
        if not (ids and top and len(top) == len(logits)):
            raise DeltafinError(f"{display_name(path)} is not a known answer; {wanted}.")
        return cls(ids, top, logits)


# The five largest logits of the released Kimi K3, with the bf16 spine and fp32 arithmetic. They were recorded by the
# authors of kimi-k3-in-c (github.com/FareedKhan-dev/kimi-k3-in-c, Apache-2.0), and are taken from the fixtures of
# github.com/undeemed/kimi-k3-in-rust at 32474ab3. Neither program is Moonshot's.
K3_ANSWER = KnownAnswer([3, 4, 5, 6, 7], [2494, 220, 15, 382, 16], [15.02195, 12.80881, 12.72965, 12.63853, 12.29995])


def is_k3(config: ModelConfig) -> bool:
    return config == ModelConfig.parse(k3_config())


class _LastLogits(AnswerListener):
    logits: np.ndarray
    notifies = False

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def on_progress(self, progress: Progress) -> None:
        self._bar.update(progress.layer - self._bar.n)

    def on_prompt_logits(self, logits: np.ndarray) -> None:
        self.logits = logits[-1]


def check(known: KnownAnswer, settings: Settings) -> Check:
    with LoadedModel(settings) as model:
        if known is K3_ANSWER and not is_k3(model.config):
            raise DeltafinError(
                "The built-in answer is Kimi K3's, and the installed model is another; "
                "give an answer for that model with --known-answer FILE."
            )
        if not all(0 <= n < model.config.vocab_size for n in known.top_ids + known.prompt_ids):
            problem = "The known answer has ids beyond the installed model's vocabulary"
            raise DeltafinError(f"{problem}; it is another model's.")
        engine = model.start()
        verdict = judge(known, _last_logits(model, engine, known.prompt_ids), lossy=bool(engine.identity.lossy))
        if verdict.status == PROBLEM and model.weights.two_bit_layers:
            verify = f"`{command_line('setup')} --verify`"
            advice = f"With 2-bit experts that can be so with nothing wrong; check with {verify}."
            return Check(verdict.name, WARNING, f"It misses the known answer. {advice}")
        return verdict


def check_runs(settings: Settings) -> Check:
    """For a model with no known answer: one pass, which reads the whole spine and some experts of every layer."""
    with LoadedModel(settings, needs_tokenizer=False) as model:
        if np.isfinite(_last_logits(model, model.start(), K3_ANSWER.prompt_ids)).all():
            return Check("model", OK, "The model runs, and every weight that it read matches its checksum.")
    return Check("model", PROBLEM, f"Its logits are not all numbers; run `{command_line('setup')} --verify`.")


def _last_logits(model: LoadedModel, engine: "Engine", prompt_ids: list[int]) -> np.ndarray:
    request = Request(prompt_ids, 0, prompt_logits=True, first_scored=len(prompt_ids) - 1)
    with progress("Running the model", model.config.layers, "layer", leave=False) as bar:
        answer = model.submit(ParsedRequest([request]), last := _LastLogits(bar))
        engine.run_until(lambda: answer.ended)
    if answer.error is not None:
        raise answer.error
    return last.logits


def judge(answer: KnownAnswer, logits: np.ndarray, lossy: bool) -> Check:
    expected = np.array(answer.top_logits, np.float64)
    errors = logits[answer.top_ids] - expected
    largest, same_top = np.abs(errors).max(), logits.argmax() == answer.top_ids[expected.argmax()]
    top = "the same" if same_top else "another"
    detail = f"{len(expected)} logits differ by at most {largest:.2g}; the top token is {top}."
    if same_top and largest <= SAME:
        return Check("known answer", OK, detail)
    if same_top and np.linalg.norm(errors) <= LOSSY * np.linalg.norm(expected):
        if lossy:
            return Check("known answer", OK, f"{detail} That is usual for a lossy spine, K3_EXPERTS or K3_APPROX.")
        return Check("known answer", WARNING, f"{detail} That is more than rounding, unless it changed an expert.")
    retry = "Try again with K3_SPINE=bf16 K3_APPROX=0 and without K3_EXPERTS; if it still differs, run"
    return Check("known answer", PROBLEM, f"{detail} {retry if lossy else 'Run'} `{command_line('setup')} --verify`.")


def _numbers(value: object, kinds: tuple[type, ...]) -> list:
    """`value` if it is a list of ordinary numbers, or else an empty one."""
    return value if isinstance(value, list) and all(type(n) in kinds and abs(n) < 1e30 for n in value) else []
