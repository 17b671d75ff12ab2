"""Setup: store the metadata, make a plan, and fetch each component in turn. Each skips what is done.

The manifest takes the options only with the plan, which needs the network or a whole folder to be read first. Until
then a first setup keeps them in a record of its own, or plain setup after a stop would download all the exact experts.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from deltafin.checkpoint import downloads
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import RELEASES, k3_config, require_release
from deltafin.checkpoint.two_bit import why_not
from deltafin.console import progress, say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import ignore
from deltafin.install import filesystem, two_bit
from deltafin.install.adopt import adopt, open_folder, refuse_root_for
from deltafin.install.component import Component, SetupJob, SetupOptions
from deltafin.install.drafter import DrafterComponent
from deltafin.install.drives import Drives
from deltafin.install.experts import ExpertsComponent, excluding_models
from deltafin.install.manifest import FOLDER, STREAM, Manifest, read_record, write_record
from deltafin.install.metadata import MetadataComponent, fetch_config, install_config
from deltafin.install.plan import COMPONENTS, Plan, choose, make_plan
from deltafin.install.spine import SpineComponent
from deltafin.install.store import CONVERT, DOWNLOAD, Install, locked_install, working_on
from deltafin.settings import Settings, command_line

_SUGGESTED_MARKER = ".known-answer-suggested"
_FIRST_OPTIONS_NAME = "first-setup.json"
_FIRST_OPTIONS = {"mode": "--stream", "folder": "--from", "two_bit": "--two-bit", "two_bit_from": "--two-bit-from"}


def preview(settings: Settings, options: SetupOptions) -> Plan:
    """The plan, with nothing written and no weights downloaded."""
    manifest, options = Manifest.load(settings) or Manifest(), _with_first_options(settings, options)
    drives = Drives.wanted(settings, manifest)
    if manifest.checkpoint is None:
        filesystem.refuse_unmounted_root(settings)
    with SetupJob(settings, manifest, options) as job:
        if folder := _folder_to_adopt(manifest, options):
            source, job.target_manifest.mode = open_folder(folder, options.release), FOLDER
            refuse_root_for(source, settings)
            install = Install(settings, replace(manifest, folder=source.folder), drives, source.config)
            two_bit.choose(install, job)
            if options.names_two_bit:
                two_bit.require_same_model(install, job, source)
            plan = choose(job, install, _beside_folder(install, job))
            plan.notes.append(f"Read in place: {size(sum(shard.size for shard in source.shards))} in {source.folder}")
            return plan
        for each in drives.in_use:
            filesystem.refuse_unmounted(each)
        if manifest.checkpoint:
            drives.check()
        install = Install(settings, manifest, drives, None if manifest.checkpoint else fetch_config(job.remote)[0])
        _require_wanted_release(install, job)
        two_bit.choose(install, job)
        if manifest.checkpoint:  # before that, it is not known where the released experts lie
            two_bit.require_same_model(install, job)
        return choose(job, install, [kind(install) for kind in COMPONENTS])


def set_up(settings: Settings, options: SetupOptions, on_begun: Callable[[], object] = ignore) -> Install:
    """`on_begun` is called once nothing stands in the way, before any weight is fetched."""
    manifest, options = Manifest.load(settings) or Manifest(), _with_first_options(settings, options)
    if folder := _folder_to_adopt(manifest, options):
        if options.names_two_bit and folder != manifest.folder:
            preview(settings, replace(options, shows_plan=False))  # refuses wrong files before the folder is read
        note_options = partial(_note_first_options, settings, options)
        adopted = adopt(settings, folder, options.release, same_weights=options.folder is None, on_begun=note_options)
        SpineComponent(adopted).mend_conversions()
        with locked_install(settings, DOWNLOAD) as install, SetupJob(settings, install.manifest, options) as job:
            two_bit.choose(install, job)
            _fetch(install, job, _beside_folder(install, job), on_begun)
            return install
    options.applied_to(manifest)  # refuses options that contradict each other, before anything is made
    filesystem.prepare_root(settings)
    with working_on(settings, DOWNLOAD):
        manifest = Manifest.load(settings) or Manifest()
        _refuse_adopted(manifest)
        _note_first_options(settings, options)
        with SetupJob(settings, manifest, options) as job:
            install = _fetch_metadata(settings, manifest, job)
            if options.meta_only:
                on_begun()
            else:
                with install.drives.watching():
                    _fetch(install, job, [kind(install) for kind in COMPONENTS], on_begun)
            return install


def suggest_known_answer(install: Install) -> str | None:
    """Suggest, once and only for Moonshot's K3, the check that needs the real weights."""
    marker = install.meta_dir / _SUGGESTED_MARKER
    if marker.exists() or not is_released_k3(install):
        return None
    with contextlib.suppress(OSError):
        marker.touch()
    cost = ", which downloads the experts that it needs" if install.manifest.mode == STREAM else ""
    return (
        f"To check this install against a known answer of Kimi K3{cost}, run: {command_line('doctor')} --known-answer"
    )


