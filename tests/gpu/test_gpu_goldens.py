"""The whole engine on a GPU backend, against Moonshot's logits on the mini checkpoint."""

import dataclasses

import numpy as np
import pytest

import gpus
import installing
from checkpoints import write_tiny
from deltafin import host
from deltafin.engine.engine import Engine
from deltafin.engine.request import Request
from deltafin.engine.speculation import Draft
from deltafin.install.source import open_weights
from deltafin.settings import Settings, SpineKind
from deltafin_bench.generation import Tokens, forced_logits
from engines import all_logits, generate
from metal_emulation import EmulatedMps
from support import LAYER_CLASSES, LOGIT_TOLERANCE, MINI, golden_prompts, golden_tensors, run_script

# Triton's interpreter takes seconds for each pass, so it has one test of its own.
QUICK_GPUS = pytest.mark.parametrize("any_gpu", ["emulated-metal", *gpus.HARDWARE], indirect=True)
MORE_PROMPTS = [pytest.param(name, marks=pytest.mark.slow) for name in ("len5", "len70", "len150", "repeat")]


def engine_on(backend, model=MINI, **changes):
    settings = dataclasses.replace(Settings.from_env(), **{"state_gb": 0, "spec": False, "ram_gb": 2} | changes)
    return Engine(open_weights(settings, model), settings, backend=backend)


def forced(engine, name, steps=23):
    """The engine's logits for the golden tokens, and the goldens."""
    prompt = golden_prompts()[name]
    logits = np.concatenate(list(forced_logits(engine, prompt["ids"] + prompt["greedy"][:steps])))
    return logits, golden_tensors()[f"{name}.logits"][: len(logits)]


def generated(engine, name, count):
    """The logits of each new token, once the tokens have proved to be the golden ones."""
    prompt = golden_prompts()[name]
    with Tokens(engine, Request(prompt["ids"], count, keep_logits=True)) as generation:
        tokens = list(generation)
    assert [token.id for token in tokens] == prompt["greedy"][:count]
    logits = np.stack([token.logits for token in tokens])
    assert np.abs(logits - golden_tensors()[f"{name}.logits"][len(prompt["ids"]) - 1 :][:count]).max() < LOGIT_TOLERANCE
    return logits


class HalfRightDrafter:
    def __init__(self, text):
        self.text = text

    def propose(self, tokens, limit):
        return Draft([self.text[len(tokens)], 0][:limit], 0.99)


@QUICK_GPUS
@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.parametrize("name", ["len1", "len17", *MORE_PROMPTS])
def test_logits_match_the_goldens(gpu, modeling, name):
    steps = {"len1": 0, "len17": 3}.get(name, 23)  # one token takes the narrow tile
    with engine_on(gpu, modeling=modeling) as engine:
        logits, golden = forced(engine, name, steps)
        assert (engine.setup.device, engine.setup.kernel) == (gpu.name, gpu.kernel)
    assert np.abs(logits - golden).max() < LOGIT_TOLERANCE


@QUICK_GPUS
@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_pass_length_budget_and_drafts_change_no_bit(gpu, modeling, tmp_path):
    model, ids = write_tiny(tmp_path / "model"), [5, 4, 3, 2, 1]  # every kind of layer, and less to emulate than MINI
    with engine_on(gpu, model, modeling=modeling) as engine:
        reply, plain, _ = generate(engine, ids, 4)
    with engine_on(gpu, model, modeling=modeling, pass_tokens=3, pin_layers=2) as engine:
        assert np.array_equal(all_logits(engine, ids + reply[:3])[4:], plain)
    with engine_on(gpu, model, modeling=modeling, spec=True, draft_tokens=2) as engine:
        engine.drafters.text = HalfRightDrafter(ids + reply)
        _, drafted, generation = generate(engine, ids, 4)
    assert 0 < generation.stats.accepted < generation.stats.drafted
    assert np.array_equal(drafted, plain)


@QUICK_GPUS
@pytest.mark.parametrize(
    "spine", [SpineKind.PACKED, *(pytest.param(k, marks=pytest.mark.slow) for k in (SpineKind.INT6, SpineKind.INT4))]
)
def test_a_spine_gives_the_cpus_logits_and_the_packed_one_gives_bf16s_bits(gpu, root, spine):
    settings = dataclasses.replace(Settings.from_env(), state_gb=0, ram_gb=2, pin_layers=2, modeling="builtin")
    installing.given_install("folder", spines=[spine.value])

    def logits(backend, kind):
        chosen = dataclasses.replace(settings, spine=kind.value)
        with Engine(open_weights(chosen), chosen, backend=backend) as engine:
            return forced(engine, "len5", steps=0)[0]

    if spine is SpineKind.PACKED:
        assert np.array_equal(logits(gpu, spine), logits(gpu, SpineKind.BF16))
    else:
        assert np.abs(logits(gpu, spine) - logits(gpu.cpu, spine)).max() < LOGIT_TOLERANCE


