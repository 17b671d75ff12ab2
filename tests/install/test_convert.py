"""The int8 spine, and the choice between the spines."""

import numpy as np
import pytest

import installing
import support
from deltafin.checkpoint import layout
from deltafin.engine.engine import Engine
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.maintenance import read_status, remove, verify
from deltafin.install.spine import convert
from deltafin.kernels import native
from deltafin.settings import SpineKind
from engines import all_logits
from installing import given_install, install, on_tiny, read_span, settings, weights
from support import slow


def tensor_bytes(tensor):
    return b"".join(read_span(block.span) for block in tensor.blocks)


def test_int8_meets_the_lossy_bound():
    given_install("folder")
    assert "GB/s" in support.run_script("convert_spine_int8.py").stdout
    logits, golden = map(np.concatenate, zip(*map(installing.forced_logits, ("len17", "len70")), strict=True))
    error = np.median(np.linalg.norm(logits - golden, axis=1) / np.linalg.norm(golden, axis=1))
    assert 1e-3 < error < 0.04
    assert np.mean(logits.argmax(axis=1) == golden.argmax(axis=1)) >= 0.9


def test_only_matrices_change_however_they_are_cut_into_blocks(hub, monkeypatch):
    with monkeypatch.context() as other_release:
        other_release.setattr(layout, "BLOCK_BYTES", 3000)
        hub.serve(installing.tiny())
        stored = install("stream")
        convert(settings())
    assert verify(settings()).problems == []
    for unit in stored.units:
        for source, made in zip(
            stored.tensors(SpineKind.BF16, unit), stored.tensors(SpineKind.INT8, unit), strict=True
        ):
            expected = tensor_bytes(source)
            kept = ("norm", "res_proj", "embed_tokens", "moe.gate.", "conv1d", "A_log", "dt_bias")
            if not any(word in source.spec.key for word in kept):
                rows = np.frombuffer(expected, np.uint16).reshape(source.spec.shape)
                expected = native.load(settings()).encode(layout.Format.INT8, rows).tobytes()
            assert tensor_bytes(made) == expected, source.spec.name
    assert any(tensor.block_count > 1 for tensor in stored.tensors(SpineKind.INT8, 0))
    own, logits = settings(K3_SPINE="bf16", K3_MODELING="builtin", K3_THREADS=1), []
    for folder in (None, installing.tiny()):
        with Engine(installing.open_weights(own, folder), own) as engine:
            logits.append(all_logits(engine, [1, 2, 3]).tobytes())
    assert logits[0] == logits[1]


@on_tiny
def test_a_spine_with_larger_blocks_than_this_release_makes_can_be_converted(monkeypatch):
    stored = given_install("stream")
    monkeypatch.setattr(layout, "BLOCK_BYTES", 3000)
    convert(settings())
    before, after = (sum(t.block_count for t in stored.tensors(kind, 0)) for kind in (SpineKind.BF16, SpineKind.INT8))
    assert after > before and verify(settings()).problems == []


@on_tiny
def test_int4_keeps_the_latent_projections_and_the_head_in_int8_and_o_proj_in_int6():
    stored, found = given_install("stream", spines=["int4"]), set()
    wider = {"routed_expert_down_proj": "INT8", "routed_expert_up_proj": "INT8", "lm_head": "INT8", "o_proj": "INT6"}
    for unit in stored.units:
        for source, made in zip(stored.exact_tensors(unit), stored.tensors(SpineKind.INT4, unit), strict=True):
            if made.spec.role is layout.Role.MATRIX:
                found.add(module := made.spec.key.split(".")[-2])
                rows = np.frombuffer(tensor_bytes(source), np.uint16).reshape(source.spec.shape)
                assert made.format.value == wider.get(module, "INT4"), made.spec.name
                assert tensor_bytes(made) == stored.library.encode(made.format, rows).tobytes()
    assert found > wider.keys() and set(stored.spines[SpineKind.INT4].versions().values()) == {2}


