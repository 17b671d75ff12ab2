"""What the model drafter would gain here, by the memory plan and the acceptance that others have published."""

from dataclasses import dataclass, replace
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.drafter import BLOCK, PUBLISHED_TOKENS, DrafterConfig
from deltafin.checkpoint.layout import Format
from deltafin.checkpoint.synthetic_drafter import dspark_config
from deltafin.console import duration, size
from deltafin.doctor.advice import WORTH_DOING
from deltafin.doctor.checks import OK, PROBLEM, WARNING, Check
from deltafin.doctor.forecast import Case, Machine, pass_seconds, token_seconds
from deltafin.doctor.location import InstallLocation
from deltafin.errors import DeltafinError
from deltafin.install.drafter import open_drafter_folder
from deltafin.install.drafter_file import stored_bytes
from deltafin.settings import Settings, command_line
from deltafin.spines import SpineKind
from deltafin.storage.drafter import DrafterSizes


@dataclass(frozen=True)
class Drafter:
    config: DrafterConfig
    is_at_hand: bool  # otherwise it is the published one, which setup would download


@dataclass(frozen=True)
class DraftForecast:
    guesses: int  # in each pass: the best number
    token_s: float
    plain_token_s: float
    is_pinned: bool

    @property
    def gain(self) -> float:
        return self.plain_token_s / self.token_s

    @property
    def is_recommended(self) -> bool:
        """The acceptance is that on code, and other text has less, so a small gain does not count."""
        return self.gain >= WORTH_DOING


def find_drafter(location: InstallLocation) -> tuple[Drafter | None, Check]:
    """None if there is no drafter for this model. Nothing is converted."""
    settings, model = location.settings, location.config
    if isinstance(settings.drafter, Path):
        try:
            config = open_drafter_folder(settings.drafter, model).config
        except (DeltafinError, OSError) as error:
            return None, Check("drafter", WARNING if _switches(settings) else PROBLEM, str(error))
        return Drafter(config, True), Check("drafter", OK, f"The one in {settings.drafter} fits this model.")
    try:
        if location.install and (file := location.install.drafter.open()):
            file.config.check_fits(model, file.path)
            return Drafter(file.config, True), Check("drafter", OK, f"Installed, {size(file.nbytes)}.")
    except DeltafinError as error:
        return None, Check("drafter", WARNING, str(error))
    try:
        (published := DrafterConfig.parse(dspark_config())).check_fits(model, "")
    except DeltafinError:
        return None, Check("drafter", OK, "None has been published for this model.")
    if location.status and location.status.drafter_is_unfinished:
        check = Check("drafter", WARNING, f"It is unfinished or damaged; run `{command_line('setup')} --drafter`.")
    else:
        check = Check("drafter", OK, "Not installed.")
    return Drafter(published, False), check


def forecast_drafter(case: Case, machine: Machine, config: DrafterConfig) -> DraftForecast:
    """Raises DeltafinError if the budget has no room for it."""
    drafting = replace(case, drafter=DrafterSizes(config))
    plan, draft_s = drafting.plan, _draft_seconds(drafting, machine, config)
    token_s, guesses = min(
        ((draft_s + pass_seconds(drafting, machine, 1 + guesses, plan.streamed_bytes, decoding=True)) / tokens, guesses)
        for guesses, tokens in enumerate(PUBLISHED_TOKENS, start=1)
    )
    return DraftForecast(guesses, token_s, token_seconds(case, machine), plan.drafter_bytes > 0)


def _draft_seconds(case: Case, machine: Machine, config: DrafterConfig) -> float:
    """It multiplies BLOCK rows by its own matrices and by K3's head, and reads those that are not pinned."""
    own_bytes, head_format = DrafterSizes(config).pinned_bytes, layout.matrix_format(case.spine)
    head_bytes = config.vocab_size * head_format.row_bytes(config.hidden_size)
    read_bytes = 0 if case.plan.drafter_bytes else own_bytes
    read_bytes += 0 if layout.head_unit(case.config) in case.plan.pinned_units else head_bytes
    reading_s = read_bytes / machine.spine_drives[SpineKind.INT8].bytes_per_s
    if (compute := machine.compute) is None:
        return reading_s
    return max(
        reading_s, compute.seconds(Format.INT8, own_bytes, BLOCK) + compute.seconds(head_format, head_bytes, BLOCK)
    )


def drafter_advice(drafter: Drafter, expected: DraftForecast | None, settings: Settings) -> str:
    """`expected` is None if the memory has no room for it."""
    if expected is None:
        return "not recommended, since the memory has no room for it."
    by = "by the acceptance that others measured on code"
    if not expected.is_recommended:
        gain = f"only {expected.gain - 1:.0%}" if expected.gain >= 1.01 else "nothing"
        in_use = drafter.is_at_hand and not _switches(settings)
        return f"not recommended here. It would gain {gain}, {by}." + " K3_DRAFTER=off frees its memory." * in_use
    steps = [f"unset {name}" for name in _switches(settings)]
    if not drafter.is_at_hand:
        steps.insert(0, f"run `{command_line('setup')} --drafter` ({size(stored_bytes(drafter.config))} on disk)")
    return (
        f"recommended. With {expected.guesses} guess{'es' * (expected.guesses > 1)} in a pass, a token would take "
        f"{duration(expected.token_s)} instead of {duration(expected.plain_token_s)}, {by}; chat and prose gain less. "
        + (f"To use it, {' and '.join(steps)}." if steps else "It is in use.")
    )


def _switches(settings: Settings) -> list[str]:
    """The variables that keep it from running."""
    off = {"K3_DRAFTER": settings.drafter == "off", "K3_SPEC": not settings.spec}
    return [name for name, is_off in (off | {"K3_DRAFT_TOKENS": settings.draft_tokens == 0}).items() if is_off]
