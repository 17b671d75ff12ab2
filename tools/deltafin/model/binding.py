"""Attaches weights and state to a decoder layer of either class."""

from typing import Any, Protocol

from torch import Tensor, nn

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Role
from deltafin.checkpoint.weights import Weights
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.kernels.backend import Backend, Situ
from deltafin.model import leaves
from deltafin.model.builtin import BuiltinLayers
from deltafin.model.leaves import LayerContext, LayerWeights
from deltafin.model.moonshot import MoonshotLayers, find_code
from deltafin.model.state import SharedCall
from deltafin.settings import Settings
from deltafin.storage.meter import Meter


class LayerClass(Protocol):
    name: str
    description: str
    identity: str  # two classes with the same one give the same bits

    def build(self, context: LayerContext, layer: int) -> nn.Module: ...

    def run(
        self, module: nn.Module, context: LayerContext, hidden: Tensor, blocks: Tensor
    ) -> tuple[Tensor, Tensor]: ...


def choose_layer_class(weights: Weights, settings: Settings, trust_remote_code: bool) -> LayerClass:
    config = weights.config.routed_to(settings.experts)
    if settings.modeling == "builtin":
        return BuiltinLayers(config)
    if config.indexer is not None:
        if settings.modeling == "moonshot":
            raise DeltafinError("K3_MODELING=moonshot, but Moonshot's code lacks Kimi K3.1's indexer; unset it.")
        return BuiltinLayers(config, because="Moonshot published no layer code for Kimi K3.1")
    folders = [folder for folder in (settings.code_dir, settings.meta_dir, weights.folder) if folder is not None]
    code = find_code(folders, trust_remote_code, required=settings.modeling == "moonshot")
    if settings.code_dir is not None and (code is None or code.folder != settings.code_dir):
        warn(f"K3_CODE_DIR={settings.code_dir} does not hold Moonshot's two pinned files, so it is not used.")
    if code is not None:
        return MoonshotLayers(config, code)
    return BuiltinLayers(config, because="Moonshot's code is not at hand")


class Template:
    """A layer without weights, which can stand for any layer of its shape."""

    def __init__(
        self, layer_class: LayerClass, config: ModelConfig, layer: int, backend: Backend, meter: Meter
    ) -> None:
        self._class = layer_class
        self._context = context = LayerContext(backend, meter)
        self.module = module = layer_class.build(context, layer)
        self._vector_owners: dict[str, tuple[nn.Module, str]] = {}
        for spec in layout.unit_specs(config, layer):
            path, _, attribute = spec.key.rpartition(".")
            if leaf := self._leaf(config, spec, path):
                module.set_submodule(path, leaf)
            owner = module.get_submodule(path)
            owner._parameters.pop(attribute, None)
            if spec.role is Role.ROUTER:
                vars(owner)[attribute] = leaves.RouterWeight(context, spec.key)
            elif spec.role is Role.VECTOR:
                self._vector_owners[spec.key] = (owner, attribute)
        self._attach_feed_forward(config, layer)
        for part in module.modules():  # where Python finds a child at once, and not through Module.__getattr__
            vars(part).update(part._modules)

    def run(
        self, layer: int, weights: LayerWeights, call: SharedCall, hidden: Tensor, blocks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """hidden [tokens, hidden] and blocks [tokens, n, hidden], before the layer and after it."""
        vectors = weights.vectors()
        for key, (owner, attribute) in self._vector_owners.items():
            vars(owner)[attribute] = vectors[key]
        vars(self.module)["layer_idx"] = layer
        self._context.weights, self._context.call = weights, call
        try:
            hidden, blocks = self._class.run(self.module, self._context, hidden[None], blocks)
        finally:
            del self._context.weights, self._context.call
        return hidden[0], blocks

    def _attach_feed_forward(self, config: ModelConfig, layer: int) -> None:
        activation = leaves.Activation(self._context, Situ(config.situ_beta, config.situ_linear_beta))
        if layer not in config.moe_layers:
            self.module.set_submodule("mlp.act_fn", activation)
            return
        block: Any = self.module.get_submodule("block_sparse_moe")
        block.shared_experts.act_fn = activation
        block.shared_experts = mixture = leaves.Mixture(self._context, block.shared_experts)
        block.moe_infer = mixture.moe_infer
        block.gate.register_forward_hook(mixture.on_routed)

    def _leaf(self, config: ModelConfig, spec: layout.TensorSpec, path: str) -> nn.Module | None:
        if path.endswith("kv_b_proj"):
            return leaves.LatentKeysAndValues(self._context, spec.key, config.nope_dim + config.value_dim)
        if path.endswith("o_norm"):
            return leaves.GatedNorm(self._context, config.norm_eps)
        if path.endswith("_conv1d"):
            return leaves.Convolution(self._context, "qkv".index(path.removesuffix("_conv1d")[-1]))
        return leaves.Linear(self._context, spec.key) if spec.role is Role.MATRIX else None
