"""Work that macOS aborts in silence is noticed, and can be done again with the same bits."""

import pytest
import torch

import gpus
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format
from deltafin.errors import DeviceAborted
from deltafin.kernels.backend import Matrix
from deltafin.kernels.metal import BATCH_WORK
from deltafin.kernels.probe import SeededInputs
from deltafin.model.trial import TrialLayer
from kernel_cases import normal, same_bits
from metal_emulation import EmulatedMps, Runner
from support import MINI


@pytest.fixture
def mps():
    return EmulatedMps()


@pytest.fixture
def metal(mps):
    with gpus.opened("foreign-metal", mps) as backend:
        yield backend


def small_job(metal):
    """Our kernels and torch's operations in turn, a weight that is pinned, and a value that is read half way."""
    streamed = SeededInputs(metal).matrix(Format.BF16, 6, 8)
    pinned = Matrix(Format.BF16, 6, 8, metal.device_buffer(96).copy_(streamed.data))
    x = metal.matmul(metal.to_device(normal(2, 8)), streamed)
    metal.finish_reading()
    order = metal.to_host(torch.sort(x).indices)
    y = metal.matmul(torch.cat([metal.sigmoid(x), x[:, :2]], 1) + 1, pinned)
    return metal.to_host(y.gather(1, metal.to_device(order)) * 2)


def test_an_abort_at_any_command_is_noticed_and_the_work_is_redone_with_the_same_bits(metal, mps, capsys):
    start = mps.commands
    expected = small_job(metal)
    assert mps.unguarded_copies == []
    for after in range(mps.commands - start):
        mps.abort(after)
        with pytest.raises(DeviceAborted):
            small_job(metal)
        metal.recover()
        assert "macOS aborted some of the GPU's work, so it is done again" in capsys.readouterr().err
        assert same_bits(small_job(metal), expected)
        metal.batch_work = BATCH_WORK[0]


def test_a_lost_kernel_leaves_plausible_values_and_is_noticed_even_if_torch_ends_the_batch(metal, mps):
    x = metal.to_device(normal(4))
    mps.abort()
    stale = metal.sigmoid(x).cpu()
    assert ((stale > 0) & (stale < 1)).all() and not torch.allclose(stale, normal(4).sigmoid())
    assert len(mps.unguarded_copies) == 1
    with pytest.raises(DeviceAborted):
        metal.confirm()


def test_cleaning_up_after_an_abort_raises_nothing_and_does_not_hide_it(metal, mps):
    x = metal.to_device(normal(4))
    mps.abort()
    x + x
    metal.upload(metal.host_buffer(8))
    metal.finish_reading()
    metal.device_buffer(8)
    metal.release_cached()
    for use in (metal.confirm, metal.confirm, lambda: metal.to_host(x), lambda: metal.sigmoid(x)):
        with pytest.raises(DeviceAborted):
            use()


def test_an_error_from_torch_is_an_abort_only_if_work_was_lost(metal, mps, monkeypatch):
    def synchronize():
        EmulatedMps.synchronize(mps)
        raise RuntimeError("index out of bounds")

    monkeypatch.setattr(mps, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="out of bounds"):
        metal.confirm()
    mps.abort()
    with pytest.raises(DeviceAborted):
        metal.confirm()


def test_aborts_that_go_on_make_the_pieces_smaller_and_leave_the_backend_usable(metal, mps):
    expected, arithmetic, limits = small_job(metal), metal.arithmetic, []
    for _ in range(4):
        limits.append(metal.batch_work)
        mps.abort()
        with pytest.raises(DeviceAborted):
            small_job(metal)
        metal.recover()
    assert limits[0] > limits[1] > limits[2] == limits[3]
    assert same_bits(small_job(metal), expected) and metal.arithmetic == arithmetic


def test_a_whole_layer_is_redone_in_smaller_pieces_with_the_same_bits(metal, mps):
    trial = TrialLayer(ModelConfig.load(MINI))
    expected = metal.to_host(trial(metal, 3))
    mps.abort(after=50)
    with pytest.raises(DeviceAborted):
        metal.to_host(trial(metal, 3))
    metal.recover()
    metal.batch_work = 30_000  # so that this small layer is cut as K3's would be
    assert same_bits(metal.to_host(trial(metal, 3)), expected)


def test_a_pinned_layers_long_prefill_goes_to_the_gpu_in_short_batches(mps, monkeypatch):
    """At K3's sizes, so nothing is computed: each launch's multiply-adds are only added up."""
    batches, run = [0], Runner.run

    def tally(runner, name, arguments, *grid):
        if name == "count_one":
            run(runner, name, arguments, *grid)
        elif name == "kda":
            tokens, heads, dim = arguments[-3:]
            batches[-1] += 4 * tokens * heads * dim * dim
        elif name.startswith("mat"):
            tokens, inputs, outputs = arguments[2:5]
            batches[-1] += tokens * inputs * outputs

    monkeypatch.setattr(Runner, "run", tally)
    monkeypatch.setattr(mps, "synchronize", lambda: (EmulatedMps.synchronize(mps), batches.append(0)))
    with gpus.opened("emulated-metal", mps) as metal:
        weights = Matrix(Format.BF16, 12288, 7168, metal.device_buffer(2 * 12288 * 7168))
        q = metal.matmul(torch.empty(7000, 7168), weights).view(7000, 96, 128)
        state, gate = torch.empty(96, 128, 128), (torch.empty(96), torch.empty(12288), -5.0)
        metal.kda((q, q, q, q, torch.empty(7000, 96)), gate, state, torch.empty_like(state))
        metal.confirm()
    assert sum(batches) == 7000 * 12288 * (7168 + 4 * 128)
    assert max(batches) <= 0.05 * 600e9
