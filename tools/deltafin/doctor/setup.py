"""`setup --recommended`: making its plan, and carrying that out.

An accepted plan is kept in `k3-meta/recommended.json` until it is done. Measurements differ from run to run, so without
that a run that was stopped could go on to another set-up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from deltafin import host
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import ExpertFormat
from deltafin.checkpoint.two_bit import why_not
from deltafin.console import say, size, warn
from deltafin.doctor import checks, rates
from deltafin.doctor.checks import OK, PROBLEM, Check
from deltafin.doctor.choice import Placement
from deltafin.doctor.location import DrafterOffer, DriveMeter, InstallLocation, check_memory, find_drafter, is_running
from deltafin.doctor.recommendation import Recommendation, recommend
from deltafin.errors import DeltafinError
from deltafin.hub.transport import HUB
from deltafin.install import filesystem, two_bit
from deltafin.install.adopt import open_folder
from deltafin.install.component import SetupJob, SetupOptions
from deltafin.install.drafter import DrafterComponent
from deltafin.install.maintenance import Status, remove, verify
from deltafin.install.manifest import FULL, STREAM, Manifest, read_record, write_record
from deltafin.install.plan import PLAN_NAME, Plan
from deltafin.install.remote import source_address
from deltafin.install.setup import is_released_k3, preview, set_up
from deltafin.install.spine import convert
from deltafin.install.store import Install, open_install
from deltafin.kernels import native
from deltafin.packages import import_problem
from deltafin.settings import (
    DEFAULT_EFFORT,
    ROOT,
    Settings,
    SpineKind,
    command_line,
    config_command,
    holds_install,
    parse_path,
    record_root,
    remember,
)

PLAN_VERSION = 2  # version 1 has no `two_bit`
EFFORT = "low"


@dataclass(frozen=True)
class SetupPlan:
    settings: Settings
    options: SetupOptions  # as the user gave them
    recommendation: Recommendation
    removes_bf16: bool  # only a bf16 spine that this plan downloads, once the packed one has replaced it
    is_begun: bool
    others: Sequence[Path] = ()  # further folders that it, or its offer of 2-bit experts, considered

    @property
    def placement(self) -> Placement:
        return self.recommendation.placement

    @property
    def holds_all(self) -> bool:
        return self.placement.is_full and not self.recommendation.shortfall

    @property
    def path(self) -> Path:
        return self.settings.meta_dir / PLAN_NAME

    @property
    def choices(self) -> dict[str, str]:
        """What goes into the root's settings. The folders do not: the manifest has them, and follows a remount."""
        return {"K3_SPINE": self.placement.spine.value, "K3_EFFORT": self.settings.effort or EFFORT}

    def overrides(self) -> list[str]:
        """A sentence for each exported variable that would override what the plan records."""
        settings, exported = self.settings, self.settings.is_from_environment
        names = [ROOT] if exported(ROOT) and parse_path(settings.sources[ROOT].text) != settings.root else []
        if exported("K3_SPINE") and settings.spine != self.placement.spine:
            names.append("K3_SPINE")
        return [
            f"{name}={settings.sources[name].text} is exported, and overrides what this plan records; "
            f"run `unset {name}`, and take it out of your shell's profile."
            for name in names
        ]

    def cautions(self) -> list[str]:
        """What else to know before agreeing."""
        placement, found = self.placement, self.recommendation
        written = [self.settings.root, placement.spine_dir, *(() if found.site.adopted else placement.expert_dirs)]
        one_a_drive = {filesystem.drive_of(folder): folder for folder in reversed(written)}
        cautions = list(filter(None, map(filesystem.filesystem_caution, one_a_drive.values())))
        if found.location.status and is_running(found.location.install) and not found.is_in_use:
            step = "stop it first, since files are to be moved" if found.moved_bytes else "start it again afterwards"
            cautions.append(f"The model is running, in a server or another command; {step}.")
        source = self.settings.sources.get("K3_SPINE")
        if source and source.file and self.settings.named_spine not in (None, placement.spine):
            cautions.append(f"K3_SPINE={placement.spine} takes the place of K3_SPINE={source.text} ({source}).")
        return cautions + self.overrides()

    def rows(self) -> dict[str, str]:
        settings = self.settings
        root = f"{settings.root}, for your settings and saved work. Its place is recorded in {settings.user_file}"
        if settings.recorded_root not in (None, settings.root) and holds_install(settings.recorded_root):
            root += f", instead of that of the install in {settings.recorded_root}"
        rows = {"Root": f"{root}.", **self.recommendation.rows(), "Effort": self._effort()}
        if self.removes_bf16:
            rows["Spine"] += " The downloaded bf16 spine is deleted once the packed one has been checked against it."
        return rows

    def _effort(self) -> str:
        if self.settings.effort:
            return f"K3_EFFORT stays {self.settings.effort}, and is remembered."
        return (
            f"K3_EFFORT is set to {EFFORT}, so the model thinks briefly unless a request asks for more. "
            f"`{config_command('K3_EFFORT', DEFAULT_EFFORT)}` brings back Moonshot's default."
        )

    def as_json(self) -> dict[str, Any]:
        own = {"removes_bf16": self.removes_bf16, "settings": self.choices, "cautions": self.cautions()}
        return {"version": 1, **self.recommendation.as_json(), **own, "begun": self.is_begun}


