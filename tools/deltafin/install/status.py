"""What is installed, from listings and tables alone: no weight is read and no expert's file is opened."""

from dataclasses import dataclass
from pathlib import Path

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import RELEASES
from deltafin.checkpoint.weights import planned_tensors
from deltafin.console import size
from deltafin.install import experts, filesystem
from deltafin.install.manifest import FOLDER, FULL, STREAM
from deltafin.install.plan import download_time
from deltafin.install.shares import WHOLE, Share
from deltafin.install.store import AdoptedInstall, Install, open_install
from deltafin.settings import Settings, command_line
from deltafin.spines import AUTO_ORDER, SpineKind

_MODES = {FULL: "full", STREAM: "streaming", FOLDER: "adopted folder", None: "metadata only"}


@dataclass(frozen=True)
class Portion:
    """How much of one part is present."""

    count: int
    total: int
    bytes: int
    missing_bytes: int

    @property
    def complete(self) -> bool:
        return self.count == self.total


@dataclass(frozen=True)
class Status:
    config: ModelConfig
    root: Path
    mode: str | None  # "full", "stream", "folder", or None after --meta-only
    source: str  # a URL without credentials, or the adopted folder
    revision: str | None
    spine_dir: Path
    expert_dirs: tuple[Path, ...]
    spines: dict[SpineKind, Portion]
    spine_download_bytes: int  # of the units that are there neither in bf16 nor packed
    experts: Portion
    cached_bytes: int  # the experts that may be evicted
    shards_checked: int
    shards: int
    share: Share
    worker: bool
    own_experts: Portion  # of the share
    vision_bytes: int  # 0 unless pictures can be read
    vision_missing_bytes: int  # 0 too if the checkpoint has no tower
    drafter_bytes: int  # 0 unless it can be used
    drafter_is_unfinished: bool

    @property
    def weight_bytes(self) -> int:
        spines = sum(portion.bytes for portion in self.spines.values())
        return spines + self.experts.bytes + self.vision_bytes + self.drafter_bytes

    @property
    def complete(self) -> bool:
        """Whether it has all that it needs for text."""
        return self.own_experts.complete and (self.worker or self.default_spine is not None)

    @property
    def default_spine(self) -> SpineKind | None:
        """The one that K3_SPINE=auto takes, if any can run."""
        return next((kind for kind in AUTO_ORDER if self.spines[kind].complete), None)

    def lines(self) -> list[str]:
        meta, state = (filesystem.bytes_under(self.root / name) for name in ("k3-meta", "k3-state"))
        cached = f", of which {size(self.cached_bytes)} is cache" if self.cached_bytes else ""
        rows = {
            "root": str(self.root),
            "model": RELEASES[self.config.release].title,
            "mode": f"{_MODES[self.mode]}{' worker' * self.worker}, {'complete' if self.complete else 'incomplete'}",
            "source": self.source,
            "revision": self.revision or "not given by the source",
            "metadata": size(meta),
            **self._spine_rows(),
            "experts": f"{size(self.experts.bytes)}, {self.experts.count:,} of {self.experts.total:,}{cached}",
            **self._share_rows(),
            **self._extra_rows(),
            "saved state": size(state),
            "checked": f"{self.shards_checked} of {self.shards} shards against the source's sha256",
        }
        if self.spine_dir != self.root:
            rows["spine in"] = str(self.spine_dir)
        if self.mode != FOLDER and self.expert_dirs != (self.root,):
            rows["experts in"] = ", ".join(map(str, self.expert_dirs))
        if missing := self.spine_download_bytes + self.own_experts.missing_bytes:
            verb = "setup" if self.spine_download_bytes else "fetch"
            rows["to finish"] = f"{size(missing)}, {download_time(missing)}: {command_line(verb)}"
        return [f"{name:<12} {value}" for name, value in rows.items()]

    def _share_rows(self) -> dict[str, str]:
        if self.share == WHOLE:
            return {}
        rows = {"share": f"{self.share}, {self.own_experts.count:,} of its {self.own_experts.total:,} experts"}
        if others := self.experts.bytes - self.own_experts.bytes:
            rows["outside it"] = f"{size(others)}, to free with: {command_line('setup')} --remove other-experts"
        return rows

    def _extra_rows(self) -> dict[str, str]:
        setup, rows = command_line("setup"), {}
        if self.vision_bytes:
            rows["vision"] = size(self.vision_bytes)
        elif self.vision_missing_bytes and not self.worker:
            rows["vision"] = f"not installed; pictures need {size(self.vision_missing_bytes)}: {setup}"
        if self.drafter_bytes or self.drafter_is_unfinished:
            rows["drafter"] = size(self.drafter_bytes) if self.drafter_bytes else f"unfinished: {setup} --drafter"
        return rows

    def _spine_rows(self) -> dict[str, str]:
        """The released spine, those that are begun, and int8, which setup suggests."""
        if self.worker and not any(portion.count for portion in self.spines.values()):
            return {"spine": "none, since a worker needs none"}
        rows = {
            "spine" if kind is SpineKind.BF16 else f"{kind} spine": (
                f"{size(portion.bytes)}, {portion.count} of {portion.total} parts"
            )
            for kind, portion in self.spines.items()
            if portion.count or kind in (SpineKind.BF16, SpineKind.INT8)
        }
        if self.spines[SpineKind.PACKED].complete and not self.spines[SpineKind.BF16].count:
            rows["spine"] = "replaced by the packed spine"
        return rows