def _note_first_options(settings: Settings, options: SetupOptions) -> None:
    """Record the options until the manifest has a plan's. The caller holds the lock for downloading."""
    path = settings.meta_dir / _FIRST_OPTIONS_NAME
    if options.meta_only or ((Manifest.load(settings) or Manifest()).mode and not path.exists()):
        return
    record = {
        "mode": STREAM if options.mode == STREAM else None,
        "folder": options.folder,
        "two_bit": options.two_bit if isinstance(options.two_bit, str) else sorted(options.two_bit or ()),
        "two_bit_from": options.two_bit_from,
    }
    if any(record.values()):
        write_record(path, record)
    else:
        path.unlink(missing_ok=True)


def _with_first_options(settings: Settings, options: SetupOptions) -> SetupOptions:
    """Add the options of a first setup that stopped before its plan, except where these say otherwise."""
    path = settings.meta_dir / _FIRST_OPTIONS_NAME
    if options.meta_only or not options.shows_plan or not path.exists():
        return options
    record = read_record(path, "delete it, and give setup its options again")
    if options.names_weights or options.folder:
        record["mode"] = record["folder"] = None
    if options.names_two_bit or options.release not in (None, "k3"):
        record["two_bit"] = record["two_bit_from"] = None
    kept = {name: record[name] for name in _FIRST_OPTIONS if record[name]}
    if kept:
        flags = " and ".join(_FIRST_OPTIONS[name] for name in kept)
        say(f"Going on with {flags} from a setup that did not finish; to start afresh, delete {path}.")
    kept |= {name: Path(kept[name]) for name in kept.keys() & {"folder", "two_bit_from"}}
    return replace(options, **kept)


def _beside_folder(install: Install, job: SetupJob) -> list[Component]:
    """The components that do not lie in an adopted folder."""
    experts = [ExpertsComponent(install)] if job.target_manifest.has_two_bit else []
    return [*experts, DrafterComponent(install)]


def _fetch_metadata(settings: Settings, manifest: Manifest, job: SetupJob) -> Install:
    options, target, drives = job.options, job.target_manifest, Drives.wanted(settings, manifest)
    if manifest.mode is None and (manifest.share, manifest.worker) != (target.share, target.worker):
        manifest.share, manifest.worker = target.share, target.worker
        manifest.save(settings)  # at once, or plain setup after a stop would go on to fetch everything
    if manifest.checkpoint:
        drives.check()
        if job.remote.address.path != manifest.path:
            warn(f"this install keeps the revision it began with, from {manifest.path}; another needs its own root.")
    install = Install(settings, manifest, drives, install_config(settings, manifest, job.remote))
    _require_wanted_release(install, job)
    if why_not(install.config):  # 2-bit experts are refused below, so the next run must not ask for them again
        _note_first_options(settings, replace(options, two_bit=None, two_bit_from=None))
    two_bit.choose(install, job)
    # A server that ignores ranges sends whole shards even for their headers, so allow that only if all is wanted.
    wants_part = target.mode == STREAM or target.is_partial or target.two_bit_wanted
    if not options.meta_only and options.layers is None and not wants_part:
        plan = make_plan(settings, install.config, drives, None, install.config.moe_layers, job.keep_free)
        job.remote.whole_keep_free = job.keep_free if not plan.shortfalls(True) or manifest.checkpoint else None
    metadata = MetadataComponent(install)
    metadata.tidy()
    metadata.fetch(job)
    return Install(settings, manifest, drives.claim(settings, manifest))


