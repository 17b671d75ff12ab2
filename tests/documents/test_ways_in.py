"""Documents in kimi_run.py, the terminal chat, batches, Python and the server. Each reuses the others' work."""

import json
import shlex

import anthropic
import pytest

import deltafin
import support
from deltafin.commands.chat import with_dragged_files
from deltafin.engine.sequence import SnapshotRank
from deltafin.errors import DeltafinError
from deltafin.text.tokenizer import Tokenizer
from documentkit import DRAWING, asking, docx, encrypted_pdf, paragraph, part_for, pdf, words
from responseskit import RESPONSES
from runkit import Terminal, json_here, run_here
from serving import CHAT, MESSAGES, MODEL, Server, user
from textkit import mini_tokenizer

PLAIN = ("--reasoning-effort", "none", "--max-new", 1)
MINI = ("--model", support.MINI, *PLAIN)
NOTES = b"The fishing boats turned for home."


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "my notes.txt").write_bytes(NOTES)
    return path


def through_the_documents(ids, tokenizer):
    """How many of a prompt's tokens come before its question."""
    return next(n for n in range(len(ids), 0, -1) if tokenizer.decode(ids[:n]).endswith("</document>\n\n"))


def test_a_second_question_computes_only_the_question_whichever_way_it_comes(notes):
    first = run_here(*MINI, "--system", "Be brief.", "--file", notes, "--prompt", "Who?", "--json")
    shared = through_the_documents(json.loads(first.stdout)["prompt_ids"], mini_tokenizer())
    assert "The message has my notes.txt (" in first.stderr
    planned = json_here(*MINI, "--system", "Be brief.", "--file", notes, "--prompt", "At what time?", "--dry-run")
    assert planned["saved_tokens"] == shared
    with deltafin.load(support.MINI) as model:
        for question, files in (("Tell me more.", [str(notes)]), ("Go on.", [(notes.name, NOTES)])):
            messages = [{"role": "system", "content": "Be brief."}, *user(question)]
            stream = model.chat(messages, files=files, reasoning_effort="none", max_new=1)
            assert stream.wait().usage["cached_tokens"] == shared
        assert stream._deltas.sequence.snapshot_at[shared] < SnapshotRank.INTERVAL  # so a tight budget keeps it too
        for messages, files in (("Hi", [3]), ("Hi", [notes.with_name("gone")]), ([], [notes])):
            with pytest.raises(deltafin.InputError) as refusal:
                model.chat(messages, files=files)
            assert refusal.value.field == "files"
        with pytest.raises(deltafin.InputError, match="opens no path"):
            model.chat(user([{"type": "input_file", "file_url": str(notes)}]))


def test_a_file_that_cannot_be_used_is_refused_by_its_name(tmp_path):
    (tmp_path / "locked.pdf").write_bytes(encrypted_pdf())
    for flag, path, message in [
        ("--file", tmp_path / "locked.pdf", "^locked.pdf is an encrypted PDF"),
        ("--file", tmp_path / "gone.pdf", "Cannot read the document .*gone.pdf"),
        ("--file", "https://example.invalid/a.pdf", "not a file's path"),
        ("--prompt-file", tmp_path / "locked.pdf", "locked.pdf is a PDF document, .* --file"),
    ]:
        with pytest.raises(DeltafinError, match=message):
            run_here(*MINI, flag, path)


def test_a_dragged_in_document_is_found_and_a_folder_only_ahead_of_the_text(notes, capsys):
    folder, typed = notes.parent, shlex.quote(str(notes))
    assert with_dragged_files(f"{typed} ") == with_dragged_files(str(notes)) == [notes]
    assert with_dragged_files(f"{folder} {typed} Review these.") == [folder, notes, "Review these."]
    assert with_dragged_files(f"Is {typed} right?") == [notes, f"Is {notes} right?"]
    assert capsys.readouterr().err == ""
    (folder / ".env").write_text("KEY=1")
    for text in (f"How do I clean {folder}?", f"What is {folder}/.env for?", f"A log:\nwrote {typed}\n"):
        assert with_dragged_files(text) == [text] and "/file adds it" in capsys.readouterr().err


@pytest.mark.slow
def test_a_document_can_be_piped_in():
    piped = pdf(words("Hi")).decode("latin-1").encode("ascii", "replace").decode()
    support.assert_refused(support.run_script("kimi_run.py", *MINI, "--prompt", "Why?", stdin=piped), "a PDF", "--file")
    result = support.run_script("kimi_run.py", *MINI, "--file", "-", "--json", stdin="Some notes")
    text = mini_tokenizer().decode(json.loads(result.stdout)["prompt_ids"])
    assert '<document name="stdin">\nSome notes\n</document>\n\nSummarise this.' in text


