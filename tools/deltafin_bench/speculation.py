"""Speculation on the narrow slice, streamed, at its best and at its worst.

Each round generates the same reply three times: with no drafter, with one that replays that reply, and with one
that is always wrong. The replay is an upper bound, which real text reaches only while it repeats a passage.
The clock runs from the reply's first token to its last, so the time to widen or to give up is counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from deltafin.engine.speculation import Draft
from deltafin_bench.findings import Findings, by_round
from deltafin_bench.runner import Run
from deltafin_bench.streamed import streaming
from deltafin_bench.workbench import Workbench

NOTE = "Replayed drafts are always right, so their ratio is an upper bound. Drafts run on the narrow slice."


@dataclass(frozen=True)
class Scripted:
    """Proposes what `script` has at the positions that come next."""

    script: Sequence[int]

    def propose(self, tokens: Sequence[int], limit: int) -> Draft:
        return Draft(self.script[len(tokens) : len(tokens) + limit])


def measure(bench: Workbench) -> Findings:
    runs: dict[str, list[Run]] = {"plain": [], "always_wrong": [], "replayed": []}
    bench = bench.narrow
    tokens = 1 + bench.sizes.drafted_tokens
    with streaming(bench) as runner:
        for _ in bench.sizes.rounds("Speculation", 25):
            prompt, runner.engine.drafters.text = bench.prompt(1), None
            runner.run(prompt, 1)  # all three then start alike: from saved state, with the ring full
            runs["plain"].append(plain := runner.run(prompt, tokens))
            wrong = [(token + 1) % bench.config.vocab_size for token in plain.ids]
            for name, reply in (("always_wrong", wrong), ("replayed", plain.ids)):
                runner.engine.drafters.text = Scripted(prompt + reply)
                runs[name].append(runner.run(prompt, tokens))
                if runs[name][-1].ids != plain.ids:
                    raise AssertionError(f"{name} drafts changed the reply")
    token_ms = {name: [1e3 * sum(run.seconds[1:]) / (tokens - 1) for run in done] for name, done in runs.items()}
    figures = {
        name: {"token_ms": token_ms[name]}
        | {count: [getattr(run.stats, count) for run in done] for count in ("passes", "drafted", "accepted")}
        for name, done in runs.items()
    }
    ratios = {
        f"{name}_drafts_of_plain": by_round(token_ms["plain"], token_ms[name]) for name in ("replayed", "always_wrong")
    }
    return Findings(figures, ratios, [NOTE])
