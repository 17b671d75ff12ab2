"""What the sections share: settings that keep to the scratch folder, and the slice.

The slice is a random model of K3's full width but few layers and experts. It is installed as a user would install
a download, by adopting and converting it, so every read is checked. The user's own install is never touched.
"""

import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from deltafin import host
from deltafin.bench import disk
from deltafin.bench.findings import Unmeasurable
from deltafin.bench.sizes import Sizes
from deltafin.checkpoint import layout, synthetic
from deltafin.checkpoint.config import ModelConfig
from deltafin.console import memory_size, say, size
from deltafin.install.adopt import adopt
from deltafin.install.convert import Conversion, convert
from deltafin.kernels.select import find_gpu
from deltafin.model.moonshot import find_code
from deltafin.settings import Settings
from deltafin.spines import SpineKind
from deltafin.storage import plan


class Workbench:
    def __init__(self, settings: Settings, sizes: Sizes, folder: Path) -> None:
        self.sizes = sizes
        self.folder = folder
        self.config = slice_config(sizes)
        places = [place for place in (settings.code_dir, settings.meta_dir) if place is not None]
        code = find_code(places, trust_remote_code=False, required=settings.modeling == "moonshot")
        at_hand = ["builtin"] if code is None else ["builtin", "moonshot"]
        self.layer_classes = at_hand if settings.modeling == "auto" else [settings.modeling]
        self.settings = replace(
            settings,
            root=folder / "slice" / "root",
            code_dir=code.folder if code else None,
            spine=spine_of(settings),
            expert_dirs=(),
            spine_dir=None,
        )
        self._random = np.random.default_rng(0)

    @cached_property
    def conversion(self) -> Conversion:
        """Installs the slice, at first use."""
        model = self.folder / "slice" / "model"
        say(f"Generating the slice ({size(model_bytes(self.config, 'bf16'))}) in {self.folder}.")
        synthetic.write_checkpoint(model, synthetic.k3_config(**self.sizes.slice))
        adopt(self.settings, model)
        disk.evict(model)
        done = convert(self.settings)
        disk.evict(self.settings.root)
        return done

    @cached_property
    def gpu_figures(self) -> dict[str, Any]:
        """Empty when the engine runs on the CPU."""
        if find_gpu(self.settings.device) is None:
            return {}
        from deltafin.bench import gpu

        figures = gpu.measure(self.settings)
        return {} if "skipped" in figures else figures

    def installed(self, **changes: Any) -> Settings:
        """Settings under which the slice is the install."""
        _ = self.conversion
        return replace(self.settings, **changes)

    def remove_slice(self) -> None:
        if vars(self).pop("conversion", None):
            shutil.rmtree(self.folder / "slice")

    def require_whole(self, chosen: plan.MemoryPlan) -> None:
        """A figure for "in RAM" must not come from an engine that reads from the drive."""
        experts = self.config.experts * len(self.config.moe_layers)
        if chosen.streamed_bytes or chosen.host_units or chosen.cache_slots < experts:
            raise Unmeasurable(f"the engine's budget of {memory_size(chosen.budget_bytes)} does not hold the slice")

    def prompt(self, tokens: int) -> list[int]:
        """Random ids, new each time, so that no saved state can serve them."""
        return self._random.integers(self.config.vocab_size, size=tokens).tolist()


def slice_config(sizes: Sizes) -> ModelConfig:
    return ModelConfig.parse(synthetic.k3_config(**sizes.slice))


def spine_of(settings: Settings) -> SpineKind:
    return settings.named_spine or SpineKind.INT8


def model_bytes(config: ModelConfig, spine: str, experts_per_layer: int | None = None) -> int:
    """The matrices of the spine and the head, and so many experts of each layer (by default all)."""
    experts = len(config.moe_layers) * (config.experts if experts_per_layer is None else experts_per_layer)
    return sum(plan.Sizes(config, SpineKind(spine)).units) + experts * layout.expert_bytes(config)


def token_bytes(config: ModelConfig, spine: str) -> int:
    """What one decoded token multiplies by."""
    return model_bytes(config, spine, config.experts_per_token)


def require_memory(weight_bytes: int) -> None:
    needed = weight_bytes + plan.paging_margin_bytes()
    if (available := host.available_memory_bytes()) < needed:
        raise Unmeasurable(f"it needs {memory_size(needed)} of memory, and {memory_size(available)} is available")
