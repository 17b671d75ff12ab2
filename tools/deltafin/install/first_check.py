"""Suggesting, once, the check that only somebody with the real weights can run."""

import contextlib
import re

from deltafin.checkpoint import downloads, synthetic
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.releases import RELEASES
from deltafin.install.manifest import STREAM
from deltafin.install.store import Install
from deltafin.settings import command_line

_MARKER = ".known-answer-suggested"


def suggest_known_answer(install: Install) -> str | None:
    """The suggestion for an install that setup has finished, if it is Moonshot's K3 and has not had it before."""
    marker = install.settings.meta_dir / _MARKER
    if marker.exists() or not _is_released_k3(install):
        return None
    with contextlib.suppress(OSError):
        marker.touch()
    cost = ", which downloads the experts that it needs" if install.manifest.mode == STREAM else ""
    return (
        f"To check this install against a known answer of Kimi K3{cost}, run: {command_line('doctor')} --known-answer"
    )


def _is_released_k3(install: Install) -> bool:
    """An edited model can have K3's config, so the repository counts too, wherever the source names one."""
    manifest = install.manifest
    if manifest.folder:
        repository = downloads.cached_repository(manifest.folder)
    else:
        found = re.search(r"/([^/]+/[^/]+)/resolve/", manifest.path or "")
        repository = found[1] if found else None
    from_elsewhere = repository is not None and repository.lower() != RELEASES["k3"].repository.lower()
    return not from_elsewhere and install.config == ModelConfig.parse(synthetic.k3_config())
