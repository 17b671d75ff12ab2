"""The engine that the command line, the server and the Python API share."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Ids

import numpy as np

from deltafin import host
from deltafin.checkpoint.weights import Weights
from deltafin.engine.draft import Drafter, NgramDrafter
from deltafin.engine.generation import Generation
from deltafin.engine.passes import Pass
from deltafin.engine.request import Progress, Request, Stats
from deltafin.engine.runtime import Runtime
from deltafin.engine.sequence import Sequence
from deltafin.errors import InputError
from deltafin.kernels.backend import Backend
from deltafin.settings import Settings
from deltafin.storage.plan import MemoryPlan

OnProgress = Callable[[Progress], None]


class Engine:
    """Create, use and close it on one thread, and run one generation at a time. It owns `weights`.

    `backend` stands in for the one that the settings would choose, and stays the caller's to close.
    """

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        trust_remote_code: bool = False,
        backend: Backend | None = None,
        cache_experts: bool = True,
    ) -> None:
        with contextlib.ExitStack() as resources:
            self.runtime = Runtime(weights, settings, resources, trust_remote_code, backend, cache_experts)
            self._resources = resources.pop_all()
        self.weights, self.config, self.setup = weights, weights.config, self.runtime.setup
        self.max_context = self.runtime.budget.planner.max_context
        self.drafter: Drafter | None = NgramDrafter() if settings.spec else None
        self._current: Generation | None = None
        self.runtime.announce()

    @property
    def plan(self) -> MemoryPlan:
        return self.runtime.budget.plan

    @property
    def profile(self) -> dict[str, float]:
        """The last pass's seconds by phase."""
        return self.runtime.profile

    def check(self, request: Request) -> None:
        """Refuse a request that cannot be served. Safe from any thread."""
        sampling, vocabulary = request.sampling, self.config.vocab_size
        if len(request.prompt_ids) == 0:
            raise InputError("The prompt is empty; give at least one token.", "prompt")
        for field, ids in (("prompt", request.prompt_ids), ("logit_bias", sampling.logit_bias)):
            if (bad := next((n for n in ids if not 0 <= n < vocabulary), None)) is not None:
                raise InputError(f"Token id {bad} is out of range; use ids from 0 to {vocabulary - 1}.", field)
        if len(request.prompt_ids) > self.max_context:
            fix = "shorten it" if self.max_context == self.config.max_positions else "shorten it, or raise K3_RAM_GB"
            message = (
                f"The prompt has {len(request.prompt_ids)} tokens, but the context holds {self.max_context}; {fix}."
            )
            raise InputError(message, "prompt", "context_length_exceeded")
        if request.max_new is not None and request.max_new < 0:
            raise InputError("The number of new tokens is negative; use 0 or more.", "max_tokens")
        if not 0 <= sampling.temperature < math.inf:
            raise InputError(f"The temperature is {sampling.temperature}; use 0 or more.", "temperature")
        if not 0 <= sampling.top_p <= 1:
            raise InputError(f"top_p is {sampling.top_p}; use a number from 0 to 1.", "top_p")

    def generate(
        self, request: Request, cancel: threading.Event | None = None, on_progress: OnProgress | None = None
    ) -> Generation:
        """Once `cancel` is set, iterating raises Cancelled within a layer."""
        self.check(request)
        self._interrupt_current()
        self._current = Generation(self.runtime, request, self.drafter, cancel or threading.Event(), on_progress)
        return self._current

    def forced_logits(
        self,
        ids: Ids[int],
        first: int = 0,
        cancel: threading.Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Iterator[np.ndarray]:
        """The logits at each position from `first` on, as [rows, vocabulary] for each pass.

        A scored text is seldom continued, so its state is saved only if the work is interrupted.
        """
        self.check(Request(ids))
        self._interrupt_current()
        self.runtime.drive.cancel = cancel = cancel or threading.Event()
        self.runtime.trace.begin_run()

        def report(current: Pass) -> None:
            if on_progress is not None:
                layers = self.config.layers
                on_progress(Progress("prefill", current.done, layers, current.width, current.start, len(ids), 0, None))

        sequence = Sequence(self.runtime, Stats(), cancel, report)
        with host.keep_awake():
            try:
                for _, logits in sequence.feed(tuple(ids), first):
                    yield logits
                sequence.forget()
            finally:
                sequence.close(finished=False)

    def close(self) -> None:
        """Returns once the saved state is on disk."""
        self._interrupt_current()
        self._resources.close()
        vars(self).pop("runtime", None)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _interrupt_current(self) -> None:
        if self._current is not None:
            self._current.close()
            self._current = None
