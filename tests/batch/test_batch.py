"""The batch command: its results, and going on after any stop."""

import argparse
import contextlib
import csv
import fcntl
import io
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

import support
import warm
from deltafin import host, memory
from deltafin.commands import batch
from deltafin.engine.decoding import Sampler
from deltafin.errors import DeadEnd, DeltafinError
from deltafin.loaded import LoadedModel
from deltafin.settings import Settings
from installing import given_install
from runkit import PATIENCE_S, SATURN, json_here, linked_mini
from serving import CHAT, COMPLETIONS, MESSAGES, NO_STOP, user
from support import slow
from textkit import mini_tokenizer

MINI = ("--model", support.MINI)
RELEASED_ID = b"batch_req_87088ac273fe80b141cd397f"  # what version 1 wrote for "Hello" with --max-new 1
GOLDENS = [support.golden_prompts()[name] for name in ("len5", "len17", "len70")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_here(*words):
    """The command in this process. Returns its exit status and its counts."""
    parser = argparse.ArgumentParser()
    batch.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = batch.run(parser.parse_args([*map(str, words), "--json"]), Settings.from_env())
    return status, json.loads(out.getvalue())


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def replies(path):
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert len(lines) == len({line["custom_id"] for line in lines})
    return {line["custom_id"]: line["response"] and line["response"]["body"] for line in lines}


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_openais_batch_rows_get_openais_output_in_shared_passes(folder):
    rows = [
        {"custom_id": str(n), "method": "POST", "url": COMPLETIONS, "body": {"prompt": g["ids"]}}
        for n, g in enumerate(GOLDENS)
    ]
    rows[0]["body"] |= {"max_tokens": 2, "stream": True}
    write_lines(
        folder / "in.jsonl", [*rows, {"custom_id": "chat", "url": CHAT, "body": {"messages": user("Hi"), "n": 2}}]
    )
    status, counts = run_here("in.jsonl", "--output", "out.jsonl", "--max-new", 6, *MINI)
    found = replies(folder / "out.jsonl")
    for number, (golden, tokens) in enumerate(zip(GOLDENS, (2, 6, 6), strict=True)):
        assert Completion.model_validate(found[str(number)]).choices[0].text == mini_tokenizer().decode(
            golden["greedy"][:tokens]
        )
    assert len(ChatCompletion.model_validate(found["chat"]).choices) == 2 and next(iter(found)) == "0"
    assert (status, counts["finished"], counts["completion_tokens"]) == (0, 4, 26)
    assert counts["passes"] <= 6 and counts["bytes_read"] > 10**6
    again = run_here("in.jsonl", "--output", "out.jsonl", "--max-new", 6, *MINI)[1]
    assert (again["already_finished"], again["passes"]) == (4, 0) and replies(folder / "out.jsonl") == found


def test_a_text_file_becomes_a_table_with_the_run_commands_answers(folder):
    prompts = [SATURN, "=1+1", " @SUM(A1)", "Hello!"]
    (folder / "in.txt").write_text("\n".join(prompts))
    options = ("--demo", "--system", "Be brief.", "--reasoning-effort", "low", "--think-tokens", 4, "--max-new", 32)
    assert run_here("in.txt", "--output", "out.csv", *options)[0] == 0
    rows = table(folder / "out.csv")
    assert [row["prompt"] for row in rows] == [SATURN, "'=1+1", "' @SUM(A1)", "Hello!"]
    alone = json_here("--prompt", SATURN, *options)
    assert "Titan" in alone["text"] and (rows[0]["answer"], rows[0]["reasoning"]) == (alone["text"], alone["reasoning"])
    assert rows[0]["prompt_tokens"] == str(len(alone["prompt_ids"]))


def test_bad_rows_are_all_named_before_any_work(folder):
    rows = [
        {"prompt": "a", "custom_id": "x"},
        {"prompt": [9999]},
        {"prompt": "a", "custom_id": "x"},
        {"messages": [{}]},
    ]
    write_lines(folder / "in.jsonl", rows)
    result = support.run_script("batch.py", "in.jsonl", "--output", "out.jsonl", *MINI)
    support.assert_refused(result, "3 bad rows", "2, 3, 4")
    for line, words in ((2, "9999"), (3, "line 1"), (4, "role")):
        assert words in next(text for text in result.stderr.splitlines() if text.startswith(f"in.jsonl, line {line}:"))
    assert "Model:" not in result.stderr and not (folder / "out.jsonl").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_after_a_stop_no_finished_row_and_no_token_is_lost(folder, root, number):
    sampled = {"prompt": [1, 2, 3], "temperature": 1, "logit_bias": NO_STOP, "logprobs": 0}
    write_lines(folder / "in.jsonl", [sampled | {"max_tokens": tokens} for tokens in (2, 24, 24)])
    words = ("in.jsonl", "--output", "out.jsonl", *MINI)

    def journals():
        return [
            [json.loads(line[9:]) for line in path.read_bytes().splitlines()[2:]]
            for path in root.glob("k3-state/*.reply")
        ]

    with warm.start(support.script_command("batch.py", *words), stdout=subprocess.PIPE, text=True) as process:
        support.wait_for(lambda: (folder / "out.jsonl").exists() and (folder / "out.jsonl").stat().st_size)
        process.send_signal(number)
        said = process.communicate(timeout=PATIENCE_S)[0]
    assert number == signal.SIGKILL or (process.returncode == 130 and "1 of 3 rows" in said)
    first, begun = replies(folder / "out.jsonl"), [[record["score"][0] for record in journal] for journal in journals()]
    assert list(first) == ["request-1"] and len(begun) >= 2
    assert run_here(*words)[1]["finished"] == 2
    found = replies(folder / "out.jsonl")
    scores = [reply["choices"][0]["logprobs"]["token_logprobs"] for reply in found.values()]
    assert found["request-1"] == first["request-1"] and list(map(len, scores)) == [2, 24, 24]
    assert sum(any(whole[: len(start)] == start for start in begun) for whole in scores[1:]) == 2


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_result_that_a_crash_cut_anywhere_is_made_again(folder, name):
    write_lines(folder / "in.jsonl", [{"prompt": 'a "b"\r\nc', "custom_id": "-1"}, {"prompt": "d\r\n", "n": 2}])
    words = ("in.jsonl", "--output", name, "--max-new", 1, "--parallel", 1, "--demo")
    run_here(*words)
    whole, read = (folder / name).read_bytes(), table if name.endswith("csv") else replies
    expected = len(read(folder / name))
    last_start = whole.rindex(b'"request-2"' if name.endswith("csv") else b'{"id": "batch')
    for length, kept in ((5, 0), (last_start, 1), (last_start + 4, 1), (len(whole) - 4, 1)):
        (folder / name).write_bytes(whole[:length])
        counts = run_here(*words)[1]
        assert (counts["already_finished"], counts["finished"], len(read(folder / name))) == (kept, 2 - kept, expected)


def test_a_row_that_fails_gets_an_error_and_is_tried_again(folder, monkeypatch):
    def choose(sampler, logits, position, healthy=Sampler.choose):
        if position == 7:
            raise DeadEnd("No token can continue this reply.")
        return healthy(sampler, logits, position)

    write_lines(folder / "in.jsonl", [{"prompt": [1] * 7}, {"prompt": [2]}])
    words = ("in.jsonl", "--output", "out.csv", "--max-new", 2, *MINI)
    with monkeypatch.context() as faulty:
        faulty.setattr(Sampler, "choose", choose)
        status, counts = run_here(*words)
    assert (status, counts["failed"]) == (1, 1)
    assert [row["error"] for row in table(folder / "out.csv")] == ["No token can continue this reply.", ""]
    assert run_here(*words)[0] == 0
    assert [(row["custom_id"], row["error"]) for row in table(folder / "out.csv")] == [
        ("request-1", ""),
        ("request-2", ""),
    ]


def test_rows_wait_for_the_memory_that_others_hold(folder, monkeypatch):
    def submit(model, *arguments, healthy=LoadedModel.submit, **options):
        if sum(not answer.ended for answer in answers) == 2:
            raise memory.NoMemory.busy("The answer")
        answers.append(healthy(model, *arguments, **options))

    answers = []
    monkeypatch.setattr(LoadedModel, "submit", submit)
    (folder / "in.txt").write_text("a\nb\nc")
    status, counts = run_here("in.txt", "--output", "out.csv", "--max-new", 1, *MINI)
    assert (status, counts["finished"], counts["passes"]) == (0, 3, 2)


def test_a_failed_pass_ends_the_run_and_blames_no_row(folder, monkeypatch):
    def unplugged(*arguments, **options):
        raise DeltafinError("Cannot read the drive.")

    (folder / "in.txt").write_text("a\nb\nc")
    monkeypatch.setattr("deltafin.engine.passes.Pass.run_layer", unplugged)
    with pytest.raises(DeltafinError, match="Cannot read the drive"):
        run_here("in.txt", "--output", "out.jsonl", "--parallel", 1, *MINI)
    assert (folder / "out.jsonl").read_text() == ""


def test_a_finished_batch_is_refused_by_another_model_of_the_same_shape(folder, monkeypatch):
    def batch_with(*words, **variables):
        with monkeypatch.context() as patch:
            for name, value in ({"K3_SPINE": "bf16"} | variables).items():
                patch.setenv(name, value)
            return run_here("in.txt", "--output", "out.csv", "--max-new", 1, *words)

    (folder / "in.txt").write_text("Hello")
    given_install("folder", spines=["int8"])
    shard = "model-00004-of-000012.safetensors"
    other = linked_mini(folder / "other", without=[shard])
    (other / shard).write_bytes((support.MINI / shard).read_bytes()[:-2] + b"\0\0")
    for own, others in [
        (MINI, [(("--model", other), {}), (MINI, {"K3_EXPERTS": "1"})]),
        ((), [((), {"K3_SPINE": "int8"})]),
    ]:
        (folder / "out.csv").unlink(missing_ok=True)
        assert batch_with(*own)[0] == 0
        written = (folder / "out.csv").read_bytes()
        for words, variables in others:
            with pytest.raises(DeltafinError, match="from another model.*--output"):
                batch_with(*words, **variables)
        assert batch_with(*own, K3_KERNEL="scalar")[1]["already_finished"] == 1
        assert (folder / "out.csv").read_bytes() == written


@pytest.mark.parametrize("name", ["out.jsonl", slow("out.csv")])
def test_output_of_version_1_is_resumed_and_left_as_it_is(folder, name):
    words = ("in.txt", "--output", name, "--max-new", 1, *MINI)
    (folder / "in.txt").write_text("Hello")
    run_here(*words)
    old = re.sub(rb"batch_req_\w+", RELEASED_ID, (folder / name).read_bytes())
    (folder / name).write_bytes(old)
    (folder / "in.txt").write_text("Hello\nAgain")
    run = support.run_script("batch.py", *words, "--json")
    assert [json.loads(run.stdout)[count] for count in ("already_finished", "finished")] == [1, 1]
    assert "did not record their model" in run.stderr and (folder / name).read_bytes().startswith(old)


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("Wie groß ist München?", "cp1252"), ("日本の首都はどこですか？", "shift_jis"), slow("中国的首都是哪里？", "gbk")],
)
def test_a_table_in_a_windows_code_page_is_read(folder, prompt, encoding):
    (folder / "in.csv").write_text(f"id,prompt\r\n1,{prompt}\r\n", encoding)
    run = support.run_script("batch.py", "in.csv", "--output", "out.csv", "--max-new", 0, "--demo")
    assert "in.csv is read as" in run.stderr and table(folder / "out.csv")[0]["prompt"] == prompt


