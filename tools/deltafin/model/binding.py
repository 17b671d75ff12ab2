"""Attaches weights and state to a decoder layer of either class.

Wherever a layer would touch a weight or its state, a *leaf* takes the place of its own module. A leaf holds no
weights: it finds those of the running layer in the `LayerContext`. So one `Template` serves all layers of a shape.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Role
from deltafin.kernels.backend import Backend, KdaGate, Matrix, Situ
from deltafin.model.routing import ExpertRunner, Predictor, Routes
from deltafin.model.sparse import Index
from deltafin.storage.drive import Meter
from deltafin.storage.plan import USEFUL_PASS

T = TypeVar("T")
Stream = tuple[Tensor, Tensor]  # the residual stream: hidden [tokens, hidden], AttnRes blocks [tokens, n, hidden]
LayerResult = tuple[Stream, Routes | None]  # the stream after a layer, and the experts that it chose
# Each sequence's `state.LayerCall`, with its rows of the stream. Only the convolution, the recurrence and attention
# relate one row to another, so only they need to know where a sequence ends.
Calls = Sequence[tuple[Any, slice]]


def outside_torch_modes(method: Callable[..., T]) -> Callable[..., T]:
    """Moonshot's layer runs in a mode that redirects its torch calls. That mode would only slow our own code."""

    @functools.wraps(method)
    def run(*arguments: object, **keywords: object) -> T:
        with torch._C.DisableTorchFunction():
            return method(*arguments, **keywords)

    return run


class SpineMatrices(Protocol):
    """What a layer needs of the spine."""

    def matmul(self, x: Tensor, tensor: Any, /) -> Tensor: ...

    def blocks(self, tensor: Any, /) -> Iterator[tuple[int, Matrix]]: ...


