"""How long a pass takes, and so how long a request waits. The doctor, the waits and the drafts all use this estimate.

A pass costs a fixed time for the spine, a time for each expert that it touches, and a time for each token. The three
terms start from the doctor's measurements, or else in proportion to the memory plan's bytes. Every pass corrects them.
"""

import contextlib
import functools
import hashlib
import heapq
import json
import math
import time
from collections import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from deltafin.checkpoint.config import ModelConfig
from deltafin.engine.request import Progress
from deltafin.engine.scheduler import SHORT_PASS, Turns
from deltafin.engine.sequence import Sequence
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, read_json_object
from deltafin.settings import Settings, SpineKind
from deltafin.storage.plan import MemoryPlan

# What other projects have measured on the real model, which chooses 16 of 896 experts and has 1,446 GB of them.
_EXPERTS_BY_PASS_LENGTH = {1: 16, 2: 26.5, 4: 44, 8: 75, 32: 190, 1500: 770}  # in one layer
_HIT_RATE_BY_CACHED_SHARE = {0: 0, 20 / 1446: 0.21, 48 / 1446: 0.35, 77 / 1446: 0.54, 1: 1}

MEMORY_SPEED = 8  # weights in memory are taken to be multiplied this many times as fast as the drive reads them
TOKEN_SHARE = 1 / 6  # of the first token's arithmetic, for each further token, which finds the weights in the CPU cache

# The proportions that are tried: the logarithms of factors on the three terms, and how unlikely each is at the start.
_FACTORS = np.mgrid[0:1, -3:3:41j, -6:6:81j].reshape(3, -1).T
_PRIOR = np.abs(_FACTORS) @ (0, 3, 1.5)
MOST_LOSS = 30  # so that no proportions are ruled out for ever
NOISE = 0.05  # of one pass's time
DRIFT = 0.03  # of the machine's speed, from one pass to the next

VERSION = 1
MOST_STORED = 32  # set-ups
SAVE_EVERY_S = 60
USUAL_REPLY_TOKENS = 256  # until replies have been seen


@functools.lru_cache(maxsize=4096)
def experts_touched(experts: int, per_token: int, tokens: int) -> float:
    """How many of a layer's experts one pass uses.

    Real tokens favour the same experts. So the measured counts are turned into the number of tokens that would touch
    as many by choosing at random, and that number carries over to other pass lengths and other models.
    """
    at_random = [math.log(1 - n / 896) / math.log(1 - 16 / 896) for n in _EXPERTS_BY_PASS_LENGTH.values()]
    independent = math.exp(np.interp(math.log(tokens), np.log(list(_EXPERTS_BY_PASS_LENGTH)), np.log(at_random)))
    return experts * (1 - (1 - per_token / experts) ** independent)


def hit_rate(cached_share: float) -> float:
    """Of one decoded token's experts, in a cache that has room for this share of all the experts."""
    return float(np.interp(cached_share, list(_HIT_RATE_BY_CACHED_SHARE), list(_HIT_RATE_BY_CACHED_SHARE.values())))


class _Fit(NamedTuple):
    """Many proportions of the terms are tried at once. Each is scaled to the recent passes, and keeps a loss for how
    badly it has predicted them. Passes of one width only move the scales, so what other widths showed is kept."""

    terms: np.ndarray  # [proportions, 3]
    losses: np.ndarray
    variance: float  # of the logarithm of the scales

    def after(self, counts: tuple[float, ...], seconds: float, noise: float) -> "_Fit":
        errors = np.log(seconds / (self.terms @ counts))
        if math.isinf(self.variance):  # the first measurement turns bytes into seconds
            return _Fit(self.terms * np.exp(errors)[:, None], self.losses, noise**2)
        spread = math.sqrt(self.variance + noise**2)
        losses = self.losses + 2 * np.log1p((errors / spread) ** 2 / 3)  # Student's t, so that a stall counts little
        gain = self.variance / spread**2
        terms = self.terms * np.exp(gain * errors.clip(-2 * spread, 2 * spread))[:, None]
        drift = max(DRIFT, np.abs(errors).min() - 2 * spread)  # after a surprise, the next pass decides the scale
        return _Fit(terms, np.minimum(losses - losses.min(), MOST_LOSS), gain * noise**2 + drift**2)


