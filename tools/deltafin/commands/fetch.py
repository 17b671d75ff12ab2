"""Finish a streaming install or a share, keeping what is cached. It resumes, and may run beside a generation."""

import argparse

from deltafin.commands.setup import add_download_arguments, show_plan
from deltafin.errors import DeltafinError
from deltafin.install.component import SetupOptions
from deltafin.install.maintenance import Status
from deltafin.install.manifest import FULL
from deltafin.install.setup import set_up
from deltafin.install.shares import WHOLE, parse_layers
from deltafin.install.store import require_manifest
from deltafin.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", metavar="LAYERS", help="only these, such as 7, 1-40 or 1-4,9 (default: all)")
    add_download_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    layers = None if arguments.layers is None else parse_layers(arguments.layers)
    manifest = require_manifest(settings)
    if manifest.folder and not manifest.has_two_bit:
        print(f"Nothing to fetch: every expert is read from {manifest.folder}.")
        return 0
    keeps_mode = layers is not None or manifest.share != WHOLE  # a share that streams the others goes on doing so
    options = SetupOptions(None if keeps_mode else FULL, layers, arguments.min_free_gb)
    if manifest.folder:  # only its 2-bit experts are downloaded, and always all of them
        if layers is not None and manifest.two_bit_next is not None:
            raise DeltafinError("A change of the 2-bit layers is unfinished; leave out --layers to finish all of it.")
        options = SetupOptions(keep_free=arguments.min_free_gb)
    if arguments.dry_run:
        return show_plan(settings, options)
    print("\n".join(Status(set_up(settings, options)).lines()))
    return 0
