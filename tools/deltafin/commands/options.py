"""Arguments that several commands share."""

import argparse

from deltafin.settings import parse_path


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `model` (a Path or None), `demo` and `trust_remote_code`."""
    group = parser.add_argument_group("model (default: the install under DELTAFIN_ROOT)")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="DIR", type=parse_path, help="a Hugging Face download, read in place")
    source.add_argument("--demo", action="store_true", help="the toy model that comes with Deltafin")
    group.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="run Moonshot's modeling files even if their hashes are not the pinned ones",
    )
