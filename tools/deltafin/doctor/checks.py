"""What is on this machine. Each check reports a failure instead of raising it, so the others still run."""

import platform
import shlex
import subprocess
import sys
from dataclasses import dataclass

from deltafin import host, packages
from deltafin.console import memory_size
from deltafin.errors import DeltafinError
from deltafin.kernels import build, native
from deltafin.settings import PACKAGE_DIR, Settings

OK, WARNING, PROBLEM = "ok", "warning", "problem"  # with a problem, no model runs
DEVICE_TIMEOUT_S = 600
_ASK_DEVICE = "import sys; sys.path[0] = sys.argv[1]; from deltafin.doctor.device import main; main()"


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    detail: str


def python() -> Check:
    where = f"Python {platform.python_version()} on {platform.platform()}"
    if sys.platform == "darwin" and platform.machine() != "arm64":
        return Check("python", WARNING, f"{where}. On Apple Silicon this is emulated; install an arm64 Python.")
    return Check("python", OK, where)


def installed_packages() -> Check:
    versions = {package: package.installed_version() for package in packages.CORE}
    missing = [package for package, version in versions.items() if version is None]
    problems = [missing and packages.missing_problem(missing[0].name, missing), packages.version_problem(engine=True)]
    if any(problems):
        return Check("packages", PROBLEM, " Also, ".join(problem for problem in problems if problem))
    return Check("packages", OK, ", ".join(f"{p.name} {version}" for p, version in versions.items() if p.least))


def compiler(settings: Settings) -> Check:
    """A missing compiler is only a warning, because a kernel that is already built needs none."""
    try:
        command = [*build.find_compilers(settings)[0], "--version"]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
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


def device() -> Check:
    """Asks another process, because a broken torch or a GPU's driver can kill the one that loads it."""
    command = [sys.executable, "-c", _ASK_DEVICE, str(PACKAGE_DIR.parent)]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEVICE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Check("gpu", PROBLEM, f"The GPU gave no answer in {DEVICE_TIMEOUT_S} s; set K3_DEV=cpu.")
    said = result.stderr.strip().splitlines()
    if result.returncode:
        cause = said[-1] if said and result.returncode > 0 else f"it ended its process with status {result.returncode}"
        return Check("gpu", PROBLEM, f"torch or the device does not start: {cause}")
    warnings = [line.removeprefix("warning: ") for line in said if line.startswith("warning: ")]
    return Check("gpu", WARNING if warnings else OK, " ".join([result.stdout.strip(), *warnings]))


def memory(plan_or_refusal: str, fits: bool) -> Check:
    total, available = memory_size(host.total_memory_bytes()), memory_size(host.available_memory_bytes())
    return Check("memory", OK if fits else PROBLEM, f"{available} of {total} is available. {plan_or_refusal}")