class PassCost:
    """Any thread may ask it, and the model's thread times the passes. `config` is routed as K3_EXPERTS says.

    Until `is_known`, the terms are in bytes, so only ratios of its times mean anything.
    """

    def __init__(
        self, config: ModelConfig, plan: MemoryPlan, expert_bytes: float, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.pass_tokens, self.is_known, self.clock = plan.pass_tokens, False, clock
        self._config = config
        self._miss_rate = 1 - hit_rate(plan.cache_slots / max(1, config.total_experts))
        expert = max(1, expert_bytes * len(config.moe_layers))
        arithmetic = (plan.streamed_bytes + plan.pinned_bytes + config.experts_per_token * expert) / MEMORY_SPEED
        spine = plan.streamed_bytes + plan.pinned_bytes / MEMORY_SPEED
        self._terms = self._bytes = np.array([spine, expert, TOKEN_SHARE * arithmetic])
        self._fit: _Fit | None = None  # until a pass begins
        self._paused: dict[tuple[int, int], tuple[int, float]] = {}  # by width and layer: the layers timed, their time
        self._store: tuple[Settings, str] | None = None
        self._saved_at = -math.inf

    def seed(self, spine_s: float, expert_s: float, token_s: float) -> None:
        """`expert_s` is for one expert in each layer."""
        self._terms, self._fit, self.is_known = np.array([spine_s, expert_s, token_s]), None, True

    def experts(self, tokens: int, decoding: bool) -> float:
        """How many experts' time a layer takes. A prompt finds none cached, and a cached one is cheap but not free."""
        touched = experts_touched(self._config.experts, self._config.experts_per_token, tokens)
        missed = self._miss_rate * tokens * self._config.experts_per_token if decoding else touched
        return max(min(missed, touched), touched / MEMORY_SPEED)

    def seconds(self, tokens: int = 1, decoding: bool = True) -> float:
        spine_s, expert_s, token_s = self._terms.tolist()
        return spine_s + expert_s * self.experts(tokens, decoding) + token_s * tokens

    def prompt_seconds(self, tokens: int, pass_tokens: float = math.inf) -> float:
        """In as few passes of equal length as the memory and `pass_tokens` allow."""
        passes = math.ceil(tokens / min(self.pass_tokens, pass_tokens))
        return passes * self.seconds(math.ceil(tokens / passes), decoding=False) if passes else 0.0

    def layer_seconds(self, tokens: int) -> float:
        """Of one pass of prompt tokens."""
        return self.seconds(tokens, decoding=False) / self._config.layers if tokens else 0.0

    # Timing the passes

    def begin_pass(self, tokens: int, decoding: bool, layer: int = 0) -> None:
        """`decoding` says that no prompt is in it. One that was paused before `layer` keeps its time so far."""
        noise = NOISE
        if self._fit is None:  # a process's first pass also reads the pinned layers, so trust a short one less
            self._fit = _Fit(self._terms * np.exp(_FACTORS), np.zeros_like(_PRIOR), 1 if self.is_known else math.inf)
            noise += MEMORY_SPEED * self.seconds(1) / self.seconds(tokens, decoding)
        self._pass = self._fit, (1, self.experts(tokens, decoding), tokens), noise
        self._layers_timed, earlier_s = self._paused.pop((tokens, layer), (0, 0.0))
        self._tokens, self._decoding, self._layer_began_at = tokens, decoding, self.clock()
        self._began_at = self._layer_began_at - earlier_s

    def pause_pass(self, layer: int) -> None:
        self._paused = {(self._tokens, layer): (self._layers_timed, self.clock() - self._began_at)}

    def after_layer(self) -> None:
        """A prompt's pass may take an hour, so each of its layers updates the estimate."""
        self._layers_timed, self._layer_began_at = self._layers_timed + 1, self.clock()
        if not (self._decoding and self.is_known):
            self._correct()

    def after_wait(self) -> None:
        """Leave out the running layer's time so far, which was spent waiting for another machine to come back."""
        began_at, self._layer_began_at = self._layer_began_at, self.clock()
        self._began_at += self._layer_began_at - began_at

    def end_pass(self) -> None:
        if self._layers_timed:
            self._correct()
        if self.clock() - self._saved_at > SAVE_EVERY_S:
            self.save()

    def _correct(self) -> None:
        """Extrapolate the running pass, and apply it to the fit from before that pass. A few layers count little."""
        (before, counts, noise), done = self._pass, self._layers_timed / self._config.layers
        seconds = max(self.clock() - self._began_at, 1e-9) / done
        self._fit = fit = before.after(counts, seconds, noise + (1 - done) / self._layers_timed)
        self._terms, self.is_known = fit.terms[np.argmin(fit.losses + _PRIOR)], True

    # Storing the terms, as seconds for each byte so that they carry over to another memory budget

    def use_store(self, settings: Settings, spine: SpineKind, identity: object = None) -> None:
        """Start from what is stored for this set-up, and save there. `identity` names the model and its arithmetic.

        The doctor gives none and loads nothing. What it saves serves any engine that has not stored its own.
        """
        s = settings
        setup = self._config, spine, s.device, s.kernel, s.threads, s.approx, s.workers, s.expert_dirs, s.spine_dir
        own, doctors = (hashlib.sha256(repr((setup, who)).encode()).hexdigest()[:32] for who in (identity, None))
        self._store = settings, own
        stored = {} if identity is None else _read_store(settings)
        match stored.get(own) or stored.get(doctors):
            case [_, _, _] as rates if all(type(rate) is float and 1e-20 < rate < 1 for rate in rates):
                self.seed(*(self._bytes * rates))

    def save(self) -> None:
        if self._store is None or not self.is_known:
            return
        (settings, key), self._saved_at = self._store, self.clock()
        rates = self._terms / self._bytes
        others = [entry for entry in _read_store(settings).items() if entry[0] != key][1 - MOST_STORED :]
        costs = dict([*others, (key, np.maximum(rates, rates.max() / 1000).tolist())])  # a zero could never grow
        with contextlib.suppress(OSError):  # it only steers estimates, and the next run measures again
            settings.meta_dir.mkdir(exist_ok=True)
            with atomic_write(settings.meta_dir / "pass-costs.json", durable=False) as file:
                file.write(json.dumps({"version": VERSION, "costs": costs}).encode())


def _read_store(settings: Settings) -> dict[str, Any]:
    """Empty if the file is missing, damaged or of another version."""
    with contextlib.suppress(DeltafinError):
        document = read_json_object(settings.meta_dir / "pass-costs.json", "delete it", max_bytes=1 << 20)
        if document.get("version") == VERSION and isinstance(document.get("costs"), dict):
            return document["costs"]
    return {}


class Work(NamedTuple):
    """What a request will have left to do once its running pass has ended.

    A caller gives the first three fields, for a request that the engine does not have yet.
    """

    prompt_tokens: int
    max_new: int | None = None
    replied: int = 0
    is_decoding: bool = False
    in_prefill: Progress | None = None  # if a pass of its prompt is under way
    is_long: bool = False  # it is in a long pass, needs one, or must wait for one to end
    is_kept_out: bool = False  # it lacks memory, and so takes up no place

    def expected_length(self, usual: float) -> float:
        """Of its whole reply. One that is long already is taken to go on for half as long again."""
        expected = max(usual, 1.5 * self.replied)
        return expected if self.max_new is None else min(expected, self.max_new)


Line = abc.Sequence[Sequence | Work]  # in the order of service, of which the first `parallel` run


class Waits:
    """How long the requests of a line will take. Every answer is None until the cost is known."""

    def __init__(self, cost: PassCost, turns: Turns | None = None) -> None:
        self._cost = cost
        self._turns = turns or Turns()
        self._reply_tokens: float = USUAL_REPLY_TOKENS

    def after_reply(self, sequence: Sequence) -> None:
        if sequence.finish_reason == "stop":
            self._reply_tokens += (len(sequence.reply) - self._reply_tokens) / 3

    def first_tokens(self, line: Line, parallel: int) -> list[float | None]:
        """For each request in a server's line, the seconds until its first token."""
        works = list(map(self._work, line))
        waits = [first_s if self._cost.is_known else None for first_s, _ in self._times_in_turns(works, parallel)]
        return [0.0 if work.is_decoding else wait_s for work, wait_s in zip(works, waits, strict=True)]

    def next_place_s(self, line: Line, parallel: int) -> float | None:
        """The seconds until the first of those that are running in a server ends."""
        times = self._times_in_turns(list(map(self._work, line[:parallel])), parallel)
        return min((end_s for _, end_s in times), default=0.0) if self._cost.is_known else None

    def time_left(self, line: Line, parallel: int) -> float | None:
        """The seconds until all of a batch's have ended."""
        times = self._times(list(map(self._work, line)), parallel)
        return max((end_s for _, end_s in times), default=0.0) if self._cost.is_known else None

    def _work(self, item: Sequence | Work) -> Work:
        """A sequence is read only here, and once, since the model's thread may be changing it."""
        if isinstance(item, Work):
            return item._replace(is_long=item.prompt_tokens > SHORT_PASS)
        now, left, is_decoding, long_pass = item.progress, item.tokens_left, item.decoding, self._turns.long_pass
        in_prefill = now if now and now.phase == "prefill" and now.layer < now.layers else None
        is_kept_out = item in self._turns.kept_out
        is_long = left > SHORT_PASS or item in long_pass or (bool(long_pass) and is_kept_out)
        after_pass = 0 if is_decoding else max(0, left - (in_prefill.pass_tokens if in_prefill else 0))
        return Work(after_pass, item.request.max_new, len(item.reply), is_decoding, in_prefill, is_long, is_kept_out)

    def _times_in_turns(self, line: list[Work], parallel: int) -> list[tuple[float, float]]:
        """The same as `_times`, in a server. While there is both long and short work, each takes twice its time."""
        cost, placed = self._cost, [work.is_long for work in line if not work.is_kept_out][:parallel]
        long, short = [work for work in line if work.is_long], [work for work in line if not work.is_long]
        if len(set(placed)) < 2:
            beside_decode = parallel > 1 and not long and any(work.is_decoding for work in line)
            return list(self._times(line, parallel, SHORT_PASS if beside_decode else math.inf))
        long_times = list(self._times(long, parallel))
        short_times = list(self._times(short, parallel - sum(placed), SHORT_PASS))
        long_s, short_s = max(first_s for first_s, _ in long_times), max(end_s for _, end_s in short_times)
        # The next short pass begins once the long one has had its turn and ended a layer, and then runs to its end.
        width = sum(work.in_prefill.pass_tokens for work in long if work.in_prefill)
        turn_s = max(0.0, -self._turns.credit_s) + cost.layer_seconds(width) / 2
        pass_s = cost.prompt_seconds(min(SHORT_PASS, sum(work.prompt_tokens for work in short)))

        def slowed(work: Work, first_s: float, end_s: float) -> tuple[float, float]:
            in_last_pass = work.in_prefill and not work.prompt_tokens
            delay_s = 0.0 if in_last_pass else turn_s + max(0.0, first_s - pass_s)
            return first_s + min(long_s, delay_s), end_s + min(long_s, end_s)

        of_short = (slowed(work, *times) for work, times in zip(short, short_times, strict=True))
        of_long = ((first_s + min(first_s, short_s), end_s + min(first_s, short_s)) for first_s, end_s in long_times)
        return [next(of_long if work.is_long else of_short) for work in line]

    def _times(self, line: list[Work], parallel: int, pass_tokens: float = math.inf) -> Iterator[tuple[float, float]]:
        """When each gets its first token, and its last. It waits for every prompt up to its own, and for the decode
        passes that free a place. Prompts that get their places at the same time share their passes."""
        cost, free_after = self._cost, [0.0] * parallel  # for each place, in decode passes
        decode_s = cost.seconds(max(1, min(parallel, len(line))))
        begun = [work.in_prefill for work in line if work.in_prefill]
        layers_left = max((now.layers - now.layer for now in begun), default=0)
        before_s = layers_left * cost.layer_seconds(sum(now.pass_tokens for now in begun))
        sharing, shared_at = 0, 0.0
        for work in line:
            to_come = work.expected_length(self._reply_tokens) - work.replied
            passes = heapq.heapreplace(free_after, free_after[0] + to_come)
            if passes > shared_at:
                before_s, sharing, shared_at = before_s + cost.prompt_seconds(sharing, pass_tokens), 0, passes
            sharing += work.prompt_tokens
            first_s = before_s + cost.prompt_seconds(sharing, pass_tokens) + passes * decode_s
            yield first_s, first_s + to_come * decode_s
