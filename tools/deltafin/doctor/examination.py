"""Runs every check and measurement, and makes the forecasts."""

import contextlib
import os
from dataclasses import dataclass, field, replace

from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.synthetic import k3_config
from deltafin.console import memory_size, say
from deltafin.doctor import advice, checks, drafting, known_answer, rates, workers
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import Case, Forecast, Machine, forecast
from deltafin.doctor.known_answer import KnownAnswer
from deltafin.doctor.location import InstallLocation, check_space, check_vision, find_location, measure_drives
from deltafin.doctor.workers import Visit
from deltafin.errors import DeltafinError
from deltafin.settings import GIB, Settings
from deltafin.spines import SpineKind
from deltafin.storage.plan import make_plan

BENCH_RAM_GB = 8.0


@dataclass
class Findings:
    checks: list[Check]
    machine: Machine | None = None
    modes: dict[tuple[str, SpineKind], Forecast] = field(default_factory=dict)  # by install mode and spine
    current_mode: tuple[str, SpineKind] | None = None  # how the model runs now, or would after a plain install
    bench: dict[str, Forecast] = field(default_factory=dict)  # the cases of `bench --full-size`, by budget
    recommended_spine: SpineKind | None = None
    spine_advice: str | None = None
    drafter: drafting.DraftForecast | None = None
    drafter_advice: str | None = None
    visit: Visit | None = None
    pool: workers.PoolForecast | None = None
    advice: str | None = None
    load: float = field(default_factory=lambda: os.getloadavg()[0])  # processes that wanted a core, before measuring

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if check.status == PROBLEM]


def examine(settings: Settings, answer: KnownAnswer | None) -> Findings:
    say("Checking this machine and measuring its speed...")
    kernel_check, library = checks.kernel(settings)
    software = [checks.python(), checks.installed_packages(), checks.compiler(settings), kernel_check]
    findings = Findings(software)
    findings.checks.append(_unchecked("gpu") if findings.problems else checks.device())
    software_works = not findings.problems

    location, install_check = find_location(settings)
    planned, memory_check = _check_memory(location)
    compute = rates.compute_rate(library, settings) if library else None
    findings.machine, drive_checks = measure_drives(location, library, compute)
    findings.checks += [memory_check, *drive_checks, check_space(location), install_check]
    if location.is_worker:
        findings.advice = "This is a worker, so the forecast is the head's: run the doctor there, with K3_WORKERS."
    else:
        drafter, drafter_check = drafting.find_drafter(location)
        findings.checks += [check_vision(location.status)] if location.status else []
        findings.checks += [drafter_check] if location.status or drafter_check.status != OK else []
        if settings.workers:
            findings.visit = workers.visit(location) if software_works else Visit([_unchecked("pool")])
            findings.checks += findings.visit.checks
        if findings.machine and planned:
            current = _add_forecasts(findings, location, planned, findings.machine)
            if drafter:
                _add_drafter(findings, drafter, current, findings.machine)
    if answer:
        findings.checks.append(_check_answer(answer, settings, findings))
    if findings.problems:
        findings.advice = f"Put right the problem with the {findings.problems[0].name}, above."
    return findings


def _unchecked(name: str) -> Check:
    return Check(name, WARNING, "Not checked, because of a problem above.")


def _check_memory(location: InstallLocation) -> tuple[Settings | None, Check]:
    """Also gives the settings that an engine would plan with, or None if no plan fits."""
    settings = location.settings
    if location.is_worker:
        return None, checks.memory("A worker keeps no spine, and caches experts in what it finds.", fits=True)
    if settings.ram_gb and settings.ram_gb * GIB > host.total_memory_bytes():
        settings = replace(settings, ram_gb=None)
    try:
        plan = make_plan(location.config, location.spine, settings)
    except DeltafinError as refusal:
        return None, checks.memory(str(refusal), fits=False)
    pinned = sum(unit < location.config.layers for unit in plan.pinned_units)
    detail = (
        f"A budget of {memory_size(plan.budget_bytes)} keeps {pinned} of {location.config.layers} {location.spine} "
        f"layers in RAM and allows a context of {plan.max_context:,} tokens."
    )
    ignored = " K3_RAM_GB is more than there is, and is ignored." * (settings is not location.settings)
    return settings, checks.memory(detail + ignored, fits=True)


def _add_forecasts(findings: Findings, location: InstallLocation, settings: Settings, machine: Machine) -> Case:
    """Returns the case of how the model runs now, or would after a plain install."""
    complete = location.status is not None and location.status.experts.complete
    full, visit = Case(location.config, settings, location.spine), findings.visit
    modes = {"full": full}
    if visit and visit.pool:
        modes["pool"] = replace(full, local_share=visit.local_share, pool=visit.pool)
    elif not complete and not location.needs_workers:
        modes["streaming"] = replace(full, local_share=location.local_share)
    cases = {(mode, spine): replace(case, spine=spine) for mode, case in modes.items() for spine in SpineKind}
    for key, case in cases.items():
        with contextlib.suppress(DeltafinError):  # K3_PIN_LAYERS may fit only the smaller spines
            findings.modes[key] = forecast(case, machine)
    will_be_full = complete or not (
        location.has_weights or location.download_plan(full=True).shortfalls(with_allowance=True)
    )
    mode = "full" if will_be_full and "pool" not in modes else list(modes)[-1]
    current = cases[mode, location.spine]
    findings.current_mode = None if location.needs_workers and not current.pool else (mode, location.spine)
    findings.pool = workers.forecast_pool(current, machine) if current.pool else None
    findings.recommended_spine = advice.best_spine(current, machine)
    findings.spine_advice = advice.spine_advice(location, current, findings.recommended_spine)
    findings.advice = (
        advice.best_change(location, current, machine)
        if findings.current_mode
        else "Start the workers that hold the other shares, and name them in K3_WORKERS."
    )

    k3 = ModelConfig.parse(k3_config())
    for name, ram_gb in ((f"{BENCH_RAM_GB:g}gb", BENCH_RAM_GB), ("default", settings.ram_gb)):
        with contextlib.suppress(DeltafinError):
            findings.bench[name] = forecast(Case(k3, replace(settings, ram_gb=ram_gb), SpineKind.INT8), machine)
    return current


def _add_drafter(findings: Findings, drafter: drafting.Drafter, case: Case, machine: Machine) -> None:
    with contextlib.suppress(DeltafinError):
        findings.drafter = drafting.forecast_drafter(case, machine, drafter.config)
    findings.drafter_advice = drafting.drafter_advice(drafter, findings.drafter, case.settings)


def _check_answer(answer: KnownAnswer, settings: Settings, findings: Findings) -> Check:
    if findings.problems:
        return Check("known answer", PROBLEM, "Not checked, because of a problem above.")
    try:
        return known_answer.check(answer, settings)
    except DeltafinError as error:
        return Check("known answer", PROBLEM, str(error))
