"""What a run of setup is to do: what the components still need, weighed against the options and the free space."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from deltafin.checkpoint.config import ModelConfig
from deltafin.console import duration, size
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import TIGHT_KEEP_FREE, Component, Need, SetupJob, SetupOptions
from deltafin.install.drafter import DrafterComponent
from deltafin.install.drives import Drives
from deltafin.install.experts import ExpertsComponent
from deltafin.install.manifest import FOLDER, FULL, STREAM, Manifest
from deltafin.install.metadata import MetadataComponent
from deltafin.install.shares import WHOLE, choose_layers
from deltafin.install.spine import SpineComponent
from deltafin.install.store import Install
from deltafin.install.two_bit import planned
from deltafin.install.vision import VisionComponent
from deltafin.settings import Settings

# In the order of fetching.
COMPONENTS = MetadataComponent, SpineComponent, ExpertsComponent, VisionComponent, DrafterComponent
PLAN_NAME = "recommended.json"  # an unfinished plan of --recommended, in k3-meta
LINK_BYTES_PER_S = 100e6  # a gigabit link, for estimates
MODE_NAMES = {FULL: "full", STREAM: "streaming", FOLDER: "adopted folder", None: "metadata only"}


class DriveNeed(NamedTuple):
    folder: Path
    free: int
    download: int
    allowance: int  # for the int8 spine and a working cache, which come later


class Plan:
    """For the job's target manifest and layers as they are now."""

    def __init__(self, job: SetupJob, components: Sequence[Component]) -> None:
        self.mode, self.layers, self.keep_free = job.target_manifest.mode, job.layers, job.keep_free
        self._share, self._is_worker = job.target_manifest.share, job.target_manifest.worker
        self.install = components[0].install
        self.components = {component: component.plan(job) for component in components}
        self.download_bytes = sum(need.download for need in self.components.values())
        self.needs = _by_drive(self.components.values())
        self.notes = [note for need in self.components.values() for note in need.notes]
        # By the disk and not the download, since a drafter that has all arrived still needs room to be converted.
        self._named = {need.name: need.download for need in self.components.values() if need.name and need.disk.total()}
        has_two_bit = job.target_manifest.two_bit or job.target_manifest.two_bit_wanted
        if job.options.keep_free is None and has_two_bit and self.shortfalls(with_allowance=True):
            self.keep_free = TIGHT_KEEP_FREE
            self.notes.append(
                f"To make room for the 2-bit experts, the default of --min-free-gb shrinks from {size(job.keep_free)} "
                f"to {size(self.keep_free)}."
            )

    def need_of(self, kind: type[Component]) -> Need:
        return next((need for component, need in self.components.items() if isinstance(component, kind)), Need())

    def shortfalls(self, with_allowance: bool) -> list[tuple[Path, int]]:
        """How much to free on each drive that lacks room. Drives that take no download are left out."""
        lacking = [
            (need.folder, need.download + (need.allowance if with_allowance else 0) + self.keep_free - need.free)
            for need in self.needs
            if need.download
        ]
        return [(folder, nbytes) for folder, nbytes in lacking if nbytes > 0]

    def to_free(self, with_allowance: bool) -> str:
        return " and ".join(f"{size(n)} ({n:,} bytes) on {folder}" for folder, n in self.shortfalls(with_allowance))

    def require_fit(self) -> None:
        if not self.shortfalls(with_allowance=False):
            return
        if self._named and self.download_bytes == sum(self._named.values()):
            what, alternative = " and ".join(self._named), ""
        elif self.mode == FULL and (self._share != WHOLE or self._is_worker):
            what, alternative = f"share {self._share}", "spread it with K3_EXPERT_DIRS, take a smaller share, "
        elif self.mode == FULL:
            what, alternative = "a full install", "spread it with K3_EXPERT_DIRS, stream the experts, "
        else:
            what, alternative = "those layers" if self.layers else "a streaming install", "choose another drive, "
        raise DeltafinError(
            f"There is not enough space for {what}; free {self.to_free(False)}, {alternative}"
            f"or lower --min-free-gb, which keeps {size(self.keep_free)} free."
        )

    def lines(self) -> list[str]:
        mode = MODE_NAMES[self.mode]
        if self.mode == STREAM and self.layers:
            whose = "the" if self._share == WHOLE else "the share's"
            mode += f", with {whose} experts of {len(self.layers)} layers"
        lines = [f"Mode: {mode}, for a worker (no spine)" if self._is_worker else f"Mode: {mode}"]
        if self._share != WHOLE:
            lines += [f"Share: {self._share} of the experts"]
        lines += [f"Download: {size(self.download_bytes)} ({self.download_bytes:,} bytes)"]
        lines += [f"Of that: {size(nbytes)} for {name}" for name, nbytes in self._named.items()]
        if self.mode != FOLDER or self.download_bytes:
            lines += [f"Time: {download_time(self.download_bytes)}"]
        lines += [
            f"Disk at {need.folder}: {size(need.download)} for the download, {size(need.allowance)} for the int8 "
            f"spine and cache, {size(self.keep_free)} to stay free; {size(need.free)} is free now"
            for need in self.needs
        ]
        if self.shortfalls(True) and not self.shortfalls(False):
            lines += [f"To have room for the int8 spine and a working cache as well, free {self.to_free(True)}."]
        return lines + self.notes


