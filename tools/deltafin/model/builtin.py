"""Our own decoder layer, for when Moonshot's file is not at hand, and for K3.1, which has none.

It has the child names and the call shape of `KimiDecoderLayer`, so one binding serves both. The binding attaches each
matrix, filter and vector under its name in the checkpoint. Activations are [1, tokens, width].
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from deltafin.checkpoint.config import MLA_NORM_EPS, ModelConfig
from deltafin.model.binding import LayerContext, Template
from deltafin.model.sparse import KEY_NORM_EPS, Index


class _LayerPart:
    def __init__(self, context: LayerContext) -> None:
        self.context, self.config, self.backend = context, context.config, context.backend

    if TYPE_CHECKING:  # what the binding attaches

        def __getattr__(self, name: str) -> Any: ...


class Norm(_LayerPart):
    def __init__(self, context: LayerContext, eps: float) -> None:
        super().__init__(context)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)


class Mlp(_LayerPart):
    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn((self.gate_proj(x), self.up_proj(x))))


class DeltaAttention(_LayerPart):
    def __call__(self, x: Tensor) -> Tensor:
        by_head = (1, x.shape[1], self.config.kda_heads, self.config.kda_dim)
        q = self.q_conv1d(self.q_proj(x))[0].view(by_head)
        k = self.k_conv1d(self.k_proj(x))[0].view(by_head)
        v = self.v_conv1d(self.v_proj(x))[0].view(by_head)
        decay = self.f_b_proj(self.f_a_proj(x)).view(by_head)
        gate = self.A_log, self.dt_bias, self.config.gate_lower_bound
        out = self.context.recur((q, k, v, decay, self.b_proj(x)), gate)
        return self.o_proj(self.o_norm(out, self.g_proj(x).view(by_head)).flatten(2))


class SparseIndexer(_LayerPart):
    def __call__(self, x: Tensor, low_rank_q: Tensor) -> Index:
        """The scores lack their constant factor, which changes no ranking. The keys' norm is a LayerNorm."""
        backend, sizes = self.backend, self.config.indexer
        assert sizes is not None
        queries, keys = self.wq_b(low_rank_q)[0].view(-1, sizes.heads, sizes.dim), self.wk(x)[0]
        centred = keys - backend.row_sum(keys)[:, None] / sizes.dim
        keys = backend.rms_norm(centred, self.k_norm.weight, KEY_NORM_EPS) + self.k_norm.bias
        return Index(queries, self.weights_proj(x)[0], keys, sizes.topk)


class LatentAttention(_LayerPart):
    def __init__(self, context: LayerContext, layer: int) -> None:
        super().__init__(context)
        self.indexer = SparseIndexer(context) if self.config.is_indexed(layer) else None
        self.q_a_layernorm = Norm(context, MLA_NORM_EPS)
        self.kv_a_layernorm = Norm(context, MLA_NORM_EPS)

    def __call__(self, x: Tensor) -> Tensor:
        c, backend = self.config, self.backend
        low_rank_q = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(low_rank_q).view(x.shape[1], c.mla_heads, -1)
        latent, rope = self.kv_a_proj_with_mqa(x).split([c.kv_rank, c.rope_dim], dim=-1)  # K3 rotates nothing
        self.kv_b_proj(self.kv_a_layernorm(latent))
        index = None if self.indexer is None else self.indexer(x, low_rank_q)
        out = self.kv_b_proj.attend(q, rope[0], (c.nope_dim + c.rope_dim) ** -0.5, index)
        return self.o_proj(backend.multiply(out.reshape(1, x.shape[1], -1), backend.sigmoid(self.g_proj(x))))


class Router(_LayerPart):
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The bias only chooses. The weights are the unbiased scores, normalised."""
        backend, count = self.backend, self.config.experts_per_token
        scores = backend.sigmoid(self.weight.multiply(x[0]))
        chosen = backend.top(backend.add(scores, self.e_score_correction_bias), count)
        shares = scores.gather(1, chosen)
        if count > 1:
            shares = shares / (backend.row_sum(shares)[:, None] + 1e-20)
        return chosen, shares * self.config.routed_scale


class MoeBlock(_LayerPart):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        self.gate = Router(context)
        self.routed_expert_norm = Norm(context, self.config.norm_eps)
        self.shared_experts = Mlp(context)

    def __call__(self, x: Tensor) -> Tensor:
        context = self.context
        context.start_loading_experts(x[0], *self.gate(x))
        context.experts.submit(self.routed_expert_down_proj(x[0]))
        shared = self.shared_experts(x)  # while the routed experts load
        routed = self.routed_expert_up_proj(self.routed_expert_norm(context.experts.collect()))
        return self.backend.add(routed[None], shared)


class DecoderLayer(_LayerPart):
    def __init__(self, context: LayerContext, layer_idx: int) -> None:
        super().__init__(context)
        config, self.layer_idx = self.config, layer_idx
        self.input_layernorm = Norm(context, config.norm_eps)
        is_mla = layer_idx in config.mla_layers
        self.self_attn = LatentAttention(context, layer_idx) if is_mla else DeltaAttention(context)
        self.post_attention_layernorm = Norm(context, config.norm_eps)
        self.ffn_name = "block_sparse_moe" if layer_idx in config.moe_layers else "mlp"
        setattr(self, self.ffn_name, MoeBlock(context) if layer_idx in config.moe_layers else Mlp(context))

    def __call__(self, hidden_states: Tensor, block_residual: Tensor) -> tuple[Tensor, Tensor | list[Tensor]]:
        """`hidden_states` is the sum within the current AttnRes block, `block_residual` the finished blocks."""
        backend, blocks, x = self.backend, [block_residual], hidden_states
        if block_residual.shape[1]:  # each step replaces x, so that the one before is freed
            x = self._mix(blocks, x, self.self_attention_res_norm, self.self_attention_res_proj)
        x = self.input_layernorm(x)
        x = self.self_attn(x)
        if starts_block := self.layer_idx % self.config.res_block_size == 0:
            blocks, hidden_states = [block_residual, hidden_states.transpose(0, 1)], x
        else:
            hidden_states = backend.add(hidden_states, x)
        x = self.post_attention_layernorm(self._mix(blocks, hidden_states, self.mlp_res_norm, self.mlp_res_proj))
        return backend.add(hidden_states, getattr(self, self.ffn_name)(x)), blocks if starts_block else block_residual

    def _mix(self, blocks: list[Tensor], current: Tensor, norm: Any, proj: Any) -> Tensor:
        stack = [*blocks, current.transpose(0, 1)]
        return self.backend.mix(stack, norm.weight * proj.weight[0], self.config.norm_eps)[None]


class BuiltinLayers:
    name = "builtin"

    def __init__(self, config: ModelConfig, because: str | None = None) -> None:
        self.description = "Deltafin's built-in layer" + (f", because {because}" if because else "")
        self.identity = "builtin" if config.indexer is None else "builtin, indexed"

    def template(self, context: LayerContext, layer: int) -> Template:
        return Template(DecoderLayer(context, layer), context, layer)
