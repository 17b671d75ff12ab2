"""The kernel benchmark reports what it promises. What the figures are is the benchmark's business."""

import json

from deltafin.bench.kernels import measure
from deltafin.settings import Settings


def test_it_reports_each_ratio_and_rate_as_a_number():
    figures = json.loads(json.dumps(measure(Settings.from_env(), seconds=0, bytes_per_format=1), allow_nan=False))
    ratios = [*(f"{name}_t1_of_read" for name in ("mxfp4", "int8", "bf16")), "mxfp4_t64_of_fma", "int8_t64_of_fma"]
    assert min(figures["ratios"][name] for name in ratios) > 0
    assert min(figures[name] for name in ("read_gb_s", "fma_gflop_s", "crc32c_gb_s", "quantize_int8_gb_s")) > 0
