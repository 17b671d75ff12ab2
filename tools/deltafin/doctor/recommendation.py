"""A recommendation for this machine: the survey of its drives that the choice needs, and the result in words."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.two_bit import published_format
from deltafin.console import duration, ranges, size, warn
from deltafin.doctor.choice import SPINES, Needs, Placement, Site, choose, spreads
from deltafin.doctor.forecast import TASKS, Case, DraftForecast, forecast_drafter
from deltafin.doctor.location import DrafterOffer, DriveMeter, InstallLocation, drafter_switches, in_words
from deltafin.doctor.rates import DriveRate
from deltafin.errors import DeltafinError
from deltafin.install import filesystem
from deltafin.install.component import TIGHT_KEEP_FREE, Need
from deltafin.install.drives import Drives
from deltafin.install.experts import ExpertsComponent
from deltafin.install.manifest import FOLDER, FULL, STREAM, Manifest, digest
from deltafin.install.plan import LINK_BYTES_PER_S, Plan, download_time
from deltafin.install.setup import is_released_k3
from deltafin.install.spine import SpineComponent
from deltafin.install.spine_file import file_bytes
from deltafin.install.store import Install
from deltafin.install.vision import VisionComponent
from deltafin.settings import GB, SpineKind, command_line, config_command, convert_command

_MOST_BORROWED = 0.9  # of the space that is to stay free
_SPINE_WORDS = {
    SpineKind.PACKED: "packed, which is lossless",
    SpineKind.BF16: "bf16, as released",
    SpineKind.INT8: "int8, which is slightly lossy",
    SpineKind.INT6: "int6, which is lossy",
}
_TWO_BIT_LOSS = (
    "Others report the same top token at 88 to 90% (KL 0.07 to 0.18) if all layers have them, "
    "and one test found no measurable loss from layers 1-39."
)


class TwoBitOffer(NamedTuple):
    """The 2-bit layers that would make room for all the experts. Only the user can accept it."""

    layers: list[int]
    token_s: float | None  # None if room must still be made
    advice: str


@dataclass(frozen=True)
class Recommendation:
    location: InstallLocation
    site: Site
    placement: Placement
    drafter: DrafterOffer
    drafts: DraftForecast | None  # None without a drafter, or without memory for it
    download_bytes: int
    expert_notes: Sequence[str]  # setup's own, on 2-bit layers and what a change of layers deletes
    two_bit_offer: TwoBitOffer | None

    @cached_property
    def case(self) -> Case:
        return self.site.forecast(self.placement)

    @property
    def moved_bytes(self) -> int:
        """Of the files that are not in the folders that they are to be in."""
        needs, folders = self.site.needs, self.placement.expert_dirs
        moved = sum(nbytes for folder, nbytes in needs.spine_held.items() if folder != self.placement.spine_dir)
        if needs.experts_held.keys() != set(folders):  # they are spread anew, and each folder keeps an even share
            total = sum(needs.experts_held.values())
            moved += total - sum(min(needs.experts_held.get(folder, 0), total // len(folders)) for folder in folders)
        return moved

    @property
    def is_in_use(self) -> bool:
        location, spine = self.location, self.placement.spine
        return location.spine is spine and spine in location.spines and not (self.download_bytes or self.moved_bytes)

    @property
    def shortfall(self) -> str:
        """What to free, and where, for it to fit. Empty if it does."""
        return _to_free(self.site, self.placement)

    @property
    def lossy(self) -> list[str]:
        """Whatever changes the answers. Only a lossy spine is ever recommended; the rest are the user's choices."""
        settings, spine = self.case.settings, self.placement.spine
        lossy = [f"the {spine} spine"] if spine.is_lossy else []
        if layers := self.location.two_bit_layers:
            lossy.append(f"2-bit experts in {in_words(layers)}")
        if settings.experts and settings.experts < self.case.config.experts_per_token:
            lossy.append(f"your K3_EXPERTS={settings.experts}")
        if settings.approx:
            lossy.append("your K3_APPROX=1")
        return lossy

    @property
    def steps(self) -> str:
        """What to run to have it. `setup --recommended` plans for one machine, so a pool's head gets each step."""
        location, spine, setup = self.location, self.placement.spine, command_line("setup")
        if not location.is_in_pool:
            return f"`{setup} --recommended`"
        steps = [] if spine in location.spines else [convert_command(spine)]
        if location.spine is not spine:
            steps.append(config_command("K3_SPINE", spine))
        if self.placement.drafter and not self.drafter.is_at_hand:
            steps.append(f"{setup} --drafter")
        return " and ".join(f"`{step}`" for step in steps or [setup])

    def rows(self) -> dict[str, str]:
        """The recommendation in words, by topic, as the doctor and setup both print it."""
        placement, rates = self.placement, self.site.rates
        folder = self.site.adopted if placement.spine is SpineKind.BF16 and self.site.adopted else placement.spine_dir
        return {
            "Spine": f"{_SPINE_WORDS[placement.spine]}, in {folder} ({size(rates[folder].bytes_per_s)}/s).",
            "Experts": " ".join([self._experts(), *(f"{note.rstrip('.')}." for note in self.expert_notes)]),
            **({"2-bit": self.two_bit_offer.advice} if self.two_bit_offer else {}),
            "Drafter": self._drafter(),
            "Space": self._space(),
            "Download": self._download(),
            "Wait": self._wait(),
            "Lossy": self._lossy(),
        }

    def as_json(self) -> dict[str, Any]:
        placement, growth, lacking = self.placement, self.site.growth(self.placement), self.site.lacking(self.placement)
        mode = FULL if placement.is_full else STREAM
        return {
            "root": str(self.location.settings.root),
            "mode": FOLDER if self.site.adopted else mode,
            "spine": placement.spine,
            "spine_dir": str(placement.spine_dir),
            "expert_dirs": list(map(str, placement.expert_dirs)),
            "drafter": placement.drafter,
            "two_bit_layers": self.location.two_bit_layers,
            "two_bit_offer": self.two_bit_offer and self.two_bit_offer._asdict(),
            "lossy": self.lossy,
            "download_bytes": self.download_bytes,
            "download_s": self.download_bytes / LINK_BYTES_PER_S,
            "assumed_download_bytes_per_s": LINK_BYTES_PER_S,
            "moved_bytes": self.moved_bytes,
            "token_s": self.case.token_s,
            "task_s": {name: self.case.task_s(name) for name in TASKS},
            "fits": not lacking,
            "drives": [
                {"folder": str(folder), "bytes_per_s": drive.bytes_per_s, "free_bytes": filesystem.free_bytes(folder)}
                | {"needed_bytes": growth.get(drive, 0), "lacking_bytes": lacking.get(drive, 0)}
                for drive, folder in self.site.folders(placement).items()
            ],
        }

    def _experts(self) -> str:
        site, folders = self.site, self.placement.expert_dirs
        where = " and ".join(f"{folder} ({size(site.rates[folder].bytes_per_s)}/s)" for folder in folders)
        if site.adopted:
            words = f"read where they lie, in {where}, which is never written to."
            if source := self.location.to_adopt:
                seconds = sum(shard.size for shard in source.shards) / site.rates[site.adopted].bytes_per_s
                words += f" Recording its checksums takes at least {duration(seconds)}."
            return words + "".join(f" The 2-bit ones are downloaded to {folder}." for folder in site.needs.two_bit)
        if self.placement.is_full:
            return f"all of them, in {where}."
        if self.location.is_in_pool:
            return f"this machine's, in {where}."
        to_free = _to_free(site, site.nearest_full)
        more = f" To hold them all, free {to_free}, or add a drive." if to_free else ""
        return f"downloaded as each token needs them, which is very slow, and cached in {where}.{more}"

    def _drafter(self) -> str:
        if self.drafter.config is None:
            return f"no. {self.drafter.why_not}"
        if (drafts := self.drafts) is None:
            return "no, since the memory has no room for it."
        basis = "by the acceptance that others measured on code"
        times = f"{duration(drafts.token_s)} instead of {duration(drafts.plain_token_s)}, {basis}"
        if self.placement.drafter:
            return f"yes. It changes no answer, and a token takes {times}; chat and prose gain less."
        switches = " and ".join(drafter_switches(self.case.settings))
        if drafts.pays:
            why = f"it is turned off by {switches}" if switches else "its drive has no room for it"
            return f"no, since {why}. With it a token would take {times}."
        gain = drafts.plain_token_s / drafts.token_s - 1
        words = "no. It would gain " + (f"only {gain:.0%}" if gain >= 0.01 else "nothing") + f", {basis}."
        if self.drafter.is_at_hand and not switches:
            words += f" `{config_command('K3_DRAFTER', 'off')}` frees its memory."
        return words

    def _space(self) -> str:
        folders = self.site.folders(self.placement)
        needed = [
            f"up to {size(nbytes)} of the {size(filesystem.free_bytes(folders[drive]))} free at {folders[drive]}"
            for drive, nbytes in self.site.growth(self.placement).items()
        ]
        words = ", and ".join(needed) + "." if needed else "no more than it has."
        if self.moved_bytes:
            words += f" {size(self.moved_bytes)} is moved, and not downloaded again."
        if needed and self.site.keep_free < self.location.keep_free:
            words += f" For the 2-bit experts, the default of --min-free-gb shrinks to {size(TIGHT_KEEP_FREE)}."
        return f"{words} This does not fit; free {self.shortfall}." if self.shortfall else words

    def _download(self) -> str:
        nbytes, assumed = self.download_bytes, "That speed is assumed, since your connection is not measured."
        if self.placement.is_full or self.location.is_in_pool:
            return f"{size(nbytes)}, {download_time(nbytes)}. {assumed}" if nbytes else "nothing."
        now = f"{size(nbytes)} now, {download_time(nbytes)}, and later " if nbytes else "only "
        return f"{now}the experts, at {size(LINK_BYTES_PER_S)}/s in the wait below. {assumed}"

    def _wait(self) -> str:
        token = f"{duration(self.case.token_s)} a token" + (" before drafts" if self.placement.drafter else "")
        low, most = self.case.task_s("chat_low"), self.case.task_s("chat_max")
        at_max = f" ({duration(most)} at max)" if most else ""
        return f"about {duration(low)} for a short answer at effort low{at_max}, at {token}." if low else f"{token}."

    def _lossy(self) -> str:
        if not self.lossy:
            return "nothing. The answers are those of the released weights."
        words, site, placement = f"{', and '.join(self.lossy)}.", self.site, self.placement
        if self.location.two_bit_layers:
            words += f" {_TWO_BIT_LOSS}"
        if not placement.spine.is_lossy:
            return words
        words += f" `{command_line('perplexity')} FILE --compare bf16 {placement.spine}` measures the spine's loss."
        exact = (placement._replace(spine=SpineKind.PACKED, spine_dir=folder) for folder in site.spine_dirs)
        if seconds := site.token_seconds(exact):
            fastest = min(seconds, key=lambda each: seconds[each])
            room = f", if you free {to_free}" if (to_free := _to_free(site, fastest)) else ""
            words += f" The lossless packed spine would take {duration(seconds[fastest])} a token{room}."
        return words


