"""What is on this machine. Each check reports a failure instead of raising it, so the others still run."""

import contextlib
import json
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass, field

from deltafin import host, packages, processes
from deltafin.errors import DeltafinError
from deltafin.kernels import build, native
from deltafin.settings import Settings

OK, WARNING, PROBLEM = "ok", "warning", "problem"  # with a problem, no model runs
DEVICE_TIMEOUT_S = 600


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str


@dataclass(frozen=True)
class GpuCheck(Check):
    speeds: dict[str, dict[str, float]] = field(default_factory=dict)  # each format's MatmulSpeed, if a GPU is used
    card_bytes: int | None = None  # what an engine could keep in that GPU's own memory


def python() -> Check:
    where = f"Python {platform.python_version()} on {host.system_name()}"
    if host.ON_MAC and platform.machine() != "arm64":
        return Check("python", WARNING, f"{where}. On Apple Silicon this is emulated; install an arm64 Python.")
    return Check("python", OK, where)


def installed_packages() -> Check:
    versions = {package: package.installed_version() for package in packages.declared()}
    missing = [package for package, version in versions.items() if version is None]
    absent = packages.missing_problem(missing[0].name, missing) if missing else None
    unfit = packages.version_problem(engine=True)
    if absent or unfit:
        stops_a_model = unfit or any(p.name != "chardet" for p in missing)  # only reading a text file needs chardet
        return Check("packages", PROBLEM if stops_a_model else WARNING, " Also, ".join(filter(None, (absent, unfit))))
    return Check("packages", OK, ", ".join(f"{p.name} {version}" for p, version in versions.items() if p.least))


def compiler(settings: Settings) -> Check:
    """A missing compiler is only a warning, because a kernel that is already built needs none."""
    try:
        command = [*build.find_compilers(settings)[0], "--version"]
        result = processes.run(command)
    except (DeltafinError, OSError) as error:
        return Check("compiler", WARNING, str(error))
    said = (result.stdout or result.stderr).strip().partition("\n")[0]
    if result.returncode:
        return Check("compiler", WARNING, f"`{shlex.join(command)}` fails ({said or 'silently'}).")
    return Check("compiler", OK, said)


def kernel(settings: Settings) -> tuple[Check, native.Library | None]:
    try:
        library = native.load(settings)
        chosen = library.choose(settings.kernel)
    except (DeltafinError, OSError) as error:
        return Check("kernel", PROBLEM, str(error)), None
    threads = settings.threads or host.default_threads()
    detail = f"{chosen} on {threads} thread(s); this CPU runs {', '.join(library.kernels)}"
    if chosen != library.kernels[0] or threads != host.default_threads():
        best = f"{library.kernels[0]} on {host.default_threads()}"
        return Check("kernel", WARNING, f"{detail}. Without K3_KERNEL and K3_THREADS it would be {best}."), library
    return Check("kernel", OK, detail), library


def device() -> GpuCheck:
    """Asks another process, because a broken torch or a GPU's driver can kill the one that loads it."""
    command = processes.python_command("from deltafin.doctor.checks import print_device; print_device()")
    try:
        result = processes.run(command, DEVICE_TIMEOUT_S)
    except processes.TimeoutExpired:
        return GpuCheck("gpu", PROBLEM, f"The GPU gave no answer in {DEVICE_TIMEOUT_S} s; set K3_DEV=cpu.")
    said = result.stderr.strip().splitlines()
    if result.returncode:
        cause = said[-1] if said and result.returncode > 0 else f"it ended its process with status {result.returncode}"
        return GpuCheck("gpu", PROBLEM, f"torch or the device does not start: {cause}")
    warnings = [line.removeprefix("warning: ") for line in said if line.startswith("warning: ")]
    detail, *figures = json.loads(result.stdout.splitlines()[-1])  # a driver may print lines of its own
    return GpuCheck("gpu", WARNING if warnings else OK, " ".join([detail, *warnings]), *figures)


def may_use_gpu(settings: Settings) -> bool:
    """Without loading torch, which takes seconds."""
    return settings.device != "cpu" and bool(host.ON_MAC or shutil.which("nvidia-smi"))


def print_device() -> None:
    """In the second process: load torch, and say which device an engine would take."""
    try:
        print(json.dumps(_describe_device(Settings.from_env())))
    except DeltafinError as error:
        sys.exit(str(error))
    except ImportError as error:
        sys.exit(packages.import_problem(error) or str(error))


def _describe_device(settings: Settings) -> list[object]:
    """The fields of a GpuCheck, from its detail on."""
    from deltafin.kernels.gpu import GpuBackend
    from deltafin.kernels.select import find_gpu, open_backend

    if find_gpu(settings.device) is None:
        if present := find_gpu("auto"):
            return [f"K3_DEV=cpu leaves {present} unused."]
        if shutil.which("nvidia-smi"):
            return ["An NVIDIA driver is installed, but this torch finds no card, so the CPU does the work."]
        return ["None, so the CPU does the work."]

    from deltafin.model.trial import TrialLayer

    with contextlib.closing(open_backend(settings, TrialLayer())) as backend:
        detail = f"An engine would run on: {backend.description}."
        speeds, card_bytes = (backend.speeds, backend.card_bytes) if isinstance(backend, GpuBackend) else ({}, None)
    if shares := [f"{stored_as.name.lower()} {speed.share_of_torch:.0%}" for stored_as, speed in speeds.items()]:
        detail += f" On a prompt, its matmuls have this share of the speed of torch's own: {', '.join(shares)}."
    return [detail, {stored_as.value: speed._asdict() for stored_as, speed in speeds.items()}, card_bytes]
