"""Moonshot's own `KimiDecoderLayer`, from its unmodified file: finding it, checking it, choosing it and calling it.

No class or module of theirs is patched. What we change is set on instances, by `binding.py`, or goes through the
hooks that torch and transformers offer.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deltafin.checkpoint.weights import Weights
from deltafin.console import warn
from deltafin.errors import DeltafinError
from deltafin.kernels.backend import Backend
from deltafin.model import fla_shim
from deltafin.model.binding import LayerClass, LayerContext, Template, attach, outside_torch_modes
from deltafin.model.builtin import BuiltinLayers
from deltafin.settings import Settings

PINNED_SHA256 = {  # in the order of import
    "configuration_kimi_k3.py": "735eb9ebe593e17d231e08e1df7f7be9b5ee0e079f511aa201f9572077b416ae",
    "modeling_kimi_linear.py": "9e3564c70ac21854ce5a090cc946c5dc76b70d1050ef50840449181a20fff44a",
}
ATTENTION = "deltafin_latent"
Halves = tuple[Tensor, Tensor]  # two tensors that Moonshot's code joins only to hand them to us
_KDA_FLAGS = ("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "transpose_state_layout")


def choose_layer_class(weights: Weights, settings: Settings, trust_remote_code: bool) -> LayerClass:
    chosen = _choose(weights, settings, trust_remote_code)
    if isinstance(chosen, MoonshotLayers):
        chosen.execute()  # now, so that a failure comes early, and the memory plan sees what its imports take
    return chosen


def layer_class_identity(weights: Weights, settings: Settings, trust_remote_code: bool) -> str:
    """The identity of `choose_layer_class`'s choice, without running Moonshot's code, whose imports take seconds."""
    return _choose(weights, settings, trust_remote_code).identity


def _choose(weights: Weights, settings: Settings, trust_remote_code: bool) -> LayerClass:
    config = weights.config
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
    return code or BuiltinLayers(config, because="Moonshot's code is not at hand")


class MoonshotLayers:
    """The layer class in Moonshot's two files. They are read once, so that what is executed is what was hashed."""

    name = "moonshot"

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sources = {name: (folder / name).read_bytes() for name in PINNED_SHA256}
        hashes = {name: hashlib.sha256(source).hexdigest() for name, source in self.sources.items()}
        self.altered = [folder / name for name in hashes if hashes[name] != PINNED_SHA256[name]]
        self.digest = hashlib.sha256("".join(hashes.values()).encode()).hexdigest()[:16]
        self.identity = f"moonshot-{self.digest}"
        self.description = f"Moonshot's KimiDecoderLayer from {folder}" + (" (not pinned)" if self.altered else "")

    def template(self, context: LayerContext, layer: int) -> Template:
        modeling = self.execute()
        from transformers import AttentionInterface  # slow, and only this layer class needs it

        AttentionInterface.register(ATTENTION, _latent_attention)
        # A template needs no experts of its own, and the router learns their number from its weights.
        config = modeling.KimiLinearConfig(**(context.config.text_config | {"num_experts": 1}))
        config._attn_implementation = ATTENTION
        with torch.device("meta"):
            module = modeling.KimiDecoderLayer(config, layer).eval()
        return _MoonshotTemplate(module, context, layer)

    def execute(self) -> ModuleType:
        """The modeling module. Nothing is written beside the files."""
        package = f"_deltafin_kimi_{self.digest}"
        if f"{package}.modeling_kimi_linear" not in sys.modules:
            sys.modules[package] = ModuleType(package)
            with fla_shim.importable_as_fla(_kda):
                for name, source in self.sources.items():
                    self._execute(f"{package}.{name.removesuffix('.py')}", self.folder / name, source)
        return sys.modules[f"{package}.modeling_kimi_linear"]

    @staticmethod
    def _execute(name: str, path: Path, source: bytes) -> None:
        module = sys.modules[name] = ModuleType(name)
        module.__package__, module.__file__ = name.partition(".")[0], str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[name]
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            fix = 'run pip install "transformers==4.56.2" einops, or set K3_MODELING=builtin'
            raise DeltafinError(f"{path} does not load ({cause}); {fix}.") from None


