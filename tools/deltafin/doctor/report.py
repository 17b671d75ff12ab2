"""The doctor's findings in words, and as JSON that is safe to put in a bug report."""

import os
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import deltafin
from deltafin import host, packages
from deltafin.console import duration, size
from deltafin.doctor.examination import Findings
from deltafin.doctor.forecast import PROMPT_TOKENS, Forecast
from deltafin.install.plan import LINK_BYTES_PER_S
from deltafin.settings import Settings

_PRIVATE = ("K3_HF_PATH",)  # beside those that the settings mark secret: a mirror's path can be its key


def as_text(findings: Findings) -> str:
    lines = [f"{check.status:<9}{check.name:<9} {check.detail}" for check in findings.checks]
    if findings.modes:
        lines += ["", *_forecast_lines(findings)]
    if findings.advice:
        lines += ["", f"What would help most: {findings.advice}"]
    return "\n".join(lines)


def _forecast_lines(findings: Findings) -> list[str]:
    prompts = "".join(f"{f'{tokens:,}-token prompt':>21}" for tokens in PROMPT_TOKENS)
    lines = [f"{'Forecast':<24}{'a token':>9}{prompts}"]
    for (mode, spine), expected in findings.modes.items():
        name = f"{'*' if (mode, spine) == findings.current_mode else ' '} {mode}, {spine} spine"
        waits = "".join(f"{duration(seconds):>21}" for seconds in expected.first_token_s.values())
        lines.append(f"{name:<24}{duration(expected.token_s):>9}{waits}")
    lines.append("* is how it runs, or would run, here. A prompt's time is the wait for the first token.")
    if findings.machine and findings.machine.compute is None:
        lines.append("Without a kernel only the drives are counted, so it will be slower, above all for prompts.")
    else:
        lines.append("These are for the CPU, without drafts; a GPU is used where it is faster.")
    if findings.load > host.default_threads():
        lines.append(
            f"The machine was busy (load {findings.load:.1f}), so these are too slow; try again when it is idle."
        )
    if any(mode == "streaming" for mode, _ in findings.modes):
        lines.append(f"Streaming assumes a download of {size(LINK_BYTES_PER_S)}/s, which is not measured.")
    return lines


def as_json(findings: Findings, settings: Settings) -> dict[str, Any]:
    machine = findings.machine
    drives = dict.fromkeys([*machine.expert_drives, *machine.spine_drives.values()]) if machine else {}
    document = {
        "version": 1,
        "deltafin": deltafin.__version__,
        "checks": [asdict(check) for check in findings.checks],
        "packages": {package.name: package.installed_version() for package in packages.CORE},
        "settings": _changed_settings(settings),
        "memory": {"total_bytes": host.total_memory_bytes(), "available_bytes": host.available_memory_bytes()},
        "load": findings.load,
        "drives": [asdict(drive) for drive in drives],
        "compute": asdict(machine.compute) if machine and machine.compute else None,
        "forecasts": [
            {"mode": mode, "spine": spine, "current": (mode, spine) == findings.current_mode, **_figures(expected)}
            for (mode, spine), expected in findings.modes.items()
        ],
        "bench_full_size": {budget: _figures(expected) for budget, expected in findings.bench.items()},
        "advice": findings.advice,
    }
    return _without_home(document)


def _figures(expected: Forecast) -> dict[str, Any]:
    plan = {key: getattr(expected.plan, key) for key in ("budget_bytes", "pinned_bytes", "cache_bytes", "max_context")}
    return {"token_s": expected.token_s, "first_token_s": expected.first_token_s, **plan}


def _changed_settings(settings: Settings) -> dict[str, Any]:
    changed = {}
    for spec in fields(Settings):
        if spec.metadata and (value := getattr(settings, spec.name)) != spec.default:
            variable = spec.metadata["variable"]
            changed[variable] = "(set)" if spec.metadata["secret"] or variable in _PRIVATE else value
    return changed


def _without_home(value: Any) -> Any:
    """The home folder's name is usually the user's own."""
    if isinstance(value, dict):
        return {key: _without_home(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_home(item) for item in value]
    if isinstance(value, str | Path):
        home = os.path.expanduser("~").rstrip("/")
        return re.sub(rf"(?<![\w/.-]){re.escape(home)}(?![\w-])", "~", str(value)) if home else str(value)
    return value
