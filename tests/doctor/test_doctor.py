import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import warm
from deltafin import packages
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.releases import k3_config
from deltafin.commands import doctor
from deltafin.doctor import checks, known_answer, rates
from deltafin.doctor.choice import SPINES
from deltafin.doctor.known_answer import K3_ANSWER, KnownAnswer
from deltafin.engine.engine import Engine
from deltafin.errors import DeltafinError
from deltafin.install.adopt import adopt
from deltafin.install.source import open_weights
from deltafin.kernels import native
from deltafin.settings import Settings, SpineKind
from doctoring import BRIEFLY, by_name
from interpreters import other_release, run_without
from support import MINI, REAL, TOOLS, assert_refused, golden_prompts, golden_tensors, needs_real, run_script, slow

GOLDEN_LOGITS = golden_tensors()["len5.logits"][4]
TOP_IDS = np.argsort(-GOLDEN_LOGITS)[:20].tolist()
ANSWER = {
    "prompt_ids": golden_prompts()["len5"]["ids"],
    "top_ids": TOP_IDS,
    "top_logits": GOLDEN_LOGITS[TOP_IDS].tolist(),
}


@pytest.fixture
def examined(examine_quickly, monkeypatch):
    """With no way to reach a network."""
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the doctor made a connection"))
    return examine_quickly


ROUGHLY = BRIEFLY | {"SPAN_BYTES": rates.SPAN_BYTES, "TIMING_S": 0.01}  # enough for rates that mean something


@pytest.mark.parametrize("measuring", [ROUGHLY, slow({})], ids=["briefly", "in full"])
def test_before_any_download_it_forecasts_k3_and_leaves_nothing_behind(measuring, root, tmp_path, monkeypatch):
    monkeypatch.setenv("K3_RAM_GB", "4")
    code = f"import runpy; from deltafin.doctor import rates; vars(rates).update({measuring}); "
    result = warm.run(
        [sys.executable, "-c", code + "runpy.run_path('doctor.py', None, '__main__')", "--json"], cwd=TOOLS
    )
    assert result.returncode == 0, result.stdout + result.stderr
    document = json.loads(result.stdout)
    assert " ".join(by_name(document)) == "python packages compiler kernel gpu memory drive space install"
    assert "of 93 int8 layers" in by_name(document)["memory"]["detail"]
    seconds = {(row["mode"], row["spine"]): row["token_s"] for row in document["forecasts"]}
    assert seconds["full", "int8"] >= 78e9 / document["drives"][0]["bytes_per_s"]
    assert seconds["full", "int8"] < seconds["full", "bf16"] and seconds["full", "int8"] <= seconds["streaming", "int8"]
    assert {spine for _, spine in seconds} == set(SpineKind) and document["recommended_spine"] in SPINES
    assert {budget: row["budget_bytes"] for budget, row in document["bench_full_size"].items()} == {
        "8gb": 8 << 30,
        "default": 4 << 30,
    }
    for row in document["forecasts"]:
        assert set(row["first_token_s"]) == {"64", "2000"} and set(row["task_s"]) == set(document["tasks"])
    assert document["drafter"]["recommended"] == document["recommended"]["drafter"]
    assert document["workers"] == [] and document["pool"] is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_without_torch_or_a_compiler_it_names_both_and_still_forecasts(tmp_path):
    environment = {"CC": "no-such-compiler", "XDG_CACHE_HOME": tmp_path / "cache", "K3_RAM_GB": 4}
    result = run_without(["torch"], "doctor.py", env=environment | other_release(tmp_path, "transformers", "5.1.0"))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "torch is not installed" in result.stdout and "transformers 5.1.0 is too new" in result.stdout
    assert "no-such-compiler" in result.stdout
    for wait in ("Short answer, effort low", "Short answer, effort max", "Coding agent"):
        assert re.search(rf"{wait}.* [0-9.]+ (s|min|h)\n", result.stdout), result.stdout
    assert all(words in result.stdout for words in ("300 tokens of thinking", "2,000 at max", "7,000 tokens"))
    assert re.search(r"bf16 +packed +int8 +int6 +int4", result.stdout) and "recommended set-up" in result.stdout
    assert "What would help most: Put right the problem with the packages" in result.stdout


@pytest.mark.slow
def test_without_tiktoken_it_names_that_and_still_forecasts():
    result = run_without(["tiktoken"], "doctor.py", env={"K3_RAM_GB": 4})
    assert result.returncode == 1 and "tiktoken is not installed" in result.stdout, result.stderr
    assert "Short answer, effort low" in result.stdout