def published_two_bit(location: InstallLocation) -> Mapping[int, ExpertFormat]:
    """By layer, with no network. Empty for a model that is not known to have any."""
    layers = location.config.moe_layers if is_released_k3(location.install) else ()
    return {layer: published_format(location.config, layer) for layer in layers}


def recommend(
    location: InstallLocation,
    case: Case,
    full: Plan,
    drafter: DrafterOffer,
    meter: DriveMeter,
    others: Sequence[Path] = (),
    begun: Placement | None = None,
    find_two_bit: Callable[[InstallLocation], Mapping[int, ExpertFormat]] = published_two_bit,
) -> Recommendation:
    """`case` has the experts that are on disk, and `full` is the plan that would fetch all the rest.

    `others` are further folders to consider. A placement that was `begun` is described, and none is chosen.
    """
    beside_spine, experts, cache = list[Need](), full.need_of(ExpertsComponent), Need()
    if not location.adopted:
        beside_spine = [full.need_of(SpineComponent), full.need_of(VisionComponent)]
        cache = location.streaming_download.need_of(ExpertsComponent)
    drives = Drives.wanted(location.settings, Manifest.load(location.settings) or Manifest())
    spine_held, experts_held = drives.held_bytes()
    conversions = _conversion_bytes(location.install)
    borrowed = min(conversions[SpineKind.PACKED], int(_MOST_BORROWED * location.keep_free))
    needs = Needs(
        spine_held,
        {} if location.adopted else experts_held,  # 2-bit ones beside an adopted folder stay where they are
        spines={kind: nbytes + sum(need.disk.total() for need in beside_spine) for kind, nbytes in conversions.items()},
        experts=0 if location.adopted else experts.disk.total(),
        cache=0 if location.is_in_pool else cache.disk.total() + cache.later.total(),
        drafter=drafter.need.disk.total(),
        borrowed=borrowed if location.is_new or begun else 0,
        two_bit=+experts.disk if location.adopted else {},
    )
    site = _survey(location, case, needs, drives, meter, others, begun)
    site = _tightened(location, site) if location.two_bit_layers else site

    placement = begun or choose(site, can_be_full=not location.is_in_pool)
    drafts = forecast_drafter(site.forecast(placement), drafter.config) if drafter.config else None
    if drafts and drafts.pays and not (begun or drafter_switches(case.settings)):
        drafting = placement._replace(drafter=True)
        if site.lacking(placement) or not site.lacking(drafting):  # where room must be made, it is made for both
            placement = drafting

    fetched = [*beside_spine, experts if placement.is_full else cache, drafter.need if placement.drafter else Need()]
    download_bytes = sum(need.download for need in fetched)
    lacks_room = not (placement.is_full or begun or location.is_in_pool)
    offer = _offer_two_bit(location, site, find_two_bit(location)) if lacks_room else None
    return Recommendation(location, site, placement, drafter, drafts, download_bytes, experts.notes, offer)


