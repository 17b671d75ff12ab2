"""Fetching the drafter, all but its copy of K3's embedding, and storing it in int8.

The source has a sha256 only for the whole file. The install's own embedding takes the copy's place in that hash.
"""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import CONFIG_NAME, DRAFTER_RELEASE, SHA256, WEIGHTS_NAME, DrafterConfig, drafter_specs
from deltafin.checkpoint.header import Header
from deltafin.checkpoint.releases import RELEASES
from deltafin.checkpoint.weights import Span, StoredTensor
from deltafin.console import progress, say, size, warn
from deltafin.errors import DeltafinError
from deltafin.files import parse_json_object
from deltafin.hub.client import RangesIgnored, Unavailable
from deltafin.install import drafter_file, filesystem, locks, pieces
from deltafin.install.drafter import released_tensors
from deltafin.install.drives import PIECES
from deltafin.install.manifest import Manifest, ShardRecord
from deltafin.install.metadata import describe_shard, fetch_header, fetch_small
from deltafin.install.pieces import Run
from deltafin.install.pipeline import CONNECTIONS, DISK_READERS, Slot, in_order
from deltafin.install.plan import Extra
from deltafin.install.remote import Remote, source_address
from deltafin.install.store import Install
from deltafin.settings import Settings

_NEVER = threading.Event()

_Read = Callable[[Slot], memoryview]


