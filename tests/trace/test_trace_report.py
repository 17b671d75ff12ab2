import io
import json
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import installing
from deltafin.engine.engine import Engine
from deltafin.errors import DeltafinError
from deltafin.trace import report
from engines import generate
from interpreters import run_without
from support import MINI, assert_refused, golden_prompts, golden_tensors, run_script


def line(step, position, tokens, layer=1, run="a"):
    ids = [expert for token in tokens for expert in token]
    fields = {"step": step, "layer": layer, "ids": ids, "w": [0.5] * len(ids)}
    return json.dumps(fields | {"run": run, "k": len(tokens[0]), "position": position}) + "\n"


def summary_of(text):
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        return report.summarize(Path(file.name))


@pytest.fixture
def trace(root):
    path = root / "k3-meta" / "router_trace.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text(line(0, 0, [[0, 1], [1, 2]]) + line(1, 2, [[0, 3]]))
    return path


def test_the_report_counts_and_draws_the_default_trace(trace):
    with trace.open("a") as file:
        file.write(line(2, 3, [[4, 5]])[:30])
    result = run_script("trace_report.py", "--json")
    assert result.returncode == 0, result.stderr
    assert "skipped 1 cut or damaged line" in result.stderr
    counts = json.loads(result.stdout)
    assert counts["layers"] == [{"layer": 1, "reuse": 0.25, "uses": [2, 2, 1, 1]}]
    assert counts["lru_hit_rate"] == pytest.approx([0, 1 / 6, 1 / 6, 2 / 6, 2 / 6])
    assert counts["fixed_hit_rate"] == pytest.approx([0, 2 / 6, 4 / 6, 5 / 6, 1])
    with Image.open(trace.with_suffix(".png")) as picture:
        assert len(picture.convert("RGB").getcolors(1 << 24)) > 100


def test_the_summary_is_printed_without_matplotlib(trace):
    result = run_without(["matplotlib"], "trace_report.py")
    assert result.returncode == 0
    assert "a token shares 25.0% of its experts" in result.stdout
    assert "pip install matplotlib" in result.stderr
    assert run_without(["matplotlib"], "trace_report.py", "--output", trace.with_suffix(".svg")).returncode == 1


def test_the_report_of_a_real_run_has_the_golden_routes(root):
    prompt = ",".join(map(str, golden_prompts()["len17"]["ids"]))
    run = run_script("kimi_run.py", "--model", MINI, "--prompt-ids", prompt, "--max-new", 4, env={"K3_SPEC": 0})
    assert run.returncode == 0, run.stderr
    summary = report.summarize(root / "k3-meta" / "router_trace.jsonl")
    routes = golden_tensors()["len17.routes"][: 17 + 3]
    assert (summary.runs, summary.tokens, summary.layers) == (1, len(routes), list(range(1, 9)))
    expected = [[int((routes[:, layer] == expert).sum()) for expert in range(summary.experts)] for layer in range(8)]
    assert summary.uses.tolist() == expected


def test_rejected_drafts_are_not_counted():
    drafted = summary_of(line(0, 0, [[0, 1]]) + line(1, 1, [[1, 2], [2, 3], [7, 8]]) + line(2, 3, [[3, 4]]))
    assert drafted.uses.tolist() == [[1, 2, 2, 2, 1]]
    assert (drafted.tokens, drafted.reuse) == (4, 0.5)


def test_runs_that_interleave_are_kept_apart():
    lines = [line(step, step, [[expert]], run=run) for step in range(3) for run, expert in (("a", 0), ("b", 1))]
    summary = summary_of("".join(lines))
    assert (summary.runs, summary.reuse) == (2, 1.0)


def test_lines_of_the_earlier_format_are_read():
    steps = [(0, range(32)), (1, range(24, 40)), (0, range(24, 40))]
    summary = summary_of("".join(json.dumps({"step": s, "layer": 1, "ids": list(ids)}) + "\n" for s, ids in steps))
    assert (summary.runs, summary.tokens, summary.k, summary.reuse) == (2, 4, 16, 0.25)
    assert report.expert_bytes(summary) == 17_547_264


