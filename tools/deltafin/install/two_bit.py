"""Where an install's 2-bit layers come from: GGUF files at the model's host, or in a folder of the user's.

This finds the files, refuses those that do not belong to the model, and records the checksums of those that are read
in place. The experts' component does the rest, as for any layer.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from deltafin.checkpoint import downloads, two_bit
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.weights import Span, Weights, sample_file
from deltafin.console import progress, ranges
from deltafin.errors import DeltafinError
from deltafin.hub.client import Unavailable
from deltafin.install.component import SetupJob
from deltafin.install.expert_files import gguf_sums_path
from deltafin.install.manifest import GgufTensor, Manifest, ShardRecord, TwoBitLayer, optional_record, write_record
from deltafin.install.pipeline import CONNECTIONS, Slot, in_order
from deltafin.install.remote import Remote, gguf_remote
from deltafin.install.shares import choose_layers
from deltafin.install.store import Install, adoption_stamp, cut
from deltafin.settings import Settings, command_line

_MOST_FILES = 40  # that a build may be cut into
_TRIED_EXPERTS = 3  # of a tensor before it is refused, since one expert's first rows may be next to nothing

_File = tuple[str, ShardRecord, two_bit.ReadAt]  # its name, its size and hashes, and a way to read it


def choose(install: Install, job: SetupJob) -> None:
    """Put the layers that the options ask for into the job's target. This reads headers only, and writes nothing."""
    options, config, target = job.options, install.config, job.target_manifest
    if not options.names_two_bit:
        return
    asked = (target.two_bit_wanted or "all") if options.two_bit is None else options.two_bit
    if asked and (sentence := two_bit.why_not(config)):
        raise DeltafinError(sentence)
    layers = choose_layers(config, None if isinstance(asked, str) else asked)
    downloaded = {layer: each for layer, each in target.two_bit.items() if not each.folder}
    found = target.two_bit | target.two_bit_wanted | downloaded  # so that an unfinished --two-bit-from can be cancelled
    if new := [layer for layer in layers if options.two_bit_from or layer not in found]:
        remembered = (each.folder / each.tensors[0].file for each in reversed(found.values()) if each.folder)
        given = options.two_bit_from or next(remembered, None)
        found = found | (_survey_folder(install, given, new) if given else _survey_remote(install, job, new))
    wanted = {layer: found[layer] for layer in layers}
    if wanted != target.two_bit_wanted:
        target.two_bit_next = wanted


def stop_command(manifest: Manifest) -> str:
    """The command that ends an unfinished change with the layers as they are."""
    return f"{command_line('setup')} --two-bit {ranges(manifest.two_bit) or 'none'}"


def planned(config: ModelConfig, layers: Iterable[int]) -> dict[int, TwoBitLayer]:
    """With the published types and no files, for a plan that takes no network."""
    formats = {layer: two_bit.published_format(config, layer).matrices for layer in layers}
    return {n: TwoBitLayer(tuple(GgufTensor("", 0, m.format.value, 0) for m in each)) for n, each in formats.items()}


def require_same_model(install: Install, job: SetupJob, folder: Weights | None = None) -> None:
    """Two models of one shape have the same headers, so compare a few rows of each new tensor with the released ones.

    Those are in `folder`, if that is about to be adopted, and else on disk or at the model's source.
    """
    config, manifest, wanted = install.config, install.manifest, job.target_manifest.two_bit_wanted
    before = {each.tag for each in (*manifest.two_bit.values(), *manifest.two_bit_wanted.values()) if not folder}
    items = [(layer, index) for layer, each in wanted.items() if each.tag not in before for index in range(3)]
    if not items:
        return
    model, gguf = job.remote, job.gguf

    def released(layer: int, expert: int, slot: Slot) -> two_bit.ReadAt:
        if span := folder.locate_expert(layer, expert) if folder else install.locate_released(layer, expert):
            return _reader(span.path, span.offset)
        span = install.released_source(layer, expert)
        return _reader(span.path, span.offset, model, slot)

    def check(item: tuple[int, int], slot: Slot) -> None:
        layer, index = item
        each, exact = wanted[layer], install.experts.released.matrices[index]
        experts = sorted(install.experts.listing(layer)) or range(config.experts_in(layer))  # those at hand
        for turn in range(_TRIED_EXPERTS):
            expert = experts[(layer + index + turn) * 7919 % len(experts)]
            span, matrix = each.spans(config, expert)[index], each.format(config).matrices[index]
            ours = _reader(span.path, span.offset, None if each.folder else gguf, slot)
            if two_bit.is_rounded_from(matrix, ours, exact, released(layer, expert, slot)):
                return
        finding = f"its {two_bit.tensor_names(layer)[index]} does not correlate with the released experts"
        raise two_bit.other_model(span.path if each.folder else gguf.address.url(str(span.path)), finding)

    with in_order(check, items, CONNECTIONS) as results:
        list(progress("Checking the 2-bit experts", len(items), "tensor", iterable=results, delay=1, leave=False))


