"""The doctor's findings in words, and as JSON that is safe to put in a bug report."""

import os
import re
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import deltafin
from deltafin import host, packages
from deltafin.console import duration, size
from deltafin.doctor.examination import Findings
from deltafin.doctor.forecast import TASKS, Forecast
from deltafin.install.plan import LINK_BYTES_PER_S
from deltafin.settings import Address, Settings

if TYPE_CHECKING:
    from deltafin.pool.survey import Survey

_PRIVATE = ("K3_HF_PATH",)  # hidden like the settings that are marked secret, because a mirror's path can be its key
_TASK_NAMES = {
    "chat_low": "Short answer, effort low",
    "chat_max": "Short answer, effort max (the default)",
    "agent_first_prompt": "Coding agent, until it starts to reply",
}
_COLUMN = 12


def as_text(findings: Findings) -> str:
    lines = [f"{check.status:<9}{check.name:<9} {check.detail}" for check in findings.checks]
    if findings.modes:
        lines += ["", *_forecast_lines(findings)]
    if findings.spine_advice:
        lines += ["", f"The spine to use: {findings.spine_advice}"]
    if findings.drafter_advice:
        lines += ["", f"The drafter: {findings.drafter_advice}"]
    if findings.pool:
        lines += ["", "The pool: " + "\n".join(findings.pool.sentences())]
    if findings.advice:
        lines += ["", f"What would help most: {findings.advice}"]
    return "\n".join(lines)


def _forecast_lines(findings: Findings) -> list[str]:
    """One mode gets a column for each spine. Streaming is never it, since it waits for the network with any."""
    main = "pool" if findings.pool else "full"
    spine = findings.current_mode and findings.current_mode[1]
    shown = {key: expected for key, expected in findings.modes.items() if key[0] == main or key[1] == spine}
    forecasts = shown.values()
    rows: dict[str, list[str]] = {
        "How long you would wait": [f"{'*' * (key == findings.current_mode)}{key[0]}" for key in shown],
        "": [kind for _, kind in shown],
        **{words: [_wait(expected.task_s[name]) for expected in forecasts] for name, words in _TASK_NAMES.items()},
        "Each token (about 3/4 of a word)": [duration(expected.token_s) for expected in forecasts],
    }
    table = [f"{name:<38}" + "".join(f"{cell:>{_COLUMN}}" for cell in cells) for name, cells in rows.items()]
    return [*table, "", *_assumptions(findings)]


def _wait(seconds: float | None) -> str:
    return "no room" if seconds is None else duration(seconds)


def _assumptions(findings: Findings) -> list[str]:
    low, most, agent = TASKS["chat_low"], TASKS["chat_max"], TASKS["agent_first_prompt"]
    lines = [
        "* is how it runs, or would run, here. A full install has the whole model on disk.",
        "The spine is the weights that every token reads. bf16 keeps them as released, and packed gives the same",
        "answers from fewer bytes. int8, int6 and int4 shrink them further, each at a greater cost in accuracy.",
        f"The model thinks before it answers. We assume a question of {low.prompt_tokens} tokens, then "
        f"{low.output_tokens} tokens of thinking and answer at",
        f"--reasoning-effort low and {most.output_tokens:,} at max; a hard question takes many more. "
        f"An agent's first prompt is {agent.prompt_tokens:,} tokens.",
    ]
    if any(mode == "streaming" for mode, _ in findings.modes):
        rate = size(LINK_BYTES_PER_S)
        lines.append(f"A streaming install downloads what it lacks as it answers; we assume {rate}/s, unmeasured.")
    if findings.pool:
        lines.append("The pool is this machine with the workers above, at the rates that they report.")
    if any(None in expected.task_s.values() for expected in findings.modes.values()):
        lines.append('"no room" means that so long a text does not fit in the memory, or in this model.')
    if findings.machine and findings.machine.compute is None:
        lines.append("Without a kernel only the drives are counted, so it will be slower, above all for prompts.")
    else:
        lines.append("These times are for the processor. A GPU is used only if it proves faster.")
    if findings.load > host.default_threads():
        lines.append(
            f"The machine was busy (load {findings.load:.1f}), so these are too slow; try again when it is idle."
        )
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
        "tasks": {name: asdict(task) for name, task in TASKS.items()},
        "bench_full_size": {budget: _figures(expected) for budget, expected in findings.bench.items()},
        "recommended_spine": findings.recommended_spine,
        "drafter": findings.drafter
        and asdict(findings.drafter)
        | {"recommended": findings.drafter.is_recommended, "advice": findings.drafter_advice},
        "workers": [_worker(survey) for survey in (findings.visit.surveys if findings.visit else ())],
        "pool": findings.pool and asdict(findings.pool) | {"advice": " ".join(findings.pool.sentences())},
        "advice": findings.advice,
    }
    return _without_home(document)


def _worker(survey: "Survey") -> dict[str, Any]:
    about = {"address": str(survey.address), "device": survey.device, "experts": int(survey.held.sum())}
    return about | {"cache_experts": survey.cache_experts, **survey.rates._asdict(), "link": survey.link._asdict()}


def _figures(expected: Forecast) -> dict[str, Any]:
    plan = {key: getattr(expected.plan, key) for key in ("budget_bytes", "pinned_bytes", "cache_bytes", "max_context")}
    return {"token_s": expected.token_s, "first_token_s": expected.first_token_s, "task_s": expected.task_s, **plan}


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
