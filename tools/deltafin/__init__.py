"""Deltafin runs Kimi K3 on one ordinary computer by streaming its weights."""

# Every script imports this file first, perhaps on a Python too old for the rest, so the API loads on first use.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deltafin.api import Chunk, Model, Scores, Stream, load
    from deltafin.errors import DeltafinError, InputError

__version__ = "0.1.0"
__all__ = ["Chunk", "DeltafinError", "InputError", "Model", "Scores", "Stream", "load"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'deltafin' has no attribute {name!r}")
    return getattr(importlib.import_module("deltafin.errors" if name.endswith("Error") else "deltafin.api"), name)
