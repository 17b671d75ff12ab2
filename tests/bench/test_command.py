"""The benchmark through its script, at tiny shapes. No test here looks at how fast anything is."""

import importlib.util
import json
import math
import os
import re
import select
import signal
import socket
import subprocess
import time

import pytest

import support
from deltafin.commands import bench
from deltafin_bench.targets import TARGETS

HAS_PEER = all(importlib.util.find_spec(module) for module in ("llama_cpp", "gguf"))


def run_tiny(*arguments, env=None):
    result = support.run_script("bench.py", "--tiny", *arguments, env=env, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def measured(report, section):
    if "skipped" in report["sections"][section]:
        pytest.skip(f"{section}: {report['sections'][section]['skipped']}")
    return report["sections"][section]


@pytest.mark.slow
def test_the_sections_that_start_no_process_run_and_touch_nothing_of_the_users(tmp_path, root):
    sections = [name for name in bench.DEFAULT_SECTIONS if name not in ("download", "context", "machines")]
    elsewhere = {"K3_SPINE_DIR": tmp_path / "spine", "K3_EXPERT_DIRS": tmp_path / "experts", "K3_THREADS": 1}
    elsewhere["K3_DRAFTER"] = tmp_path / "drafter"
    with socket.create_server(("127.0.0.1", 0)) as users_worker:
        elsewhere["K3_WORKERS"] = f"127.0.0.1:{users_worker.getsockname()[1]}"
        result = run_tiny("--json", "--only", ",".join(sections), "--dir", tmp_path / "my scratch", env=elsewhere)
        assert select.select([users_worker], [], [], 0)[0] == []
    report = json.loads(result.stdout)
    assert [path.name for path in tmp_path.rglob("*")] == ["my scratch"]
    assert list(report["sections"]) == sections
    assert report["machine"]["settings"] == {"K3_DEV": "cpu", "K3_THREADS": 1} and report["machine"]["cpu"]

    classes = ["builtin", "moonshot"] if os.environ.get("K3_CODE_DIR") else ["builtin"]
    resident, streamed = (measured(report, name) for name in ("resident", "streamed"))
    assert report["ratios"]["resident_decode_of_floor"] == min(resident[name]["of_floor"] for name in classes)
    assert report["ratios"]["streamed_decode_of_disk"] == min(streamed[name]["of_disk"] for name in classes)
    assert min(streamed["builtin"]["read_gb_per_token"]) > streamed["weights_gb_per_token"] / 2
    assert "K3_APPROX" in measured(report, "approx")["device"]
    prefill = measured(report, "prefill")["approx_prefill"]["builtin"]
    assert all(map(float.__lt__, prefill["phases_s"]["spine matmuls"], prefill["prompt_s"]))
    assert 0 < report["ratios"]["prefill_of_floor"] < 1
    kernels = report["sections"]["kernels"]
    assert min(kernels[f"{name}_gb_s"] for name in ("read", "crc32c", "quantize_int8", "quantize_int4", "pack")) > 0

    spines = measured(report, "spines")
    int4_was_faster = [a < b for a, b in zip(spines["int4"]["token_ms"], spines["int8"]["token_ms"], strict=True)]
    assert [ratio > 1 for ratio in report["rounds"]["int4_decode_of_int8"]] == int4_was_faster

    plain, wrong, replayed = (report["sections"]["speculation"][n] for n in ("plain", "always_wrong", "replayed"))
    assert plain["drafted"] == wrong["accepted"] == [0, 0] and min(wrong["drafted"]) > 0
    assert replayed["accepted"] == replayed["drafted"] and min(replayed["accepted"]) > 0
    assert any("upper bound" in note for note in report["notes"])
    assert all(0 < ratio < math.inf for ratio in report["ratios"].values())


@pytest.mark.slow
def test_the_default_run_and_full_drafts_give_every_ratio_of_theirs(root):
    report = json.loads(run_tiny("--json").stdout)
    assert list(report["sections"]) == list(bench.DEFAULT_SECTIONS)
    one, two, four = (measured(report, "machines")[name] for name in ("one", "two", "four"))
    assert one["heads_expert_reads_per_layer"] == [2, 2]
    assert 0 < sum(four["heads_expert_reads_per_layer"]) < sum(two["heads_expert_reads_per_layer"]) < 4
    ratios = report["ratios"] | json.loads(run_tiny("--json", "--only", "full-drafts").stdout)["ratios"]
    assert set(ratios) == {name for name in TARGETS if not re.search("gpu|llama|ggml|batch", name)}
    assert all(0 < ratio < math.inf for ratio in ratios.values())
    assert list(root.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("spine", ["bf16", "packed", "int4"])
def test_the_sections_run_with_the_spine_that_is_named(root, spine):
    settings = {"K3_SPINE": spine, "K3_MODELING": "builtin"}
    result = run_tiny("--only", "resident,full-spines,full-prompts", "--full-size", "--json", env=settings)
    report = json.loads(result.stdout)
    figures = measured(report, "full-size")
    assert figures["8gb"]["peak_rss_gib"] < figures["8gb"]["budget_gib"]
    short, long = (measured(report, "full-prompts")[f"{tokens}_tokens"] for tokens in (10, 80))
    assert 0 < short["read_gb"] <= long["read_gb"] and long["passes"] == 1 and 0 < long["peak_rss_gib"] < 8
    assert list(measured(report, "full-spines")) == ["budget_gib", spine, "section_s"]
    assert set(re.findall(r"\d layers, \w+ spine", result.stderr)) == {f"{n} layers, {spine} spine" for n in (4, 9)}
    assert list(root.iterdir()) == []


@pytest.mark.slow
def test_the_batch_section_times_passes_that_all_replies_share(root):
    report = json.loads(run_tiny("--only", "full-batch", "--json").stdout)
    assert measured(report, "full-batch")["timed_passes"] == 2 and list(report["ratios"]) == ["batch8_of_single"]
    assert list(root.iterdir()) == []


@pytest.mark.slow
def test_the_two_bit_sections_read_only_their_own_experts(root):
    report = json.loads(run_tiny("--only", "two-bit,full-two-bit", "--json").stdout)
    mxfp4, two_bit = (min(measured(report, "two-bit")[side]["read_gb_per_token"]) for side in ("mxfp4", "two_bit"))
    assert 0.55 < two_bit / mxfp4 < 0.75 and list(report["ratios"]) == ["two_bit_decode_of_mxfp4"]
    full = measured(report, "full-two-bit")
    assert len(full["token_s"]) == 3 and 0 < full["peak_rss_gib"] < full["budget_gib"] == 8
    assert full["experts_gb_per_token"] == 8 * 2 * 3 * 256 * 74 / 1e9 and list(root.iterdir()) == []


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PEER, reason="needs llama-cpp-python and gguf")
def test_llama_cpp_is_given_the_same_model():
    report = json.loads(run_tiny("--only", "peer", "--json").stdout)
    assert min(measured(report, "peer")[f"{side}logit_correlation"] for side in ("", "approx_")) > 0.9
    assert {name for name in TARGETS if "llama" in name} - set(report["ratios"]) <= {"limited_decode_of_llama"}
    assert ("limited_decode_of_llama" in report["ratios"]) != any("cgroup" in note for note in report["notes"])


@pytest.mark.slow
@pytest.mark.skipif(not HAS_PEER, reason="needs llama-cpp-python and gguf")
def test_ggml_multiplies_the_same_two_bit_weights():
    report = json.loads(run_tiny("--only", "two-bit-peer", "--json").stdout)
    assert all(0 < measured(report, "two-bit-peer")[f"{side}_error"] < 0.01 for side in ("approx", "ggml"))
    assert set(report["ratios"]) == {name for name in TARGETS if "ggml" in name}


@pytest.mark.slow
@pytest.mark.skipif(HAS_PEER, reason="needs llama-cpp-python or gguf to be absent")
def test_the_peer_names_its_packages_before_anything_is_measured():
    support.assert_refused(support.run_script("bench.py", "--peer"), "pip install llama-cpp-python gguf")


def test_an_unknown_section_is_refused_with_the_choices():
    support.assert_refused(support.run_script("bench.py", "--only", "kernels,disk"), "'disk'", "streamed")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_prints_what_is_finished_and_leaves_no_file(root, ending):
    command = support.script_command("bench.py", "--tiny", "--only", "convert,context")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("== context" in line for line in process.stderr)
        assert list(root.rglob("*.safetensors"))
        time.sleep(0.2)
        process.send_signal(ending)
        stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 130 and "Traceback" not in stderr, stderr
    assert "convert_gb_s" in stdout and "second_turn" not in stdout
    assert list(root.iterdir()) == []
