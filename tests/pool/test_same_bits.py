"""A pool gives one machine's logits."""

import json
import signal

import pytest

import deltafin
import gpus
import installing
import support
from checkpoints import write_tiny
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.errors import DeltafinError
from deltafin.pool import link, messages
from engines import (
    ScriptedDrafter,
    all_logits,
    assert_equals_cold_run,
    cold_run,
    generate,
    open_engine,
    prompt,
    run_together,
)
from poolkit import KEY, ShareOfFolder, WorkerProcess, head_settings, open_head
from serving import Server
from turnkit import LONG, QUESTION, Long, Question, serving, short_passes_of_30_tokens  # noqa: F401


@pytest.mark.parametrize(
    "modeling", ["builtin", pytest.param("moonshot", marks=[support.needs_moonshot, pytest.mark.slow])]
)
def test_three_machines_with_a_batch_and_drafts(second, third, modeling):
    names = "len17", "len5", "len1"
    with open_head("1/3", second, third, modeling=modeling, prefetch=True) as head:
        head.drafters.text = ScriptedDrafter(prompt() + cold_run(modeling, tuple(prompt()), 6)[0], wrong={20})
        recorders = run_together(head, *(Request(prompt(name), 6, keep_logits=True) for name in names))
    for name, recorder in zip(names, recorders, strict=True):
        assert_equals_cold_run(recorder.result, prompt(name), modeling)
    assert recorders[0].sequence.stats.passes < 6


@pytest.mark.usefixtures("short_passes_of_30_tokens")
def test_a_question_takes_turns_with_a_long_pass(second, third):
    with serving(open_head("1/3", second, third, spec=False)) as head:
        run_together(head, long := Long(head, question := Question()))
    assert question.layers == [2, 3, 4, 5]
    assert_equals_cold_run(long.result, LONG)
    assert_equals_cold_run(question.result, QUESTION)


def test_a_long_prefill_travels_in_pieces_and_in_several_jobs(second, third, monkeypatch):
    monkeypatch.setattr(messages, "PIECE_BYTES", 3000)
    monkeypatch.setattr(messages, "MOST_JOB_TOKENS", 32)
    sizes, encode = [], messages.encode
    with open_head("1/3", second, third) as head, open_engine() as alone:
        monkeypatch.setattr(link, "encode", lambda message: sizes.append(len(data := encode(message))) or data)
        assert all_logits(head, prompt("len70")).tobytes() == all_logits(alone, prompt("len70")).tobytes()
    assert 2000 < max(sizes) < 3100


@pytest.mark.slow
def test_a_prefill_of_k3s_width_in_pieces_of_the_real_size(tmp_path):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=2, num_experts=8, routed_expert_hidden_size=3584)
    ids = [token % 500 for token in range(0, 7000, 7)]
    with (
        WorkerProcess(tmp_path / "w", "2/2", folder=str(folder)) as worker,
        open_head("1/2", worker, folder=folder) as head,
        open_engine(folder) as alone,
    ):
        assert all_logits(head, ids).tobytes() == all_logits(alone, ids).tobytes()


def test_a_head_without_experts_and_fewer_experts_in_approximate_arithmetic(tmp_path):
    lossy = {"approx": True, "experts": 2}
    with (
        WorkerProcess(tmp_path / "all", env={"K3_APPROX": 1, "K3_KERNEL": "scalar"}) as worker,
        open_head(None, worker, **lossy) as head,
        open_engine(**lossy) as alone,
    ):
        assert generate(head, prompt("len5"), 2)[1].tobytes() == generate(alone, prompt("len5"), 2)[1].tobytes()
        assert head.model.experts.reads == 0


@pytest.mark.slow
def test_a_slow_head_leaves_its_experts_to_a_worker_that_has_them_too(second, third):
    with open_head("1/1", second, third) as head:
        head.drive.reader.held_to = 500_000  # 20 ms for an expert
        assert_equals_cold_run(generate(head, prompt("len5"), 3), prompt("len5"))
        read_by_head = head.model.experts.reads
    with open_engine() as alone:
        generate(alone, prompt("len5"), 3)
        assert read_by_head < 0.9 * alone.model.experts.reads


@pytest.mark.slow
def test_two_equal_gpus_even_when_macos_aborts_the_workers_and_no_cpu_beside_one(tmp_path):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=2, num_experts=8)
    with (
        WorkerProcess(tmp_path / "w", "2/2", folder=str(folder), metal=True) as worker,
        gpus.opened("foreign-metal") as metal,
    ):
        with Engine(FolderWeights(folder), head_settings(), backend=metal) as alone:
            expected = generate(alone, [1, 2, 3], 2)[1]
        (worker.orders / "abort").touch()
        with Engine(ShareOfFolder("1/2", folder), head_settings(worker), backend=metal) as head:
            assert generate(head, [1, 2, 3], 2)[1].tobytes() == expected.tobytes()
        assert "macOS aborted" in worker.log
        with pytest.raises(DeltafinError, match="another arithmetic .*K3_DEV=cpu"):
            open_head("1/2", worker, folder=folder)


@pytest.mark.slow
def test_from_two_installs_to_an_answer_by_script_server_and_python(tmp_path, root, monkeypatch):
    installing.given_install(source=support.DEMO, share="1/2")
    installing.given_install(source=support.DEMO, share="2/2", worker=True, DELTAFIN_ROOT=tmp_path / "worker" / "root")
    with WorkerProcess(tmp_path / "worker", command=support.script_command("worker.py")) as worker:
        variables = {"K3_WORKERS": worker.address, "K3_CLUSTER_KEY": KEY, "K3_MODELING": "builtin"}
        result = support.run_script("kimi_run.py", "--max-new", 4, "--json", env=variables)
        assert result.returncode == 0, result.stderr
        assert "Paris" in json.loads(result.stdout)["text"]
        assert f"Worker:  {worker.address} holds" in result.stderr and "warning" not in result.stderr
        text = json.loads(result.stdout)["text"]

        for name, value in (variables | {"K3_STATE_GB": 0}).items():
            monkeypatch.setenv(name, str(value))
        with deltafin.load() as model:
            assert model.complete("The capital of France is", max_new=4).wait().content == text
        with Server(tmp_path, env={"DELTAFIN_ROOT": str(root)}) as server:
            body = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}
            assert server.ready().ask("/v1/completions", **body)["choices"][0]["text"] == text
        assert worker.process.poll() is None
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(60) == 130 and "Traceback" not in worker.log
