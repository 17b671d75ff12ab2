"""Every text that kimi_run.py is given reaches the model: piped, in files and in options."""

import argparse
import base64
import importlib
import json
import os
import sys
import threading

import pytest

import support
from deltafin.commands import Parser, config
from deltafin.commands.display import Display
from deltafin.errors import DeltafinError
from deltafin.loaded import LoadedModel
from deltafin.settings import Settings
from deltafin.text import files
from runkit import json_here, run_here
from support import slow
from textkit import mini_tokenizer, render_request

PICTURE = support.REPO / "tests" / "data" / "mini-vision" / "pictures" / "odd.png"
NO_REPLY = ("--model", support.MINI, "--max-new", 0, "--json")


def prompt_of(run):
    return mini_tokenizer().decode(json.loads(run.stdout)["prompt_ids"])


@pytest.fixture
def pipe(monkeypatch):
    """The end of standard input that is written to."""
    source, sink = os.pipe()
    monkeypatch.setattr(files, "PIPE_WAIT_S", 0.01)
    with open(source) as stdin, open(sink, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


def test_piped_text_and_every_file_come_before_the_question(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"File {name}\n")
    words = ("--chat", "--prompt", "Why?", "--prompt-file", tmp_path / "a", "--prompt-file", tmp_path / "b")
    run = support.run_script("kimi_run.py", *NO_REPLY, *words, "--prompt", "How?", stdin="Piped\r\n")
    message = {"role": "user", "content": "Piped\n\nFile a\n\nFile b\n\nWhy?\n\nHow?"}
    assert json.loads(run.stdout)["prompt_ids"] == render_request(mini_tokenizer(), {"messages": [message]}).ids
    assert f"standard input (5 B), then {tmp_path / 'a'} (6 B), then" in run.stderr


@pytest.mark.parametrize("words", [(), ("--prompt-file", "-"), slow(("--prompt-file", "/dev/stdin"))])
def test_piped_text_alone_is_the_prompt_and_is_read_once(words):
    assert prompt_of(support.run_script("kimi_run.py", *NO_REPLY, *words, stdin="Piped")) == "Piped"


@pytest.mark.parametrize("start", [b"", b"\n"])
def test_a_pipe_that_stays_silent_is_given_up_on(pipe, start):
    pipe.write(start)
    run = run_here(*NO_REPLY, "--prompt", "Hi")
    assert prompt_of(run) == "Hi" and "Nothing came on standard input" in run.stderr


@pytest.mark.parametrize(("owner", "step"), [(LoadedModel, "start"), (Display, "follow")])
def test_text_from_a_slow_writer_is_not_dropped_with_success(pipe, monkeypatch, owner, step):
    original = getattr(owner, step)

    def write_first(*arguments):
        pipe.write(b"Late")
        return original(*arguments)

    monkeypatch.setattr(owner, step, write_first)
    with pytest.raises(DeltafinError, match="too late.*--prompt-file -"):
        run_here(*NO_REPLY, "--prompt", "Hi")


def test_a_pipe_that_has_begun_is_read_to_its_end(pipe, monkeypatch):
    def finish(notice):
        threading.Thread(target=lambda: pipe.closed or (pipe.write(b" two"), pipe.close())).start()

    pipe.write(b"one")
    monkeypatch.setattr(files.console, "say", finish)
    assert files.read_piped() == "one two"


@pytest.mark.parametrize("kind", ["closed", "null", "empty", "blank"])
def test_no_input_costs_no_wait_and_needs_no_chardet(pipe, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "chardet", None)
    pipe.write(b"\n" * (kind == "blank"))
    pipe.close()
    with open(os.devnull, "w") as null:  # as `nohup` leaves it: reading would fail
        monkeypatch.setattr(sys, "stdin", {"closed": None, "null": null}.get(kind, sys.stdin))
        run = run_here(*NO_REPLY, "--prompt", "Hi")
    assert prompt_of(run) == "Hi" and "standard input" not in run.stderr


def test_a_closed_input_that_is_asked_for_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(DeltafinError, match="Standard input is closed"):
        run_here(*NO_REPLY, "--prompt-file", "-")
    with pytest.raises(DeltafinError, match="Give K3_API_KEY a value"):
        config.run(argparse.Namespace(action="set", name="K3_API_KEY", value=[]), Settings.from_env())


@pytest.mark.parametrize(
    ("verb", "needed", "path", "number"),
    [
        ("run", [], "--messages", "--seed"),
        ("chat", [], "--model", "--max-new"),
        ("batch", ["in"], "--output", "--parallel"),
        ("perplexity", ["in"], "--api-key-file", "--window"),
    ],
)
def test_an_option_that_is_given_twice_loses_nothing_in_silence(capsys, verb, needed, path, number):
    parser = Parser(verb)
    importlib.import_module(f"deltafin.commands.{verb}").add_arguments(parser)
    arguments = parser.parse_args([*needed, path, "a", path, "a", number, "2", number, "3"])
    assert vars(arguments)[number[2:].replace("-", "_")] == 3 and "the later value, 3," in capsys.readouterr().err
    with pytest.raises(SystemExit):
        parser.parse_args([*needed, path, "a", path, "b"])
    assert f"{path} is given twice" in capsys.readouterr().err


def test_a_messages_file_gives_ollamas_pictures_to_the_model_and_a_misspelt_key_is_named(tmp_path):
    def asked(**message):
        (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", **message}]))
        return json_here("--demo", "--max-new", 0, "--messages", tmp_path / "chat.json")["prompt_ids"]

    data = base64.b64encode(PICTURE.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": f"data:image/png;base64,{data}"}, {"type": "text", "text": "What?"}]
    assert asked(content="What?", images=[data]) == asked(content=parts) != asked(content="What?")
    with pytest.raises(DeltafinError, match="contents"):
        asked(contents="What?")
