"""The packed spine: bf16's bits in fewer bytes, which can stand in for the bf16 spine everywhere."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import checkpoints
import installing
import support
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.releases import k3_config
from deltafin.checkpoint.weights import Block, Span
from deltafin.engine.engine import Engine
from deltafin.errors import DeltafinError
from deltafin.install.adopt import adopt
from deltafin.install.component import SetupOptions
from deltafin.install.maintenance import read_status, remove, verify
from deltafin.install.setup import preview
from deltafin.install.spine import SpineComponent, convert
from deltafin.install.spine_file import SpineStore, file_bytes
from deltafin.kernels import native
from deltafin.settings import SpineKind
from deltafin.storage.spine import decode_block, encode_block
from engines import all_logits, generate, prompt
from installing import flip_bit, given_install, install, on_tiny, settings, setup_script, weights

BF16, PACKED = SpineKind.BF16, SpineKind.PACKED


def files(root, folder):
    return {path.name: path.read_bytes() for path in (root / folder).glob("[!.]*")}


def packed_alone(mode="full"):
    stored = given_install(mode, spines=[PACKED])
    remove(settings(), BF16)
    return stored


def engine_on(spine, **variables):
    own = settings(**{"K3_SPINE": spine, "K3_MODELING": "builtin", "K3_THREADS": 1} | variables)
    return Engine(installing.open_weights(own), own)


def packed_block(stored, unit):
    return next(b for tensor in stored.tensors(PACKED, unit) for b in tensor.blocks if b.format is Format.PACKED)


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result


@on_tiny
def test_the_scripts_pack_remove_bf16_and_make_it_again_byte_for_byte(hub, root):
    given_install()
    released = files(root, "k3-resident")
    support.assert_refused(setup_script("--remove", "bf16"), "--to packed")
    assert "--remove bf16" in succeeded(support.run_script("convert_spine_int8.py", "--to", "packed")).stdout
    succeeded(setup_script("--remove", "bf16"))
    support.assert_refused(setup_script("--remove", "packed"), "only copy", "--to bf16")
    assert "All is well" in succeeded(setup_script("--verify")).stdout
    status = succeeded(setup_script(*installing.NO_FLOOR)).stdout
    assert "replaced by the packed spine" in status and "full, complete" in status and "to finish" not in status
    assert files(root, "k3-resident") == {} and hub.ranges() == []
    with weights(K3_SPINE="bf16") as opened:
        assert opened.spine == "packed" and "--to bf16" in opened.notices()[0]

    succeeded(support.run_script("convert_spine_int8.py", "--to", "bf16"))
    install(None)
    assert files(root, "k3-resident") == released
    remove(settings(), PACKED)
    assert files(root, "k3-resident-packed") == {} and verify(settings()).problems == []


def test_a_run_on_packed_gives_bf16s_reply_and_continues_from_its_saved_state():
    given_install(spines=[PACKED])
    with engine_on("bf16") as engine:
        expected, _, _ = generate(engine, prompt("len70"), 3)
    remove(settings(), BF16)
    ids = ",".join(map(str, prompt("len70")))
    run = support.run_script(
        "kimi_run.py", "--prompt-ids", ids, "--max-new", 3, "--json", env={"K3_MODELING": "builtin"}
    )
    result = json.loads(succeeded(run).stdout)
    assert (result["setup"]["spine"], result["ids"], result["stats"]["reused_tokens"]) == ("packed", expected, 70)
    assert "Lossy" not in run.stderr


@pytest.mark.parametrize("modeling", support.LAYER_CLASSES)
def test_packed_gives_bf16s_logits_streamed_and_pinned_in_its_own_size(modeling, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(layout, "EMBEDDING_BLOCK_BYTES", 3000)
    stored = adopt(settings(), support.MINI)
    convert(settings(), PACKED)
    blocks = [b for unit in stored.units for t in stored.tensors(PACKED, unit) if t.lengths for b in t.blocks]
    assert {block.format for block in blocks} == {Format.PACKED, Format.BF16}
    assert any(b.format is Format.PACKED and b.span.length > b.rows * b.format.row_bytes(b.columns) for b in blocks)

    shared = {"K3_MODELING": modeling, "K3_STATE_GB": 0, "K3_PASS_TOKENS": 9, "K3_PREFETCH": 1}
    with engine_on("bf16", **shared) as engine:
        expected, bf16_bytes = all_logits(engine, prompt()), engine.plan.pinned_bytes
    for pinned in (0, 99):
        with engine_on("packed", K3_PIN_LAYERS=pinned, **shared) as engine:
            assert all_logits(engine, prompt()).tobytes() == expected.tobytes()
            held = [m for pieces in engine.model.spine._pinned.values() for _, m in pieces]
            assert sum(matrix.data.numel() for matrix in held) == engine.plan.pinned_bytes < bf16_bytes
            assert bool(held) == bool(pinned)


def test_it_takes_at_most_077_of_bf16(tmp_path):
    config = ModelConfig.parse(k3_config())
    k3 = {kind: sum(file_bytes(config, unit, kind) for unit in layout.units(config)) for kind in (PACKED, BF16)}
    assert k3[PACKED] <= 0.77 * k3[BF16]
    wide = {"hidden_size": 512, "vocab_size": 4096}
    adopt(settings(), checkpoints.write_tiny(tmp_path / "model", **wide))
    convert(settings(), PACKED)
    with weights() as packed, weights(K3_SPINE="bf16") as released:
        for unit in (layout.head_unit(packed.config), layout.embedding_unit(packed.config)):
            assert packed.tensors(unit)[-1].nbytes <= 0.77 * released.tensors(unit)[-1].nbytes


@given(st.integers(1, 5), st.integers(1, 200), st.sampled_from([0x0080, 0x0700, 0x7F80]), st.integers(0, 99))
def test_any_block_comes_back_and_never_grows(rows, columns, exponent_bits, seed):
    values = np.random.default_rng(seed).integers(0, 1 << 16, (rows, columns), np.uint16) & (0x807F | exponent_bits)
    library = native.load(settings())
    data = encode_block(library, Format.PACKED, values, rows)
    stored_as = Format.PACKED if len(data) < values.nbytes else Format.BF16
    block = Block(0, rows, columns, stored_as, Span(None, 0, len(data)), None)
    assert len(data) <= values.nbytes and decode_block(library, block, data).tobytes() == values.tobytes()


@on_tiny
def test_lossy_spines_made_from_packed_are_those_made_from_bf16(root):
    given_install("stream")
    lossy = [kind for kind in SpineKind if kind.is_lossy]
    for kind in SpineKind:
        convert(settings(), kind)
    expected = [files(root, f"k3-resident-{kind}") for kind in lossy]
    remove(settings(), BF16)
    for kind in lossy:
        assert convert(settings(), kind).bytes_read == 0 < remove(settings(), kind)
        convert(settings(), kind)
    assert [files(root, f"k3-resident-{kind}") for kind in lossy] == expected


@on_tiny
def test_bf16_stays_unless_the_packed_spine_reads_back(root):
    stored = given_install("stream", spines=[PACKED])
    released, span = files(root, "k3-resident"), packed_block(stored, 2).span
    flip_bit(span.path, span.offset)
    with pytest.raises(DeltafinError, match="is damaged"):
        remove(settings(), BF16)
    assert files(root, "k3-resident") == released


@on_tiny
def test_packed_stays_unless_the_bf16_spine_reads_back(root):
    stored = given_install("stream", spines=[PACKED])
    packed, tensor = files(root, "k3-resident-packed"), stored.tensors(BF16, 2)[3]
    flip_bit(tensor.path, tensor.offset)
    with pytest.raises(DeltafinError, match="is damaged"):
        remove(settings(), PACKED)
    assert files(root, "k3-resident-packed") == packed


@on_tiny
def test_a_removal_of_bf16_that_was_stopped_is_finished_and_not_undone(root, monkeypatch):
    def stop_halfway(store):
        store.paths(0)[0].unlink()
        raise KeyboardInterrupt

    given_install("stream", spines=[PACKED])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SpineStore, "remove", stop_halfway)
        remove(settings(), BF16)
    assert verify(settings()).problems == []
    install(None)
    assert files(root, "k3-resident") == {}


@on_tiny
def test_the_plan_has_room_for_bf16_files_that_are_made_again():
    stored = given_install(spines=[PACKED])
    path = stored.spines[BF16].paths(2)[0]
    nbytes = path.stat().st_size
    path.unlink()
    choice = preview(settings(), SetupOptions(keep_free=0))
    assert choice.download_bytes == 0 and choice.needs[0].download >= nbytes
    assert "--remove bf16" in choice.notes[-1]


@on_tiny
def test_a_packed_spine_that_is_only_begun_replaces_nothing(root):
    stored = given_install("stream")
    released = files(root, "k3-resident")
    SpineComponent(stored).convert(PACKED, [0])
    shutil.rmtree(root / "k3-resident")
    install(None)
    assert files(root, "k3-resident") == released and len(files(root, "k3-resident-packed")) == 1


@on_tiny
def test_a_block_that_does_not_unpack_to_its_source_is_never_written(root, monkeypatch):
    given_install("stream")
    encode = native.Library.encode
    monkeypatch.setattr(native.Library, "encode", lambda self, stored_as, rows: encode(self, stored_as, rows ^ 1))
    with pytest.raises(DeltafinError, match="changed while it was being packed"):
        convert(settings(), PACKED)
    assert files(root, "k3-resident-packed") == {}


@on_tiny
def test_an_adopted_folder_keeps_its_bf16_spine():
    given_install("folder", spines=[PACKED])
    with pytest.raises(DeltafinError, match="never writes to; it cannot be removed apart from the experts"):
        remove(settings(), BF16)
    assert convert(settings(), BF16).bytes_read == 0 < remove(settings(), PACKED)


@on_tiny
def test_damage_to_the_only_copy_is_found_and_costs_one_block_of_download(hub, root):
    stored = packed_alone()
    convert(settings())
    good, block = files(root, "k3-resident-packed"), packed_block(stored, 3)
    flip_bit(block.span.path, block.span.offset + 5)
    with pytest.raises(DeltafinError, match="is damaged"), engine_on("packed") as engine:
        all_logits(engine, [1, 2, 3])
    (problem,) = verify(settings()).problems
    assert str(block.span.path) in problem
    install(None)
    assert len(hub.ranges()) <= 2 and sum(hub.sent) <= block.released_bytes + 100_000
    assert (files(root, "k3-resident-packed"), files(root, "k3-resident")) == (good, {})
    assert verify(settings()).problems == []


@on_tiny
def test_a_deleted_packed_file_is_named_and_fetched_again(root):
    stored = packed_alone()
    good = files(root, "k3-resident-packed")
    stored.spines[PACKED].paths(2)[0].unlink()
    with pytest.raises(DeltafinError, match="k3-resident-packed/layer-02.*setup_k3.py"):
        weights()
    assert "k3-resident-packed/layer-02" in verify(settings()).problems[0]
    install(None)
    assert (files(root, "k3-resident-packed"), files(root, "k3-resident")) == (good, {})


@on_tiny
@pytest.mark.parametrize("victim", [BF16, PACKED])
def test_with_both_there_either_is_mended_from_the_other(victim, hub, root):
    stored = given_install(spines=[PACKED])
    folder, tensor = stored.spines[victim].folders[0].name, stored.tensors(victim, 4)[3]
    good = files(root, folder)
    flip_bit(tensor.path, tensor.offset)
    assert len(verify(settings()).problems) == 1
    install(None)
    assert files(root, folder) == good and hub.ranges() == []


@on_tiny
def test_a_bf16_spine_that_was_deleted_by_hand_is_not_made_again(hub, root):
    given_install(spines=[PACKED])
    shutil.rmtree(root / "k3-resident")
    assert verify(settings()).problems == []
    install(None)
    assert files(root, "k3-resident") == {} and hub.ranges() == []


@on_tiny
def test_a_bf16_spine_that_was_copied_back_by_hand_is_kept(root, tmp_path):
    given_install("stream")
    backup = shutil.copytree(root / "k3-resident", tmp_path / "k3-resident")
    convert(settings(), PACKED)
    remove(settings(), BF16)
    shutil.copytree(backup, root / "k3-resident", dirs_exist_ok=True)
    install(None)
    assert files(root, "k3-resident") == files(tmp_path, "k3-resident")


@on_tiny
def test_a_streaming_install_is_finished_and_matched_with_the_source_without_bf16(root):
    packed_alone("stream")
    install("full")
    status = read_status(settings())
    assert status.complete and status.shards_checked == status.shards and files(root, "k3-resident") == {}


@pytest.mark.slow
def test_a_block_that_arrived_wrong_is_repaired_after_it_was_packed(hub, root):
    source = installing.FolderWeights(support.MINI).tensors(2)[3]
    hub.fault = installing.flip_in_transit(source.path.name, source.offset + 8)
    install("stream")
    convert(settings(), PACKED)
    convert(settings(), SpineKind.INT4)
    remove(settings(), BF16)
    wrong = files(root, "k3-resident-int4")
    install("full")
    assert verify(settings()).problems == [] and files(root, "k3-resident") == {}
    assert [name[:8] for name, data in files(root, "k3-resident-int4").items() if data != wrong[name]] == ["layer-02"]
    convert(settings(), BF16)
    installing.assert_holds_checkpoint()


@on_tiny
def test_two_wrong_blocks_in_one_packed_unit_are_repaired_in_one_round(hub, monkeypatch):
    wrong = installing.FolderWeights(installing.tiny()).tensors(2)[3:5]
    faults = [installing.flip_in_transit(tensor.path.name, tensor.offset + 8) for tensor in wrong]
    hub.fault = lambda request: any(fault(request) for fault in faults)
    given_install("stream").spines[BF16].paths(2)[0].unlink()
    install("stream")
    convert(settings(), PACKED)
    remove(settings(), BF16)
    monkeypatch.setattr("deltafin.install.remote.ATTEMPTS", 1)
    install(None, layers=[2])
    assert verify(settings()).problems == []


@on_tiny
def test_every_spine_moves_with_k3_spine_dir(root, tmp_path):
    packed_alone("stream")
    convert(settings(), SpineKind.INT6)
    before = [files(root, f"k3-resident-{kind}") for kind in ("packed", "int6")]
    install(None, K3_SPINE_DIR=tmp_path / "fast")
    assert [files(tmp_path / "fast", f"k3-resident-{kind}") for kind in ("packed", "int6")] == before
    assert not list(root.glob("k3-resident*/*.spine")) and files(tmp_path / "fast", "k3-resident") == {}
