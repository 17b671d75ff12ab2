"""Freeing space so that the install still works. Each function returns the number of bytes freed."""

import contextlib
import shutil
from collections.abc import Collection

from deltafin.console import progress
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, locks
from deltafin.install.drafter_file import DrafterStore
from deltafin.install.drives import Drives
from deltafin.install.layers import choose_layers
from deltafin.install.manifest import FULL, STREAM, Manifest
from deltafin.install.pipeline import DISK_READERS, in_order
from deltafin.install.shares import WHOLE
from deltafin.install.store import AdoptedInstall, Install, locked_install, open_install, rerun_setup
from deltafin.settings import Settings, convert_command
from deltafin.spines import SpineKind


def remove_experts(settings: Settings, layers: Collection[int] | None) -> int:
    """None means every layer."""
    with locked_install(settings, locks.DOWNLOAD) as install:
        _refuse_adopted(install, "The experts")
        chosen, freed = choose_layers(install.config, layers), 0
        # Make it streaming, or the next setup would fetch them all again. A share streams only when asked to.
        if install.manifest.mode == FULL and not install.manifest.is_partial:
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


def remove_other_experts(settings: Settings) -> int:
    """Those outside the install's share, which an earlier share or a generation has left."""
    with locked_install(settings, locks.DOWNLOAD) as install:
        if install.manifest.share == WHOLE:
            raise DeltafinError(
                f"This install's share is all the experts; {rerun_setup()} with a smaller --share first."
            )
        freed = 0
        for layer in install.config.moe_layers:
            own = install.manifest.share.experts(install.config, layer)
            for file in install.experts.files(layer):
                if file.expert not in own:
                    install.experts.delete(layer, file)
                    freed += install.experts.expert_bytes
        return freed


def remove_vision(settings: Settings) -> int:
    with locked_install(settings, locks.DOWNLOAD) as install:
        _refuse_adopted(install, "The vision weights")
        return install.vision.remove()


def remove_drafter(settings: Settings) -> int:
    """With no install there may still be the copy of a folder that K3_DRAFTER named."""
    if open_install(settings) is None:
        return DrafterStore(Drives.recorded(settings, Manifest())).remove()
    with locked_install(settings, locks.DOWNLOAD) as install:
        return install.drafter.remove()


def remove_every_spine(settings: Settings) -> int:
    with locked_install(settings, locks.DOWNLOAD, locks.CONVERT) as install:
        if not install.manifest.worker:
            raise DeltafinError(
                f"Only a worker can do without a spine; {rerun_setup()} with --worker first, "
                f"or name one spine to remove: {', '.join(SpineKind)}."
            )
        freed = sum(store.remove() for store in install.spines.values())
        install.manifest.bf16_removed = False
        install.manifest.save(settings)
        return freed


def remove_spine(settings: Settings, kind: SpineKind) -> int:
    """Refuses to delete weights that could not be made again from those that stay."""
    if kind.is_lossy:
        with locked_install(settings, locks.CONVERT) as install:
            if not install.missing_units(kind) and not all(map(install.exact_tensors, install.units)):
                raise DeltafinError(
                    f"The {kind} spine is complete and the released one is not; {rerun_setup()} first to restore that."
                )
            return install.spines[kind].remove()
    with locked_install(settings, locks.DOWNLOAD, locks.CONVERT) as install:
        return replace_bf16_by_packed(install) if kind is SpineKind.BF16 else _remove_packed(install)


def replace_bf16_by_packed(install: Install) -> int:
    """Delete the bf16 files, once the packed ones have been read back as the same bytes. The caller has both locks."""
    if isinstance(install, AdoptedInstall):
        raise DeltafinError(
            f"The bf16 spine is in the shards of {install.folder}, which Deltafin never writes to; "
            "it cannot be removed apart from the experts."
        )
    if install.missing_units(SpineKind.PACKED):
        raise DeltafinError(
            f"Only a complete packed spine can replace the bf16 one; run `{convert_command(SpineKind.PACKED)}` first."
        )
    _read_what_stays(install, SpineKind.PACKED, going=SpineKind.BF16)
    install.manifest.bf16_removed = True  # first, or a removal that is stopped would look like lost files
    with contextlib.suppress(OSError):  # if the drive is too full for this, it is saved again below
        install.manifest.save(install.settings)
    freed = install.spines[SpineKind.BF16].remove()
    install.manifest.save(install.settings)
    return freed


def _remove_packed(install: Install) -> int:
    if isinstance(install, AdoptedInstall):
        install.check_folder()
    if any(map(install.spines[SpineKind.PACKED].has_file, install.missing_units(SpineKind.BF16))):
        raise DeltafinError(
            f"The packed spine is the only copy of the released weights; run `{convert_command(SpineKind.BF16)}` first."
        )
    _read_what_stays(install, SpineKind.BF16, going=SpineKind.PACKED)
    return install.spines[SpineKind.PACKED].remove()


def _read_what_stays(install: Install, staying: SpineKind, going: SpineKind) -> None:
    """Raise if a unit is damaged in the spine that is about to be its only exact copy."""
    units = [install.tensors(staying, unit) or [] for unit in install.units if install.spines[going].has_file(unit)]
    blocks = [block for tensors in units for tensor in tensors for block in tensor.blocks]
    with (
        progress(f"Checking the {staying} spine", sum(b.released_bytes for b in blocks), disable=not blocks) as bar,
        in_order(install.read_released, blocks, DISK_READERS) as results,
    ):
        for data in results:
            bar.update(len(data))


def _refuse_adopted(install: Install, what: str) -> None:
    if isinstance(install, AdoptedInstall):
        raise DeltafinError(
            f"{what} are in the shards of {install.folder}, which Deltafin never writes to; "
            "delete that folder yourself if you no longer need it."
        )


def remove_state(settings: Settings) -> int:
    freed = filesystem.bytes_under(settings.state_dir)
    for name in filesystem.names_in(settings.state_dir):
        path = settings.state_dir / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    return freed
