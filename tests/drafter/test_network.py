"""A mistake in the drafter raises no error and only costs speed, so these goldens are its only guard."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest
import torch

from deltafin.checkpoint import layout
from deltafin.checkpoint.drafter import BLOCK, DrafterConfig, Yarn
from deltafin.checkpoint.layout import Format, Role
from deltafin.drafter import drafter as network
from deltafin.drafter.drafter import DSpark
from deltafin.drafter.session import Ask, Session
from deltafin.errors import DeltafinError
from deltafin.install.drafter import open_drafter_folder
from deltafin.install.source import find_drafter
from deltafin.kernels.backend import Situ
from deltafin.storage.sizes import MARKOV_MATRIX, MOST_WAITING_ROWS, DrafterSizes
from drafterkit import (
    CASES,
    MINI_DRAFTER,
    assert_meets_goldens,
    drafter_goldens,
    errors,
    golden_ask,
    golden_taps,
    rows_of,
)
from engines import generate, open_engine, prompt
from support import golden_tensors


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """It streams the spine, K3's head included."""
    with open_engine(root=tmp_path_factory.mktemp("root"), spec=False, state_gb=0, pin_layers=0) as engine:
        yield engine


@pytest.fixture(scope="module")
def bf16(engine):
    return open_drafter_folder(MINI_DRAFTER, engine.config)


@pytest.fixture(scope="module")
def int8(engine):
    return find_drafter(dataclasses.replace(engine.settings, drafter=MINI_DRAFTER), engine.weights)


def opened(weights, engine):
    return contextlib.closing(DSpark(weights, engine.model, engine.drive))


@pytest.fixture
def drafter(bf16, engine):
    with opened(bf16, engine) as drafter:
        yield drafter


@pytest.mark.parametrize("case", CASES)
def test_bf16_meets_the_goldens(drafter, case):
    ask = golden_ask(case)
    assert_meets_goldens(drafter.forward([ask]), case)
    with drafter.matrices.reading([drafter.weights.tensors["context_proj.weight"]]):
        context = drafter.context([ask.session]).numpy()
    assert np.abs(context - drafter_goldens()[f"{case}.context"]).max() < 1e-4


def test_int8_gives_the_same_tokens(int8, engine):
    assert {t.format for t in int8.tensors.values() if t.spec.role is Role.MATRIX} == {Format.INT8}
    with opened(int8, engine) as drafter:
        proposals = drafter.propose([golden_ask(case) for case in CASES])
    for case, proposal in zip(CASES, proposals, strict=True):
        assert proposal.tokens == CASES[case]["tokens"]
        assert np.abs(proposal.confidences - drafter_goldens()[f"{case}.confidence"]).max() < 0.1


def half_split_rope(patch):
    def rotate(x, turns):
        return ours(torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2), turns)

    ours = network.rotate
    patch.setattr(network, "rotate", rotate)


def input_norm_on_the_context(patch):
    def latents(self, prefix, x, turns):
        context = self._norm(x[:-BLOCK], prefix + "input_layernorm")
        return ours(self, prefix, torch.cat([context, x[-BLOCK:]]), turns)

    ours = DSpark._latents
    patch.setattr(DSpark, "_latents", latents)


def no_yarn_factor_in_the_scores(patch):
    patch.setattr(DrafterConfig, "softmax_scale", property(lambda c: (c.nope_dim + c.rope_dim) ** -0.5))


def block_one_position_late(patch):
    ours = DSpark._run_layers
    patch.setattr(
        DSpark, "_run_layers", lambda self, sessions, starts, h: ours(self, sessions, [n + 1 for n in starts], h)
    )


def causal_block(patch):
    def attend(self, q, kv_b, latents):
        return [self._backend.latent_attention(q, kv_b, latents, self.config.softmax_scale)]

    patch.setattr(DSpark, "_attend", attend)


