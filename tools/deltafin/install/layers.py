"""Lists of layers as users write them: `7`, `1-40`, `1-4,9`."""

import re
from collections.abc import Collection

from deltafin.checkpoint.config import ModelConfig
from deltafin.errors import DeltafinError


def parse_layers(text: str) -> frozenset[int]:
    layers: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:[-\u2013]\s*([0-9]{1,4})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise DeltafinError(f"{text!r:.60} is not a list of layers; write it as 7, 1-40 or 1-4,9.")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return frozenset(layers)


def choose_layers(config: ModelConfig, layers: Collection[int] | None) -> list[int]:
    """None means all that have experts."""
    if strays := sorted(set(layers or ()) - set(config.moe_layers)):
        raise DeltafinError(
            f"Layer {strays[0]} has no experts; choose layers from {config.dense_layers} to {config.layers - 1}."
        )
    return list(config.moe_layers) if layers is None else sorted(layers)
