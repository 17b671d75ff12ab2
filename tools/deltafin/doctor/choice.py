"""The set-up to recommend: which spine, and which drives.

It deals in numbers alone. Every placement that has room is forecast, and the most exact one that is nearly as fast as
the fastest is taken.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from deltafin.doctor.forecast import Case
from deltafin.doctor.rates import DriveRate
from deltafin.errors import DeltafinError
from deltafin.settings import SpineKind

# In order of preference. bf16 needs no conversion, so a drive with no room for packed need not get a lossy spine.
SPINES = (SpineKind.PACKED, SpineKind.BF16, SpineKind.INT8, SpineKind.INT6)
NEARLY_AS_FAST = 1.15  # a set-up may take this many times as long as the fastest, to be more exact or to move less
UNNOTICED_S = 0.01  # and this much more for a token, so that a small model gives up nothing for a gain nobody sees


class Placement(NamedTuple):
    spine: SpineKind
    spine_dir: Path  # for every spine, the vision weights and the drafter
    expert_dirs: tuple[Path, ...]
    is_full: bool  # otherwise the experts that are not on disk stay where they are: at the source, or with workers
    drafter: bool = False


@dataclass(frozen=True)
class Needs:
    """The bytes that an install has in each folder, and the most that it would write."""

    spine_held: Mapping[Path, int]
    experts_held: Mapping[Path, int]
    spines: Mapping[SpineKind, int]  # for each kind that can be had: the download and the conversion
    experts: int  # to have them all
    cache: int  # to stream them
    drafter: int
    borrowed: int = 0  # of the space that is to stay free, by a packed spine until it has replaced the bf16 one
    two_bit: Mapping[Path, int] = field(default_factory=dict)  # 2-bit experts to download beside an adopted folder


@dataclass(frozen=True)
class Site:
    """A machine's drives, and what is to go on them. The first of each list of folders is how things lie at present."""

    case: Case  # how the model runs at present, with the experts that are on disk
    needs: Needs
    rates: Mapping[Path, DriveRate]  # of every folder. Folders on one drive share a rate
    spare: Mapping[DriveRate, int]  # the free bytes, less those that are to stay free
    spine_dirs: Sequence[Path]
    expert_dirs: Sequence[tuple[Path, ...]]
    adopted: Path | None = None  # a download that holds the experts and the bf16 spine
    keep_free: int = 0

    def placements(self, is_full: bool) -> Iterator[Placement]:
        kinds = [kind for kind in SPINES if kind in self.needs.spines]
        for kind, spine_dir, expert_dirs in itertools.product(kinds, self.spine_dirs, self.expert_dirs):
            yield Placement(kind, spine_dir, expert_dirs, is_full)

    @property
    def has_room(self) -> bool:
        """For all the experts and the int8 spine, which is what setup means by fitting."""
        return any(not self.lacking(each) for each in self.placements(is_full=True) if each.spine is SpineKind.INT8)

    @property
    def nearest_full(self) -> Placement:
        """The full install that lacks the least room."""
        return min(self.placements(is_full=True), key=lambda each: sum(self.lacking(each).values()))

    def forecast(self, placement: Placement) -> Case:
        spine_drives = dict.fromkeys(SpineKind, self.rates[placement.spine_dir])
        spine_drives[SpineKind.BF16] = self.rates[self.adopted or placement.spine_dir]
        expert_drives = tuple(self.rates[folder] for folder in placement.expert_dirs)
        machine = replace(self.case.machine, spine_drives=spine_drives, expert_drives=expert_drives)
        local_share = 1.0 if placement.is_full else self.case.local_share
        return replace(self.case, spine=placement.spine, machine=machine, local_share=local_share)

    def token_seconds(self, placements: Iterable[Placement]) -> dict[Placement, float]:
        """The seconds of a token, for each of the placements that fits in memory."""
        return {each: case.token_s for each in placements if (case := self.forecast(each)).fits}

    def folders(self, placement: Placement) -> dict[DriveRate, Path]:
        """For each drive that the placement uses, one of its folders there."""
        folders = *placement.expert_dirs, *self.needs.two_bit, placement.spine_dir
        return {self.rates[folder]: folder for folder in folders}

    def growth(self, placement: Placement) -> dict[DriveRate, int]:
        """The most that each drive gains, for those that gain anything. Files that move count on both drives."""
        needs, growth = self.needs, Counter[DriveRate]()
        beside_spine = needs.spines.get(placement.spine, 0) + (needs.drafter if placement.drafter else 0)
        for held, folders, added in (
            (needs.spine_held, (placement.spine_dir,), beside_spine),
            (needs.experts_held, placement.expert_dirs, needs.experts if placement.is_full else needs.cache),
        ):
            moving = {} if held.keys() == set(folders) else held
            for folder, nbytes in moving.items():
                growth[self.rates[folder]] -= nbytes
            for folder in folders:
                growth[self.rates[folder]] += (added + sum(moving.values())) // len(folders)
        for folder, nbytes in needs.two_bit.items():
            growth[self.rates[folder]] += nbytes
        return {drive: nbytes for drive, nbytes in growth.items() if nbytes > 0}

    def lacking(self, placement: Placement) -> dict[DriveRate, int]:
        """How much to free on each drive that has too little room."""
        lacking = {drive: nbytes - self.spare[drive] for drive, nbytes in self.growth(placement).items()}
        if placement.spine is SpineKind.PACKED and (drive := self.rates[placement.spine_dir]) in lacking:
            lacking[drive] -= self.needs.borrowed
        return {drive: nbytes for drive, nbytes in lacking.items() if nbytes > 0}


def spreads(folders: Sequence[Path]) -> list[tuple[Path, ...]]:
    """Every way to spread the experts over some of the folders, those with fewer first."""
    return [each for count in range(len(folders)) for each in itertools.combinations(folders, count + 1)]


def choose(site: Site, can_be_full: bool = True) -> Placement:
    """A full install if one has room, or else a streaming one. If nothing has, it is the one that room should be made
    for. Raises DeltafinError if the memory is too small for every spine."""
    may_stream = site.needs.experts > 0 or not can_be_full  # with every expert on disk there is nothing to stream
    modes = (True, False) if can_be_full and may_stream else (can_be_full,)  # whether it is full, the better first
    for is_full in modes:
        if best := _best(site, [each for each in site.placements(is_full) if not site.lacking(each)]):
            return best
    in_place = [each for each in site.placements(is_full=not may_stream) if not any(_moves(site, each))]
    if best := _best(site, in_place):
        return best
    raise DeltafinError("The memory is too small for the packed, int8 and int6 spines; unset K3_PIN_LAYERS.")


def _best(site: Site, placements: list[Placement]) -> Placement | None:
    """Of those that are nearly as fast as the fastest: the most exact, then the one that moves least, then the one on
    the fewest drives. So a second look, whose measurements differ a little, leaves an install where it is."""
    seconds = site.token_seconds(placements)
    longest_s = NEARLY_AS_FAST * min(seconds.values(), default=0) + UNNOTICED_S
    return min(
        (each for each in seconds if seconds[each] <= longest_s),
        key=lambda each: (SPINES.index(each.spine), _moves(site, each), len(each.expert_dirs), seconds[each]),
        default=None,
    )


def _moves(site: Site, placement: Placement) -> tuple[bool, bool]:
    return placement.expert_dirs != site.expert_dirs[0], placement.spine_dir != site.spine_dirs[0]
