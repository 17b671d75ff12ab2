"""Talk with Kimi K3 on a terminal. Each turn prefills only what is new.

examples:
  --demo                  (the toy model, which needs no download)
  --reasoning-effort low --think-tokens 200
  --messages chat.json    (go on with a saved conversation)

Type /help for the commands. Text that is piped in is answered as one message.
"""

import argparse
import contextlib
import hashlib
import itertools
import mimetypes
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from deltafin import console
from deltafin.commands import run as run_command
from deltafin.commands.display import Display, describe, harmless, say_if_long
from deltafin.commands.interrupts import Interrupts, exiting_on_signals
from deltafin.commands.options import add_model_arguments, add_reply_arguments, open_shared, parse_request
from deltafin.documents.formats import kind_of, may_be_text
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, keep_newest_lines, make_folder
from deltafin.pictures.formats import HEAD_BYTES, format_of
from deltafin.remote import SharedModel
from deltafin.settings import DEFAULT_EFFORT, EFFORTS, Settings, command_line, parse_path
from deltafin.text.attachments import AttachedFile, attach, local_path, user_message
from deltafin.text.files import writing
from deltafin.text.message_files import Messages, as_markdown, is_saved_conversation, read_messages, write_messages

HISTORY_BYTES = 1_000_000
HELP = """Enter sends, Alt-Enter starts a new line, Ctrl-C stops a reply, Ctrl-D leaves.
  /file PATH   add a document or a folder to the next message; so does dragging it in
  /image FILE  add a picture to the next message; so does dragging its file in
  /effort [E]  show or set how hard the model thinks: none, low, high or max
  /save FILE   write the conversation: as Markdown if the name ends in .md, otherwise as JSON
  /load FILE   replace the conversation with one that was saved as JSON
  /reset       start again, keeping the system prompt
  /retry       ask for the last reply again; one that was stopped carries on
  /help        show this list
  /exit        leave; so does a bare `exit`"""
