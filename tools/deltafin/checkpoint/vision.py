"""What a checkpoint says of pictures: the tower's sizes, the preprocessor's settings, and the tower's tensors.

Nothing here is read for text, so a checkpoint whose tower is missing or of another kind still answers.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin.checkpoint.config import REFETCH, Keys
from deltafin.checkpoint.layout import Role, TensorSpec
from deltafin.errors import DeltafinError
from deltafin.files import read_json_object

PREPROCESSOR_NAME = "preprocessor_config.json"
PREFIXES = TOWER_PREFIX, PROJECTOR_PREFIX = "vision_tower.", "mm_projector."
# Moonshot's code leaves it to torch.nn.RMSNorm, which takes fp32's. Some other engines take 2**-7, PyTorch's older
# choice for bf16. Which one K3 was trained with has not been published.
TOWER_NORM_EPS = 2.0**-23
ROPE_BASE = 10000
CHANNELS = 3

# Where a config could describe another tower, the values that K3 has. The first must be present, since Kimi K2.5's
# tower differs in them.
STATED = {
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
}
_DEFAULTS = {
    "activation_func": "gelu_pytorch_tanh",
    "projector_hidden_act": "gelu",
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "pos_emb_type": "divided_fixed",
}


@dataclass(frozen=True)
class TowerConfig:
    patch: int  # pixels along a patch's side
    width: int
    layers: int
    heads: int
    head_dim: int
    mlp_width: int
    table_rows: int  # of the position table, which is resampled to each picture's grid
    table_columns: int
    merge: int  # patches along a token's side
    out_width: int  # the language model's hidden size
    projector_eps: float
    placeholder_id: int  # the token whose rows the features replace

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch**2

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def merged_width(self) -> int:
        return self.merge**2 * self.width

    @classmethod
    def load(cls, folder: Path) -> "TowerConfig | None":
        return cls.parse(read_json_object(folder / "config.json", REFETCH), str(folder / "config.json"))

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str = "config.json") -> "TowerConfig | None":
        """The tower in a whole config.json, or None if it describes none."""
        outer = Keys(document, origin)
        if outer.get("vision_config") is None:
            return None
        keys, text = outer.section("vision_config"), outer.section("text_config")
        keys.require_values(STATED)
        keys.require_values(_DEFAULTS, may_be_absent=True)
        keys.ignore("init_pos_emb_time")  # a picture is one frame, and gets no time embedding
        width, heads = keys.count("vt_hidden_size"), keys.count("vt_num_attention_heads", most=1024)
        attention_width = keys.count("qkv_hidden_size")
        keys.require("qkv_hidden_size", attention_width % (4 * heads) == 0, f"a multiple of {4 * heads}")
        merge = keys.counts("merge_kernel_size")
        keys.require("merge_kernel_size", len(merge) == 2 and 1 <= merge[0] == merge[1] <= 16, "two equal sizes")
        keys.require_values({"mm_hidden_size": width, "text_hidden_size": text.count("hidden_size")})
        config = cls(
            patch=keys.count("patch_size", most=256),
            width=width,
            layers=keys.count("vt_num_hidden_layers", most=1024),
            heads=heads,
            head_dim=attention_width // heads,
            mlp_width=keys.count("vt_intermediate_size"),
            table_rows=keys.count("init_pos_emb_height", most=1024),
            table_columns=keys.count("init_pos_emb_width", most=1024),
            merge=merge[0],
            out_width=text.count("hidden_size"),
            projector_eps=keys.number("projector_ln_eps", absent=1e-5),
            placeholder_id=outer.count("media_placeholder_token_id", least=0, most=text.count("vocab_size") - 1),
        )
        keys.refuse_unknown()
        return config


@dataclass(frozen=True)
class Chessboard:
    """What shows through a transparent picture."""

    square: int  # pixels
    first: int  # the grey level at the top left
    second: int


@dataclass(frozen=True)
class Preprocessor:
    patch: int
    merge: int
    most_patches: int  # Moonshot's limits, which rounding may pass a little
    most_patches_a_side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    board: Chessboard

    @property
    def token_side(self) -> int:
        """Pixels along a token's side."""
        return self.patch * self.merge

    def check_fits(self, tower: TowerConfig) -> None:
        if (self.patch, self.merge) != (tower.patch, tower.merge):
            raise DeltafinError(
                f"{PREPROCESSOR_NAME} and config.json disagree on patch_size or merge_kernel_size; "
                "use the two files of one checkpoint."
            )

    @classmethod
    def load(cls, folder: Path) -> "Preprocessor":
        return cls.parse(read_json_object(folder / PREPROCESSOR_NAME, REFETCH), str(folder / PREPROCESSOR_NAME))

    @classmethod
    def parse(cls, document: dict[str, Any], origin: str = PREPROCESSOR_NAME) -> "Preprocessor":
        keys = Keys(document, origin).section("media_proc_cfg")
        keys.require_values({"fixed_output_tokens": None, "transparent_bg_fill_stage": "after_resize"})
        keys.ignore("config_type", "in_patch_limit_each_frame", "in_patch_limit_video", "max_num_frames_each_video")
        keys.ignore("sample_fps", "temporal_merge_kernel_size", "timestamp_mode")  # like those three, only for video
        preprocessor = cls(
            patch=keys.count("patch_size", most=256),
            merge=keys.count("merge_kernel_size", most=16),
            most_patches=keys.count("in_patch_limit"),
            most_patches_a_side=keys.count("patch_limit_on_one_side", most=4096),
            mean=_read_channels(keys, "image_mean", least=0),
            deviation=_read_channels(keys, "image_std", least=0.001),
            board=_read_board(keys.section("transparent_bg_config")),
        )
        keys.refuse_unknown()
        return preprocessor


def _read_channels(keys: Keys, key: str, least: float) -> tuple[float, ...]:
    values = keys.get(key)
    holds = isinstance(values, list) and len(values) == CHANNELS
    holds = holds and all(type(value) in (int, float) and least <= value <= 1 for value in values)
    keys.require(key, holds, f"{CHANNELS} numbers from {least} to 1")
    return tuple(map(float, values))


def _read_board(keys: Keys) -> Chessboard:
    keys.require_values({"pattern": "chessboard"})
    white, grey = (keys.count(f"chessboard_{name}_value", least=0, most=255) for name in ("white", "gray"))
    levels = (white, grey) if keys.get("chessboard_square_on_top_left", True) else (grey, white)
    return Chessboard(keys.count("chessboard_square_size"), *levels)


def tower_specs(config: TowerConfig) -> list[TensorSpec]:
    """The tensors of the tower and then of the projector, in the order of their use."""
    width, merged = config.width, config.merged_width
    block = {
        "norm0": (width,),
        "wqkv": (3 * config.attention_width, width),
        "wo": (width, config.attention_width),
        "norm1": (width,),
        "mlp.fc0": (config.mlp_width, width),
        "mlp.fc1": (width, config.mlp_width),
    }
    tower = {
        "patch_embed.proj": (width, CHANNELS, config.patch, config.patch),
        "patch_embed.pos_emb": (config.table_rows, config.table_columns, width),
        **{f"encoder.blocks.{n}.{module}": shape for n in range(config.layers) for module, shape in block.items()},
        "encoder.final_layernorm": (width,),
    }
    projector = {"proj.0": (merged, merged), "proj.2": (config.out_width, merged), "post_norm": (config.out_width,)}
    return [
        TensorSpec(prefix, f"{module}.weight", shape, Role.VISION)
        for prefix, modules in ((TOWER_PREFIX, tower), (PROJECTOR_PREFIX, projector))
        for module, shape in modules.items()
    ]
