"""When to try again, and when to give up."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from deltafin.console import duration, say
from deltafin.errors import Cancelled, DeltafinError
from deltafin.hub.transport import Outage, RateLimited, Retry, Transport

T = TypeVar("T")

FIRST_CONTACT_S = 15.0  # how long to try a host that has never answered, which is probably mistyped
MAX_FAULTS = 8  # wrong answers in a row, as opposed to outages, before giving up
_MAX_RATE_LIMIT_S = 330.0  # the Hub's windows last five minutes
_MAX_PAUSE_S = 10.0
_MAX_GRACE_S = 900.0
_NOTICE_INTERVAL_S = 60.0


class GaveUp(DeltafinError):
    def __init__(self, message: str, last: Retry) -> None:
        super().__init__(message)
        self.last = last


class RetryPolicy:
    """Backs off and tries again, through an outage of up to `outage_s`, which may be infinite. Threads share one."""

    def __init__(self, host: str, transport: Transport, outage_s: float) -> None:
        self._host = host
        self._transport = transport
        self._outage_s = outage_s
        self._limited_until = 0.0
        self._noticed_at = -math.inf
        self._working_since = math.inf

    def call(self, attempt: Callable[[], T], cancel: threading.Event, progress: Callable[[], int] = int) -> T:
        """Call `attempt` until it returns. The count of failures starts again whenever `progress()` has grown."""
        failures, faults, reached, since = 0, 0, progress(), time.monotonic()
        pause_s = 0.0
        while not cancel.wait(max(pause_s, self._limited_until - time.monotonic())):
            try:
                result = attempt()
                self._working_since = min(self._working_since, time.monotonic())
                return result
            except Retry as failure:
                if progress() > reached:
                    failures, faults, reached, since = 0, 0, progress(), time.monotonic()
                failures += 1
                faults += not isinstance(failure, Outage | RateLimited)
                pause_s = min(_MAX_PAUSE_S, 0.025 * 2 ** min(failures, 10)) * random.uniform(0.5, 1)
                left_s = self._limit_s(failure) - (time.monotonic() - since)
                # Bear wrong answers for a tenth of the time that the source has worked. After hours of good
                # answers they will probably pass, while from a new source they mean a wrong address.
                grace_s = min(_MAX_GRACE_S, (since - self._working_since) / 10)
                if (faults >= MAX_FAULTS and time.monotonic() - since >= grace_s) or left_s <= 0:
                    message = f"{self._host} {failure}; check the network and K3_HF_HOST, then try again."
                    raise GaveUp(message, failure) from None
                pause_s = min(pause_s, left_s)
                self._note(failure, pause_s)
        raise Cancelled

    def _limit_s(self, failure: Retry) -> float:
        if isinstance(failure, RateLimited):
            return self._outage_s + (_MAX_RATE_LIMIT_S if failure.wait_s else 0)
        return self._outage_s if self._transport.has_answered else min(self._outage_s, FIRST_CONTACT_S)

    def _note(self, failure: Retry, pause_s: float) -> None:
        now, plan = time.monotonic(), "waiting and trying again"
        if isinstance(failure, RateLimited) and failure.wait_s:
            pause_s = min(failure.wait_s, _MAX_RATE_LIMIT_S)
            self._limited_until = now + pause_s
            plan = f"waiting {duration(pause_s)} (with HF_TOKEN set, the Hub allows more)"
        if pause_s >= 1 and now - self._noticed_at > _NOTICE_INTERVAL_S:
            self._noticed_at = now
            say(f"{self._host} {failure}; {plan}.")