def as_lines(rows: dict[str, str]) -> list[str]:
    return [f"  {name:<10}{text}" for name, text in rows.items()]


def _to_free(site: Site, placement: Placement) -> str:
    folders, lacking = site.folders(placement), site.lacking(placement)
    return " and ".join(f"{size(nbytes)} on the drive of {folders[drive]}" for drive, nbytes in lacking.items())


def _conversion_bytes(install: Install) -> dict[SpineKind, int]:
    """What is left to write of each spine that can be had. bf16 cannot, once the packed one has replaced it."""
    nbytes: dict[SpineKind, int] = {} if install.does_without_bf16 else {SpineKind.BF16: 0}
    for kind in SPINES:
        if kind is not SpineKind.BF16:
            nbytes[kind] = sum(file_bytes(install.config, unit, kind) for unit in install.missing_units(kind))
    return nbytes


def _survey(
    location: InstallLocation,
    case: Case,
    needs: Needs,
    drives: Drives,
    meter: DriveMeter,
    others: Sequence[Path],
    begun: Placement | None,
) -> Site:
    """Measure the candidate folders. Files stay put if a setting names their folder, or if adopted or in a pool."""
    settings, adopted, is_in_pool = location.settings, location.adopted, location.is_in_pool
    present = (adopted,) if adopted else drives.expert_dirs
    writable = [*(() if adopted else present), drives.spine_dir, drives.root]
    planned = [begun.spine_dir, *begun.expert_dirs] if begun else []
    known = [*present, *writable, *needs.spine_held, *needs.experts_held, *needs.two_bit, *planned]
    rates = {folder: meter.measure(location, folder) for folder in known}
    # The user's data folder may be another root, or serve several, so this root gets a folder of its own there.
    data_folder = settings.user_data_dir / f"weights-{digest(str(settings.root))[:8]}"
    for folder in [] if is_in_pool else [*others, data_folder]:
        try:
            filesystem.refuse_unwritable(folder)
            rates[folder] = meter.measure(location, folder)
            writable.append(folder)
        except DeltafinError as error:
            warn(f"{folder} is not considered: {error}")

    def one_a_drive(folders: Sequence[Path]) -> list[Path]:
        first: dict[DriveRate, Path] = {}
        for folder in folders:
            first.setdefault(rates[folder], folder)
        return list(first.values())

    spine_stays, experts_stay = settings.spine_dir or is_in_pool, settings.expert_dirs or adopted or is_in_pool
    spine_dirs = [drives.spine_dir] if spine_stays else one_a_drive([drives.spine_dir, drives.root, *writable])
    expert_dirs = [present] if experts_stay else list(dict.fromkeys([present, *spreads(one_a_drive(writable))]))
    spare = {drive: filesystem.free_bytes(folder) - location.keep_free for folder, drive in rates.items()}
    return Site(case, needs, rates, spare, spine_dirs, expert_dirs, adopted, location.keep_free)