class Planner:
    """Makes plans for one machine, which it measures once."""

    def __init__(self, settings: Settings, options: SetupOptions) -> None:
        self._settings, self._options = settings, options
        self._library = native.load(settings)
        self._meter = DriveMeter(self._library)
        self._two_bit: dict[ModelConfig, Mapping[int, ExpertFormat]] = {}

    @cached_property
    def _compute(self) -> rates.ComputeRate:
        gpu = checks.device() if checks.may_use_gpu(self._settings) else None
        return rates.compute_rate(self._library, self._settings).with_gpu(gpu)

    def first_plan(self, may_take_drives: bool) -> SetupPlan:
        """With `may_take_drives`, a model that does not fit otherwise may go on large drives that are mounted."""
        plan = self._plan(self._settings, resume=True)
        if plan.holds_all or plan.is_begun or not may_take_drives:
            return plan
        least = plan.recommendation.site.needs.experts // 2
        large = [folder_on(drive) for drive in other_drives(plan) if filesystem.free_bytes(drive) >= least]
        if not (unused := [folder for folder in large if not holds_install(folder)]):
            return plan
        if (wider := self._plan(self._settings, unused)).holds_all:
            return wider
        offering = replace(plan.recommendation, two_bit_offer=wider.recommendation.two_bit_offer)
        return replace(plan, recommendation=offering, others=unused)

    def plan_on(self, chosen: Path) -> SetupPlan:
        """With a folder that the user chose. It becomes a new install's root, and gets the experts if they fit."""
        settings, folder = self._settings, folder_on(chosen)
        filesystem.refuse_unwritable(folder)
        if not holds_install(settings.root):
            settings = settings.at_root(folder)
            if holds_install(folder):  # its files are in their places, and it may have a plan to finish
                return self._plan(settings, resume=True)
        elif folder != settings.root and holds_install(folder):
            raise DeltafinError(f"{folder} is the root of another install; choose another folder.")
        plan = self._plan(replace(settings, expert_dirs=settings.expert_dirs or (folder,)))
        if plan.holds_all and plan.placement.expert_dirs == (folder,):
            return replace(plan, settings=settings)
        return self._plan(settings, [folder])

    def plan_with_two_bit(self, plan: SetupPlan) -> SetupPlan:
        """With the layers that the plan offers."""
        if (offer := plan.recommendation.two_bit_offer) is None:
            raise DeltafinError("This plan offers no 2-bit experts; to have them anyway, stop, and add --two-bit.")
        is_all = offer.layers == list(plan.recommendation.location.config.moe_layers)
        options = replace(plan.options, two_bit="all" if is_all else frozenset(offer.layers))
        return self._plan(plan.settings, plan.others, options=options)

    def _find_two_bit(self, location: InstallLocation) -> Mapping[int, ExpertFormat]:
        """The source is asked, since a mirror may lack them, and a pruned model has none."""
        config, install = location.config, location.install
        if config not in self._two_bit and not why_not(config):
            self._two_bit[config] = {}
            try:
                with SetupJob(location.settings, install.manifest, SetupOptions(two_bit="all")) as job:
                    two_bit.choose(install, job)
                found = job.target_manifest.two_bit_wanted
                self._two_bit[config] = {layer: each.format(config) for layer, each in found.items()}
            except ImportError as error:
                warn(f"2-bit experts are not offered: {import_problem(error) or error}")
            except DeltafinError as error:
                warn(f"2-bit experts are not offered: {error}")
        return self._two_bit.get(config, {})

    def _plan(
        self, settings: Settings, others: Sequence[Path] = (), resume: bool = False, options: SetupOptions | None = None
    ) -> SetupPlan:
        options, begun, removes_bf16 = options or self._options, None, False
        if resume and (stored := _stored_plan(settings, options)):
            options, begun, removes_bf16 = stored
        location, full = _locate(replace(settings, workers=()), options)
        planned, memory = check_memory(location)
        if planned is None:
            raise DeltafinError(memory.detail)
        case = location.case(planned, self._meter.machine(location, self._compute))
        drafter = _offer_drafter(location, options)
        found = recommend(location, case, full, drafter, self._meter, others, begun, self._find_two_bit)
        if begun is None:
            removes_bf16 = found.placement.spine is SpineKind.PACKED and location.is_new
        return SetupPlan(settings, options, found, removes_bf16, begun is not None, others)


