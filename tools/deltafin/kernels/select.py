"""Which device runs the model. The choice is made once, before any weight is loaded.

K3_DEV=auto takes a GPU only if the probe finds all of it right, and faster than the CPU both for a token and for a
prompt. A device that was named is kept if it is only slower, and is refused if anything on it is wrong.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from deltafin.console import progress, say, warn, warn_once
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object
from deltafin.kernels import native
from deltafin.kernels.backend import Backend
from deltafin.kernels.cpu import CpuBackend
from deltafin.kernels.cuda import CudaBackend
from deltafin.kernels.gpu import GpuBackend, MatmulSpeed
from deltafin.kernels.metal import MetalBackend
from deltafin.kernels.probe import CASES, MATMULS, CheckLayer, GpuProbe, ProbeResult, Shapes
from deltafin.packages import import_problem, pip_command
from deltafin.settings import Settings

RECORD_VERSION = 2
CRASHED = "ended the process when it was checked"
FP16_TOKENS = (1, 8, 64)  # the sizes of pass at which fp16 is timed


class _Unfit(Exception):
    """Why a GPU cannot be used, as a clause."""


def open_backend(settings: Settings, check_layer: CheckLayer | None = None) -> Backend:
    """The backend for K3_DEV. `check_layer` runs one whole layer on a backend, for the probe."""
    if (name := find_gpu(settings.device)) is not None:
        with contextlib.ExitStack() as unless_kept:
            reference = CpuBackend(replace(settings, approx=False))  # the GPU is checked against exact arithmetic
            unless_kept.callback(reference.close)
            gpu = _open_gpu(name, reference, settings)
            if gpu is not None and prove(gpu, settings, check_layer, Shapes()) is gpu:
                unless_kept.pop_all()
                return gpu
    return CpuBackend(settings)


def find_gpu(wanted: str) -> str | None:
    """The device for a value of K3_DEV: "mps", "cuda:N", or None for the CPU."""
    if wanted == "cpu":
        return None
    present = ["mps"] if torch.backends.mps.is_available() else []
    if torch.version.cuda and torch.cuda.is_available():  # ROCm answers as CUDA too, and is not supported
        present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if wanted == "auto":
        return present[0] if present else None
    kind, _, index = wanted.partition(":")
    name = f"cuda:{int(index or 0)}" if kind == "cuda" else kind
    if name not in present:
        built = torch.backends.mps.is_built() if kind == "mps" else torch.version.cuda
        why = "is not on this machine" if built else f"torch {torch.__version__} was built without"
        choices = ", ".join(["auto", "cpu", *present])
        raise DeltafinError(f"K3_DEV={wanted} names a device that {why}; set K3_DEV to one of {choices}.")
    return name


def prove(gpu: GpuBackend, settings: Settings, check_layer: CheckLayer | None, shapes: Shapes) -> Backend:
    """`gpu` if it passes the probe, or else its CPU backend."""
    record = ProbeRecord(settings.user_cache_dir, f"{gpu.identity}; against {gpu.cpu.kernel}")
    probe, named = GpuProbe(gpu, shapes), settings.device != "auto"
    chosen: Backend = gpu

    def require(name: str, *trial: Any) -> ProbeResult:
        if (result := record.trial(name, *trial)).fault:
            raise _Unfit(f"its {name} {result.fault}")
        return result

    try:
        with record.opened():
            if gpu.shares_host_memory:
                require("shared memory", probe.shared_memory)
            for name in CASES:
                require(name, probe.operation, name)
            require("packed arithmetic", probe.packing, native.load(settings))
            for stored_as, name in MATMULS.items():
                race = require(f"{name} for a prompt", probe.race, stored_as)
                one_token_s = require(f"{name} for one token", probe.streamed, stored_as).seconds
                gpu.speeds[stored_as] = MatmulSpeed(one_token_s, race.seconds, race.share_of_rival)
            if check_layer is not None:
                for name, tokens in (("layer for one token", 1), ("layer for a prompt", shapes.prefill_tokens)):
                    _judge_speed(gpu.name, name, require(name, probe.layer, check_layer, tokens), named)
            gpu.use_fp16_from(None)
            if settings.approx:
                trials = {n: record.trial(f"fp16 for {n} tokens", probe.fp16, n) for n in FP16_TOKENS}
                gpu.use_fp16_from(_choose_fp16(gpu.name, trials, named))
    except _Unfit as why:
        _give_up(gpu.name, str(why), settings, f"delete {record.path} to check it again")
        chosen = gpu.cpu
    with contextlib.suppress(Exception):  # a device that failed the probe may refuse even this
        gpu.release_cached()
    return chosen


def _open_gpu(name: str, cpu: CpuBackend, settings: Settings) -> GpuBackend | None:
    if name == "mps" and not hasattr(torch.mps, "_host_alias_storage"):
        why = f"torch {torch.__version__} cannot show Metal's memory to the CPU, so an abort could go unnoticed"
        _give_up(name, why, settings, f"run `{pip_command(['torch==2.13.0'])}`")
        return None
    try:
        return MetalBackend(cpu) if name == "mps" else CudaBackend(cpu, int(name.removeprefix("cuda:")))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            if settings.device != "auto":
                raise
            warn(f"Running on the CPU. {import_problem(error)}")
        else:
            _give_up(name, f"it does not start ({_first_line(error)})", settings, "check its driver")
        return None


def _give_up(name: str, why: str, settings: Settings, fix: str) -> None:
    if settings.device != "auto":
        raise DeltafinError(f"K3_DEV={settings.device} cannot be used: {why}; set K3_DEV=auto, or {fix}.") from None
    warn(f"Running on the CPU, not on {name}: {why}; {fix}.")


def _judge_speed(device: str, name: str, trial: ProbeResult, named: bool) -> None:
    if trial.faster:
        return
    times = f"{trial.seconds * 1e3:,.0f} ms against {trial.rival_seconds * 1e3:,.0f} ms"
    why = f"its {name} is not clearly faster than the CPU's ({times})"
    if not named:
        raise _Unfit(why)
    say(f"K3_DEV=auto would not use {device}: {why}.")


def _choose_fp16(device: str, trials: dict[int, ProbeResult], named: bool) -> int | None:
    """The least token count from which fp16 is always faster, or None if it is wrong or gains nothing."""
    if fault := next((trial.fault for trial in trials.values() if trial.fault), None):
        if named:
            raise DeltafinError(f"K3_APPROX=1 cannot be used: on {device}, the fp16 matmul {fault}; unset K3_APPROX.")
        warn(f"On {device}, the fp16 matmul {fault}; K3_APPROX=1 is ignored, and the arithmetic stays exact.")
        return None
    least = min((n for n in trials if all(trial.faster for m, trial in trials.items() if m >= n)), default=None)
    if least is None:
        say(f"K3_APPROX=1 gains nothing on {device}, so the arithmetic stays exact.")
    else:
        which = "matmuls" if least == 1 else f"matmuls of {least} tokens or more"
        warn(f"K3_APPROX=1: {which} run in fp16, so near-ties may flip and a repeated request may get another reply.")
    return least


def _first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line:.200}"


class ProbeRecord:
    """The probe's results, kept for each GPU and set of versions.

    A driver can kill the process without an exception. So a trial is first recorded as having done that, and the record
    is put right when the trial ends: the next start then takes the CPU, instead of dying in the same place.
    """

    def __init__(self, cache_dir: Path, identity: str) -> None:
        self.path = cache_dir / f"gpu-probe-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
        self._identity = identity
        self._trials: dict[str, ProbeResult] = {}
        self._bar: tqdm | None = None  # from the first trial that is not on record

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the record, since a second process would spoil the timings and take a running trial for a crash."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError, NotImplementedError):  # `_save` warns of a folder that cannot be written
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self.path.with_suffix(".lock"))
                try:
                    held.enter_context(lock.acquire(timeout=1))
                except Timeout:
                    say("Waiting for another Deltafin process to finish checking the GPU.")
                    held.enter_context(lock)
            self._load()
            try:
                yield
            finally:
                if self._bar is not None:
                    self._bar.close()

    def trial(self, name: str, measure: Callable[..., ProbeResult], *arguments: object) -> ProbeResult:
        """The recorded result, or a new one. An exception is not recorded: its cause may be gone next time."""
        if name in self._trials:
            return self._trials[name]
        if self._bar is None:
            say("Checking the GPU against the CPU; this is done once for each version of the software.")
            self._bar = progress("GPU check", None, " trials", leave=False)
        self._bar.set_postfix_str(name)
        self._save(self._trials | {name: ProbeResult(CRASHED)})
        try:
            self._trials[name] = measure(*arguments)
            return self._trials[name]
        except Exception as error:
            return ProbeResult(f"failed ({_first_line(error)})")
        finally:
            self._save(self._trials)
            self._bar.update()

    def _load(self) -> None:
        """A record that is absent, damaged or of another format is made again."""
        with contextlib.suppress(DeltafinError, AttributeError, KeyError, TypeError, ValueError):
            document = read_json_object(self.path, "it will be made again")
            if document["format"] == RECORD_VERSION:
                self._trials = {
                    name: ProbeResult(t["fault"] and str(t["fault"]), float(t["seconds"]), float(t["rival_seconds"]))
                    for name, t in document["trials"].items()
                }

    def _save(self, trials: dict[str, ProbeResult]) -> None:
        results = {name: asdict(result) for name, result in trials.items()}
        document = {"format": RECORD_VERSION, "for": self._identity, "trials": results}
        try:
            with atomic_write(self.path) as file:
                file.write(json.dumps(document, indent=1).encode())
        except OSError as error:
            warn_once(f"Cannot write {self.path} ({error.strerror}), so the GPU will be checked again at every start.")