def _tightened(location: InstallLocation, site: Site) -> Site:
    """As in plain setup, less stays free if 2-bit experts need the room, unless the user has said how much."""
    if location.options.keep_free is not None or site.has_room:
        return site
    spare = {drive: nbytes + site.keep_free - TIGHT_KEEP_FREE for drive, nbytes in site.spare.items()}
    return replace(site, needs=replace(site.needs, borrowed=0), spare=spare, keep_free=TIGHT_KEEP_FREE)


def _offer_two_bit(location: InstallLocation, site: Site, formats: Mapping[int, ExpertFormat]) -> TwoBitOffer | None:
    """The fewest layers that make room, or else all. Low layers go first, since the loss is reported in high ones."""
    config, folder, present = location.config, site.expert_dirs[0][0], location.expert_formats
    if not (exact := sorted(formats.keys() - set(location.two_bit_layers))):
        return None
    before = [config.experts_in(layer) * filesystem.on_disk(present[layer].nbytes, folder) for layer in exact]
    after = [config.experts_in(layer) * filesystem.on_disk(formats[layer].nbytes, folder) for layer in exact]

    def shrunk(count: int) -> Site:
        changed = present | {layer: formats[layer] for layer in exact[:count]}
        # Exact experts that are on disk go only once their layer's new ones are there.
        experts = max(site.needs.experts - sum(before[:count]) + sum(after[:count]), *after[:count])
        case = replace(site.case, expert_formats=list(changed.values()))
        return replace(site, case=case, needs=replace(site.needs, experts=experts))

    count = bisect.bisect_left(range(len(exact)), True, lo=1, key=lambda count: shrunk(count).has_room)
    layers, there = sorted([*location.two_bit_layers, *exact[:count]]), _tightened(location, shrunk(count))
    if not (placement := choose(there)).is_full:
        placement = there.nearest_full
    if to_free := _to_free(there, placement):
        token_s, outcome = None, f"you would have to free only {to_free}"
    else:
        token_s, where = there.forecast(placement).token_s, " and ".join(map(str, placement.expert_dirs))
        outcome = f"all the experts would fit in {where}, and a token would take {duration(token_s)}"
    is_all = layers == list(config.moe_layers)
    which, flags = ("every layer", "--two-bit") if is_all else (in_words(layers), f"--two-bit {ranges(layers)}")
    if location.options.keep_free is not None:
        flags += f" --min-free-gb {location.keep_free / GB:.12g}"
    advice = (
        f"only if you ask, since they are lossy. With Unsloth's 2-bit experts in {which}, {outcome}. {_TWO_BIT_LOSS} "
        f"To have them, run `{command_line('setup')} --recommended {flags}`."
    )
    return TwoBitOffer(layers, token_s, advice)