@pytest.mark.slow
def test_the_terminal_chat_takes_documents_and_a_saved_conversation_keeps_them(notes, tmp_path):
    (tmp_path / "locked.pdf").write_bytes(encrypted_pdf())
    with Terminal("chat.py", *MINI, "--file", notes) as terminal:
        for keys, shown in [
            ("/file none", "No document goes"),
            (f"{tmp_path}/locked.pdf what is it?", "locked.pdf is an encrypted PDF"),
            (f"/file {notes}", r"my notes.txt \(\d+ tokens\) goes with your next message"),
            ("Who?", r"\[1 new token"),
            (f"/save {tmp_path}/chat.json", "Saved 2"),
            ("/reset", "Started"),
            (f"{shlex.quote(str(notes))} At what time?", r"\[1 new token.*reused"),
        ]:
            terminal.type(f"{keys}\r")
            terminal.expect(shown)
    notes.unlink()
    ids = json_here(*MINI, "--messages", tmp_path / "chat.json", "--prompt", "And?")["prompt_ids"]
    assert mini_tokenizer().decode(ids).count(f'<document name="my notes.txt">\n{NOTES.decode()}\n</document>') == 1


@pytest.mark.slow
def test_a_batch_reads_its_rows_documents_and_knows_a_result_by_their_content(notes, tmp_path):
    ids = json_here(*MINI, "--file", notes, "--prompt", "Who?")["prompt_ids"]
    (tmp_path / "in.csv").write_text(f"prompt,document\nAt what time?,{notes.name}\n")
    command = ("batch.py", tmp_path / "in.csv", *MINI, "--output", tmp_path / "out.csv", "--json")
    done = support.run_script(*command)
    assert json.loads(done.stdout)["cached_tokens"] == through_the_documents(ids, mini_tokenizer()), done.stderr
    assert '"At what time?"' in (tmp_path / "out.csv").read_text()
    notes.write_text("Other notes")
    support.assert_refused(support.run_script(*command), "line 2", "another prompt")


@pytest.mark.slow
def test_a_batchs_bad_documents_are_named_by_their_lines(notes, tmp_path):
    rows = [{"prompt": "Hi", "document": each} for each in ([notes.name, "."], "gone.pdf", 3, "a\0")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"messages": user("Hi"), "document": "a"}])))
    refused = support.run_script("batch.py", tmp_path / "in.jsonl", *MINI, "--dry-run")
    support.assert_refused(refused, "4 bad rows (lines 2, 3, 4, 5)")
    assert "Taken from" in refused.stderr and "line 5: `document` goes only with" in refused.stderr


def test_the_sdks_and_a_command_share_a_servers_work_on_documents(tmp_path, monkeypatch):
    files = {"a.pdf": pdf(words("One"), DRAWING), "b.docx": docx(paragraph("Two"))}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.setenv("K3_IMAGE_TOKENS", "4")

    def body(path, question):
        return {"model": MODEL, **asking(path, question, *(part_for(path, *file) for file in files.items()))}

    with Server(tmp_path, "--demo", "--reasoning-effort", "none") as server:
        client = server.ready().client
        assert client.chat.completions.create(**body(CHAT, "Who?"), max_tokens=1).usage.prompt_tokens
        first = client.responses.create(**body(RESPONSES, "At what time?"), max_output_tokens=1)
        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as other:
            second = other.messages.create(**body(MESSAGES, "Tell me more."), max_tokens=1)
        command = ("--demo", *PLAIN, *(word for name in files for word in ("--file", tmp_path / name)))
        third = run_here(*command, "--prompt", "Go on.", "--json")
        ids = json.loads(third.stdout)["prompt_ids"]
        shared = through_the_documents(ids, Tokenizer.load(support.DEMO))
        assert first.usage.input_tokens_details.cached_tokens == second.usage.cache_read_input_tokens == shared
        assert "Using the server" in third.stderr and json.loads(third.stdout)["stats"]["reused_tokens"] == shared

        left = run_here(*command, "--prompt", "Go on.", "--background").stdout.strip()
        kept = support.wait_for(lambda: (answer := client.responses.retrieve(left)).usage and answer)
        assert kept.usage.input_tokens == len(ids) and kept.usage.input_tokens_details.cached_tokens >= shared
        later = client.responses.create(model=MODEL, previous_response_id=left, input="And?", max_output_tokens=1)
        assert later.usage.input_tokens_details.cached_tokens > shared
        assert "Traceback" not in server.log
