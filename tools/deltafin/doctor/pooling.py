"""How a pool would divide a pass's experts, and how long the head would wait for them.

A layer is as slow as its slowest machine, so averages will not do. Experts are drawn at random for some layers, and are
dealt by the pool's own dealer, with the rates that the machines reported.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from deltafin.checkpoint.config import ModelConfig
from deltafin.pool.dealing import Dealer, Holder
from deltafin.pool.rates import NO_LINK, LinkSpeed, Rates

DRAWS = 1024  # experts, over all the sampled layers


class Member(NamedTuple):
    """The head or a worker."""

    held: np.ndarray  # bool [layers, experts]
    cache_experts: int
    rates: Rates
    link: LinkSpeed = NO_LINK


@dataclass(frozen=True, eq=False)
class Pool:
    own: np.ndarray  # the head's experts, with those that it would download
    workers: tuple[Member, ...]

    def over(self, bytes_per_s: float) -> "Pool":
        """The same machines on links of another rate."""
        links = (LinkSpeed(worker.link.round_trip_s, bytes_per_s) for worker in self.workers)
        return replace(self, workers=tuple(w._replace(link=link) for w, link in zip(self.workers, links, strict=True)))


class Division(NamedTuple):
    run_share: float  # of the pass's experts: those that the head multiplies by
    read_share: float  # those that it also reads
    seconds: float  # over all layers, until the slowest machine has delivered


def divide(
    config: ModelConfig, members: list[Member], tokens: int, touched: float, hit_rate: Callable[[float], float]
) -> Division:
    """`members` start with the head. `hit_rate` is that of a cache which has room for such a share of its experts."""
    random, row_bytes = np.random.default_rng(0), 4 * config.expert_latent
    hit_rates = [hit_rate(member.cache_experts / max(1, int(member.held.sum()))) for member in members]
    layers = [int(layer) for layer in np.resize(config.moe_layers, math.ceil(DRAWS / touched))]
    rows = max(1, round(tokens * config.experts_per_token / touched))
    run = read = drawn = seconds = 0.0
    for turn, layer in enumerate(layers):
        count = min(config.experts_in(layer), round(touched * (turn + 1)) - round(touched * turn))
        experts = random.choice(config.experts_in(layer), count, replace=False)
        holders = {
            n: Holder(m.held[layer], set(experts[random.random(count) < hit_rates[n]].tolist()), m.rates, m.link)
            for n, m in enumerate(members)
        }
        dealt = Dealer[int](row_bytes).deal(dict.fromkeys(experts.tolist(), rows), holders)
        own = [expert for expert, holder in dealt.items() if holder == 0]
        drawn, run, read = drawn + count, run + len(own), read + sum(e not in holders[0].cached for e in own)
        seconds += _layer_seconds(list(holders.values()), tokens * row_bytes)
    return Division(run / drawn, read / drawn, seconds * len(config.moe_layers) / len(layers))


def _layer_seconds(holders: list[Holder], input_bytes: int) -> float:
    """A worker gets each token that it serves, and sends a row back for each choice. All share the head's one port."""
    head, *workers = holders
    waits, wire_bytes = [head.reading_s, head.running_s], 0.0
    for worker in (worker for worker in workers if worker.running_s):
        rate = worker.link.bytes_per_s
        inputs_s = min(input_bytes / rate, worker.sending_s)
        wire_bytes += (inputs_s + worker.sending_s) * rate
        own_s = max(worker.reading_s, inputs_s + max(worker.running_s, worker.sending_s))
        waits.append(own_s + worker.link.round_trip_s)
    return max(*waits, wire_bytes / max((worker.link.bytes_per_s for worker in workers), default=math.inf))
