"""Score a text or JSONL file: mean negative log-likelihood (NLL) and perplexity. Run it again to resume.

  perplexity.py book.txt --max-tokens 4096
  perplexity.py book.txt --compare bf16 int8
  perplexity.py book.txt --compare int8 int8,K3_EXPERTS=12
  perplexity.py prompts.jsonl --record https://HOST/v1 --api-key-file key.txt --output answers.jsonl
  perplexity.py answers.jsonl

A JSONL line has "text" or "ids", or is a recorded answer. For --record it is a request, with "messages" or "prompt".
"""

import argparse
import contextlib
import json

from deltafin.commands.options import add_model_arguments, open_model
from deltafin.errors import DeltafinError
from deltafin.settings import Settings, parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="text or JSONL; - is standard input")
    parser.add_argument("--window", type=int, default=2048, metavar="N", help="tokens in a passage (default: 2048)")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="score only the first N tokens")
    about = "two set-ups, each a spine, exact, approx, a setting, or several, such as int6,approx,K3_EXPERTS=12"
    parser.add_argument("--compare", nargs=2, metavar=("REFERENCE", "OTHER"), help=about)
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    add_model_arguments(parser)
    group = parser.add_argument_group("recording (runs no model here)")
    group.add_argument("--record", metavar="URL", help="send FILE's prompts to this OpenAI-compatible base URL")
    group.add_argument("--output", type=parse_path, metavar="FILE", help="where the answers are added")
    group.add_argument("--endpoint-model", default="kimi-k3", metavar="NAME", help="default: kimi-k3")
    group.add_argument("--api-key-file", metavar="FILE", help="holds the endpoint's key; - is standard input")
    group.add_argument("--max-new", type=int, default=128, metavar="N", help="tokens in an answer (default: 128)")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    for name, least in (("window", 2), ("max_tokens", 1), ("max_new", 1)):
        if (value := getattr(arguments, name)) is not None and value < least:
            raise DeltafinError(f"--{name.replace('_', '-')} is {value}; give {least} or more.")
    if (arguments.record is None) != (arguments.output is None):
        raise DeltafinError("--record and --output go together; give both to record answers, or neither to score.")
    if arguments.record is None:
        _score(arguments, settings)
    elif arguments.compare:
        raise DeltafinError("--record runs no model; record first, then give the answers' file to --compare.")
    else:
        _record(arguments)
    return 0


def _score(arguments: argparse.Namespace, settings: Settings) -> None:
    from deltafin import notify
    from deltafin.quality import measures
    from deltafin.quality.evaluation import Evaluation, NamedSetup, parse_setup
    from deltafin.quality.passages import make_passages, read_entries

    setups = [parse_setup(text, settings) for text in arguments.compare or ()] or [NamedSetup("this model", settings)]
    if len(setups) > len({setup.settings for setup in setups}):
        raise DeltafinError("--compare was given the same set-up twice; give two that differ, such as bf16 and int8.")
    entries = read_entries(arguments.file)
    with open_model(arguments, setups[0].settings) as model:
        window = min(arguments.window, model.config.max_positions)
        passages = make_passages(entries, model.parser.tokenizer, window, arguments.max_tokens)
    with (
        notify.as_one(settings, "a perplexity run"),
        Evaluation(passages, setups, lambda chosen: open_model(arguments, chosen)) as evaluation,
    ):
        report = measures.figures(passages, evaluation.run())
        print(json.dumps(report) if arguments.json else measures.as_text(report), flush=True)


def _record(arguments: argparse.Namespace) -> None:
    from deltafin.quality.endpoint import Endpoint, record
    from deltafin.quality.passages import read_entries
    from deltafin.text.files import read_text

    entries = read_entries(arguments.file)
    key = read_text(arguments.api_key_file).strip() if arguments.api_key_file else None
    with contextlib.closing(Endpoint(arguments.record, key)) as endpoint:
        added = record(entries, endpoint, arguments.endpoint_model, arguments.max_new, arguments.output)
    kept = len(entries) - added
    sentence = f"Recorded {added} answer(s) in {arguments.output}; {kept} were there already."
    print(json.dumps({"version": 1, "recorded": added, "kept": kept}) if arguments.json else sentence)
