"""An install as the engine sees it: its experts, the spine that is to run, and its vision weights."""

from functools import cached_property

from deltafin.checkpoint.weights import StoredTensor, VisionWeights
from deltafin.console import size
from deltafin.errors import DeltafinError
from deltafin.install import records
from deltafin.install.expert_weights import InstalledExperts, get_other_shares
from deltafin.install.plan import download_time
from deltafin.install.shares import WHOLE
from deltafin.install.spine import checksum_digest
from deltafin.install.store import Install, rerun_setup
from deltafin.settings import command_line, convert_command
from deltafin.spines import AUTO_ORDER, SpineKind


class InstalledWeights(InstalledExperts):
    def __init__(self, install: Install) -> None:
        super().__init__(install)
        manifest, settings = install.manifest, install.settings
        self._streams, self.may_download = manifest.streams, manifest.may_download(settings)
        self._notices: list[str] = []
        self.spine, self._units = self._choose_spine()
        spine_digests = [checksum_digest(tensors) for tensors in self._units]
        self.identity = records.digest([manifest.checkpoint, manifest.repairs, self.spine.values, spine_digests])
        if not manifest.streams and not settings.workers and self._missing_at_start:
            raise DeltafinError(
                f"The install in {settings.root} holds only share {manifest.share} of the experts; "
                f"{get_other_shares()}."
            )

    def tensors(self, unit: int) -> list[StoredTensor]:
        return self._units[unit]

    def notices(self) -> list[str]:
        missing, total = self._missing_at_start, self.config.total_experts
        if not missing or self._install.settings.workers:  # the pool says who holds what
            return self._notices
        cost, finish = missing * self._install.experts.expert_bytes, command_line("fetch")
        if self._install.manifest.share != WHOLE:
            finish = f"{command_line('setup')} --share {WHOLE}"
        return [
            *self._notices,
            f"Streaming: {total - missing:,} of {total:,} experts ({100 * (total - missing) // total}%) are local, and "
            f"the others are downloaded when needed. Finishing the install takes {size(cost)}, {download_time(cost)}: "
            f"run `{finish}`.",
        ]

    def download_notice(self, tokens: int) -> str | None:
        """The estimate takes routing as uniform. Real tokens share more experts than that, so it errs high."""
        if not self._missing_at_start or not self._install.manifest.streams:
            return None
        nbytes, per_token = 0.0, self.config.routed_to(self._install.settings.experts).experts_per_token
        for layer in self.config.moe_layers:
            touched = 1 - (1 - per_token / self.config.experts_in(layer)) ** tokens
            nbytes += touched * self._missing_in(layer) * self._install.experts.expert_bytes
        if not nbytes:
            return None
        prompt = f"{tokens:,} token{'s' * (tokens != 1)}"
        return f"Reading {prompt} of prompt will download up to {size(nbytes)} of experts, {download_time(nbytes)}."

    def _open_vision(self) -> VisionWeights:
        return self._install.vision.open(self.label)

    @cached_property
    def _missing_at_start(self) -> int:
        return sum(map(self._missing_in, self.config.moe_layers))

    def _missing_in(self, layer: int) -> int:
        return self.config.experts_in(layer) - self._install.count_experts(layer)

    def _choose_spine(self) -> tuple[SpineKind, list[list[StoredTensor]]]:
        install, named = self._install, self._install.settings.named_spine
        candidates = AUTO_ORDER if named is None else (named, SpineKind.PACKED) if named is SpineKind.BF16 else (named,)
        for kind in candidates:
            units = [install.tensors(kind, unit) or [] for unit in install.units]
            if all(units):
                self._notices += _reasons(install, kind, candidates[: candidates.index(kind)])
                return kind, units
        if named not in (None, SpineKind.BF16) and all(map(install.exact_tensors, install.units)):
            state = "unfinished" if install.has_files(kind) else "not there"
            raise DeltafinError(f"K3_SPINE={kind}, but the {kind} spine is {state}; run `{convert_command(kind)}`.")
        if install.manifest.worker:
            raise DeltafinError(
                f"The install in {install.settings.root} is a worker's, and has no spine; run "
                f"`{command_line('worker')}` here, or add the spine with `{command_line('setup')} --no-worker`."
            )
        kind = SpineKind.PACKED if install.does_without_bf16 else SpineKind.BF16
        store = install.spines[kind]
        path = store.folders[0] / store.name(install.missing_units(kind)[0])
        raise DeltafinError(f"The spine is incomplete ({path} is missing or damaged); {rerun_setup()}.")


def _reasons(install: Install, chosen: SpineKind, passed_over: tuple[SpineKind, ...]) -> list[str]:
    """Why that spine runs, unless it is the one that was named or the only one."""
    if SpineKind.BF16 in passed_over:
        return [
            "Using the packed spine, which gives the same bits, since the bf16 one is not all there; "
            f"`{convert_command(SpineKind.BF16)}` makes it again."
        ]
    if unfinished := [kind for kind in passed_over if install.has_files(kind)]:
        return [
            f"Using the {chosen} spine, since the {kind} one is unfinished; `{convert_command(kind)}` finishes it."
            for kind in unfinished
        ]
    if chosen.is_lossy and install.settings.named_spine is None:
        exact = SpineKind.PACKED if install.does_without_bf16 else SpineKind.BF16
        return [f"Using the {chosen} spine, since it is complete; K3_SPINE={exact} runs the released weights."]
    return []
