"""Install Kimi K3 or K3.1 under DELTAFIN_ROOT. Stop it whenever you like: the same command goes on from there.

With no flag it keeps the mode of an earlier run, or else makes a full install if that fits and a streaming one if not.
"""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from deltafin.checkpoint.releases import DEFAULT_RELEASE, RELEASES
from deltafin.console import say, size
from deltafin.errors import DeltafinError
from deltafin.settings import GB, Settings, command_line, parse_gigabytes, parse_path
from deltafin.spines import SpineKind

if TYPE_CHECKING:
    from deltafin.install.setup import SetupOptions
    from deltafin.install.store import Install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group().add_argument
    one("--full", dest="mode", action="store_const", const="full", help="fetch everything (1.56 TB)")
    one("--stream", dest="mode", action="store_const", const="stream", help="fetch the spine (114 GB), experts later")
    one("--from", dest="folder", type=parse_path, metavar="DIR", help="use a Hugging Face download where it lies")
    one("--status", action="store_true", help="show what is installed")
    one("--verify", action="store_true", help="read everything again, and name what is damaged")
    one(
        "--remove",
        metavar="PART",
        help="free space: experts, experts:LAYERS (such as 1-40), state, or a spine such as int8",
    )
    parser.add_argument(
        "--release",
        type=str.lower,
        choices=list(RELEASES),
        help=f"the model to install (default: the one that is installed, or else {DEFAULT_RELEASE})",
    )
    parser.add_argument("--meta-only", action="store_true", help="stop after the config, tokenizer, code and headers")
    add_download_arguments(parser)


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and download no weights")
    parser.add_argument(
        "--min-free-gb", type=_bytes, default="100", metavar="GB", help="space that downloads leave free (default 100)"
    )


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.install.adopt import adopt
    from deltafin.install.setup import SetupOptions, set_up

    has_install_flag = arguments.dry_run or arguments.meta_only or arguments.release
    if has_install_flag and (arguments.verify or arguments.remove is not None):
        raise DeltafinError("--dry-run, --meta-only and --release go with installing only; leave them out.")
    if arguments.status:
        return _show_status(settings)
    if arguments.verify:
        return _verify(settings)
    if arguments.remove is not None:
        return _remove(settings, arguments.remove)
    options = SetupOptions(
        arguments.mode, keep_free=arguments.min_free_gb, meta_only=arguments.meta_only, release=arguments.release
    )
    if arguments.dry_run:
        return show_plan(settings, options, arguments.folder)
    install = adopt(settings, arguments.folder, arguments.release) if arguments.folder else set_up(settings, options)
    _show_status(settings)
    _show_next_steps(install, arguments.meta_only and not arguments.folder)
    return 0


def show_plan(settings: Settings, options: "SetupOptions", folder: Path | None = None) -> int:
    from deltafin.install.adopt import open_folder
    from deltafin.install.manifest import Manifest
    from deltafin.install.setup import preview

    manifest = Manifest.load(settings)
    if folder := folder or (manifest.folder if manifest and options.mode is None else None):
        weights = open_folder(folder, options.release)
        nbytes = sum(shard.size for shard in weights.shards)
        print(f"Mode: adopted folder\nDownload: 0 B\nRead in place: {size(nbytes)} in {weights.folder}")
        return 0
    choice = preview(settings, options)
    print("\n".join(choice.lines()))
    if choice.plan.shortfalls(with_allowance=False):
        print(f"This does not fit; free {choice.plan.to_free(with_allowance=False)}, or lower --min-free-gb.")
    return 0


def _bytes(text: str) -> int:
    try:
        return int(parse_gigabytes(text) * GB)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes, such as 100 or 7.5") from None


def _show_status(settings: Settings) -> int:
    from deltafin.install.status import read_status
    from deltafin.install.volumes import refuse_unmounted_root

    status = read_status(settings)
    if status is None:
        refuse_unmounted_root(settings)
    print("\n".join(status.lines()) if status else f"Nothing is installed in {settings.root}.")
    return 0


def _show_next_steps(install: "Install", meta_only: bool) -> None:
    from deltafin.install.first_check import suggest_known_answer

    settings = install.settings
    if meta_only:
        print(f"\nFor the weights, run: {command_line('setup')}")
    else:
        print(f"\nTo generate, run: {command_line('run')} --chat")
        print(f"To halve what the spine reads, run once: {command_line('convert')}")
        print("Or add --to packed, which saves a quarter and changes no answer.")
        if suggestion := suggest_known_answer(install):
            print(suggestion)
    if not settings.root_is_default:
        print("Put this line in your shell's profile (~/.zshrc or ~/.bashrc):")
        print(f"export DELTAFIN_ROOT={shlex.quote(str(settings.root))}")


def _verify(settings: Settings) -> int:
    from deltafin.install.verify import verify

    findings = verify(settings)
    if not findings.problems:
        print(findings.summary())
        return 0
    print("\n".join(findings.problems))
    fix = "download any shard named above into its folder again, then run" if findings.adopted else "run"
    if findings.read_only:
        fix = f"make its drive writable, verify again, then {fix}"
    say(f"error: The install is not intact; {fix} `{command_line('setup')}`, which mends only what is named above.")
    return 1


def _remove(settings: Settings, what: str) -> int:
    from deltafin.install import remove
    from deltafin.install.layers import parse_layers

    match what.strip().lower().partition(":"):
        case ("experts", colon, layers):
            freed = remove.remove_experts(settings, parse_layers(layers) if colon else None)
            say(f"They are downloaded again when a token needs them, or by `{command_line('fetch')}`.")
        case (spine, "", "") if spine in list(SpineKind):
            freed = remove.remove_spine(settings, SpineKind(spine))
        case ("state", "", ""):
            freed = remove.remove_state(settings)
        case _:
            parts = f"experts, experts:LAYERS, {', '.join(SpineKind)} or state"
            raise DeltafinError(f"--remove does not know {what!r:.60}; give {parts}.")
    print(f"Freed {size(freed)}.")
    return 0