def read_status(settings: Settings) -> Status | None:
    """None if nothing is installed. Raises DeltafinError if a volume has gone or the metadata is damaged."""
    install = open_install(settings)
    return install_status(install) if install else None


def install_status(install: Install) -> Status:
    config, manifest, expert_bytes = install.config, install.manifest, install.experts.expert_bytes
    total = config.total_experts
    if isinstance(install, AdoptedInstall):
        install.check_folder()
        count, own, cached = total, total, 0
    else:
        listings = {layer: install.experts.listing(layer) for layer in config.moe_layers}
        kinds = [file.kind for listing in listings.values() for file in listing.values()]
        count, cached = len(kinds), kinds.count(experts.CACHED)
        own = sum(len(manifest.share.experts(config, layer) & listings[layer].keys()) for layer in listings)
    own_total = sum(len(manifest.share.experts(config, layer)) for layer in config.moe_layers)
    vision, drafter = install.vision.complete_record(), install.drafter.open()
    return Status(
        config=config,
        root=install.settings.root,
        mode=manifest.mode,
        source=str(manifest.folder or f"{manifest.host}{manifest.path}"),
        revision=manifest.revision,
        spine_dir=install.drives.spine_dir,
        expert_dirs=(manifest.folder,) if manifest.folder else install.drives.expert_dirs,
        spines={kind: _spine_portion(install, kind) for kind in SpineKind},
        spine_download_bytes=_planned_bytes(config, SpineKind.BF16, install.units_to_fetch(manifest.worker)),
        experts=Portion(count, total, count * expert_bytes, (total - count) * expert_bytes),
        cached_bytes=cached * expert_bytes,
        shards_checked=sum(record.seal is not None for record in manifest.shards.values()),
        shards=len(manifest.shards),
        share=manifest.share,
        worker=manifest.worker,
        own_experts=Portion(own, own_total, own * expert_bytes, (own_total - own) * expert_bytes),
        vision_bytes=sum(shard.size for shard in vision.shards.values()) if vision else 0,
        vision_missing_bytes=0 if vision else install.vision.missing_bytes(),
        drafter_bytes=drafter.nbytes if drafter else 0,
        drafter_is_unfinished=install.drafter.is_unfinished,
    )


def _spine_portion(install: Install, kind: SpineKind) -> Portion:
    present = {unit: tensors for unit in install.units if (tensors := install.tensors(kind, unit))}
    have = sum(tensor.nbytes for tensors in present.values() for tensor in tensors)
    missing = _planned_bytes(install.config, kind, [unit for unit in install.units if unit not in present])
    return Portion(len(present), len(install.units), have, missing)


def _planned_bytes(config: ModelConfig, kind: SpineKind, units: list[int]) -> int:
    return sum(tensor.nbytes for unit in units for tensor in planned_tensors(config, unit, kind))
