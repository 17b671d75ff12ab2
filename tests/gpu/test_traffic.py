"""What a matmul loads and decodes for each multiply-add, counted in emulation. Run with -s to see the figures."""

import re
import shutil

import pytest

import gpus
from deltafin.checkpoint.layout import Format
from deltafin.kernels import metal as metal_module
from deltafin.kernels.probe import SeededInputs
from metal_emulation import COUNTING, EmulatedMps, Runner

ROWS, COLUMNS = 64, 512
pytestmark = pytest.mark.slow


def multiply(gpu, tokens):
    """A bf16 weight is two bytes and has no scale, so its loads count its decodes."""
    inputs = SeededInputs(gpu)
    gpu.matmul(inputs.floats(tokens, COLUMNS), inputs.matrix(Format.BF16, ROWS, COLUMNS))


def for_each_multiply_add(counts, tokens):
    shares = {name: count / (tokens * ROWS * COLUMNS) for name, count in counts.items()}
    print(f"\n{tokens} token(s): {shares}")
    return shares


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize(("tokens", "decodes", "inputs"), [(1, 1, 1 / 2), (8, 1 / 8, 1 / 16), (256, 1 / 32, 1 / 64)])
def test_metal_shares_each_load_across_its_tile(tokens, decodes, inputs, monkeypatch):
    counts, run = {}, Runner.run

    def count(runner, name, *arguments):
        run(runner, name, *arguments)
        if name.startswith("mat"):
            x_bytes, weight_bytes = runner.loaded_bytes[1], runner.loaded_bytes[10]
            counts.update(decodes=weight_bytes / 2, inputs=x_bytes / 4, threadgroup=runner.threadgroup_loads)

    only_bf16 = re.sub(r"(?m)^\w+_KERNELS?\((?!bf16).*", "", metal_module.shader_source())  # it compiles sooner
    monkeypatch.setattr(metal_module, "shader_source", lambda: only_bf16)
    monkeypatch.setattr(Runner, "run", count)
    with gpus.opened("emulated-metal", EmulatedMps(COUNTING)) as metal:
        multiply(metal, tokens)
    shares = for_each_multiply_add(counts, tokens)
    assert 0 < shares["decodes"] <= decodes and 0 < shares["inputs"] <= inputs


@pytest.mark.parametrize("any_gpu", [gpus.INTERPRETED], indirect=True)
@pytest.mark.parametrize(("tokens", "decodes", "inputs"), [(1, 1, 1 / 16), (8, 1 / 8, 1 / 16), (256, 1 / 64, 1 / 64)])
def test_triton_shares_each_load_across_its_tile(gpu, tokens, decodes, inputs, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    counts, load = {"decodes": 0, "inputs": 0}, InterpreterBuilder.create_masked_load

    def count(builder, pointers, mask, *arguments):
        counts["inputs" if pointers.get_element_ty().is_fp32() else "decodes"] += int(mask.data.sum())
        return load(builder, pointers, mask, *arguments)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", count)
    multiply(gpu, tokens)
    shares = for_each_multiply_add(counts, tokens)
    assert 0 < shares["decodes"] <= decodes and 0 < shares["inputs"] <= inputs
