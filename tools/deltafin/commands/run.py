"""Continue a text, or chat, with Kimi K3.

examples:
  --prompt "The capital of France is" --max-new 16
  --chat --prompt "What are the three largest moons of Saturn?"
  --chat --prompt "Summarise this." < report.txt
  --file paper.pdf --prompt "What does it claim?"
  --image photo.jpg --prompt "What is this?"
  --background --prompt "Prove it."     (leave it with the server)
  --chat                  (on a terminal: a conversation)
  --demo --chat           (the same with the toy model, which needs no download)

Piped text, each --prompt-file and each --prompt are joined in that order.
The answer goes to stdout; reasoning, progress and speed go to stderr.
A server that runs on the same root does the work, if it would give the same tokens.
Ctrl-C stops within a layer and keeps the result so far.
"""

import argparse
import json
import re
import sys
from pathlib import Path

from deltafin import console
from deltafin.commands import options
from deltafin.commands.display import Display, LogitsFile, describe, dry_run, say_if_long
from deltafin.commands.interrupts import Interrupts
from deltafin.errors import DeltafinError
from deltafin.files import ignore
from deltafin.settings import Settings, parse_path
from deltafin.text.attachments import AttachedFile, attach, local_path, user_message
from deltafin.text.files import display_name, is_piped, read_piped, read_text, refuse_late_text

DEFAULT_PROMPT = "The capital of France is"
DEFAULT_QUESTION = "What is in this image?"
DEFAULT_TASK = "Summarise this."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add("--prompt", metavar="TEXT", action="append", default=[], help=f'default: "{DEFAULT_PROMPT}"')
    about = "read the prompt, or text to put before it, from a file; - is standard input (repeatable)"
    add("--prompt-file", metavar="FILE", action="append", default=[], help=about)
    add("--prompt-ids", metavar="1,2,3", type=_ids, help="token ids, fed as they are")

    options.add_reply_arguments(parser, images=True)

    group = parser.add_argument_group("output")
    group.add_argument("--json", action="store_true", help="print one JSON object and nothing else on stdout")
    group.add_argument("--save-logits", metavar="F.npy", type=parse_path, help="write fp32 [new tokens, vocabulary]")
    instead = group.add_mutually_exclusive_group().add_argument
    instead("--dry-run", action="store_true", help="only print the tokens, how many are saved already, and the wait")
    instead("--background", action="store_true", help="leave the question with the server, print its id and return")
    options.add_model_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    settings = settings.tracing_by_default()
    chat = options.asks_for_chat(arguments) or bool(arguments.image or arguments.file) or arguments.background
    if arguments.background and (arguments.save_logits or arguments.prompt_ids is not None):
        raise DeltafinError("--background keeps a chat's text, so it goes with neither --prompt-ids nor --save-logits.")
    prompt, pipe_was_silent = _prompt(arguments, chat)
    check_pipe = refuse_late_text if pipe_was_silent else ignore  # text that comes late must not be lost in silence
    files = attach([_path("/dev/stdin" if text == "-" else text, "--file") for text in arguments.file])
    files += [AttachedFile.read(_path(text, "--image")) for text in arguments.image]
    messages = options.earlier_messages(arguments)

    if prompt is None and _is_conversation(arguments):
        from deltafin.commands.chat import converse

        return converse(messages, files, arguments, settings)
    if prompt is None and (files or arguments.messages is None):
        if arguments.background and not files:
            raise DeltafinError("--background needs a question; give it with --prompt TEXT.")
        about_files = DEFAULT_TASK if any(file.name for file in files) else DEFAULT_QUESTION  # only documents are named
        prompt = about_files if files else DEFAULT_PROMPT
        console.say(f'No prompt was given (--prompt TEXT), so it is "{prompt}".')
    if isinstance(prompt, str):
        messages.append(user_message([*files, prompt]))
    elif messages and messages[-1]["role"] == "assistant":
        console.warn("the last message is the model's own, so it speaks again; add --prompt TEXT to ask something.")

    model = options.open_shared(arguments, settings, needs_tokenizer=arguments.prompt_ids is None)
    with Interrupts(impatient=True) as interrupts, model:  # closing the model finishes saving its state
        if described := describe(model, files, pictures=False):
            console.say(f"The message has {', '.join(described)}.")
        body = {"messages": messages} if chat else {"prompt": prompt}
        parsed = options.parse_request(model, arguments, body, arguments.messages)
        if arguments.dry_run:
            return dry_run(model, [parsed], arguments.json)
        if arguments.background:
            from deltafin.commands.answers import leave_with_server

            server = model.server_for_background(parsed)
            check_pipe()
            return leave_with_server(server, messages, arguments, settings)

        logits = LogitsFile(arguments.save_logits, model.config.vocab_size) if arguments.save_logits else None
        model.start_for([parsed])
        say_if_long(model, [parsed])
        check_pipe()
        interrupts.listen()
        form = "text" if model.tokenizer else "ids"
        display = Display("nothing" if arguments.json else form, logits)
        failure = display.follow(model, parsed, interrupts.cancel)
        if display.reply.ids or not failure:
            if arguments.json:
                print(json.dumps(display.as_json(model.setup)), flush=True)
            console.say(display.closing_line())
        if failure:
            raise failure
        if logits:
            logits.finish()
        check_pipe()
    return 0 if display.reply.finish_reason else interrupts.exit_status


