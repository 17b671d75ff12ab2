"""Which experts a machine has on its drives."""

import numpy as np

from deltafin.checkpoint.weights import Weights


def held_by(weights: Weights) -> np.ndarray:
    """bool [layers, experts]"""
    config = weights.config
    held = np.zeros((config.layers, config.experts), bool)
    for layer in config.moe_layers:
        held[layer, list(weights.held_experts(layer))] = True
    return held
