"""The mini's vision tower, its pictures and goldens, and pictures made on the spot."""

import base64
import functools
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from deltafin import host
from support import MINI, REPO

MINI_VISION = REPO / "tests" / "data" / "mini-vision"
GOLDEN = json.loads((MINI_VISION / "golden" / "vision.json").read_text())
MOONSHOT = {"K3_IMAGE_UPRIGHT": "0", "K3_IMAGE_TOKENS": "0"}  # the settings that the goldens were made under


def golden_tensor(key):
    return _golden_tensors()[key]


def picture_bytes(name):
    """A golden picture, as "odd.png" or "pictures/odd.png"."""
    return (MINI_VISION / "pictures" / name.removeprefix("pictures/")).read_bytes()


def data_url(name):
    return "data:image/png;base64," + base64.b64encode(picture_bytes(name)).decode()


def copy_mini_vision(folder):
    """The mini with its tower, as a model folder."""
    for source in (MINI, MINI_VISION):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("golden", "pictures"), dirs_exist_ok=True)
    return folder


def noise(width, height, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encoded(image, format_name="PNG", **options):
    """The file of an array or of a Pillow image."""
    from PIL import Image

    image, file = Image.fromarray(image) if isinstance(image, np.ndarray) else image, io.BytesIO()
    if format_name == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, format_name, **options)
    return file.getvalue()


def peak_growth(work):
    """By how many bytes `work()` raises this process's resident memory, at its highest."""
    if sys.platform != "linux":
        pytest.skip("needs Linux, which can reset a process's peak")
    host.release_free_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = host.resident_bytes()
    work()
    return host.peak_resident_bytes() - before


@functools.cache
def _golden_tensors():
    return load_file(MINI_VISION / "golden" / "vision.safetensors")
