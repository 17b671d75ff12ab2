"""The hub client: addresses as people write them, credentials, proxies and retries."""

import contextlib
import hashlib
import io
import os
import socket
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import installing
import support
from deltafin.errors import DeltafinError
from deltafin.files import ignore
from deltafin.hub import client as client_module
from deltafin.hub.client import Client
from deltafin.hub.transport import RepoAddress, find_credentials
from deltafin.install.manifest import Manifest
from deltafin.install.remote import Remote, source_address
from installing import answer, hub, settings  # noqa: F401

# ruff: noqa: F811

SHARD = "model-00002-of-000012.safetensors"
CONTENT = (support.MINI / SHARD).read_bytes()
NEVER = threading.Event()
DEFAULT_PATH = "/moonshotai/Kimi-K3/resolve/c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721/"
TOKEN = "hf_notarealtoken0123"


def read(url, offset=100, length=5000, name=SHARD, **options):
    data = bytearray(length)
    with contextlib.closing(Client(RepoAddress.parse(url, "/"), **options)) as client:
        client.read(name, offset, memoryview(data), NEVER, ignore)
    return data


@pytest.mark.parametrize(
    ("variables", "url"),
    [
        ({}, f"https://huggingface.co{DEFAULT_PATH}"),
        ({"HF_ENDPOINT": "https://hub.example/api/"}, f"https://hub.example/api{DEFAULT_PATH}"),
        ({"K3_HF_HOST": "m.example:8443/", "HF_ENDPOINT": "https://x"}, f"https://m.example:8443{DEFAULT_PATH}"),
        ({"K3_HF_HOST": "HTTP://127.0.0.1:8080", "K3_HF_PATH": "/"}, "http://127.0.0.1:8080/"),
        ({"K3_HF_HOST": "http://m.example/a/b/resolve/main/"}, "http://m.example/a/b/resolve/main/"),
        ({"K3_HF_HOST": "me:secret@m.example", "K3_HF_PATH": "my models/k3"}, "https://m.example/my%20models/k3/"),
    ],
)
def test_sources_as_people_write_them(variables, url):
    assert str(source_address(settings(**variables), Manifest())) == url


@given(st.lists(st.sampled_from(["", "/", "//"]), min_size=3, max_size=3))
def test_slashes_make_no_difference(slashes):
    after_host, before, after = slashes
    address = RepoAddress.parse(f"http://m.example{after_host}", f"{before}org/k3/resolve/main{after}")
    assert address.url("config.json") == "http://m.example/org/k3/resolve/main/config.json"


@pytest.mark.parametrize(
    ("host", "path"),
    [("ftp://m", "/"), ("me:secret@m:port", "/"), ("http://", "/"), ("m x", "/"), ("m", "/a/../b"), ("m", "/a?b")],
)
def test_a_bad_address_is_refused_without_quoting_it(host, path):
    with pytest.raises(DeltafinError, match="K3_HF_(HOST|PATH) is not valid") as error:
        RepoAddress.parse(host, path)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_endpoint_alone_and_is_never_written(source, hub, root, tmp_path):
    (tmp_path / "hf-home").mkdir()
    (tmp_path / "hf-home" / "token").write_text(f"{TOKEN}\n" if source == "file" else "")
    (tmp_path / "netrc").write_text("default login me password netrc-secret")
    variables = {"K3_HF_HOST": "", "HF_ENDPOINT": hub.url, "NETRC": tmp_path / "netrc"}
    result = installing.setup_script("--meta-only", HF_TOKEN=TOKEN * (source == "variable"), **variables)
    sent = {(seen.server, seen.headers.get("Authorization")) for seen in hub.seen}
    assert sent == {("hub", f"Bearer {TOKEN}"), ("cdn", None)}
    written = b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file()).decode(errors="replace")
    assert not any(secret in written + result.stdout + result.stderr for secret in (TOKEN, "Signature="))


def test_a_mirror_gets_its_own_login_and_never_the_token(hub, root):
    assert find_credentials(RepoAddress.parse(hub.url, "/"), settings(HF_TOKEN=TOKEN)) is None
    hub.serve(installing.tiny())
    installing.install("stream", K3_HF_HOST=hub.url.replace("//", "//me:secret@"), HF_TOKEN=TOKEN)
    sent = {(seen.server, seen.headers.get("Authorization")) for seen in hub.seen}
    assert sent == {("hub", "Basic bWU6c2VjcmV0"), ("cdn", None)}
    assert "secret" not in (root / "k3-meta" / "manifest.json").read_text()


@pytest.fixture
def token_file(hub, tmp_path, monkeypatch):
    """The stand-in is the user's Hub, and like the real one it answers 401 to any request with a stale token."""
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    refuse = answer(401, {"X-Error-Message": f"Invalid credentials in Authorization header: {TOKEN}"})
    hub.fault = lambda request: "Authorization" in request.headers and refuse(request)
    return tmp_path / "token"


def pin_source(**variables):
    with Remote(settings(K3_HF_PATH="/org/k3/resolve/main/", **variables), Manifest()) as remote:
        remote.pin()
        return remote.describe(SHARD, NEVER).size


