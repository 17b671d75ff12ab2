"""What each lossy choice costs the toy, as docs/setups.md gives it."""

import argparse
import json
from pathlib import Path

import pytest

import support
from deltafin.commands import perplexity
from deltafin.install.adopt import adopt
from deltafin.install.spine import convert
from deltafin.settings import Settings, SpineKind
from deltafin.text.tokenizer import Tokenizer

SETUPS = ("packed", "int8", "int6", "int4", "bf16,K3_EXPERTS=1", "int8,approx")


def right_answer(passage, tokenizer):
    """A recording in which the passage is repeated without a fault."""
    pieces = map(tokenizer.encoding.decode_single_token_bytes, tokenizer.encode(passage, special=False))
    tokens = [{"bytes": list(piece), "logprob": 0.0} for piece in pieces]
    question = {"role": "user", "content": f"Repeat this passage: {passage}"}
    return {
        "request": {"messages": [question], "thinking": {"type": "disabled"}},
        "response": {"choices": [{"message": {"content": passage}, "logprobs": {"content": tokens}}]},
    }


@pytest.mark.slow
def test_the_documented_loss_is_what_perplexity_measures(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("K3_MODELING", "builtin")
    settings, tokenizer = Settings.from_env(), Tokenizer.load(support.DEMO)
    adopt(settings, support.DEMO)
    for kind in SpineKind:
        convert(settings, kind)
    passages = Path(__file__).with_name("unseen_passages.txt").read_text().splitlines()
    answers = tmp_path / "answers.jsonl"
    answers.write_text("".join(json.dumps(right_answer(passage, tokenizer)) + "\n" for passage in passages))

    parser, rows = argparse.ArgumentParser(), {}
    perplexity.add_arguments(parser)
    for setup in SETUPS:
        perplexity.run(parser.parse_args([str(answers), "--compare", "bf16", setup, "--json"]), settings)
        report = json.loads(capsys.readouterr().out)
        for side, name in enumerate(("bf16", setup)):
            kl, same = (report["comparison"][key] for key in ("mean_kl", "top_token_agreement")) if side else (0, 1)
            rows[name] = f"| {report['setups'][side]['perplexity']:.3f} | {kl:.2g} | {same:.1%} |"
    page = (support.REPO / "docs" / "setups.md").read_text()
    assert f"{report['tokens']:,} tokens" in page
    assert "\n".join(f"{name} {row}" for name, row in rows.items() if row not in page) == ""
