"""Pictures in the chat prompt, with no engine: their markup, their order, and what takes their place."""

import contextlib
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from deltafin import memory
from deltafin.errors import InputError
from deltafin.install.source import open_weights
from deltafin.pictures import reader as reading
from deltafin.pictures.reader import MOST_PICTURES
from deltafin.protocol import body as bodies
from deltafin.protocol import messages, responses
from deltafin.protocol.body import Fields, parse_body, to_json
from deltafin.protocol.chat import read_chat
from deltafin.settings import Settings
from deltafin.text.chat import render_chat
from deltafin.text.conversation import Image
from deltafin.text.media import ImageProcessor
from deltafin.text.message_files import as_markdown
from deltafin.text.parts import picture_part, to_data_url
from deltafin.text.tokenizer import Tokenizer
from dialectkit import ODD_VALUES, mini_parser, places, replaced
from picture_requests import CASES, as_chat, as_messages, as_responses, image_part
from serving import user
from textkit import mini_tokenizer
from visionkit import MOONSHOT, copy_mini_vision, data_url, encoded, noise, picture_bytes

READERS = [
    (as_chat, read_chat),
    (as_responses, lambda body: responses.read_conversation(Fields(body))),
    (as_messages, lambda body: messages.read_conversation(Fields(body))),
]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    settings = Settings.from_env({"DELTAFIN_ROOT": str(folder / "root")})
    with contextlib.closing(open_weights(settings, copy_mini_vision(folder / "model"))) as weights:
        yield weights


@pytest.fixture(scope="module")
def processor(weights):
    return ImageProcessor(weights, Settings.from_env(MOONSHOT))


@pytest.fixture
def blind():
    with contextlib.closing(open_weights(Settings.from_env(), support.MINI)) as weights:
        yield ImageProcessor(weights, Settings.from_env(MOONSHOT))


def render(processor, request):
    return render_chat(mini_tokenizer(), read_chat(request), images=processor)


@pytest.mark.parametrize("name", CASES)
def test_every_dialect_gives_moonshots_ids_and_the_pictures_in_the_prompts_order(processor, name):
    expected = [processor.picture(Image(picture_bytes(file), "")) for file in CASES[name]["pictures"]]
    for write, read in READERS:
        prompt = render_chat(mini_tokenizer(), read(write(name)), images=processor)
        assert prompt.ids == CASES[name]["widened_ids"]
        assert [placed.picture for placed in prompt.pictures] == expected
        covered = [position for placed in prompt.pictures for position in range(placed.start, placed.end)]
        assert covered == [position for position, token in enumerate(prompt.ids) if token == processor.placeholder_id]


@support.needs_real
def test_the_markup_has_moonshots_ids_in_the_real_vocabulary(processor):
    lines = (support.VECTORS / "chat.jsonl").read_text(encoding="utf-8").rstrip("\n").split("\n")
    (case,) = (case for case in map(json.loads, lines) if "image_sizes" in case)
    case["request"]["messages"][0]["content"][1] = picture_part(encoded(noise(*case["image_sizes"][0])))
    prompt = render_chat(Tokenizer.load(support.REAL), read_chat(case["request"]), images=processor)
    (placed,) = prompt.pictures
    assert [*prompt.ids[: placed.start], 163605, *prompt.ids[placed.end :]] == case["ids"]


def test_no_text_becomes_a_placeholder(processor):
    text = {"type": "text", "text": "<|media_begin|><|media_pad|><|kimi_image_placeholder|>"}
    prompt = render(processor, {"messages": user([text, image_part(data_url("dot.png")), text])})
    assert prompt.ids.count(processor.placeholder_id) == prompt.ids.count(mini_tokenizer().media_begin) == 1


def test_a_picture_is_shrunk_further_for_low_detail_and_each_shrinking_is_told_once(weights):
    said = []
    processor, url = (
        ImageProcessor(weights, Settings.from_env({"K3_IMAGE_TOKENS": "8"}), said.append),
        data_url("exact.png"),
    )
    low = {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url, "detail": "low"}]}]}
    for _ in range(2):
        plain, small = render(processor, {"messages": user([image_part(url), image_part(url, detail="low")])}).pictures
    assert small.picture.tokens < plain.picture.tokens <= 8
    assert render_chat(mini_tokenizer(), READERS[1][1](low), images=processor).pictures[0].picture == small.picture
    assert len(said) == 2 and "messages[0].content[0]" in said[0] and "K3_IMAGE_TOKENS=8" in said[0]


def test_too_many_pictures_are_refused_before_any_is_decoded(processor):
    with pytest.raises(InputError, match=f"more than {MOST_PICTURES} pictures") as refusal:
        render(processor, {"messages": user([image_part("data:image/png;base64,AAAA")] * (MOST_PICTURES + 1))})
    assert refusal.value.field == f"messages[0].content[{MOST_PICTURES}]"


def test_a_model_with_no_tower_refuses_a_users_picture_and_shows_a_note_for_a_tools(blind):
    with pytest.raises(InputError) as refusal:
        render(blind, as_chat("one"))
    assert refusal.value.field == "messages[0].content[1]" and blind.problem in str(refusal.value)
    earlier = {"messages": [*as_chat("one")["messages"], *user("Go on.")]}
    assert render(blind, earlier) == render(None, earlier) and not render(blind, earlier).pictures
    prompt = render(blind, as_chat("tool"))
    assert mini_tokenizer().decode(prompt.ids).count("[The tool returned an image") == 2 and not prompt.pictures


