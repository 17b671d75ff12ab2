"""The server's life: bind, answer while the model loads, serve, stop.

The main thread creates, uses and closes the engine, since a GPU wants one thread and signals arrive there anyway.
HTTP has a thread of its own.
"""

import contextlib
import errno
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType

import uvicorn
from fastapi import FastAPI

from deltafin import bounded, console, host
from deltafin.answers.store import Store
from deltafin.client import listen_for_commands
from deltafin.engine.scheduler import MOST_PARALLEL
from deltafin.errors import DeltafinError
from deltafin.loaded import LoadedModel
from deltafin.protocol.parsing import Limits
from deltafin.server.app import build_app
from deltafin.server.dispatcher import Dispatcher
from deltafin.server.guards import Access, Token, is_loopback
from deltafin.server.kept.service import ResponseService
from deltafin.server.page.chat import Chat
from deltafin.settings import Address, Settings, command_line

DEFAULT_PARALLEL = 8


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    access: Access
    parallel: int | None  # None: the default, or fewer if memory is short
    queue_length: int
    limits: Limits
    demo: bool
    open_browser: bool


def serve(options: Options, settings: Settings, open_model: Callable[[], LoadedModel]) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP."""
    token = Token(settings.meta_dir) if options.access.api_key is None else None
    dispatcher = Dispatcher(options.queue_length)
    kept = ResponseService(Store.of(settings), dispatcher, settings)
    chat = Chat(kept, settings, options.demo, options.limits.greedy)
    app = build_app(kept, chat, replace(options.access, token=token))
    with (
        contextlib.closing(kept.store.database),
        contextlib.closing(chat.conversations.database),
        _listen(options) as listener,
        listen_for_commands(settings) as for_commands,
        _stop_on_signals(dispatcher),
        _http_thread(app, [listener, *for_commands]),
        contextlib.ExitStack() as cleanup,
    ):
        url = f"http://{Address(*listener.getsockname()[:2])}/v1"
        console.say(f"Listening on {url}; loading the model.")
        cleanup.enter_context(announce_page(listener, token, options.open_browser, settings))
        dispatcher.stage = "opening the weights and the tokenizer"
        with open_model() as model:
            dispatcher.stage, dispatcher.model_name = "loading the weights", model.parser.model
            _start_engine(model, dispatcher, options)
            model.parser.uploads, dispatcher.loaded = kept.upload, model
            with kept.background.running():
                console.say(f"Ready: {dispatcher.model_name} at {url}")
                dispatcher.run()
    console.say("Stopped.")


@contextlib.contextmanager
def announce_page(
    listener: socket.socket, token: Token | None, open_browser: bool, settings: Settings
) -> Iterator[None]:
    address, port = listener.getsockname()[:2]
    everywhere = ipaddress.ip_address(address).is_unspecified
    loopback = "::1" if ":" in address else "127.0.0.1"
    url = f"http://{Address(loopback if everywhere else address, port)}/"
    elsewhere = f" (on another device, this machine's IP address with port {port})" if everywhere else ""
    printable = token.printable(url) if token else url
    console.say(f"Chat page: {printable}{elsewhere}")

    def open_page() -> None:
        """With no desktop, a text browser would take the terminal, and it cannot run the page."""
        if not (settings.has_desktop and host.open_browser(target)):
            console.warn(f"no browser could be started here; open {printable} yourself.")

    with token.redirect(url, port) if token and open_browser else contextlib.nullcontext(url) as target:
        if open_browser:
            threading.Thread(target=open_page, name="browser", daemon=True).start()  # it may wait for the browser
        yield


def _start_engine(model: LoadedModel, dispatcher: Dispatcher, options: Options) -> None:
    """Also choose how many replies it writes at once, and say what was chosen."""
    engine, wanted = model.start(), options.parallel or DEFAULT_PARALLEL
    fitting, limits, effort = engine.budget.planner.most_sequences(wanted), options.limits, model.settings.effort
    dispatcher.usual_places = options.parallel or fitting
    dispatcher.most_places = options.parallel or engine.budget.planner.most_sequences(MOST_PARALLEL + 1)
    engine.scheduler.parallel, engine.scheduler.interactive = dispatcher.places(), True
    choices = [
        f"{fitting} at a time" + (f", since memory is too short for {wanted} replies" if fitting < wanted else ""),
        "greedy whatever a request says" if limits.greedy else "greedy unless a request sets a temperature",
        f"replies of at most {limits.max_new} tokens" if limits.max_new else "no token ceiling",
        f"effort {effort} unless a request names one" if effort else None,
        f"reasoning of at most {limits.think_tokens} tokens" if limits.think_tokens is not None else None,
        f"up to {options.queue_length} requests may wait" if options.queue_length else "no queue",
        "API key required" if options.access.api_key else "any API key accepted",
    ]
    console.say(f"Server: {'; '.join(filter(None, choices))}")
    if notice := model.weights.download_notice(100):  # about the shortest chat prompt
        console.warn(f"this is a streaming install, so even a short request may take hours. {notice}")


def _listen(options: Options) -> socket.socket:
    place = f"{options.host} port {options.port}"
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise DeltafinError(f"--host {options.host!r} is not a known name or address; try 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)  # every client tries IPv4
    if options.access.api_key is None and not is_loopback(str(address[0])):
        fix = f"give it a secret with `{command_line('config')} set K3_API_KEY`"
        raise DeltafinError(f"Other machines could reach --host {options.host}; {fix}.")
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reasons = {errno.EADDRINUSE: "it is in use", errno.EADDRNOTAVAIL: "that is not this machine's address"}
        reason = reasons.get(error.errno or 0, error.strerror)
        raise DeltafinError(f"Cannot listen on {place}, because {reason}; choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


@contextlib.contextmanager
def _stop_on_signals(dispatcher: Dispatcher) -> Iterator[None]:
    """A first signal ends loading at once, or serving within a layer. A second one ends the process.

    SIGHUP never counts as the second, since a terminal that is closed sends it twice.
    """
    signals = host.stop_signals()

    def stop(number: int, frame: FrameType | None) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN if each == signal.SIGHUP else signal.SIG_DFL)
        dispatcher.stopping.set()
        bounded.stopping.set()
        if dispatcher.loaded is None:
            raise KeyboardInterrupt

    previous = [signal.signal(number, stop) for number in signals]
    try:
        yield
    except (KeyboardInterrupt, Exception):  # an interrupted import can come out as any error
        if dispatcher.loaded is not None or not dispatcher.stopping.is_set():
            raise
    finally:
        for number, handler in zip(signals, previous, strict=True):
            if not (number == signal.SIGHUP and dispatcher.stopping.is_set()):
                signal.signal(number, handler)


@contextlib.contextmanager
def _http_thread(app: FastAPI, listeners: list[socket.socket]) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they close it first
        timeout_graceful_shutdown=2,
    )
    # Breaking off a whole reply is how `KeepAliveResponse` reports a late failure.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in str(record.msg))
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=(listeners,), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
