"""Where a pass's time goes."""

import time
from collections.abc import Callable

PHASES = ("waiting for spine", "waiting for experts", "spine matmuls", "attention", "expert matmuls", "other")


class Meter:
    """`with meter(phase):` charges the block to that phase, less what inner blocks charge to theirs."""

    def __init__(self, synchronize: Callable[[], None] | None = None) -> None:
        self._synchronize = synchronize  # a GPU runs behind, so honest phases cost a wait
        self._open = ["other"]
        self.restart()

    def restart(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._since = time.perf_counter()

    def read(self) -> dict[str, float]:
        self._charge()
        return dict(self.seconds)

    def __call__(self, phase: str) -> "Meter":
        self._charge()
        self._open.append(phase)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._charge()
        self._open.pop()

    def _charge(self) -> None:
        if self._synchronize is not None:
            self._synchronize()
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now