def find_code(folders: Sequence[Path], trust_remote_code: bool, required: bool) -> MoonshotLayers | None:
    """The first copy that may be executed."""
    refused: Path | None = None
    for folder in folders:
        try:
            code = MoonshotLayers(folder)
        except OSError:
            continue
        if trust_remote_code or not code.altered:
            return code
        refused = refused or code.altered[0]
    if refused is not None:
        fix = "pass --trust-remote-code if you trust it"
        problem = f"{refused} does not have the pinned hash, so it is not run; {fix}."
        if required:
            raise DeltafinError(problem)
        warn(problem)
    elif required:
        raise DeltafinError(
            f"K3_MODELING=moonshot, but {' and '.join(PINNED_SHA256)} were not found; "
            "set K3_CODE_DIR to the folder that holds them."
        )
    return None


class _MoonshotTemplate(Template):
    def __init__(self, module: Any, context: LayerContext, layer: int) -> None:
        for path, part in module.named_modules():
            vars(part).update(part._modules)  # where Python finds a child at once, and not through Module.__getattr__
            if path.endswith(("layernorm", "routed_expert_norm")):
                attach(module, path, _Norm(context, part.variance_epsilon))
        super().__init__(module, context, layer)
        self._mode = FixedOrder(context.backend)
        if layer in context.config.moe_layers:
            block = module.block_sparse_moe
            overlap = _SharedExpertFirst(context, block.shared_experts)
            vars(block).update(shared_experts=overlap, moe_infer=overlap.moe_infer)
            block.gate.register_forward_hook(overlap.after_router)

    def _forward(self, hidden: Tensor, blocks: Tensor) -> tuple[Tensor, Any]:
        with self._mode:
            return self.module(hidden, block_residual=blocks, past_key_values=_Cache(self.context))


@dataclass
class _Norm:
    """In place of `KimiRMSNorm`: the same steps and the same bits, in one pass over each row."""

    context: LayerContext
    eps: float
    weight: Tensor = field(init=False)

    @outside_torch_modes
    def __call__(self, x: Tensor) -> Tensor:
        return self.context.backend.stepwise_norm(x, self.weight, self.eps)


