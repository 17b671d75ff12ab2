"""The conversation of `setup --recommended`: it shows the plan, asks its one question, and says how it ended."""

import contextlib
import json
import re
import shlex
import sys
import termios
from pathlib import Path

from deltafin import host
from deltafin.console import say, size, warn
from deltafin.doctor.location import in_words
from deltafin.doctor.recommendation import as_lines
from deltafin.doctor.setup import Planner, SetupPlan, carry_out, other_drives
from deltafin.errors import DeltafinError
from deltafin.install.component import SetupOptions
from deltafin.install.filesystem import free_bytes, installs_near
from deltafin.install.maintenance import read_status
from deltafin.install.manifest import FOLDER
from deltafin.packages import version_problem
from deltafin.settings import Settings, SpineKind, command_line, holds_install, parse_path


def run(settings: Settings, options: SetupOptions, agreed: bool, dry_run: bool, as_json: bool) -> int:
    if not dry_run and (problem := version_problem(engine=True)):  # the final check, hours from now, runs the model
        raise DeltafinError(problem)
    asks = not agreed and sys.stdin is not None and sys.stdin.isatty()
    say("Measuring this machine and its drives...")
    planner = Planner(settings, options)
    plan = planner.first_plan(may_take_drives=asks)
    if not (dry_run or agreed or asks):
        say(_describe(plan))
        raise DeltafinError("There is no terminal to ask on, so nothing was changed; add --yes to carry out this plan.")
    print(json.dumps(plan.as_json(), indent=1) if as_json else _describe(plan), flush=True)
    if dry_run:
        return 0
    accepted = _ask(planner, plan) if asks else plan
    if accepted is None:
        say("Nothing was changed.")
        return 1
    check = carry_out(accepted)
    layers = accepted.recommendation.location.two_bit_layers
    two_bit = f" and 2-bit experts in {in_words(layers)}" * bool(layers)
    print(f"\nDeltafin is set up in {accepted.settings.root}, with the {accepted.placement.spine} spine{two_bit}.")
    print(f"Checked: {check.detail}")
    status = read_status(accepted.settings)
    spare = status and status.mode != FOLDER and status.spines[SpineKind.BF16].bytes
    if spare and accepted.placement.spine is SpineKind.PACKED:
        print(f"To free the {size(spare)} of the bf16 spine, run: {command_line('setup')} --remove bf16")
    print(f"To talk with the model, run: {command_line('chat')}")
    for sentence in accepted.overrides():
        warn(sentence)
    return 0


def _describe(plan: SetupPlan) -> str:
    title = f"The plan that was begun (to make a new one, delete {plan.path}):" if plan.is_begun else "The plan:"
    return "\n".join([title, *as_lines(plan.rows()), *plan.cautions()])


def _ask(planner: Planner, plan: SetupPlan) -> SetupPlan | None:
    """The plan that the user accepts, or None. Choosing a drive or 2-bit experts shows that plan, and asks again."""
    while True:
        drives = {str(number): drive for number, drive in enumerate(other_drives(plan), 1)}
        for number, drive in drives.items():
            say(f"Drive {number} is {drive}, with {size(free_bytes(drive))} free.")
        if not (holds_install(plan.settings.root) or plan.options.folder):
            places = (*host.mounted_drives(), plan.settings.user_data_dir)
            for root in dict.fromkeys(root for place in places for root in installs_near(place)):
                say(f"There is an install in {root}; type that folder to use it, so that nothing is downloaded twice.")
        another = "a drive's number or a folder" if drives else "a folder on another drive"
        if plan.recommendation.two_bit_offer:
            another = f"two-bit for the plan with 2-bit experts, or {another}"
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the plan was shown is no answer to it
        print(f"Press Enter to go ahead, or type n to stop, or {another}: ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        answer = line.strip()
        if not line or answer.lower() in ("n", "no", "q", "quit"):
            return None
        if answer.lower() in ("", "y", "yes"):
            if plan.is_begun or not plan.recommendation.shortfall:
                return plan
            say("This plan does not fit; choose another drive, or stop and free some space.")
            continue
        try:
            if re.fullmatch(r"-*(two|2)[- ]?bits?", answer.lower()):
                plan = planner.plan_with_two_bit(plan)
            else:
                plan = planner.plan_on(drives.get(answer) or _typed_folder(answer))
        except DeltafinError as error:
            say(str(error))
        else:
            print(_describe(plan), flush=True)


def _typed_folder(answer: str) -> Path:
    """A folder that is dragged onto a terminal arrives in quotes, or with a backslash before each blank."""
    with contextlib.suppress(ValueError):
        (answer,) = shlex.split(answer) if answer[0] in "'\"" or "\\" in answer else [answer]
    if not answer.startswith(("/", "~", "./", "../")):
        raise DeltafinError("That is none of those; a folder starts with / or ~.")
    return parse_path(answer)
