"""Arguments in, text out. Each script in tools/, and each `deltafin <verb>`, runs one module of this package.

A command module has a docstring for --help, `add_arguments(parser)` and `run(arguments, settings) -> exit status`.
It imports anything slow inside `run`, so that --help and argument errors come back at once.
"""

from __future__ import annotations

import argparse
import importlib
import sys


def main(verb: str) -> None:
    from deltafin.errors import DeltafinError
    from deltafin.settings import Settings

    command = importlib.import_module(f"deltafin.commands.{verb}")
    parser = argparse.ArgumentParser(description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    command.add_arguments(parser)
    arguments = parser.parse_args()
    try:
        sys.exit(command.run(arguments, Settings.from_env()))
    except DeltafinError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
