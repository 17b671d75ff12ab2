"""Choosing a device. The GPU is emulated, and the clock is one that the test winds."""

import contextlib
import dataclasses
import json
import sys
from types import SimpleNamespace

import pytest
import torch

import gpus
import warm
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Format
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write
from deltafin.kernels import probe, select
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.metal import MetalBackend
from deltafin.kernels.probe import CASES, MATMULS
from deltafin.kernels.select import CRASHED
from deltafin.model.trial import TrialLayer
from deltafin.settings import Settings
from metal_emulation import EmulatedMps
from support import MINI, assert_refused, run_script, slow

SHAPES = dataclasses.replace(gpus.SMALL, hidden=70, dense_width=80, block_bytes=1000, context=9, head_dim=8, kv_rank=8)

FEW_CASES = "rms_norm", "conv", "kda", "bf16 matmul"  # enough to test the choice; the first test runs them all


class Machine:
    """A Mac on which a layer on the CPU, and each launch, take what `seconds` says."""

    def __init__(self, cache_dir, capsys, stack):
        self.cache_dir, self.capsys = cache_dir, capsys
        self.now = 0.0
        self.seconds = {"a token on the CPU": 100.0, "a prompt on the CPU": 100.0, "wait": 0.0, "waking": 0.0}
        self.idle = False
        self.after = {}  # a kernel's name, or a format -> what to do to its result
        self.mps = stack.enter_context(contextlib.closing(EmulatedMps()))
        self.cpu = stack.enter_context(contextlib.closing(CpuBackend(Settings.from_env())))
        self.trial = TrialLayer(ModelConfig.load(MINI))

    def start(self, device="auto", approx=False, model="M1", kernels="0123456789ab"):
        """The backend that start-up chooses; `said` is what it printed, and `launches` how much it ran."""
        self.gpu, self.launches = TimedMetal(self), 0
        self.gpu.identity = f"metal {kernels}, Apple {model}, torch 2.13.0, macOS-15.5-arm64-arm-64bit"
        settings = dataclasses.replace(Settings.from_env(), device=device, approx=approx, user_cache_dir=self.cache_dir)
        try:
            return select.prove(self.gpu, settings, self.check_layer, SHAPES)
        finally:
            self.said = self.capsys.readouterr().err

    def check_layer(self, backend, tokens):
        job = "a token" if tokens == 1 else "a prompt"
        self.now += self.seconds[f"{job} on the CPU"] * (backend is self.cpu)
        return self.trial(backend, tokens) * (1 if backend is self.cpu else self.after.get(job, 1))

    def sleep(self, seconds):
        self.idle = seconds > 1

    @property
    def record(self):
        (path,) = self.cache_dir.glob("*.json")
        return path


class TimedMetal(MetalBackend):
    def __init__(self, machine):
        super().__init__(machine.cpu, machine.mps, "cpu")
        self.machine = machine

    def launch(self, kernel, extent, *arguments, stored_as=None):
        super().launch(kernel, extent, *arguments, stored_as=stored_as)
        machine = self.machine
        machine.launches += 1
        machine.now += machine.seconds.get(kernel, 0.001) * (extent[1] if kernel.startswith("matmul") else 1)
        machine.now += machine.seconds["waking"] * machine.idle
        machine.idle = False
        machine.after.get(kernel, lambda out: None)(arguments[0])
        machine.after.get(stored_as, lambda out: None)(arguments[0])

    def finish_reading(self):
        super().finish_reading()
        self.machine.now += self.machine.seconds["wait"]


@pytest.fixture
def mac(tmp_path, capsys, monkeypatch):
    with contextlib.ExitStack() as stack:
        machine = Machine(tmp_path / "cache", capsys, stack)
        monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: machine.now, sleep=machine.sleep))
        monkeypatch.setattr(probe.best_seconds, "__defaults__", (1, 1))  # this clock has no noise
        monkeypatch.setattr(probe, "DECODE_ROUNDS", 1)
        monkeypatch.setattr(select, "CASES", FEW_CASES)
        for module in (probe, select):
            monkeypatch.setattr(module, "MATMULS", {Format.BF16: "bf16 matmul"})
        yield machine


