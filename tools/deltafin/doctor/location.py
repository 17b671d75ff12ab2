"""Where the weights are, or would go: the install, the memory and free space for it, and each drive's read rate."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import DrafterConfig
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.layout import ExpertFormat, released_expert_format
from deltafin.checkpoint.releases import dspark_config, k3_config
from deltafin.checkpoint.two_bit import published_format
from deltafin.checkpoint.weights import Span
from deltafin.console import memory_size, ranges, size
from deltafin.doctor import rates
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import Case
from deltafin.errors import DeltafinError
from deltafin.install import filesystem, plan
from deltafin.install.component import DEFAULT_KEEP_FREE, Need, SetupOptions
from deltafin.install.drafter import DrafterComponent, open_drafter_folder
from deltafin.install.drives import Drives
from deltafin.install.filesystem import nearest_existing, refuse_unmounted, refuse_unmounted_root
from deltafin.install.maintenance import Status
from deltafin.install.manifest import Manifest
from deltafin.install.shares import WHOLE
from deltafin.install.spine import older_int4_advice, older_int4_units
from deltafin.install.store import TEXT_FILES, Install, open_install
from deltafin.kernels.native import Library
from deltafin.settings import GIB, Settings, SpineKind, command_line, convert_command
from deltafin.storage.plan import make_plan, paging_margin_bytes


class InstallLocation:
    """An install as it was found. If nothing usable is installed, `install` is an empty one and has no `status`.

    Setup adds its `options`, and a download `to_adopt` that it has been given and has not adopted yet.
    """

    def __init__(
        self,
        install: Install,
        status: Status | None = None,
        options: SetupOptions | None = None,
        to_adopt: FolderWeights | None = None,
    ) -> None:
        self.install, self.status, self.options, self.to_adopt = install, status, options or SetupOptions(), to_adopt
        self.settings, self.config, self.manifest = install.settings, install.config, install.manifest
        self.adopted = to_adopt.folder if to_adopt else self.manifest.folder
        self.keep_free = DEFAULT_KEEP_FREE if self.options.keep_free is None else self.options.keep_free

        self.spines = {kind for kind, held in status.spines.items() if held.complete} if status else set()
        self.is_new = not (self.adopted or self.spines)  # its spine has yet to be downloaded
        self.local_share = status.experts.count / status.experts.total if status and status.experts.total else 0.0
        self.has_all_experts = status is not None and status.experts.complete
        self.needs_workers = status is not None and not (self.manifest.streams or self.has_all_experts)
        self.is_in_pool = self.manifest.is_partial or bool(self.spines and self.settings.workers)

        asked = self.manifest.two_bit_wanted if self.options.two_bit is None else self.options.two_bit
        self.two_bit_layers = sorted(self.config.moe_layers if isinstance(asked, str) else asked)

    @property
    def spine(self) -> SpineKind:
        """The spine that an engine would take, now or after a new install and its conversion."""
        named = self.settings.named_spine
        if named is SpineKind.BF16 and named not in self.spines and SpineKind.PACKED in self.spines:
            return SpineKind.PACKED
        return named or (self.status and self.status.default_spine) or SpineKind.INT8

    @cached_property
    def expert_formats(self) -> dict[int, ExpertFormat]:
        """By layer, once it has the 2-bit layers that it is to have."""
        config, known = self.config, self.manifest.two_bit_wanted
        two_bit = {
            n: known[n].format(config) if n in known else published_format(config, n) for n in self.two_bit_layers
        }
        return dict.fromkeys(config.moe_layers, released_expert_format(config)) | two_bit

    def two_bit_folders(self) -> dict[Path, float]:
        """Where 2-bit layers lie apart from the exact ones, with each folder's share of a token's experts, in bytes."""
        in_place = {layer: each.folder for layer, each in self.manifest.two_bit_wanted.items()}
        total, shares = sum(each.nbytes for each in self.expert_formats.values()), defaultdict[Path, float](float)
        for layer in self.two_bit_layers:
            if folder := in_place.get(layer) or (self.adopted and self.install.drives.expert_dirs[0]):
                shares[folder] += self.expert_formats[layer].nbytes / total
        return shares

    def experts_in_place(self, folder: Path) -> list[Span]:
        """Experts to time a drive with, if the folder holds the user's own files and so takes no scratch file."""
        locate: Callable[[int, int], Span | None] = self.install.locate_expert
        layers = [layer for layer, each in self.manifest.two_bit.items() if each.folder == folder]
        if folder == self.adopted:
            layers = list(self.config.moe_layers)
            locate = self.to_adopt.locate_expert if self.to_adopt else self.install.locate_released
        found = (locate(layer, n) for layer in layers[:4] for n in range(self.config.experts_in(layer)))
        return [run for span in found if span for run in span.runs or [span]]

    @cached_property
    def full_download(self) -> plan.Plan:
        return self._download_plan(self.config.moe_layers)

    @cached_property
    def streaming_download(self) -> plan.Plan:
        return self._download_plan(())

    def _download_plan(self, layers: Collection[int]) -> plan.Plan:
        install, keep_free = self.install, self.options.keep_free
        two_bit = None if self.options.two_bit is None else self.two_bit_layers
        return plan.make_plan(self.settings, self.config, install.drives, install, layers, keep_free, two_bit)

    def case(self, settings: Settings, machine: rates.Machine) -> Case:
        """How the model runs with the experts that are on disk. `settings` are those of `check_memory`."""
        return Case(self.config, list(self.expert_formats.values()), settings, self.spine, machine, self.local_share)