def continued(backend, **changes):
    """The first logits after `len5` and four of its tokens, in a new engine; and how many tokens it did not compute."""
    prompt = golden_prompts()["len5"]
    request = Request(prompt["ids"] + prompt["greedy"][:4], 1, keep_logits=True)
    with engine_on(backend, **changes) as engine, Tokens(engine, request) as generation:
        (token,) = generation
    return token.logits, generation.stats.reused_tokens


@QUICK_GPUS
@pytest.mark.slow
def test_saved_state_changes_no_bit_and_is_not_used_with_other_arithmetic(gpu):
    fresh, _ = continued(gpu)
    with engine_on(gpu, state_gb=1) as engine:
        generated(engine, "len5", 3)
    restored, reused = continued(gpu, state_gb=1)
    assert reused > 0
    assert np.array_equal(restored, fresh)
    gpu.use_fp16_from(1000)
    assert continued(gpu, state_gb=1)[1] == 0


def test_a_macs_budget_stays_within_metals_working_set():
    mps = EmulatedMps()
    mps.recommended_max_memory = lambda: 200 << 20
    with gpus.opened("emulated-metal", mps) as metal, engine_on(metal, ram_gb=None) as engine:
        assert engine.plan.budget_bytes <= host.peak_resident_bytes() + (200 << 20)


@pytest.mark.parametrize("modeling", LAYER_CLASSES)
@pytest.mark.slow
def test_engine_keeps_the_devices_tensors_apart_from_the_hosts(modeling):
    golden = golden_prompts()["len5"]
    with gpus.opened("foreign-metal") as backend:
        with engine_on(backend, modeling=modeling, spec=True, state_gb=1, pin_layers=5) as engine:
            engine.drafters.text = HalfRightDrafter(golden["ids"] + golden["greedy"])
            generated(engine, "len5", 4)
        assert continued(backend, modeling=modeling, state_gb=1)[1] > 0


@QUICK_GPUS
@pytest.mark.slow
def test_fp16_meets_the_lossy_bound(gpu):
    gpu.use_fp16_from(1)
    with engine_on(gpu, approx=True) as engine:
        logits, golden = (np.concatenate(x) for x in zip(forced(engine, "len17"), forced(engine, "len70"), strict=True))
    assert 1e-5 < np.median(np.linalg.norm(logits - golden, axis=1) / np.linalg.norm(golden, axis=1)) < 0.04
    assert np.mean(logits.argmax(1) == golden.argmax(1)) >= 0.9


@pytest.mark.parametrize("any_gpu", [gpus.INTERPRETED], indirect=True)
@pytest.mark.parametrize("modeling", LAYER_CLASSES)
def test_interpreted_triton_matches_the_goldens_with_any_tiles_and_passes(gpu, modeling):
    """The interpreter's time goes by programs, so these tiles are far larger than a GPU's."""
    rowwise = dict.fromkeys(("row_sum", "rms_norm", "softmax", "kda_inputs", "kda"), (32, 1))
    gpu.tiles |= rowwise | {"matmul_narrow": (256, 2), "matmul": (128, 16), "combine": (32, 32)}
    gpu.depths |= {"matmul_narrow": 32, "matmul": 64, "combine": 32}
    with engine_on(gpu, modeling=modeling) as engine:
        logits, golden = forced(engine, "len5", steps=1)
    assert np.abs(logits - golden).max() < LOGIT_TOLERANCE
    with engine_on(gpu, modeling=modeling) as engine:
        assert np.array_equal(generated(engine, "len5", 2), logits[4:])


@pytest.mark.parametrize("device", gpus.HARDWARE)
def test_named_gpu_passes_its_probe_and_answers(device, tmp_path):
    environment = {"K3_DEV": device, "XDG_CACHE_HOME": tmp_path}
    result = run_script("kimi_run.py", "--demo", "--prompt", "Saturn", "--max-new", 4, env=environment, timeout=900)
    assert result.returncode == 0, result.stderr
    assert f"Device:  {device}" in result.stderr