def other_drives(plan: SetupPlan) -> list[Path]:
    """The mounted drives that the plan does not use."""
    folders = plan.settings.root, plan.placement.spine_dir, *plan.placement.expert_dirs
    used = set(map(filesystem.drive_of, folders))
    return [drive for drive in host.mounted_drives() if filesystem.drive_of(drive) not in used]


def folder_on(chosen: Path) -> Path:
    """A whole drive gets a folder for the install, unless it is a root already."""
    return chosen / "deltafin" if chosen.is_mount() and not holds_install(chosen) else chosen


def carry_out(plan: SetupPlan) -> Check:
    """Every step skips what is done. Returns the final check of the install, which has passed."""
    settings, placement, found = plan.settings, plan.placement, plan.recommendation
    if found.shortfall and not plan.is_begun:
        raise DeltafinError(
            f"There is not enough space for this plan; free {found.shortfall}, choose another drive, "
            f"or lower --min-free-gb, which keeps {size(found.site.keep_free)} free."
        )
    filesystem.prepare_root(settings)
    _store_plan(plan)
    record_root(settings)
    if settings.effort is None or settings.is_from_environment("K3_EFFORT"):
        remember(settings, {"K3_EFFORT": plan.choices["K3_EFFORT"]})  # now, so that a change made meanwhile stands

    is_adopted = found.site.adopted is not None
    placed = replace(settings, spine_dir=placement.spine_dir, expert_dirs=() if is_adopted else placement.expert_dirs)
    mode, drafter = FULL if placement.is_full else STREAM, placement.drafter and not found.drafter.is_at_hand
    options = replace(plan.options, mode=None if is_adopted else mode, drafter=drafter, shows_plan=False)
    install = set_up(placed, options)
    if placement.spine is not SpineKind.BF16:
        convert(placed, placement.spine)
    remember(settings, {"K3_SPINE": placement.spine.value})  # only now, since a named spine must be complete
    if plan.removes_bf16 and install.has_files(SpineKind.BF16):
        try:
            remove(placed, SpineKind.BF16)
        except DeltafinError as error:
            warn(f"the bf16 spine is kept until you run `{command_line('setup')} --remove bf16`: {error}")

    chosen = replace(settings, spine=placement.spine.value, workers=())
    found.case.store_cost(chosen)
    say("Checking the install...")
    if placement.is_full and not is_running(install):
        check = _check_by_running(chosen, is_k3=is_released_k3(install) and not install.manifest.two_bit)
    else:
        check = _check_by_reading(chosen)
    if check.status == PROBLEM:
        raise DeltafinError(f"The install is complete, but failed its check: {check.detail}")
    plan.path.unlink(missing_ok=True)
    return check


