"""Posts one line to K3_NOTIFY when long work ends.

A line has only our own words, the start of an id and counts: an error's text may quote the user's, so it is never sent.
Whoever knows the URL can read the lines, so no message shows it, or a library's exception, which would.
"""

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from deltafin import console
from deltafin.errors import Cancelled, DeltafinError
from deltafin.settings import Settings, command_line

LONG_S = 60.0
TIMEOUT_S = 10.0  # of silence
EXIT_WAIT_S = 5.0  # for lines that are on their way when the process ends
_THREAD = "notify"
_in_larger_work = ContextVar("in_larger_work", default=False)  # true within `as_one`, which posts for its parts


class Notice:
    """For one piece of work, which `what` names. Work that its user has stopped is not posted."""

    def __init__(self, settings: Settings, what: str, began_at: float | None = None) -> None:
        self.counts = ""
        self._url = None if _in_larger_work.get() else settings.notify
        self._what, self._began_at = what, began_at or time.time()

    def post(self, failed: bool, counts: str = "") -> None:
        """Returns at once. Only the first call counts."""
        url, self._url, seconds = self._url, None, time.time() - self._began_at
        if url and seconds > LONG_S:
            line = f"Deltafin: {self._what} {'failed' if failed else 'finished'} after {console.duration(seconds)}"
            line += f" ({counts})." if counts else "."
            threading.Thread(target=_send_or_warn, args=(url, line), name=_THREAD, daemon=True).start()
            atexit.unregister(_wait_for_lines)
            atexit.register(_wait_for_lines)


@contextlib.contextmanager
def as_one(settings: Settings, what: str, cancel: threading.Event | None = None) -> Iterator[Notice]:
    """One line for the block, with the `counts` that it has set, and none for the answers that it submits."""
    notice, token = Notice(settings, what), _in_larger_work.set(True)
    try:
        yield notice
    except Exception as error:
        if not isinstance(error, Cancelled):
            notice.post(failed=True, counts=notice.counts)
        raise
    finally:
        _in_larger_work.reset(token)
    if not (cancel and cancel.is_set()):
        notice.post(failed=False, counts=notice.counts)


def send(url: str, line: str) -> None:
    """Raises DeltafinError. A redirect is not followed, since most would turn it into a GET without the line."""
    import requests

    headers = {"content-type": "text/plain"}
    try:
        with requests.post(url, line, headers=headers, timeout=TIMEOUT_S, allow_redirects=False, stream=True) as reply:
            if 200 <= reply.status_code < 300:
                return
            cause = f"its server answered {reply.status_code}"
    except requests.Timeout:
        cause = f"its server was silent for {TIMEOUT_S:.0f} s"
    except requests.exceptions.SSLError:
        cause = "no secure connection could be made to its server"
    except (OSError, ValueError):
        cause = "its server cannot be reached"
    raise DeltafinError(f"Nothing was posted to K3_NOTIFY, because {cause}; check the URL and the network.")


def _send_or_warn(url: str, line: str) -> None:
    try:
        send(url, line)
    except DeltafinError as error:
        console.warn(f"{error} `{command_line('config')} notify` sends a test.")


def _wait_for_lines() -> None:
    deadline, threads = time.monotonic() + EXIT_WAIT_S, [each for each in threading.enumerate() if each.name == _THREAD]
    with contextlib.suppress(KeyboardInterrupt):
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
    if any(thread.is_alive() for thread in threads):
        console.warn("the server of K3_NOTIFY has not answered, so its line may be lost; check the URL.")
