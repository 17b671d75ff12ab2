"""Make an int8 copy of the spine (60 GB for Kimi K3), which halves what each token reads of it. It resumes.

The copy is lossy. Once it is complete it is used by default; K3_SPINE=bf16 runs the released weights.
"""

import argparse

from deltafin.console import duration, size
from deltafin.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.install.convert import convert

    done = convert(settings)
    if done.bytes_read:
        rate = done.bytes_read / done.seconds / 1e9
        print(f"Converted {size(done.bytes_read)} in {duration(done.seconds)} ({rate:.2f} GB/s).")
    print("The int8 spine is complete, and is used unless K3_SPINE=bf16.")
    return 0
