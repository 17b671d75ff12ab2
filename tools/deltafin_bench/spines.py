"""The five spines beside one another: streamed on the slice's shapes, and at K3's full size.

They are generated, not converted, and all share one set of experts. On the slice, five engines with equal read buffers
take turns, with nothing pinned and nothing cached. At full size, one spine at a time is on the disk. Each runs in a
fresh process with the same budget, and a prompt of one token pins the layers that fit.
"""

import contextlib
import functools
import statistics
from dataclasses import replace

from deltafin import host
from deltafin.console import duration, say
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.settings import GB, GIB, SpineKind
from deltafin.storage.plan import USUAL_PROCESS_BYTES, machine_budget_bytes
from deltafin_bench import disk, full_size, mapped
from deltafin_bench.findings import Findings
from deltafin_bench.runner import Runner, decode_figures, speedup
from deltafin_bench.sizes import Sizes
from deltafin_bench.streamed import streaming
from deltafin_bench.workbench import Workbench, require_memory, slice_config, token_bytes
from deltafin_bench.worker import Worker

NOTE = "The five spines share their experts, so a cache under a virtual disk may raise their ratios."
RIVALS = {SpineKind.PACKED: SpineKind.BF16, SpineKind.INT6: SpineKind.INT8, SpineKind.INT4: SpineKind.INT8}


def slice_disk_bytes(sizes: Sizes) -> int:
    config = slice_config(sizes)
    spines = sum(mapped.spine_bytes(config, kind, config.layers) for kind in SpineKind)
    return spines + mapped.experts_bytes(config, config.experts)


def measure(bench: Workbench) -> Findings:
    config, sizes, folder = bench.config, bench.sizes, bench.folder / "spines"
    require_memory(int(len(SpineKind) * sizes.streaming_gb * GIB) // 4)  # a fifth of each budget is read buffers
    bench.remove_slice()
    library = native.load(bench.settings)
    experts = mapped.generate_experts(config, config.experts, folder / "experts", library)
    disk.require_direct_reads(experts[0].path)
    models = {kind: mapped.generate(config, kind, config.layers, experts, folder / kind, library) for kind in SpineKind}
    disk.evict(folder)
    sides = {}
    with contextlib.ExitStack() as engines:
        for kind, weights in models.items():
            ram_gb = host.resident_bytes() / GIB + sizes.streaming_gb  # the same room for each, beside the others
            runner = engines.enter_context(streaming(bench, weights, root=folder / "root", ram_gb=ram_gb, state_gb=0))
            sides[kind.value] = functools.partial(runner.decode_uncached, timed_tokens=sizes.slow_tokens)
        runs = bench.race("Five spines", 90, sides, 1)
    filesystem.delete(folder)
    figures = {
        name: {"weights_gb_per_token": token_bytes(config, SpineKind(name)) / GB, **decode_figures(done)}
        for name, done in runs.items()
    }
    ratios = {f"{kind}_decode_of_{rival}": speedup(runs[kind], runs[rival]) for kind, rival in RIVALS.items()}
    return Findings(figures, ratios, [NOTE])


def measure_full(bench: Workbench) -> Findings:
    bench.remove_slice()
    sizes, config, folder = bench.sizes, full_size.config_of(bench.sizes), bench.folder / "full-spines"
    say(note := full_size.mapping_note(sizes, bench.spines[0]))
    library = native.load(bench.settings)
    experts = mapped.generate_experts(config, sizes.distinct_experts, folder / "experts", library)
    disk.require_direct_reads(experts[0].path)
    ram_gb = bench.settings.ram_gb or machine_budget_bytes(USUAL_PROCESS_BYTES) / GIB
    settings = replace(bench.settings, root=folder / "root", ram_gb=ram_gb, state_gb=0)
    figures: dict[str, object] = {"budget_gib": ram_gb}
    for kind in bench.spines:
        weights = mapped.generate(config, kind, sizes.distinct_layers, experts, folder / kind, library)
        disk.evict(folder)
        with Worker(Runner, settings, weights) as engine:
            run = engine.call("run", bench.prompt(1), 1 + sizes.streamed_tokens)
            setup, plan = engine.call("choices")
        filesystem.delete(folder / kind)
        say(f"{duration(statistics.median(run.seconds[1:]))} a token with the {kind} spine.")
        figures[kind.value] = {
            "modeling": setup.modeling,
            "first_token_s": run.seconds[0],
            "token_s": run.seconds[1:],
            "weights_gb_per_token": token_bytes(config, kind) / GB,
            "read_gb_per_token": statistics.fmean(run.bytes_read[1:]) / GB,
            "pinned_layers": sum(unit < config.layers for unit in plan.pinned_units + plan.host_units),
            "pinned_gib": plan.pinned_bytes / GIB,
            "peak_rss_gib": run.stats.peak_rss_bytes / GIB,
            "phases_s": run.profile,
        }
    filesystem.delete(folder)
    return Findings(figures, notes=[note])