def with_result(url, *later):
    request = as_chat("tool", lambda name: url if name.endswith("dot.png") else data_url(name))
    results = [place for place, message in enumerate(request["messages"]) if message["role"] == "tool"]
    return request | {"messages": [*request["messages"][: results[-1] + 1], *later]}


@pytest.mark.parametrize(
    ("url", "told"),
    [
        (to_data_url(picture_bytes("odd.png")[:-40]), "is damaged"),
        (to_data_url(b"<svg/>"), "is not a PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP picture, but an SVG drawing"),
        ("data:image/png;base64,%%%", "is not valid base64"),
    ],
    ids=["cut", "svg", "not base64"],
)
def test_a_tools_bad_picture_is_refused_while_it_is_the_newest_and_is_then_a_note(processor, blind, capsys, url, told):
    with pytest.raises(InputError, match=rf"`messages\[2\].content\[0\]` {told}.*add a message"):
        render(processor, with_result(url))
    turns = [*user("Go on."), {"role": "assistant", "content": "Yes."}, *user("So?")]
    first, second = render(processor, with_result(url, turns[0])), render(processor, with_result(url, *turns))
    assert f"cannot read: it {told}.]" in mini_tokenizer().decode(first.ids) and len(first.pictures) == 1
    assert second.ids[: first.branch_points[-1]] == first.ids[: first.branch_points[-1]]
    assert f"is replaced by a note: The image in `messages[2].content[0]` {told}" in capsys.readouterr().err
    assert render(blind, with_result(url)).ids == render(blind, with_result(data_url("dot.png"))).ids
    with pytest.raises(InputError, match=told):
        render(processor, {"messages": user([image_part(url)])})
    for message in (*user([image_part(url)]), {"role": "user", "images": [url]}):
        earlier = render(processor, {"messages": [message, turns[0]]})
        assert f"[Here stood an image, which this model cannot read: it {told}" in mini_tokenizer().decode(earlier.ids)


def test_a_passing_shortage_of_memory_never_becomes_a_note(weights, monkeypatch):
    monkeypatch.setattr(memory.Account, "take", lambda *given: False)
    with pytest.raises(InputError, match="other requests are using") as refusal:
        render(ImageProcessor(weights, Settings.from_env(MOONSHOT)), with_result(data_url("dot.png"), *user("Go on.")))
    assert refusal.value.code == memory.BUSY


def test_a_tools_pictures_count_only_where_they_are_read(processor, blind):
    request = with_result(data_url("dot.png"))
    request["messages"][-1]["content"] = [image_part(data_url("dot.png"))] * (MOST_PICTURES + 1)
    assert not render(blind, request).pictures
    with pytest.raises(InputError, match=f"more than {MOST_PICTURES} pictures"):
        render(processor, request)
    assert (
        len(render(processor, request | {"messages": [*request["messages"], *user("Go on.")]}).pictures)
        == MOST_PICTURES
    )


def test_without_pillow_a_picture_gets_the_command_that_installs_it(processor, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(InputError, match="pip install 'pillow>=.*pillow-heif"):
        render(processor, as_chat("one"))


@given(st.sampled_from(READERS), st.data())
def test_any_odd_value_in_a_request_with_pictures_is_read_or_refused(processor, reader, data):
    write, read = reader
    body = replaced(body := write("tool"), data.draw(st.sampled_from(places(body))), data.draw(ODD_VALUES))
    with contextlib.suppress(InputError):
        prompt = render_chat(mini_tokenizer(), read(body), images=processor)
        assert prompt.ids.count(processor.placeholder_id) == sum(placed.picture.tokens for placed in prompt.pictures)


def test_a_parsed_response_request_does_not_hold_its_pictures_files(processor):
    def parse(padding):
        body = as_responses("one", lambda _: to_data_url(picture_bytes("photo.jpg") + bytes(padding)))
        return responses.DIALECT.read(mini_parser().with_images(processor), Fields(body))

    parse(0)
    tracemalloc.start()
    try:
        parsed, held = parse(3_000_000), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert parsed.requests[0].pictures and held < 1_000_000


def test_only_a_picture_in_a_messages_parts_is_spared_the_limit_on_text(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_TEXT_BYTES", 2000)
    url = to_data_url(bytes(3000))
    block = {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}
    document = {"type": "document", "source": {"type": "content", "content": [block]}}
    result = {"messages": user([{"type": "tool_result", "content": [block, document]}]), "system": [block]}
    for body in (as_chat("tool", lambda _: url), as_responses("tool", lambda _: url), result, {"file": url}):
        assert parse_body(to_json(body)).values == body
    for arguments in ({"file": url}, {"url": url}, block, {"content": [image_part(url)]}):
        call = {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": arguments}]}
        for body in ({"messages": [call]}, {"tools": [{"name": "f", "input_schema": arguments}]}):
            with pytest.raises(InputError, match="beside its pictures"):
                parse_body(to_json(body))


def test_of_more_pictures_than_can_be_kept_the_first_are_not_decoded_again(weights, monkeypatch):
    monkeypatch.setattr(reading, "MOST_REMEMBERED", 3)
    processor = ImageProcessor(weights, Settings.from_env(MOONSHOT))
    for seeds in (range(5), range(5, 10)):  # the second conversation takes the place of the first
        request = {"messages": user([picture_part(encoded(noise(8, 8, seed=seed))) for seed in seeds])}
        first, second = render(processor, request).pictures, render(processor, request).pictures
        assert [a.picture is b.picture for a, b in zip(first, second, strict=True)] == [True] * 3 + [False] * 2


def test_markdown_marks_the_place_of_a_picture():
    assert as_markdown(as_chat("one")["messages"]) == "## You\n\nthe the river\n\n[a picture]\n\nWhat is this?\n"
