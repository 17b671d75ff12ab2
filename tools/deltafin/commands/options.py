"""Arguments that several commands share."""

import argparse
from collections.abc import Callable

from deltafin.errors import InputError
from deltafin.settings import parse_path
from deltafin.text.conversation import EFFORTS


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


def add_reply_arguments(parser: argparse.ArgumentParser, always_chat: bool = False, images: bool = False) -> None:
    """How a prompt is sent and answered."""
    group = parser.add_argument_group("chat" if always_chat else "chat (each of these implies --chat)")
    if not always_chat:
        group.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    group.add_argument("--system", metavar="TEXT", help="the system prompt")
    group.add_argument("--messages", metavar="FILE", help="earlier turns, as a JSON list of OpenAI messages")
    if images:
        about = "a picture to send with the message: PNG, JPEG, WebP, GIF or HEIC (repeatable)"
        group.add_argument("--image", metavar="FILE", action="append", default=[], help=about)
    group.add_argument(
        "--reasoning-effort",
        metavar="EFFORT",
        type=str.lower,
        choices=list(EFFORTS),
        help="low, high or max (the default); OpenAI's none, minimal, medium and xhigh are mapped",
    )
    add_think_tokens(group)

    group = parser.add_argument_group("generation")
    add = group.add_argument
    add("--max-new", metavar="N", type=_request_field("max_new", int), help="stop a reply after N tokens")
    add("--temperature", metavar="T", type=_request_field("temperature", float), default=0.0, help="default: 0, greedy")
    add("--top-p", metavar="P", type=_request_field("top_p", float), default=1.0, help="sample within this probability")
    add("--seed", metavar="N", type=_request_field("seed", int), help="the same seed gives the same sample")


def add_think_tokens(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--think-tokens",
        metavar="N",
        type=whole_number(0, 10**9),
        help="close the reasoning after N tokens and go on to the answer (default: no limit)",
    )


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return parse


def _request_field(name: str, kind: type) -> Callable[[str], object]:
    """Reads a number, and has the request's own check judge it."""

    def parse(text: str) -> object:
        from deltafin.engine.request import Request, Sampling

        try:
            value = kind(text)
        except ValueError:
            value = text
        try:
            Request((), value) if name == "max_new" else Sampling(**{name: value})
        except InputError as error:
            raise argparse.ArgumentTypeError(f"{text!r:.40} will not do: {error}") from None
        return value

    return parse
