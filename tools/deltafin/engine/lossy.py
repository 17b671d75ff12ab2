"""The choices that give up some of the model's accuracy for speed."""

from deltafin.checkpoint.weights import Weights
from deltafin.settings import Settings


def lossy_choices(weights: Weights, settings: Settings) -> list[str]:
    """In words, for start-up. Empty if the model runs as released."""
    released, routed = weights.config.experts_per_token, weights.config.routed_to(settings.experts).experts_per_token
    choices = {
        f"the {weights.spine} spine": weights.spine.is_lossy,
        f"{routed} of {released} experts a token (K3_EXPERTS)": routed < released,
        "approximate arithmetic (K3_APPROX)": settings.approx,
    }
    return [words for words, is_made in choices.items() if is_made]


def routing_identity(weights: Weights, settings: Settings) -> tuple[int, ...]:
    """What K3_EXPERTS adds to an identity: nothing, unless it changes the model."""
    routed = weights.config.routed_to(settings.experts).experts_per_token
    return (routed,) if routed < weights.config.experts_per_token else ()