_COMMAND = re.compile(r"/([\w?-]*)(?:\s+(.*))?", re.DOTALL)  # a path such as /etc/hosts is no command
_MARKDOWN_SUFFIXES = (".md", ".markdown")
# A terminal writes a dragged-in file as its whole path: quoted, escaped with backslashes or as a file: URL.
# Blanks are ASCII's only: the name of a Mac's screenshot has a narrow space, which its terminal does not escape.
_WORD = r"""(?:'[^'\n]*'|"(?:[^"\\\n]|\\.)*"|\\.|[^\s'"\\])+"""
_FIRST_WORD = re.compile(_WORD, re.ASCII)
_DRAGGED = re.compile(rf"""(?<!\S)(?=['"]?(?:/|~/|file://)){_WORD}""", re.ASCII)
_PUNCTUATION = ".,;:?!)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_reply_arguments(parser, always_chat=True, images=True)
    add_model_arguments(parser)
    parser.set_defaults(chat=True, prompt=[], prompt_file=[], prompt_ids=None, json=False, save_logits=None)
    parser.set_defaults(dry_run=False, background=False)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    """It is `run --chat` with fewer options, and that calls `converse` on a terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        arguments.prompt_file = [] if arguments.messages == "-" else ["-"]
    elif not sys.stdout.isatty():
        raise DeltafinError(
            "A conversation needs a terminal for its output; keep it with /save FILE, "
            f"or get one answer from `{command_line('run')} --chat --prompt TEXT`."
        )
    return run_command.run(arguments, settings)


def converse(messages: Messages, files: list[AttachedFile], arguments: argparse.Namespace, settings: Settings) -> int:
    """`files` wait for the first message that is typed."""
    import prompt_toolkit  # noqa: F401  (so that its absence is named before the model loads)

    with open_shared(arguments, settings, say=_say_escaped) as model:
        describe(model, files)
        if messages:
            parse_request(model, arguments, {"messages": messages}, arguments.messages)
        model.start_for()
        folder = _private_folder(settings)
        chat = TerminalChat(model, arguments, messages, folder and folder / "last.json")
        console.say(HELP)
        chat.attach(files)
        with exiting_on_signals(), contextlib.suppress(EOFError):  # unwinding takes the terminal out of raw mode
            for line in itertools.chain(["/retry"] if chat.asked else [], _typed_lines(folder)):
                with contextlib.suppress(KeyboardInterrupt):
                    chat.handle(line)
        if chat.copy_is_current:
            console.say(f"To go on later, use --messages {shlex.quote(str(chat.copy))}")
    return 0


class TerminalChat:
    """The messages so far, and what each typed line does to them. EOFError ends the session."""

    def __init__(self, model: SharedModel, options: argparse.Namespace, messages: Messages, copy: Path | None) -> None:
        self.copy = copy  # rewritten before and after each reply, so that leaving without /save loses nothing
        self.copy_is_current = False
        self._model, self._options = model, options
        self._saved: dict[Path, bytes] = {}  # the SHA-256 of each file that /save wrote
        self._waiting: list[AttachedFile] = []  # for the next message
        self.asked: Messages | None = None  # what /retry sends
        self._start(messages)

    def handle(self, line: str) -> None:
        try:
            if command := _COMMAND.fullmatch(line.rstrip()):
                self._command(command[1].lower(), command[2] or "")
            elif line.rstrip().lower() in ("exit", "quit", "exit()", "quit()"):
                raise EOFError
            elif line.strip():
                self._send([line] if line.startswith(" ") else with_dragged_files(line))
        except DeltafinError as error:
            _say_escaped(f"error: {error}")

    def attach(self, files: Sequence[AttachedFile]) -> None:
        self._announce(files, "goes with your next message")
        self._waiting += files

    def _send(self, typed: Sequence[str | Path], named: Sequence[AttachedFile] = ()) -> None:
        documents = [piece for piece in typed if isinstance(piece, Path) and not _is_picture(piece)]
        pieces: list[str | AttachedFile] = [*named, *attach(documents)]
        pieces += [p if isinstance(p, str) else AttachedFile.read(p) for p in typed if p not in documents]
        files = [piece for piece in pieces if isinstance(piece, AttachedFile)]
        if len(files) == len(pieces):
            return self.attach(files)
        self._announce(files, "goes with this message")
        messages = [*self.messages, user_message([*self._waiting, *pieces])]
        try:
            self._ask(messages)
        finally:
            if self.asked is messages:  # a message that was refused leaves the files waiting
                self._waiting = []

    def _announce(self, files: Sequence[AttachedFile], fate: str) -> None:
        for words in describe(self._model, files):  # all of them are taken, or none
            _say_escaped(f"{words} {fate}.")

    def _add(self, command: str, argument: str) -> None:
        is_picture = command == "image"
        what, example = ("picture", "photo.jpg") if is_picture else ("document", "paper.pdf")
        if argument.lower() == "none":
            self._waiting = [file for file in self._waiting if (file.name is None) != is_picture]
            return console.say(f"No {what} goes with your next message.")
        if not argument:
            fix = f"write /{command} {example}, or /{command} none to take {what}s back"
            raise DeltafinError(f"/{command} needs a file; {fix}.")
        path, rest = leading_path(argument)
        named = [AttachedFile.read(path)] if is_picture else attach([path])
        self._send(with_dragged_files(rest) if rest else [], named)

    def _command(self, name: str, argument: str) -> None:
        if name == "save":
            self._save(_path(name, argument))
        elif name == "load":
            self._load(_path(name, argument))
        elif name in ("image", "file"):
            self._add(name, argument)
        elif name == "effort":
            self._effort(argument.lower())
        elif name in ("reset", "clear", "new"):
            self._start(list(itertools.takewhile(lambda m: m["role"] in ("system", "developer"), self.messages)))
            console.say("Started a new conversation.")
        elif name == "retry":
            if not self.asked:
                raise DeltafinError("There is no reply to ask for again; type a message.")
            self._ask(self.asked)
        elif name in ("help", "?", ""):
            console.say(HELP)
        elif name in ("exit", "quit", "bye"):
            raise EOFError
        else:
            raise DeltafinError(f"/{name} is not a command; see /help, or start with a space to send it as text.")

    def _effort(self, effort: str) -> None:
        before = self._options.reasoning_effort or self._model.settings.effort or DEFAULT_EFFORT
        if not effort:
            return console.say(f"The effort is {before}; /effort none, low, high or max changes it.")
        if effort not in EFFORTS:
            raise DeltafinError(f"{effort!r:.40} is not an effort; write /effort none, low, high or max.")
        self._options.reasoning_effort = effort
        same_prompt = EFFORTS[effort] == EFFORTS[before] and (effort == "none") == (before == "none")
        cost = " It stands at the start of the prompt, so the next turn prefills the whole conversation."
        console.say(f"The effort is now {effort}.{cost if self.messages and not same_prompt else ''}")

    def _start(self, messages: Messages) -> None:
        self.messages, self._waiting = messages, []
        self.asked = messages if messages and messages[-1]["role"] in ("user", "tool") else None

    def _ask(self, messages: Messages) -> None:
        parsed = parse_request(self._model, self._options, {"messages": messages})
        self.asked, display = messages, Display()
        is_retry = self.messages[: len(messages)] == messages  # the old reply stays until there is a new one
        self._keep_copy(self.messages if is_retry else messages)
        self._model.start_for([parsed])
        say_if_long(self._model, [parsed])
        with Interrupts(impatient=False) as interrupts:
            interrupts.listen()
            failure = display.follow(self._model, parsed, interrupts.cancel)
            if display.reply.ids:
                self.messages = [*messages, display.reply.message()]
                self._keep_copy(self.messages)
            console.say(display.closing_line())
        if interrupts.received not in (None, signal.SIGINT):
            sys.exit(interrupts.exit_status)
        if failure:
            raise failure
        if display.reply.finish_reason is None:
            console.say("/retry carries on from here.")

    def _save(self, path: Path) -> None:
        """A file is replaced only if this session wrote it as it is, or if all that it holds is written again."""
        target, is_markdown = Path(os.path.realpath(path)), path.suffix.lower() in _MARKDOWN_SUFFIXES
        with writing(path):
            is_foreign = target.exists() and not (target.is_file() and _digest(target) == self._saved.get(target))
            if is_markdown:
                markdown = as_markdown(self.messages).encode(errors="replace")
                if is_foreign and not (target.is_file() and markdown.startswith(target.read_bytes())):
                    raise DeltafinError(f"{path} exists and holds other text; choose another name.")
                with atomic_write(target, private=True) as file:
                    file.write(markdown)
            else:
                earlier = _saved_messages(path) if is_foreign else []
                if earlier is None or earlier != self.messages[: len(earlier)]:
                    holds = "is not a saved conversation" if earlier is None else "holds messages that this one lacks"
                    raise DeltafinError(f"{path} exists and {holds}; choose another name.")
                write_messages(path, self.messages)
            self._saved[target] = _digest(target)
        console.say(f"Saved {len(self.messages)} messages to {path}.")

    def _load(self, path: Path) -> None:
        if path.suffix.lower() in _MARKDOWN_SUFFIXES and _saved_messages(path) is None:
            raise DeltafinError(f"{path} is not a conversation saved as JSON; Markdown is only for reading.")
        if messages := read_messages(path):
            parse_request(self._model, self._options, {"messages": messages}, str(path))
        self._start(messages)
        console.say(f"Loaded {len(messages)} messages.{' /retry answers the last one.' if self.asked else ''}")

    def _keep_copy(self, messages: Messages) -> None:
        if self.copy:
            try:
                write_messages(self.copy, messages)
                self.copy_is_current = True
            except DeltafinError:
                self.copy_is_current = False
                console.warn_once(f"cannot write {self.copy}; use /save FILE to keep this conversation.")


def _say_escaped(line: str) -> None:
    console.say(harmless(line))


def _typed_lines(folder: Path | None) -> Iterator[str]:
    """Each message that is typed, with the history kept in `folder`. Ctrl-D raises EOFError."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory
    from prompt_toolkit.key_binding import KeyBindings

    class ForgivingHistory(FileHistory):
        def store_string(self, string: str) -> None:
            with contextlib.suppress(OSError, UnicodeError):  # a full disk must not swallow the message
                super().store_string(string)

    keys, history = KeyBindings(), ForgivingHistory(folder / "history") if folder else None
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", history=history, key_bindings=keys, multiline=True, prompt_continuation="  ")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            console.say("Ctrl-D or /exit leaves.")


