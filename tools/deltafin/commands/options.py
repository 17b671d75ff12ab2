"""Arguments that several commands share, and the model and the requests that they stand for.

A worker and a service import this, and must stay small, so the model's modules are imported where they are used.
"""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deltafin.errors import DeltafinError, InputError
from deltafin.settings import EFFORTS, Settings, parse_path

if TYPE_CHECKING:
    from deltafin.loaded import LoadedModel
    from deltafin.protocol.parsing import ParsedRequest
    from deltafin.remote import SharedModel

Messages = list[dict[str, Any]]


def add_model_arguments(parser: argparse.ArgumentParser, runs_layers: bool = True) -> None:
    """Adds `model` (a Path or None) and `demo`, and `trust_remote_code` if the command runs the model's layers."""
    group = parser.add_argument_group("model (default: the install under DELTAFIN_ROOT)")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--model", metavar="DIR", type=parse_path, help="a Hugging Face download, read in place")
    source.add_argument("--demo", action="store_true", help="the toy model that comes with Deltafin")
    if runs_layers:
        about = "run Moonshot's modeling files even if their hashes are not the pinned ones"
        group.add_argument("--trust-remote-code", action="store_true", help=about)


def add_reply_arguments(parser: argparse.ArgumentParser, always_chat: bool = False, images: bool = False) -> None:
    """How a prompt is sent and answered."""
    group = parser.add_argument_group("chat" if always_chat else "chat (each of these implies --chat)")
    if not always_chat:
        group.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    group.add_argument("--system", metavar="TEXT", help="the system prompt")
    group.add_argument("--messages", metavar="FILE", help="earlier turns, as a JSON list of OpenAI messages")
    if images:
        about = "a picture to send with the message: PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP (repeatable)"
        group.add_argument("--image", metavar="FILE", action="append", default=[], help=about)
        about = "a document to send with the message: text, PDF or .docx, or a folder of text files (repeatable)"
        group.add_argument("--file", metavar="PATH", action="append", default=[], help=about)
    add_thinking_arguments(group)

    group = parser.add_argument_group("generation")
    add = group.add_argument
    add("--max-new", metavar="N", type=_request_field("max_new", int), help="stop a reply after N tokens")
    add("--temperature", metavar="T", type=_request_field("temperature", float), default=0.0, help="default: 0, greedy")
    add("--top-p", metavar="P", type=_request_field("top_p", float), default=1.0, help="sample within this probability")
    add("--seed", metavar="N", type=_request_field("seed", int), help="the same seed gives the same sample")


def add_thinking_arguments(group: argparse._ActionsContainer, applies_to: str = "") -> None:
    about = f"none, low, high or max{applies_to} (default: K3_EFFORT, else max); minimal, medium and xhigh are mapped"
    group.add_argument("--reasoning-effort", metavar="EFFORT", type=str.lower, choices=list(EFFORTS), help=about)
    about = "close the reasoning after N tokens and go on to the answer (default: no limit)"
    group.add_argument("--think-tokens", metavar="N", type=whole_number(0, 10**9), help=about)


def open_model(arguments: argparse.Namespace, settings: Settings, **options: Any) -> "LoadedModel":
    from deltafin.loaded import LoadedModel

    return LoadedModel(settings, arguments.model, arguments.demo, arguments.trust_remote_code, **options)


def open_shared(arguments: argparse.Namespace, settings: Settings, **options: Any) -> "SharedModel":
    """As `open_model`, but a running server does the work if it can."""
    from deltafin.remote import SharedModel

    return SharedModel(settings, arguments.model, arguments.demo, arguments.trust_remote_code, **options)


def asks_for_chat(arguments: argparse.Namespace) -> bool:
    implying = (arguments.system, arguments.messages, arguments.reasoning_effort, arguments.think_tokens)
    return arguments.chat or any(option is not None for option in implying)


def earlier_messages(arguments: argparse.Namespace) -> Messages:
    """The messages of --messages, with --system in place of their system prompt."""
    from deltafin.text.message_files import read_messages

    messages = [] if arguments.messages is None else read_messages(arguments.messages)
    if arguments.system is not None:
        if messages and messages[0]["role"] in ("system", "developer") and not messages[0].get("tools"):
            del messages[0]
        if arguments.system:
            messages.insert(0, {"role": "system", "content": typed_text(arguments.system, "--system")})
    return messages


def parse_request(
    model: "LoadedModel", arguments: argparse.Namespace, body: dict[str, Any], file: str | None = None
) -> "ParsedRequest":
    """`body` has `messages` or a `prompt`. `file` is where its messages came from, for an error to name."""
    from deltafin.engine.request import Sampling
    from deltafin.protocol import CHAT, COMPLETIONS
    from deltafin.text.files import display_name

    chat = {"reasoning_effort": arguments.reasoning_effort, "think_tokens": arguments.think_tokens}
    try:
        parsed = model.parse(CHAT, body | chat) if "messages" in body else model.parse(COMPLETIONS, body)
    except InputError as error:
        raise DeltafinError(f"{display_name(file)}: {error}" if file else str(error)) from None
    # These are not in the body, because HTTP limits the temperature and gives raw text a default length.
    sampling = Sampling(arguments.temperature, arguments.top_p, arguments.seed)
    return parsed.with_options(max_new=arguments.max_new, sampling=sampling, keep_logits=bool(arguments.save_logits))


def typed_text(text: str, flag: str) -> str:
    """Read an argument as UTF-8. Bytes that are not in the locale's encoding arrive as lone surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise DeltafinError(f"{flag} is not UTF-8 text; set the terminal to UTF-8, or convert the text.") from None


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
