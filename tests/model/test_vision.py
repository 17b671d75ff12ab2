"""The vision tower: Moonshot's goldens, a plain fp64 tower on other shapes, and one set of bits."""

import hashlib
import itertools
from dataclasses import replace

import ml_dtypes  # noqa: F401  (it teaches NumPy the bfloat16 of the shards)
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import plain_tower
from checkpoints import tiny_config
from deltafin import host
from deltafin.checkpoint.folder import FolderWeights
from deltafin.errors import Cancelled, DeltafinError
from deltafin.model import vision
from deltafin.model.vision import TOWER_ARITHMETIC, Rope, Tower
from deltafin.pictures.picture import Picture, Size
from deltafin.pictures.reader import PictureReader
from deltafin.settings import Settings
from deltafin.storage.drive import Reader
from deltafin_bench.synthetic import TINY_TOWER, k3_preprocessor, with_tower, write_checkpoint
from gpus import opened
from kernel_cases import agreed, backend, library, same_bits
from visionkit import GOLDEN, MOONSHOT, copy_mini_vision, golden_tensor, noise, peak_growth, picture_bytes

# Of alpha.png's features. Saved states rely on these bits, so if one changes, so must TOWER_ARITHMETIC.
DIGESTS = {"tower-1, cpu-1": "088c5352401fdb86"}


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    return FolderWeights(copy_mini_vision(tmp_path_factory.mktemp("mini-vision"))).vision()


def reader():
    return Reader(library().crc32c, "fetch it again")


def tower(weights, on=None, tensors=None):
    return Tower(weights.tower, tensors or weights.tensors, reader(), on or backend())


def golden_picture(weights, name):
    return PictureReader(weights.preprocessor, Settings.from_env(MOONSHOT)).read(picture_bytes(name), name)


def random_tower(folder, **sizes):
    document = with_tower(tiny_config(), **TINY_TOWER | sizes)
    merge, patch = (document["vision_config"][key] for key in ("merge_kernel_size", "patch_size"))
    preprocessor = k3_preprocessor(patch_size=patch, merge_kernel_size=merge[0])
    write_checkpoint(folder, document, preprocessor=preprocessor)
    return FolderWeights(folder).vision()


def random_picture(weights, width, height):
    return Picture.of(noise(width, height), Size(width, height), "", weights.preprocessor)


def largest_error(result, key):
    return np.abs(result.numpy().ravel() - golden_tensor(key).ravel()).max()


@pytest.mark.parametrize("name", GOLDEN["pictures"])
def test_features_are_moonshots(mini, name):
    features = tower(mini).features(golden_picture(mini, name))
    assert features.shape == golden_tensor(f"{name}.features").shape
    assert largest_error(features, f"{name}.features") < 2e-5


def test_the_stages_on_the_way_are_moonshots(mini):
    run = vision._Run(tower(mini), golden_picture(mini, "odd.png"), float)
    embedded = run.embed()
    assert largest_error(embedded, "odd.png.embedded") < 1e-6
    in_squares = run.encode(embedded).view(2, 2, 5, 2, -1).transpose(1, 2).contiguous()
    assert largest_error(in_squares, "odd.png.tower") < 5e-5


@pytest.mark.parametrize(
    ("sizes", "width", "height"),
    [
        ({"patch_size": 2}, 90, 70),  # more patches than one step takes
        ({"patch_size": 1, "qkv_hidden_size": 256, "vt_intermediate_size": 1100}, 512, 2),
        ({"patch_size": 3, "merge_kernel_size": [3, 3], "vt_hidden_size": 21}, 10, 40),
        ({"patch_size": 5, "merge_kernel_size": [1, 1], "init_pos_emb_height": 1, "qkv_hidden_size": 8}, 12, 33),
    ],
)
def test_other_shapes_give_what_a_plain_tower_does(tmp_path, sizes, width, height):
    weights = random_tower(tmp_path, **sizes)
    picture, values = random_picture(weights, width, height), {}
    for path in {tensor.path for tensor in weights.tensors}:
        values |= load_file(path)
    expected = plain_tower.features(weights.tower, values, picture.patches(), picture.rows, picture.columns)
    assert (tower(weights).features(picture) - expected).abs().max() < 2e-5


