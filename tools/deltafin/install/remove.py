"""Freeing space so that the install still works. Each function returns the number of bytes freed."""

import contextlib
import shutil
from collections.abc import Collection

from deltafin.errors import DeltafinError
from deltafin.install import filesystem, locks
from deltafin.install.layers import choose_layers
from deltafin.install.manifest import FULL, STREAM
from deltafin.install.store import AdoptedInstall, locked_install, rerun_setup
from deltafin.settings import Settings


def remove_experts(settings: Settings, layers: Collection[int] | None) -> int:
    """None means every layer."""
    with locked_install(settings, locks.DOWNLOAD) as install:
        if isinstance(install, AdoptedInstall):
            raise DeltafinError(
                f"The experts are in the shards of {install.folder}, which Deltafin never writes to; "
                "delete that folder yourself if you no longer need it."
            )
        chosen, freed = choose_layers(install.config, layers), 0
        if install.manifest.mode == FULL:  # make it streaming, or the next setup would fetch them all again
            install.manifest.mode = STREAM
            with contextlib.suppress(OSError):  # if the drive is too full for this, it is saved again below
                install.manifest.save(settings)
        for layer in chosen:
            for folder in install.experts.folders(layer):
                filesystem.remove_leftovers(folder)
            for file in install.experts.files(layer):
                install.experts.delete(layer, file)
                freed += install.experts.expert_bytes
        install.manifest.save(settings)
        return freed


def remove_int8(settings: Settings) -> int:
    with locked_install(settings, locks.CONVERT) as install:
        if all(map(install.int8_file, install.units)) and not all(map(install.bf16_tensors, install.units)):
            raise DeltafinError(f"The int8 spine is the only complete one; {rerun_setup()} first to restore the other.")
        return install.int8.remove()


def remove_state(settings: Settings) -> int:
    freed = filesystem.bytes_under(settings.state_dir)
    for name in filesystem.names_in(settings.state_dir):
        path = settings.state_dir / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return freed