def situ_for_silu(patch):
    patch.setattr(DSpark, "_activation", lambda self, gate, up: self._backend.situ(gate, up, Situ(4, 25)))


def k3s_epsilon_in_the_latent_norms(patch):
    def norm(self, x, module):
        eps = 1e-6 if module.endswith("_a_layernorm") else self.config.norm_eps
        return self._backend.rms_norm(x, self._norms[f"{module}.weight"], eps)

    patch.setattr(DSpark, "_norm", norm)


def plain_rope_frequencies(patch):
    patch.setattr(Yarn, "frequencies", lambda self, dim: [self.theta ** (-n / dim) for n in range(0, dim, 2)])


def no_rope(patch):
    patch.setattr(network, "rotate", lambda x, turns: x)


@pytest.mark.parametrize(
    "mistake",
    [
        half_split_rope,
        input_norm_on_the_context,
        no_yarn_factor_in_the_scores,
        block_one_position_late,
        causal_block,
        situ_for_silu,
        k3s_epsilon_in_the_latent_norms,
        plain_rope_frequencies,
        no_rope,
    ],
)
def test_every_case_of_the_goldens_catches(mistake, bf16, engine, monkeypatch):
    mistake(monkeypatch)
    with opened(bf16, engine) as drafter:
        assert min(errors(drafter.forward([golden_ask(case)]), case)["logits"] for case in CASES) > 100


def test_the_taps_are_the_outputs_of_the_named_layers_and_not_of_those_before(drafter):
    def run(shift):
        taps = golden_tensors()["len17.layer_out"][:, [layer + shift for layer in drafter.taps]]
        return drafter.forward([golden_ask("prefix17", Session().extended(0, taps.reshape(17, -1)))])

    assert_meets_goldens(run(0), "prefix17")
    assert errors(run(-1), "prefix17")["logits"] > 100


def test_neither_a_block_nor_a_rejected_row_stays_in_a_session(drafter):
    taps, rejected = golden_taps("prefix17"), golden_taps("random300")[:5]
    (first,) = drafter.propose([golden_ask("prefix9", Session().extended(0, np.concatenate([taps[:9], rejected])))])
    assert first.tokens == CASES["prefix9"]["tokens"] and (rows_of(first.session), first.session.waiting_rows) == (9, 0)
    session = first.session.extended(9, rejected).extended(9, taps[9:])
    assert_meets_goldens(drafter.forward([golden_ask("prefix17", session)]), "prefix17")


def test_a_session_gives_the_goldens_however_its_rows_arrived(drafter):
    taps, session = golden_taps("random300"), Session()
    for start in range(0, len(taps), 7):
        (session,) = drafter.settle([session.extended(start, taps[start : start + 7])])
        assert session.waiting_rows <= MOST_WAITING_ROWS
    assert session.latents and session.waiting
    restored = Session.from_arrays({name: values.copy() for name, values in session.arrays().items()})
    assert_meets_goldens(drafter.forward([golden_ask("random300", restored)]), "random300")


def test_rows_after_a_gap_keep_their_positions(drafter):
    """Attention sees only distances, so a session that lacks its start drafts as if the text began after the gap."""
    late = Ask(Session().extended(1000, golden_taps("prefix17")), [0] * 1017 + [CASES["prefix17"]["anchor"]])
    assert_meets_goldens(drafter.forward([late]), "prefix17")
    taps = golden_taps("random300")
    (whole,), (holed,) = (
        drafter.settle([session])
        for session in (Session().extended(0, taps), Session().extended(0, taps[:9]).extended(200, taps[200:]))
    )
    assert [(run.start, run.end) for run in holed.latents] == [(0, 9), (200, 300)]
    assert np.allclose(holed.latents[1].values, whole.latents[0].values[200:], atol=1e-5)


def test_it_drafts_from_an_empty_session(drafter):
    (proposal,) = drafter.propose([Ask(Session(), prompt())])
    assert len(proposal.tokens) == BLOCK and all(0 <= chance <= 1 for chance in proposal.confidences)


