"""Shares of the experts and installs for workers: what is dealt to whom, and that each is an install like any other."""

import contextlib
import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import installing
import support
from checkpoints import tiny_config
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.releases import k3_config
from deltafin.errors import DeltafinError
from deltafin.install.component import SetupOptions
from deltafin.install.maintenance import read_status, remove, verify
from deltafin.install.setup import preview
from deltafin.install.shares import WHOLE, Share
from deltafin.install.source import open_experts
from installing import NO_FLOOR, expert_files, given_install, install, on_tiny, settings, setup_script

K3 = ModelConfig.parse(k3_config())
TINY = ModelConfig.parse(tiny_config())
WORKERS = {"K3_WORKERS": "127.0.0.1:1"}  # only opening the weights is tested here, so nothing connects to it


def dealt(text, config=TINY):
    return {(layer, expert) for layer in config.moe_layers for expert in Share.parse(text).experts(config, layer)}


def held(**variables):
    with contextlib.closing(open_experts(settings(**variables))) as opened:
        return {(layer, expert) for layer in opened.config.moe_layers for expert in opened.held_experts(layer)}


def expert_ranges(experts):
    source = FolderWeights(installing.tiny())
    spans = [source.locate_expert(*each) for each in experts]
    return sorted((span.path.name, f"bytes={span.offset}-{span.offset + span.length - 1}") for span in spans)


def test_experts_are_dealt_by_the_documented_rule():
    row = sorted(range(896), key=lambda expert: hashlib.sha256(f"17:{expert}".encode()).hexdigest())
    assert Share.parse("2/3").experts(K3, 17) == set(row[299:598])


@given(st.integers(1, 12), st.integers(1, 92))
def test_shares_are_even_cover_a_layer_once_and_can_be_halved(count, layer):
    shares = [Share.parse(f"{number}/{count}").experts(K3, layer) for number in range(1, count + 1)]
    assert sorted(expert for share in shares for expert in share) == list(range(896))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert Share.parse(f"1,2/{2 * count}").experts(K3, layer) == shares[0]


def test_a_share_is_spread_over_its_machines_drives():
    on_first_drive = [expert % 2 for _, expert in dealt("1/2", K3)]
    assert 0.48 < sum(on_first_drive) / len(on_first_drive) < 0.52


@given(st.text("0123456789,/ -", max_size=9))
def test_any_text_is_a_share_that_reads_back_or_a_refusal(text):
    with contextlib.suppress(DeltafinError):
        share = Share.parse(text)
        assert Share.parse(str(share)) == share and 1 <= min(share.numbers) <= max(share.numbers) <= share.of


@on_tiny
def test_a_worker_gets_its_share_and_no_spine_and_later_commands_remember_that(hub, root):
    arguments = "--share", "2/3", "--worker", *NO_FLOOR
    planned = len(dealt("2/3")) * FolderWeights(installing.tiny()).locate_expert(1, 0).length
    assert f"({planned:,} bytes)" in setup_script("--dry-run", *arguments).stdout and not root.exists()
    result = setup_script(*arguments)
    assert all(words in result.stdout for words in ("full worker, complete", "2/3, 12 of its 12", "--listen"))
    assert held() == dealt("2/3") and not (root / "k3-resident").exists()
    assert json.loads((root / "k3-meta" / "manifest.json").read_text())["version"] == 2
    hub.forget()
    assert "complete" in support.run_script("fetch_experts_all.py").stdout and install(None).manifest.worker
    assert hub.seen == []
    findings = verify(settings())
    assert findings.problems == [] and "could not be checked against the source" in findings.summary()
    with pytest.raises(DeltafinError, match="a worker's, and has no spine.*--no-worker"):
        installing.weights()


@on_tiny
def test_a_share_is_repaired_like_any_install(hub, root):
    given_install(share="1/4", worker=True)
    damaged, deleted = expert_files(root)[:2]
    installing.flip_bit(damaged)
    deleted.unlink()
    assert len(verify(settings()).problems) == 2
    hub.forget()
    install(None)
    assert len(hub.ranges()) == 2 and verify(settings()).problems == [] and held() == dealt("1/4")


@on_tiny
def test_a_killed_share_goes_on_as_that_share_with_no_flags(root):
    assert list(installing.killed_runs([8], "setup_k3.py", "--share", "1/2", "--worker", *NO_FLOOR)) == [8]
    install(None)
    assert held() == dealt("1/2") and not (root / "k3-resident").exists()


@on_tiny
def test_a_share_is_remembered_even_if_the_first_request_fails(hub):
    hub.fault = installing.answer(403)
    with pytest.raises(DeltafinError, match="403"):
        install(None, share="1/2", worker=True)
    hub.fault = None
    lines = preview(settings(), SetupOptions()).lines()
    assert lines[:2] == ["Mode: full, for a worker (no spine)", "Share: 1/2 of the experts"]


@on_tiny
def test_changing_the_share_fetches_only_what_is_missing_and_deletes_only_when_asked(hub):
    given_install(share="1/2", worker=True)
    hub.forget()
    install(None, share="2/3")
    assert sorted(hub.ranges()) == expert_ranges(dealt("2/3") - dealt("1/2"))
    assert held() == dealt("1/2") | dealt("2/3") and "--remove other-experts" in setup_script("--status").stdout
    assert "Freed" in setup_script("--remove", "other-experts").stdout and held() == dealt("2/3")
    assert install(None, share="1/1", worker=False).manifest.share == WHOLE
    assert verify(settings()).summary().startswith("All is well")
    installing.assert_holds_checkpoint()


@on_tiny
def test_a_share_that_does_not_fit_is_refused_and_not_recorded():
    given_install(share="1/4", worker=True)
    support.assert_refused(setup_script("--share", "1/2", "--min-free-gb", "1e9"), "share 1/2", "smaller share")
    assert str(read_status(settings()).share) == "1/4" and preview(settings(), SetupOptions()).download_bytes == 0


@on_tiny
def test_a_whole_install_becomes_a_worker_and_loses_its_spine_only_when_asked(hub, root):
    given_install(spines=["int8"])
    for part in ("spine", "other-experts"):
        with pytest.raises(DeltafinError, match="first"):
            remove(settings(), part)
    install(None, share="1/2", worker=True)
    installing.assert_holds_checkpoint()
    assert remove(settings(), "spine") > 0 and not list(root.glob("k3-resident*/*"))
    install(None)
    assert hub.seen == [] and verify(settings()).problems == []


@on_tiny
def test_a_head_with_a_share_needs_workers_or_leave_to_download(hub):
    given_install(share="1/2")
    layer, other = min(dealt("2/2"))
    with pytest.raises(DeltafinError, match="only share 1/2.*K3_WORKERS.*--stream"):
        installing.weights()
    hub.forget()
    with installing.weights(**WORKERS) as opened:
        assert not opened.may_download and opened.locate_expert(layer, other) is None and opened.notices() == []
        with pytest.raises(DeltafinError, match="not in share 1/2"):
            installing.fetch_expert(opened, layer, other)
    assert hub.seen == []
    install("stream")
    with installing.weights() as opened:
        assert opened.may_download and "--share 1/1" in opened.notices()[-1]
        assert installing.fetch_expert(opened, layer, other)
    with installing.weights(HF_HUB_OFFLINE=1) as opened:
        assert not opened.may_download


@on_tiny
def test_a_streaming_share_keeps_its_own_experts_and_only_caches_the_others(root):
    given_install("stream")
    with installing.weights() as opened:
        installing.fetch_expert(opened, *min(dealt("1/2")))
        installing.fetch_expert(opened, *min(dealt("2/2")))
    install("stream", share="1/2")
    expert_files(root)[-1].unlink()
    assert "streaming, complete" in support.run_script("fetch_experts_all.py", *NO_FLOOR).stdout
    assert sorted(path.suffix for path in expert_files(root)) == [".bin"] * len(dealt("1/2")) + [".cached"]


@on_tiny
def test_a_streaming_share_is_finished_by_plain_setup_and_streams_until_it_is_whole(root):
    given_install("stream")
    install("stream", share="1/3")
    expert_files(root)[-1].unlink()
    assert install(None).manifest.mode == "stream" and held() == dealt("1/3")
    assert install(None, share="2/3").manifest.mode == "stream" and held() == dealt("1,2/3")
    assert install(None, share="1/1").manifest.mode == "full" and held() == dealt("1/1")


@on_tiny
@pytest.mark.parametrize("worker", [False, True])
def test_removing_experts_does_not_make_a_share_stream(worker):
    given_install(share="1/2", worker=worker or None)
    said = setup_script("--remove", "experts:1-2").stderr
    assert "downloaded again by" in said and held() < dealt("1/2") and read_status(settings()).mode == "full"
    assert install(None).manifest.mode == "full" and held() == dealt("1/2")
