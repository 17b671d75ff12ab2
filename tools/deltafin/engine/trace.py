"""The router's choices, appended to `router_trace.jsonl`: a line for each MoE layer of each pass."""

import json
import os
import uuid
from pathlib import Path

import numpy as np
from torch import Tensor

from deltafin.console import warn


class Trace:
    """Each line is one write to a file opened for appending, so two processes never mix theirs."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._run = ""
        self._descriptor: int | None = None

    def begin_run(self) -> None:
        self.close()  # the file may have been deleted since
        self._run = uuid.uuid4().hex[:12]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def record(self, step: int, position: int, layer: int, chosen: np.ndarray, shares: Tensor) -> None:
        if self._path is None:
            return
        weights = [round(share, 5) for share in shares.flatten().tolist()]
        record = {"step": step, "layer": layer, "ids": chosen.ravel().tolist(), "w": weights}
        record |= {"run": self._run, "k": chosen.shape[1], "position": position}
        try:
            if self._descriptor is None:
                self._descriptor = _open(self._path)
            os.write(self._descriptor, json.dumps(record, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            warn(f"cannot write {self._path} ({error.strerror}); going on without the router trace.")
            self._path = None


def _open(path: Path) -> int:
    """Also ends a last line that a crash has cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)  # routes give the text away in part
    end = os.fstat(descriptor).st_size
    if end and os.pread(descriptor, 1, end - 1) != b"\n":
        os.write(descriptor, b"\n")
    return descriptor
