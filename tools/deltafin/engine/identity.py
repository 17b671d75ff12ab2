"""What makes two runs "the same model". Everything that stores or resumes work takes its key from here."""

import hashlib
from dataclasses import dataclass, replace

from deltafin.checkpoint.weights import Weights
from deltafin.console import ranges
from deltafin.kernels.backend import Backend
from deltafin.settings import Settings

ARITHMETIC_VERSION = 1  # raise it with any change outside the kernels that alters a bit of the logits
TWO_BIT_MARK = " 2-bit "  # in a batch's key, before the layers


@dataclass(frozen=True)
class ModelIdentity:
    """The weights and the user's lossy choices, and then what start-up chose to compute with.

    Each key covers all that the one before it does, and more. The keys are stored, so their recipes must not change.
    A drafter, a pool, the threads and the memory budget change no bit, and are in none of them.
    """

    shape_key: str  # for kept answers, which go on with any spine, device or copy of the model
    weights: str  # covers which layers have 2-bit experts, and from which files
    spine: str  # the name of its values, which a packed spine shares with the released one
    fewer_experts: int | None  # for each token, if K3_EXPERTS changes the model
    approx: bool
    lossy: tuple[str, ...]  # the choices above that give up accuracy, in words
    two_bit: str = ""  # those layers, as --two-bit takes them
    layer_class: str | None = None  # this and the rest are known once an engine has started
    device: str | None = None
    arithmetic: str | None = None

    @classmethod
    def of(cls, weights: Weights, settings: Settings) -> "ModelIdentity":
        c, spine, two_bit = weights.config, weights.spine, weights.two_bit_layers
        released, routed = c.experts_per_token, c.routed_to(settings.experts).experts_per_token
        fewer_experts, lossy = routed if routed < released else None, list[str]()
        if spine.is_lossy:
            lossy.append(f"the older {spine} spine" if weights.spine_is_older else f"the {spine} spine")
        if two_bit:
            lossy.append(f"2-bit experts in {'layers' if len(two_bit) > 1 else 'layer'} {ranges(two_bit)}")
        if fewer_experts:
            lossy.append(f"{routed} of {released} experts a token (K3_EXPERTS)")
        if settings.approx:
            lossy.append("approximate arithmetic (K3_APPROX)")
        shape = f"{c.release} {c.layers} {c.hidden_size} {c.experts} {c.vocab_size}"
        return cls(shape, weights.identity, spine.values, fewer_experts, settings.approx, tuple(lossy), ranges(two_bit))

    def computed_by(self, layer_class: str, backend: Backend) -> "ModelIdentity":
        return replace(self, layer_class=layer_class, device=backend.name, arithmetic=backend.arithmetic)

    @property
    def batch_key(self) -> str:
        """For the server's batches, whose rows must all come from the same experts."""
        return f"{self.shape_key}{TWO_BIT_MARK}{self.two_bit}" if self.two_bit else self.shape_key

    @property
    def model_key(self) -> str:
        """For finished answers, which stay that model's on any device. It needs no engine."""
        return _digest(self.weights, self.spine, self.approx, *self._routing)

    @property
    def reply_key(self) -> str:
        """For the tokens of an unfinished reply, which outlive a new version of the arithmetic."""
        assert self.device is not None, "only an engine's identity has this key"
        return _digest(self.weights, self.spine, self.layer_class, self.device, self.approx, *self._routing)

    @property
    def logits_key(self) -> str:
        """For states and scores. It is equal for two engines only if they compute the same bits."""
        return _digest(self.reply_key, self.arithmetic, ARITHMETIC_VERSION)

    @property
    def _routing(self) -> tuple[int, ...]:
        return () if self.fewer_experts is None else (self.fewer_experts,)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