class DrafterDownload:
    """Making one fetches only the config and the header, and refuses a drafter that the model cannot use."""

    def __init__(self, settings: Settings, manifest: Manifest, model: ModelConfig) -> None:
        if model.release != "k3":
            raise DeltafinError(f"There is no drafter for {RELEASES[model.release].title} yet; leave --drafter out.")
        address = replace(source_address(settings, manifest), path=DRAFTER_RELEASE.path)
        self._remote = Remote(settings, Manifest(), address=address)
        try:
            self._config_text = self._fetch_config()
            origin = address.url(CONFIG_NAME)
            self._document = parse_json_object(self._config_text, origin, "use another source")
            self._config = DrafterConfig.parse(self._document, origin)
            self._config.check_fits(model, address)
            with contextlib.suppress(RangesIgnored):  # then the header comes only with the whole file
                self._fetch_header(self._describe().size)
        except BaseException:
            self.close()
            raise

    def extra(self, install: Install | None) -> Extra:
        """What is left to do, for the plan."""
        total = sum(StoredTensor.at(spec, Path(), 0).nbytes for spec in drafter_specs(self._config))
        left = max(0, total - (filesystem.bytes_under(install.drafter.path(PIECES)) if install else 0))
        return Extra("the drafter", left, left + drafter_file.stored_bytes(self._config))

    def run(self, install: Install, keep_free: int) -> None:
        remote, store = self._remote, install.drafter
        remote.whole_keep_free = keep_free
        source = self._describe()
        if source.sha256 is None:
            warn(f"{remote.address.host} gives no sha256, so the drafter cannot be checked against it.")
        parts = pieces.Pieces(install, remote, WEIGHTS_NAME, source, store.path(PIECES))
        for _ in range(pieces.ROUNDS):
            start, tensors = self._fetch_header(source.size)
            runs = {tensor: _runs(tensor) for tensor in tensors}
            spans = parts.fetch(sorted(run for each in runs.values() for run in each), "Drafter", keep_free)
            if source.sha256 is None or self._matches(install, start, spans, source.size, source.sha256):
                break
            warn(f"the drafter's {WEIGHTS_NAME} does not match its sha256, and is fetched again.")
            parts.discard()
        else:
            raise parts.keeps_arriving_wrong()
        sources = [(tensor, [spans[run] for run in each]) for tensor, each in runs.items()]
        with locks.working_on(install.settings, locks.CONVERT):
            filesystem.remove_leftovers(store.folders[0])
            drafter_file.write_file(
                store.path(), self._document, sources, source.sha256, install.library, install.reader
            )
        parts.discard()
        store.tidy()

    def close(self) -> None:
        self._remote.close()

    def _fetch_config(self) -> bytes:
        try:
            return fetch_small(self._remote, CONFIG_NAME)
        except Unavailable as refusal:
            raise DeltafinError(
                f"{self._remote.address} does not serve the drafter ({refusal.status}); point K3_HF_HOST at a host "
                f"that has {DRAFTER_RELEASE.repository}, or download it yourself and name its folder in K3_DRAFTER."
            ) from None

    def _describe(self) -> ShardRecord:
        """The pinned config goes with the pinned weights, whose hash is known even if the source gives none."""
        source, pinned = describe_shard(self._remote, WEIGHTS_NAME, _NEVER), SHA256[WEIGHTS_NAME]
        if hashlib.sha256(self._config_text).hexdigest() != SHA256[CONFIG_NAME]:
            return source
        if source.sha256 not in (None, pinned):
            raise DeltafinError(
                f"{self._remote.address} has other weights than the pinned drafter; use another source."
            )
        return replace(source, sha256=pinned)

    def _fetch_header(self, file_size: int) -> tuple[bytes, list[StoredTensor]]:
        def parse(text: bytes) -> list[StoredTensor]:
            return released_tensors(
                self._config, Header(self._remote.address.url(WEIGHTS_NAME), text, file_size), Path()
            )

        return fetch_header(self._remote, WEIGHTS_NAME, file_size, parse, Slot(_NEVER))

    def _matches(self, install: Install, start: bytes, spans: dict[Run, Span], file_size: int, sha256: str) -> bool:
        """An edited model may have another embedding, so the copy is fetched after all before the rest is blamed."""
        stored: dict[int, _Read] = {0: lambda _: memoryview(start)}
        stored |= {offset: partial(_read_span, install, span) for (offset, _), span in spans.items()}
        ends = [len(start), *(offset + length for offset, length in sorted(spans))]
        gaps = [(end, next_) for end, next_ in zip(ends, [*sorted(stored)[1:], file_size], strict=True) if end < next_]
        for embedding in install.exact_tensors(layout.embedding_unit(install.config)) or []:
            if [stop - offset for offset, stop in gaps] == [embedding.as_released().nbytes]:
                row_bytes = embedding.as_released().row_bytes
                own = {
                    gaps[0][0] + b.first_row * row_bytes: partial(install.read_released, b) for b in embedding.blocks
                }
                if _sha256(stored | own, file_size, DISK_READERS) == sha256:
                    return True
        if gaps:
            nbytes = sum(stop - offset for offset, stop in gaps)
            say(f"Fetching the drafter's embedding ({size(nbytes)}) only to check the rest, since ours did not match.")
        fetched = {run[0]: partial(self._read_remote, run) for gap in gaps for run in pieces.cut(*gap)}
        return _sha256(stored | fetched, file_size, CONNECTIONS) == sha256

    def _read_remote(self, run: Run, slot: Slot) -> memoryview:
        self._remote.read(WEIGHTS_NAME, run[0], data := slot.take(run[1]), slot.cancel)
        return data


def _runs(tensor: StoredTensor) -> list[Run]:
    return [(block.span.offset, block.span.length) for block in tensor.blocks]


def _read_span(install: Install, span: Span, slot: Slot) -> memoryview:
    return slot.read(install.reader, span)


def _sha256(reads: dict[int, _Read], nbytes: int, width: int) -> str:
    """Of a file whose parts are given by their offsets."""
    digest = hashlib.sha256()
    with (
        progress("Checking the drafter", nbytes, delay=1.0, leave=False) as bar,
        in_order(lambda offset, slot: reads[offset](slot), sorted(reads), width) as parts,
    ):
        for data in parts:
            digest.update(data)
            bar.update(len(data))
    return digest.hexdigest()
