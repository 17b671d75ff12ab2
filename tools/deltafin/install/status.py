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
from deltafin.install.store import AdoptedInstall, Install, open_install
from deltafin.settings import Settings, command_line
from deltafin.spines import AUTO_ORDER, SpineKind

_MODES = {FULL: "full", STREAM: "streaming", FOLDER: "adopted folder", None: "metadata only"}


@dataclass(frozen=True)
class Share:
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
    spines: dict[SpineKind, Share]
    spine_download_bytes: int  # of the units that are there neither in bf16 nor packed
    experts: Share
    cached_bytes: int  # the experts that may be evicted
    shards_checked: int
    shards: int

    @property
    def weight_bytes(self) -> int:
        return sum(share.bytes for share in self.spines.values()) + self.experts.bytes

    @property
    def complete(self) -> bool:
        return self.experts.complete and self.default_spine is not None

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
            "mode": f"{_MODES[self.mode]}, {'complete' if self.complete else 'incomplete'}",
            "source": self.source,
            "revision": self.revision or "not given by the source",
            "metadata": size(meta),
            **self._spine_rows(),
            "experts": f"{size(self.experts.bytes)}, {self.experts.count:,} of {self.experts.total:,}{cached}",
            "saved state": size(state),
            "checked": f"{self.shards_checked} of {self.shards} shards against the source's sha256",
        }
        if self.spine_dir != self.root:
            rows["spine in"] = str(self.spine_dir)
        if self.mode != FOLDER and self.expert_dirs != (self.root,):
            rows["experts in"] = ", ".join(map(str, self.expert_dirs))
        if missing := self.spine_download_bytes + self.experts.missing_bytes:
            verb = "setup" if self.spine_download_bytes else "fetch"
            rows["to finish"] = f"{size(missing)}, {download_time(missing)}: {command_line(verb)}"
        return [f"{name:<12} {value}" for name, value in rows.items()]

    def _spine_rows(self) -> dict[str, str]:
        """The released spine, those that are begun, and int8, which setup suggests."""
        rows = {
            "spine" if kind is SpineKind.BF16 else f"{kind} spine": (
                f"{size(share.bytes)}, {share.count} of {share.total} parts"
            )
            for kind, share in self.spines.items()
            if share.count or kind in (SpineKind.BF16, SpineKind.INT8)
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
        count, cached = total, 0
    else:
        kinds = [file.kind for layer in config.moe_layers for file in install.experts.listing(layer).values()]
        count, cached = len(kinds), kinds.count(experts.CACHED)
    return Status(
        config=config,
        root=install.settings.root,
        mode=manifest.mode,
        source=str(manifest.folder or f"{manifest.host}{manifest.path}"),
        revision=manifest.revision,
        spine_dir=install.drives.spine_dir,
        expert_dirs=(manifest.folder,) if manifest.folder else install.drives.expert_dirs,
        spines={kind: _spine_share(install, kind) for kind in SpineKind},
        spine_download_bytes=_planned_bytes(
            config, SpineKind.BF16, [unit for unit in install.units if not install.exact_tensors(unit)]
        ),
        experts=Share(count, total, count * expert_bytes, (total - count) * expert_bytes),
        cached_bytes=cached * expert_bytes,
        shards_checked=sum(record.seal is not None for record in manifest.shards.values()),
        shards=len(manifest.shards),
    )


def _spine_share(install: Install, kind: SpineKind) -> Share:
    present = {unit: tensors for unit in install.units if (tensors := install.tensors(kind, unit))}
    have = sum(tensor.nbytes for tensors in present.values() for tensor in tensors)
    missing = _planned_bytes(install.config, kind, [unit for unit in install.units if unit not in present])
    return Share(len(present), len(install.units), have, missing)


def _planned_bytes(config: ModelConfig, kind: SpineKind, units: list[int]) -> int:
    return sum(tensor.nbytes for unit in units for tensor in planned_tensors(config, unit, kind))