def test_the_rotation_is_exact_to_the_last_of_512_places():
    x = torch.tensor([1.0, 0.0]).repeat(512, 64)
    turned = Rope(1, 512, 128).turn(x, torch.empty_like(x)).view(512, 32, 4)
    angles = torch.arange(512.0).double()[:, None] * 10000 ** (-torch.arange(32).double() / 32)
    assert (turned[..., :2] - torch.stack([angles.cos(), angles.sin()], -1)).abs().max() < 3.1e-8


def test_the_bits_are_the_same_with_any_kernel_threads_and_approx(mini):
    picture = golden_picture(mini, "alpha.png")
    exact = agreed(lambda on: tower(mini, on).features(picture))
    assert same_bits(tower(mini, backend(approx=True)).features(picture), exact)
    assert hashlib.sha256(exact.numpy().tobytes()).hexdigest()[:16] == DIGESTS[TOWER_ARITHMETIC]


def test_the_bits_depend_on_neither_steps_blocks_nor_earlier_pictures(mini, monkeypatch):
    picture, used = golden_picture(mini, "alpha.png"), tower(mini)
    expected = used.features(picture)
    used.features(golden_picture(mini, "grey.png"))
    assert same_bits(used.features(picture), expected)
    monkeypatch.setattr(vision, "STEP_ROWS", 7)
    monkeypatch.setattr(vision, "STEP_QUERIES", 11)
    in_blocks = [replace(tensor, block_rows=min(tensor.block_rows, 19)) for tensor in mini.tensors]
    assert same_bits(tower(mini, tensors=in_blocks).features(picture), expected)


def test_under_a_gpu_the_tower_gives_the_cpus_bits(mini):
    picture = golden_picture(mini, "odd.png")
    with opened("foreign-metal") as gpu:
        features = tower(mini, gpu).features(picture)
    assert features.is_cpu and same_bits(features, tower(mini).features(picture))


@pytest.mark.slow
@pytest.mark.parametrize("side", [28, 896])
def test_at_k3s_width_the_tower_stays_within_its_plan_and_gives_it_back(tmp_path, side):
    sizes = with_tower(tiny_config(), vt_num_hidden_layers=1)["vision_config"]
    weights = random_tower(tmp_path, **sizes)
    picture = random_picture(weights, side, side)
    tower(weights).features(random_picture(weights, 1, 1))  # loads the code
    host.release_free_memory()
    before, planned = host.resident_bytes(), vision.tower_bytes(weights.tower, picture)
    assert planned / 3 < peak_growth(lambda: tower(weights).features(picture)) < planned
    host.release_free_memory()
    assert host.resident_bytes() - before < 8 << 20


def test_progress_rises_in_small_steps_to_one_and_can_stop_the_tower(mini):
    picture, told = golden_picture(mini, "alpha.png"), [0]
    expected = tower(mini).features(picture, told.append)
    assert told[-1] == 1 and all(0 < after - before < 0.1 for before, after in itertools.pairwise(told))

    def stop(done):
        if done > 0.5:
            raise Cancelled

    stopped = tower(mini)
    with pytest.raises(Cancelled):
        stopped.features(picture, stop)
    assert same_bits(stopped.features(picture), expected)


def test_a_wrong_checksum_is_refused(mini):
    tensors = [*mini.tensors[:4], replace(mini.tensors[4], checksums=[1]), *mini.tensors[5:]]
    with pytest.raises(DeltafinError, match=r"is damaged .*; fetch it again"):
        tower(mini, tensors=tensors).features(golden_picture(mini, "dot.png"))