@pytest.fixture
def checked(mac):
    mac.start()
    return mac


def spoil(out):
    out.mul_(1.001)


def throw(error):
    def raiser(*_):
        raise error

    return raiser


def test_a_good_gpu_is_checked_once_for_each_version(mac, monkeypatch):
    with monkeypatch.context() as whole:
        whole.setattr(select, "CASES", CASES)
        whole.setattr(probe, "MATMULS", MATMULS)
        whole.setattr(select, "MATMULS", MATMULS)
        mac.start(approx=True)
    assert "Checking the GPU" in mac.said and "warning: On mps" not in mac.said
    backend = mac.start()
    assert backend is mac.gpu
    assert set(json.loads(mac.record.read_text())["trials"]) > set(CASES)

    again = mac.start()
    assert (mac.launches, mac.said) == (0, "")
    assert (again, again.arithmetic) == (mac.gpu, backend.arithmetic)
    mac.start(model="M2")
    assert mac.launches > 0


@pytest.mark.parametrize("damage", [spoil, lambda out: out.fill_(torch.nan), throw(RuntimeError("no\npipeline"))])
def test_a_wrong_kernel_gives_auto_the_cpu_and_stops_a_named_device(mac, damage):
    mac.after["conv"] = damage
    assert mac.start() is mac.cpu
    assert "warning: Running on the CPU, not on mps: its conv " in mac.said
    with pytest.raises(DeltafinError, match=r"K3_DEV=mps cannot be used: its conv .*; set K3_DEV=auto") as refusal:
        mac.start("mps")
    assert "\n" not in str(refusal.value)


def test_a_kernel_whose_last_bit_follows_the_pass_length_is_wrong(mac):
    mac.after["rms_norm"] = lambda out: out.mul_(1 + 2e-7) if len(out) == 1 else None
    assert mac.start() is mac.cpu
    assert "other bits alone" in mac.said


@pytest.mark.parametrize("tokens", [slice(None), slice(0, 1)], ids=["the wide tile", "one place in it"])
def test_a_matmul_whose_last_bit_follows_the_tile_is_wrong(mac, tokens):
    mac.after["matmul"] = lambda out: out[tokens].mul_(1 + 2e-7)
    assert mac.start() is mac.cpu
    assert "its bf16 matmul for a prompt gives a token other bits in a shorter pass" in mac.said


def test_the_race_against_torch_and_the_rates_are_measured_once_and_kept(mac, monkeypatch):
    mac.seconds |= {"matmul": 0.004, "matmul_narrow": 0.002, "wait": 0.001}
    monkeypatch.setattr(torch, "mm", lambda x, _: setattr(mac, "now", mac.now + 0.003 * len(x)))
    nbytes = 2 * SHAPES.expert_width * SHAPES.hidden
    for _ in range(2):
        assert mac.start().speeds[Format.BF16] == pytest.approx((0.003 / nbytes, 0.004 / nbytes, 0.75))
    assert mac.launches == 0


def test_packed_weights_whose_last_bit_is_not_bf16s_are_wrong(mac):
    mac.after[Format.PACKED] = lambda out: out.mul_(1 + 2e-7)
    assert mac.start() is mac.cpu
    assert "its packed arithmetic gives other bits than its bf16 arithmetic" in mac.said


@pytest.mark.parametrize(
    ("seconds", "job"),
    [
        ({"wait": 10.0}, "one token"),  # only a layer that streams pays this for each block and expert
        ({"waking": 200.0}, "one token"),  # and only one that starts on an idle GPU pays this
        ({"a prompt on the CPU": 0.001}, "a prompt"),
    ],
)
def test_auto_takes_the_cpu_unless_the_gpu_wins_at_streamed_decode_and_at_prefill(mac, seconds, job):
    mac.seconds |= seconds
    assert mac.start() is mac.cpu
    assert f"Running on the CPU, not on mps: its layer for {job} is not clearly faster" in mac.said
    assert mac.start("mps") is mac.gpu
    assert "K3_DEV=auto would not use mps" in mac.said


