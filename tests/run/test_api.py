"""The Python API, and the reply loop beneath it."""

import functools
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import deltafin
import support
from textkit import mini_tokenizer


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


@pytest.mark.parametrize("context", ["", "The fishing boats turned for home, and the harbour slowly grew"])
def test_a_list_of_texts_is_scored_in_shared_passes_each_as_it_is_alone(mini, context):
    texts = [" quiet", " dark and cold", [5, 6, 7], np.array([8, 9]), " very loud", " still"]
    together = mini.score(texts, context=context)
    assert mini._engine.passes <= 2
    assert together == [mini.score(text, context=context) for text in texts]
    with pytest.raises(deltafin.InputError) as refusal:
        mini.score(["Hello there", ""])
    assert refusal.value.field == "text[1]" and not mini._engine.scheduler.line()


def test_token_ids_can_be_made_and_read(mini):
    text, tokenizer = "Café 東京 <|sep|>", mini_tokenizer()
    assert mini.decode(mini.tokenize(text)) == mini.decode(np.array(mini.tokenize(text, special=True))) == text
    assert tokenizer.sep not in mini.tokenize(text) and mini.tokenize(text, special=True)[-1] == tokenizer.sep
    stream = mini.complete("Hi", max_new=1, top_logprobs=2).wait()
    assert mini.decode(next(iter(stream.top_logprobs[0]))) == tokenizer.decode(stream.ids)
    for call, bad in ((mini.decode, -1), (mini.decode, [10**9]), (mini.decode, "1"), (mini.tokenize, [1])):
        with pytest.raises(deltafin.InputError):
            call(bad)


def test_streams_that_are_open_at_once_share_passes_and_each_gives_its_answer(mini):
    goldens = [support.golden_prompts()[name] for name in ("len5", "len17", "len70")]
    streams = [mini.complete(golden["ids"], max_new=8) for golden in goldens]
    next(streams[1])
    assert streams[1].ids == goldens[1]["greedy"][: len(streams[1].ids)] and streams[0].ids == []
    assert [stream.wait().ids for stream in streams] == [golden["greedy"][:8] for golden in goldens]
    assert mini._engine.passes <= 8


def test_a_stream_that_is_dropped_or_closed_stops_and_the_same_call_carries_on(mini):
    options = {"temperature": 2, "max_new": 10}
    dropped, closed = mini.complete([1, 2], **options), mini.complete([3, 4], **options)
    next(dropped), next(closed)
    starts = dropped.ids, closed.ids
    del dropped
    closed.close()
    assert list(closed) == [] and closed.finish_reason is None and not mini._engine.scheduler.line()
    for ids, start in zip(([1, 2], [3, 4]), starts, strict=True):
        assert mini.complete(ids, **options).wait().ids[: len(start)] == start


def test_a_reply_that_finished_unread_is_not_lost_with_its_stream(mini):
    options = {"temperature": 2, "max_new": 6}
    unread = mini.complete([5, 6], **options)
    next(unread)
    mini.complete([1, 2], max_new=10).wait()
    start, passes = unread.ids, mini._engine.passes
    del unread
    again = mini.complete([5, 6], **options).wait()
    assert again.ids[: len(start)] == start and again.finish_reason and mini._engine.passes == passes


def test_the_stream_that_is_read_is_served_even_if_unread_ones_fill_every_place(mini, monkeypatch):
    monkeypatch.setattr("deltafin.engine.scheduler.LEAST_STAY", 3)
    mini._engine.scheduler.parallel, golden = 2, support.golden_prompts()["len17"]
    unread = [mini.complete(golden["ids"], max_new=12) for _ in range(2)]
    next(unread[0])
    mini.complete([1, 2, 3], max_new=2).wait()
    assert 3 < mini._engine.passes < 12
    assert [stream.wait().ids for stream in unread] == [golden["greedy"][:12]] * 2


def test_logprobs_usage_and_a_continuations_scores_agree_with_the_whole_texts(mini):
    ids = support.golden_prompts()["len70"]["ids"]
    stream = mini.complete(ids, max_new=np.int64(3), temperature=np.float32(0.5), top_p=0, top_logprobs=2).wait()
    assert stream.usage == {"prompt_tokens": 70, "completion_tokens": 3, "total_tokens": 73, "cached_tokens": 0}
    assert [next(iter(top.items())) for top in stream.top_logprobs] == list(
        zip(stream.ids, stream.logprobs, strict=True)
    )
    assert [len(top) for top in stream.top_logprobs] == [2, 2, 2]
    whole = mini.score(ids + stream.ids).logprobs
    assert mini.score(stream.ids, context=ids) == deltafin.Scores(stream.ids, stream.logprobs)
    assert stream.logprobs == whole[-3:] and mini.score(ids[1:4], context=ids[:1]).logprobs == whole[:3]


def test_a_response_format_binds_the_answer(demo):
    schema = {"properties": {"way": {"enum": ["east", "west"]}}, "required": ["way"], "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema | {"type": "object"}}}
    reply = demo.chat("Hello!", response_format=response_format, think_tokens=1).wait()
    assert json.loads(reply.content)["way"] in ("east", "west")
    with pytest.raises(deltafin.InputError, match="response_format"):
        demo.chat("Hello!", response_format={"type": "yaml"})


def test_a_stop_string_ends_the_answer_and_leaves_the_reasoning_alone(demo):
    ask = functools.partial(demo.chat, "Hello!")
    whole = ask().wait()
    stop = "e"
    assert stop in whole.reasoning
    cut = ask(stop=[stop, "never"]).wait()
    assert (cut.reasoning, cut.content, cut.finish_reason) == (whole.reasoning, whole.content.split(stop)[0], "stop")
    assert len(cut.ids) < len(whole.ids)
    assert ask(stop=whole.content[-5:] + " and more").wait().content == whole.content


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


def test_a_strict_tool_is_held_to_its_schema(demo):
    city = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    function = {"name": "get_weather", "parameters": city | {"additionalProperties": False}}
    tools = [[{"type": "function", "function": function | more}] for more in ({}, {"strict": True})]
    streams = [demo.chat("What is the weather in Paris?", tools=each, max_new=150) for each in tools]
    free, held = (json.loads(stream.wait().message["tool_calls"][0]["function"]["arguments"]) for stream in streams)
    assert free != held == {"city": "Oslo"}


def test_the_limits_of_http_do_not_apply(mini):
    ids, first = support.golden_prompts()["len5"]["ids"], support.golden_prompts()["len5"]["greedy"][0]
    stops = ["x" * 2000] * 70 + [mini_tokenizer().decode([first])]
    stream = mini.complete(ids, stop=stops, temperature=5, top_p=0, top_logprobs=30, max_new=2).wait()
    assert (stream.ids, stream.finish_reason, len(stream.top_logprobs[0])) == ([first], "stop", 30)
    assert mini.complete(ids)._deltas.sequence.request.max_new is None


def test_misuse_is_refused_and_the_model_lives_on(mini):
    for call, field in [
        (lambda: mini.complete(b"bytes"), "prompt"),
        (lambda: mini.complete("a", max_new=-1), "max_new"),
        (lambda: mini.complete("a", temperature=float("nan")), "temperature"),
        (lambda: mini.complete("a", top_p=1.5), "top_p"),
        (lambda: mini.complete("a", stop=[1]), "stop"),
        (lambda: mini.chat([{"content": "a"}]), "messages[0].role"),
        (lambda: mini.chat("a", think_tokens=-1), "think_tokens"),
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
