"""The Python API, and the reply loop beneath it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deltafin
import support
from runkit import SATURN


@pytest.fixture
def mini():
    with deltafin.load(support.MINI) as model:
        yield model


@pytest.fixture
def demo():
    with deltafin.load(demo=True) as model:
        yield model


def test_importing_the_package_loads_nothing_slow():
    code = "import sys, deltafin; deltafin.DeltafinError; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=support.TOOLS, text=True) == "set()\n"


def test_the_manual_names_every_export_and_its_examples_run(capsys):
    manual = (support.REPO / "docs" / "python.md").read_text()
    assert all(getattr(deltafin, name).__name__ in manual for name in deltafin.__all__)
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, {})
    assert re.search("Paris.*Titan", capsys.readouterr().out, re.DOTALL)


def test_a_completion_streams_the_golden_tokens(mini):
    golden = support.golden_prompts()["len5"]
    stream = mini.complete(np.array(golden["ids"]), max_new=8)
    assert "".join(chunk.content for chunk in stream) == stream.content
    assert (stream.ids, stream.finish_reason) == (golden["greedy"][:8], "length")


def test_scores_are_the_golden_log_probabilities(mini):
    ids = support.golden_prompts()["len17"]["ids"]
    logits = support.golden_tensors()["len17.logits"][:16].astype(np.float64)
    expected = logits[range(16), ids[1:]] - np.log(np.exp(logits).sum(1))
    scores = mini.score(ids)
    assert scores.logprobs == pytest.approx(expected, abs=support.LOGIT_TOLERANCE)
    assert scores.perplexity == pytest.approx(np.exp(-expected.mean()), rel=1e-3)


def test_a_new_call_closes_an_unfinished_stream(mini):
    golden = support.golden_prompts()["len5"]
    first = mini.complete(golden["ids"], max_new=8)
    next(first)
    assert mini.complete(golden["ids"], max_new=8).wait().ids == golden["greedy"][:8]
    assert list(first) == [] and first.finish_reason is None


def test_a_stop_string_ends_the_answer_and_leaves_the_reasoning_alone(demo):
    whole = demo.chat(SATURN).wait()
    stop = "n"
    assert stop in whole.reasoning
    cut = demo.chat(SATURN, stop=[stop, "never"]).wait()
    assert (cut.reasoning, cut.content, cut.finish_reason) == (whole.reasoning, whole.content.split(stop)[0], "stop")
    assert len(cut.ids) < len(whole.ids)
    assert demo.chat(SATURN, stop=whole.content[-5:] + " and more").wait().content == whole.content


def test_a_tool_call_makes_a_round_trip(demo):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": city}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = demo.chat(messages, tools=tools).wait()
    (call,) = first.message["tool_calls"]
    assert first.finish_reason == "tool_calls"
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}
    messages += [first.message, {"role": "tool", "tool_call_id": call["id"], "content": "18°C, sunny"}]
    assert "18°C, sunny" in demo.chat(messages, tools=tools).wait().content


def test_misuse_is_refused_and_the_model_lives_on(mini):
    for call, field in [
        (lambda: mini.complete(b"bytes"), "prompt"),
        (lambda: mini.complete("a", max_new=-1), "max_new"),
        (lambda: mini.complete("a", temperature=float("nan")), "temperature"),
        (lambda: mini.complete("a", top_p=0), "top_p"),
        (lambda: mini.complete("a", stop=[1]), "stop"),
        (lambda: mini.chat([{"content": "a"}]), "messages[0].role"),
        (lambda: mini.score("a"), "text"),
    ]:
        with pytest.raises(deltafin.InputError) as refusal:
            call()
        assert refusal.value.field == field
    with pytest.raises(deltafin.InputError, match="832"):
        mini.complete([832])
    with ThreadPoolExecutor(1) as pool, pytest.raises(deltafin.DeltafinError, match="another thread"):
        pool.submit(mini.complete, "a").result()
    assert len(mini.complete("a", max_new=1).wait().ids) == 1
    mini.close()
    with pytest.raises(deltafin.DeltafinError, match="closed"):
        mini.complete("a")
