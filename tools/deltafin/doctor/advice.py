"""The one change that would help most, found by forecasting each."""

from collections.abc import Iterator
from dataclasses import replace

from deltafin import host
from deltafin.console import duration, memory_size, size
from deltafin.doctor.forecast import Case, Machine, token_seconds
from deltafin.doctor.location import InstallLocation, shortfall
from deltafin.doctor.rates import DriveRate
from deltafin.settings import GIB, command_line
from deltafin.spines import SpineKind
from deltafin.storage.plan import paging_margin_bytes

FAST_DRIVE_BYTES_PER_S = 6e9  # a PCIe 4.0 NVMe drive
WORTH_DOING = 1.15  # a change that costs nothing comes before any purchase, if it is at least this much faster

Change = tuple[str, Case, Machine]


def best_change(location: InstallLocation, case: Case, machine: Machine) -> str:
    """`case` is how the model runs now, or would after a plain install."""
    now_s = token_seconds(case, machine)
    for changes in (_free_changes(location, case, machine), _purchases(case, machine)):
        outcomes = [(token_seconds(changed, hardware), text) for text, changed, hardware in changes]
        if outcomes and now_s >= WORTH_DOING * min(outcomes)[0]:
            then_s, text = min(outcomes)
            return f"{text}: {duration(then_s)} a token instead of {duration(now_s)}."
    return "None: no single change would make a token much faster."


def _free_changes(location: InstallLocation, case: Case, machine: Machine) -> Iterator[Change]:
    if case.local_share < 1:
        lacking = shortfall(location.download_plan(full=True))
        finish = f"`{command_line('fetch')}`" if location.has_weights else f"`{command_line('setup')} --full`"
        text = f"Find {lacking} more space, here or on another drive, and run {finish}" if lacking else f"Run {finish}"
        yield f"{text} to have the whole model on disk", replace(case, local_share=1.0), machine
    if not case.spine.is_lossy:
        steps = [] if location.has_spine(SpineKind.INT8) else [f"run `{command_line('convert')}`"]
        if case.settings.named_spine:
            steps.append("unset K3_SPINE")
        yield f"For the smaller int8 weights, {' and '.join(steps)}", replace(case, spine=SpineKind.INT8), machine
    all_memory_gb = min(host.total_memory_bytes() - 2 * paging_margin_bytes(), host.most_budget_bytes()) / GIB
    if all_memory_gb * GIB > case.plan.budget_bytes:
        text = "Unset K3_RAM_GB and close other programs" if case.settings.ram_gb else "Close other programs"
        yield text, _with_budget(case, all_memory_gb), machine
    if case.settings.pin_layers is not None:
        yield "Unset K3_PIN_LAYERS", replace(case, settings=replace(case.settings, pin_layers=None)), machine


def _purchases(case: Case, machine: Machine) -> Iterator[Change]:
    spine_drive = machine.spine_drives[case.spine]
    fast = DriveRate(spine_drive.folder, FAST_DRIVE_BYTES_PER_S, spine_drive.cpu_s_per_byte)
    moved = Machine(dict.fromkeys(machine.spine_drives, fast), (fast,), machine.compute)
    yield f"Move the install to a drive that reads {size(fast.bytes_per_s)}/s", case, moved

    another = replace(spine_drive, folder=spine_drive.folder / "another")
    others = tuple(drive for drive in machine.expert_drives if drive != spine_drive)
    added = replace(machine, expert_drives=(*others, another))
    yield "Add a drive as fast as the spine's, and put experts on it with K3_EXPERT_DIRS", case, added

    total = host.total_memory_bytes()
    doubled_gb = (case.plan.budget_bytes + host.most_budget_bytes()) / GIB
    yield f"Double the memory to {memory_size(2 * total)}", _with_budget(case, doubled_gb), machine

    if compute := machine.compute:
        one, many = ({name: s / 2 for name, s in rate.items()} for rate in (compute.one_token_s, compute.many_tokens_s))
        faster = replace(compute, threads=2 * compute.threads, one_token_s=one, many_tokens_s=many)
        yield "Use a processor twice as fast, or a GPU", case, replace(machine, compute=faster)


def _with_budget(case: Case, ram_gb: float) -> Case:
    return replace(case, settings=replace(case.settings, ram_gb=ram_gb))
