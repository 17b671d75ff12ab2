"""Continue a text, or chat, with Kimi K3.

examples:
  --prompt "The capital of France is" --max-new 16
  --chat --prompt "What are the three largest moons of Saturn?"
  --chat                  (on a terminal: a conversation)
  --demo --chat           (the same with the toy model, which needs no download)

The answer goes to stdout; reasoning, progress and speed go to stderr.
Ctrl-C stops within a layer and keeps the result so far.
"""

import argparse
import math
import re
from collections.abc import Callable

from deltafin.commands.options import add_model_arguments
from deltafin.settings import Settings, parse_path
from deltafin.text.chat import EFFORTS

DEFAULT_PROMPT = "The capital of France is"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    prompt = group.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help=f'default: "{DEFAULT_PROMPT}"')
    prompt.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file; - is standard input")
    prompt.add_argument("--prompt-ids", metavar="1,2,3", type=_ids, help="token ids, fed as they are")

    group = parser.add_argument_group("chat (each of these implies --chat)")
    group.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    group.add_argument("--system", metavar="TEXT", help="the system prompt")
    group.add_argument("--messages", metavar="FILE", help="earlier turns, as a JSON list of OpenAI messages")
    group.add_argument(
        "--reasoning-effort",
        metavar="EFFORT",
        type=str.lower,
        choices=list(EFFORTS),
        help="low, high or max (the default); OpenAI's none, minimal, medium and xhigh are mapped",
    )

    group = parser.add_argument_group("generation")
    count = _number(int, lambda n: n >= 0, "a whole number, 0 or more")
    temperature = _number(float, lambda t: 0 <= t < math.inf, "a number, 0 or more, such as 0.7")
    share = _number(float, lambda p: 0 < p <= 1, "a number above 0 and at most 1, such as 0.95")
    group.add_argument("--max-new", metavar="N", type=count, help="stop after N tokens (default: no cap)")
    group.add_argument("--temperature", metavar="T", type=temperature, default=0.0, help="default: 0, which is greedy")
    group.add_argument("--top-p", metavar="P", type=share, default=1.0, help="sample within this much probability")
    group.add_argument("--seed", metavar="N", type=int, help="the same seed gives the same sample")

    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
    group.add_argument("--save-logits", metavar="F.npy", type=parse_path, help="write fp32 [new tokens, vocabulary]")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.commands.job import read_job

    job = read_job(arguments, DEFAULT_PROMPT)
    if job.interactive:
        from deltafin.commands.chat import converse

        return converse(job, arguments, settings)

    from deltafin.commands.answer import answer

    return answer(job, arguments, settings)


def _ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise argparse.ArgumentTypeError("give whole numbers with commas between them, such as 1,2,3")
    return [int(word) for word in words]


def _number(kind: type, is_valid: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse
