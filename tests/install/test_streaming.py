"""Experts fetched on demand, and the cache that keeps them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import installing
import support
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import Cancelled, DeltafinError
from deltafin.install import filesystem
from deltafin.install.expert_files import LOW_DISK_BYTES
from deltafin.install.source import open_weights
from deltafin.settings import Settings
from deltafin_bench.generation import Tokens
from installing import expert_files, fetch_expert, given_install, install, weights

EXPERT_BYTES = 9792


def cap(experts):
    return {"K3_CACHE_GB": f"{(experts + 0.5) * EXPERT_BYTES / 1e9:.9f}"}


def cached(root):
    return [int(path.name[:3]) for path in expert_files(root) if path.suffix == ".cached"]


def test_a_missing_expert_costs_one_range_request_once(hub, root):
    given_install("stream")
    with weights() as opened:
        identity = opened.identity
    hub.forget()
    installing.assert_golden()
    assert hub.sent == [EXPERT_BYTES] * len(expert_files(root)) and len(hub.sent) > 100
    hub.forget()
    installing.assert_golden()
    assert hub.seen == []
    with weights() as opened:
        assert opened.identity == identity


def test_a_layers_experts_are_fetched_in_parallel(hub):
    given_install("stream", layers=range(1, 7))
    together = threading.Barrier(4, timeout=60)
    first_four = threading.Semaphore(4)
    hub.fault = lambda request: request.wants_weights and first_four.acquire(False) and together.wait() < 0
    installing.assert_golden()
    assert not together.broken


def test_start_up_says_what_is_local_and_what_a_prefill_will_download():
    given_install("stream")
    install(None, layers=[1, 2])
    with weights() as opened:
        (notice,) = opened.notices()
        assert all(words in notice for words in ("48 of 192", "1.4 MB", "fetch_experts_all.py"))
        assert "235.0 kB" in opened.download_notice(1) and "1.4 MB" in opened.download_notice(500)
    given_install()
    with weights() as opened:
        assert opened.notices() == [] and opened.download_notice(500) is None


@pytest.mark.parametrize("edit", [lambda data: data[:-1], lambda data: data + b"!"])
def test_a_body_of_the_wrong_length_is_never_cached(edit, hub, root, monkeypatch):
    monkeypatch.setattr("deltafin.hub.client._MAX_PAUSE_S", 0.01)
    given_install("stream")

    def wrong_length(request):
        if request.wants_weights:
            claim = f"bytes {request.headers['Range'][6:]}/*"
            return installing.answer(206, {"Content-Range": claim}, edit(bytes(EXPERT_BYTES)))(request)

    hub.fault = wrong_length
    with weights() as opened, pytest.raises(DeltafinError, match="wrong length"):
        fetch_expert(opened, 1, 0)
    assert expert_files(root) == []


def test_the_least_recently_used_is_evicted_and_never_what_was_fetched_on_purpose(root):
    given_install("stream")
    install(None, layers=[8])
    with weights(**cap(3)) as opened:
        for expert in (0, 1, 2):
            fetch_expert(opened, 1, expert)
        opened.locate_expert(1, 0)
        fetch_expert(opened, 1, 3)
        assert cached(root) == [0, 2, 3]
        time.sleep(0.02)
        opened.locate_expert(1, 2)
    with weights(**cap(1)):
        assert cached(root) == [2]
    assert len(expert_files(root)) == 1 + 24


@pytest.mark.parametrize("experts", [0, 5])
def test_generation_works_with_little_or_no_room_to_cache(experts, root):
    given_install("stream", layers=range(1, 7))
    installing.assert_golden(**cap(experts))
    assert len(cached(root)) == experts


def test_a_nearly_full_disk_evicts_like_a_cap(root, monkeypatch):
    given_install("stream")
    room = LOW_DISK_BYTES + 2 * EXPERT_BYTES
    monkeypatch.setattr(filesystem, "free_bytes", lambda path: room - len(expert_files(root)) * EXPERT_BYTES)
    with weights() as opened:
        for expert in range(5):
            fetch_expert(opened, 1, expert)
    assert cached(root) == [3, 4]


def test_generation_works_on_a_full_disk(small_drive, capsys):
    drive = small_drive("16m")
    given_install("stream", layers=range(1, 7), DELTAFIN_ROOT=drive)
    with open(drive / "filler", "wb", buffering=0) as file:
        file.write(bytes(16 << 20))
    installing.assert_golden(DELTAFIN_ROOT=drive)
    assert "under 5 GB free" in capsys.readouterr().err


def test_an_outage_stops_a_generation_in_bounded_time(hub, monkeypatch):
    given_install("stream")
    monkeypatch.setattr("deltafin.install.weights.OUTAGE_S", 0.3)
    hub.fault = installing.hang_up
    with pytest.raises(DeltafinError, match="is not on disk and cannot be fetched"):
        installing.forced_logits()


def test_offline_with_an_expert_missing_keeps_the_text_so_far():
    given_install("stream")
    arguments = ("kimi_run.py", "--prompt", "Hi", "--max-new")
    plain = {"K3_SPEC": 0, "K3_STATE_GB": 0}
    start = support.run_script(*arguments, 3, env=plain).stdout.rstrip("\n\ufffd")
    result = support.run_script(*arguments, 60, env=plain | {"HF_HUB_OFFLINE": 1})
    assert result.returncode == 1 and "Traceback" not in result.stderr and "HF_HUB_OFFLINE" in result.stderr
    assert start and result.stdout.startswith(start)


def test_cancelling_and_closing_do_not_wait_for_a_silent_socket(hub):
    given_install("stream")
    cancel, released, settings = threading.Event(), threading.Event(), Settings.from_env()
    hub.fault = lambda request: cancel.set() or released.wait(60)
    with Engine(open_weights(settings), settings) as engine, pytest.raises(Cancelled):
        list(Tokens(engine, Request([1, 2, 3], 1), cancel))
    assert any(thread.name == "deltafin-fetch" for thread in threading.enumerate())  # it is still listening
    released.set()


def test_an_expert_that_fetch_has_renamed_is_not_downloaded_again(hub):
    given_install("stream")
    with weights() as opened:
        fetch_expert(opened, 1, 4)
        span = opened.locate_expert(1, 4)
        install(None, layers=[1])
        hub.forget()
        assert not span.path.exists()
        assert fetch_expert(opened, 1, 4) == installing.read_span(FolderWeights(support.MINI).locate_expert(1, 4))
    assert hub.seen == []


def test_an_expert_cached_during_a_fetch_is_kept_for_good(hub, root):
    given_install("stream")
    with weights() as opened:
        hub.fault = installing.every(5, lambda request: fetch_expert(opened, 2, 9) and None, most=1)
        install(None, layers=[1, 2])
    assert len(expert_files(root)) == 48 and cached(root) == []


def test_fetch_may_run_beside_a_generation(root):
    given_install("stream")
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(support.run_script, "fetch_experts_all.py", *installing.NO_FLOOR)
        while not fetching.done():
            installing.assert_golden(**cap(10))
            wait([fetching], timeout=0.5)
    assert fetching.result().returncode == 0, fetching.result().stderr
    installing.assert_holds_checkpoint()
    assert sum(path.suffix == ".bin" for path in expert_files(root)) == 192
