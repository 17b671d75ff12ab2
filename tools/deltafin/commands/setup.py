"""Install Kimi K3 or K3.1 under DELTAFIN_ROOT. Stop it whenever you like: the same command goes on from there.

--recommended measures this machine, shows the best set-up for it, and then does all of that and remembers it.
With no flag it keeps the mode of an earlier run, or else makes a full install if that fits and a streaming one if not.
It remembers --share, --worker and the 2-bit layers too.
"""

import argparse
import sys
import termios
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from deltafin.checkpoint.releases import DEFAULT_RELEASE, RELEASES
from deltafin.console import say, size, warn
from deltafin.errors import DeltafinError
from deltafin.settings import GB, ROOT, Settings, command_line, config_command, parse_gigabytes, parse_path, record_root

if TYPE_CHECKING:
    from deltafin.install.component import SetupOptions
    from deltafin.install.store import Install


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
    one(
        "--remove",
        metavar="PART",
        help="free space: experts, experts:LAYERS (such as 1-40), other-experts (those outside the share), vision, "
        "drafter, state (saved states, the trace and the terminal's history), a spine such as int8, or spine "
        "(all of a worker's)",
    )
    parser.add_argument(
        "--release",
        type=str.lower,
        choices=list(RELEASES),
        help=f"the model to install (default: the one that is installed, or else {DEFAULT_RELEASE})",
    )
    parser.add_argument("--meta-only", action="store_true", help="stop after the config, tokenizer, code and headers")
    parser.add_argument("--drafter", action="store_true", help="fetch the drafter too (4.8 GB), for faster decoding")
    add_download_arguments(parser)
    lossy = parser.add_argument_group("2-bit experts, which are lossy").add_argument
    lossy(
        "--two-bit",
        nargs="?",
        const="all",
        metavar="LAYERS",
        help="use Unsloth's 2-bit experts (799 GB, not 1,446) in all layers, or in just these, such as 1-39; "
        "every other layer becomes exact, so none goes back to exact experts",
    )
    lossy("--two-bit-from", type=parse_path, metavar="DIR", help="read them from GGUF files that you have, in place")
    group = parser.add_argument_group("several machines")
    group.add_argument("--share", metavar="I/N", help="hold only this share of the experts, such as 1/3 or 1,2/4")
    group.add_argument(
        "--worker", action=argparse.BooleanOptionalAction, help="leave out the spine, or add it after all"
    )


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and download no weights")
    parser.add_argument(
        "--min-free-gb",
        type=_bytes,
        metavar="GB",
        help="space that downloads leave free (default 100, or 5 if 2-bit experts need the room)",
    )


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.install.component import SetupOptions
    from deltafin.install.maintenance import remove
    from deltafin.install.plan import PLAN_NAME
    from deltafin.install.setup import set_up
    from deltafin.install.shares import Share

    _refuse_contradictions(arguments)
    if arguments.status:
        return _show_status(settings)
    if arguments.verify:
        return _verify(settings)
    if arguments.remove is not None:
        print(f"Freed {size(remove(settings, arguments.remove))}.")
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
    if arguments.recommended:
        from deltafin.commands import recommended

        return recommended.run(settings, options, arguments.yes, arguments.dry_run, arguments.json)
    if arguments.dry_run:
        return show_plan(settings, options)

    def on_begun() -> None:
        if options.names_two_bit:  # or --recommended would go back to the layers of its unfinished plan
            (settings.meta_dir / PLAN_NAME).unlink(missing_ok=True)
        _record_first_root(settings)

    asks = not arguments.yes and sys.stdin is not None and sys.stdin.isatty()
    install = set_up(settings, replace(options, confirm=_confirm_deletion if asks else None), on_begun)
    _show_status(settings)
    _show_next_steps(install, arguments.meta_only and not arguments.folder)
    return 0


