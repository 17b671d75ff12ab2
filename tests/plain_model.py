"""K3's forward pass written out plainly in fp64, sharing no code with the engine: an oracle for any dimensions."""

import json

import torch
from safetensors.torch import load_file

CODES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def load_tensors(folder):
    """Every text tensor in fp64, with the experts decoded, by its name below `language_model.`."""
    raw = {k: v for shard in sorted(folder.glob("*.safetensors")) for k, v in load_file(shard).items()}
    tensors = {}
    for name, value in raw.items():
        if name.endswith("_packed"):
            codes = torch.stack([value & 15, value >> 4], -1).flatten(1).long()
            scales = torch.exp2(raw[name.replace("_packed", "_scale")].double() - 127).repeat_interleave(32, 1)
            tensors[name.removesuffix("_packed")] = CODES[codes] * scales
        elif not name.endswith("_scale"):
            tensors[name] = value.double()
    return {k.removeprefix("language_model."): v for k, v in tensors.items() if k.startswith("language_model.")}


class PlainModel:
    def __init__(self, folder):
        self.c = json.loads((folder / "config.json").read_text())["text_config"]
        self.t = load_tensors(folder)

    def logits(self, ids):
        h, blocks = self.t["model.embed_tokens.weight"][ids], []
        for i in range(self.c["num_hidden_layers"]):
            p = f"model.layers.{i}."
            x = self.rms(self.mix([*blocks, h], p + "self_attention_res"), p + "input_layernorm")
            if i % self.c["attn_res_block_size"] == 0:
                blocks, h = [*blocks, h], 0
            is_kda = i + 1 in self.c["linear_attn_config"]["kda_layers"]
            h = h + (self.kda if is_kda else self.mla)(x, p + "self_attn.")
            x = self.rms(self.mix([*blocks, h], p + "mlp_res"), p + "post_attention_layernorm")
            dense = i < self.c["first_k_dense_replace"]
            h = h + (self.mlp(x, p + "mlp.") if dense else self.moe(x, p + "block_sparse_moe."))
        return self.mul(self.rms(self.mix([*blocks, h], "model.output_attn_res"), "model.norm"), "lm_head").numpy()

    def mul(self, x, name):
        return x @ self.t[name + ".weight"].T

    def rms(self, x, name, eps=None):
        return self.t[name + ".weight"] * x / (x.square().mean(-1, True) + (eps or self.c["rms_norm_eps"])).sqrt()

    def mix(self, vectors, stem):
        v = torch.stack(vectors)
        return (self.mul(self.rms(v, stem + "_norm"), stem + "_proj").softmax(0) * v).sum(0)

    def mlp(self, x, p, names=("gate_proj", "up_proj", "down_proj")):
        g, u = self.mul(x, p + names[0]), self.mul(x, p + names[1])
        a, b = self.c["activation_situ_beta"], self.c["activation_situ_linear_beta"]
        return self.mul(a * (g / a).tanh() * g.sigmoid() * b * (u / b).tanh(), p + names[2])

    def moe(self, x, p):
        scores = self.mul(x, p + "gate").sigmoid()
        chosen = (scores + self.t[p + "gate.e_score_correction_bias"]).topk(self.c["num_experts_per_token"]).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares = shares / shares.sum(1, True) * self.c["routed_scaling_factor"]
        z = self.mul(x, p + "routed_expert_down_proj")
        y = sum(shares[:, [e]] * self.mlp(z, f"{p}experts.{e}.", ("w1", "w3", "w2")) for e in range(scores.shape[1]))
        routed = self.mul(self.rms(y, p + "routed_expert_norm"), p + "routed_expert_up_proj")
        return routed + self.mlp(x, p + "shared_experts.")

    def kda(self, x, p):
        c = self.c["linear_attn_config"]
        heads, dim, n = c["num_heads"], c["head_dim"], len(x)

        def filtered(name):
            w = self.t[f"{p}{name}_conv1d.weight"]
            z = torch.nn.functional.pad(self.mul(x, f"{p}{name}_proj").T, (w.shape[-1] - 1, 0))
            return torch.nn.functional.silu(torch.conv1d(z, w, groups=len(w))).T.reshape(n, heads, dim)

        q, k, v = map(filtered, "qkv")
        q, k = (y / (y.square().sum(-1, True) + 1e-6).sqrt() for y in (q, k))
        g = (self.mul(self.mul(x, p + "f_a_proj"), p + "f_b_proj") + self.t[p + "dt_bias"]).view(n, heads, dim)
        alpha = (c["gate_lower_bound"] * (self.t[p + "A_log"][:heads, None].exp() * g).sigmoid()).exp()
        beta, s, out = self.mul(x, p + "b_proj").sigmoid(), x.new_zeros(heads, dim, dim), []
        for t in range(n):
            s = s * alpha[t, :, None]
            s = s + beta[t, :, None, None] * (v[t, :, :, None] - s @ k[t, :, :, None]) * k[t, :, None]
            out.append((s @ q[t, :, :, None])[..., 0] / dim**0.5)
        gated = self.rms(torch.stack(out), p + "o_norm").flatten(1) * self.mul(x, p + "g_proj").sigmoid()
        return self.mul(gated, p + "o_proj")

    def mla(self, x, p):
        heads, nope, rank, n = self.c["num_attention_heads"], self.c["qk_nope_head_dim"], self.c["kv_lora_rank"], len(x)
        q = self.mul(self.rms(self.mul(x, p + "q_a_proj"), p + "q_a_layernorm", 1e-6), p + "q_b_proj").view(
            n, heads, -1
        )
        both = self.mul(x, p + "kv_a_proj_with_mqa")
        kv = self.mul(self.rms(both[:, :rank], p + "kv_a_layernorm", 1e-6), p + "kv_b_proj").view(n, heads, -1)
        k = torch.cat([kv[..., :nope], both[:, None, rank:].expand(n, heads, -1)], -1)
        scores = torch.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5 + torch.full((n, n), -torch.inf).triu(1)
        if p + "indexer.wk.weight" in self.t:
            scores = scores + self.selection(x, p)
        out = torch.einsum("hts,shd->thd", scores.softmax(-1), kv[..., nope:]).flatten(1)
        return self.mul(out * self.mul(x, p + "g_proj").sigmoid(), p + "o_proj")

    def selection(self, x, p):
        """K3.1's indexer, as a mask: 0 where position t attends to position s, and minus infinity elsewhere."""
        c, i = self.c["dsa_config"], p + "indexer."
        heads, dim = c["index_num_heads"], c["index_head_dim"]
        norm = self.t[i + "k_norm.weight"], self.t[i + "k_norm.bias"]
        keys = torch.nn.functional.layer_norm(self.mul(x, i + "wk"), (dim,), *norm, eps=1e-5)
        low_rank = self.rms(self.mul(x, p + "q_a_proj"), p + "q_a_layernorm", 1e-6)
        queries, weights = self.mul(low_rank, i + "wq_b").view(-1, heads, dim), self.mul(x, i + "weights_proj")
        mask = torch.full((len(x), len(x)), -torch.inf, dtype=torch.float64)
        for t in range(len(x)):
            scores = [float(weights[t] @ (queries[t] @ keys[s]).relu()) / (heads * dim) ** 0.5 for s in range(t + 1)]
            mask[t, sorted(range(t + 1), key=lambda s, scores=scores: (-scores[s], s))[: c["index_topk"]]] = 0
        return mask