@pytest.mark.parametrize("source", ["file", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_a_stale_token_is_named_once_and_the_download_goes_on_without_it(source, hub, token_file, monkeypatch, capsys):
    token_file.write_text(f"{TOKEN}\n") if source == "file" else monkeypatch.setenv(source, TOKEN)
    assert pin_source() == len(CONTENT)
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"token in {token_file if source == 'file' else source} (401 Invalid credentials" in warning
    assert TOKEN not in warning and sum("Authorization" in seen.headers for seen in hub.seen) == 1


@pytest.mark.parametrize("content", [b"two words", b"\xff\xfeh\0f\0"])
def test_a_token_file_that_holds_no_token_is_named_and_passed_over(content, token_file, capsys):
    token_file.write_bytes(content)
    assert pin_source() == len(CONTENT) and f"the token in {token_file} " in capsys.readouterr().err


def test_no_token_is_sent_when_the_implicit_token_is_disabled(hub, token_file):
    token_file.write_text(TOKEN)
    pin_source(HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    assert not any("Authorization" in seen.headers for seen in hub.seen)


def test_the_hubs_reason_for_a_refusal_is_shown(hub):
    hub.fault = answer(403, {"X-Error-Message": "Access to this model is restricted in your region."})
    with pytest.raises(DeltafinError, match="403 Access to this model is restricted"):
        read(hub.url)


def test_proxies_are_honoured(hub, monkeypatch):
    hub.style = "mirror"
    with socket.create_server(("127.0.0.1", 0)) as unserved:
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", hub.url)
        assert read(url) == CONTENT[100:5100] and hub.seen[0].path == f"{url}/{SHARD}"
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert read(hub.url) == CONTENT[100:5100]


def test_a_refusal_shows_its_text_but_no_signature(hub, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_FAULTS", 4)
    hub.fault = lambda r: r.at_cdn and answer(403, {}, f"<b>Quota used</b>\x1b[2J {r.path}".encode())(r)
    with pytest.raises(DeltafinError, match="403 Quota used") as error:
        read(hub.url)
    assert not any(word in str(error.value) for word in ("Signature", "\x1b"))


@pytest.mark.parametrize(
    ("status", "code", "fix"), [(404, "", "K3_HF_PATH"), (401, "", "HF_TOKEN"), (403, "GatedRepo", "terms")]
)
def test_a_missing_or_gated_file_fails_at_once_with_its_fix(status, code, fix, hub):
    hub.fault = answer(status, {"X-Error-Code": code})
    with pytest.raises(DeltafinError, match=fix):
        read(hub.url)
    assert len(hub.seen) == 1


def test_a_server_that_never_answered_is_given_up_but_an_outage_is_waited_out(hub, monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_CONTACT_S", 0.1)
    hub.fault = installing.hang_up
    with pytest.raises(DeltafinError, match="cannot be reached"):
        read(hub.url)
    monkeypatch.setattr(client_module, "_MAX_PAUSE_S", 0.02)
    hub.fault = installing.every(1, installing.hang_up, most=5 * client_module.MAX_FAULTS)
    assert read(hub.url) == CONTENT[100:5100]


@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=300'}, {"Retry-After": "300"}])
def test_a_rate_limit_is_waited_for_as_long_as_it_says(header, hub):
    hub.fault = installing.every(1, answer(429, header), most=1)
    waits, data = [], memoryview(bytearray(5000))
    cancel = SimpleNamespace(wait=waits.append, is_set=lambda: False)  # records each pause in place of making it
    Client(RepoAddress.parse(hub.url, "/"), outage_s=0).read(SHARD, 100, data, cancel, ignore)
    assert data == CONTENT[100:5100] and 200 < max(waits) <= 300


def test_a_signed_url_is_renewed_before_it_expires(hub, monkeypatch):
    client, data = Client(RepoAddress.parse(hub.url, "/")), memoryview(bytearray(10))
    for life_s in (3600, 3600, 0):
        monkeypatch.setattr(client_module, "LINK_LIFE_S", life_s)
        client.read(SHARD, 0, data, NEVER, ignore)
    assert [seen.method for seen in hub.seen] == ["HEAD", "GET", "GET", "HEAD", "GET"]


def test_a_server_without_head_or_with_a_relative_redirect_works(hub):
    hub.fault = lambda request: request.command == "HEAD" and answer(405)(request)
    assert read(hub.url) == CONTENT[100:5100]
    hub.fault = lambda r: r.path == f"/{SHARD}" and answer(307, {"Location": f"/cache/{SHARD}"})(r)
    assert read(hub.url) == CONTENT[100:5100]


def test_a_cut_file_is_resumed_and_an_oversized_one_refused(hub):
    hub.fault = installing.every(1, installing.edit_body(lambda data: data[:100_000]))
    client, file = Client(RepoAddress.parse(hub.url, "/")), io.BytesIO()
    client.download(SHARD, file, len(CONTENT), NEVER, ignore)
    assert file.getvalue() == CONTENT and sum(hub.sent) == len(CONTENT)
    with pytest.raises(DeltafinError, match="far larger"):
        client.download(SHARD, io.BytesIO(), 1000, NEVER, ignore)


def test_a_range_beyond_4_gib(hub, tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        os.pwrite(file.fileno(), b"far away", 5 << 30)
    hub.serve(tmp_path)
    assert read(hub.url, (5 << 30) + 4, 4, "huge") == b"away"
    (tmp_path / "huge").unlink()


@pytest.mark.slow
def test_a_range_a_resumed_file_and_a_hash_from_the_real_hub(tmp_path):
    address = RepoAddress.parse("huggingface.co", "HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main")
    client, name = Client(address, outage_s=10), "model.safetensors"
    try:
        remote = client.describe(name, NEVER)
    except DeltafinError as error:
        pytest.skip(f"needs huggingface.co: {error}")
    start = bytearray(3_000_001)
    client.read(name, 0, memoryview(start), NEVER, ignore)
    received = []
    with open(tmp_path / name, "w+b") as file:
        file.write(start)
        client.download(name, file, remote.size, NEVER, received.append)
        file.seek(0)
        assert hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256
    assert sum(received) == remote.size - len(start)
    (tmp_path / name).unlink()
