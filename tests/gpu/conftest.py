import os
import sys

import pytest
import torch

import gpus

# Triton chooses between its interpreter and its compiler once, when it is imported, and torch may import it any time.
if not torch.cuda.is_available() and "triton" not in sys.modules:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="module", params=gpus.GPUS)
def any_gpu(request):
    with gpus.opened(request.param) as backend:
        yield backend


@pytest.fixture
def gpu(any_gpu):
    """Each GPU backend in turn, with its exact kernels."""
    any_gpu.use_fp16_from(None)
    return any_gpu


@pytest.fixture
def metal():
    with gpus.opened("emulated-metal") as backend:
        yield backend