def test_a_batch_meets_the_goldens_of_each_sequence(drafter):
    asks = [golden_ask(case) for case in CASES]
    asks[1] = asks[1]._replace(session=drafter.propose([asks[1]])[0].session)  # nothing waits in this one
    forward = drafter.forward(asks)
    for index, case in enumerate(CASES):
        assert_meets_goldens(forward, case, index)


def matrix_bytes(drafter, asks, monkeypatch):
    """What a draft reads of the drafter's matrices, and its logits."""
    spans, read = [], drafter.reader.read
    with monkeypatch.context() as patch:
        patch.setattr(drafter.reader, "read", lambda span, buffer: (spans.append(span), read(span, buffer))[1])
        logits = drafter.forward(asks).logits.tobytes()
    matrices = {b.span for t in drafter.weights.tensors.values() if t.spec.role is Role.MATRIX for b in t.blocks}
    return sum(span.length for span in spans if span in matrices), logits


def test_one_read_serves_a_batch_and_pinning_changes_no_bit(int8, engine, monkeypatch):
    asks = [golden_ask(case) for case in CASES]
    with opened(int8, engine) as drafter:
        streamed, markov = DrafterSizes(drafter.config).pinned_bytes, int8.tensors[MARKOV_MATRIX].nbytes
        read, logits = matrix_bytes(drafter, asks, monkeypatch)
        assert read == streamed + markov
        drafter.pin(True)
        assert [matrix_bytes(drafter, asks, monkeypatch) for _ in range(2)] == [(streamed, logits), (0, logits)]
        drafter.pin(False)
        assert matrix_bytes(drafter, asks, monkeypatch) == (streamed, logits)


@pytest.mark.parametrize("pinned", [False, True])
def test_matrices_of_many_blocks_meet_the_goldens(bf16, engine, pinned):
    cut = {
        name: dataclasses.replace(tensor, block_rows=24)
        for name, tensor in bf16.tensors.items()
        if tensor.spec.role is not Role.VECTOR and "kv_b_proj" not in name
    }
    with opened(dataclasses.replace(bf16, tensors=bf16.tensors | cut), engine) as drafter:
        drafter.pin(pinned)
        for _ in range(2):
            assert_meets_goldens(drafter.forward([golden_ask("prefix9")]), "prefix9")


def test_a_pinned_head_is_not_read_again(bf16):
    with open_engine(spec=False, state_gb=0) as engine, opened(bf16, engine) as drafter:
        generate(engine, prompt(), 1)
        head = engine.model.spine.matrices[layout.head_unit(engine.config)]["lm_head.weight"]
        assert engine.model.spine.holds(head)
        before = engine.bytes_read
        engine.model.embed([0, 829])
        embedding = engine.bytes_read - before
        assert_meets_goldens(drafter.forward([golden_ask("prefix9")]), "prefix9")
        assert engine.bytes_read - before == 2 * embedding


def test_a_damaged_block_is_named_and_the_next_draft_is_sound(int8, engine, tmp_path):
    tensor = int8.tensors["layers.1.mlp.up_proj.weight"]
    copy = shutil.copyfile(tensor.path, tmp_path / "copy")
    moved = int8.tensors | {tensor.spec.name: dataclasses.replace(tensor, path=copy)}
    data = bytearray(copy.read_bytes())
    data[tensor.offset + 5] ^= 1
    with opened(dataclasses.replace(int8, tensors=moved), engine) as drafter:
        drafter.pin(True)
        copy.write_bytes(data)
        with pytest.raises(DeltafinError, match="copy is damaged") as refusal:
            drafter.propose([golden_ask("prefix9")])
        assert int8.repair in str(refusal.value)
        shutil.copyfile(tensor.path, copy)
        assert drafter.propose([golden_ask("prefix9")])[0].tokens == CASES["prefix9"]["tokens"]
