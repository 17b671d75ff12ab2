"""The doctor's second process: it loads torch, and says which device an engine would take."""

import contextlib
import shutil
import sys

from deltafin.errors import DeltafinError
from deltafin.packages import import_problem
from deltafin.settings import Settings


def main() -> None:
    try:
        print(_describe(Settings.from_env()))
    except DeltafinError as error:
        sys.exit(str(error))
    except ImportError as error:
        sys.exit(import_problem(error) or str(error))


def _describe(settings: Settings) -> str:
    from deltafin.kernels.select import find_gpu, open_backend

    if find_gpu(settings.device) is None:
        if present := find_gpu("auto"):
            return f"K3_DEV=cpu leaves {present} unused."
        if shutil.which("nvidia-smi"):
            return "An NVIDIA driver is installed, but this torch finds no card, so the CPU does the work."
        return "None, so the CPU does the work."

    from deltafin.model.trial import Trial

    with contextlib.closing(open_backend(settings, Trial())) as backend:
        return f"An engine would run on: {backend.description}."