def _fetch(install: Install, job: SetupJob, components: list[Component], on_begun: Callable[[], object]) -> None:
    manifest, target = install.manifest, job.target_manifest
    if job.options.layers is None and target.two_bit_wanted != manifest.two_bit:
        excluding_models(install).close()  # now, and not only once the first layer has arrived
    two_bit.require_same_model(install, job)
    for component in components:
        component.tidy()
    if manifest.former_dirs or install.misplaced():
        with working_on(install.settings, CONVERT):
            install.move_into_place()
    plan = choose(job, install, components)
    job.keep_free, is_change = plan.keep_free, target.two_bit_next is not None
    if job.options.shows_plan and (plan.download_bytes or is_change or any(need.download for need in plan.needs)):
        say("\n".join(plan.lines()))
    plan.require_fit()
    experts, first_options = plan.need_of(ExpertsComponent), install.meta_dir / _FIRST_OPTIONS_NAME
    if job.options.confirm and experts.deleted and target.two_bit_wanted != manifest.two_bit_wanted:
        first_options.unlink(missing_ok=True)  # or a later run, which may not ask, would do what the user declines
        job.options.confirm(experts.deleted)
    if not manifest.folder or experts.download:
        install.drives.exclude_from_backups()
    manifest.mode, manifest.share, manifest.worker = target.mode, target.share, target.worker
    manifest.two_bit_next, manifest.two_bit_source = target.two_bit_next, target.two_bit_source
    manifest.bf16_removed = install.does_without_bf16
    install.save()
    first_options.unlink(missing_ok=True)
    install.crc32c(b"")  # builds the C library, or fails, before any weight is fetched
    on_begun()
    for component, need in plan.components.items():
        with progress(component.title, need.download, disable=not need.download, smoothing=0.02) as job.bar:
            component.fetch(job)


def _require_wanted_release(install: Install, job: SetupJob) -> None:
    wanted, found = job.options.release, install.config.release
    if install.manifest.checkpoint:
        fix = "set DELTAFIN_ROOT to another folder to have both, or leave --release out to go on with this one"
        require_release(wanted, found, install.settings.root, fix)
    else:
        require_release(wanted, found, job.remote.address, "leave --release out, or unset K3_HF_PATH")


def _folder_to_adopt(manifest: Manifest, options: SetupOptions) -> Path | None:
    """The folder that --from names or, for an adopted install, its own folder, which is checked again."""
    if options.folder or not manifest.folder:
        return options.folder
    if options.names_weights:
        _refuse_adopted(manifest)
    if not (manifest.folder / "config.json").exists():
        raise DeltafinError(
            f"The volume with {manifest.folder} is not there, and nothing is downloaded in its place; reconnect it, "
            f"or give its new place to `{command_line('setup')} --from`."
        )
    return manifest.folder


def _refuse_adopted(manifest: Manifest) -> None:
    if manifest.mode == FOLDER:
        raise DeltafinError(
            f"This install reads {manifest.folder} in place and has nothing to download; "
            "set DELTAFIN_ROOT to another folder to download a copy."
        )


def is_released_k3(install: Install) -> bool:
    """An edited model can have K3's config, so the repository counts too, wherever the source names one."""
    manifest = install.manifest
    if manifest.folder:
        repository = downloads.cached_repository(manifest.folder)
    else:
        found = re.search(r"/([^/]+/[^/]+)/resolve/", manifest.path or "")
        repository = found[1] if found else None
    from_elsewhere = repository is not None and repository.lower() != RELEASES["k3"].repository.lower()
    return not from_elsewhere and install.config == ModelConfig.parse(k3_config())