def _path(command: str, argument: str) -> Path:
    """As typed, quoted, or escaped as a terminal does for a file that is dragged in."""
    if not argument:
        raise DeltafinError(f"/{command} needs a file; write /{command} chat.json.")
    return parse_path(str(typed_path(argument)))


def typed_path(text: str) -> Path:
    """`text` is one path and nothing else."""
    word = "".join(shlex.split(text)) if _FIRST_WORD.fullmatch(text) else text
    return local_path(word, Path.cwd()) or Path(word)


def leading_path(text: str) -> tuple[Path, str]:
    """The path that `text` starts with, and the rest."""
    first = _FIRST_WORD.match(text)
    if first is None or os.path.exists(typed_path(text)):  # a name with blanks, typed as it is
        return typed_path(text), ""
    return typed_path(first[0]), text[first.end() :].strip()


def with_dragged_files(message: str) -> list[str | Path]:
    """The documents that the message names by their whole paths, and then the message, cut at each picture's.

    A pasted log may name files too. So in a message of several lines, only a line with nothing else counts.
    """
    lines, documents, pieces = message.splitlines(keepends=True), list[Path](), list[str | Path]()
    for line in lines:
        cut = _cut(line, opens=not any(map(_is_text, pieces)))
        for piece in cut if len(lines) == 1 or not any(map(_is_text, cut)) else [line]:
            if isinstance(piece, Path) and not _is_picture(piece):
                documents.append(piece)
                piece = str(piece) if any(map(_is_text, pieces)) else ""  # a sentence needs the word
            if isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece
            else:
                pieces.append(piece)
    named = (typed_path(match[0].rstrip(_PUNCTUATION)) for match in _DRAGGED.finditer(message))
    if left := next((path for path in named if path not in (*documents, *pieces) and _is_added(path, True)), None):
        _say_escaped(f"{left} is only named, and the model does not see what it holds; /file adds it.")
    if not documents and not any(isinstance(piece, Path) for piece in pieces):
        return [message]
    stripped = (piece.strip() if isinstance(piece, str) else piece for piece in pieces)
    return [*dict.fromkeys(documents), *filter(None, stripped)]


