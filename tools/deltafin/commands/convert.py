"""Make a smaller copy of the spine, the weights that every token reads. It resumes. The sizes are Kimi K3's.

  packed  87 GB, lossless; it can replace the released bf16 spine (114 GB)
  int8    60 GB, slightly lossy
  int6    47 GB, lossy
  int4    38 GB, the most lossy; it replaces an older int4 spine, which had 4 bits throughout
  bf16    makes the released spine again from the packed one, after `setup --remove bf16`

K3_SPINE chooses one. By default int8 runs if it is complete, or else packed, or else bf16.
"""

import argparse

from deltafin.console import duration, size
from deltafin.install.maintenance import read_status
from deltafin.install.manifest import FOLDER
from deltafin.install.spine import convert
from deltafin.settings import Settings, SpineKind, command_line, config_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds, about = [kind.value for kind in SpineKind], "the spine to make (default int8)"
    parser.add_argument("--to", type=str.lower, choices=kinds, default=SpineKind.INT8, help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    kind = SpineKind(arguments.to)
    done = convert(settings, kind)
    if done.bytes_read:
        rate = done.bytes_read / done.seconds / 1e9
        print(f"Converted {size(done.bytes_read)} in {duration(done.seconds)} ({rate:.2f} GB/s).")
    status = read_status(settings)
    assert status is not None
    if (settings.named_spine or status.default_spine) is kind:
        print(f"The {kind} spine is complete, and is the one in use.")
    else:
        exported = ", and unset the exported K3_SPINE" if settings.is_from_environment("K3_SPINE") else ""
        print(f"The {kind} spine is complete. To use it, run `{config_command('K3_SPINE', kind)}`{exported}.")
    if kind is SpineKind.PACKED and status.mode != FOLDER and (spare := status.spines[SpineKind.BF16].bytes):
        print(f"It can replace the bf16 spine. To free {size(spare)}, run: {command_line('setup')} --remove bf16")
    return 0
