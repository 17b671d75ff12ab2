"""Deltafin against llama.cpp: the same weights, the same CPU threads, a process each, in turns.

The slice is written as GGUF with a Q8_0 spine, and the two engines' logits are compared to show that they compute
the same model. Who goes first alternates from round to round. In memory, llama.cpp may repack its weights, and meets
first the exact engine and then the one with K3_APPROX. A long prompt takes it minutes, so it reads only one, between
those two. Then each engine is held to half the file's size by a cgroup that counts the page cache too: llama.cpp maps
the file, without repacking, and Deltafin, exact again, plans for the limit that it finds.
"""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from deltafin import host
from deltafin.console import say
from deltafin.install.source import open_weights
from deltafin.settings import GIB, Settings, SpineKind
from deltafin_bench import cgroup, disk, gguf_export
from deltafin_bench.findings import Findings, by_round
from deltafin_bench.llama import Llama
from deltafin_bench.runner import UNTIMED_TOKENS, Runner
from deltafin_bench.workbench import Workbench, model_bytes, require_memory
from deltafin_bench.worker import Worker

LEAST_LIMIT_BYTES = GIB  # Python and torch need this, however small the model
LEAST_CORRELATION = 0.9  # llama.cpp rounds activations to 8 bits, which sometimes changes an expert
NO_CGROUP = "No memory cgroup could be made (that needs Linux, and root or systemd), so the limited decode is missing."


def measure(bench: Workbench) -> Findings:
    require_memory(2 * model_bytes(bench.config, SpineKind.INT8))
    threads = bench.settings.threads or host.default_threads()
    settings = bench.installed(spine=SpineKind.INT8, device="cpu", approx=False, threads=threads)
    path = bench.folder / "slice" / "peer.gguf"
    with contextlib.closing(open_weights(settings)) as weights:
        gguf_export.export(weights, path)
    disk.evict(path.parent)
    findings = Findings()
    _in_memory(bench, settings, path, findings)
    disk.evict(path.parent)  # pages that are cached already would not be charged to the limit
    _limited(bench, replace(settings, ram_gb=None), path, findings)
    path.unlink()
    return findings


def _in_memory(bench: Workbench, settings: Settings, path: Path, findings: Findings) -> None:
    sizes, prompts = bench.sizes, [bench.prompt(bench.sizes.loading_tokens) for _ in range(2)]
    long_prompt, long_s = bench.prompt(sizes.long_tokens), {}
    with Worker(Llama, path, settings.threads, True, sizes.long_tokens) as theirs:
        their_logits = [theirs.call("logits", prompt) for prompt in prompts]

        def loaded_correlation(ours: Worker) -> float:
            bench.require_whole(ours.call("choices")[1])
            ours.call("load", bench.prompt(1))
            pairs = zip((ours.call("logits", prompt) for prompt in prompts), their_logits, strict=True)
            return float(np.mean([np.corrcoef(pair)[0, 1] for pair in pairs]))

        def long_seconds(ours: Worker) -> list[float]:
            """Empty if the pass took its memory from the weights."""
            run = ours.call("run", long_prompt, 1)
            return run.seconds if bench.holds_whole(ours.call("choices")[1]) else []

        with Worker(Runner, settings) as ours:
            correlation = loaded_correlation(ours)
            prefill_s, token_ms = _race(bench, ours, theirs, sizes.prefill_tokens, sizes.resident_tokens)
            long_s["deltafin"] = long_seconds(ours)
        say(f"llama.cpp is reading {sizes.long_tokens:,} tokens.")
        long_s["llama_cpp"] = theirs.call("replay", long_prompt, [0])
        with Worker(Runner, replace(settings, approx=True)) as ours:
            approx_correlation = loaded_correlation(ours)
            _, approx_ms = _race(bench, ours, theirs, 1, sizes.resident_tokens)
            long_s["approx"] = long_seconds(ours)
        findings.figures["llama_cpp"] = theirs.call("describe")
    if not (correlation >= LEAST_CORRELATION and approx_correlation >= LEAST_CORRELATION):
        findings.notes.append("The two engines' logits disagree, so they may not be doing the same work.")
    findings.figures |= {"logit_correlation": correlation, "approx_logit_correlation": approx_correlation}
    findings.figures |= {"prefill_s": prefill_s, "token_ms": token_ms, "approx_token_ms": approx_ms}
    findings.ratios |= {"decode_of_llama": _speedup(token_ms), "prefill_of_llama": _speedup(prefill_s)}
    findings.ratios["approx_decode_of_llama"] = _speedup(approx_ms)
    if not all(long_s.values()):
        findings.notes.append(
            "Memory did not hold a long prompt beside both engines' weights, so its ratios are missing."
        )
        return
    findings.figures |= {"long_prompt_tokens": sizes.long_tokens, "long_prefill_s": long_s}
    findings.ratios["long_prefill_of_llama"] = _speedup(long_s)
    findings.ratios["approx_long_prefill_of_llama"] = by_round(long_s["llama_cpp"], long_s["approx"])


def _limited(bench: Workbench, settings: Settings, path: Path, findings: Findings) -> None:
    limit = max(LEAST_LIMIT_BYTES, path.stat().st_size // 2)
    with cgroup.memory_limit(limit) as our_prefix, cgroup.memory_limit(limit) as their_prefix:
        if our_prefix is None or their_prefix is None:
            findings.notes.append(NO_CGROUP)
            return
        with (
            Worker(Llama, path, settings.threads, False, prefix=their_prefix) as theirs,
            Worker(Runner, settings, prefix=our_prefix) as ours,
        ):
            _, token_ms = _race(bench, ours, theirs, 1, bench.sizes.slow_tokens)
    findings.figures |= {"limit_gib": limit / GIB, "limited_token_ms": token_ms}
    findings.ratios["limited_decode_of_llama"] = _speedup(token_ms)


def _race(
    bench: Workbench, ours: Worker, theirs: Worker, prompt_tokens: int, timed_tokens: int
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each engine's seconds for the prompt, and its milliseconds a token, by round."""
    sides = {
        "deltafin": lambda prompt: ours.call("decode", prompt, timed_tokens).seconds,
        "llama_cpp": lambda prompt: theirs.call("replay", prompt, bench.prompt(UNTIMED_TOKENS + timed_tokens)),
    }
    rounds = bench.race("Against llama.cpp", 50, sides, prompt_tokens, bench.sizes.peer_rounds)
    prefill_s = {name: [seconds[0] for seconds in done] for name, done in rounds.items()}
    token_ms = {name: [1e3 * float(np.mean(s[UNTIMED_TOKENS:])) for s in done] for name, done in rounds.items()}
    return prefill_s, token_ms


def _speedup(times: dict[str, list[float]]) -> list[float]:
    return by_round(times["llama_cpp"], times["deltafin"])
