"""What each release left on disk is used by today's commands: it is verified, run, resumed or read."""

import csv
import json
import os
import re
import shutil

import pytest

import support
import warm
from releases.kit import ENV, LATEST, RELEASES, assert_holds, assert_no_warning, read_json, restore, run, stored
from releases.record import SPINES, logits_digest, routed_positions

OLDER = ("648e1a5", "64904fa")
SAVED = [(commit, name) for commit in (LATEST, *OLDER) for name in ("finished", "in-a-pass", "reply")]
SAVED += [(LATEST, name) for name in ("lossy", "k3.1", "picture", "scoring", "drafter", "drafter-in-a-pass")]
SAVED += [pytest.param(LATEST, "moonshot", marks=support.needs_moonshot)]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """The recorded commands name their files from the current folder."""
    for name in ("odd.png", "text.txt"):
        shutil.copy(stored() / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def weight_files(root):
    return {path: path.read_bytes() for path in root.glob("k3-[redv]*/**/[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("commit", "name", "shown"),
    [
        (LATEST, "full", ["12 of 12", "packed", "int8", "int6", "int4", "vision", "drafter"]),
        (LATEST, "share", ["1/2, 6 of its 6", "vision"]),
        (LATEST, "worker", ["2/2, 6 of its 6", "full worker"]),
        (LATEST, "k3.1", ["K3.1", "12 of 12"]),
        ("64904fa", "full", ["12 of 12", "int8"]),
    ],
)
def test_an_install_is_complete_and_verifies(root, commit, name, shown):
    restore(root, name, commit=commit)
    before, status = weight_files(root), run("setup_k3.py", "--status").stdout
    assert [text for text in (", complete", *shown) if text not in status] == [], status
    assert "match their checksums" in run("setup_k3.py", "--verify").stdout
    assert weight_files(root) == before != {}


@pytest.mark.parametrize(("commit", "spine"), [*((LATEST, spine) for spine in SPINES), ("64904fa", "int8")])
def test_a_spine_gives_the_same_logits(root, commit, spine):
    restore(root, "full", commit=commit)
    recorded = read_json(stored(commit) / "spines.json")
    result = run("kimi_run.py", *recorded["words"], "--json", env={"K3_SPINE": spine})
    assert json.loads(result.stdout)["setup"]["spine"] == spine
    assert logits_digest("logits.npy") == recorded["sha256"][spine]


@pytest.mark.parametrize("spine", ["bf16", support.slow("int4")])
def test_a_share_and_its_worker_give_the_logits_of_a_whole_install(root, tmp_path, spine):
    restore(root, "share")
    restore(root / "k3-resident-int4", "full/k3-resident-int4")
    restore(tmp_path / "worker", "worker")
    recorded, log = read_json(stored() / "spines.json"), tmp_path / "worker.log"
    command = support.script_command("worker.py", "--listen", "127.0.0.1:0")
    env = os.environ | ENV | {"DELTAFIN_ROOT": str(tmp_path / "worker")}
    with open(log, "w") as output, warm.start(command, env=env, stdout=output, stderr=output) as worker:
        try:
            support.wait_for(lambda: "Listening at" in log.read_text() or worker.poll() is not None)
            assert (address := re.search(r"127\.0\.0\.1:\d+", log.read_text())), log.read_text()
            run("kimi_run.py", *recorded["words"], env={"K3_WORKERS": address[0], "K3_SPINE": spine})
        finally:
            worker.terminate()
    assert logits_digest("logits.npy") == recorded["sha256"][spine]


@pytest.mark.parametrize(("commit", "name"), SAVED)
def test_saved_work_is_not_done_again(root, commit, name):
    """A reply was sampled with no seed, so only its journal can give the same tokens."""
    case = read_json(stored(commit) / "saved" / name / "case.json")
    restore(root, case["install"], f"saved/{name}", commit=commit)
    result, resumed = run(case["script"], *case["words"], "--json", env=case["env"]), case["resumed"]
    assert_no_warning(result.stderr)
    assert_holds(json.loads(result.stdout), resumed["answer"])
    assert routed_positions(root) <= resumed["work"] < case["afresh"]["work"]
    assert resumed["logits"] is None or logits_digest("logits.npy") == resumed["logits"]
    assert not list(root.glob("k3-state/*.reply"))
    if name.startswith("drafter"):
        assert json.loads(result.stdout)["stats"]["drafted"] > 0


def test_the_drafters_side_file_would_be_missed(root):
    """So the silence in the test above means that it was read."""
    case = read_json(stored() / "saved" / "drafter" / "case.json")
    restore(root, "full", "saved/drafter")
    (side_file,) = root.glob("k3-state/*.draft")
    side_file.write_bytes(side_file.read_bytes()[:-8])
    assert "warning" in run(case["script"], *case["words"], env=case["env"]).stderr


def batch_results(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return sorted(rows, key=lambda row: row["custom_id"])


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(("name", "rows_done"), [("finished", 4), ("half", 2)])
def test_a_batch_keeps_its_results_and_does_the_rest(root, tmp_path, kind, name, rows_done):
    restore(root, "full")
    folder, output = stored() / "batch", tmp_path / f"out.{kind}"
    shutil.copy(folder / f"{name}.{kind}", output)
    result = run("batch.py", folder / f"in.{kind}", "--output", output, "--json", env={"K3_STATE_GB": "0"})
    assert_holds(json.loads(result.stdout), {"rows": 4, "already_finished": rows_done, "failed": 0, "remaining": 0})
    assert output.read_bytes().startswith((folder / f"{name}.{kind}").read_bytes())
    varying = ("id", "request_id", "created", "created_at", "usage")
    assert_holds(batch_results(output), batch_results(folder / f"finished.{kind}"), varying)


def test_a_stopped_comparison_scores_only_the_passages_that_were_left(root):
    progress = RELEASES / LATEST / "perplexity"
    case = read_json(progress / "case.json")
    restore(root, "full")
    shutil.copytree(progress, root, dirs_exist_ok=True)
    result = run("perplexity.py", *case["words"], "--json", env=case["env"])
    assert_holds(json.loads(result.stdout), case["afresh"]["answer"])
    assert routed_positions(root) == case["resumed"]["work"] < case["afresh"]["work"]
    assert not list(root.glob("k3-meta/perplexity/*"))


def test_a_recording_of_an_endpoint_gets_the_same_scores(root):
    restore(root, "full")
    report = json.loads(run("perplexity.py", stored() / "recording.jsonl", "--json").stdout)
    assert_holds(report, read_json(stored() / "recording-report.json"), varying=("origin",))


def test_a_router_trace_gets_the_same_report(tmp_path):
    result = run("trace_report.py", stored() / "router_trace.jsonl", "--json", "--output", tmp_path / "trace.svg")
    assert_holds(json.loads(result.stdout), read_json(stored() / "trace-report.json"))
