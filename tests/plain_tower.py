"""The vision tower in plain fp64 PyTorch, written from its definition and sharing no code with the product's."""

import torch
from torch.nn import functional as F


def features(config, weights, patches, rows, columns):
    """`weights` maps the checkpoint's names to arrays, and `patches` is [rows * columns, 3 * patch * patch]."""

    def w(name, prefix="vision_tower."):
        return torch.from_numpy(weights[f"{prefix}{name}.weight"].astype("float64"))

    def rms(x, weight, eps=2**-23):
        return F.rms_norm(x, weight.shape, weight, eps)

    table = F.interpolate(w("patch_embed.pos_emb").permute(2, 0, 1)[None], (rows, columns), mode="bilinear")
    x = torch.from_numpy(patches).double() @ w("patch_embed.proj").flatten(1).T + table[0].flatten(1).T
    frequencies = 10000 ** (-torch.arange(0, config.head_dim, 4).double() / config.head_dim)
    places = torch.tensor([(column, row) for row in range(rows) for column in range(columns)])
    turns = torch.exp(1j * (places[:, None, :] * frequencies[:, None]).flatten(1))

    def rope(heads):
        return torch.view_as_real(torch.view_as_complex(heads.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)

    for block in (f"encoder.blocks.{n}." for n in range(config.layers)):
        qkv = rms(x, w(block + "norm0")) @ w(block + "wqkv").T
        q, k, v = qkv.unflatten(1, (3, config.heads, -1)).permute(1, 2, 0, 3)
        mixed = (rope(q) @ rope(k).mT / config.head_dim**0.5).softmax(-1) @ v
        x = x + mixed.transpose(0, 1).flatten(1) @ w(block + "wo").T
        hidden = F.gelu(rms(x, w(block + "norm1")) @ w(block + "mlp.fc0").T, approximate="tanh")
        x = x + hidden @ w(block + "mlp.fc1").T
    grid, side = rms(x, w("encoder.final_layernorm")).view(rows, columns, -1), config.merge
    squares = torch.cat([grid[i::side, j::side] for i in range(side) for j in range(side)], -1).flatten(0, 1)
    projected = F.gelu(squares @ w("proj.0", "mm_projector.").T) @ w("proj.2", "mm_projector.").T
    return rms(projected, w("post_norm", "mm_projector."), config.projector_eps)
