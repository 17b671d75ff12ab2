"""Install Kimi K3 or K3.1 under DELTAFIN_ROOT. Stop it whenever you like: the same command goes on from there.

--recommended measures this machine, shows the best set-up for it, and then does all of that and remembers it.
With no flag it keeps the mode of an earlier run, or else makes a full install if that fits and a streaming one if not.
It remembers --share, --worker and the 2-bit layers too.
"""

import argparse
import contextlib
import json
import re
import shlex
import sys
import termios
from dataclasses import replace
from pathlib import Path
from typing import Literal

from deltafin import host
from deltafin.checkpoint.releases import DEFAULT_RELEASE, RELEASES
from deltafin.console import say, size, warn
from deltafin.doctor.location import in_words
from deltafin.doctor.recommendation import as_lines
from deltafin.doctor.setup import Planner, SetupPlan, carry_out, other_drives
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, maintenance
from deltafin.install.component import SetupOptions
from deltafin.install.manifest import FOLDER, FULL
from deltafin.install.plan import PLAN_NAME
from deltafin.install.setup import preview, set_up, suggest_known_answer
from deltafin.install.shares import Share, parse_layers
from deltafin.install.store import Install
from deltafin.packages import version_problem
from deltafin.settings import (
    GB,
    ROOT,
    Settings,
    SpineKind,
    command_line,
    config_command,
    holds_install,
    parse_gigabytes,
    parse_path,
    record_root,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    best = parser.add_argument_group("the best set-up for this machine").add_argument
    best("--recommended", action="store_true", help="choose the drives, the spine and the drafter, and install them")
    best("--yes", action="store_true", help="carry out its plan, or a change of 2-bit layers, without asking")
    best("--json", action="store_true", help="with --dry-run, print its plan as one JSON object")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--full", dest="mode", action="store_const", const="full", help="fetch everything (1.56 TB)")
    one("--stream", dest="mode", action="store_const", const="stream", help="fetch the spine (114 GB), experts later")
    one("--from", dest="folder", type=parse_path, metavar="DIR", help="use a Hugging Face download where it lies")
    one("--status", action="store_true", help="show what is installed")
    one("--verify", action="store_true", help="read everything again, and name what is damaged")
    about = (
        "free space: experts, experts:LAYERS (such as 1-40), other-experts (those outside the share), vision, drafter, "
        "state (saved states, the trace and the terminal's history), a spine such as int8, or spine (all of a worker's)"
    )
    one("--remove", metavar="PART", help=about)
    add = parser.add_argument
    about = f"the model to install (default: the one that is installed, or else {DEFAULT_RELEASE})"
    add("--release", type=str.lower, choices=list(RELEASES), help=about)
    add("--meta-only", action="store_true", help="stop after the config, tokenizer, code and headers")
    add("--drafter", action="store_true", help="fetch the drafter too (4.8 GB), for faster decoding")
    add_download_arguments(parser)
    lossy = parser.add_argument_group("2-bit experts, which are lossy").add_argument
    about = (
        "use Unsloth's 2-bit experts (799 GB, not 1,446) in all layers, or in just these, such as 1-39; "
        "every other layer becomes exact, so none goes back to exact experts"
    )
    lossy("--two-bit", nargs="?", const="all", metavar="LAYERS", help=about)
    lossy("--two-bit-from", type=parse_path, metavar="DIR", help="read them from GGUF files that you have, in place")
    pool = parser.add_argument_group("several machines").add_argument
    pool("--share", metavar="I/N", help="hold only this share of the experts, such as 1/3 or 1,2/4")
    pool("--worker", action=argparse.BooleanOptionalAction, help="leave out the spine, or add it after all")


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and download no weights")
    about = "space that downloads leave free (default 100, or 5 if 2-bit experts need the room)"
    parser.add_argument("--min-free-gb", type=_bytes, metavar="GB", help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    _refuse_contradictions(arguments)
    if arguments.status:
        return _show_status(settings)
    if arguments.verify:
        return _verify(settings)
    if arguments.remove is not None:
        print(f"Freed {size(maintenance.remove(settings, arguments.remove))}.")
        if arguments.remove.strip().lower() == "state" and settings.answers_dir.exists():
            say(f"The server's answers, batches and files stay; `{command_line('answers')}` lists and deletes them.")
        return 0
    options = SetupOptions(
        arguments.mode,
        keep_free=arguments.min_free_gb,
        meta_only=arguments.meta_only,
        release=arguments.release,
        share=None if arguments.share is None else Share.parse(arguments.share),
        worker=arguments.worker,
        drafter=arguments.drafter,
        folder=arguments.folder,
        two_bit=_two_bit_layers(arguments.two_bit),
        two_bit_from=arguments.two_bit_from,
    )
    asks = not arguments.yes and sys.stdin is not None and sys.stdin.isatty()
    if arguments.recommended:
        return _set_up_recommended(settings, options, arguments, asks)
    if arguments.dry_run:
        return show_plan(settings, options)

    def on_begun() -> None:
        if options.names_two_bit:  # or --recommended would go back to the layers of its unfinished plan
            (settings.meta_dir / PLAN_NAME).unlink(missing_ok=True)
        _record_first_root(settings)

    install = set_up(settings, replace(options, confirm=_confirm_deletion if asks else None), on_begun)
    _show_status(settings)
    _show_next_steps(install, arguments.meta_only and not arguments.folder)
    return 0


def _ask(question: str) -> str | None:
    """The answer, or None at the end of the input."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the plan was shown is no answer to it
    print(question, end=" ", file=sys.stderr, flush=True)
    return line.strip() if (line := sys.stdin.readline()) else None


def _confirm_deletion(nbytes: int) -> None:
    if (_ask(f"This deletes {size(nbytes)} of experts. Go ahead? [y/N]") or "").lower() not in ("y", "yes"):
        raise DeltafinError("The layers stay as they were; to change them, answer y, or add --yes.")


def _two_bit_layers(text: str | None) -> frozenset[int] | Literal["all"] | None:
    if text is None:
        return None
    if (word := text.strip().lower()) == "all":
        return "all"
    return frozenset() if word == "none" else parse_layers(text)


def _record_first_root(settings: Settings) -> None:
    if settings.recorded_root is None:
        try:
            record_root(settings)
        except (DeltafinError, OSError) as error:
            warn(f"this root is not recorded, so later commands need {ROOT} to find it: {error}")
        else:
            say(f"Later commands will find this root, {settings.root}, which is recorded in {settings.user_file}.")


def _refuse_contradictions(arguments: argparse.Namespace) -> None:
    def has(*names: str) -> bool:
        return any(getattr(arguments, name) not in (None, False) for name in names)

    is_pooled, is_upkeep = has("share") or arguments.worker is not None, has("status", "verify", "remove")
    names_two_bit = has("two_bit", "two_bit_from")
    if has("recommended") and (is_pooled or is_upkeep or has("mode", "meta_only", "drafter", "two_bit_from")):
        raise DeltafinError(
            "--recommended chooses what to install; it goes only with --from, --release, --two-bit, --min-free-gb, "
            "--yes, --dry-run and --json."
        )
    if has("yes") and not (has("recommended") or names_two_bit):
        raise DeltafinError("--yes answers the question of --recommended or --two-bit; add one, or leave --yes out.")
    if has("json") and not (has("recommended") and has("dry_run")):
        raise DeltafinError("--json prints the plan of --recommended --dry-run; add those, or leave --json out.")
    if has("dry_run", "meta_only", "release") and has("verify", "remove"):
        raise DeltafinError("--dry-run, --meta-only and --release go with installing only; leave them out.")
    if (is_pooled or has("drafter")) and is_upkeep:
        raise DeltafinError("--drafter, --share and --worker go with installing only; leave them out.")
    if names_two_bit and (is_upkeep or has("meta_only")):
        raise DeltafinError("--two-bit and --two-bit-from go with installing the weights only; leave them out.")
    if has("two_bit_from") and _two_bit_layers(arguments.two_bit) == frozenset():
        raise DeltafinError("--two-bit none reads no GGUF file; leave out --two-bit-from.")
    if is_pooled and has("folder"):
        fix = "leave out --share and --worker"
        raise DeltafinError(f"--from adopts all of a folder, which any worker or head can use; {fix}.")
    if (is_pooled or has("drafter")) and has("meta_only"):
        fix = "leave it out, or leave out --drafter, --share and --worker"
        raise DeltafinError(f"--meta-only fetches no weights; {fix}.")


def show_plan(settings: Settings, options: SetupOptions) -> int:
    plan = preview(settings, options)
    print("\n".join(plan.lines()))
    if plan.shortfalls(with_allowance=False):
        print(f"This does not fit; free {plan.to_free(with_allowance=False)}, or lower --min-free-gb.")
    return 0


def _bytes(text: str) -> int:
    try:
        return int(parse_gigabytes(text) * GB)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes, such as 100 or 7.5") from None


def _show_status(settings: Settings) -> int:
    status = maintenance.read_status(settings)
    if status is None:
        filesystem.refuse_unmounted_root(settings)
    print("\n".join(status.lines()) if status else f"Nothing is installed in {settings.root}.")
    return 0


def _show_next_steps(install: Install, meta_only: bool) -> None:
    settings = install.settings
    if meta_only:
        print(f"\nFor the weights, run: {command_line('setup')}")
    elif install.manifest.worker:
        print(f"\nTo serve these experts, set K3_CLUSTER_KEY and run: {command_line('worker')} --listen HOST:PORT")
    else:
        is_share = install.manifest.is_partial and install.manifest.mode == FULL
        pool = "set K3_WORKERS and K3_CLUSTER_KEY for the machines with the other shares, and " if is_share else ""
        print(f"\nTo generate, {pool}run: {command_line('run')} --chat")
        faster = command_line("doctor") if install.manifest.is_partial else f"{command_line('setup')} --recommended"
        print(f"To halve what the spine reads, run once: {command_line('convert')}")
        print(f"For the spine that suits this machine best, which may be lossless, run: {faster}")
        if suggestion := suggest_known_answer(install):
            print(suggestion)
    if not settings.root_is_default and settings.recorded_root not in (None, settings.root):
        print(f"To use this root in place of {settings.recorded_root}, run: {config_command(ROOT, settings.root)}")


def _verify(settings: Settings) -> int:
    verification = maintenance.verify(settings)
    if not verification.problems:
        print("\n".join([verification.summary(), *verification.notes]))
        return 0
    print("\n".join(verification.problems))
    manifest, fix = verification.install.manifest, "run"
    named = ["shard"] if manifest.folder else []
    if any(each.folder for each in manifest.two_bit.values()):
        named.append("GGUF file")
    if named:
        fix = f"download any {' or '.join(named)} named above into its folder again, then run"
    if verification.read_only:
        fix = f"make its drive writable, verify again, then {fix}"
    say(f"error: The install is not intact; {fix} `{command_line('setup')}`, which mends only what is named above.")
    return 1


def _set_up_recommended(settings: Settings, options: SetupOptions, arguments: argparse.Namespace, asks: bool) -> int:
    if not arguments.dry_run and (problem := version_problem(engine=True)):  # hours from now, it runs the model
        raise DeltafinError(problem)
    say("Measuring this machine and its drives...")
    planner = Planner(settings, options)
    plan = planner.first_plan(may_take_drives=asks)
    if not (arguments.dry_run or arguments.yes or asks):
        say(_describe(plan))
        raise DeltafinError("There is no terminal to ask on, so nothing was changed; add --yes to carry out this plan.")
    print(json.dumps(plan.as_json(), indent=1) if arguments.json else _describe(plan), flush=True)
    if arguments.dry_run:
        return 0
    accepted = _agree_on(planner, plan) if asks else plan
    if accepted is None:
        say("Nothing was changed.")
        return 1
    check = carry_out(accepted)
    layers = accepted.recommendation.location.two_bit_layers
    two_bit = f" and 2-bit experts in {in_words(layers)}" if layers else ""
    print(f"\nDeltafin is set up in {accepted.settings.root}, with the {accepted.placement.spine} spine{two_bit}.")
    print(f"Checked: {check.detail}")
    status, is_packed = maintenance.read_status(accepted.settings), accepted.placement.spine is SpineKind.PACKED
    if is_packed and status and status.mode != FOLDER and (spare := status.spines[SpineKind.BF16].bytes):
        print(f"To free the {size(spare)} of the bf16 spine, run: {command_line('setup')} --remove bf16")
    print(f"To talk with the model, run: {command_line('chat')}")
    for sentence in accepted.overrides():
        warn(sentence)
    return 0


def _describe(plan: SetupPlan) -> str:
    title = f"The plan that was begun (to make a new one, delete {plan.path}):" if plan.is_begun else "The plan:"
    return "\n".join([title, *as_lines(plan.rows()), *plan.cautions()])


def _agree_on(planner: Planner, plan: SetupPlan) -> SetupPlan | None:
    """The plan that the user accepts, or None. Choosing a drive or 2-bit experts shows that plan, and asks again."""
    while True:
        drives = {str(number): drive for number, drive in enumerate(other_drives(plan), 1)}
        for number, drive in drives.items():
            say(f"Drive {number} is {drive}, with {size(filesystem.free_bytes(drive))} free.")
        if not (holds_install(plan.settings.root) or plan.options.folder):
            places = (*host.mounted_drives(), plan.settings.user_data_dir)
            for root in dict.fromkeys(root for place in places for root in filesystem.installs_near(place)):
                say(f"There is an install in {root}; type that folder to use it, so that nothing is downloaded twice.")
        another = "a drive's number or a folder" if drives else "a folder on another drive"
        if plan.recommendation.two_bit_offer:
            another = f"two-bit for the plan with 2-bit experts, or {another}"
        answer = _ask(f"Press Enter to go ahead, or type n to stop, or {another}:")
        if answer is None or answer.lower() in ("n", "no", "q", "quit"):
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