def _locate(settings: Settings, options: SetupOptions) -> tuple[InstallLocation, Plan]:
    """The install as it is, with the model of its source if it is new, and the plan that would fetch all of it."""
    manifest = Manifest.load(settings) or Manifest()
    if manifest.is_partial:
        raise DeltafinError(
            f"The install in {settings.root} is part of a pool, and --recommended plans for one machine; "
            f"run `{command_line('doctor')}` on the pool's head, with K3_WORKERS."
        )
    is_adopted = options.folder or manifest.folder
    if is_adopted:  # it is read where it lies, whatever K3_EXPERT_DIRS says
        settings = replace(settings, expert_dirs=())
    full = preview(settings, replace(options, mode=None if is_adopted else FULL, shows_plan=False))
    source = open_folder(options.folder) if options.folder else None
    to_adopt = source if source and source.folder != manifest.folder else None
    if not to_adopt and (install := open_install(settings)):
        return InstallLocation(install, Status(install), options), full
    empty = Install(settings, Manifest(), full.install.drives, full.install.config)
    return InstallLocation(empty, None, options, to_adopt), full


def _offer_drafter(location: InstallLocation, options: SetupOptions) -> DrafterOffer:
    """The source is asked, since a mirror may lack the published drafter, or have one for its own model."""
    offer, settings, install = find_drafter(location)[0], location.settings, location.install
    is_mirror = source_address(settings, install.manifest).host != HUB and location.config.release == "k3"
    if offer.is_at_hand or settings.drafter != "auto" or not (offer.config or is_mirror):
        return offer
    try:
        with SetupJob(settings, install.manifest, replace(options, drafter=True)) as job:
            need = (component := DrafterComponent(install)).plan(job)
    except DeltafinError as error:
        return DrafterOffer(why_not=str(error))
    return DrafterOffer(component.source_config, need=need) if component.source_config else offer


def _store_plan(plan: SetupPlan) -> None:
    placement, options = plan.placement, plan.options
    record = placement._asdict() | {
        "root": str(plan.settings.root),
        "spine_dir": str(placement.spine_dir),
        "expert_dirs": list(map(str, placement.expert_dirs)),
        "removes_bf16": plan.removes_bf16,
        "from": options.folder and str(options.folder),
        "release": options.release,
        "two_bit": options.two_bit if options.two_bit is None or options.two_bit == "all" else sorted(options.two_bit),
    }
    write_record(plan.path, record, PLAN_VERSION)


def _stored_plan(settings: Settings, options: SetupOptions) -> tuple[SetupOptions, Placement, bool] | None:
    """The options, the placement and `removes_bf16` of a plan that was begun, unless the user has since asked for
    another model, other folders or other 2-bit layers."""
    if not (path := settings.meta_dir / PLAN_NAME).exists():
        return None
    record = read_record(path, "delete it, and a new plan is made", PLAN_VERSION)
    layers = frozenset(record["two_bit"]) if isinstance(record.get("two_bit"), list) else record.get("two_bit")
    folder, release = record["from"] and Path(record["from"]), record["release"]
    spine_dir, expert_dirs = Path(record["spine_dir"]), tuple(map(Path, record["expert_dirs"]))
    adopted = (Manifest.load(settings) or Manifest()).folder
    named_dirs = () if folder else settings.expert_dirs  # a folder to adopt is read where it lies
    asked_and_planned = [
        (settings.root, Path(record["root"])),
        (options.folder, folder),
        (options.release, release),
        (settings.spine_dir, spine_dir),
        ((adopted,) if adopted else named_dirs, expert_dirs),
    ]
    if any(asked and asked != planned for asked, planned in asked_and_planned) or options.two_bit not in (None, layers):
        return None
    placement = Placement(SpineKind(record["spine"]), spine_dir, expert_dirs, record["is_full"], record["drafter"])
    return replace(options, folder=folder, release=release, two_bit=layers), placement, record["removes_bf16"]


def _check_by_running(settings: Settings, is_k3: bool) -> Check:
    from deltafin.doctor import known_answer  # it imports the tokenizer's library, which a plan does not need

    settings = replace(settings, experts=None, approx=False)  # the install is checked, and not what these cost
    if is_k3 and settings.named_spine is not SpineKind.INT6:  # which can miss the known answer with nothing wrong
        return known_answer.check(known_answer.K3_ANSWER, settings)
    return known_answer.check_runs(settings)


def _check_by_reading(settings: Settings) -> Check:
    """Where one pass would download far more than the plan said, or would compete with a running model for memory."""
    verification = verify(settings)
    if verification.problems:
        return Check("install", PROBLEM, f"{verification.problems[0]} Run the same command again, which mends it.")
    return Check("install", OK, verification.summary())
