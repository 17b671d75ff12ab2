"""Which drafter a command runs, by K3_DRAFTER: the installed one, a folder's, or none."""

from pathlib import Path

from deltafin.checkpoint import downloads, header
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import CONFIG_NAME, WEIGHTS_NAME, DrafterConfig, check_names, drafter_specs
from deltafin.checkpoint.fingerprint import sample_file
from deltafin.checkpoint.weights import DrafterWeights, StoredTensor, Weights
from deltafin.console import say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import read_json_object
from deltafin.install import drafter_file, filesystem, records, volumes
from deltafin.install.drafter_file import DrafterStore
from deltafin.install.drives import DRAFTER_FOLDER, Drives
from deltafin.install.manifest import Manifest
from deltafin.kernels import native
from deltafin.settings import Settings, command_line
from deltafin.storage.reader import Reader


def find_drafter(settings: Settings, weights: Weights) -> DrafterWeights | None:
    """In int8, with checksums. A folder that does not fit is refused; an installed drafter is only passed over."""
    if isinstance(settings.drafter, Path):
        return _converted(settings, open_drafter_folder(settings.drafter, weights.config))
    if settings.drafter == "off":
        return None
    try:
        return _installed(settings, weights.config)
    except (DeltafinError, OSError) as error:
        if weights.folder == settings.meta_dir:  # a folder or the demo is not what the drafter was installed for
            warn(f"the installed drafter is not used: {error}")
        return None


def open_drafter_folder(folder: Path, model: ModelConfig) -> DrafterWeights:
    """As released, in bf16, read where it lies."""
    folder = downloads.find_snapshot(folder)
    path = folder / WEIGHTS_NAME
    if absent := [name for name in (CONFIG_NAME, WEIGHTS_NAME) if not (folder / name).is_file()]:
        raise DeltafinError(
            f"There is no drafter in {folder}, which has no {absent[0]}; "
            f"set K3_DRAFTER to auto, to off, or to a folder with {CONFIG_NAME} and {WEIGHTS_NAME}."
        )
    config = DrafterConfig.load(folder)
    config.check_fits(model, folder)
    downloads.require_files(model, folder, [WEIGHTS_NAME])
    tensors = {tensor.spec.name: tensor for tensor in released_tensors(config, header.read_header(path), path)}
    identity = records.digest([repr(config), downloads.stamps(folder, [WEIGHTS_NAME]), sample_file(path)])
    return DrafterWeights(config, tensors, identity, str(folder), f"download {WEIGHTS_NAME} into {folder} again")


def released_tensors(config: DrafterConfig, found: header.Header, path: Path) -> list[StoredTensor]:
    check_names(config, found.entries, found.shard)
    offsets = found.offsets(specs := drafter_specs(config))
    return [StoredTensor.at(spec, path, offsets[spec.name]) for spec in specs]


def _installed(settings: Settings, model: ModelConfig) -> DrafterWeights | None:
    manifest = Manifest.load(settings)
    if manifest is None:
        return None
    drives = Drives.wanted(settings, manifest)
    store = DrafterStore(Drives.recorded(settings, manifest) if drives.new_dirs else drives)
    if store.is_unfinished:
        raise DeltafinError(f"It is unfinished or damaged; run `{command_line('setup')} --drafter`.")
    if (file := store.open()) is None:
        return None
    file.config.check_fits(model, file.path)
    return file.weights("the installed drafter", f"run `{command_line('setup')} --verify`, then with --drafter instead")


def _converted(settings: Settings, released: DrafterWeights) -> DrafterWeights:
    """The folder's copy in int8, which is made again whenever the folder's files have changed."""
    folder = Path(released.label)
    path = settings.root / DRAFTER_FOLDER / f"folder-{records.digest(str(folder.resolve()))[:16]}.spine"
    file = drafter_file.open_file(path)
    if file is None or file.made_from != released.identity:
        volumes.refuse_unmounted(settings.root)
        nbytes = drafter_file.stored_bytes(released.config)
        say(f"Storing the drafter of {folder} in int8, once: {size(nbytes)} in {path.parent}.")
        document = read_json_object(folder / CONFIG_NAME, header.REFETCH)
        sources = [(tensor, [block.span for block in tensor.blocks]) for tensor in released.tensors.values()]
        library = native.load(settings)
        try:
            settings.root.mkdir(parents=True, exist_ok=True)
            filesystem.remove_leftovers(path.parent, filesystem.ABANDONED_S)
            reader = Reader(library.crc32c, released.repair)
            drafter_file.write_file(path, document, sources, released.identity, library, reader)
        except OSError as error:
            raise DeltafinError(
                f"Cannot write {path} ({error.strerror}); make DELTAFIN_ROOT writable, or set K3_DRAFTER=off."
            ) from None
        file = drafter_file.open_file(path)
    assert file is not None
    return file.weights(released.label, f"delete {path}, which is then made again")
