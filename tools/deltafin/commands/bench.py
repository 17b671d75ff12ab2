"""Measure Deltafin beside this machine's ceilings, on generated weights. It needs no install and no network.

It takes about half an hour and up to 30 GB of disk, which it frees again. Close other programs first.

sections:
  kernels       the CPU kernels, against the memory read rate and the FMA peak
  gpu           the GPU's kernels, when one is in use
  download      the download rate from a stand-in server on this machine
  convert       the rate of the int8 conversion
  resident      decode with everything in RAM, against its matmuls alone
  approx        K3_APPROX on against off, for a prompt and in decode
  prefill       a prompt of 2,048 tokens, against its matmuls and attention; two threads against one
  gpu-prefill   that prompt on the GPU against the CPU, when a GPU is in use
  vision        the vision tower, against the prefill of its picture
  streamed      decode with nothing in RAM, against the drive
  prefetch      K3_PREFETCH on against off
  speculation   drafts that are always right, and always wrong
  context       from 400 to 4,000 tokens of context, and a second turn
  sparse        K3.1's attention and its indexer, up to 65,536 tokens of context
  peer          against llama.cpp; only when asked for
  two-bit-peer  a 2-bit expert's matmul, against ggml's; only when asked for
  spines        packed against bf16, and int6 and int4 against int8, streamed
  two-bit       2-bit experts against the released ones, with the spine in RAM and a drive of 1 GB/s
  machines      a pool of two and of four, as processes with slow drives, against one
  full-size     all of K3's layers and experts, alone and in batches; only when asked for
  full-batch    eight replies together against one, at that size in 8 GB; only when asked for
  full-prompts  prompts of 100 and 2,000 tokens at that size, in 8 GB; only when asked for
  full-spines   four tokens at that size with each spine, or with K3_SPINE; only when asked for
  full-two-bit  four tokens at that size with 2-bit experts, in 8 GB; only when asked for
  full-drafts   the model drafter at that size, at the published acceptance and always wrong; only when asked for
"""

import argparse
import importlib.util
import json
import re
from typing import Any

from deltafin.settings import Settings, parse_path

SECTIONS = tuple(re.findall(r"^  (\S+)  ", __doc__ or "", re.MULTILINE))  # the help above is the one list of them
PEER_SECTIONS = {"peer", "two-bit-peer"}
DEFAULT_SECTIONS = tuple(name for name in SECTIONS if name not in PEER_SECTIONS and not name.startswith("full-"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object with every round's figures")
    add("--only", type=_sections, action="extend", metavar="SECTION[,...]", help="run just these sections")
    add("--peer", action="store_true", help="also compare with llama.cpp (needs llama-cpp-python and gguf)")
    add("--full-size", action="store_true", help="also run K3's real size, mapped onto under 30 GB of files")
    add("--dir", type=parse_path, help="where to generate weights: the drive to measure (default: DELTAFIN_ROOT)")
    add("--tiny", action="store_true", help="use tiny shapes, only to see that every section works")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    names = set(arguments.only or DEFAULT_SECTIONS)
    names |= PEER_SECTIONS if arguments.peer else set()
    names |= {"full-size"} if arguments.full_size else set()
    for module in ("llama_cpp", "gguf") if names & PEER_SECTIONS else ():
        if importlib.util.find_spec(module) is None:  # now, not after the other sections
            raise ModuleNotFoundError(name=module)

    from deltafin_bench import sizes, suite, table

    report: dict[str, Any] = {}
    try:
        suite.run(
            settings, names, sizes.TINY if arguments.tiny else sizes.Sizes(), arguments.dir or settings.root, report
        )
    finally:
        if report.get("sections"):
            print(json.dumps(report, indent=1) if arguments.json else "\n".join(table.lines(report)))
    return 0


def _sections(text: str) -> list[str]:
    names = [name.strip().lower().replace("_", "-") for name in text.split(",")]
    for name in names:
        if name not in SECTIONS:
            raise argparse.ArgumentTypeError(f"{name!r:.40} is no section; choose from {', '.join(SECTIONS)}")
    return names