def choose(job: SetupJob, install: Install, components: Sequence[Component]) -> Plan:
    """Settle the job's mode and layers, by the free space if nothing else says, and return the plan for those."""
    target, every_layer = job.target_manifest, install.config.moe_layers

    def plan(mode: str, layers: Collection[int]) -> Plan:
        target.mode, job.layers = mode, layers
        return Plan(job, components)

    if job.options.layers is not None:
        return plan(target.mode or STREAM, choose_layers(install.config, job.options.layers))
    if target.mode is not None:
        return plan(target.mode, () if target.mode == STREAM and target.share == WHOLE else every_layer)
    if not (full := plan(FULL, every_layer)).shortfalls(True):
        return full
    streaming = plan(STREAM, ())
    streaming.notes.append(f"A full install does not fit; for that, free {full.to_free(True)}.")
    return streaming


def make_plan(
    settings: Settings,
    config: ModelConfig,
    drives: Drives,
    install: Install | None,
    layers: Collection[int],
    keep_free: int | None,
    two_bit: Collection[int] | None = None,
) -> Plan:
    """For the spine and the experts of `layers` alone, which takes no network. `install` is None if there is none.

    `two_bit` names the layers that are to have 2-bit experts, if that is not to stay as recorded.
    """
    install = install or Install(settings, Manifest(), drives, config)
    job = SetupJob(settings, install.manifest, SetupOptions(keep_free=keep_free))
    job.layers = layers
    if two_bit is not None:
        known = planned(config, two_bit) | install.manifest.two_bit | install.manifest.two_bit_wanted
        job.target_manifest.two_bit_next = {layer: known[layer] for layer in two_bit}
    return Plan(job, [kind(install) for kind in (MetadataComponent, SpineComponent, ExpertsComponent)])


def download_time(nbytes: float) -> str:
    return f"about {duration(nbytes / LINK_BYTES_PER_S)} at {size(LINK_BYTES_PER_S)}/s"


def _by_drive(needs: Iterable[Need]) -> list[DriveNeed]:
    """Adds up the folders that are on one drive."""
    drives: dict[int, DriveNeed] = {}
    for need in needs:
        for folder in dict.fromkeys([*need.disk, *need.later]):
            if need.disk[folder] or need.later[folder]:
                device = filesystem.drive_of(folder)
                first, free, download, allowance = drives.get(device) or (folder, filesystem.free_bytes(folder), 0, 0)
                drives[device] = DriveNeed(first, free, download + need.disk[folder], allowance + need.later[folder])
    return [
        each._replace(download=max(0, each.download), allowance=max(0, each.allowance))
        for each in drives.values()
        if each.download > 0 or each.allowance > 0
    ]
