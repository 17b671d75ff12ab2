"""The modules that stand in for a layer's own wherever weights or state are touched.

Both layer classes get the same leaves. A leaf holds no weights: its `LayerContext` has those of the running layer.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from deltafin.kernels.backend import Backend, Matrix, Situ
from deltafin.model.sparse import Index
from deltafin.model.state import SharedCall
from deltafin.storage.meter import Meter

T = TypeVar("T")


class LayerWeights(Protocol):
    """One layer's weights, by their keys in `checkpoint.layout`."""

    def vectors(self) -> dict[str, Tensor]: ...

    def matmul(self, x: Tensor, key: str) -> Tensor: ...

    def apply(self, key: str, operation: Callable[[Matrix], Tensor]) -> Tensor:
        """Run an operation on a matrix that is stored as one block."""

    def routed(self, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        """The router, given x, has chosen experts [tokens, k]: start loading them."""

    def mix_experts(self, x: Tensor, meanwhile: Callable[[], None]) -> Tensor:
        """The weighted sum of those experts on x [tokens, latent]. `meanwhile` is called once, while they load."""


class LayerContext:
    """What a template's leaves share: the layer that it stands for at the moment."""

    weights: LayerWeights
    call: SharedCall

    def __init__(self, backend: Backend, meter: Meter) -> None:
        self.backend = backend
        self.meter = meter


def ours(method: Callable[..., T]) -> Callable[..., T]:
    """Runs outside the mode that redirects Moonshot's torch calls, which would only slow our own."""

    @functools.wraps(method)
    def run(*arguments: object, **keywords: object) -> T:
        with torch._C.DisableTorchFunction():
            return method(*arguments, **keywords)

    return run


class Leaf(nn.Module):
    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        self.context = context

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Skips torch's hooks, and the mode, as `ours` does."""
        with torch._C.DisableTorchFunction():
            return self.forward(*arguments, **keywords)


class Linear(Leaf):
    def __init__(self, context: LayerContext, key: str) -> None:
        super().__init__(context)
        self.key = key

    def forward(self, x: Tensor) -> Tensor:
        return self.context.weights.matmul(x.reshape(-1, x.shape[-1]), self.key).view(*x.shape[:-1], -1)


class RouterWeight:
    """Stands where the router's `weight` tensor would be, for `F.linear` to be redirected to."""

    def __init__(self, context: LayerContext, key: str) -> None:
        self.multiply = Linear(context, key)

    def type(self, dtype: torch.dtype) -> "RouterWeight":
        return self

    @classmethod
    def __torch_function__(cls, function: object, types: object, arguments: tuple, keywords: object = None) -> Tensor:
        if function is not nn.functional.linear:
            return NotImplemented
        return arguments[1].multiply(arguments[0])


class LatentKeysAndValues(Linear):
    """In place of `kv_b_proj`. It keeps its input, the latent, and attention then applies the matrix to the queries
    and the results: 576 values a token are cached, not 30,720."""

    def __init__(self, context: LayerContext, key: str, head_width: int) -> None:
        super().__init__(context, key)
        self.head_width = head_width

    def forward(self, x: Tensor) -> Tensor:
        self.latent = x[0]
        return x.new_zeros(*x.shape[:-1], self.head_width)  # one blank head, for the caller to reshape

    @ours
    def attend(self, q: Tensor, rope: Tensor, scale: float, index: Index | None = None) -> Tensor:
        """q [tokens, heads, nope + rope], rope [tokens, rope] -> [tokens, heads, value]"""
        call, weights = self.context.call, self.context.weights
        with self.context.meter("attention"):
            out = weights.apply(self.key, lambda kv_b: call.attend(q, self.latent, rope, kv_b, scale, index))
        del self.latent
        return out


class Convolution(Leaf):
    """In place of fla's `ShortConvolution`. The history lives in the layer's state, not in `cache`."""

    weight: Tensor

    def __init__(self, context: LayerContext, which: int) -> None:
        super().__init__(context)
        self.which = which

    def forward(self, x: Tensor, **unused: object) -> tuple[Tensor, None]:
        with self.context.meter("attention"):
            return self.context.call.convolve(self.which, x[0], self.weight)[None], None


@ours
def recur(
    context: LayerContext, inputs: tuple[Tensor, ...], a_log: Tensor, dt_bias: Tensor, lower_bound: float
) -> Tensor:
    """The KDA recurrence on the layer's states. The inputs have a batch dimension of one."""
    with context.meter("attention"):
        return context.call.recur([x[0] for x in inputs], a_log, dt_bias, lower_bound)[None]


class GatedNorm(Leaf):
    """In place of fla's `FusedRMSNormGated`."""

    weight: Tensor

    def __init__(self, context: LayerContext, eps: float) -> None:
        super().__init__(context)
        self.eps = eps

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.context.backend.rms_norm(x, self.weight, self.eps).mul_(self.context.backend.sigmoid(gate))


class Activation(Leaf):
    def __init__(self, context: LayerContext, situ: Situ) -> None:
        super().__init__(context)
        self.situ = situ

    def forward(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        return self.context.backend.situ(gate, up, self.situ)


class Mixture(Leaf):
    """In place of a MoE block's `moe_infer` and `shared_experts`, to reorder them: the routed experts start to load
    when the router returns, and the shared expert runs before they are waited for."""

    def __init__(self, context: LayerContext, shared: nn.Module) -> None:
        super().__init__(context)
        self.shared = shared

    @ours
    def on_routed(self, router: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Tensor]) -> None:
        self.held = inputs[0]
        self.context.weights.routed(inputs[0][0], *outputs)

    @ours
    def moe_infer(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        def run_shared() -> None:
            self.held = self.shared(self.held)

        return self.context.weights.mix_experts(x, run_shared)

    def forward(self, x: Tensor) -> Tensor:
        return self.__dict__.pop("held")
