"""Whatever config.json, the index or a header holds, a folder opens soundly or is refused in one sentence."""

import contextlib
import json
import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoints import join_shard, shard, split_shard, write_tiny
from deltafin.checkpoint import layout
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.header import INDEX_NAME, MAX_HEADER_BYTES
from deltafin.errors import DeltafinError

FILES = ["config.json", INDEX_NAME, "model-00002-of-000005.safetensors"]
TEXT = st.text(max_size=8) | st.sampled_from(["\x1b[2J", "two\nlines", "\ud800", "x" * 5000, "BF16", "U8"])
NUMBERS = st.integers(-2, 70) | st.sampled_from([2**20, 2**31, 2**63, -(2**63), 10**400]) | st.floats()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=2, num_experts=3)


@contextlib.contextmanager
def restoring(path):
    content = path.read_bytes()
    try:
        yield content
    finally:
        path.write_bytes(content)


def opens(model):
    try:
        weights = FolderWeights(model)
    except DeltafinError as error:
        sentence = str(error).replace(str(model), "")
        assert sentence.isprintable() and sentence.endswith(".") and "; " in sentence and len(sentence) < 500
        return False
    config = weights.config
    spans = [block.span for unit in layout.units(config) for tensor in weights.tensors(unit) for block in tensor.blocks]
    spans += [weights.locate_expert(layer, expert) for layer in config.moe_layers for expert in range(config.experts)]
    ends = {}
    for span in sorted(spans, key=lambda span: span.offset):
        assert type(span.offset) is int and span.offset >= ends.get(span.path, 8)
        ends[span.path] = span.offset + span.length
    assert all(end <= path.stat().st_size for path, end in ends.items())
    return True


def places(value):
    """Every (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(document, data):
    options = list(places(document))
    container, key = options[data.draw(st.integers(0, len(options) - 1))]
    action = data.draw(st.sampled_from(["replace", "delete", "rename"]))
    if action == "replace":
        container[key] = data.draw(VALUES)
        return
    value = container.pop(key)
    if action == "rename" and isinstance(container, dict):
        container[data.draw(TEXT)] = value


@pytest.mark.parametrize("name", FILES[:2])
@settings(max_examples=150)
@given(data=st.data())
def test_any_value_in_the_config_or_the_index(model, name, data):
    with restoring(model / name) as content:
        document = json.loads(content)
        for _ in range(data.draw(st.integers(1, 2))):
            mutate(document, data)
        (model / name).write_text(json.dumps(document))
        opens(model)


@settings(max_examples=150)
@given(data=st.data())
def test_any_value_in_a_header(model, data):
    with restoring(shard(model, 2)):
        header, body = split_shard(shard(model, 2))
        for _ in range(data.draw(st.integers(1, 2))):
            mutate(header, data)
        join_shard(shard(model, 2), header, body)
        opens(model)


@given(name=TEXT, start=st.integers(1, 100))
def test_a_stray_tensor_is_named_as_text(model, name, start):
    with restoring(shard(model, 2)):
        header, body = split_shard(shard(model, 2))
        join_shard(shard(model, 2), header | {name: {"data_offsets": [start, start + 1]}}, body)
        assert not opens(model)


@pytest.mark.parametrize("name", FILES)
@given(start=st.integers(0, 16) | st.integers(0, 6000), removed=st.integers(0, 4) | st.just(10**6), added=st.binary())
def test_any_bytes_anywhere(model, name, start, removed, added):
    with restoring(model / name) as content:
        (model / name).write_bytes(content[:start] + added + content[start + removed :])
        opens(model)


def write_json_text(path, text):
    path.write_bytes(len(text).to_bytes(8, "little") + text if path.suffix == ".safetensors" else text)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("depth", [900, 100_000])
def test_deep_nesting(model, name, depth):
    with restoring(model / name):
        write_json_text(model / name, b'{"hidden_act":%s}' % (b"[" * depth + b"]" * depth))
        assert not opens(model)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", ["huge", "countless values"])
def test_refusing_a_file_takes_bounded_memory(model, name, kind):
    with restoring(model / name):
        if kind == "huge":
            (model / name).write_bytes((MAX_HEADER_BYTES + 1).to_bytes(8, "little"))
            os.truncate(model / name, 1 << 30)
        else:
            write_json_text(model / name, b'{"a":[%s0]}' % (b"[]," * 3_000_000))
        tracemalloc.start()
        opened, peak = opens(model), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not opened and peak < 32 << 20


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("content", [b"<!DOCTYPE html>", b"version https://git-lfs.github.com/spec/v1\n", bytes(99)])
def test_what_a_failed_download_leaves_is_named(model, name, content):
    with restoring(model / name):
        (model / name).write_bytes(content)
        with pytest.raises(DeltafinError, match=f"{name}.*(download that file again|hf download|git lfs pull)"):
            FolderWeights(model)
