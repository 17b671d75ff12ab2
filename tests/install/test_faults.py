"""Whatever the source does, an install ends with the right bytes and little fetched twice."""

import shutil

import pytest

import installing
import support
from deltafin.checkpoint.folder import FolderWeights
from deltafin.errors import DeltafinError
from deltafin.hub import transport
from deltafin.install.component import SetupOptions
from deltafin.install.maintenance import verify
from deltafin.install.setup import set_up
from installing import answer, edit_body, every, flip_in_transit, given_install, install, on_tiny
from support import slow

SHARD = "model-00003-of-000012.safetensors"  # of layer 2
TINY_SHARD = "model-00003-of-000007.safetensors"
ALL_BUT_2 = [1, 3]  # of the tiny checkpoint's layers with experts


def expire_all(request):
    request.hub.signatures.clear()


def sign_only_for_a_range(request):
    if request.command == "HEAD" and request.name.endswith(".safetensors"):
        request.headers["Range"] = "bytes=0-0"


def limit_resolves():
    limited = set()

    def fault(request):
        if not request.at_cdn and request.name == SHARD and not limited:
            limited.add(SHARD)
            return answer(429, {"RateLimit": '"resolvers";r=0;t=1'})(request)

    return fault


def wrong_range(request):
    request.headers.replace_header("Range", "bytes=1-9")


