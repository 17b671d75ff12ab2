"""The arithmetic: one position's numbers from its logits, and a file's figures from those. All in fp64 and nats."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deltafin.quality.passages import Passage


@dataclass
class PassageScores:
    """One passage under one set-up, with an item for each target."""

    nll: list[float] = field(default_factory=list)
    top: list[int] = field(default_factory=list)  # the likeliest token
    kl: list[float] = field(default_factory=list)  # KL(reference || this set-up), if there is a reference

    def add(self, logits: np.ndarray, token_id: int, reference_logits: np.ndarray | None) -> None:
        logprobs = _log_softmax(logits)
        self.nll.append(-float(logprobs[token_id]))
        self.top.append(int(logits.argmax()))
        if reference_logits is not None:
            reference = _log_softmax(reference_logits)
            self.kl.append(max(0.0, float((np.exp(reference) * (reference - logprobs)).sum())))


def figures(passages: Sequence[Passage], by_setup: dict[str, list[PassageScores]]) -> dict[str, Any]:
    """What `--json` prints. With two set-ups, the first is the reference."""
    actual = _flat([passage.ids[target] for target in passage.targets] for passage in passages)
    nll = {name: _flat(scores.nll for scores in results) for name, results in by_setup.items()}
    top = {name: _flat(scores.top for scores in results) for name, results in by_setup.items()}
    report: dict[str, Any] = {"version": 1, "tokens": len(actual), "passages": len(passages), "setups": []}
    for name in by_setup:
        accuracy = float((top[name] == actual).mean())
        report["setups"].append({"name": name, **_likelihood(nll[name].mean()), "top_token_accuracy": accuracy})
    report["texts"] = _texts(passages, nll)
    if len(by_setup) == 2:
        reference, other = by_setup
        kl = _flat(scores.kl for scores in by_setup[other])
        report["comparison"] = {
            "mean_kl": float(kl.mean()),
            "median_kl": float(np.median(kl)),
            "max_kl": float(kl.max()),
            "top_token_agreement": float((top[reference] == top[other]).mean()),
        }
    if recorded := [passage.recorded_nll for passage in passages if passage.recorded_nll is not None]:
        report["recorded"] = _likelihood(math.fsum(recorded) / len(actual))
    return report


def as_text(report: dict[str, Any]) -> str:
    rows = [[setup["name"], *_cells(setup), f"{setup['top_token_accuracy']:.1%}"] for setup in report["setups"]]
    if "recorded" in report:
        rows.insert(0, ["the endpoint", *_cells(report["recorded"]), "-"])
    lines = [
        *(_text_table(report["texts"]) if len(report["texts"]) > 1 else ()),
        f"Scored {report['tokens']:,} token(s) in {report['passages']:,} passage(s).",
        *_table([["", "mean NLL", "perplexity", "top token right"], *rows], widths=[10, 12, 15]),
    ]
    if "recorded" in report:
        for setup in report["setups"]:
            excess = setup["mean_nll"] - report["recorded"]["mean_nll"]
            lines.append(f"Mean NLL of {setup['name']} minus the endpoint's own: {excess:+.5f} nats a token.")
    if comparison := report.get("comparison"):
        reference, other = (setup["name"] for setup in report["setups"])
        lines += [
            f"KL({reference} || {other}) in nats: mean {comparison['mean_kl']:.3g}, "
            f"median {comparison['median_kl']:.3g}, largest {comparison['max_kl']:.3g}.",
            f"The top token is the same at {comparison['top_token_agreement']:.2%} of positions.",
        ]
    return "\n".join(lines)


def _texts(passages: Sequence[Passage], nll: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """A row for each text of the file, whose passages lie one after another."""
    rows, start = [], 0
    for origin, parts in itertools.groupby(passages, lambda passage: passage.origin):
        count = sum(len(passage.targets) for passage in parts)
        setups = [{"name": name, **_likelihood(values[start : start + count].mean())} for name, values in nll.items()]
        rows.append({"origin": origin, "tokens": count, "setups": setups})
        start += count
    return rows


def _text_table(texts: list[dict[str, Any]]) -> list[str]:
    setups = texts[0]["setups"]
    suffixes = [f" ({setup['name']})" for setup in setups] if len(setups) > 1 else [""]
    titles = ["tokens", *(figure + suffix for suffix in suffixes for figure in ("mean NLL", "perplexity"))]
    rows = [["", *titles]]
    for text in texts:
        rows.append([text["origin"], f"{text['tokens']:,}", *itertools.chain(*map(_cells, text["setups"]))])
    return [*_table(rows, [max(12, len(title)) for title in titles]), ""]


def _table(rows: list[list[str]], widths: list[int]) -> list[str]:
    """`widths` are for the figures, which follow each row's name."""
    name_width = max(len(row[0]) for row in rows)
    return ["  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:], widths)]) for row in rows]


def _cells(likelihood: dict[str, Any]) -> list[str]:
    return [f"{likelihood['mean_nll']:.5f}", f"{likelihood['perplexity']:.4f}"]


def _likelihood(mean_nll: float) -> dict[str, float]:
    return {"mean_nll": float(mean_nll), "perplexity": math.exp(min(mean_nll, 700.0))}  # beyond that, exp overflows


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - np.log(np.exp(shifted).sum())


def _flat(parts: Iterable[Sequence[float]]) -> np.ndarray:
    return np.concatenate([np.asarray(part) for part in parts])
