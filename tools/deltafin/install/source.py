"""Which weights a command runs: the install under the root, a folder, or the demo."""

from pathlib import Path

from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.weights import Weights
from deltafin.errors import DeltafinError
from deltafin.settings import PACKAGE_DIR, Settings, command_line, parse_path

DEMO_LABEL = "the demo (a toy model in Kimi K3's format, not Kimi K3)"


def open_weights(settings: Settings, model_dir: Path | None = None, demo: bool = False) -> Weights:
    if demo:
        return FolderWeights(PACKAGE_DIR / "demo", label=DEMO_LABEL)
    if model_dir is not None:
        folder = parse_path(str(model_dir))
        if settings.spine == "int8":
            raise DeltafinError(
                f"K3_SPINE=int8, but a folder given with --model has no int8 spine; run `{command_line('setup')} "
                f"--from DIR`, then `{command_line('convert')}`, and leave --model out."
            )
        return FolderWeights(folder, cache_dir=settings.meta_dir / "folders")
    raise DeltafinError(
        f"No model is installed in {settings.root}; run `{command_line('setup')}`, "
        "give a checkpoint's folder with --model DIR, or try the toy model with --demo."
    )
