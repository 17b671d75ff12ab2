"""A shard as a row of parts: blocks of spine tensors, experts, and the rest, which only its sha256 needs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.header import ShardMap
from deltafin.checkpoint.weights import Block, Span, StoredTensor

REST_BLOCK_BYTES = 16 << 20  # part of the stored format, so it must not change


@dataclass(frozen=True)
class Part:
    offset: int  # in the shard
    length: int
    span: Span | None  # where it is stored, if it is
    unit: int | None = None  # for a spine block
    expert: tuple[int, int] | None = None  # layer and expert
    block: Block | None = None  # for a spine block that is stored, perhaps packed

    @property
    def crc32c(self) -> int | None:
        """Of the bytes as the shard has them."""
        if self.block:
            return self.block.released_crc32c
        return self.span.crc32c if self.span else None


def spine_tensors(config: ModelConfig, shard: ShardMap, folder: Path) -> Iterator[tuple[int, StoredTensor]]:
    """The shard's spine tensors with their units, as they lie in the shard."""
    for unit in layout.units(config):
        if unit < config.layers and not any(name.startswith(layout.layer_prefix(unit)) for name in shard.tensors):
            continue
        for spec in layout.unit_specs(config, unit):
            if spec.name in shard.tensors:
                dtype, offset = shard.tensors[spec.name]
                stored_as = layout.Format(dtype)
                yield unit, StoredTensor(spec, stored_as, folder / shard.name, offset, spec.block_rows(stored_as))


def rest_runs(config: ModelConfig, shard: ShardMap) -> list[tuple[int, int]]:
    """The offsets and lengths of what no loader reads: the header, A_log's padding and unused tensors."""
    used = [(tensor.offset, tensor.nbytes) for _, tensor in spine_tensors(config, shard, Path())]
    expert_bytes = layout.expert_bytes(config)
    used += [(offset, expert_bytes) for offsets in shard.experts.values() for offset in offsets]
    runs, end = [(0, shard.data_offset)], shard.data_offset
    for offset, length in [*sorted(used), (shard.size, 0)]:
        runs += [(start, min(REST_BLOCK_BYTES, offset - start)) for start in range(end, offset, REST_BLOCK_BYTES)]
        end = offset + length
    return runs


def shard_parts(
    config: ModelConfig,
    shard: ShardMap,
    stored_tensors: Mapping[str, StoredTensor],
    stored_expert: Callable[[int, int], Span | None],
    rest_spans: list[Span],
) -> list[Part]:
    """Every byte of the shard once, in order."""
    parts = [Part(*run, span) for run, span in zip(rest_runs(config, shard), rest_spans, strict=True)]
    for unit, source in spine_tensors(config, shard, Path()):
        stored = stored_tensors.get(source.spec.name)
        for block in (stored or source).blocks:
            offset = source.offset + block.first_row * source.row_bytes
            span, held = (block.span, block) if stored else (None, None)
            parts.append(Part(offset, block.released_bytes, span, unit=unit, block=held))
    length = layout.expert_bytes(config)
    for layer, offsets in shard.experts.items():
        parts += [Part(at, length, stored_expert(layer, n), expert=(layer, n)) for n, at in enumerate(offsets)]
    return sorted(parts, key=lambda part: part.offset)
