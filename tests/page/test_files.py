"""Pictures and documents through the page's routes, on a real server."""

import base64
import io
import json

import pytest
import requests
from markdown_it import MarkdownIt
from PIL import ExifTags, Image

import support
from chatting import COLOUR, FRANCE, PARIS, PageServer, new_id, plain
from documentkit import DRAWING, pdf, words
from serving import assert_error
from visionkit import encoded, noise


def opened(data):
    return Image.open(io.BytesIO(data))


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP", "GIF", "HEIF"])
def test_a_browser_gets_only_a_jpeg_that_the_server_made(toy, format_name):
    data = plain("red", format_name, (96, 64)) + b"<script>after the end</script>" * (format_name in ("PNG", "JPEG"))
    response = toy.call("GET", f"files/{toy.upload(data, 'page.html')}")
    assert (response.headers["content-type"], response.headers["x-content-type-options"]) == ("image/jpeg", "nosniff")
    preview = opened(response.content)
    assert (preview.format, preview.size) == ("JPEG", (96, 64)) and b"script" not in response.content
    assert preview.getpixel((95, 63)) == pytest.approx((255, 0, 0), abs=6)


def test_a_photo_is_previewed_small_and_upright_without_its_tags(toy):
    tags = Image.Exif()
    tags.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "somebody"})
    photo = encoded(Image.new("RGB", (2000, 1500)), "JPEG", exif=tags)
    preview = opened(toy.call("GET", f"files/{toy.upload(photo)}").content)
    assert preview.width < preview.height < 800 and not preview.getexif()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (base64.b64encode(b"<svg/>").decode(), "is not a PNG"),
        (base64.b64encode(plain("red")[:90]).decode(), "is damaged"),
        ("", "is empty"),
        ("not base64!", "is not valid base64"),
    ],
    ids=["svg", "cut", "empty", "text"],
)
def test_a_bad_file_is_refused_by_its_name_and_is_not_stored(toy, data, cause):
    picture = new_id()
    refusal = toy.call("POST", "files", {"id": picture, "name": "my\ncat.png", "file": data})
    assert_error(refusal, 400, f"my cat.png {cause}", param="file")
    assert_error(toy.call("POST", "turns", {"id": new_id(), "files": [picture]}), 404, "add it again")
    assert toy.do("sync")["conversations"] == []


def test_the_estimate_counts_new_and_earlier_pictures_as_the_engine_does(toy):
    def prompt_tokens():
        newest = requests.get(f"{toy.url}/v1/responses", headers={"x-api-key": toy.key}).json()["data"][0]
        return newest["usage"]["input_tokens"]

    picture = toy.upload(plain("red"), "red.png")
    estimate, without = (toy.do("estimate", text=COLOUR, files=each) for each in ([picture], []))
    first = toy.send(COLOUR, files=[picture])
    turn = toy.last_turn(first)
    (shown,) = turn["files"]
    assert turn["content"] == "It is red." and estimate["files"] == [shown]
    assert shown["shrunk"] == {"width": 16, "height": 12, "limit": "the model's limits"}
    assert estimate["new_tokens"] == prompt_tokens() == without["new_tokens"] + shown["tokens"]

    everything = toy.do("estimate", conversation=first, parent=first, text=FRANCE, settings={"effort": "high"})
    toy.send(FRANCE, first, first, effort="high")
    assert toy.last_turn(first)["content"] == PARIS and everything["new_tokens"] == prompt_tokens()


def test_both_exports_hold_the_pictures_and_the_command_line_sees_the_same(toy, tmp_path):
    photo = plain("green", "HEIF", (96, 64))
    first = toy.send("", files=[toy.upload(photo, "lawn.heic")])
    assert toy.last_turn(first)["content"] == "It is green." and toy.thread(first)["title"] == "lawn.heic"
    asked, _ = toy.call("GET", f"conversations/{first}/export.json").json()
    assert [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in asked["content"]] == [photo]
    (tmp_path / "chat.json").write_text(json.dumps([asked]))
    run = support.run_script("kimi_run.py", "--demo", "--messages", tmp_path / "chat.json", "--json")
    assert json.loads(run.stdout)["text"] == "It is green."

    blocks = MarkdownIt().parse(toy.call("GET", f"conversations/{first}/export.md").text)
    (address,) = [token.attrs["src"] for block in blocks for token in block.children or () if token.type == "image"]
    assert opened(base64.b64decode(address.removeprefix("data:image/jpeg;base64,"))).size == (96, 64)