def _cut(line: str, opens: bool) -> list[str | Path]:
    """Split a line into text and the files that are dragged in. `opens` says that no text comes before the line."""
    if _DRAGGED.match(line) and _is_added(whole := typed_path(line.strip()), opens):  # not all terminals escape blanks
        return [whole]
    pieces, start = list[str | Path](), 0
    for match in _DRAGGED.finditer(line):
        is_first = opens and not any(map(_is_text, [*pieces, line[start : match.start()]]))
        for word in (match[0], match[0].rstrip(_PUNCTUATION)):
            if _is_added(path := typed_path(word), is_first):
                pieces += [line[start : match.start()], path]
                start = match.start() + len(word)
                break
    return [*pieces, line[start:]]


def _is_added(path: Path, is_first: bool) -> bool:
    """Whether to attach it. Folders, programs and hidden files are often just mentioned, so they must come first."""
    if (start := _start_of(path)) is None:
        return is_first and os.path.isdir(path) and path not in (Path("/"), Path.home())
    is_hidden = any(part.startswith(".") for part in path.parts)
    return is_first or _is_picture(path) or (not is_hidden and bool(kind_of(start) or (start and may_be_text(start))))


def _is_text(piece: str | Path) -> bool:
    return isinstance(piece, str) and bool(piece.strip())


def _is_picture(path: Path) -> bool:
    """A file with only a picture's name counts too, so that it is refused instead of being sent as a question."""
    if (start := _start_of(path)) is None:
        return False
    kind = mimetypes.guess_type(path.name)[0] or ""
    return format_of(start) is not None or (kind.startswith("image/") and kind != "image/svg+xml")


def _start_of(path: Path) -> bytes | None:
    """None unless it is a plain file. One that may not be read gives no bytes."""
    if not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(HEAD_BYTES)
    return b""


def _saved_messages(path: Path) -> Messages | None:
    """None unless it is a plain file that is empty, or has the form that /save gives."""
    with contextlib.suppress(DeltafinError):
        if path.is_file() and path.stat().st_size == 0:
            return []
        if path.is_file() and is_saved_conversation(path):
            return read_messages(path)
    return None


def _digest(path: Path) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _private_folder(settings: Settings) -> Path | None:
    """Where typed lines and the last conversation are kept. None with K3_STATE_GB=0, which asks for no text on disk."""
    if not settings.state_gb:
        return None
    folder = settings.meta_dir / "chat"
    try:
        make_folder(settings.meta_dir)
        folder.mkdir(mode=0o700, exist_ok=True)
        os.close(os.open(folder / "history", os.O_WRONLY | os.O_CREAT, 0o600))
        keep_newest_lines(folder / "history", HISTORY_BYTES)
    except OSError as error:
        console.warn(f"cannot write in {folder} ({error.strerror}), so only /save keeps this conversation.")
        return None
    return folder