@pytest.mark.parametrize("job", ["a token", "a prompt"])
def test_a_wrong_layer_is_never_used(mac, job):
    mac.after[job] = 1.01
    assert mac.start() is mac.cpu
    with pytest.raises(DeltafinError, match="its layer for .* differs from the CPU by 1.0e-02"):
        mac.start("mps")


def test_an_abort_during_the_check_is_not_held_against_the_gpu(mac):
    mac.mps.abort(after=40)
    assert mac.start() is mac.cpu
    assert "macOS aborted" in mac.said
    assert mac.start() is mac.gpu


def test_shaders_that_do_not_compile_cost_one_line_and_are_tried_again(mac, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mac.mps, "compile_shader", throw(SyntaxError("program_source:3: error\nmore")))
        assert mac.start() is mac.cpu
    assert mac.said.count("warning") == 1
    assert "program_source:3: error" in mac.said
    assert mac.start() is mac.gpu


def test_a_gpu_that_does_not_see_what_was_read_is_not_used(mac, monkeypatch):
    monkeypatch.setattr(TimedMetal, "upload", lambda self, host: torch.zeros(len(host), dtype=torch.uint8))
    assert mac.start() is mac.cpu
    assert "its shared memory showed the GPU other bytes than were read" in mac.said


def test_a_torch_that_cannot_share_metals_memory_says_which_can(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delattr(torch.mps, "_host_alias_storage", raising=False)
    with contextlib.closing(select.open_backend(dataclasses.replace(Settings.from_env(), device="auto"))) as backend:
        assert backend.name == "cpu"
    assert "pip install torch==2.13.0" in capsys.readouterr().err
    with pytest.raises(DeltafinError, match="K3_DEV=mps cannot be used: .*pip install torch==2.13.0"):
        select.open_backend(dataclasses.replace(Settings.from_env(), device="mps"))


def test_approx_uses_fp16_only_where_it_is_faster_and_says_what_that_costs(mac):
    exact = mac.start()
    assert "fp16 for" not in mac.record.read_text()
    mac.seconds["expand"] = 0.02  # as long as an exact matmul of 20 tokens
    backend = mac.start(approx=True)
    assert backend.fp16_from == 64
    assert backend.arithmetic != exact.arithmetic
    assert "matmuls of 64 tokens or more run in fp16, so near-ties may flip" in mac.said
    assert mac.start().fp16_from is None


def test_approx_says_so_where_it_gains_nothing(mac):
    mac.seconds["expand"] = 1.0
    assert mac.start(approx=True).fp16_from is None
    assert "K3_APPROX=1 gains nothing on mps" in mac.said


def test_approx_leaves_the_gpus_reference_exact_and_reaches_the_cpu_that_takes_its_place(mac, monkeypatch):
    monkeypatch.setattr(select, "find_gpu", lambda _: "mps")
    monkeypatch.setattr(select, "_open_gpu", lambda name, cpu, settings: MetalBackend(cpu, mac.mps, "cpu"))
    monkeypatch.setattr(select, "Shapes", lambda: SHAPES)
    settings = dataclasses.replace(Settings.from_env(), device="auto", approx=True, user_cache_dir=mac.cache_dir)
    with contextlib.closing(select.open_backend(settings)) as backend:
        assert (backend.name, backend.cpu.arithmetic) == ("mps", mac.cpu.arithmetic)
    with contextlib.closing(select.open_backend(settings, throw(RuntimeError("no layer")))) as backend:
        assert backend.name == "cpu" and "K3_APPROX" in backend.description


def test_wrong_fp16_is_not_used(mac):
    mac.after["expand"] = lambda out: out.mul_(1.1)
    assert mac.start(approx=True).fp16_from is None
    assert "K3_APPROX=1 is ignored" in mac.said
    with pytest.raises(DeltafinError, match="unset K3_APPROX"):
        mac.start("mps", approx=True)


def test_an_interrupted_probe_resumes_and_blames_nothing(mac):
    mac.after["kda"] = throw(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        mac.start()
    mac.after = {"conv": spoil}  # checked already, so only the layer can notice
    mac.start()
    trials = json.loads(mac.record.read_text())["trials"]
    assert (trials["conv"]["fault"], trials["kda"]["fault"]) == (None, None)


def test_a_trial_that_kills_the_process_is_not_run_again(tmp_path):
    program = """if True:
        import os, pathlib, signal, sys
        from deltafin.kernels.select import ProbeRecord
        record = ProbeRecord(pathlib.Path(sys.argv[1]), "a GPU")
        with record.opened():
            print(record.trial("kda", lambda: os.kill(os.getpid(), signal.SIGKILL)).fault)
    """
    first, second = (warm.run([sys.executable, "-c", program, str(tmp_path)]) for _ in range(2))
    assert (first.returncode, second.returncode) == (-9, 0)
    assert second.stdout == "ended the process when it was checked\n"


def test_a_recorded_crash_gives_the_cpu_and_names_the_file_to_delete(checked):
    document = json.loads(checked.record.read_text())
    document["trials"]["bf16 matmul"]["fault"] = CRASHED
    checked.record.write_text(json.dumps(document))
    assert checked.start() is checked.cpu
    assert f"its bf16 matmul {CRASHED}; delete {checked.record} to" in checked.said


@pytest.mark.parametrize(
    "text", [slow("{"), '{"format": 3}', '{"format": 2, "trials": {"kda": {"fault": null, "seconds": "soon"}}}']
)
def test_a_record_that_is_damaged_or_of_another_format_is_made_again(checked, text):
    checked.record.write_text(text)
    assert checked.start() is checked.gpu
    assert checked.launches > 0 and json.loads(checked.record.read_text())["trials"]["kda"]["fault"] is None


def test_a_cache_that_cannot_be_written_costs_only_time(mac):
    mac.cache_dir.write_text("a file, not a folder")
    assert mac.start() is mac.gpu
    assert mac.said.count("checked again at every start") == 1


def test_a_disk_that_is_full_for_a_moment_does_not_leave_a_good_trial_recorded_as_a_crash(tmp_path, monkeypatch):
    def fill_the_disk():
        monkeypatch.setattr(select, "atomic_write", throw(OSError(28, "No space left on device")))
        return probe.ProbeResult()

    record = select.ProbeRecord(tmp_path, "a GPU")
    with record.opened():
        record.trial("conv", fill_the_disk)
        monkeypatch.setattr(select, "atomic_write", atomic_write)
        record.trial("kda", probe.ProbeResult)
    assert CRASHED not in record.path.read_text()


def test_an_absent_device_is_an_error_that_names_it():
    device = "cuda" if sys.platform == "darwin" else "mps"
    assert_refused(run_script("kimi_run.py", "--model", MINI, "--prompt", "a", env={"K3_DEV": device}), device, "auto")


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_cards_are_found_by_number(two_cards):
    found = [select.find_gpu(wanted) for wanted in ("auto", "cpu", "cuda", "cuda:01")]
    assert found == ["cuda:0", None, "cuda:0", "cuda:1"]
    with pytest.raises(DeltafinError, match="K3_DEV=cuda:2 .* not on this machine; .* auto, cpu, cuda:0, cuda:1"):
        select.find_gpu("cuda:2")


def test_a_card_without_triton_says_how_to_get_it(two_cards, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    with contextlib.closing(select.open_backend(dataclasses.replace(Settings.from_env(), device="auto"))) as backend:
        assert backend.name == "cpu"
    assert "pip install triton" in capsys.readouterr().err
    with pytest.raises(ModuleNotFoundError):  # which the command turns into the same sentence
        select.open_backend(dataclasses.replace(Settings.from_env(), device="cuda"))


@pytest.mark.slow
def test_emulated_metal_passes_the_probe_at_k3s_real_shapes(metal, tmp_path, monkeypatch):
    settings = dataclasses.replace(Settings.from_env(), device="mps", user_cache_dir=tmp_path)
    monkeypatch.setattr(probe, "best_seconds", lambda *_, **__: 1.0)  # an emulator's times mean nothing
    assert select.prove(metal, settings, TrialLayer(), select.Shapes(prefill_tokens=2, race_tokens=9)) is metal