def find_location(settings: Settings) -> tuple[InstallLocation, Check]:
    try:
        if install := open_install(settings):
            for name in TEXT_FILES:
                install.require_intact(name)
            location = InstallLocation(install, status := Status(install))
            verdict, remark = _judge_install(location, status)
            return location, Check("install", verdict, f"{_describe_install(install, status)} {remark}".rstrip())
        refuse_unmounted_root(settings)
        check = Check("install", OK, f"None yet in {settings.root}.")
    except (DeltafinError, OSError) as error:
        check = Check("install", PROBLEM, str(error))
    k3 = ModelConfig.parse(k3_config())
    return InstallLocation(Install(settings, Manifest(), Drives.wanted(settings, Manifest()), k3)), check


def _describe_install(install: Install, status: Status) -> str:
    bf16 = status.spines[SpineKind.BF16]
    others = [f"{held.count} in {kind}, " for kind, held in status.spines.items() if held.count and held is not bf16]
    spine = "a worker, with" if status.worker else f"{bf16.count} of {bf16.total} spine parts, {''.join(others)}and"
    experts = f"{status.experts.count:,} of {status.experts.total:,} experts"
    detail = f"{size(status.weight_bytes)} in {status.root}: {spine} {experts}."
    if status.share != WHOLE:
        detail += f" It has {status.own_experts.count:,} of the {status.own_experts.total:,} in share {status.share}."
    if two_bit := install.manifest.two_bit:
        detail += f" It has 2-bit experts, which are lossy, in {in_words(two_bit)}."
    if older := len(older_int4_units(install)):
        detail += f" {older} of the int4 parts are older ones, with 4 bits throughout."
    return detail


def _judge_install(location: InstallLocation, status: Status) -> tuple[str, str]:
    """OK, WARNING or PROBLEM, and a sentence on what is wrong."""
    setup = command_line("setup")
    if failed := [name for name, record in location.manifest.shards.items() if record.failed]:
        return PROBLEM, f"{failed[0]} is damaged; run `{setup}`."
    if status.worker:
        return (OK, "") if status.complete else (WARNING, f"It is unfinished; run `{setup}`.")
    if not location.spines:
        return WARNING, f"It cannot run yet; run `{setup}`."
    if location.spine not in location.spines:
        fix = setup if status.spine_download_bytes else convert_command(location.spine)
        return PROBLEM, f"K3_SPINE={location.spine} needs that whole spine; run `{fix}`."
    if location.needs_workers and not location.settings.workers:
        return WARNING, "It cannot run alone; name the other machines in K3_WORKERS."
    if location.spine is SpineKind.INT4 and older_int4_units(location.install):
        return WARNING, f"That spine is in use. {older_int4_advice()} The forecast is for the new one."
    return OK, ""