FAULTS = {
    "none": lambda: None,
    "expired URLs": lambda: every(30, expire_all),
    "URLs good for one range": lambda: sign_only_for_a_range,
    "rate limit on resolving": limit_resolves,
    "rate limit with no hint": lambda: every(40, answer(429)),
    "server errors": lambda: every(9, answer(503)),
    "dropped connections": lambda: every(9, installing.hang_up),
    "stalls": lambda: every(200, installing.stall(3)),
    "cut bodies": lambda: every(3, edit_body(lambda data: data[: len(data) // 2])),
    "wrong ranges": lambda: every(23, wrong_range),
    "Range ignored once": lambda: every(100, installing.ignore_range, most=1),
    "Range always ignored": lambda: installing.ignore_range,
}


USUAL = ("expired URLs", "server errors", "cut bodies", "Range always ignored")
VARIATIONS = [fault for fault in FAULTS if fault not in USUAL]


@pytest.mark.parametrize("fault", [slow(name) if name in VARIATIONS else name for name in FAULTS])
def test_install_ends_with_the_sources_bytes_through(fault, hub, root, monkeypatch):
    if fault == "stalls":
        monkeypatch.setattr(transport, "TIMEOUT_S", 1.5)
    source = installing.tiny() if fault in ("expired URLs", "server errors", "cut bodies") else support.MINI
    hub.serve(source)
    hub.fault = FAULTS[fault]()
    manifest = install().manifest
    # A refused 200 is closed unread, but this small a shard is written to the socket whole.
    unread = (support.MINI / SHARD).stat().st_size if fault == "Range ignored once" else 0
    assert sum(hub.sent) - unread < 1.1 * installing.model_bytes(source)
    assert all(record.parts_digest for record in manifest.shards.values())
    assert not (root / "k3-meta" / "whole-shards").exists()
    installing.assert_holds_checkpoint(source)


@pytest.mark.parametrize("style", ["mirror", "plain"])
def test_install_ends_with_the_sources_bytes_from_a_server_that_answers_directly(style, hub, capsys):
    hub.style = style
    hub.serve(source := installing.tiny())
    install()
    assert sum(hub.sent) < 1.1 * installing.model_bytes(source)
    assert ("gives no sha256" in capsys.readouterr().err) == (style == "plain")
    installing.assert_holds_checkpoint(source)


def test_streaming_from_a_server_without_ranges_is_refused(hub):
    hub.fault = installing.ignore_range
    with pytest.raises(DeltafinError, match="ignores Range"):
        install("stream")


def wrong_byte(part, folder):
    source = FolderWeights(folder)
    a_log = next(tensor for tensor in source.tensors(2) if tensor.spec.key.endswith("A_log"))
    places = {
        "expert": source.locate_expert(2, 10).offset,
        "spine": source.tensors(2)[5].offset,
        "padding": a_log.offset + a_log.nbytes,
        "header": 8,
    }
    return places[part]


@pytest.mark.parametrize("part", ["expert", "spine", slow("padding"), slow("header")])
def test_a_byte_that_arrives_wrong_is_found_and_repaired(part, hub, root):
    given_install("stream", layers=[1, *range(3, 9)])
    for path in [*root.glob("k3-resident/layer-02.*"), root / "k3-meta" / "shards" / f"{SHARD}.rest"]:
        path.unlink()
    hub.fault = flip_in_transit(SHARD, wrong_byte(part, support.MINI))
    assert install().manifest.repairs > 0 or part == "header"  # a wrong header does not even parse
    assert sum(hub.sent) < 2 * (support.MINI / SHARD).stat().st_size
    installing.assert_holds_checkpoint()
    findings = verify(installing.settings())
    assert (findings.problems, findings.shards_matched) == ([], 10)


@on_tiny
def test_a_source_that_keeps_sending_wrong_bytes_never_gives_text(hub):
    given_install("stream", layers=ALL_BUT_2)
    hub.fault = flip_in_transit(TINY_SHARD, wrong_byte("expert", installing.tiny()), times=99)
    with pytest.raises(DeltafinError, match=f"{TINY_SHARD} that does not match"):
        install()
    with pytest.raises(DeltafinError, match="does not match the source's sha256"):
        installing.weights()
    hub.fault = None
    install()
    installing.assert_holds_checkpoint()


@on_tiny
def test_a_wrong_cached_expert_is_caught_when_its_shard_is_completed(hub):
    given_install("stream", layers=ALL_BUT_2)
    hub.fault = flip_in_transit(TINY_SHARD, wrong_byte("expert", installing.tiny()))
    with installing.weights() as opened:
        installing.fetch_expert(opened, 2, 10)
        identity = opened.identity
    install()
    installing.assert_holds_checkpoint()
    with installing.weights() as opened:
        assert opened.identity != identity  # states computed with the wrong expert must not come back


@pytest.mark.parametrize("style", ["hub", slow("mirror"), "plain"])
def test_revisions_never_mix(style, hub, root, tmp_path):
    hub.style = style
    hub.serve(installing.tiny())
    install("stream")
    other = shutil.copytree(installing.tiny(), tmp_path / "other")
    for shard in other.glob("*.safetensors"):
        installing.flip_bit(shard)
    hub.serve(other)
    with pytest.raises(DeltafinError, match="revisions never mix"):
        install()
    with installing.weights() as opened, pytest.raises(DeltafinError, match="revisions never mix"):
        installing.fetch_expert(opened, 1, 0)
    assert installing.expert_files(root) == []


def test_a_branch_is_pinned_and_the_source_remembered(hub, monkeypatch):
    hub.serve(installing.tiny())
    assert install("stream", K3_HF_PATH="org/model/resolve/main").manifest.revision == hub.commit
    monkeypatch.delenv("K3_HF_HOST")
    monkeypatch.setattr("deltafin.install.remote.HUB", "http://127.0.0.1:1")
    hub.forget()
    install(layers=[1])
    assert {seen.path.rpartition("/")[0] for seen in hub.seen if seen.server == "hub"} == {
        f"/org/model/resolve/{hub.commit}"
    }


@on_tiny
def test_another_mirror_of_the_same_revision_can_finish_an_install(hub):
    given_install("stream", layers=ALL_BUT_2)
    other = installing.Hub(installing.tiny(), "plain")
    manifest = install(K3_HF_HOST=other.url).manifest
    other.close()
    assert manifest.host == other.url
    installing.assert_holds_checkpoint()


def test_names_from_a_mirror_cannot_leave_the_root(hub, root, tmp_path):
    evil = shutil.copytree(support.MINI, tmp_path / "source")
    index = evil / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SHARD, "../../../escaped.safetensors"))
    hub.serve(evil)
    support.assert_refused(installing.setup_script("--full", *installing.NO_FLOOR), "no plain file name")
    assert not list(tmp_path.rglob("escaped*"))


def test_a_size_that_the_header_contradicts_is_refused(hub, tmp_path):
    source = shutil.copytree(support.MINI, tmp_path / "source")
    with open(source / SHARD, "ab") as file:
        file.write(b"extra")
    hub.serve(source)
    with pytest.raises(DeltafinError, match=f"{SHARD} is too long"):
        install()
    hub.serve(support.MINI)  # a failed start pins nothing
    assert set_up(installing.settings(), SetupOptions(meta_only=True)).manifest.revision == hub.commit


def test_a_passing_refusal_does_not_cost_the_tokenizer(hub, root):
    hub.fault = lambda request: request.name == "tiktoken.model" and answer(403)(request)
    with pytest.raises(DeltafinError, match="tiktoken.model"):
        installing.install("stream")
    hub.fault = None
    set_up(installing.settings(), SetupOptions(meta_only=True))
    assert (root / "k3-meta" / "tiktoken.model").exists()