def _confirm_deletion(nbytes: int) -> None:
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the plan was shown is no answer to it
    print(f"This deletes {size(nbytes)} of experts. Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise DeltafinError("The layers stay as they were; to change them, answer y, or add --yes.")


def _two_bit_layers(text: str | None) -> frozenset[int] | Literal["all"] | None:
    from deltafin.install.shares import parse_layers

    if text is None:
        return None
    word = text.strip().lower()
    return "all" if word == "all" else frozenset() if word == "none" else parse_layers(text)


def _record_first_root(settings: Settings) -> None:
    if settings.recorded_root is None:
        try:
            record_root(settings)
        except (DeltafinError, OSError) as error:
            warn(f"this root is not recorded, so later commands need {ROOT} to find it: {error}")
        else:
            say(f"Later commands will find this root, {settings.root}, which is recorded in {settings.user_file}.")


def _refuse_contradictions(arguments: argparse.Namespace) -> None:
    has_install_flag = arguments.dry_run or arguments.meta_only or arguments.release
    is_pooled = arguments.share is not None or arguments.worker is not None
    chooses = arguments.mode or arguments.meta_only or arguments.drafter or is_pooled or arguments.two_bit_from
    does_other = arguments.status or arguments.verify or arguments.remove is not None
    if arguments.recommended and (chooses or does_other):
        raise DeltafinError(
            "--recommended chooses what to install; it goes only with --from, --release, --two-bit, --min-free-gb, "
            "--yes, --dry-run and --json."
        )
    if arguments.yes and not (arguments.recommended or arguments.two_bit is not None or arguments.two_bit_from):
        raise DeltafinError("--yes answers the question of --recommended or --two-bit; add one, or leave --yes out.")
    if arguments.json and not (arguments.recommended and arguments.dry_run):
        raise DeltafinError("--json prints the plan of --recommended --dry-run; add those, or leave --json out.")
    if has_install_flag and (arguments.verify or arguments.remove is not None):
        raise DeltafinError("--dry-run, --meta-only and --release go with installing only; leave them out.")
    if (is_pooled or arguments.drafter) and does_other:
        raise DeltafinError("--drafter, --share and --worker go with installing only; leave them out.")
    if (arguments.two_bit is not None or arguments.two_bit_from) and (does_other or arguments.meta_only):
        raise DeltafinError("--two-bit and --two-bit-from go with installing the weights only; leave them out.")
    if arguments.two_bit_from and _two_bit_layers(arguments.two_bit) == frozenset():
        raise DeltafinError("--two-bit none reads no GGUF file; leave out --two-bit-from.")
    if is_pooled and arguments.folder:
        raise DeltafinError(
            "--from adopts all of a folder, which any worker or head can use; leave out --share and --worker."
        )
    if (is_pooled or arguments.drafter) and arguments.meta_only:
        raise DeltafinError(
            "--meta-only fetches no weights; leave it out, or leave out --drafter, --share and --worker."
        )


def show_plan(settings: Settings, options: "SetupOptions") -> int:
    from deltafin.install.setup import preview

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
    from deltafin.install.filesystem import refuse_unmounted_root
    from deltafin.install.maintenance import read_status

    status = read_status(settings)
    if status is None:
        refuse_unmounted_root(settings)
    print("\n".join(status.lines()) if status else f"Nothing is installed in {settings.root}.")
    return 0


def _show_next_steps(install: "Install", meta_only: bool) -> None:
    from deltafin.install.manifest import FULL
    from deltafin.install.setup import suggest_known_answer

    settings = install.settings
    if meta_only:
        print(f"\nFor the weights, run: {command_line('setup')}")
    elif install.manifest.worker:
        print(f"\nTo serve these experts, set K3_CLUSTER_KEY and run: {command_line('worker')} --listen HOST:PORT")
    else:
        is_share = install.manifest.is_partial and install.manifest.mode == FULL
        pool = "set K3_WORKERS and K3_CLUSTER_KEY for the machines with the other shares, and " * is_share
        print(f"\nTo generate, {pool}run: {command_line('run')} --chat")
        faster = command_line("doctor") if install.manifest.is_partial else f"{command_line('setup')} --recommended"
        print(f"To halve what the spine reads, run once: {command_line('convert')}")
        print(f"For the spine that suits this machine best, which may be lossless, run: {faster}")
        if suggestion := suggest_known_answer(install):
            print(suggestion)
    if not settings.root_is_default and settings.recorded_root not in (None, settings.root):
        print(f"To use this root in place of {settings.recorded_root}, run: {config_command(ROOT, settings.root)}")


def _verify(settings: Settings) -> int:
    from deltafin.install.maintenance import verify

    verification = verify(settings)
    if not verification.problems:
        print("\n".join([verification.summary(), *verification.notes]))
        return 0
    print("\n".join(verification.problems))
    manifest, fix = verification.install.manifest, "run"
    named = ["shard"] * bool(manifest.folder) + ["GGUF file"] * any(each.folder for each in manifest.two_bit.values())
    if named:
        fix = f"download any {' or '.join(named)} named above into its folder again, then run"
    if verification.read_only:
        fix = f"make its drive writable, verify again, then {fix}"
    say(f"error: The install is not intact; {fix} `{command_line('setup')}`, which mends only what is named above.")
    return 1