@pytest.mark.parametrize(
    ("code", "words"), [("import os; os.abort()", "status -6"), ("raise OSError('libtorch')", "libtorch")]
)
def test_a_torch_that_dies_on_import_is_reported(code, words, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    check = checks.device()
    assert check.status == checks.PROBLEM and words in check.detail


@pytest.mark.parametrize(("absent", "status"), [("chardet", "warning"), ("tiktoken", "problem")])
def test_a_missing_package_is_a_problem_only_if_a_model_needs_it(absent, status, monkeypatch):
    version = packages.Package.installed_version
    monkeypatch.setattr(packages.Package, "installed_version", lambda p: None if p.name == absent else version(p))
    check = checks.installed_packages()
    assert check.status == status and f"{absent} is not installed" in check.detail


def test_an_absent_device_is_named(monkeypatch):
    monkeypatch.setenv("K3_DEV", "cuda:99")
    with pytest.raises(SystemExit, match="K3_DEV=cuda:99"):
        checks.print_device()


def test_the_json_holds_no_secret_and_no_home(examined, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    secrets = {"HF_TOKEN": "hunter2", "K3_HF_HOST": "http://me:hunter2@127.0.0.1:9", "K3_HF_PATH": "/hunter2/"}
    document = examined(**secrets, HF_ENDPOINT="http://hunter2@127.0.0.1:9", K3_SPEC="off")
    assert "hunter2" not in json.dumps(document) and str(tmp_path) not in json.dumps(document)
    assert {"HF_TOKEN": "(set)", "K3_SPEC": False, "DELTAFIN_ROOT": "~/root"}.items() <= document["settings"].items()


def test_too_little_memory_is_a_problem_with_the_least_that_would_do(examined):
    document = examined(K3_RAM_GB=1)
    assert by_name(document)["memory"]["status"] == "problem"
    assert "set K3_RAM_GB=" in by_name(document)["memory"]["detail"]
    assert document["forecasts"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("free", "words", "mode"),
    [
        (50e9, "even a streaming one", "streaming"),
        (500e9, "a streaming one fits", "streaming"),
        (2e12, "full install fits", "full"),
    ],
)
def test_free_space_decides_the_mode(free, words, mode, examined, monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=int(free))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    document = examined(K3_RAM_GB=4)
    assert words in by_name(document)["space"]["detail"]
    assert [row["mode"] for row in document["forecasts"] if row["current"]] == [mode]


def test_its_forecast_is_an_engines_first_estimate(examined):
    adopt(Settings.from_env(), MINI)
    (current,) = (row for row in examined(K3_RAM_GB=4)["forecasts"] if row["current"])
    settings = Settings.from_env(os.environ | {"K3_RAM_GB": "4", "K3_MODELING": "builtin"})
    with Engine(open_weights(settings), settings) as engine:
        assert engine.cost.is_known and engine.cost.seconds() == pytest.approx(current["token_s"], rel=0.01)


def test_a_drive_that_cannot_be_measured_is_named(examined, tmp_path):
    (tmp_path / "file").touch()
    drive = by_name(examined(DELTAFIN_ROOT=tmp_path / "file", K3_RAM_GB=4))["drive"]
    assert drive["status"] == "warning" and str(tmp_path / "file") in drive["detail"]


def test_an_adopted_folder_is_measured_without_writing_to_it(examined, tmp_path):
    folder = shutil.copytree(MINI, tmp_path / "download")
    adopt(Settings.from_env(), folder)
    modified = folder.stat().st_mtime_ns
    document = examined()
    assert "192 of 192 experts" in by_name(document)["install"]["detail"]
    assert document["drives"][0]["folder"].endswith("download") and folder.stat().st_mtime_ns == modified
    assert [(row["mode"], row["spine"]) for row in document["forecasts"] if row["current"]] == [("full", "bf16")]
    assert "convert_spine_int8.py --to int4" in by_name(examined(K3_SPINE="int4"))["install"]["detail"]


@pytest.mark.parametrize(
    "name", ["k3-meta/manifest.json", slow("k3-meta/config.json"), "../download/model-00003-of-000012.safetensors"]
)
def test_a_broken_install_is_named_and_the_rest_still_runs(name, examined, root, tmp_path):
    adopt(Settings.from_env(), shutil.copytree(MINI, tmp_path / "download"))
    (root / name).write_bytes(b"{")
    document = examined(K3_RAM_GB=4)
    assert by_name(document)["install"]["status"] == "problem"
    assert os.path.basename(name) in by_name(document)["install"]["detail"]
    assert document["forecasts"] and "install" in document["advice"]


def test_the_read_rate_checks_what_it_reads_and_cleans_up(tmp_path, monkeypatch):
    for name, value in BRIEFLY.items():
        monkeypatch.setattr(rates, name, value)
    library = native.load(Settings.from_env())
    (leftover := tmp_path / f"{rates.SCRATCH_PREFIX}old").touch()
    os.utime(leftover, (0, 0))
    with pytest.raises(DeltafinError, match="wrong checksum"), rates.scratch_spans(tmp_path, library) as spans:
        with open(spans[0].path, "r+b") as file:
            file.write(bytes(64))
        rates.read_rate(tmp_path, spans, library)
    assert list(tmp_path.iterdir()) == []


def test_the_golden_logits_are_a_known_answer_for_the_installed_model(examined, tmp_path):
    (path := tmp_path / "answer.json").write_text(json.dumps(ANSWER, indent=1), encoding="utf-16", newline="\r\n")
    answer = KnownAnswer.load(str(path))
    assert "No model is installed" in by_name(examined(answer, K3_RAM_GB=4))["known answer"]["detail"]
    adopt(Settings.from_env(), MINI)
    assert by_name(examined(answer))["known answer"]["status"] == "ok"
    other_prompt = KnownAnswer(**ANSWER | {"prompt_ids": [3, 4, 5, 6, 7]})
    assert by_name(examined(other_prompt))["known answer"]["status"] == "problem"


@pytest.mark.parametrize(
    ("error", "lossy", "status"),
    [(1e-4, False, "ok"), (0.1, False, "warning"), (0.1, True, "ok"), (2.0, True, "problem")],
)
def test_the_verdict_depends_on_the_error_and_the_spine(error, lossy, status):
    assert known_answer.judge(KnownAnswer(**ANSWER), GOLDEN_LOGITS + error, lossy).status == status


@pytest.mark.parametrize(
    "text", ["[]", "{", json.dumps(ANSWER | {"top_ids": [1]}), json.dumps(ANSWER | {"prompt_ids": "1"})]
)
def test_a_bad_known_answer_is_named(text, tmp_path):
    (path := tmp_path / "answer.json").write_text(text)
    with pytest.raises(DeltafinError, match="answer.json.*prompt_ids"):
        KnownAnswer.load(str(path))


def test_a_bad_known_answer_is_refused_before_any_measuring():
    result = run_script("doctor.py", "--known-answer", "-", stdin="{}")
    assert_refused(result, "prompt_ids")
    assert "Checking" not in result.stderr


def known_answer_line(capsys, *arguments):
    """The command's exit status, and its line on the known answer."""
    parser = argparse.ArgumentParser()
    doctor.add_arguments(parser)
    status = doctor.run(parser.parse_args(arguments), Settings.from_env())
    return status, next(line for line in capsys.readouterr().out.splitlines() if "known answer" in line)


def test_with_no_file_another_model_is_told_that_the_answer_is_k3s(examined, capsys):
    adopt(Settings.from_env(), MINI)
    status, line = known_answer_line(capsys, "--known-answer")
    assert status == 1 and "The built-in answer is Kimi K3's" in line


@pytest.mark.parametrize(
    "changes", [{"num_experts": 448}, {"num_hidden_layers": 61}, {"dsa_config": {"index_topk": 2048}}]
)
def test_a_pruned_checkpoint_and_k31_are_not_taken_for_k3(changes):
    assert not known_answer.is_k3(ModelConfig.parse(k3_config(**changes)))


@pytest.mark.parametrize(
    ("error", "two_bit", "status", "verdict"),
    [(0.001, [], 0, "ok"), (-3.0, [], 1, "problem"), slow(-3.0, [1], 0, "warning")],
)
def test_with_no_file_k3_is_held_to_its_five_largest_logits(
    error, two_bit, status, verdict, examined, monkeypatch, capsys
):
    """K3 cannot run here, so a model that answers with those logits stands in for it."""
    config, asked = ModelConfig.parse(k3_config()), []
    logits = np.zeros((1, config.vocab_size), np.float32)
    logits[0, K3_ANSWER.top_ids] = np.add(K3_ANSWER.top_logits, error)

    def submit(parsed, listener):
        asked.extend((list(request.prompt_ids), request.first_scored) for request in parsed.requests)
        listener.on_prompt_logits(logits)
        return SimpleNamespace(ended=True, error=None)

    engine = SimpleNamespace(identity=SimpleNamespace(lossy=()), run_until=lambda condition: None)
    model = SimpleNamespace(
        config=config, weights=SimpleNamespace(two_bit_layers=two_bit), start=lambda: engine, submit=submit
    )
    monkeypatch.setattr(known_answer, "LoadedModel", lambda settings: contextlib.nullcontext(model))
    monkeypatch.setenv("K3_RAM_GB", "4")
    exit_status, line = known_answer_line(capsys, "--known-answer")
    assert (exit_status, line.split()[0], asked) == (status, verdict, [([3, 4, 5, 6, 7], 4)])


@needs_real
def test_the_built_in_answer_is_the_recorded_one_and_k3s_real_config_is_k3():
    recorded = KnownAnswer.load(str(REAL / "known-answer.json"))
    assert KnownAnswer(recorded.prompt_ids, recorded.top_ids[:5], recorded.top_logits[:5]) == K3_ANSWER
    assert known_answer.is_k3(ModelConfig.load(REAL))


@needs_real
def test_k3s_known_answer_is_read_and_is_not_taken_for_another_models(monkeypatch):
    answer = KnownAnswer.load(str(REAL / "known-answer.json"))
    assert (answer.prompt_ids, len(answer.top_logits)) == ([3, 4, 5, 6, 7], 20)
    monkeypatch.setattr("deltafin.loaded.open_weights", lambda settings, folder, demo: FolderWeights(MINI))
    with pytest.raises(DeltafinError, match="another model's"):
        known_answer.check(answer, Settings.from_env(os.environ | {"K3_MODELING": "builtin"}))
