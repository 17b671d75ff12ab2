"""What holds a request up beside its passes, in the words of the terminal, the streams and the chat page."""

from collections.abc import Mapping
from typing import Any


def activity(progress: Mapping[str, Any]) -> str | None:
    """For the fields of a `Progress`, as /health has them. None during an ordinary pass."""
    if waiting_for := progress.get("waiting_for"):
        return f"waiting for {waiting_for}"
    if progress.get("phase") == "picture":
        done = progress["layer"] / max(1, progress["layers"])
        return f"looking at picture {progress['picture']} of {progress['pictures']}, {done:.0%}"
    return None


def keep_alive_comment(progress: Mapping[str, Any] | None) -> bytes:
    """A line of a stream that clients skip, and that a person with curl can read."""
    return f": {activity(progress or {}) or 'waiting'}\n\n".encode()
