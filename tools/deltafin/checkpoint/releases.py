"""The models that Moonshot has released in this format, by the names that `--release` and `ModelConfig` use."""

from dataclasses import dataclass

from deltafin.errors import DeltafinError


@dataclass(frozen=True)
class Release:
    title: str
    repository: str
    revision: str  # what a new install takes; an existing one keeps its own

    @property
    def path(self) -> str:
        return f"/{self.repository}/resolve/{self.revision}/"


RELEASES = {
    "k3": Release("Kimi K3", "moonshotai/Kimi-K3", "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"),
    "k3.1": Release("Kimi K3.1 Pro", "moonshotai/Kimi-K3.1-Pro", "80aff651e9b2d2f5b9f70f92a0a7a77054418e16"),
}
DEFAULT_RELEASE = "k3"


def require_release(wanted: str | None, found: str, place: object, fix: str) -> None:
    """Refuse to go on if the user has named one release and `place` holds the other."""
    if wanted not in (None, found):
        raise DeltafinError(f"{place} holds {RELEASES[found].title}, but --release asks for {wanted}; {fix}.")