def _is_conversation(arguments: argparse.Namespace) -> bool:
    one_reply = arguments.json or arguments.save_logits or arguments.dry_run or arguments.background
    on_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    return options.asks_for_chat(arguments) and on_terminal and not one_reply


def _prompt(arguments: argparse.Namespace, chat: bool) -> tuple[str | list[int] | None, bool]:
    """The text or the ids, if any were given, and whether a silent pipe was given up on."""
    if arguments.temperature == 0 and (arguments.top_p < 1 or arguments.seed is not None):
        console.warn("--top-p and --seed have no effect on a greedy run; add --temperature 1 to sample.")
    named = [*arguments.prompt_file, *filter(None, [arguments.messages]), *arguments.image, *arguments.file]
    if named.count("-") > 1:
        problem = "Only one --prompt-file, --file or --messages can read standard input"
        raise DeltafinError(f"{problem}; put the rest in files.")
    if arguments.prompt_ids is not None:
        if chat or arguments.prompt or arguments.prompt_file:
            raise DeltafinError("--prompt-ids are fed as they are, so they go with no text and no chat; use --prompt.")
        if not arguments.prompt_ids:
            raise DeltafinError("The prompt is empty; give --prompt-ids at least one id.")
        if is_piped(named):
            console.say("Standard input is not read beside --prompt-ids.")
        return arguments.prompt_ids, False

    parts = [(display_name(path), read_text(path)) for path in arguments.prompt_file]
    for name, text in parts:
        if not text.strip():
            raise DeltafinError(f"{name} is empty; put the prompt's text in it.")
    parts += [("--prompt", options.typed_text(text, "--prompt")) for text in arguments.prompt]
    piped = read_piped() if is_piped(named) else ""
    if piped:
        parts.insert(0, ("standard input", piped))
    prompt = "\n\n".join(text for _, text in parts if text)
    if parts and not (prompt.strip() if chat else prompt):  # a raw completion may well start from a blank
        raise DeltafinError("The prompt is empty; give --prompt some text.")
    if len(parts) > 1 or piped:
        sizes = (f"{name} ({console.size(len(text.encode()))})" for name, text in parts)
        console.say(f"The prompt is {', then '.join(sizes)}.")
    return prompt or None, piped is None


def _path(text: str, flag: str) -> Path:
    if (path := local_path(text, Path())) is None:
        raise DeltafinError(f"{flag} {text!r:.80} is not a file's path; download the file, and give its path.")
    return path


def _ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise argparse.ArgumentTypeError("give whole numbers with commas between them, such as 1,2,3")
    return [int(word) for word in words]
