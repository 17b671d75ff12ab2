"""Engines on small checkpoints, in the test's own process."""

import copy
import dataclasses
import functools
import json
import threading
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.engine.cache.snapshot import Snapshot
from deltafin.engine.engine import Engine
from deltafin.engine.passes import Pass
from deltafin.engine.request import Prompt, Request
from deltafin.engine.sequence import Listener, PrefillPosition, Segment, Sequence
from deltafin.engine.speculation import Draft
from deltafin.errors import Cancelled
from deltafin.pictures.reader import PictureReader
from deltafin.settings import Settings
from deltafin_bench.generation import Tokens, forced_logits
from drafterkit import rows_of
from support import MINI, golden_prompts
from visionkit import picture_bytes

SMALL_INDEXER = {"index_topk": 6, "index_num_heads": 9, "index_head_dim": 11}


@functools.cache
def _mini_weights(*block_sizes):
    """Reading its headers is half of an engine's start. Tests may change the sizes, which shape the result."""
    return FolderWeights(MINI)


def open_engine(folder=MINI, cache_experts=True, drafter_weights=None, **changes):
    settings = dataclasses.replace(Settings.from_env(), **({"modeling": "builtin"} | changes))
    if folder == MINI:
        weights = copy.copy(_mini_weights(layout.BLOCK_BYTES, layout.EMBEDDING_BLOCK_BYTES))
    else:
        weights = FolderWeights(Path(folder))
    return Engine(weights, settings, cache_experts=cache_experts, drafter_weights=drafter_weights)


def prompt(name="len17"):
    return golden_prompts()[name]["ids"]


def with_pictures(engine, parts, **fields):
    """A request for `parts`, which are ids and the names of golden pictures."""
    vision, ids, pictures = engine.weights.vision(), [], []
    reader = PictureReader(vision.preprocessor, engine.settings)
    for part in parts:
        if isinstance(part, str):
            pictures.append((len(ids), reader.read(picture_bytes(part), part)))
        ids += [vision.tower.placeholder_id] * pictures[-1][1].tokens if isinstance(part, str) else [part]
    return Request(ids, pictures=pictures, **fields)


