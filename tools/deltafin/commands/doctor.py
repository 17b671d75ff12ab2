"""Will Kimi K3 run here, and how fast? Checks this machine and any install, and forecasts the speed.

It uses no network, except to call on the machines in K3_WORKERS.
To measure a drive it writes up to 0.6 GB there, and removes it again.
The exit status is 1 if it finds a problem that would stop a model from running.
"""

import argparse
import json

from deltafin.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, fit for a bug report")
    about = (
        "also run the installed model once, and compare it with Kimi K3's known answer, "
        "or with this JSON file's prompt_ids, top_ids and top_logits"
    )
    parser.add_argument("--known-answer", metavar="FILE", nargs="?", const=True, help=about)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from deltafin.doctor import report

    answer = None
    if arguments.known_answer is not None:  # only then, so that the doctor can report that tiktoken is missing
        from deltafin.doctor.known_answer import K3_ANSWER, KnownAnswer

        answer = K3_ANSWER if arguments.known_answer is True else KnownAnswer.load(arguments.known_answer)
    findings = report.examine(settings, answer)
    print(json.dumps(report.as_json(findings, settings), indent=1) if arguments.json else report.as_text(findings))
    return 1 if findings.problems else 0
