"""The router's choices, appended to `router_trace.jsonl`: a line for each MoE layer of each sequence's pass."""

import json
import os
import uuid
import weakref
from pathlib import Path

import numpy as np

from deltafin.checkpoint.weights import Weights
from deltafin.console import warn
from deltafin.engine.sequence import Segment, Sequence
from deltafin.files import keep_newest_lines, make_folder

MOST_BYTES = 100_000_000  # about 4,000 tokens of K3


class Trace:
    """Each line is one write to a file opened for appending, so two processes never mix theirs."""

    def __init__(self, path: Path, by_default: bool, weights: Weights) -> None:
        self._two_bit_bytes = {layer: weights.expert_format(layer).nbytes for layer in weights.two_bit_layers}
        self._by_default = by_default
        self._path: Path | None = path  # None once it has proved unwritable
        self._runs: weakref.WeakKeyDictionary[Sequence, str] = weakref.WeakKeyDictionary()
        self._descriptor: int | None = None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def wants(self, segment: Segment) -> bool:
        asked = segment.sequence.request.trace
        return self._by_default if asked is None else asked

    def record(self, segment: Segment, layer: int, chosen: np.ndarray, shares: np.ndarray) -> None:
        if self._path is None or not self.wants(segment):
            return
        if (sequence := segment.sequence) not in self._runs:
            self._runs[sequence] = uuid.uuid4().hex[:12]
        weights = [round(share, 5) for share in shares.ravel().tolist()]
        record = {"step": sequence.stats.passes, "layer": layer, "ids": chosen.ravel().tolist(), "w": weights}
        record |= {"run": self._runs[sequence], "k": chosen.shape[1], "position": segment.start}
        if layer in self._two_bit_bytes:  # the report knows only the size of the released experts
            record["expert_bytes"] = self._two_bit_bytes[layer]
        try:
            os.write(self._ready(self._path), json.dumps(record, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            warn(f"cannot write {self._path} ({error.strerror}); going on without the router trace.")
            self._path = None

    def _ready(self, path: Path) -> int:
        """The descriptor of a file that has room, and that nobody has deleted or replaced since."""
        if self._descriptor is not None:
            stat = os.fstat(self._descriptor)
            if stat.st_nlink and stat.st_size <= MOST_BYTES:
                return self._descriptor
            self.close()
        keep_newest_lines(path, MOST_BYTES)
        make_folder(path.parent)
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)  # routes give the text away
        end = os.fstat(self._descriptor).st_size
        if end and os.pread(self._descriptor, 1, end - 1) != b"\n":  # a crash has cut the last line
            os.write(self._descriptor, b"\n")
        return self._descriptor
