"""Answer a file of prompts. They share every pass over the weights, which is far faster than one after another.

examples:
  prompts.txt --chat --max-new 200 --output answers.csv
  requests.jsonl --output results.jsonl

IN is OpenAI's batch JSONL, JSONL of bare request bodies, a CSV with a `prompt` column, or text with a prompt on each
line. The options below apply to rows that lack their own. After any stop, the same command goes on.
A server that runs on the same root does the work, if it would give the same tokens.
"""

import argparse
import contextlib
import json
import time
from functools import partial
from typing import Any

from deltafin import console
from deltafin.commands import options
from deltafin.errors import DeltafinError
from deltafin.settings import Settings, parse_path

REPORT_VERSION = 1
_COUNTS = ("finished", "failed", "prompt_tokens", "cached_tokens", "completion_tokens", "passes", "bytes_read")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="the prompts; - is standard input")
    add("--output", type=parse_path, metavar="OUT", help="OpenAI's batch output, or a table if *.csv (required)")
    about = "replies at once (default: as many as fit, up to 64)"
    add("--parallel", type=options.whole_number(1, 256), metavar="N", help=about)
    add("--json", action="store_true", help="print the counts as one JSON object")
    add("--dry-run", action="store_true", help="only print the tokens, how many are saved already, and the wait")
    parser.set_defaults(refuse=parser.error)
    options.add_reply_arguments(parser)
    options.add_model_arguments(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin import files, host
    from deltafin.batch.results import Copies, open_results
    from deltafin.batch.run import BatchRun, refuse_long_rows
    from deltafin.batch.tasks import Defaults, make_tasks, read_rows
    from deltafin.commands import display
    from deltafin.commands.interrupts import Interrupts

    if arguments.output is None and not arguments.dry_run:
        arguments.refuse("the following arguments are required: --output")
    if arguments.messages == arguments.input == "-":
        raise DeltafinError("--messages and IN cannot both read standard input; put one of them in a file.")
    began, rows, counts = time.monotonic(), read_rows(arguments.input), dict[str, int]()
    fields = {"max_tokens": arguments.max_new, "reasoning_effort": arguments.reasoning_effort, "seed": arguments.seed}
    fields |= {"temperature": arguments.temperature, "top_p": arguments.top_p, "think_tokens": arguments.think_tokens}
    given = {name: value for name, value in fields.items() if value is not None}
    defaults = Defaults(options.asks_for_chat(arguments), options.earlier_messages(arguments), given)
    # `make_tasks` names shrunk pictures by their line.
    model = options.open_shared(arguments, settings, say=files.ignore, parallel=arguments.parallel)
    with Interrupts(impatient=True) as interrupts, model:
        copies = Copies(model)
        tasks = make_tasks(rows, arguments.input, defaults, model)
        if arguments.dry_run:
            is_ours = partial(copies.is_this_model, may_read=False)
            so_far = arguments.output and open_results(arguments.output, tasks, is_ours, read_only=True)
            work = [task.parsed for task in tasks if not (so_far and task.id in so_far.finished)]
            return display.dry_run(model, work, arguments.json, rows=len(tasks))
        with contextlib.closing(open_results(arguments.output, tasks, copies.is_this_model)) as results:
            pending = [task for task in tasks if task.id not in results.finished]
            if len(pending) < len(tasks):
                console.say(f"Going on: {len(tasks) - len(pending)} of {len(tasks)} rows are finished already.")
            if pending:
                model.start_for(work := [task.parsed for task in pending])
                refuse_long_rows(pending, arguments.input, model)
                display.say_if_long(model, work)
                interrupts.listen()
                batch = BatchRun(model, results, copies)
                batch.run(pending, interrupts.cancel)
                counts = {**batch.counts, **model.totals}
            if interrupts.exit_status == 0:
                results.complete()
    report = {"version": REPORT_VERSION, "rows": len(tasks), "already_finished": len(tasks) - len(pending)}
    report |= {name: counts.get(name, 0) for name in _COUNTS}
    report["remaining"] = len(pending) - report["finished"] - report["failed"]
    more = {"seconds": round(time.monotonic() - began, 1), "peak_rss_bytes": host.peak_resident_bytes()}
    print(json.dumps(report | more) if arguments.json else _summary(report | more, arguments.output), flush=True)
    return interrupts.exit_status or int(report["failed"] > 0)


def _summary(report: dict[str, Any], output: object) -> str:
    done = report["already_finished"] + report["finished"]
    work = f"{report['completion_tokens']:,} new tokens in {report['passes']:,} passes"
    cost = f"{console.size(report['bytes_read'])} read, {console.duration(report['seconds'])}"
    sentences = [f"{done} of {report['rows']} rows are answered in {output} ({work}, {cost})."]
    if report["failed"]:
        sentences.append(f"{report['failed']} failed; the same command tries those again.")
    if report["remaining"]:
        sentences.append("The same command goes on from here.")
    return " ".join(sentences)
