"""Serve a chat page at the address that start-up prints, and OpenAI's and Anthropic's APIs under /v1.

Requests share each pass over the weights, and may take hours.
docs/server.md has the routes and the limits, docs/clients.md settings for clients, and docs/chat.md the page.
"""

import argparse
import re
from dataclasses import replace
from functools import partial

from deltafin.commands.options import add_model_arguments, add_thinking_arguments, open_model, whole_number
from deltafin.errors import DeltafinError
from deltafin.settings import Settings

_KEY, _KEY_WORDS = re.compile(r"[!-~]+"), "a key of ASCII letters, digits or punctuation, with no blanks"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=whole_number(0, 65535), default=8000, help="0 picks a free one (default: 8000)")
    add("--open", action="store_true", help="open the chat page in a browser")
    about = "key that clients must send; K3_API_KEY keeps it out of the process list"
    add("--api-key", type=_key, metavar="KEY", help=about)
    about = "write up to N replies at once (default: 8, or fewer if memory is short; 1 with --queue 0)"
    add("--parallel", type=whole_number(1, 256), metavar="N", help=about)
    add("--queue", type=whole_number(0, 1024), default=64, metavar="N", help="let N more requests wait (default: 64)")
    add("--greedy", action="store_true", help="accept and ignore every sampling field")
    add_thinking_arguments(parser, applies_to=", for requests that name no effort")
    add("--allow-host", type=_name, action="append", default=[], metavar="NAME", help="accept this Host (repeatable)")
    about = "accept web pages from this origin, such as https://chat.example (repeatable)"
    add("--allow-origin", type=_origin, action="append", default=[], metavar="ORIGIN", help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.protocol.parsing import Limits
    from deltafin.server.guards import Access, host_name
    from deltafin.server.process import Options, serve

    if (key := arguments.api_key or settings.api_key) and not _KEY.fullmatch(key):
        raise DeltafinError(f"K3_API_KEY cannot be sent in a header; set it to {_KEY_WORDS}.")
    settings = replace(settings, effort=arguments.reasoning_effort or settings.effort)
    hosts = frozenset(host_name(name) or name for name in (arguments.host, *arguments.allow_host))
    options = Options(
        host=arguments.host,
        port=arguments.port,
        access=Access(key, hosts, frozenset(arguments.allow_origin)),
        parallel=arguments.parallel or (1 if arguments.queue == 0 else None),
        queue_length=arguments.queue,
        limits=Limits(arguments.greedy, settings.server_max_tokens or None, arguments.think_tokens),
        demo=arguments.demo,
        open_browser=arguments.open,
    )
    serve(options, settings, partial(open_model, arguments, settings, limits=options.limits))
    return 0


def _key(text: str) -> str:
    if not _KEY.fullmatch(text):
        raise argparse.ArgumentTypeError(f"give {_KEY_WORDS}")
    return text


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w.:\[\]-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError("give one host name, such as studio.local")
    return text.lower()


def _origin(text: str) -> str:
    origin = text.lower().rstrip("/")
    if not re.fullmatch(r"null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise argparse.ArgumentTypeError("give one origin with no path, such as https://chat.example:3000")
    return origin
