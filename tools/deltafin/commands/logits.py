"""The file of --save-logits: a .npy that is whole after every row, so memory stays level and a kill loses nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deltafin.errors import DeltafinError


class LogitsFile:
    """Checks the path at once, but leaves an existing file alone until there is something to replace it with."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self._path = path
        self._vocab_size = vocab_size
        self._rows = 0
        with self._writing():
            if not path.exists():
                tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
            elif path.is_file():
                open(path, "r+b").close()
            else:
                raise DeltafinError(f"{path} is not a plain file; give --save-logits a name such as logits.npy.")

    def append(self, logits: np.ndarray) -> None:
        self._write(np.asarray(logits, dtype="<f4").reshape(1, self._vocab_size))

    def finish(self) -> None:
        if not self._rows:
            self._write(np.empty((0, self._vocab_size), dtype="<f4"))

    def _write(self, rows: np.ndarray) -> None:
        with self._writing(), open(self._path, "r+b" if self._rows else "wb") as file:
            if not self._rows:
                np.lib.format.write_array_header_1_0(file, self._header(0))
            file.seek(0, os.SEEK_END)
            file.write(rows.tobytes())
            file.seek(0)  # the header has spare room, so that its first dimension can grow in place
            np.lib.format.write_array_header_1_0(file, self._header(self._rows + len(rows)))
        self._rows += len(rows)

    def _header(self, rows: int) -> dict[str, object]:
        return {"descr": "<f4", "fortran_order": False, "shape": (rows, self._vocab_size)}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeltafinError(
                f"Cannot write {self._path} ({error.strerror}); give --save-logits another place."
            ) from None
