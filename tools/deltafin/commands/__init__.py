"""Arguments in, text out. Each script in tools/, and each `deltafin <verb>`, runs one module of this package.

A command module has a docstring for --help, `add_arguments(parser)` and `run(arguments, settings) -> exit status`.
Torch, the web framework and prompt_toolkit take seconds to import, so only `run` loads them, and never --help.

This file must load on a Mac's own Python 3.9 with no package installed, so that it can say what is wrong.
"""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import deltafin

if TYPE_CHECKING:
    from deltafin.settings import Settings

LEAST_PYTHON = (3, 11)
VERBS = {
    "doctor": "check this machine and forecast its speed",
    "setup": "install Kimi K3",
    "config": "list, set or unset the remembered settings",
    "run": "continue a text, or answer one message",
    "chat": "talk with the model on a terminal",
    "batch": "answer a file of prompts, sharing every pass",
    "serve": "serve the OpenAI API",
    "service": "keep the server, or a worker, running across logins",
    "answers": "list, follow, cancel or delete the server's kept answers and batches",
    "worker": "hold experts for another machine",
    "fetch": "finish a streaming install",
    "convert": "make a smaller spine: packed, int8, int6 or int4",
    "bench": "measure the kernels and the engine",
    "perplexity": "score a text, or compare two set-ups",
    "trace": "report on the router's choices",
}
ENGINE_VERBS = ("run", "chat", "batch", "serve", "worker", "bench", "perplexity")
_FOR_REPAIRS = ("config", "service")  # these start though a setting or a package is bad, or the root is away
_REMEDIES = {
    errno.ENOSPC: "free some space and run this again",
    errno.EDQUOT: "free some space and run this again",
    errno.EACCES: "check its permissions, or choose another place",
    errno.EROFS: "choose a place that can be written to",
    errno.EMFILE: "raise the limit with `ulimit -n 4096`",
    errno.EIO: "check the drive and its cable",
    errno.ENOMEM: "close other programs, or lower K3_RAM_GB",
}


class _StoreOnce(argparse.Action):
    """A later number or choice overrides an earlier one, as an alias needs. A path or a text would be lost."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given and value != getattr(namespace, self.dest):
            if not (self.choices or isinstance(value, int | float)):
                parser.error(f"{flag} is given twice, and only one can be used; leave one out")
            print(f"{flag} is given twice, so the later value, {value}, is used.", file=sys.stderr)
        given.add(self.dest)
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None = None, epilog: str | None = None) -> None:
        # An abbreviation that works today would stop working when a new flag shares its first letters.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, epilog=epilog, formatter_class=formatter, allow_abbrev=False)
        self.register("action", None, _StoreOnce)  # argparse by itself silently keeps an option's last value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message.rstrip('.')}; see `{self.prog} --help`.\n")


class _Log(io.FileIO):
    """Standard error, or a terminal. What cannot be written is dropped, so a full disk or a hang-up stops no work."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)  # None from a non-blocking pipe that is full
        except OSError:
            return len(data)


def main(verb: str | None = None) -> NoReturn:
    """Run a script's verb or, with none, the `deltafin` command."""
    if sys.version_info < LEAST_PYTHON:
        _fail(
            f"Deltafin needs Python 3.11 or later, but {sys.executable} is {sys.version.split()[0]}; install a newer "
            "one (on a Mac: `brew install python@3.13`), run `make demo`, and from then on use ./venv/bin/python."
        )
    from deltafin.errors import Cancelled

    _prepare_streams()
    settings = None
    try:
        try:
            verb, command, arguments = _parse(verb, sys.argv[1:])
            settings = _load_settings(verb, arguments)
            status = command.run(arguments, settings)
        finally:
            sys.stdout.flush()  # here, a closed pipe or a full disk can still be reported
    except (KeyboardInterrupt, Cancelled):
        print("Interrupted.", file=sys.stderr)
        status = 130
    except BrokenPipeError:
        _discard_stdout()
        status = 141  # what a shell reports for SIGPIPE
    except Exception as error:
        sentence = _explain(error)
        if sentence is None:
            raise
        _discard_stdout()
        _fail(sentence + (settings.origins_in(sentence) if settings and verb != "config" else ""))
    sys.exit(status)


def _choose_verb(words: list[str]) -> str:
    listing = "\n".join(f"  {verb:<12}{summary}" for verb, summary in VERBS.items())
    parser = Parser("deltafin", deltafin.__doc__, f"commands:\n{listing}\n\nTry `deltafin chat --demo` first.")
    parser.add_argument("--version", action="version", version=f"deltafin {deltafin.__version__}")
    parser.add_argument("command", choices=list(VERBS), metavar="COMMAND", help="one of those below; each has --help")
    return parser.parse_args(words[:1] or ["--help"]).command


def _parse(verb: str | None, words: list[str]) -> tuple[str, ModuleType, argparse.Namespace]:
    """The verb, its module and its arguments. Exits if they are wrong, or if an installed package will not do."""
    from deltafin.packages import version_problem

    prog = os.path.basename(sys.argv[0])
    if verb is None:
        verb, words = _choose_verb(words), words[1:]
        prog = f"deltafin {verb}"
    needs_packages = verb not in (*_FOR_REPAIRS, "doctor") and not {"-h", "--help"} & set(words)
    if needs_packages and (problem := version_problem(engine=verb in ENGINE_VERBS)):
        _fail(problem)  # before the import, which such a package could break
    command = importlib.import_module(f"deltafin.commands.{verb}")
    parser = Parser(prog, command.__doc__)
    command.add_arguments(parser)
    return verb, command, parser.parse_args(words)


def _load_settings(verb: str, arguments: argparse.Namespace) -> Settings:
    from deltafin.files import ignore, spare_folders_in
    from deltafin.settings import Settings

    settings = Settings.load(on_problem=ignore) if verb in _FOR_REPAIRS else Settings.load()
    given = {name for name, value in vars(arguments).items() if value}
    if given & {"demo", "model"} or verb == "bench":
        settings = settings.for_another_model(quietly="model" not in given)
    elif verb not in (*_FOR_REPAIRS, "doctor") and "trace" not in given:  # the doctor reports it
        settings.require_root()
    spare_folders_in(settings.root)
    return settings


def _explain(error: Exception) -> str | None:
    """One sentence for a failure that the user can put right. None for a bug, which keeps its traceback."""
    from deltafin.errors import DeltafinError, is_out_of_memory
    from deltafin.packages import import_problem

    if isinstance(error, DeltafinError):
        return str(error)
    if isinstance(error, ImportError):
        return import_problem(error)
    if is_out_of_memory(error):
        return f"Out of memory; {_REMEDIES[errno.ENOMEM]}."
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        return f"{error.strerror or error}{place}; {_REMEDIES.get(error.errno or 0, 'put that right and try again')}."
    return None


def _prepare_streams() -> None:
    """Files and pipes get UTF-8 whatever the locale; a terminal gets an escape for what it cannot show."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # started with the descriptor closed
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    for name in ("stderr", "stdout") if sys.stdout.isatty() else ("stderr",):
        stream, original = getattr(sys, name), getattr(sys, f"__{name}__")
        if isinstance(stream, io.TextIOWrapper) and stream.buffer is getattr(original, "buffer", None):
            log = io.BufferedWriter(_Log(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(log, stream.encoding, "backslashreplace", line_buffering=True))


def _discard_stdout() -> None:
    """Python flushes stdout once more at exit, and would print the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(sentence: str) -> NoReturn:
    sys.exit(f"error: {sentence}")