@dataclass
class LayerContext:
    """What all the leaves of a model share."""

    config: ModelConfig
    backend: Backend
    meter: Meter
    spine: SpineMatrices
    experts: ExpertRunner
    predictor: Predictor | None = None
    # `Template.run` sets the rest, for the length of one call.
    layer: int = 0
    matrices: Mapping[str, Any] = field(default_factory=dict)  # by their keys in `checkpoint.layout`
    calls: Calls = ()
    certain_rows: Sequence[int] = ()
    routes: Routes | None = None

    def start_loading_experts(self, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        """The router, given x [tokens, hidden], has chosen experts [tokens, k]."""
        self.routes = Routes(self.backend.to_host(chosen).numpy(), shares)
        self.experts.request(self.layer, self.routes, self.certain_rows)
        if self.predictor is not None:
            self.predictor.observe(self.layer, x, self.routes)

    @outside_torch_modes
    def recur(self, inputs: tuple[Tensor, ...], gate: KdaGate) -> Tensor:
        """The KDA recurrence on the layer's states. The inputs have a batch dimension of one. It overwrites v."""
        with self.meter("attention"):
            for call, rows in self.calls:
                call.recur([x[0, rows] for x in inputs], gate)
        return inputs[2]


class Template:
    """A layer without weights, which can stand for any layer of its shape."""

    def __init__(self, module: Any, context: LayerContext, layer: int) -> None:
        self.module, self.context, config = module, context, context.config
        self._vector_places: dict[str, tuple[dict[str, Any], str]] = {}
        for spec in layout.unit_specs(config, layer):
            if leaf := _leaf_for(context, spec):
                attach(module, spec.key if spec.role is Role.ROUTER else spec.key.removesuffix(".weight"), leaf)
            if spec.role is Role.VECTOR:
                self._vector_places[spec.key] = _place_of(module, spec.key)
        dense = "block_sparse_moe.shared_experts" if layer in config.moe_layers else "mlp"
        attach(module, f"{dense}.act_fn", Activation(context.backend, Situ(config.situ_beta, config.situ_linear_beta)))

    def run(
        self,
        layer: int,
        vectors: Mapping[str, Tensor],
        matrices: Mapping[str, Any],
        calls: Calls,
        stream: Stream,
        certain_rows: Sequence[int],
    ) -> LayerResult:
        for key, (attributes, name) in self._vector_places.items():
            attributes[name] = vectors[key]
        vars(self.module)["layer_idx"] = layer
        context = self.context
        context.layer, context.matrices, context.calls, context.certain_rows = layer, matrices, calls, certain_rows
        try:
            hidden, blocks = self._forward(stream[0][None], stream[1])
            return (hidden[0], blocks if blocks is stream[1] else self._joined(*blocks)), context.routes
        finally:
            context.calls, context.routes = (), None  # they hold states and activations

    def _forward(self, hidden: Tensor, blocks: Tensor) -> tuple[Tensor, Any]:
        return self.module(hidden, block_residual=blocks)

    def _joined(self, blocks: Tensor, new: Tensor) -> Tensor:
        """A layer that starts a block returns the two apart, since the old blocks are held until it has ended.

        The result outlasts many layers, so it takes the place of the backend's reused memory, and does not lie in it.
        """
        backend, (tokens, count, hidden) = self.context.backend, blocks.shape
        if tokens >= USEFUL_PASS:
            backend.release_cached()
        joined = blocks.new_empty(tokens, count + 1, hidden)
        backend.copy(blocks, joined[:, :count])
        backend.copy(new, joined[:, count:])
        return joined


class LayerClass(Protocol):
    name: str
    description: str
    identity: str  # two classes with the same one give the same bits

    def template(self, context: LayerContext, layer: int) -> Template: ...


def attach(layer: object, path: str, leaf: object) -> None:
    """Put `leaf` at a dotted path. As a plain attribute it hides any child or parameter that torch has by that name."""
    attributes, name = _place_of(layer, path)
    attributes[name] = leaf


def _place_of(part: object, path: str) -> tuple[dict[str, Any], str]:
    """The attributes of the part that owns a dotted path, and its last name.

    The built-in layer does not make the parts that only hold vectors, so those are added here.
    """
    *parents, name = path.split(".")
    for parent in parents:
        part = vars(part).setdefault(parent, SimpleNamespace())
    return vars(part), name


def _leaf_for(context: LayerContext, spec: layout.TensorSpec) -> object | None:
    module = spec.key.removesuffix(".weight").rpartition(".")[2]
    if module == "kv_b_proj":
        return LatentKeysAndValues(context, spec.key)
    if module == "o_norm":
        return GatedNorm(context)
    if module.endswith("_conv1d"):
        return Convolution(context, "qkv".index(module[0]))
    if spec.role is Role.ROUTER:
        return RouterWeight(Linear(context, spec.key))
    return Linear(context, spec.key) if spec.role is Role.MATRIX else None


@dataclass
class Linear:
    context: LayerContext
    key: str

    def __call__(self, x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():  # as `outside_torch_modes`, without its call on the hottest path
            return self.context.spine.matmul(x, self.context.matrices[self.key])


@dataclass
class RouterWeight:
    """Stands where the router's `weight` tensor would be, for `F.linear` to be redirected to."""

    multiply: Linear

    def type(self, dtype: torch.dtype) -> "RouterWeight":
        return self

    @classmethod
    def __torch_function__(cls, function: object, types: object, arguments: tuple, keywords: object = None) -> Tensor:
        return arguments[1].multiply(arguments[0]) if function is nn.functional.linear else NotImplemented


class LatentKeysAndValues(Linear):
    """In place of `kv_b_proj`. It keeps its input, the latent, and attention then applies the matrix to the queries
    and the results: 576 values a token are cached, not 30,720."""

    @outside_torch_modes
    def __call__(self, x: Tensor) -> Tensor:
        self.latent, config = x[0], self.context.config
        return x.new_zeros(*x.shape[:-1], config.nope_dim + config.value_dim)  # one blank head, to be reshaped

    @outside_torch_modes
    def attend(self, q: Tensor, rope: Tensor, scale: float, index: Index | None = None) -> Tensor:
        """q [tokens, heads, nope + rope], rope [tokens, rope] -> [tokens, heads, value]"""
        context, latent = self.context, vars(self).pop("latent")
        with context.meter("attention"):
            outputs = [
                call.attend(q[rows], latent[rows], rope[rows], kv_b, scale, index and index.of(rows))
                for _, kv_b in context.spine.blocks(context.matrices[self.key])  # the layout keeps this matrix in one
                for call, rows in context.calls
            ]
            return outputs[0] if len(outputs) == 1 else context.backend.concatenate(outputs)


@dataclass
class Convolution:
    """In place of fla's `ShortConvolution`. It overwrites x. The history lives in the layer's state."""

    context: LayerContext
    which: int  # 0, 1 or 2, for q, k or v
    weight: Tensor = field(init=False)

    @outside_torch_modes
    def __call__(self, x: Tensor, **unused: object) -> tuple[Tensor, None]:
        with self.context.meter("attention"):
            for call, rows in self.context.calls:
                call.convolve(self.which, x[0, rows], self.weight)
        return x, None


@dataclass
class GatedNorm:
    """In place of fla's `FusedRMSNormGated`. It may overwrite x [1, tokens, heads, dim]."""

    context: LayerContext
    weight: Tensor = field(init=False)

    @outside_torch_modes
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.context.backend.gated_norm(x[0], gate[0], self.weight, self.context.config.norm_eps)[None]


@dataclass
class Activation:
    """In place of `SituAndMul`. It may overwrite the gate. Both halves are [1, tokens, width]."""

    backend: Backend
    situ: Situ

    @outside_torch_modes
    def __call__(self, gate_and_up: tuple[Tensor, Tensor]) -> Tensor:
        return self.backend.situ_in_place(*gate_and_up, self.situ)
