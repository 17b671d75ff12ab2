"""What a run of setup is to do: the user's options, weighed against what is recorded and the free space."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import require_release
from deltafin.errors import DeltafinError
from deltafin.install.drives import Drives
from deltafin.install.layers import choose_layers
from deltafin.install.manifest import FULL, STREAM, Manifest
from deltafin.install.plan import Extra, Plan, make_plan
from deltafin.install.remote import source_address
from deltafin.install.shares import WHOLE, Share
from deltafin.install.store import Install
from deltafin.settings import GB, Settings, command_line

DEFAULT_KEEP_FREE = 100 * GB


@dataclass(frozen=True)
class SetupOptions:
    """What the user asked for."""

    mode: str | None = None  # None: as recorded, or else by the free space
    layers: Collection[int] | None = None  # only the experts of these, in an install that stays streaming
    keep_free: int = DEFAULT_KEEP_FREE
    meta_only: bool = False
    release: str | None = None  # None: as installed, or else the default
    share: Share | None = None  # None: as recorded
    worker: bool | None = None  # None: as recorded
    drafter: bool = False

    @property
    def names_weights(self) -> bool:
        """Whether it says anything of which of the model's weights to hold."""
        return (self.mode, self.layers, self.share, self.worker) != (None,) * 4

    def applied_to(self, manifest: Manifest) -> Manifest:
        """A copy of the manifest with the wishes in it. Its mode is None if that is left to the free space."""
        share, worker = self.share or manifest.share, manifest.worker if self.worker is None else self.worker
        if worker and self.mode == STREAM:
            raise DeltafinError(
                "A worker serves only the experts that it holds; leave out --stream, or add --no-worker."
            )
        if worker and self.drafter:
            raise DeltafinError("A worker has no use for the drafter; install it on the head, or add --no-worker.")
        # A share streams only if --stream was given for it, or for the share that it replaces.
        keeps_mode = self.share is None or WHOLE not in (share, manifest.share)
        is_full = worker or not keeps_mode or (manifest.mode is None and share != WHOLE)
        return replace(manifest, mode=self.mode or (FULL if is_full else manifest.mode), share=share, worker=worker)


@dataclass(frozen=True)
class Choice:
    mode: str
    layers: list[int]
    plan: Plan
    share: Share = WHOLE
    worker: bool = False
    notes: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        streaming = f"streaming, with the experts of {len(self.layers)} layers" if self.layers else "streaming"
        if self.share != WHOLE and self.layers:
            streaming = f"streaming, with the share's experts of {len(self.layers)} layers"
        lines = [f"Mode: {'full' if self.mode == FULL else streaming}" + ", for a worker (no spine)" * self.worker]
        lines += [f"Share: {self.share} of the experts"] * (self.share != WHOLE)
        return [*lines, *self.plan.lines(), *self.notes]

    def require_fit(self) -> None:
        if self.plan.extras and self.plan.download_bytes == sum(extra.download for extra in self.plan.extras):
            self.plan.require_fit(" and ".join(extra.name for extra in self.plan.extras))
        elif self.mode == FULL and (self.share != WHOLE or self.worker):
            self.plan.require_fit(f"share {self.share}", "spread it with K3_EXPERT_DIRS, take a smaller share, ")
        elif self.mode == FULL:
            self.plan.require_fit("a full install", "spread it with K3_EXPERT_DIRS, stream the experts, ")
        else:
            self.plan.require_fit("those layers" if self.layers else "a streaming install", "choose another drive, ")


def require_wanted_release(settings: Settings, options: SetupOptions, manifest: Manifest, config: ModelConfig) -> None:
    if manifest.checkpoint:
        fix = "set DELTAFIN_ROOT to another folder to have both, or leave --release out to go on with this one"
        require_release(options.release, config.release, settings.root, fix)
    else:
        fix = "leave --release out, or unset K3_HF_PATH"
        require_release(options.release, config.release, source_address(settings, manifest, options.release), fix)


def choose(
    settings: Settings,
    options: SetupOptions,
    wish: Manifest,
    config: ModelConfig,
    drives: Drives,
    install: Install | None,
    extras: Sequence[Extra],
) -> Choice:
    """`wish` is from `options.applied_to`."""

    def choice(mode: str, layers: list[int], *notes: str) -> Choice:
        plan = make_plan(settings, config, drives, install, layers, options.keep_free, wish, extras)
        if plan.shortfalls(True) and not plan.shortfalls(False):
            notes += (f"To have room for the int8 spine and a working cache as well, free {plan.to_free(True)}.",)
        if install and install.units_to_unpack():
            notes += (f"The bf16 spine is made again, unless you run `{command_line('setup')} --remove bf16`.",)
        return Choice(mode, layers, plan, wish.share, wish.worker, list(notes))

    if options.layers is not None:
        return choice(wish.mode or STREAM, choose_layers(config, options.layers))
    if wish.mode == STREAM:
        return choice(STREAM, [] if wish.share == WHOLE else list(config.moe_layers))
    full = choice(FULL, list(config.moe_layers))
    if wish.mode == FULL or not full.plan.shortfalls(True):
        return full
    return choice(STREAM, [], f"A full install does not fit; for that, free {full.plan.to_free(True)}.")
