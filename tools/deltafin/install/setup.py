"""The steps of a download, in order: metadata, plan, spine, experts. Every step skips what is done."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import require_release
from deltafin.console import say, warn
from deltafin.errors import DeltafinError
from deltafin.install import backups, filesystem, locks, volumes
from deltafin.install.adopt import adopt
from deltafin.install.convert import convert_units
from deltafin.install.download import Download
from deltafin.install.drives import Drives
from deltafin.install.layers import choose_layers
from deltafin.install.manifest import FOLDER, FULL, STREAM, Manifest
from deltafin.install.metadata import Metadata, peek_config
from deltafin.install.move import misplaced, move_into_place
from deltafin.install.plan import Plan, make_plan
from deltafin.install.remote import Remote, source_address
from deltafin.install.remove import replace_bf16_by_packed
from deltafin.install.store import Install
from deltafin.settings import GB, Settings, command_line
from deltafin.spines import SpineKind

DEFAULT_KEEP_FREE = 100 * GB


@dataclass(frozen=True)
class SetupOptions:
    """What the user asked for."""

    mode: str | None = None  # None: as recorded, or else by the free space
    layers: Collection[int] | None = None  # only the experts of these, in an install that stays streaming
    keep_free: int = DEFAULT_KEEP_FREE
    meta_only: bool = False
    release: str | None = None  # None: as installed, or else the default


@dataclass(frozen=True)
class Choice:
    mode: str
    layers: list[int]
    plan: Plan
    notes: list[str]

    def lines(self) -> list[str]:
        streaming = f"streaming, with the experts of {len(self.layers)} layers" if self.layers else "streaming"
        return [f"Mode: {'full' if self.mode == FULL else streaming}", *self.plan.lines(), *self.notes]

    def require_fit(self) -> None:
        if self.mode == FULL:
            self.plan.require_fit("a full install", "spread it with K3_EXPERT_DIRS, stream the experts, ")
        else:
            self.plan.require_fit("those layers" if self.layers else "a streaming install", "choose another drive, ")


def preview(settings: Settings, options: SetupOptions) -> Choice:
    """The plan, with nothing written and at most config.json downloaded."""
    manifest = Manifest.load(settings) or Manifest()
    _refuse_adopted(manifest)
    drives = Drives.wanted(settings, manifest)
    for folder in drives.in_use:
        volumes.refuse_unmounted(folder)
    if manifest.checkpoint:
        drives.check()
        install = Install(settings, manifest, drives)
        _require_release(settings, options, manifest, install.config)
        return _choose(settings, options, manifest, install.config, drives, install)
    volumes.refuse_unmounted_root(settings)
    with contextlib.closing(Remote(settings, manifest, release=options.release)) as remote:
        config, _ = peek_config(remote)
    _require_release(settings, options, manifest, config)
    return _choose(settings, options, manifest, config, drives, None)


def set_up(settings: Settings, options: SetupOptions) -> Install:
    manifest = Manifest.load(settings)
    if manifest and manifest.folder and options.mode is None and options.layers is None:
        return _refresh_adopted(settings, manifest, options.release)
    _refuse_adopted(manifest or Manifest())
    filesystem.prepare_root(settings)
    with locks.working_on(settings, locks.DOWNLOAD):
        manifest = Manifest.load(settings) or Manifest()
        _refuse_adopted(manifest)
        with contextlib.closing(Remote(settings, manifest, release=options.release)) as remote:
            install = _install_metadata(settings, options, manifest, remote)
            if not options.meta_only:
                with install.drives.watching():
                    _install_weights(install, options, remote)
            return install


def _install_metadata(settings: Settings, options: SetupOptions, manifest: Manifest, remote: Remote) -> Install:
    drives = Drives.wanted(settings, manifest)
    if manifest.checkpoint:
        drives.check()
        if remote.address.path != manifest.path:
            warn(f"this install keeps the revision it began with, from {manifest.path}; another needs its own root.")
    metadata = Metadata(settings, manifest, remote)
    config = metadata.fetch_config()
    _require_release(settings, options, manifest, config)
    if not options.meta_only and options.layers is None and (options.mode or manifest.mode) != STREAM:
        fits = not make_plan(settings, config, drives, None, config.moe_layers, options.keep_free).shortfalls(True)
        remote.whole_keep_free = options.keep_free if fits or manifest.checkpoint else None
    metadata.fetch_others(config)
    return Install(settings, manifest, drives.claim(settings, manifest))


def _install_weights(install: Install, options: SetupOptions, remote: Remote) -> None:
    settings, manifest = install.settings, install.manifest
    install.spines[SpineKind.BF16].tidy()
    for layer in install.config.moe_layers:
        install.experts.tidy(layer)
    if manifest.former_dirs or misplaced(install):
        with locks.working_on(settings, locks.CONVERT):
            move_into_place(install)
    choice = _choose(settings, options, manifest, install.config, install.drives, install)
    if choice.plan.download_bytes:
        say("\n".join(choice.lines()))
    choice.require_fit()
    backups.exclude(install.drives.weight_folders())
    manifest.mode, manifest.bf16_removed = choice.mode, install.does_without_bf16
    manifest.save(settings)
    Download(install, remote, options.keep_free).run(choice.layers, choice.plan.download_bytes)
    if remote.was_used and (remote.address.host, remote.address.path) != (manifest.host, manifest.path):
        manifest.host, manifest.path, manifest.pinned_path = remote.address.host, remote.address.path, None
        manifest.save(settings)
    _mend_spines(install)


def _choose(
    settings: Settings,
    options: SetupOptions,
    manifest: Manifest,
    config: ModelConfig,
    drives: Drives,
    install: Install | None,
) -> Choice:
    def choice(mode: str, layers: list[int], *notes: str) -> Choice:
        plan = make_plan(settings, config, drives, install, layers, options.keep_free)
        if plan.shortfalls(True) and not plan.shortfalls(False):
            notes += (f"To have room for the int8 spine and a working cache as well, free {plan.to_free(True)}.",)
        return Choice(mode, layers, plan, list(notes))

    if options.layers is not None:
        return choice(manifest.mode or STREAM, choose_layers(config, options.layers))
    mode = options.mode or manifest.mode
    if mode == STREAM:
        return choice(STREAM, [])
    full = choice(FULL, list(config.moe_layers))
    if mode == FULL or not full.plan.shortfalls(True):
        return full
    return choice(STREAM, [], f"A full install does not fit; for that, free {full.plan.to_free(True)}.")


def _mend_spines(install: Install) -> None:
    """Convert again what was found damaged, or was made from bytes that have been repaired since.

    A bf16 unit comes back from its packed one. A packed unit that stands alone is mended by way of a bf16 one.
    """

    def spoiled(kind: SpineKind) -> list[int]:
        if kind is SpineKind.BF16:
            return [] if install.manifest.bf16_removed else install.missing_units(kind)
        if kind is SpineKind.PACKED and install.manifest.bf16_removed:
            return install.missing_units(kind)
        begun = filter(install.spines[kind].has_file, install.units)
        return [unit for unit in begun if install.tensors(kind, unit) is None]

    for kind in filter(spoiled, SpineKind):
        with locks.working_on(install.settings, locks.CONVERT):
            convert_units(install, kind, spoiled(kind))
    if install.manifest.bf16_removed and install.has_files(SpineKind.BF16):
        with locks.working_on(install.settings, locks.CONVERT):
            replace_bf16_by_packed(install)


def _refresh_adopted(settings: Settings, manifest: Manifest, release: str | None) -> Install:
    assert manifest.folder is not None
    if not (manifest.folder / "config.json").exists():
        raise DeltafinError(
            f"The volume with {manifest.folder} is not there, and nothing is downloaded in its place; reconnect it, "
            f"or give its new place to `{command_line('setup')} --from`."
        )
    install = adopt(settings, manifest.folder, release, same_weights=True)
    _mend_spines(install)
    return install


def _require_release(settings: Settings, options: SetupOptions, manifest: Manifest, config: ModelConfig) -> None:
    if manifest.checkpoint:
        fix = "set DELTAFIN_ROOT to another folder to have both, or leave --release out to go on with this one"
        require_release(options.release, config.release, settings.root, fix)
    else:
        fix = "leave --release out, or unset K3_HF_PATH"
        require_release(options.release, config.release, source_address(settings, manifest, options.release), fix)


def _refuse_adopted(manifest: Manifest) -> None:
    if manifest.mode == FOLDER:
        raise DeltafinError(
            f"This install reads {manifest.folder} in place and has nothing to download; "
            "set DELTAFIN_ROOT to another folder to download a copy."
        )
