"""What an install still has to download, and whether that fits on its drives."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import planned_tensors
from deltafin.console import duration, size
from deltafin.errors import DeltafinError
from deltafin.install import experts, filesystem, spine, volumes
from deltafin.install.drives import Drives
from deltafin.install.manifest import Manifest
from deltafin.install.remote import WHOLE_FOLDER
from deltafin.install.shares import Share
from deltafin.install.store import Install
from deltafin.settings import GB, Settings
from deltafin.spines import SpineKind

LINK_BYTES_PER_S = 100e6  # a gigabit link, for estimates
WORKING_CACHE_TOKENS = 2  # a streaming install should have room for the experts of this many tokens


@dataclass(frozen=True)
class Sizes:
    """Bytes on disk, from the config alone."""

    spines: dict[SpineKind, int]
    experts: int
    experts_per_token: int

    @classmethod
    def of(cls, config: ModelConfig) -> "Sizes":
        spines = {kind: sum(spine.file_bytes(config, u, kind) for u in layout.units(config)) for kind in SpineKind}
        return cls(spines, layout.expert_bytes(config) * config.total_experts, _token_expert_bytes(config))

    @property
    def full(self) -> int:
        return self.spines[SpineKind.BF16] + self.experts


@dataclass(frozen=True)
class DriveNeed:
    folder: Path
    free: int
    download: int
    allowance: int  # for the int8 spine and a working cache, which come later


@dataclass(frozen=True)
class Extra:
    """A download that goes beside the spine."""

    name: str
    download: int
    disk: int  # at the most, while it is being made


@dataclass(frozen=True)
class Plan:
    download_bytes: int
    needs: list[DriveNeed]
    keep_free: int
    extras: Sequence[Extra] = ()

    def shortfalls(self, with_allowance: bool) -> list[tuple[Path, int]]:
        """How much to free on each drive that lacks room. Drives that take no download are left out."""
        lacking = [
            (need.folder, need.download + need.allowance * with_allowance + self.keep_free - need.free)
            for need in self.needs
            if need.download
        ]
        return [(folder, nbytes) for folder, nbytes in lacking if nbytes > 0]

    def to_free(self, with_allowance: bool) -> str:
        return " and ".join(f"{size(n)} ({n:,} bytes) on {folder}" for folder, n in self.shortfalls(with_allowance))

    def require_fit(self, what: str, alternative: str = "") -> None:
        if self.shortfalls(with_allowance=False):
            raise DeltafinError(
                f"There is not enough space for {what}; free {self.to_free(False)}, {alternative}"
                f"or lower --min-free-gb, which keeps {size(self.keep_free)} free."
            )

    def lines(self) -> list[str]:
        lines = [f"Download: {size(self.download_bytes)} ({self.download_bytes:,} bytes)"]
        lines += [f"Of that: {size(extra.download)} for {extra.name}" for extra in self.extras]
        lines += [f"Time: {download_time(self.download_bytes)}"]
        for need in self.needs:
            lines += [
                f"Disk at {need.folder}: {size(need.download)} for the download, {size(need.allowance)} for the int8 "
                f"spine and cache, {size(self.keep_free)} to stay free; {size(need.free)} is free now"
            ]
        return lines


def download_time(nbytes: float) -> str:
    return f"about {duration(nbytes / LINK_BYTES_PER_S)} at {size(LINK_BYTES_PER_S)}/s"


def make_plan(
    settings: Settings,
    config: ModelConfig,
    drives: Drives,
    install: Install | None,
    layers: Collection[int],
    keep_free: int,
    wish: Manifest | None = None,
    extras: Sequence[Extra] = (),
) -> Plan:
    """For the spine and the experts of `layers`, counting only what `install` lacks.

    `wish` gives the share, and whether this is a worker; by default they are the install's.
    """
    wish = wish or (install.manifest if install else Manifest())
    written = Counter({drives.spine_dir: sum(extra.disk for extra in extras)})
    later: Counter[Path] = Counter()
    download, every_unit = sum(extra.download for extra in extras), () if wish.worker else layout.units(config)
    for unit in install.units_to_fetch(wish.worker) if install else every_unit:
        download += sum(tensor.nbytes for tensor in planned_tensors(config, unit, SpineKind.BF16))
        written[drives.spine_dir] += _on_disk(spine.file_bytes(config, unit, SpineKind.BF16), drives.spine_dir)
    for unit in install.units_to_unpack() if install else ():
        written[drives.spine_dir] += spine.file_bytes(config, unit, SpineKind.BF16)
    for unit in every_unit:
        if not (install and install.spines[SpineKind.INT8].paths(unit)):
            later[drives.spine_dir] += spine.file_bytes(config, unit, SpineKind.INT8)
    wanted, left = _missing_experts(config, install, layers, wish.share)
    expert_bytes = layout.expert_bytes(config)
    cap = math.inf if settings.cache_gb is None else settings.cache_gb * GB
    cache = min(left * expert_bytes, WORKING_CACHE_TOKENS * _token_expert_bytes(config), cap)
    for index, folder in enumerate(drives.expert_dirs):
        count = sum(n for expert, n in wanted.items() if expert % len(drives.expert_dirs) == index)
        written[folder] += count * _on_disk(expert_bytes, folder)
        later[folder] += int(cache / len(drives.expert_dirs))
    # Whole shards are deleted as they are taken apart, so their space comes back.
    written[drives.root] -= filesystem.bytes_under(settings.meta_dir / WHOLE_FOLDER)
    return Plan(download + wanted.total() * expert_bytes, _by_drive(written, later), keep_free, extras)


def plan_extra(drives: Drives, extra: Extra, keep_free: int) -> Plan:
    return Plan(extra.download, _by_drive(Counter({drives.spine_dir: extra.disk}), Counter()), keep_free, [extra])


def _token_expert_bytes(config: ModelConfig) -> int:
    return layout.expert_bytes(config) * len(config.moe_layers) * config.experts_per_token


def _missing_experts(
    config: ModelConfig, install: Install | None, layers: Collection[int], share: Share
) -> tuple[Counter[int], int]:
    """How often each expert number is to be fetched, and how many of the share will be missing even then."""
    wanted: Counter[int] = Counter()
    left = 0
    for layer in config.moe_layers:
        files = install.experts.files(layer) if install else []
        usable = {file.expert for file in files if file.kind != experts.DAMAGED}
        missing, damaged = share.experts(config, layer) - usable, {file.expert for file in files} - usable
        fetched = damaged | missing if layer in layers else damaged
        wanted.update(fetched)
        left += len(missing - fetched)
    return wanted, left


def _on_disk(nbytes: int, folder: Path) -> int:
    return nbytes + -nbytes % os.statvfs(volumes.nearest_existing(folder)).f_frsize


def _by_drive(written: Counter[Path], later: Counter[Path]) -> list[DriveNeed]:
    groups: dict[int, list[Path]] = {}
    for folder in dict.fromkeys([*written, *later]):
        groups.setdefault(volumes.nearest_existing(folder).stat().st_dev, []).append(folder)
    needs = [
        DriveNeed(
            each[0], filesystem.free_bytes(each[0]), max(0, sum(written[f] for f in each)), sum(later[f] for f in each)
        )
        for each in groups.values()
    ]
    return [need for need in needs if need.download or need.allowance]
