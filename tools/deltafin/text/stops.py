"""Stop strings over text that arrives in pieces."""

from collections.abc import Sequence


class StopFilter:
    """Passes on the text before the first stop string to be completed, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def flush(self) -> str:
        """No more text will follow, so what was held back was no stop string."""
        text, self._held = self._held, ""
        return text
