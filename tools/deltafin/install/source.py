"""Which weights a command runs (the install under the root, a folder, or the demo), and which drafter.

The install's modules are imported late, so that running a folder or the demo does not load the HTTP client.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deltafin.checkpoint.downloads import find_snapshot
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.weights import DrafterWeights, Weights
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.files import spare_folders_in
from deltafin.install import filesystem
from deltafin.install.drives import Drives
from deltafin.install.manifest import Manifest
from deltafin.settings import (
    PACKAGE_DIR,
    ROOT,
    Settings,
    SpineKind,
    command_line,
    config_command,
    convert_command,
    holds_install,
    parse_path,
)

if TYPE_CHECKING:
    from deltafin.install.drafter import DrafterComponent
    from deltafin.install.store import Install

DEMO_LABEL = "the demo (a toy model in Kimi K3's format, not Kimi K3)"


def open_weights(settings: Settings, model_dir: Path | None = None, demo: bool = False) -> Weights:
    spare_folders_in(settings.root)
    needs_conversion = settings.named_spine not in (None, SpineKind.BF16)
    if demo:
        if needs_conversion:
            warn(f"K3_SPINE={settings.spine} is ignored, since the demo has only a bf16 spine.")
        return FolderWeights(PACKAGE_DIR / "demo", label=DEMO_LABEL)
    if model_dir is not None:
        folder = find_snapshot(parse_path(str(model_dir)))
        if not needs_conversion:
            return FolderWeights(folder, cache_dir=settings.meta_dir / "folders")
        _require_adopted(settings, folder)
    from deltafin.install.weights import InstalledWeights

    return InstalledWeights(_require_install(settings))


def open_experts(settings: Settings, model_dir: Path | None = None, demo: bool = False) -> Weights:
    """For a worker, which needs no spine and so ignores K3_SPINE."""
    if demo or model_dir is not None:
        return open_weights(replace(settings, spine="auto"), model_dir, demo)
    from deltafin.install.weights import InstalledExperts

    return InstalledExperts(_require_install(settings))


def find_drafter(settings: Settings, weights: Weights) -> DrafterWeights | None:
    """By K3_DRAFTER, in int8. A folder that does not fit is refused; an installed drafter is only passed over."""
    if isinstance(settings.drafter, Path):
        return _drafter(settings, Manifest(), weights).from_folder(settings.drafter, weights)
    try:
        manifest = None if settings.drafter == "off" else Manifest.load(settings)
        return _drafter(settings, manifest, weights).installed(weights) if manifest else None
    except (DeltafinError, OSError) as error:
        if weights.folder == settings.meta_dir:  # a folder or the demo is not what the drafter was installed for
            warn(f"the installed drafter is not used: {error}")
        return None


def _drafter(settings: Settings, manifest: Manifest, weights: Weights) -> "DrafterComponent":
    from deltafin.install.drafter import DrafterComponent
    from deltafin.install.store import Install

    drives = Drives.wanted(settings, manifest)
    drives = Drives.recorded(settings, manifest) if drives.new_dirs else drives
    return DrafterComponent(Install(settings, manifest, drives, weights.config))


def _require_adopted(settings: Settings, folder: Path) -> None:
    manifest = Manifest.load(settings)
    if not (manifest and manifest.folder and manifest.folder.resolve() == folder.resolve()):
        raise DeltafinError(
            f"K3_SPINE={settings.spine}, but {folder} has no {settings.spine} spine; adopt it with "
            f"`{command_line('setup')} --from`, then run `{convert_command(SpineKind(settings.spine))}`."
        )


def _require_install(settings: Settings) -> "Install":
    from deltafin.install.store import open_install

    if install := open_install(settings):
        return install
    filesystem.refuse_unmounted_root(settings)
    other = settings.recorded_root
    if settings.is_from_environment(ROOT) and other and other != settings.root and holds_install(other):
        raise DeltafinError(
            f"No model is installed in {settings.root}, but there is one in {other}; run `unset {ROOT}` in this shell."
        )
    raise DeltafinError(
        f"No model is installed in {settings.root}; run `{command_line('setup')} --recommended`, "
        f"name the folder of an install that you have with `{config_command(ROOT, 'FOLDER')}`, "
        "give a checkpoint's folder with --model DIR, or try the toy model with --demo."
    )