@on_tiny
def test_auto_picks_int8_once_it_is_complete_and_says_so(root):
    given_install()
    with pytest.raises(DeltafinError, match="convert_spine_int8.py"):
        weights(K3_SPINE="int8")
    with pytest.raises(DeltafinError, match="convert_spine_int8.py"):
        installing.open_weights(settings(K3_SPINE="int8"), support.MINI)
    whole = convert(settings()).bytes_read
    with weights() as auto, weights(K3_SPINE="bf16") as released:
        assert (auto.spine, released.spine) == ("int8", "bf16") and auto.identity != released.identity
        assert "Using the int8 spine" in auto.notices()[0]
    next(root.glob("k3-resident-int8/layer-02*")).unlink()
    with weights() as auto:
        assert auto.spine == "bf16" and "unfinished" in auto.notices()[0]
    assert 0 < convert(settings()).bytes_read < whole / 3
    assert convert(settings()).bytes_read == 0


@on_tiny
def test_int8_runs_without_the_bf16_spine_and_is_then_not_removed():
    stored = given_install(spines=["int8"])
    stored.spines[SpineKind.BF16].remove()
    with weights() as opened:
        assert opened.spine == "int8"
    with pytest.raises(DeltafinError, match="the released one is not"):
        remove(settings(), SpineKind.INT8)


@on_tiny
def test_space_is_checked_first(root, monkeypatch):
    given_install("stream")
    monkeypatch.setattr(filesystem, "free_bytes", lambda path: 1_000_000)
    with pytest.raises(DeltafinError, match="free .* bytes"):
        convert(settings())
    assert not (root / "k3-resident-int8").exists()


@on_tiny
def test_a_damaged_source_is_never_converted():
    stored = given_install("stream")
    matrix = stored.tensors(SpineKind.BF16, 0)[3]
    installing.flip_bit(matrix.path, matrix.offset)
    with pytest.raises(DeltafinError, match="is damaged"):
        convert(settings())
    assert stored.tensors(SpineKind.INT8, 0) is None


@on_tiny
def test_auto_takes_int8_then_packed_then_bf16_and_never_a_lower_rung():
    given_install("stream")
    taken = []
    for kind in (SpineKind.INT4, SpineKind.INT6, SpineKind.PACKED, SpineKind.INT8):
        with pytest.raises(DeltafinError, match=f"the {kind} spine is not there"):
            weights(K3_SPINE=kind)
        convert(settings(), kind)
        with weights() as auto:
            taken.append(auto.spine)
    assert taken == ["bf16", "bf16", "packed", "int8"]
    identities = {}
    for kind in SpineKind:
        with weights(K3_SPINE=kind) as opened:
            identities.setdefault(opened.identity, []).append(opened.spine)
    assert list(identities.values()) == [["bf16", "packed"], ["int8"], ["int6"], ["int4"]]


def test_each_rung_loses_more_than_the_one_above_and_start_up_says_that_it_is_lossy(capsys):
    given_install("folder")
    errors = []
    for kind in (SpineKind.INT8, SpineKind.INT6, SpineKind.INT4):
        convert(settings(), kind)
        logits, golden = installing.forced_logits("len17", K3_SPINE=kind)
        errors.append(np.median(np.linalg.norm(logits - golden, axis=1) / np.linalg.norm(golden, axis=1)))
        assert f"Lossy:   the {kind} spine\n" in capsys.readouterr().err
    assert 0 < errors[0] < errors[1] < errors[2] < 0.5


@on_tiny
@pytest.mark.parametrize("kind", [slow(SpineKind.INT6), SpineKind.INT4])
def test_a_lower_rung_is_shown_verified_mended_and_removed(kind, hub):
    stored = given_install()
    assert f"set K3_SPINE {kind}" in support.run_script("convert_spine_int8.py", "--to", kind.upper()).stdout
    assert any(line.startswith(f"{kind} spine") and "6 of 6" in line for line in read_status(settings()).lines())
    victim = stored.tensors(kind, 2)[3]
    good = victim.path.read_bytes()
    installing.flip_bit(victim.path, victim.offset)
    (problem,) = verify(settings()).problems
    install(None)
    assert str(victim.path) in problem and victim.path.read_bytes() == good and hub.ranges() == []
    assert installing.setup_script("--remove", kind).returncode == 0 and not stored.has_files(kind)