def record_sums(install: Install, layers: dict[int, TwoBitLayer]) -> dict[int, TwoBitLayer]:
    """Read each file that those layers have in place once, for its checksums. Returns them with its sha256."""
    files = {each.folder / t.file: t for each in layers.values() if each.folder for t in each.tensors}
    hashes = {path: _noted_sha256(install.settings, path, t.sample) for path, t in files.items()}
    unread = [path for path, t in files.items() if hashes[path] is None or t.sha256 not in (None, hashes[path])]
    with progress("Recording checksums", sum(files[path].size for path in unread), disable=not unread) as bar:
        hashes |= {path: _sum_file(install, path, files[path], bar.update) for path in unread}
    return layers | {
        layer: replace(each, tensors=tuple(replace(t, sha256=hashes[folder / t.file]) for t in each.tensors))
        for layer, each in layers.items()
        if (folder := each.folder)
    }


def _survey_folder(install: Install, given: Path, layers: Collection[int]) -> dict[int, TwoBitLayer]:
    def describe(path: Path) -> _File:
        sample = sample_file(path)
        sha256 = downloads.published_sha256(path) or _noted_sha256(install.settings, path, sample)
        return path.name, ShardRecord(path.stat().st_size, sha256, sample=sample), _reader(path)

    paths = two_bit.find_files(given)
    downloads.require_files(install.config, folder := paths[0].parent, [path.name for path in paths])
    return _survey(install.config, map(describe, paths), layers, f"{folder}/", folder)


def _survey_remote(install: Install, job: SetupJob, layers: Collection[int]) -> dict[int, TwoBitLayer]:
    with gguf_remote(install.settings, job.target_manifest) as remote:
        count = _count_files(remote)
        if remote.manifest.path is None:
            remote.pin(two_bit.published_name(1, count))

        def files() -> Iterator[_File]:
            numbers = range(1, count + 1)
            for number in progress("GGUF headers", count, "file", iterable=numbers, delay=1.0, leave=False):
                name = two_bit.published_name(number, count)
                record = remote.manifest.shards.get(name) or remote.describe_shard(name)
                yield name, record, _reader(Path(name), remote=remote)

        found = _survey(install.config, files(), layers, str(remote.address))
        job.target_manifest.two_bit_source = remote.note_source()
        return found


def _count_files(remote: Remote) -> int:
    """Their names say how many there are. The repository may cut them anew, and a mirror cannot be listed."""
    statuses = []
    for count in dict.fromkeys([two_bit.PUBLISHED_FILES, *range(1, _MOST_FILES + 1)]):
        try:
            remote.describe(two_bit.published_name(1, count))
        except Unavailable as refusal:
            statuses.append(refusal.status)
        else:
            return count
    raise DeltafinError(
        f"{remote.address} does not serve the 2-bit experts ({statuses[0]}); point K3_HF_HOST at a host that has "
        f"{two_bit.RELEASE.repository}, or download its {two_bit.BUILD} yourself and give that to --two-bit-from."
    )


def _survey(
    config: ModelConfig, files: Iterable[_File], layers: Collection[int], origin: str, folder: Path | None = None
) -> dict[int, TwoBitLayer]:
    """Files after the last one that the layers need are not read."""
    needed, found = [name for layer in layers for name in two_bit.tensor_names(layer)], {}
    for name, file, read in files:
        for key, t in two_bit.read_header(config, read, file.size, origin + name).items():
            found[key] = GgufTensor(name, t.offset, t.format.value, file.size, file.sha256, file.etag, file.sample)
        if found.keys() >= set(needed):
            return {n: TwoBitLayer(tuple(found[key] for key in two_bit.tensor_names(n)), folder) for n in layers}
    raise DeltafinError(
        f"The GGUF files in {origin} lack {next(name for name in needed if name not in found)}; "
        "get the rest of that build's files, or leave that layer out of --two-bit."
    )


def _noted_sha256(settings: Settings, path: Path, sample: str | None) -> str | None:
    """If the file's checksums are recorded, and it has not changed since."""
    record = optional_record(gguf_sums_path(settings, path.name, sample))
    return record["sha256"] if record and record["stamp"] == adoption_stamp(path) else None


def _sum_file(install: Install, path: Path, file: GgufTensor, on_bytes: Callable[[int], object]) -> str:
    """Record the checksum of each expert's matrices, and return the sha256 of the whole."""
    stamp, tensors = adoption_stamp(path), two_bit.read_header(install.config, _reader(path), file.size, path).values()
    matrices = {t.offset: cut(path, t.offset, t.offset + t.nbytes, t.nbytes // t.experts) for t in tensors}
    sha256, checksums = install.sum_file(path, [span for spans in matrices.values() for span in spans], on_bytes)
    if file.sha256 not in (None, sha256):
        is_published = file.sha256 == downloads.published_sha256(path)
        way_out = "" if is_published else f", or accept it as it is with `{command_line('setup')} --two-bit-from`"
        raise DeltafinError(
            f"{path} does not have the sha256 that was noted for it; download that file again{way_out}."
        )
    sums = {offset: [checksums[span.offset] for span in spans] for offset, spans in matrices.items()}
    record = {"stamp": stamp, "sha256": sha256, "sums": sums}
    write_record(gguf_sums_path(install.settings, path.name, file.sample), record)
    return sha256


def _reader(path: Path, start: int = 0, remote: Remote | None = None, slot: Slot | None = None) -> two_bit.ReadAt:
    """Reads a file of `remote`, or else a local one, at offsets that count from `start`."""

    def read(offset: int, length: int) -> bytes:
        if remote:
            return bytes(remote.fetch(Span(path, start + offset, length), slot or Slot()))
        with open(path, "rb") as file:
            return os.pread(file.fileno(), length, start + offset).ljust(length, b"\0")

    return read