def test_a_picture_lasts_as_long_as_a_message_has_it_and_is_never_polled(toy):
    data = encoded(noise(200, 200))
    sent, unsent = toy.upload(data), toy.upload(data)
    first, other = (toy.send(COLOUR, files=[sent], effort="none") for _ in range(2))
    toy.last_turn(other)
    assert len(toy.call("POST", "sync", {"open": first}).content) < 3000
    for path in (f"files/{sent}", f"files/{unsent}", f"conversations/{first}"):
        assert toy.call("DELETE", path).ok
    assert [toy.call("GET", f"files/{each}").status_code for each in (sent, unsent)] == [200, 404]
    assert toy.call("DELETE", f"conversations/{other}").ok
    traces = data[3000:3060], base64.b64encode(data[3000:3060])
    for file in (toy.folder / "root" / "k3-answers").iterdir():
        assert not any(trace in file.read_bytes() for trace in traces)


@pytest.mark.slow
def test_a_picture_and_its_answer_outlive_a_killed_server(tmp_path):
    with PageServer(tmp_path, "--demo", loading=True) as server:
        sent, unsent = server.upload(plain("blue")), server.upload(plain("yellow"))
        server.release()
        server.ready().hold_the_tower()
        first = server.send(COLOUR, files=[sent])
        server.last_turn(first, lambda turn: server.thread(first)["progress"].get("phase") == "picture")
    server.release()
    with PageServer(tmp_path, "--demo") as server:
        assert server.ready().last_turn(first)["content"] == "It is blue."
        server.send(COLOUR, first, first, [unsent])
        assert server.last_turn(first)["content"] == "It is yellow."


@pytest.mark.slow
def test_a_model_with_no_tower_refuses_a_picture_and_says_what_is_lossy(tmp_path):
    with PageServer(tmp_path, "--model", support.MINI, env={"K3_EXPERTS": "2"}) as server:
        body = {"id": new_id(), "file": base64.b64encode(plain("red")).decode()}
        assert_error(server.ready().call("POST", "files", body), 400, "no vision tower", param="file")
        assert server.do("sync")["model"]["setup"].endswith("lossy: 2 of 4 experts a token (K3_EXPERTS)")


def test_a_document_is_counted_before_it_is_sent_exported_whole_and_deleted_with_its_conversation(toy):
    secret = b"Notes on my-very-own-secret"
    files = [toy.upload(pdf(words("Titan"), DRAWING), "paper.pdf"), toy.upload(secret, "notes.txt")]
    about = [toy.call("GET", f"files/{file}/about").json() for file in files]
    assert [each["document"]["pages"] for each in about] == [2, None]
    assert about[0]["document"]["pictures"] == 1 and "paper.pdf" in about[0]["document"]["notice"]
    estimate = toy.do("estimate", text=FRANCE, files=files)
    toy.hold_after(0)
    first = toy.send(FRANCE, files=files)
    toy.do(f"turns/{first}/stop")
    assert toy.last_turn(first)["files"] == estimate["files"] == about
    exported = toy.call("GET", f"conversations/{first}/export.json").json()
    assert base64.b64decode(exported[0]["content"][1]["file"]["file_data"].partition(",")[2]) == secret
    body = {"messages": exported, "reasoning_effort": "low"}
    assert toy.post("/tokenize", body, **{"x-api-key": toy.key}).json()["count"] == estimate["new_tokens"]
    assert "notes.txt" in toy.call("GET", f"conversations/{first}/export.md").text
    assert toy.call("DELETE", f"conversations/{first}").ok
    for file in (toy.folder / "root" / "k3-answers").iterdir():
        assert not any(trace in file.read_bytes() for trace in (secret, base64.b64encode(secret), b"notes.txt"))
