"""The doctor's report: every check, the forecasts and the change that would help most, in words or as JSON."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deltafin
from deltafin import host, packages
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import released_expert_format
from deltafin.checkpoint.releases import k3_config
from deltafin.console import duration, memory_size, say, size
from deltafin.doctor import checks, rates, workers
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import PROMPT_TOKENS, TASKS, WORTH_DOING, Case
from deltafin.doctor.location import (
    DrafterOffer,
    DriveMeter,
    InstallLocation,
    check_memory,
    check_space,
    check_vision,
    find_drafter,
    find_location,
    idle_budget_gb,
    shortfall,
)
from deltafin.doctor.recommendation import Recommendation, as_lines, recommend
from deltafin.errors import DeltafinError
from deltafin.install.plan import LINK_BYTES_PER_S
from deltafin.settings import GIB, Address, Settings, SpineKind, command_line

if TYPE_CHECKING:
    from deltafin.doctor.known_answer import KnownAnswer

BENCH_RAM_GB = 8.0
FAST_DRIVE_BYTES_PER_S = 6e9  # a PCIe 4.0 NVMe drive
_UNCHECKED = "Not checked, because of a problem above."
_PRIVATE = ("K3_HF_PATH",)  # hidden like the settings that are marked secret, because a mirror's path can be its key
_TASK_NAMES = {
    "chat_low": "Short answer, effort low",
    "chat_max": "Short answer, effort max",
    "agent_first_prompt": "Coding agent, until it starts to reply",
}


@dataclass
class Findings:
    checks: list[Check]
    machine: rates.Machine | None = None
    modes: dict[tuple[str, SpineKind], Case] = field(default_factory=dict)  # by install mode and spine
    current_mode: tuple[str, SpineKind] | None = None  # how the model runs now, or would after a plain install
    bench: dict[str, Case] = field(default_factory=dict)  # the cases of `bench --full-size`, by budget
    recommendation: Recommendation | None = None
    pool_check: workers.PoolCheck = field(default_factory=lambda: workers.PoolCheck([]))
    pool: dict[str, Any] | None = None
    advice: str | None = None
    load: float = field(default_factory=lambda: os.getloadavg()[0])  # processes that wanted a core, before measuring

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if check.status == PROBLEM]


def examine(settings: Settings, answer: "KnownAnswer | None") -> Findings:
    say("Checking this machine and measuring its speed...")
    kernel_check, library = checks.kernel(settings)
    findings = Findings([checks.python(), checks.installed_packages(), checks.compiler(settings), kernel_check])
    gpu = None if findings.problems else checks.device()
    findings.checks.append(gpu or Check("gpu", WARNING, _UNCHECKED))
    software_works = not findings.problems

    location, install_check = find_location(settings)
    planned, memory_check = check_memory(location)
    compute = rates.compute_rate(library, settings).with_gpu(gpu) if library else None
    meter, unmeasured = DriveMeter(library), []
    try:
        findings.machine = meter.machine(location, compute)
    except DeltafinError as error:
        unmeasured.append(Check("drive", WARNING, str(error)))
    findings.checks += [memory_check, *meter.checks(), *unmeasured, check_space(location), install_check]

    if location.manifest.worker:
        findings.advice = "This is a worker, so the forecast is the head's: run the doctor there, with K3_WORKERS."
    else:
        drafter, drafter_check = find_drafter(location)
        findings.checks += [check_vision(location.status)] if location.status else []
        findings.checks += [drafter_check] if location.status or drafter_check.status != OK else []
        as_is = location.case(planned, findings.machine) if planned and findings.machine else None
        if settings.workers and software_works:
            findings.pool_check = workers.check_pool(location, as_is)
            findings.checks += findings.pool_check.checks
        elif settings.workers:
            findings.checks.append(Check("pool", WARNING, _UNCHECKED))
        if as_is and compute and compute.is_gpu and not as_is.fits:
            findings.checks.append(Check("gpu", PROBLEM, "It has too little memory for this model; set K3_DEV=cpu."))
        elif as_is:
            current = _add_forecasts(findings, location, as_is)
            if location.status or install_check.status != PROBLEM:
                _add_recommendation(findings, location, current if location.is_in_pool else as_is, drafter, meter)
            if findings.current_mode:
                findings.advice = best_change(location, current, findings.recommendation)
            else:
                findings.advice = "Start the workers that hold the other shares, and name them in K3_WORKERS."

    if answer:
        unchecked = Check("known answer", PROBLEM, _UNCHECKED)
        findings.checks.append(unchecked if findings.problems else _check_answer(answer, settings))
    if findings.problems:
        findings.advice = f"Put right the problem with the {findings.problems[0].name}, above."
    return findings


def _add_forecasts(findings: Findings, location: InstallLocation, as_is: Case) -> Case:
    """Returns the case of how the model runs now, or would after a plain install."""
    modes = {"full": replace(as_is, local_share=1.0)}
    if pool := findings.pool_check.case:
        try:
            _ = pool.plan  # raises if the memory is too small
            modes["pool"] = pool
        except DeltafinError as refusal:
            links = f"The processes that carry its links take {memory_size(pool.child_bytes)}."
            findings.checks.append(Check("pool", PROBLEM, f"{links} {refusal}"))
    elif not (location.has_all_experts or location.needs_workers):
        modes["streaming"] = as_is
    cases = {(mode, spine): replace(case, spine=spine) for mode, case in modes.items() for spine in SpineKind}
    findings.modes = {key: case for key, case in cases.items() if case.fits}
    mode = list(modes)[-1]  # "pool" or "streaming" if there is one, or else "full"
    if mode == "streaming" and not (location.spines or location.full_download.shortfalls(with_allowance=True)):
        mode = "full"  # as a new install would be
    current = cases[mode, location.spine]
    findings.current_mode = None if location.needs_workers and not current.workers else (mode, location.spine)
    findings.pool = workers.forecast_pool(current) if current.workers else None
    if location.spines and as_is.machine.compute:
        current.store_cost(location.settings)

    k3, settings = ModelConfig.parse(k3_config()), as_is.settings
    for name, ram_gb in ((f"{BENCH_RAM_GB:g}gb", BENCH_RAM_GB), ("default", settings.ram_gb)):
        case = Case(k3, [released_expert_format(k3)], replace(settings, ram_gb=ram_gb), SpineKind.INT8, as_is.machine)
        if case.fits:
            findings.bench[name] = case
    return current


def _add_recommendation(
    findings: Findings, location: InstallLocation, case: Case, drafter: DrafterOffer, meter: DriveMeter
) -> None:
    try:
        findings.recommendation = recommend(location, case, location.full_download, drafter, meter)
    except DeltafinError as error:
        findings.checks.append(Check("set-up", WARNING, f"None is recommended. {error}"))


def _check_answer(answer: "KnownAnswer", settings: Settings) -> Check:
    from deltafin.doctor import known_answer

    try:
        return known_answer.check(answer, settings)
    except DeltafinError as error:
        return Check("known answer", PROBLEM, str(error))


def best_change(location: InstallLocation, case: Case, recommendation: Recommendation | None) -> str:
    """Found by forecasting each change to `case`. A free change comes before any purchase."""
    for changes in (_free_changes(location, case, recommendation), _purchases(case)):
        outcomes = [(changed.token_s, text) for text, changed in changes]
        if outcomes and case.token_s >= WORTH_DOING * min(outcomes)[0]:
            then_s, text = min(outcomes)
            return f"{text}: {duration(then_s)} a token instead of {duration(case.token_s)}."
    return "None: no single change would make a token much faster."


def _free_changes(
    location: InstallLocation, case: Case, recommendation: Recommendation | None
) -> Iterator[tuple[str, Case]]:
    if recommendation and not recommendation.shortfall:
        yield f"Run {recommendation.steps}", recommendation.case
    if case.local_share < 1 and not (recommendation and recommendation.placement.is_full):
        lacking = shortfall(location.full_download)
        finish = f"`{command_line('fetch')}`" if location.spines else f"`{command_line('setup')} --full`"
        text = f"Find {lacking} more space, here or on another drive, and run {finish}" if lacking else f"Run {finish}"
        yield f"{text} to have the whole model on disk", replace(case, local_share=1.0)
    if (all_memory_gb := idle_budget_gb()) * GIB > case.plan.budget_bytes:
        text = "Unset K3_RAM_GB and close other programs" if case.settings.ram_gb else "Close other programs"
        yield text, _with_budget(case, all_memory_gb)
    if case.settings.pin_layers is not None:
        yield "Unset K3_PIN_LAYERS", replace(case, settings=replace(case.settings, pin_layers=None))


def _purchases(case: Case) -> Iterator[tuple[str, Case]]:
    machine, spine_drive = case.machine, case.machine.spine_drives[case.spine]
    fast = rates.DriveRate(spine_drive.folder, FAST_DRIVE_BYTES_PER_S, spine_drive.cpu_s_per_byte)
    moved = rates.Machine(dict.fromkeys(machine.spine_drives, fast), (fast,), machine.compute)
    yield f"Move the install to a drive that reads {size(fast.bytes_per_s)}/s", replace(case, machine=moved)

    another = replace(spine_drive, folder=spine_drive.folder / "another")
    others = tuple(drive for drive in machine.expert_drives if drive != spine_drive)
    added = replace(machine, expert_drives=(*others, another))
    yield "Add a drive as fast as the spine's, and put experts on it with K3_EXPERT_DIRS", replace(case, machine=added)

    doubled_gb = (case.plan.budget_bytes + host.most_budget_bytes()) / GIB
    yield f"Double the memory to {memory_size(2 * host.total_memory_bytes())}", _with_budget(case, doubled_gb)

    if compute := machine.compute:
        one, many = ({name: s / 2 for name, s in rate.items()} for rate in (compute.one_token_s, compute.many_tokens_s))
        faster = replace(compute, threads=2 * compute.threads, one_token_s=one, many_tokens_s=many)
        text = "Use a GPU twice as fast" if compute.is_gpu else "Use a processor twice as fast, or a GPU"
        yield text, replace(case, machine=replace(machine, compute=faster))


def _with_budget(case: Case, ram_gb: float) -> Case:
    return replace(case, settings=replace(case.settings, ram_gb=ram_gb))


def as_text(findings: Findings) -> str:
    lines = [f"{check.status:<9}{check.name:<9} {check.detail}" for check in findings.checks]
    if findings.modes:
        lines += ["", *_forecast_lines(findings)]
    if found := findings.recommendation:
        how = "It is in use." if found.is_in_use else f"To have it, run {found.steps}."
        lines += ["", "The recommended set-up:", *as_lines(found.rows()), how]
    if findings.pool:
        lines += ["", f"The pool: {findings.pool['advice']}"]
    if findings.advice:
        lines += ["", f"What would help most: {findings.advice}"]
    return "\n".join(lines)


def _forecast_lines(findings: Findings) -> list[str]:
    """The full install, or the pool, gets a column for each spine. Any other mode gets one, for the spine in use."""
    main = "pool" if findings.pool else "full"
    spine = findings.current_mode and findings.current_mode[1]
    shown = {key: case for key, case in findings.modes.items() if key[0] == main or key[1] == spine}
    forecasts = shown.values()
    rows: dict[str, list[str]] = {
        "How long you would wait": [f"*{key[0]}" if key == findings.current_mode else key[0] for key in shown],
        "": [kind for _, kind in shown],
        **{words: [_wait(case.task_s(name)) for case in forecasts] for name, words in _TASK_NAMES.items()},
        "Each token (about 3/4 of a word)": [duration(case.token_s) for case in forecasts],
    }
    table = [f"{name:<38}" + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows.items()]
    return [*table, "", *_assumptions(findings)]


def _wait(seconds: float | None) -> str:
    return "no room" if seconds is None else duration(seconds)


def _assumptions(findings: Findings) -> list[str]:
    (question, low), (_, most), (agent, _) = TASKS.values()
    lines = [
        "* is how it runs, or would run, here. A full install has the whole model on disk.",
        "The spine is the weights that every token reads. bf16 keeps them as released, and packed gives the same",
        "answers from fewer bytes. int8, int6 and int4 shrink them further, each at a greater cost in accuracy.",
        "Others report little loss at 8 and 6 bits. 4 bits can lose much, so measure int4 on your own text first.",
        f"The model thinks before it answers. We assume a question of {question} tokens, then "
        f"{low} tokens of thinking and answer at",
        f"--reasoning-effort low and {most:,} at max; a hard question takes many more. "
        f"An agent's first prompt is {agent:,} tokens.",
    ]
    if any(mode == "streaming" for mode, _ in findings.modes):
        rate = size(LINK_BYTES_PER_S)
        lines.append(f"A streaming install downloads what it lacks as it answers; we assume {rate}/s, unmeasured.")
    if findings.pool:
        lines.append("The pool is this machine with the workers above, at the rates that they report.")
    if any(case.task_s(name) is None for case in findings.modes.values() for name in TASKS):
        lines.append('"no room" means that so long a text does not fit in the memory, or in this model.')
    compute = findings.machine and findings.machine.compute
    if findings.machine and not compute:
        lines.append("Without a kernel only the drives are counted, so it will be slower, above all for prompts.")
    elif compute and compute.is_gpu:
        lines.append("These times are for the GPU, at the speed that its exact matmuls had in the first-use check.")
    else:
        lines.append("These times are for the processor. A GPU is used only if it proves faster.")
    if findings.load > host.default_threads():
        busy = f"The machine was busy (load {findings.load:.1f})"
        lines.append(f"{busy}, so these are too slow; try again when it is idle.")
    return lines


def as_json(findings: Findings, settings: Settings) -> dict[str, Any]:
    machine, found = findings.machine, findings.recommendation
    drives = dict.fromkeys([*machine.expert_drives, *machine.spine_drives.values()]) if machine else {}
    drafter = None
    if found and found.drafts:
        drafter = found.drafts._asdict() | {"recommended": found.drafts.pays, "advice": found.rows()["Drafter"]}
    document = {
        "version": 1,
        "deltafin": deltafin.__version__,
        "checks": [asdict(check) for check in findings.checks],
        "packages": {package.name: package.installed_version() for package in packages.declared()},
        "settings": _changed_settings(settings),
        "memory": {"total_bytes": host.total_memory_bytes(), "available_bytes": host.available_memory_bytes()},
        "load": findings.load,
        "drives": [asdict(drive) for drive in drives],
        "compute": asdict(machine.compute) if machine and machine.compute else None,
        "forecasts": [
            {"mode": mode, "spine": spine, "current": (mode, spine) == findings.current_mode, **_figures(case)}
            for (mode, spine), case in findings.modes.items()
        ],
        "tasks": {name: {"prompt_tokens": prompt, "output_tokens": output} for name, (prompt, output) in TASKS.items()},
        "bench_full_size": {budget: _figures(case) for budget, case in findings.bench.items()},
        "recommended": found and found.as_json() | {"in_use": found.is_in_use},
        "recommended_spine": found and found.placement.spine,
        "drafter": drafter,
        "workers": [
            {"address": str(each.address), "device": each.device, "experts": int(each.held.sum())}
            | {"cache_experts": each.cache_experts, **each.rates._asdict(), "link": each.link._asdict()}
            for each in findings.pool_check.workers
        ],
        "pool": findings.pool and findings.pool | {"advice": findings.pool["advice"].replace("\n", " ")},
        "advice": findings.advice,
    }
    return _without_home(document)


def _figures(case: Case) -> dict[str, Any]:
    plan = {key: getattr(case.plan, key) for key in ("budget_bytes", "pinned_bytes", "cache_bytes", "max_context")}
    first_token_s = {tokens: case.first_token_s(tokens) for tokens in PROMPT_TOKENS}
    task_s = {name: case.task_s(name) for name in TASKS}
    return {"token_s": case.token_s, "first_token_s": first_token_s, "task_s": task_s, **plan}


def _changed_settings(settings: Settings) -> dict[str, Any]:
    changed = {}
    for spec in fields(Settings):
        if spec.metadata and (value := getattr(settings, spec.name)) != spec.default:
            variable = spec.metadata["variable"]
            changed[variable] = "(set)" if spec.metadata["secret"] or variable in _PRIVATE else value
    return changed


def _without_home(value: Any) -> Any:
    """Writes the home folder as ~, because its name is usually the user's own."""
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, Address):
        return str(value)
    if isinstance(value, list | tuple):
        return [_without_home(item) for item in value]
    if isinstance(value, str | Path):
        home = os.path.expanduser("~").rstrip("/")
        return re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w-])", "~", str(value)) if home else str(value)
    return value