def test_k3_with_fewer_experts_is_known_by_its_layers():
    lines = [json.dumps({"step": 0, "layer": n, "ids": list(range(12)), "k": 12}) + "\n" for n in range(1, 93)]
    assert report.expert_bytes(summary_of("".join(lines))) == 17_547_264
    assert report.expert_bytes(summary_of("".join(lines[:3]))) is None


def test_two_bit_layers_count_with_the_size_that_the_latest_run_had():
    def run(name, sizes):
        lines = ({"step": 0, "layer": n, "ids": list(range(16)), "run": name} | sizes.get(n, {}) for n in (1, 2))
        return "".join(json.dumps(each) + "\n" for each in lines)

    exact, two_bit = run("a", {}), run("b", {2: {"expert_bytes": 9_000_000}})
    assert report.expert_bytes(summary_of(exact + two_bit)) == (17_547_264 + 9_000_000) // 2
    assert report.expert_bytes(summary_of(two_bit + exact)) == 17_547_264
    assert "424.8 MB" in report.as_text(summary_of(two_bit))  # 16 experts in each layer


@pytest.mark.usefixtures("two_bit_source")
def test_a_run_records_the_size_of_its_two_bit_experts_and_of_no_others():
    installing.given_install("stream")
    installing.install(two_bit=[2])
    settings = installing.settings(K3_TRACE=1, K3_STATE_GB=0)
    with installing.weights() as weights, Engine(weights, settings) as engine:
        generate(engine, [7], 1)
        exact, two_bit = (weights.expert_format(layer).nbytes for layer in (1, 2))
    assert two_bit < exact
    assert report.summarize(settings.trace_path).recorded_bytes == [None, two_bit, None]


def test_another_models_runs_are_left_out_unless_asked_for(trace, capsys):
    with trace.open("a") as file:
        file.write(line(0, 0, [[0, 1, 2]], run="toy"))
    assert report.summarize(trace).k == 2
    assert "left out 1 run" in capsys.readouterr().err
    assert report.summarize(trace, run="toy").k == 3


@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3, unique=True), min_size=1, max_size=30))
def test_hit_rates_equal_those_of_a_plain_cache(tokens):
    summary = summary_of(line(0, 0, tokens))
    for capacity in range(1, summary.experts + 1):
        cache, hits = [], 0
        for token in tokens:
            hits += len(set(token) & set(cache))
            cache = ([expert for expert in cache if expert not in token] + token)[-capacity:]
        assert summary.lru_hit_rate[capacity] == pytest.approx(hits / (3 * len(tokens)))


JSON_VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists)


@given(
    st.sampled_from(["step", "layer", "ids", "k", "position", "run", "expert_bytes"]),
    JSON_VALUES,
    st.binary(max_size=20),
)
def test_a_damaged_line_never_costs_the_others(key, value, noise):
    damaged = json.dumps(json.loads(line(0, 0, [[0, 1]], run="b")) | {key: value}).encode()
    reader = report.TraceReader(io.BytesIO(b"\n".join([damaged, noise, line(0, 0, [[4, 5]], layer=2).encode()])))
    assert [routes.ids.tolist() for routes in reader][-1] == [[4, 5]]


def test_the_file_is_streamed(trace):
    trace.write_text("".join(line(step, step, [[0, 1]])[:-2] + " " * 16000 + "}\n" for step in range(600)))
    tracemalloc.start()
    try:
        assert report.summarize(trace).tokens == 600
        assert tracemalloc.get_traced_memory()[1] < trace.stat().st_size / 4
    finally:
        tracemalloc.stop()


def test_bad_input_is_named(trace, tmp_path):
    for path, words in ((tmp_path / "absent.jsonl", "absent.jsonl.*K3_TRACE"), (MINI / "config.json", "no routes")):
        with pytest.raises(DeltafinError, match=words):
            report.summarize(path)
    assert_refused(run_script("trace_report.py", "--run", "z"), "no run 'z'")
    assert_refused(run_script("trace_report.py", "--output", trace), ".png")