def add_indexer(folder, topk):
    """Make a copy of the golden checkpoint a K3.1, with random indexers."""
    document = json.loads((folder / "config.json").read_text())
    layers = document["text_config"]["linear_attn_config"]["full_attn_layers"]
    document["text_config"]["dsa_config"] = SMALL_INDEXER | {"dsa_layers": layers, "index_topk": topk}
    (folder / "config.json").write_text(json.dumps(document))
    config, index = ModelConfig.parse(document), json.loads((folder / "model.safetensors.index.json").read_text())
    random = torch.Generator().manual_seed(0)
    for layer in config.mla_layers:
        specs = layout.unit_specs(config, layer)
        shard = index["weight_map"][specs[0].name]
        added = {s.name: torch.randn(s.shape, generator=random).bfloat16() for s in specs if ".indexer." in s.name}
        save_file({name: t.clone() for name, t in load_file(folder / shard).items()} | added, folder / shard)
        index["weight_map"] |= dict.fromkeys(added, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def generate(engine, ids, max_new, **fields):
    """The new ids, their logits and the finished generation."""
    with Tokens(engine, Request(ids, max_new, **({"keep_logits": True} | fields))) as generation:
        tokens = list(generation)
    logits = np.stack([token.logits for token in tokens]) if tokens and tokens[0].logits is not None else None
    return [token.id for token in tokens], logits, generation


def all_logits(engine, ids):
    return np.concatenate(list(forced_logits(engine, ids)))


_cold_runs, _plain_engines = {}, {}


@pytest.fixture(scope="module")
def one_engine_for_cold_runs(tmp_path_factory):
    """For a module with many of them: most of a short run's time is the first reading of the weights."""
    with open_engine(spec=False, state_gb=0, root=tmp_path_factory.mktemp("cold")) as _plain_engines["builtin"]:
        yield
    _plain_engines.clear()


def cold_run(modeling, ids, max_new):
    """A plain run with no drafts and no saved state, which every other schedule must equal bit for bit."""
    if len(_cold_runs.get((modeling, ids), [()])[0]) < max_new:  # a shorter reply is the start of a longer one
        shared = _plain_engines.get(modeling)
        with nullcontext(shared) if shared else open_engine(modeling=modeling, spec=False, state_gb=0) as engine:
            engine.saves.states.trim(0)
            reply, logits, generation = generate(engine, ids, max_new)
        assert generation.stats.reused_tokens == 0
        _cold_runs[modeling, ids] = reply, logits
    return tuple(part[:max_new] for part in _cold_runs[modeling, ids])


def assert_equals_cold_run(result, ids, modeling="builtin"):
    cold_ids, cold_logits = cold_run(modeling, tuple(ids), len(result[0]))
    assert result[0] == cold_ids
    assert result[1].tobytes() == cold_logits.tobytes()


def interrupt(engine, request, when):
    """Run until `when(progress)` holds, cancel, and return the tokens so far."""
    cancel, tokens = threading.Event(), []
    with pytest.raises(Cancelled), Tokens(engine, request, cancel, lambda p: when(p) and cancel.set()) as generation:
        for token in generation:
            tokens.append(token)
    return tokens


def bare_pass(model, ids, before=None, draft=()):
    """The outcome of taking what `before` lacks of `ids` through the model, with no engine around it."""
    sequence = Sequence(Request(ids))
    sequence.state_between_passes = (
        before.trimmed() if before else Snapshot(Prompt(()), PrefillPosition(), model.empty_states)
    )
    segment = Segment(sequence, sequence.state_between_passes.position.end, len(ids), tuple(draft))
    batch = Pass(model, [segment], features={}, tapped=())
    while not batch.at_head:
        batch.run_layer(None)
    (outcome,) = batch.finish()
    return outcome


class Recorder(Listener):
    """A sequence, and all that was heard of it. It ends the reply after `limit` tokens."""

    def __init__(self, request, limit=None):
        self.sequence, self.limit = Sequence(request, self), limit
        self.tokens, self.prompt_logits, self.progress = [], [], []

    def on_progress(self, progress):
        self.progress.append(progress)

    def on_prompt_logits(self, logits):
        self.prompt_logits.append(logits.copy())

    def on_token(self, token):
        self.tokens.append(token)
        return len(self.tokens) == self.limit

    @property
    def result(self):
        return [token.id for token in self.tokens], np.stack([token.logits for token in self.tokens])


def run_together(engine, *requests):
    """Each request, or Recorder, as an answer of its own. Returns the recorders once all have ended."""
    recorders = [item if isinstance(item, Recorder) else Recorder(item) for item in requests]
    for recorder in recorders:
        engine.submit(recorder.sequence)
    while engine.scheduler.line():
        engine.step()
    return recorders


class ScriptedDrafter:
    """Proposes a recorded text, wrongly at the positions in `wrong`."""

    def __init__(self, text, wrong=()):
        self.text = [token ^ (position in wrong) for position, token in enumerate(text)]

    def propose(self, tokens, limit):
        return Draft(self.text[len(tokens) : len(tokens) + limit])


class WatchedDrafter:
    """Becomes an engine's only drafter. It runs the real model drafter, and keeps what that knew and said each time.

    With `texts`, its guesses are replaced by those of the one that fits, wrongly at the positions in `wrong`.
    """

    def __init__(self, engine, *texts, wrong=()):
        self.real, self.texts, self.wrong = engine.drafters.model, texts, wrong
        self.taps, self.settle = self.real.taps, self.real.settle
        self.asked = {}  # by the ids: the rows of the session, and the real proposal
        engine.drafters.text, engine.drafters.model = None, self

    @property
    def first_rows(self):
        return next(iter(self.asked.values()))[0]

    def propose(self, asks):
        proposals = self.real.propose(asks)
        self.asked |= {tuple(ask.ids): (rows_of(ask.session), real) for ask, real in zip(asks, proposals, strict=True)}
        return list(map(self._replaced, asks, proposals))

    def _replaced(self, ask, proposal):
        if (text := next((text for text in self.texts if text[: len(ask.ids)] == list(ask.ids)), None)) is None:
            return proposal
        tokens = ScriptedDrafter(text, self.wrong).propose(ask.ids, len(proposal.tokens)).tokens
        return proposal._replace(tokens=[*tokens, *proposal.tokens[len(tokens) :]])
