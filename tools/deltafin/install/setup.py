"""The steps of a download, in order: metadata, plan, spine, experts, vision, drafter. Each skips what is done."""

import contextlib

from deltafin.console import say, warn
from deltafin.errors import DeltafinError
from deltafin.install import backups, filesystem, locks, volumes
from deltafin.install.adopt import adopt
from deltafin.install.choice import Choice, SetupOptions, choose, require_wanted_release
from deltafin.install.download import Download
from deltafin.install.drafter_download import DrafterDownload
from deltafin.install.drafter_setup import add_drafter, drafter_to_fetch, wants_only_drafter
from deltafin.install.drives import Drives
from deltafin.install.manifest import FOLDER, STREAM, Manifest
from deltafin.install.mend import mend_spines
from deltafin.install.metadata import Metadata, peek_config
from deltafin.install.move import misplaced, move_into_place
from deltafin.install.plan import Extra, make_plan
from deltafin.install.remote import Remote
from deltafin.install.store import Install
from deltafin.install.vision_download import download_vision, peek_vision_bytes
from deltafin.settings import Settings, command_line
from deltafin.spines import SpineKind


def preview(settings: Settings, options: SetupOptions) -> Choice:
    """The plan, with nothing written and no weights downloaded."""
    manifest = Manifest.load(settings) or Manifest()
    _refuse_adopted(manifest)
    wish, drives, install = options.applied_to(manifest), Drives.wanted(settings, manifest), None
    for folder in drives.in_use:
        volumes.refuse_unmounted(folder)
    if manifest.checkpoint:
        drives.check()
        install = Install(settings, manifest, drives)
        config, vision_bytes = install.config, install.vision.missing_bytes()
    else:
        volumes.refuse_unmounted_root(settings)
        with contextlib.closing(Remote(settings, manifest, release=options.release)) as remote:
            config, config_json = peek_config(remote)
            vision_bytes = peek_vision_bytes(remote, config_json)
    require_wanted_release(settings, options, manifest, config)
    with drafter_to_fetch(settings, options, wish, config, install) as drafter:
        extras = _extras(options, wish, vision_bytes, drafter, install)
    return choose(settings, options, wish, config, drives, install, extras)


def set_up(settings: Settings, options: SetupOptions) -> Install:
    manifest = Manifest.load(settings)
    if wants_only_drafter(settings, options):
        return add_drafter(settings, options)
    if manifest and manifest.folder and not options.names_weights:
        install = _refresh_adopted(settings, manifest, options.release)
        return add_drafter(settings, options) if options.drafter or install.drafter.is_unfinished else install
    _refuse_adopted(manifest or Manifest())
    options.applied_to(manifest or Manifest())  # refuses wishes that contradict each other, before anything is made
    filesystem.prepare_root(settings)
    with locks.working_on(settings, locks.DOWNLOAD):
        manifest = Manifest.load(settings) or Manifest()
        _refuse_adopted(manifest)
        wish = options.applied_to(manifest)
        if manifest.mode is None:  # recorded at once, or setup with no flags would go on to fetch everything
            manifest.share, manifest.worker = wish.share, wish.worker
        with contextlib.closing(Remote(settings, manifest, release=options.release)) as remote:
            install = _install_metadata(settings, options, wish, manifest, remote)
            if not options.meta_only:
                with (
                    install.drives.watching(),
                    drafter_to_fetch(settings, options, wish, install.config, install) as drafter,
                ):
                    _install_weights(install, options, wish, remote, drafter)
            return install


def _extras(
    options: SetupOptions, wish: Manifest, vision_bytes: int, drafter: DrafterDownload | None, install: Install | None
) -> list[Extra]:
    """A vision shard is put together from its pieces, and so needs its room twice for a moment."""
    has_vision = vision_bytes and _wants_vision(options, wish, install)
    extras = [Extra("the vision weights", vision_bytes, 2 * vision_bytes)] if has_vision else []
    return [*extras, drafter.extra(install)] if drafter else extras


def _wants_vision(options: SetupOptions, wish: Manifest, install: Install | None) -> bool:
    """A worker needs none, but mends those that it has kept."""
    return options.layers is None and (not wish.worker or bool(install and install.vision.record()))


def _install_metadata(
    settings: Settings, options: SetupOptions, wish: Manifest, manifest: Manifest, remote: Remote
) -> Install:
    drives = Drives.wanted(settings, manifest)
    if manifest.checkpoint:
        drives.check()
        if remote.address.path != manifest.path:
            warn(f"this install keeps the revision it began with, from {manifest.path}; another needs its own root.")
    metadata = Metadata(settings, manifest, remote)
    config = metadata.fetch_config()
    require_wanted_release(settings, options, manifest, config)
    if not options.meta_only and options.layers is None and wish.mode != STREAM and not wish.is_partial:
        plan = make_plan(settings, config, drives, None, config.moe_layers, options.keep_free)
        remote.whole_keep_free = options.keep_free if not plan.shortfalls(True) or manifest.checkpoint else None
    metadata.fetch_others(config)
    return Install(settings, manifest, drives.claim(settings, manifest))


def _install_weights(
    install: Install, options: SetupOptions, wish: Manifest, remote: Remote, drafter: DrafterDownload | None
) -> None:
    settings, manifest = install.settings, install.manifest
    install.spines[SpineKind.BF16].tidy()
    install.drafter.tidy()
    for layer in install.config.moe_layers:
        install.experts.tidy(layer)
    if manifest.former_dirs or misplaced(install):
        with locks.working_on(settings, locks.CONVERT):
            move_into_place(install)
    extras = _extras(options, wish, install.vision.missing_bytes(), drafter, install)
    choice = choose(settings, options, wish, install.config, install.drives, install, extras)
    if choice.plan.download_bytes or install.units_to_unpack():
        say("\n".join(choice.lines()))
    choice.require_fit()
    backups.exclude(install.drives.weight_folders())
    manifest.mode, manifest.share, manifest.worker = choice.mode, choice.share, choice.worker
    manifest.bf16_removed = install.does_without_bf16
    manifest.save(settings)
    model_bytes = choice.plan.download_bytes - sum(extra.download for extra in extras)
    Download(install, remote, options.keep_free).run(choice.layers, model_bytes)
    _record_source(install, remote)
    mend_spines(install)
    if _wants_vision(options, wish, install):
        download_vision(install, remote, options.keep_free)
    if drafter:
        drafter.run(install, options.keep_free)


def _record_source(install: Install, remote: Remote) -> None:
    manifest = install.manifest
    if remote.was_used and (remote.address.host, remote.address.path) != (manifest.host, manifest.path):
        manifest.host, manifest.path, manifest.pinned_path = remote.address.host, remote.address.path, None
        manifest.save(install.settings)


def _refresh_adopted(settings: Settings, manifest: Manifest, release: str | None) -> Install:
    assert manifest.folder is not None
    if not (manifest.folder / "config.json").exists():
        raise DeltafinError(
            f"The volume with {manifest.folder} is not there, and nothing is downloaded in its place; reconnect it, "
            f"or give its new place to `{command_line('setup')} --from`."
        )
    install = adopt(settings, manifest.folder, release, same_weights=True)
    mend_spines(install)
    return install


def _refuse_adopted(manifest: Manifest) -> None:
    if manifest.mode == FOLDER:
        raise DeltafinError(
            f"This install reads {manifest.folder} in place and has nothing to download; "
            "set DELTAFIN_ROOT to another folder to download a copy."
        )
