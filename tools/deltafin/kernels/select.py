"""Which device runs the model."""

from collections.abc import Callable

from torch import Tensor

from deltafin.errors import DeltafinError
from deltafin.kernels.backend import Backend
from deltafin.settings import Settings


def open_backend(settings: Settings, check_layer: Callable[[Backend], Tensor] | None = None) -> Backend:
    from deltafin.kernels.cpu import CpuBackend

    if settings.device not in ("auto", "cpu"):
        raise DeltafinError(f"K3_DEV={settings.device} names a device that is not here; set K3_DEV=auto or K3_DEV=cpu.")
    return CpuBackend(settings)