def in_words(layers: Collection[int]) -> str:
    return f"layers {ranges(layers)}" if len(layers) > 1 else f"layer {ranges(layers)}"


def is_running(install: Install) -> bool:
    """Whether a server or another command has the model open."""
    return filesystem.is_used(folder for store in install.spines.values() for folder in store.folders)


def idle_budget_gb() -> float:
    """The memory budget of a model on this machine if nothing else were running."""
    return min(host.total_memory_bytes() - 2 * paging_margin_bytes(), host.most_budget_bytes()) / GIB


def check_memory(location: InstallLocation) -> tuple[Settings | None, Check]:
    """Returns the settings that an engine would plan with (None if no plan fits), and the check."""
    settings, config, total = location.settings, location.config, host.total_memory_bytes()
    free = f"{memory_size(host.available_memory_bytes())} of {memory_size(total)} is available."
    if location.manifest.worker:
        return None, Check("memory", OK, f"{free} A worker keeps no spine, and caches experts in what it finds.")
    remarks = ""
    if settings.ram_gb and settings.ram_gb * GIB > total:
        settings, remarks = replace(settings, ram_gb=None), " K3_RAM_GB is more than there is, and is ignored."
    if not settings.ram_gb and location.status and is_running(location.install):
        settings = replace(settings, ram_gb=idle_budget_gb())  # or the advice would be a needlessly small spine
        remarks += " The model is running, so its memory is counted as free."
    try:
        plan = make_plan(config, location.spine, settings, expert_formats=tuple(location.expert_formats.values()))
    except DeltafinError as refusal:
        return None, Check("memory", PROBLEM, f"{free} {refusal}")
    pinned = sum(unit < config.layers for unit in plan.pinned_units)
    detail = (
        f"{free} A budget of {memory_size(plan.budget_bytes)} keeps {pinned} of {config.layers} "
        f"{location.spine} layers in RAM and allows a context of {plan.max_context:,} tokens."
    )
    return settings, Check("memory", OK, detail + remarks)


def check_vision(status: Status) -> Check:
    if status.vision_bytes:
        return Check("vision", OK, f"Installed, {size(status.vision_bytes)}.")
    if status.vision_missing_bytes:
        missing = size(status.vision_missing_bytes)
        return Check("vision", WARNING, f"Pictures need {missing} more; run `{command_line('setup')}`.")
    return Check("vision", OK, "This checkpoint has no vision tower, so it reads text only.")


@dataclass(frozen=True)
class DrafterOffer:
    """The drafter for a model, if there is one. It is at hand, or setup would download it."""

    config: DrafterConfig | None = None
    is_at_hand: bool = False
    need: Need = field(default_factory=Need)
    why_not: str = "None has been published for this model."


def find_drafter(location: InstallLocation) -> tuple[DrafterOffer, Check]:
    settings, model, component = location.settings, location.config, DrafterComponent(location.install)
    try:
        if isinstance(settings.drafter, Path):
            offer = DrafterOffer(open_drafter_folder(settings.drafter, model).config, is_at_hand=True)
            return offer, Check("drafter", OK, f"The one in {settings.drafter} fits this model.")
        if location.status and (file := component.open()):
            file.config.check_fits(model, file.path)
            return DrafterOffer(file.config, is_at_hand=True), Check("drafter", OK, f"Installed, {size(file.nbytes)}.")
    except (DeltafinError, OSError) as error:
        stops_a_model = isinstance(settings.drafter, Path) and not drafter_switches(settings)
        return DrafterOffer(why_not=str(error)), Check("drafter", PROBLEM if stops_a_model else WARNING, str(error))
    try:
        (published := DrafterConfig.parse(dspark_config())).check_fits(model, "")
    except DeltafinError:
        return DrafterOffer(), Check("drafter", OK, DrafterOffer.why_not)
    if location.status and location.status.drafter_is_unfinished:
        check = Check("drafter", WARNING, f"It is unfinished or damaged; run `{command_line('setup')} --drafter`.")
    else:
        check = Check("drafter", OK, "Not installed.")
    return DrafterOffer(published, need=component.need(published)), check