@dataclass
class _SharedExpertFirst:
    """Makes Moonshot's MoE block work in the order of `builtin.MoeBlock`, so that the drive never waits.

    Their block calls its router, `moe_infer` and `shared_experts`, in that order, and may not be edited. So the routed
    experts start to load in a hook on the router, `moe_infer` runs the shared expert while they do, and the block's own
    call of `shared_experts` only picks up that result.
    """

    context: LayerContext
    shared_expert: nn.Module

    @outside_torch_modes
    def after_router(self, router: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Tensor]) -> None:
        self.block_input = inputs[0]
        self.context.start_loading_experts(inputs[0][0], *outputs)

    def moe_infer(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            self.context.experts.submit(x)
        self.shared_output = self.shared_expert(vars(self).pop("block_input"))
        with torch._C.DisableTorchFunction():
            return self.context.experts.collect()

    def __call__(self, block_input: Tensor) -> Tensor:
        return vars(self).pop("shared_output")


class _Cache:
    """The parts of `KimiDynamicCache` that a layer touches. The real state is the context's."""

    def __init__(self, context: LayerContext) -> None:
        self.conv_states = [None] * context.config.layers
        self.recurrent_states = [context] * context.config.layers

    def update(self, keys: Halves, values: Tensor, layer_idx: int) -> tuple[Halves, Tensor]:
        return keys, values


def _kda(**arguments: Any) -> tuple[Tensor, object]:
    """fla's recurrence. A bound layer's "state" is its context, and the backend runs it; any other goes to the shim."""
    context = arguments.get("initial_state")
    is_k3s_form = all(map(arguments.get, _KDA_FLAGS)) and arguments.get("cu_seqlens") is None
    if not (isinstance(context, LayerContext) and is_k3s_form):
        return fla_shim.kda(**arguments)  # which refuses any other form
    inputs = tuple(arguments[name] for name in ("q", "k", "v", "g", "beta"))
    return context.recur(inputs, (arguments["A_log"], arguments["dt_bias"], arguments["lower_bound"])), context


@outside_torch_modes
def _latent_attention(
    module: Any, query: Halves, key: Halves, value: Tensor, mask: None, scaling: float, **unused: object
) -> tuple[Tensor, None]:
    """Each half is [1, heads, tokens, dim]. Of the key only the rope half is real: `kv_b_proj` has kept the latent."""
    q = module.kv_b_proj.context.backend.concatenate([half[0].transpose(0, 1) for half in query], -1)
    return module.kv_b_proj.attend(q, key[1][0, 0], scaling)[None], None


class FixedOrder(TorchFunctionMode):
    """Hands the backend those torch calls whose bits depend on the number of rows, and those that torch would run on
    one thread and in fresh memory.

    The first are the reductions, and sigmoid, whose vector and scalar forms differ. Other forms of them than the
    pinned file uses go to torch.
    """

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._redirects: dict[object, Callable[..., Any]] = {
            Tensor.sigmoid: backend.sigmoid,
            Tensor.sum: self._sum,
            Tensor.softmax: self._softmax,
            torch.matmul: self._matmul,
            torch.topk: self._topk,
            Tensor.add: backend.add,
            Tensor.mul: backend.multiply,
            torch.cat: self._cat,
        }

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return self._redirects.get(func, func)(*args, **(kwargs or {}))

    def _sum(self, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        if dim != -1:
            return x.sum(dim, keepdim)
        return self._backend.row_sum(x).unsqueeze_(-1) if keepdim else self._backend.row_sum(x)

    def _softmax(self, x: Tensor, dim: int) -> Tensor:
        return self._backend.softmax(x) if dim == -1 else x.softmax(dim)

    def _matmul(self, a: Tensor, b: Any) -> Tensor:
        return self._backend.weigh_stack(a.squeeze(1), b.parts).unsqueeze_(1) if isinstance(b, _Stack) else a @ b

    def _topk(self, x: Tensor, k: int, dim: int = -1, sorted: bool = True) -> Any:
        if dim != -1:
            return x.topk(k, dim)
        places = self._backend.top(x, k)
        return x.gather(-1, places), places

    def _cat(self, tensors: Sequence[Any], dim: int = 0) -> "Tensor | _Stack | Halves":
        """Along the last dimension come an MLP's gate and up, and MLA's queries and keys. AttnRes joins along 1."""
        if len(tensors) != 2 or dim not in (-1, 1):
            return torch.cat(list(tensors), dim)
        first, second = tensors
        if dim == -1:
            return first, second
        return _Stack(self._backend, (*first, second) if isinstance(first, _Stack) else (first, second))


class _Stack:
    """AttnRes's vectors [tokens, n, hidden], in parts that are never joined, and what Moonshot's code does to them.

    They are up to nine times as large as the hidden states, and that code makes three more tensors of their size. So
    its products are only noted, and the backend makes them a row at a time when their sums are asked for.
    """

    dtype = torch.float32

    def __init__(self, backend: Backend, parts: tuple[Tensor, ...], factors: tuple[Any, ...] = ()) -> None:
        self._backend, self.parts, self._factors = backend, parts, factors

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.parts)

    def float(self) -> "_Stack":
        return self

    def pow(self, exponent: int) -> "_Stack":
        assert exponent == 2 and not self._factors
        return self * self

    def __mul__(self, factor: "Tensor | _Stack") -> "_Stack":
        return _Stack(self._backend, self.parts, (*self._factors, factor))

    @outside_torch_modes
    def sum(self, dim: int) -> Tensor:
        assert dim == -1
        by_vector, by_column = self._factors
        return self._backend.product_sums(self.parts, (by_vector, by_column))

    @outside_torch_modes
    def mean(self, dim: int, keepdim: bool) -> Tensor:
        (factor,) = self._factors
        assert dim == -1 and keepdim and factor.parts is self.parts
        return self._backend.product_sums(self.parts, None).div_(self.parts[0].shape[2]).unsqueeze_(-1)

    @classmethod
    def __torch_function__(cls, *call: object) -> object:
        """Having this method makes torch accept the object as a tensor, and hand the call to `FixedOrder`."""
        return NotImplemented