def test_a_full_disk_stops_the_run_and_the_reply_is_not_computed_again(folder, monkeypatch):
    def full(descriptor, healthy=host.sync):
        if not os.path.samestat(os.fstat(descriptor), os.stat("out.jsonl")):
            return healthy(descriptor)
        (folder / "out.jsonl").write_bytes(b'{"id": "batch_req_12')
        raise OSError(28, "No space left on device")

    (folder / "in.txt").write_text("Hello")
    words = ("in.txt", "--output", "out.jsonl", "--max-new", 3, "--temperature", 1, *MINI)
    with monkeypatch.context() as faulty, pytest.raises(DeltafinError, match="No space left"):
        faulty.setattr(host, "sync", full)
        run_here(*words)
    counts = run_here(*words)[1]
    assert (counts["finished"], counts["passes"]) == (1, 0)


def test_nothing_but_this_batchs_own_output_is_written_to(folder):
    (folder / "in.txt").write_text("Hello")
    words = ("--max-new", 1, *MINI)
    run_here("in.txt", "--output", "out.jsonl", *words)
    (folder / "notes.csv").write_text("my,notes\n")
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    for output, more, complaint in (
        ("in.txt", (), "not a batch's output"),
        ("notes.csv", (), "not a batch's output"),
        ("out.jsonl", ("--chat",), "other options"),
        (".", (), "not a plain file"),
    ):
        with pytest.raises(DeltafinError, match=complaint):
            run_here("in.txt", "--output", output, *words, *more)
    with open(folder / "out.jsonl") as held, pytest.raises(DeltafinError, match="Another batch"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run_here("in.txt", "--output", "out.jsonl", *words)
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_what_somebody_else_wrote_into_the_output_is_never_erased(folder, name):
    (folder / "in.txt").write_text("Hello")
    words = ("in.txt", "--output", name, "--max-new", 1, *MINI)
    run_here(*words)
    ours = (folder / name).read_bytes()
    if name.endswith("csv"):
        notes = [b"My notes\r\n", b'"My notes"', b'"Total","1"\r\n', b'"a",' * 8 + b'"wrong","b"\r\n']
        files = [*(ours + note for note in notes), ours.replace(b'"","batch_req', b'"checked","batch_req')]
    else:
        failure = {"custom_id": "a", "response": None, "error": {"code": "engine_error", "message": "No."}}
        others = [failure | {"id": "7"}, failure | {"id": "batch_req_" + "a" * 32}]
        others.append({"id": RELEASED_ID.decode(), **failure, "note": "mine"})
        files = [*(json.dumps(other).encode() + b"\n" for other in others), ours + b"mine", ours.strip() + b" # mine"]
    for data in files:
        (folder / name).write_bytes(data)
        with pytest.raises(DeltafinError, match=r"not a batch's output as it was left \(line \d"):
            run_here(*words)
        assert (folder / name).read_bytes() == data


def test_notes_below_an_answer_that_was_cut_are_put_aside(folder):
    (folder / "in.txt").write_text("Hello")
    words = ("in.txt", "--output", "out.csv", "--max-new", 1, *MINI)
    run_here(*words)
    start = (folder / "out.csv").read_bytes().partition(b'"Hello","')
    (folder / "out.csv").write_bytes(start[0] + start[1] + b"Half an ans\r\nMy notes")
    assert run_here(*words)[1]["finished"] == 1 and "My notes" in (folder / "out.csv.cut").read_text()


def test_results_do_not_go_to_a_file_that_an_editor_has_replaced(folder, monkeypatch):
    def choose(sampler, logits, position, healthy=Sampler.choose):
        (folder / "saved").write_text("mine")
        (folder / "saved").replace(folder / "out.jsonl")
        return healthy(sampler, logits, position)

    (folder / "in.txt").write_text("Hello")
    monkeypatch.setattr(Sampler, "choose", choose)
    with pytest.raises(DeltafinError, match="Another program has changed"):
        run_here("in.txt", "--output", "out.jsonl", "--max-new", 1, *MINI)
    assert (folder / "out.jsonl").read_text() == "mine"


def test_a_batch_goes_on_with_a_folder_that_was_moved_or_touched_but_not_edited(folder):
    words = ("in.txt", "--output", "out.csv", "--max-new", 1, "--model")
    (folder / "in.txt").write_text("Hello")
    run_here(*words, shutil.copytree(support.MINI, folder / "first"))
    shard = shutil.copytree(folder / "first", folder / "copy") / "model-00004-of-000012.safetensors"
    shutil.rmtree(folder / "first")
    (folder / "in.txt").write_text("Hello\nAgain")
    assert run_here(*words, "copy")[1]["already_finished"] == 1
    shard.touch()
    assert run_here(*words, "copy")[1]["already_finished"] == 2
    shard.write_bytes(shard.read_bytes()[:-2] + b"\0\0")
    with pytest.raises(DeltafinError, match="from another model"):
        run_here(*words, "copy")


def test_rows_in_other_providers_forms_are_read_and_keep_their_ids(folder):
    body = {"messages": user("Hi"), "max_tokens": 1}
    rows = [
        {"custom_id": "anthropic", "params": body | {"model": "claude"}},
        {"custom_id": "azure", "method": "POST", "url": "/chat/completions", "body": body},
        {"id": "wrapped", "url": "v1/responses/", "body": {"input": "Hi"}},
        {"id": 7, "prompt": "Hi", "n_predict": 2},
    ]
    write_lines(folder / "in.jsonl", rows)
    run = support.run_script("batch.py", "in.jsonl", "--output", "out.jsonl", "--max-new", 1, *MINI)
    kinds = {name: reply.get("object", reply.get("type")) for name, reply in replies(folder / "out.jsonl").items()}
    assert kinds == {"anthropic": "message", "azure": "chat.completion", "wrapped": "response", "7": "text_completion"}
    assert "warning" not in run.stderr and replies(folder / "out.jsonl")["7"]["usage"]["completion_tokens"] == 2


def test_rows_with_an_id_that_version_1_numbered_are_not_run_again(folder):
    write_lines(folder / "in.jsonl", [{"id": "a", "prompt": "Hi"}, {"id": "b", "body": {"prompt": "Ho"}}])
    write_lines(
        folder / "out.jsonl",
        [
            {"id": f"batch_req_{digest}", "custom_id": f"request-{number}", "response": {}, "error": None}
            for number, digest in enumerate(("15b5a668ac5957f5e02b962e", "edb255ed29cf8d17d906251a"), 1)
        ],
    )
    assert run_here("in.jsonl", "--output", "out.jsonl", "--max-new", 1, *MINI)[1]["already_finished"] == 2


def test_no_part_of_a_row_is_left_out_in_silence(folder):
    rows = [
        {"messages": [{"role": "user", "contents": "Hi"}]},
        {"prompt": "Hi", "images": ["cat.png"]},
        {"url": COMPLETIONS, "body": {"prompt": "Hi", "system": "Be brief."}},
        {"prompt": " ", "system": "Be brief."},
    ]
    write_lines(folder / "in.jsonl", rows)
    run = support.run_script("batch.py", "in.jsonl", "--output", "out.csv", "--max-new", 0, *MINI)
    support.assert_refused(run, "4 bad rows")
    assert re.search("line 1: .*contents.*\n.*line 2: `images`.*\n.*line 3: `system`.*\n.*line 4: .*empty", run.stderr)

    both = [{"role": "system", "content": "B"}, *user("Hi")]
    rows = [{"system": "A", "messages": both}, {"messages": [{"role": "system", "content": "A"}, *both]}]
    write_lines(folder / "in.jsonl", rows)
    run_here("in.jsonl", "--output", "out.csv", "--max-new", 0, *MINI)
    first, second = table(folder / "out.csv")
    assert first["prompt_tokens"] == second["prompt_tokens"]


def test_rows_of_every_api_take_the_commands_options_and_give_one_answer(folder):
    asked = user(SATURN)
    bodies = {CHAT: {"messages": asked}, "/v1/responses": {"input": SATURN}, MESSAGES: {"messages": asked}}
    rows = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    own = {"url": MESSAGES, "body": {"messages": asked, "thinking": {"type": "enabled", "budget_tokens": 1}}}
    write_lines(folder / "in.jsonl", [*rows, own | {"custom_id": "own"}])
    options = ("--demo", "--system", "Be brief.", "--reasoning-effort", "low", "--think-tokens", 3, "--max-new", 16)
    for name in ("out.csv", "out.jsonl"):
        assert run_here("in.jsonl", "--output", name, *options)[0] == 0
    *same, _ = (list(row.values())[1:-1] for row in table(folder / "out.csv"))
    assert same[0] == same[1] == same[2] and same[0][0] == SATURN and same[0][1]
    usage = {name: reply["usage"] for name, reply in replies(folder / "out.jsonl").items()}
    assert usage[CHAT]["completion_tokens_details"] == usage["/v1/responses"]["output_tokens_details"]
    assert [usage[name]["output_tokens_details"]["thinking_tokens"] for name in (MESSAGES, "own")] == [3, 1]
