"""What the model drafter knows of a snapshot's text, in a file beside the snapshot's. `docs/formats.md` has the layout.

No logit depends on it, so it is no part of the state's identity, and losing it costs only drafts.
"""

import json
import math
import os
from dataclasses import replace
from typing import IO

import numpy as np

from deltafin.drafter.session import Session
from deltafin.engine import state_file
from deltafin.engine.snapshot import Snapshot
from deltafin.engine.state_file import Checksum, Format

FORMAT = Format(b"DFDRAFT\n", version=1, most_header_bytes=1 << 22)
SUFFIX = ".draft"
_IN_PASS = "pass."  # and a layer: the name of that layer's taps in an unfinished pass


def name_beside(state_name: str) -> str:
    return state_name + SUFFIX


def encode(snapshot: Snapshot, state_name: str, drafter: str) -> list[np.ndarray]:
    """The arrays to write, in order, or none if the drafter knows nothing. They are the snapshot's own memory."""
    arrays = snapshot.session.arrays() if snapshot.session else {}
    if snapshot.unfinished is not None:
        arrays |= {f"{_IN_PASS}{layer}": taps for layer, taps in snapshot.unfinished.taps.items()}
    header = {"state": state_name, "drafter": drafter, "arrays": {name: a.shape for name, a in arrays.items()}}
    return [np.frombuffer(json.dumps(header).encode(), np.uint8), *arrays.values()] if arrays else []


def read(file: IO[bytes], snapshot: Snapshot, state_name: str, drafter: str, crc32c: Checksum) -> Snapshot:
    """The snapshot with what the file adds to it. Raises ValueError, with the cause, if it is of no use."""
    header = state_file.read_header(file, FORMAT, crc32c)
    if header.get("state") != state_name:
        raise ValueError("it belongs to another state")
    if header.get("drafter") != drafter:
        raise ValueError("it belongs to another drafter")
    if 4 * sum(map(math.prod, header["arrays"].values())) > os.fstat(file.fileno()).st_size:
        raise ValueError("it is cut short")
    arrays = {
        name: state_file.read_array(file, np.empty(shape, np.float32), crc32c)
        for name, shape in header["arrays"].items()
    }
    taps = {int(name.removeprefix(_IN_PASS)): arrays.pop(name) for name in list(arrays) if name.startswith(_IN_PASS)}
    unfinished = snapshot.unfinished and replace(snapshot.unfinished, taps=taps)
    return replace(snapshot, session=Session.from_arrays(arrays), unfinished=unfinished)
