"""A long prompt with every weight in memory, on the CPU: how much of its time is arithmetic, and what threads gain.

The floor is the time that the engine's meter charges to matmuls and attention. Its ratios are the worse layer
class's. Threads are compared on Moonshot's layer if that is at hand, since it runs more Python. A prompt can take
minutes, so a slow machine has only one round.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from deltafin import host
from deltafin_bench.findings import Findings, by_round, worst
from deltafin_bench.runner import Run, Runner
from deltafin_bench.workbench import Workbench, model_bytes, require_memory

FLOOR_PHASES = ("spine matmuls", "expert matmuls", "attention")


def measure(bench: Workbench) -> Findings:
    require_memory(2 * model_bytes(bench.config, bench.spine))
    findings = Findings({"prompt_tokens": bench.sizes.long_tokens})
    for name, approx in (("prefill", False), ("approx_prefill", True)):
        runs = {modeling: _long_prompts(bench, modeling, approx) for modeling in bench.layer_classes}
        findings.figures[name] = {modeling: _phases(done) for modeling, done in runs.items()}
        findings.ratios[f"{name}_of_floor"] = worst([_floor_share(run) for run in done] for done in runs.values())
    if host.default_threads() < 2:
        findings.notes.append("This process may use only one core, so the gain from a second thread is missing.")
        return findings
    modeling = bench.layer_classes[-1]
    seconds = _by_threads(bench, modeling)
    findings.figures["threads"] = {"prompt_tokens": bench.sizes.threads_tokens, "modeling": modeling, **seconds}
    findings.ratios["approx_prefill_of_one_thread"] = by_round(seconds["one_s"], seconds["two_s"])
    return findings


@contextlib.contextmanager
def _loaded(bench: Workbench, **changes: Any) -> Iterator[Runner]:
    with contextlib.closing(Runner(bench.installed(device="cpu", state_gb=0, **changes))) as runner:
        runner.load(bench.prompt(bench.sizes.loading_tokens))
        yield runner


def _prefill(bench: Workbench, runner: Runner, prompt: list[int]) -> Run:
    run = runner.run(prompt, 1)
    bench.require_whole(runner.engine.plan)  # as it was during that pass
    return run


def _long_prompts(bench: Workbench, modeling: str, approx: bool) -> list[Run]:
    with _loaded(bench, modeling=modeling, approx=approx, pass_tokens=None) as runner:
        rounds = bench.sizes.rounds(f"Long prompts, {modeling}", 30, least=1)
        return [_prefill(bench, runner, bench.prompt(bench.sizes.long_tokens)) for _ in rounds]


def _by_threads(bench: Workbench, modeling: str) -> dict[str, list[float]]:
    loaded = functools.partial(_loaded, bench, modeling=modeling, approx=True)
    with loaded(threads=1) as one, loaded(threads=2) as two:
        sides = {"one_s": functools.partial(_prefill, bench, one), "two_s": functools.partial(_prefill, bench, two)}
        runs = bench.race(f"One thread and two, {modeling}", 90, sides, bench.sizes.threads_tokens, least=1)
    return {name: [run.seconds[0] for run in done] for name, done in runs.items()}


def _floor_share(run: Run) -> float:
    return sum(run.profile[phase] for phase in FLOOR_PHASES) / run.seconds[0]


def _phases(runs: list[Run]) -> dict[str, object]:
    phases = {phase: [run.profile[phase] for run in runs] for phase in runs[0].profile}
    return {"prompt_s": [run.seconds[0] for run in runs], "phases_s": phases}
