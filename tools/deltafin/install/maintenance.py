"""--status, --verify and --remove, each as a loop over the install's components."""

from deltafin.checkpoint.releases import RELEASES
from deltafin.console import progress, size
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import Holdings, Verification
from deltafin.install.drafter import DrafterComponent, remove_drafters
from deltafin.install.drives import Drives
from deltafin.install.manifest import FOLDER, Manifest
from deltafin.install.plan import COMPONENTS, MODE_NAMES, download_time
from deltafin.install.shares import parse_layers
from deltafin.install.store import CONVERT, DOWNLOAD, LAYOUT_NAME, Install, locked_install, open_install
from deltafin.settings import AUTO_ORDER, Settings, SpineKind, command_line


class Status(Holdings):
    """What is installed, from listings and tables alone: no weight is read and no expert's file is opened."""

    def __init__(self, install: Install) -> None:
        install.check_folder()
        manifest, self._install = install.manifest, install
        self.config, self.root, self.revision = install.config, install.settings.root, manifest.revision
        self.mode, self.share, self.worker = manifest.mode, manifest.share, manifest.worker
        self.rows = {}
        for kind in COMPONENTS:
            kind(install).status(self)
        spine_bytes = sum(portion.bytes for portion in self.spines.values())
        self.weight_bytes = spine_bytes + self.experts.bytes + self.vision_bytes + self.drafter_bytes
        self.shards = len(manifest.shards)
        self.shards_checked = sum(record.parts_digest is not None for record in manifest.shards.values())

    @property
    def complete(self) -> bool:
        """Whether it has all that it needs for text."""
        return self.own_experts.complete and (self.worker or self.default_spine is not None)

    @property
    def default_spine(self) -> SpineKind | None:
        """The one that K3_SPINE=auto takes, if any can run."""
        return next((kind for kind in AUTO_ORDER if self.spines[kind].complete), None)

    def lines(self) -> list[str]:
        drives, state = self._install.drives, "complete" if self.complete else "incomplete"
        rows = {
            "root": str(self.root),
            "model": RELEASES[self.config.release].title,
            "mode": f"{MODE_NAMES[self.mode]}{' worker' if self.worker else ''}, {state}",
            **self.rows,
            "saved state": size(filesystem.bytes_under(self._install.settings.state_dir)),
            "checked": f"{self.shards_checked} of {self.shards} shards against the source's sha256",
        }
        if drives.spine_dir != self.root:
            rows["spine in"] = str(drives.spine_dir)
        if self.mode != FOLDER and drives.expert_dirs != (self.root,):
            rows["experts in"] = ", ".join(map(str, drives.expert_dirs))
        if missing := self.spine_download_bytes + self.own_experts.missing_bytes:
            verb = "setup" if self.spine_download_bytes or self._install.manifest.two_bit_next is not None else "fetch"
            rows["to finish"] = f"{size(missing)}, {download_time(missing)}: {command_line(verb)}"
        return [f"{name:<12} {value}" for name, value in rows.items()]


def read_status(settings: Settings) -> Status | None:
    """None if nothing is installed. Raises DeltafinError if a volume has gone or the metadata is damaged."""
    install = open_install(settings)
    return Status(install) if install else None


def verify(settings: Settings) -> Verification:
    """Read everything again. A damaged file is set aside under another name, which makes the next setup fetch it."""
    with locked_install(settings, DOWNLOAD, CONVERT, reading=True) as install:
        install.check_folder()
        verification = Verification(install)
        metadata, *weights = (kind(install) for kind in COMPONENTS)
        metadata.verify(verification)
        if verification.problems and (install.manifest.folder or not install.is_intact(LAYOUT_NAME)):
            verification.problems.append("The weights cannot be checked until that is mended.")
            return verification
        with progress("Verifying", Status(install).weight_bytes) as verification.bar:
            for component in weights:
                component.verify(verification)
        install.drives.check()  # if a drive has gone, say that, and do not mark its files as damaged
        for path in verification.damaged:
            try:
                install.drives.set_aside(path)
            except OSError as error:
                if error.errno not in filesystem.READ_ONLY:
                    raise
                verification.read_only = True
        return verification


def remove(settings: Settings, what: str) -> int:
    """Delete what --remove names, and return the number of bytes freed."""
    part, colon, layers = what.strip().lower().partition(":")
    kind = next((each for each in COMPONENTS if part in each.removable), None)
    if (kind is None and part != "state") or (colon and part != "experts"):
        parts = f"experts, experts:LAYERS, other-experts, vision, drafter, {', '.join(SpineKind)}, spine or state"
        raise DeltafinError(f"--remove does not know {what!r:.60}; give {parts}.")
    if kind is None:
        return _remove_state(settings)
    if kind is DrafterComponent and open_install(settings) is None:
        return remove_drafters(Drives.recorded(settings, Manifest()))
    chosen = parse_layers(layers) if colon else None
    with locked_install(settings, *kind.removable[part]) as install:
        return kind(install).remove(part, chosen)


def _remove_state(settings: Settings) -> int:
    """Delete all that was kept unasked and gives a text away. The server's answers were asked for, and stay."""
    meta_dir, trace = settings.meta_dir, settings.trace_path
    with filesystem.exclude_users(meta_dir.glob("perplexity/*/lock")):
        traces = trace, trace.with_suffix(".png"), *meta_dir.glob(f".{trace.name}.*.tmp")
        folders = settings.state_dir, meta_dir / "chat", meta_dir / "perplexity"
        return sum(map(filesystem.delete, traces)) + sum(map(filesystem.empty, folders))
