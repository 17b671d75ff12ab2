"""Decode with nothing pinned and nothing cached, against the time that the drive needs for a token's bytes.

Each round measures the drive's ceiling and then times consecutive tokens, once for each layer class. The ratio is
the worse class's. On a GPU with memory of its own, the ceiling is the slower of the drive and the link.
"""

import contextlib
import functools
from collections.abc import Iterator

from deltafin.bench import disk
from deltafin.bench.findings import Findings, median_ratio
from deltafin.bench.runner import Run, Runner, decode_figures
from deltafin.bench.workbench import Workbench, token_bytes
from deltafin.checkpoint import layout


@contextlib.contextmanager
def streaming(bench: Workbench, **changes: object) -> Iterator[Runner]:
    """An engine that caches no expert and, by default, pins no layer, with its buffers already touched."""
    settings = bench.installed(**({"pin_layers": 0} | changes))
    disk.require_direct_reads(settings.meta_dir / "config.json")
    with contextlib.closing(Runner(settings, cache_experts=False)) as runner:
        runner.run(bench.prompt(1), 1)
        yield runner


def measure(bench: Workbench) -> Findings:
    needed = token_bytes(bench.config, bench.settings.spine)
    figures: dict[str, object] = {"weights_gb_per_token": needed / 1e9}
    ratios, ceiling, link = [], None, 1e9 * (bench.gpu_figures.get("upload_gb_s") or 0)
    for modeling in bench.layer_classes:
        with streaming(bench, modeling=modeling) as runner:
            ceiling = ceiling or _ceiling(runner, bench)
            rounds, runs = [], []
            for _ in bench.sizes.rounds(f"Streamed decode, {modeling}", 22):
                rounds.append(ceiling.measure(needed // 2))
                runs.append(runner.decode(bench.prompt(1), bench.sizes.streamed_tokens))
        way, rates = ceiling.best(rounds)
        ratios.append(median_ratio([needed / min(rate, link or rate) for rate in rates], [run.token_s for run in runs]))
        limits = {"disk_gb_s": [rate / 1e9 for rate in rates], "disk_reads": str(way)}
        figures["disk_search_gb_s"] = ceiling.figures()
        figures |= {"link_gb_s": link / 1e9} if link else {}
        figures[modeling] = {**limits, **decode_figures(runs), "of_disk": ratios[-1]}
    return Findings(figures, {"streamed_decode_of_disk": min(ratios)})


def measure_prefetch(bench: Workbench) -> Findings:
    """K3_PREFETCH on against off: two engines take turns at the same prompts.

    Their spine is pinned and their experts come from the drive, since only then is the drive ever idle.
    """
    runs: dict[str, list[Run]] = {"on": [], "off": []}
    pinned = functools.partial(streaming, bench, pin_layers=None, state_gb=0)  # or they would share replies
    with pinned(prefetch=True) as on, pinned(prefetch=False) as off:
        for done in bench.sizes.rounds("Prefetch", 25):
            prompt, turns = bench.prompt(1), [("on", on), ("off", off)]
            for name, runner in turns[:: -1 if done % 2 else 1]:
                runs[name].append(runner.decode(prompt, bench.sizes.streamed_tokens))
    gain = median_ratio([run.token_s for run in runs["off"]], [run.token_s for run in runs["on"]])
    note = "The slice's experts are few and random, so its guesses are right at another rate than K3's."
    return Findings({name: decode_figures(done) for name, done in runs.items()}, {"prefetch_of_plain": gain}, [note])


def _ceiling(runner: Runner, bench: Workbench) -> disk.DiskCeiling:
    weights, config = runner.engine.weights, bench.config
    paths = [tensor.path for unit in layout.units(config) for tensor in weights.tensors(unit)]
    paths += [span.path for layer in config.moe_layers if (span := weights.locate_expert(layer, 0))]
    return disk.DiskCeiling(list(dict.fromkeys(paths)), bench.sizes.probe_bytes)
