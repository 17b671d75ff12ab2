"""Hold experts for another machine, the head, and run them when it asks.

The head names this machine in K3_WORKERS. Unless the address is on loopback, both need the same K3_CLUSTER_KEY.
A worker serves one head at a time, and runs until it is stopped. docs/pool.md describes a pool.
"""

import argparse
import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from deltafin.commands.interrupts import exiting_on_signals
from deltafin.commands.options import add_model_arguments
from deltafin.console import say
from deltafin.settings import Address, Settings
from deltafin.settings_file import parse_address

if TYPE_CHECKING:
    from deltafin.checkpoint.weights import Weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "an address of this machine, such as 192.168.1.20:7100; port 0 picks a free one"
    parser.add_argument("--listen", required=True, type=_address, metavar="HOST:PORT", help=about)
    add_model_arguments(parser, runs_layers=False)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.pool.worker import Worker

    open_weights = functools.partial(_open_weights, settings, arguments.model, arguments.demo)
    with exiting_on_signals(), contextlib.closing(Worker(arguments.listen, settings, open_weights)) as worker:
        say(f"Listening at {worker.address}, until Ctrl-C.")
        worker.serve_forever()
    return 0


def _open_weights(settings: Settings, model_dir: Path | None, demo: bool) -> "Weights":
    """Called in the process that runs the experts, so that the one that listens stays small."""
    from deltafin.install.source import open_experts

    return open_experts(settings, model_dir, demo)


def _address(text: str) -> Address:
    try:
        return parse_address(text, least_port=0)
    except ValueError as wanted:
        raise argparse.ArgumentTypeError(f"give {wanted}") from None
