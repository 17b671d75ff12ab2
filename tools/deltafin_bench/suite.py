"""Runs the sections, and gathers their findings into one report."""

import contextlib
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

import deltafin
from deltafin import host, processes
from deltafin.checkpoint import layout
from deltafin.console import say, warn
from deltafin.kernels import native
from deltafin.settings import GB, GIB, Settings, SpineKind
from deltafin_bench import (
    approx,
    context,
    download,
    full_drafts,
    full_size,
    gpu,
    kernels,
    machines,
    prefill,
    resident,
    sparse,
    speculation,
    spines,
    streamed,
    targets,
    two_bit,
    two_bit_decode,
    vision,
)
from deltafin_bench.findings import Findings, Unmeasurable
from deltafin_bench.scratch import scratch_folder
from deltafin_bench.sizes import TINY, Sizes
from deltafin_bench.workbench import Workbench, model_bytes, narrowed, slice_config, spine_of, spines_of

REPORT_VERSION = 1
_TUNING = {"modeling", "spine", "device", "approx", "kernel", "threads", "ram_gb", "pin_layers", "pass_tokens"}
_TUNING |= {"preload", "templates", "prefetch", "spec", "draft_tokens", "state_gb", "trace", "profile"}


def _kernels(bench: Workbench) -> Findings:
    return kernels.measure(bench.settings, bench.sizes.kernel_s, bench.sizes.kernel_bytes)


def _gpu(bench: Workbench) -> Findings:
    if not (figures := bench.gpu_figures):
        return Findings({"skipped": "no GPU is in use"})
    ratios = {f"gpu_{stored}_t1_of_read": [rates["share_of_read"]] for stored, rates in figures["one_token"].items()}
    return Findings(figures, ratios)


def _download(bench: Workbench) -> Findings:
    settings = replace(bench.settings, hf_token=None)
    figures = download.measure(settings, bench.folder, bench.sizes.download_experts)
    figures |= download.measure_uneven(settings, bench.folder, bench.sizes.uneven_experts)
    ratios = {
        "download_of_400_mb_s": [figures["download_mb_s"] / 400],
        "uneven_download_of_even": [figures["uneven_download_mb_s"] / figures["even_download_mb_s"]],
    }
    return Findings(figures, ratios)


def _convert(bench: Workbench) -> Findings:
    """Once, from the drive to the drive, synced. The rate counts the bf16 bytes."""
    done = bench.conversion
    return Findings({"bf16_gb": done.bytes_read / GB, "convert_gb_s": done.bytes_read / done.seconds / GB})


def _peer(bench: Workbench) -> Findings:
    from deltafin_bench import peer

    return peer.measure(bench)


SECTIONS: dict[str, Callable[[Workbench], Findings]] = {
    "kernels": _kernels,
    "gpu": _gpu,
    "download": _download,
    "convert": _convert,
    "resident": resident.measure,
    "approx": approx.measure,
    "prefill": prefill.measure,
    "gpu-prefill": gpu.measure_prefill,
    "vision": vision.measure,
    "streamed": streamed.measure,
    "prefetch": streamed.measure_prefetch,
    "speculation": speculation.measure,
    "context": context.measure,
    "sparse": sparse.measure,
    "peer": _peer,
    "two-bit-peer": two_bit.measure,
    "spines": spines.measure,  # from here on, the slice has made room for other files
    "two-bit": two_bit_decode.measure,
    "machines": machines.measure,
    "full-size": full_size.measure,
    "full-batch": full_size.measure_batch,
    "full-prompts": full_size.measure_prompts,
    "full-spines": spines.measure_full,
    "full-two-bit": two_bit_decode.measure_full,
    "full-drafts": full_drafts.measure,
}