def drafter_switches(settings: Settings) -> list[str]:
    """The variables that are set so that the drafter does not run."""
    switches = ["K3_DRAFTER"] if settings.drafter == "off" else []
    switches += [] if settings.spec else ["K3_SPEC"]
    return switches + (["K3_DRAFT_TOKENS"] if settings.draft_tokens == 0 else [])


def check_space(location: InstallLocation) -> Check:
    free = f"{size(filesystem.free_bytes(location.settings.root))} is free at {location.settings.root}."
    if location.status and location.status.complete:
        return Check("space", OK, free)
    full, share = location.full_download, location.manifest.share
    wanted = "A full install" if share == WHOLE else f"Share {share}"
    if not full.shortfalls(with_allowance=True):
        return Check("space", OK, f"{free} {wanted} fits: {size(full.download_bytes)} to download.")
    lacks = f"{wanted} lacks {shortfall(full)}"
    if share != WHOLE or location.manifest.worker:
        return Check("space", WARNING, f"{free} {lacks}.")
    if (streaming := location.streaming_download).shortfalls(with_allowance=False):
        return Check("space", WARNING, f"{free} {lacks}, and even a streaming one {shortfall(streaming)}.")
    return Check("space", WARNING, f"{free} {lacks}; a streaming one fits.")


def shortfall(download: plan.Plan) -> str:
    lacking = download.shortfalls(with_allowance=True)
    return " and ".join(f"{size(n)} in {folder}" if len(download.needs) > 1 else size(n) for folder, n in lacking)


class DriveMeter:
    """Measures each drive once, however many folders are on it."""

    def __init__(self, library: Library | None) -> None:
        self._library = library
        self._storage: dict[int, tuple[str, str]] = {}  # by volume: the space that it shares, and its physical drive
        self._by_drive: dict[int | str, rates.DriveRate] = {}

    def machine(self, location: InstallLocation, compute: rates.ComputeRate | None) -> rates.Machine:
        """With the drives that the install is on, or would go on."""
        adopted, drives = location.adopted, location.install.drives
        experts = tuple(self.measure(location, folder) for folder in ([adopted] if adopted else drives.expert_dirs))
        spines = dict.fromkeys(SpineKind, self.measure(location, drives.spine_dir))
        spines[SpineKind.BF16] = self.measure(location, adopted or drives.spine_dir)
        apart = tuple((self.measure(location, folder), share) for folder, share in location.two_bit_folders().items())
        return rates.Machine(spines, experts, compute, apart)

    def measure(self, location: InstallLocation, folder: Path) -> rates.DriveRate:
        try:
            refuse_unmounted(folder)
            if (volume := filesystem.drive_of(folder)) not in self._storage:
                self._storage[volume] = host.storage_of(nearest_existing(folder))
            space, device = self._storage[volume]
            if (drive := space or volume) not in self._by_drive:
                self._by_drive[drive] = replace(self._read_rate(location, folder), device=device)
        except (DeltafinError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise DeltafinError(f"Cannot measure the drive of {folder} ({cause}); check that drive.") from None
        return self._by_drive[drive]

    def checks(self) -> list[Check]:
        free = {drive: size(filesystem.free_bytes(drive.folder)) for drive in self._by_drive.values()}
        return [Check("drive", OK, f"{d.folder} reads {size(d.bytes_per_s)}/s and has {free[d]} free.") for d in free]

    def _read_rate(self, location: InstallLocation, folder: Path) -> rates.DriveRate:
        library = self._library
        if spans := location.experts_in_place(folder):
            return rates.read_rate(folder, [span if library else replace(span, crc32c=None) for span in spans], library)
        with rates.scratch_spans(existing := nearest_existing(folder), library) as spans:
            return rates.read_rate(existing, spans, library)
