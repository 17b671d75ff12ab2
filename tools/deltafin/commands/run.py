"""Continue a text, or chat, with Kimi K3.

examples:
  --prompt "The capital of France is" --max-new 16
  --chat --prompt "What are the three largest moons of Saturn?"
  --image photo.jpg --prompt "What is this?"
  --chat                  (on a terminal: a conversation)
  --demo --chat           (the same with the toy model, which needs no download)

The answer goes to stdout; reasoning, progress and speed go to stderr.
Ctrl-C stops within a layer and keeps the result so far.
"""

import argparse
import re

from deltafin.commands.options import add_model_arguments, add_reply_arguments
from deltafin.settings import Settings, parse_path

DEFAULT_PROMPT = "The capital of France is"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    prompt = group.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help=f'default: "{DEFAULT_PROMPT}"')
    prompt.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file; - is standard input")
    prompt.add_argument("--prompt-ids", metavar="1,2,3", type=_ids, help="token ids, fed as they are")

    add_reply_arguments(parser, images=True)

    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
    group.add_argument("--save-logits", metavar="F.npy", type=parse_path, help="write fp32 [new tokens, vocabulary]")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.commands.run_options import read_options

    options = read_options(arguments, DEFAULT_PROMPT)
    if options.interactive:
        from deltafin.commands.terminal import converse

        return converse(options, arguments, settings)

    from deltafin.commands.answer import answer

    return answer(options, arguments, settings)


def _ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise argparse.ArgumentTypeError("give whole numbers with commas between them, such as 1,2,3")
    return [int(word) for word in words]
