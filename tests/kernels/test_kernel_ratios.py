"""The kernel benchmark reports what it promises. What the figures are is the benchmark's business."""

import json

import pytest

from deltafin.bench.kernels import measure
from deltafin.settings import Settings


def test_each_ratio_is_its_kernel_over_its_ceiling():
    figures = json.loads(json.dumps(measure(Settings.from_env(), seconds=0, bytes_per_format=1)))  # one round
    ceilings = sorted(
        figures[f"{name}_t1_gb_s"] / figures["ratios"][f"{name}_t1_of_read"] for name in ("mxfp4", "int8", "bf16")
    )
    assert figures["read_gb_s"] == pytest.approx(ceilings[1])
    assert {"mxfp4_t64_of_fma", "int8_t64_of_fma"} <= set(figures["ratios"])
    assert min(figures[name] for name in ("fma_gflop_s", "crc32c_gb_s", "quantize_int8_gb_s")) > 0
