"""Chat with the demo model: from the command line, and as a conversation on a terminal."""

import argparse
import json
import re
import signal
from types import SimpleNamespace

import support
from deltafin.commands import chat as terminal_chat
from deltafin.protocol.answer import Reply
from runkit import SATURN, Terminal, json_here, run_here

CLOSING_LINE = r"\[\d+ new token.*\]"


def test_the_answer_goes_to_stdout_and_the_reasoning_does_not():
    result = json_here("--demo", "--think-tokens", 6, "--prompt", SATURN)
    assert re.search("Titan.*Rhea.*Iapetus", result["text"]) and result["finish_reason"] == "stop"
    run = support.run_script("chat.py", "--demo", "--think-tokens", 6, stdin=f"\ufeff{SATURN}\r\n\r\n")
    assert (run.returncode, run.stdout) == (0, result["text"] + "\n")
    assert result["reasoning"] and f"Thinking: {result['reasoning']}" in run.stderr
    assert "toy" in run.stderr


def test_the_default_prompt_is_continued_with_paris():
    assert run_here("--demo", "--max-new", 4).stdout.startswith(" Paris")


def test_a_follow_up_prefills_only_what_is_new_with_or_without_the_reasoning(tmp_path):
    first = json_here("--demo", "--chat", "--prompt", "Hello!")
    reused = []
    for reasoning in (None, first["reasoning"]):
        reply = {"role": "assistant", "content": first["text"], "reasoning_content": reasoning}
        (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hello!"}, reply]))
        second = json_here("--demo", "--messages", tmp_path / "chat.json", "--prompt", SATURN, "--max-new", 1)
        reused.append(second["stats"]["reused_tokens"])
    assert reused[0] >= len(first["prompt_ids"]) - 20  # all but the generation prompt
    assert reused[1] >= len(first["prompt_ids"]) + len(first["ids"]) - 1


def test_a_conversation_keeps_its_state_and_can_be_saved_reset_and_loaded(tmp_path, root):
    saved, notes = tmp_path / "my chat.json", tmp_path / "notes.txt"
    export = tmp_path / "chat.md"
    notes.write_text("mine")
    (other := tmp_path / "other.json").write_text('[{"role": "user", "content": "Mine"}]')

    def contents():
        terminal.type(f"/save {saved}\r")
        terminal.expect("Saved")
        return [message["content"] for message in json.loads(saved.read_text())]

    with Terminal("chat.py", "--demo", "--think-tokens", 4, "--max-new", 24) as terminal:
        terminal.type("Hello!\r")
        first = terminal.expect(CLOSING_LINE)
        terminal.type(f"/save {export}\r")
        terminal.expect("Saved 2")
        terminal.type("\x1b[200~two\r\nlines\x1b[201~\x1b\rtyped\r")
        reused = int(re.search(r"\((\d+) reused", terminal.expect(CLOSING_LINE))[1])
        assert reused > int(re.search(r"(\d+) prompt tokens", first)[1])
        turns = contents()
        assert turns[::2] == ["Hello!", "two\nlines\ntyped"] and turns[1] in first

        for keys, answer in [
            ("half a thought\x03", "Ctrl-D"),
            (f"/save {notes}\r", "not a saved conversation"),
            (f"/save {other}\r", "holds messages that this one lacks"),
            (f"/load {notes}\r", "is not JSON"),
            ("/sve\r", "not a command"),
            ("\x1b[A\r", "/sve is not a command"),
            ("/set-effort low\x1b\rplease\r", "/set-effort is not a command"),
            ("/help\r", "/effort"),
            ("/effort\r", "The effort is max"),
            ("/effort lots\r", "not an effort"),
            (f"/save {export}\r", "Saved 4"),
            (f"/load {export}\r", "only for reading"),
        ]:
            terminal.type(keys)
            terminal.expect(answer)
        assert (contents(), notes.read_text()) == (turns, "mine")

        assert re.fullmatch(
            r"## You\n\nHello!\n\n## Assistant\n\n> .*\ntwo\nlines\ntyped\n.*", export.read_text(), re.S
        )
        export.write_text(edited := export.read_text() + "My own remark.")
        terminal.type(f"/save {export}\r")
        terminal.expect("holds other text")
        assert export.read_text() == edited

        terminal.type("/reset\r")
        terminal.expect("new conversation")
        assert contents() == []
        terminal.type(f"/load '{root}/k3-meta/chat/last.json'\r")
        terminal.expect("Loaded 4")
        assert contents() == turns
        terminal.type("/effort none\r")
        terminal.expect("now none.*prefills the whole")
        terminal.type("Hello!\r")
        assert "Thinking:" in first and "Thinking:" not in terminal.expect(CLOSING_LINE)
        terminal.type("exit\r")
        assert terminal.wait() == 0


def test_closing_the_terminal_in_a_prefill_keeps_the_message_and_the_work(tmp_path, root):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "A long question. " * 60}]))
    words = ("--model", support.MINI, "--max-new", 1, "--messages")
    with Terminal("chat.py", *words, tmp_path / "chat.json") as terminal:
        terminal.expect("Prefill")
        terminal.expect("layer [1-9]")
        for _ in range(2):  # from the kernel, and from the shell
            terminal.process.send_signal(signal.SIGHUP)
        assert terminal.wait() == 129
    assert (root / "k3-meta/chat/last.json").read_text().count("A long question.") == 60
    assert any(path.stat().st_size > 10**4 for path in root.glob("k3-state/*"))


def test_a_retry_that_writes_nothing_leaves_the_old_reply_in_the_copy(tmp_path, monkeypatch):
    for name in ("parse_request", "say_if_long"):
        monkeypatch.setattr(terminal_chat, name, lambda *arguments: None)
    stopped = SimpleNamespace(follow=lambda *arguments: None, closing_line=str, reply=Reply(None, None))
    monkeypatch.setattr(terminal_chat, "Display", lambda: stopped)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    model = SimpleNamespace(start_for=lambda work: None)
    chat = terminal_chat.TerminalChat(model, argparse.Namespace(), messages, tmp_path / "last.json")
    chat.asked = messages[:1]
    chat.handle("/retry")
    assert json.loads(chat.copy.read_text()) == messages


def test_ctrl_c_stops_the_reply_and_not_the_session(tmp_path):
    messages = [{"role": "user", "content": "A long question. " * 400}]
    (tmp_path / "chat.json").write_text(json.dumps(messages))
    with Terminal(
        "kimi_run.py", "--model", support.MINI, "--messages", tmp_path / "chat.json", "--max-new", 2
    ) as terminal:
        terminal.expect("Prefill")
        terminal.interrupt()
        terminal.expect(r"\[0 new tokens.*interrupted\]")
        terminal.type("/reset\r")
        terminal.expect("new conversation")
        terminal.type("Hi\r")
        terminal.expect(r"\[2 new tokens")
        terminal.type("@")
        terminal.expect("@")
        terminal.process.terminate()
        terminal.expect(r"\x1b\[\?2004l")  # the terminal is put back as it was
        assert terminal.wait() == 143