def run(settings: Settings, names: Collection[str], sizes: Sizes, parent: Path, report: dict[str, Any]) -> None:
    """Fills `report` section by section, so that what is finished outlives an error or Ctrl-C."""
    kernel = native.load(settings).choose(settings.kernel)
    report |= {"version": REPORT_VERSION, "machine": _machine(settings, kernel), "sections": {}, "ratios": {}}
    report |= {
        "rounds": {},
        "targets": {},
        "notes": ["The shapes were tiny, so these figures mean nothing."] if sizes is TINY else [],
    }
    if settings.experts is not None:
        warn("K3_EXPERTS is ignored here, because both sides of a ratio must do the same work.")
    with host.keep_awake(), scratch_folder(parent, disk_bytes(names, sizes, settings)) as folder:
        bench = Workbench(settings, sizes, folder)
        wanted = targets.values(kernel, on_gpu=bool(bench.gpu_figures), has_vnni=kernels.has_vnni(settings))
        for number, name in enumerate([name for name in SECTIONS if name in names], start=1):
            say(f"== {name} ({number} of {len(names)})")
            findings = _measure(name, bench)
            report["sections"][name] = findings.figures
            report["ratios"] |= {ratio: statistics.median(rounds) for ratio, rounds in findings.ratios.items()}
            report["rounds"] |= findings.ratios
            report["targets"] |= {ratio: wanted[ratio] for ratio in findings.ratios if ratio in wanted}
            report["notes"] += findings.notes


def disk_bytes(names: Collection[str], sizes: Sizes, settings: Settings) -> int:
    """The most that the scratch folder holds at once. A tenth more allows for embeddings and saved states."""
    kinds = {SpineKind.BF16, SpineKind.INT8, spine_of(settings)}
    slice_bytes = sum(
        model_bytes(config, kind, experts_per_layer=None if kind is SpineKind.BF16 else 0)
        for config in (slice_config(sizes), slice_config(narrowed(sizes)))
        for kind in kinds
    )
    needs = {
        "kernels": 0,
        "gpu": 0,
        "sparse": 0,
        "two-bit-peer": 0,
        "download": 2 * sizes.download_experts * layout.released_expert_format(slice_config(Sizes())).nbytes,
        "peer": slice_bytes + model_bytes(slice_config(sizes), SpineKind.INT8),
        "spines": spines.slice_disk_bytes(sizes),
        "two-bit": two_bit_decode.disk_bytes(sizes, spine_of(settings)),
        "full-two-bit": full_size.disk_bytes(sizes, spine_of(settings)),
        "machines": machines.disk_bytes(sizes, spine_of(settings)),
        "full-drafts": full_drafts.disk_bytes(sizes, spine_of(settings)),
        **dict.fromkeys(("full-size", "full-batch", "full-prompts"), full_size.disk_bytes(sizes, spine_of(settings))),
        "full-spines": max(full_size.disk_bytes(sizes, kind) for kind in spines_of(settings)),
    }
    return max(needs.get(name, slice_bytes) for name in names) * 11 // 10


def _measure(name: str, bench: Workbench) -> Findings:
    started = time.monotonic()
    try:
        findings = SECTIONS[name](bench)
    except Unmeasurable as cause:
        warn(f"skipping {name}: {cause}.")
        return Findings({"skipped": str(cause)})
    finally:
        gc.collect()  # the next section's engine plans for the memory that it finds
        host.release_free_memory()
    findings.figures["section_s"] = time.monotonic() - started
    return findings


def _machine(settings: Settings, kernel: str) -> dict[str, Any]:
    changed = {
        spec.metadata["variable"]: getattr(settings, spec.name)
        for spec in fields(settings)
        if spec.name in _TUNING and getattr(settings, spec.name) != spec.default
    }
    return {
        "deltafin": deltafin.__version__,
        "system": host.system_name(),
        "cpu": _cpu_name(),
        "torch": torch.__version__,
        "kernel": kernel,
        "threads": settings.threads or host.default_threads(),
        "memory_gib": host.total_memory_bytes() / GIB,
        "spine": spine_of(settings),
        **({"settings": changed} if changed else {}),
    }


def _cpu_name() -> str:
    """The processor's name, or its architecture where the system gives none."""
    name = ""
    with contextlib.suppress(OSError):
        if host.ON_MAC:
            name = processes.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]).stdout
        elif found := re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(errors="replace"), re.M):
            name = found[1]
    return name.strip() or os.uname().machine
