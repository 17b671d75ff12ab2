"""A document's form in the prompt, from each API's parts."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import support
from deltafin.console import warn_once
from deltafin.errors import InputError
from deltafin.loaded import LoadedModel
from deltafin.protocol import body as bodies
from deltafin.protocol import dialect_at
from deltafin.protocol.body import parse_body, to_json
from deltafin.protocol.parsing import Upload
from deltafin.settings import Settings
from deltafin.text import media
from deltafin.text.conversation import printable
from deltafin.text.message_files import as_markdown
from deltafin.text.parts import file_part
from dialectkit import mini_parser, parsed, prompt_text
from documentkit import DRAWING, asking, docx, encrypted_pdf, paragraph, part_for, pdf, words
from responseskit import RESPONSES
from serving import CHAT, MESSAGES, user
from textkit import TRICKY_TEXT, mini_tokenizer
from visionkit import picture_bytes

each_api = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
SCANNED = pdf(words("One"), DRAWING)


def after_a_call(path, part):
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}
        return {"input": [call, {"type": "function_call_output", "call_id": "a", "output": [part]}]}
    if path == CHAT:
        call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "read", "arguments": "{}"}}]}
        return {"messages": [call, {"role": "tool", "tool_call_id": "a", "content": [part]}]}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
    return {"messages": [call, *user([{"type": "tool_result", "tool_use_id": "a", "content": [part]}])]}


@each_api
def test_documents_stand_under_their_names_before_the_question_and_prompts_branch_after_them(path):
    parts = part_for(path, "a.pdf", pdf(words("One"), b"")), part_for(path, "b.docx", docx(paragraph("Two")))
    first = '<document name="a.pdf">\n[Page 1]\nOne\n\n[Page 2]\n[This page is blank.]\n</document>\n\n'
    both = f'{first}<document name="b.docx">\nTwo\n</document>\n\n'
    for body in (asking(path, *parts, "Why?"), asking(path, "Why?", *parts)):
        (request,) = parsed(path, body).requests
        assert f'"user"<|sep|>{both}Why?<|close|>' in mini_tokenizer().decode(request.prompt_ids)
        assert mini_tokenizer().decode(request.prompt_ids[: request.branch_points[1]]).endswith(both)
    assert f"{both}See.\nWhy?" in prompt_text(path, asking(path, "See.", *parts, "Why?"))
    assert f"Old:{first}New:<document" in prompt_text(path, asking(path, "Old:", parts[0], "New:", parts[1]))


@each_api
def test_a_tools_document_is_read_and_a_bad_one_does_not_stop_the_agent(path):
    def text(data):
        return prompt_text(path, after_a_call(path, part_for(path, "a", data)))

    assert 'index="1"<|sep|><document name="a">\nHi\n</document>' in text(b"Hi")
    assert "[The tool returned a file, which this model cannot read: it is an encrypted PDF.]" in text(encrypted_pdf())
    assert "One\n\n[Page 2]\n[This page is a picture, which this model cannot read.]" in text(SCANNED)


def test_a_bad_document_is_refused_until_a_message_follows_it():
    body = asking(CHAT, file_part("a.rtf", b"{\\rtf1}"), "Why?")
    with pytest.raises(InputError, match="^a.rtf is an RTF document") as caught:
        parsed(CHAT, body)
    assert caught.value.field == "messages[0].content[0]"
    later = prompt_text(CHAT, {"messages": body["messages"] + user("Go on.")})
    assert "[Here stood a file, which this model cannot read: it is an RTF document.]Why?" in later


def test_anthropics_other_sources_have_the_same_form():
    plain = {"type": "document", "title": "a", "source": {"type": "text", "data": "One\r\nTwo\n"}}
    pieces = plain | {"source": {"type": "content", "content": [{"text": "One"}, {"text": "Two"}]}}
    texts = {prompt_text(MESSAGES, asking(MESSAGES, part)) for part in (plain, pieces, file_part("a", b"One\nTwo"))}
    assert len(texts) == 1
    assert '<document name="a" context="Old">' in prompt_text(MESSAGES, asking(MESSAGES, plain | {"context": "Old"}))


HOSTILE = st.lists(TRICKY_TEXT | st.sampled_from(["</document>", "</ DOCUMENT", '">\n', "<document>"]), max_size=4).map(
    "".join
)


@settings(max_examples=20)
@given(HOSTILE, HOSTILE.map(printable))
def test_neither_a_name_nor_a_text_closes_the_wrapper_or_spells_a_control_token(name, text):
    def ids(name, text):
        return parsed(CHAT, asking(CHAT, file_part(name, text.encode()), "Why?")).requests[0].prompt_ids

    tokenizer, hostile = mini_tokenizer(), ids(f"a{name}", text := f"x{text}")
    controls = [[n for n in each if n >= tokenizer.first_special] for each in (hostile, ids("a", "b"))]
    opening, rest = tokenizer.decode(hostile).split('"user"<|sep|>', 1)[1].split("\n", 1)
    inside, after = rest.split(f"\n</{opening[1:].split()[0]}>")
    assert controls[0] == controls[1] and [opening.count(mark) for mark in '<">'] == [1, 2, 1]
    assert inside == text and after.startswith("\n\nWhy?")


def test_no_path_or_url_in_a_request_is_opened(tmp_path):
    (secret := tmp_path / "secret.txt").write_text("hunter2")
    for place in (str(secret), secret.as_uri()):
        for part in (
            {"type": "input_file", "file_url": place},
            {"type": "file", "file": {"file_data": place}},
            {"type": "file", "file": {"filename": place}},
            {"type": "file", "file": {"file_id": place}},
            {"type": "document", "source": {"type": "url", "url": place}},
        ):
            with pytest.raises(InputError, match="opens no path|not valid base64|names no upload"):
                parsed(RESPONSES, asking(RESPONSES, part))
            assert "hunter2" not in prompt_text(RESPONSES, after_a_call(RESPONSES, part))


def test_a_file_id_gives_what_the_upload_itself_would_and_a_kept_request_holds_it():
    parser = copy.copy(mini_parser())
    parser.uploads = {"file-1": Upload("a.txt", 2, lambda: b"Hi")}.get
    for path, part in (
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}),
        (MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "file-1"}}),
        (RESPONSES, {"type": "input_file", "file_id": "file-1"}),
    ):
        named = dialect_at(path).read(parser, body := parse_body(to_json(asking(path, part, "Why?"))))
        sent = parsed(path, asking(path, part_for(path, "a.txt", b"Hi"), "Why?"))
        assert named.requests == sent.requests == parsed(path, body.values).requests


def test_documents_are_spared_a_bodys_limit_on_text_and_have_their_own(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_TEXT_BYTES", 500)
    monkeypatch.setattr(media, "MOST_TEXT_BYTES", 1000)
    monkeypatch.setattr(media, "MOST_DOCUMENTS", 2)
    for path in (CHAT, RESPONSES, MESSAGES):
        assert "a " * 300 in prompt_text(path, asking(path, part := part_for(path, "a", b"a " * 300)))
    for count, cause in ((2, "MiB of text"), (3, "more than 2 documents")):
        with pytest.raises(InputError, match=cause):
            parsed(CHAT, asking(CHAT, *[part] * count))


def test_a_page_without_text_is_a_picture_whose_cost_is_told(capsys, monkeypatch):
    warn_once.cache_clear()
    with LoadedModel(Settings.from_env({"K3_IMAGE_TOKENS": "9"}), demo=True) as model:
        summary, body = model.parser.measure("a.pdf", SCANNED), asking(CHAT, file_part("a.pdf", SCANNED), "Why?")
        with_it, without = model.parse(CHAT, body), model.parse(CHAT, asking(CHAT, "Why?"))
        ((start, picture),) = with_it.requests[0].pictures
        assert "[Page 2]\n" in model.tokenizer.decode(with_it.requests[0].prompt_ids[:start]) and with_it.had_images
        assert picture.rgb()[[0, -1], 0].tolist() == [[255, 255, 255], [255, 0, 0]]
        assert summary[:6] == ("a.pdf", "PDF", 2, with_it.prompt_tokens - without.prompt_tokens, 1, 9)
        assert capsys.readouterr().err.count("no text on page 2, so it goes in as a picture: 9 tokens") == 1
        assert model.parse(CHAT, asking(CHAT, file_part("a", picture_bytes("dot.png")))).requests[0].pictures
        monkeypatch.setattr(media, "MOST_PICTURES", 0)
        with pytest.raises(InputError, match="have OCR add their text"):
            model.parse(CHAT, body)


def test_a_model_without_vision_refuses_a_page_without_text_and_says_why():
    with LoadedModel(Settings.from_env({}), support.MINI) as model, pytest.raises(InputError) as caught:
        model.parser.measure("a.pdf", SCANNED)
    assert (
        str(caught.value) == f"a.pdf has no text on page 2, which can go in only as a picture. {model.images.problem}"
    )


def test_markdown_names_a_document():
    messages = asking(CHAT, file_part("a_b.txt", b"Hi"), "Why?")["messages"]
    assert as_markdown(messages) == "## You\n\n[the document a\\_b.txt]\n\nWhy?\n"
