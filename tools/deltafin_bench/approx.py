"""K3_APPROX on against off: the whole engine on the CPU, with every weight in memory.

Two engines take turns at the same prompts. Each round times a prompt, and then the tokens that follow it.
"""

import contextlib
import functools

from deltafin_bench.findings import Findings, by_round
from deltafin_bench.runner import Runner, decode_figures, speedup
from deltafin_bench.workbench import Workbench, model_bytes, require_memory


def measure(bench: Workbench) -> Findings:
    sizes, sides = bench.sizes, {}
    require_memory(2 * model_bytes(bench.config, bench.spine))
    with contextlib.ExitStack() as engines:
        for name in ("exact", "approx"):
            settings = bench.installed(device="cpu", approx=name == "approx", state_gb=0)
            runner = engines.enter_context(contextlib.closing(Runner(settings)))
            bench.require_whole(runner.engine.plan)
            runner.load(bench.prompt(sizes.loading_tokens))
            sides[name] = functools.partial(runner.decode, timed_tokens=sizes.streamed_tokens)
        device = runner.engine.model.backend.description
        runs = bench.race("Exact and approximate", 70, sides, sizes.approx_tokens)
    prefill_s = {name: [run.seconds[0] for run in done] for name, done in runs.items()}
    figures = {name: {"prefill_s": prefill_s[name], **decode_figures(done)} for name, done in runs.items()}
    ratios = {
        "approx_prefill_of_exact": by_round(prefill_s["exact"], prefill_s["approx"]),
        "approx_decode_of_exact": speedup(runs["approx"], runs["exact"]),
    }
    return Findings({"device": device, "prefill_tokens": sizes.approx_tokens, **figures}, ratios)
