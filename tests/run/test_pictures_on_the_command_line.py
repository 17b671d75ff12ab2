"""Pictures in kimi_run.py, the terminal chat, batches and the Python API, against Moonshot's goldens."""

import csv
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deltafin
import support
from deltafin.commands.chat import leading_path, with_dragged_files
from deltafin.errors import DeltafinError
from deltafin.settings import Settings
from picture_requests import CASES, as_chat, as_responses, image_part
from runkit import Terminal, json_here, run_here
from serving import user
from textkit import mini_tokenizer, parse
from visionkit import MINI_VISION, MOONSHOT, copy_mini_vision, data_url, encoded, picture_bytes

PLAIN = ("--reasoning-effort", "none", "--max-new", 12)
PICTURES = MINI_VISION / "pictures"
CLOSING_LINE = r"\[\d+ new token.*\]"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return copy_mini_vision(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def moonshots_settings(monkeypatch):
    for name, value in MOONSHOT.items():
        monkeypatch.setenv(name, value)


def golden_text(name):
    return parse(mini_tokenizer(), CASES[name]["greedy"], thinking=False)[1]


def test_an_image_goes_before_the_prompt_and_its_shrinking_and_the_towers_progress_are_shown(model):
    words = ("--model", model, "--image", PICTURES / "alpha.png", "--prompt", "water world light", *PLAIN, "--json")
    run = support.run_script("kimi_run.py", *words)
    result = json.loads(run.stdout)
    assert (result["prompt_ids"], result["ids"]) == (CASES["alpha"]["widened_ids"], CASES["alpha"]["greedy"])
    assert run.stderr.count("was shrunk") == 1 and "alpha.png was shrunk from 101x71" in run.stderr
    assert "Picture 1 of 1" in run.stderr
    assert "Picture 1" not in run_here(*words, "--max-new", 1).stderr


def test_images_keep_their_order_and_need_no_prompt(model):
    images = ("--image", PICTURES / "odd.png", "--image", (PICTURES / "dot.png").as_uri())
    text = mini_tokenizer().decode(json_here("--model", model, *images, "--max-new", 0)["prompt_ids"])
    assert re.search(r"image 49x23.*image 1x1.*<\|media_end\|>What", text)


def test_the_toy_names_a_colour_with_no_prompt(tmp_path):
    (tmp_path / "plain").write_bytes(encoded(np.full((30, 40, 3), (0, 0, 255), np.uint8)))
    assert "blue" in json_here("--demo", "--image", tmp_path / "plain")["text"]


def test_a_messages_file_names_pictures_from_its_own_folder(model, tmp_path):
    shutil.copytree(PICTURES, tmp_path / "pictures")
    (tmp_path / "chat.json").write_text(json.dumps(CASES["tool"]["request"]["messages"]))
    assert json_here("--model", model, "--messages", tmp_path / "chat.json", *PLAIN)["ids"] == CASES["tool"]["greedy"]
    (tmp_path / "pictures" / "dot.png").unlink()
    with pytest.raises(DeltafinError, match=r"chat.json: `messages\[2\].content\[0\]`: Cannot read .*dot.png"):
        run_here("--model", model, "--messages", tmp_path / "chat.json")


def test_a_picture_that_cannot_be_used_is_refused_by_its_name(model, tmp_path):
    (tmp_path / "cut.png").write_bytes(picture_bytes("odd.png")[:-40])
    for words, message in [
        (("--model", model, "--image", tmp_path / "cut.png"), "cut.png is damaged"),
        (("--model", model, "--image", tmp_path / "none.png"), "Cannot read the picture .*none.png"),
        (("--model", model, "--image", "https://example.invalid/a.png"), "not a file's path"),
        (("--model", model, "--image", PICTURES / "dot.png", "--prompt-ids", "1,2"), "--prompt-ids"),
        (("--model", support.MINI, "--image", PICTURES / "dot.png"), "dot.png cannot be read"),
    ]:
        with pytest.raises(DeltafinError, match=message):
            run_here(*words)


def test_the_terminal_chat_takes_pictures_and_a_saved_conversation_keeps_them(model, tmp_path):
    dragged, saved = tmp_path / "my picture.png", tmp_path / "chat.json"
    dragged.write_bytes(picture_bytes("odd.png"))
    (tmp_path / "bad.png").write_text("no picture")
    with Terminal("chat.py", "--model", model, *PLAIN, "--image", PICTURES / "dot.png") as terminal:
        for keys, shown in [
            ("/image none", "No picture goes"),
            (f"{tmp_path}/bad.png what is it?", "bad.png is not a PNG"),
            (f"/image {PICTURES}/alpha.png", r"alpha.png \(101x71, 20 tokens\) goes with your next message"),
            ("water world light", CLOSING_LINE),
            (f"/save {saved}", "Saved 2"),
        ]:
            terminal.type(f"{keys}\r")
            terminal.expect(shown)
        assert json.loads(saved.read_text())[1]["content"] == golden_text("alpha")
        terminal.type("/reset\r")
        terminal.type(f"the the river {shlex.quote(str(dragged))} What is this?\r")
        terminal.expect(CLOSING_LINE)
        terminal.type(f"/save {saved}\r")
        terminal.expect("Saved 2")
        dragged.unlink()
        terminal.type(f"/load {saved}\r")
        terminal.expect("Loaded 2")
    asked, answered = json.loads(saved.read_text())
    assert (asked, answered["content"]) == (as_chat("one")["messages"][0], golden_text("one"))


@given(st.text(st.sampled_from("a é'\"\\()&%?.\u202f"), max_size=6))
def test_a_dragged_in_path_is_found_however_the_terminal_writes_it(tmp_path_factory, stem):
    path = tmp_path_factory.mktemp("dragged") / f"{stem}.png"
    path.write_bytes(picture_bytes("dot.png"))
    escaped = re.sub(r"""[ '"\\()&?]""", r"\\\g<0>", str(path))
    for written in (shlex.quote(str(path)), escaped, path.as_uri()):
        assert with_dragged_files(f"{written} ") == [path]
        assert with_dragged_files(f"What's in {written}? And {written}") == ["What's in", path, "? And", path]
        assert with_dragged_files(f"{written}\nA\nB") == [path, "A\nB"]
        assert leading_path(f"{written} Why?") == (path, "Why?")


def test_other_paths_stay_text():
    picture = PICTURES / "dot.png"
    for text in (
        f"run {sys.executable}",
        f"{picture}x",
        f"a log:\nwrote {picture}\n",
        "/",
        "~/ '/ file://",
        "/" + "a" * 5000,
    ):
        assert with_dragged_files(text) == [text]


@pytest.mark.slow
def test_a_batch_reads_pictures_from_paths_and_knows_a_result_by_their_content(model, tmp_path):
    shutil.copytree(PICTURES, tmp_path / "pictures")
    rows = [
        CASES["one"]["request"],
        {"url": "/v1/responses", "body": as_responses("twin", url_of=str)},
        {"prompt": "water world light", "image": "pictures/alpha.png"},
        as_chat("tool"),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ("batch.py", tmp_path / "in.jsonl", "--model", model, *PLAIN, "--output", tmp_path / "out.csv")
    run = support.run_script(*words)
    assert run.returncode == 0 and "A picture in line 3 was shrunk" in run.stderr, run.stderr
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        results = list(csv.DictReader(file))
    assert [row["answer"].lstrip("'") for row in results] == [*map(golden_text, ("one", "twin", "alpha", "tool"))]
    assert results[2]["prompt"] == "water world light" and ";base64,..." in results[3]["prompt"]

    assert "4 of 4 rows are finished already" in support.run_script(*words).stderr
    turned = {"K3_IMAGE_UPRIGHT": int(not Settings.from_env().image_upright)}
    for other in ({"K3_IMAGE_TOKENS": 4}, turned):
        support.assert_refused(support.run_script(*words, env=other), "other options")
    shutil.copy(PICTURES / "twin.png", tmp_path / "pictures" / "odd.png")
    support.assert_refused(support.run_script(*words), "line 1", "another prompt")


def test_a_tables_image_column_is_a_path_and_a_bad_one_names_its_line(model, tmp_path):
    (tmp_path / "in.csv").write_text(f"prompt,image\nHi,{PICTURES}/dot.png\nHi,\nHi,gone.png\n")
    run = support.run_script("batch.py", tmp_path / "in.csv", "--model", model, "--output", tmp_path / "out.csv")
    support.assert_refused(run, "line 4", tmp_path / "gone.png")


def test_a_row_whose_picture_cannot_be_used_is_named(model, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}], "image": "a.png"}]
    rows += [{"prompt": "Hi", "image": path} for path in ("~a\0", "file:///\ud800")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = support.run_script("batch.py", tmp_path / "in.jsonl", "--model", model, "--output", tmp_path / "out.csv")
    support.assert_refused(run, "3 bad rows")
    assert "line 1: `image` goes only with" in run.stderr


def test_the_python_api_takes_files_and_bytes_and_never_opens_a_string_in_a_message(model):
    options = {"reasoning_effort": "none", "max_new": 12}
    with deltafin.load(model) as loaded:
        streams = [
            loaded.chat("water world light", images=[image], **options)
            for image in (str(PICTURES / "alpha.png"), picture_bytes("alpha.png"), data_url("alpha.png"))
        ]
        messages = as_chat("two", lambda name: MINI_VISION / name)["messages"]
        two = loaded.chat(messages, **options).wait()
        assert [stream.wait().ids for stream in streams] == [CASES["alpha"]["greedy"]] * 3
        assert (two.ids, two.usage["prompt_tokens"]) == (CASES["two"]["greedy"], len(CASES["two"]["widened_ids"]))
        assert isinstance(messages[0]["content"][1]["image_url"]["url"], Path)
        for field, messages, images in [
            ("messages[0].content[0]", user([image_part(str(PICTURES / "dot.png"))]), ()),
            ("images", user("Hi"), [PICTURES / "dot.png"]),
            ("images", "Hi", [3]),
        ]:
            with pytest.raises(deltafin.InputError) as refusal:
                loaded.chat(messages, images=images)
            assert refusal.value.field == field
