import json

import pytest

import gpus
from deltafin.bench import gpu as bench
from deltafin.settings import Settings


def test_without_a_gpu_the_section_says_why_it_is_skipped():
    assert bench.measure(Settings.from_env()) == {"skipped": "no GPU is in use"}


def test_kernels_are_reported_as_shares_of_the_read_rate_of_the_same_run(gpu):
    gpu.place(["int8 matmul"], fp16_from=1)
    report = json.loads(json.dumps(bench.measure_backend(gpu, gpus.SMALL, 8192), allow_nan=False))
    assert (gpu.on_cpu, gpu.fp16_from) == (set(), None)
    assert (report["device"], list(report["one_token"])) == (gpu.name, ["bf16", "int8", "mxfp4"])
    assert report["upload_gb_s"] > 0
    for kernel in report["one_token"].values():
        assert kernel["gb_s"] == pytest.approx(kernel["share_of_read"] * report["read_gb_s"])
        assert kernel["by_matrix_gb_s"] > 0
