"""A head's call on a worker: what the worker has, whether the two may work together, and how fast their link is."""

import contextlib
import platform
import secrets
import time
from dataclasses import dataclass, replace

import numpy as np

from deltafin.checkpoint.weights import Fingerprint, Weights
from deltafin.errors import DeltafinError
from deltafin.pool import messages, timing
from deltafin.pool.greeting import Channel, Refused, greet
from deltafin.pool.link import HEAD, Link
from deltafin.pool.messages import Busy, Echo, Hello, Probe, Welcome
from deltafin.pool.rates import NO_LINK, LinkSpeed, Rates
from deltafin.pool.sealing import LinkLost, stretch
from deltafin.settings import Address, Settings, command_line

PINGS = 5
SURVEY_S = 0.5  # of measuring the link's rate


class Occupied(DeltafinError):
    """The worker serves another head."""


@dataclass(frozen=True)
class Survey:
    address: Address
    device: str
    arithmetic: str
    weights: Fingerprint
    held: np.ndarray  # bool [layers, experts]
    cache_experts: int  # how many its memory has room for
    rates: Rates
    link: LinkSpeed = NO_LINK

    def mismatch(self, weights: Weights, arithmetic: str | None = None) -> str | None:
        """The sentence on why a head with these weights, and this arithmetic, cannot use the worker."""
        config = weights.config
        if not self.weights.matches(weights.fingerprint) or self.held.shape != (config.layers, config.experts):
            return (
                f"The worker at {self.address} has other weights than this machine; "
                "install the same checkpoint on both, or take it out of K3_WORKERS."
            )
        if arithmetic in (None, self.arithmetic):
            return None
        return (
            f"The worker at {self.address} has another arithmetic ({self.arithmetic}) than this machine "
            f"({arithmetic}), which would change the logits; give both the same K3_APPROX and the same release of "
            "Deltafin, and set K3_DEV=cpu on both unless their GPUs and systems are the same."
        )


def survey(address: Address, settings: Settings) -> Survey:
    """Call on a worker, measure the link, and leave. Raises DeltafinError."""
    try:
        channel = greet(address, stretch(settings.cluster_key), settings.cluster_key is not None)
        with contextlib.closing(channel):
            found = introduce(channel, address, secrets.token_hex(16))
            with contextlib.closing(Link(channel, HEAD, timing.SILENCE_S)) as link:
                return replace(found, link=measure_link(link, SURVEY_S))
    except LinkLost as why:
        raise unreachable(address, why) from None


def unreachable(address: Address, why: object) -> DeltafinError:
    return DeltafinError(
        f"The worker at {address} cannot be reached ({why}); start it there with `{command_line('worker')} --listen`, "
        "and check K3_WORKERS and the network."
    )


def introduce(channel: Channel, address: Address, head: str) -> Survey:
    """All but the link's speed. From now until the channel closes, the worker is this head's."""
    channel.send(messages.encode(Hello(head, timing.SILENCE_S)))
    answer = messages.decode(channel.receive())
    if isinstance(answer, Busy):
        raise Occupied(
            f"The worker at {address} is serving another head, at {answer.head_host}; stop that one first, or if its "
            f"machine has gone down, wait {timing.SILENCE_S:g} s."
        )
    welcome = messages.expect(Welcome, answer)
    if welcome.system != this_system():
        raise Refused(
            f"The worker at {address} runs {welcome.system} and this machine {this_system()}, whose builds of gloo "
            "cannot talk to each other; pool only Macs, or only Linux machines."
        )
    messages.require(0 < welcome.layers <= len(welcome.held) and len(welcome.held) % welcome.layers == 0)
    held = welcome.held.reshape(welcome.layers, -1).astype(bool)
    weights = Fingerprint(welcome.sampled, welcome.published or None)
    rates = read_rates(welcome.rates)
    return Survey(address, welcome.device, welcome.arithmetic, weights, held, welcome.cache_experts, rates)


def this_system() -> str:
    return platform.system().replace("Darwin", "macOS")


def read_rates(values: np.ndarray) -> Rates:
    messages.require(len(values) == len(Rates._fields) and np.isfinite(values).all() and (values > 0).all())
    return Rates(*values.tolist())


def measure_link(link: Link, seconds: float) -> LinkSpeed:
    """With sealed messages through gloo, as in real work. The best of several tries, since other work only delays."""

    def fetch_s(nbytes: int) -> float:
        began = time.perf_counter()
        link.post(Probe(nbytes))
        messages.require(len(messages.expect(Echo, link.receive()).data) == nbytes)
        return time.perf_counter() - began

    round_trip_s = min(fetch_s(0) for _ in range(PINGS))
    deadline, nbytes, best = time.perf_counter() + seconds, 1 << 18, 0.0
    while not best or time.perf_counter() < deadline:
        spent_s = fetch_s(nbytes)
        best = max(best, nbytes / max(spent_s - round_trip_s, spent_s / 2))
        nbytes = min(4 * nbytes, messages.MOST_MESSAGE_BYTES // 2)
    return LinkSpeed(round_trip_s, best)
