"""The vision tower's time for a picture of the default size, against the prefill of that picture's tokens.

Together they would take most of an hour on a small machine, so each side is timed in part and scaled up:

- The tower has its real width and the picture its real size, and weights are read from the drive. It runs with no
  blocks, which times the embedding and the projector, and with a few. All blocks have one shape, so they cost the same.
- The prefill is a short prompt on the slice, in RAM, scaled by the weights that all the tokens are multiplied by. An
  expert gets about as many tokens there as in the picture's pass through K3.

The real prefill also reads its weights from the drive, and attends over a longer context, so the ratio errs high.
"""

import contextlib
import math
import statistics
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.layout import Role
from deltafin.checkpoint.releases import k3_config
from deltafin.checkpoint.vision import Preprocessor, TowerConfig, tower_specs
from deltafin.checkpoint.weights import StoredTensor
from deltafin.install import filesystem
from deltafin.kernels import native
from deltafin.model.vision import Tower, multiply_adds, tower_bytes
from deltafin.pictures.picture import Picture, Size
from deltafin.storage.drive import Reader
from deltafin_bench import disk, full_size, synthetic, writer
from deltafin_bench.findings import Findings, by_round
from deltafin_bench.runner import Runner
from deltafin_bench.workbench import Workbench, model_bytes, require_memory

TIMED_BLOCKS = 2


def measure(bench: Workbench) -> Findings:
    sizes, folder, library = bench.sizes, bench.folder / "vision", native.load(bench.settings)
    config = TowerConfig.parse(synthetic.with_tower(k3_config(**sizes.full), **sizes.tower))
    assert config is not None
    picture, part = _picture(sizes.picture_tokens), replace(config, layers=TIMED_BLOCKS)
    require_memory(model_bytes(bench.config, bench.spine) + tower_bytes(config, picture))
    tensors, reader = _generate(part, folder, library), Reader(library.crc32c, "run the benchmark again")
    whole_work = picture.tokens * _token_weights(full_size.config_of(sizes))
    scale = whole_work / (sizes.prefill_tokens * _token_weights(bench.config))
    tower_s, prefill_s = [], []
    with contextlib.closing(Runner(bench.installed())) as runner:
        bench.require_whole(runner.engine.plan)
        runner.load(bench.prompt(sizes.loading_tokens))
        towers = [Tower(c, tensors, reader, runner.engine.model.backend) for c in (replace(part, layers=0), part)]
        for _ in sizes.rounds("The vision tower", 25):
            ends_s, part_s = (_seconds(tower, picture) for tower in towers)
            tower_s.append(ends_s + max(0.0, part_s - ends_s) * config.layers / TIMED_BLOCKS)
            prefill_s.append(scale * runner.run(bench.prompt(sizes.prefill_tokens), 1).seconds[0])
    filesystem.delete(folder)
    figures = {
        "picture_tokens": picture.tokens,
        "scaled_tower_s": tower_s,
        "scaled_prefill_s": prefill_s,
        "tower_gflop_s": 2 * multiply_adds(config, picture.rows * picture.columns) / statistics.median(tower_s) / 1e9,
        "planned_tower_mib": tower_bytes(config, picture) / 2**20,
    }
    note = (
        f"The tower's time is scaled up from {TIMED_BLOCKS} of its {config.layers} blocks, and the picture's prefill "
        f"from {sizes.prefill_tokens} tokens on the slice in RAM."
    )
    return Findings(figures, {"tower_of_prefill": by_round(tower_s, prefill_s)}, [note])


def _seconds(tower: Tower, picture: Picture) -> float:
    started = time.perf_counter()
    tower.features(picture)
    return time.perf_counter() - started


def _token_weights(config: ModelConfig) -> int:
    """The weights that the layers multiply each token of a prompt by."""
    specs = (spec for layer in range(config.layers) for spec in layout.unit_specs(config, layer))
    spine = sum(math.prod(spec.shape) for spec in specs if spec.role is not Role.VECTOR)
    expert = sum(matrix.rows * matrix.columns for matrix in layout.released_expert_format(config).matrices)
    return spine + len(config.moe_layers) * config.experts_per_token * expert


def _picture(tokens: int) -> Picture:
    """A square of noise."""
    preprocessor = Preprocessor.parse(synthetic.k3_preprocessor())
    side = math.isqrt(tokens) * preprocessor.token_side
    rgb = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    return Picture.of(rgb, Size(side, side), "", preprocessor)


def _generate(config: TowerConfig, folder: Path, library: native.Library) -> list[StoredTensor]:
    """Random weights with checksums, as an install has them."""
    path, specs, tensors = folder / "tower.safetensors", tower_specs(config), []
    entries = [writer.Entry(spec.name, spec.format.value, spec.shape) for spec in specs]
    folder.mkdir(parents=True)
    writer.write_shard(path, entries, synthetic.RandomValues(0))
    offset = len(writer.shard_header(entries))
    for spec in specs:
        tensor = StoredTensor(spec, spec.format, path, offset, spec.block_rows(spec.format))
        stored = (np.fromfile(path, np.uint8, block.span.length, offset=block.span.offset) for block in tensor.blocks)
        tensors.append(replace(tensor, checksums=[library.crc32c(data) for data in stored]))
        offset += tensor.nbytes
    disk.evict(folder)
    return tensors
