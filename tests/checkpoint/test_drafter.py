"""The drafter's config and tensors: what fits is read, and all else is refused in a sentence."""

import contextlib
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import (
    EMBEDDING_NAME,
    WEIGHTS_NAME,
    DrafterConfig,
    check_names,
    drafter_specs,
)
from deltafin.checkpoint.releases import dspark_config, k3_config
from deltafin.errors import DeltafinError
from deltafin_bench import synthetic, writer
from deltafin_bench.synthetic import TINY_DRAFTER, write_drafter
from drafterkit import MINI_DRAFTER, drafter_goldens
from support import MINI

DOCUMENT = json.loads((MINI_DRAFTER / "config.json").read_text())
PUBLISHED_HEADER_BYTES = 7520
PUBLISHED_FILE_BYTES = 7_124_633_450


def shapes_in(folder):
    with safe_open(folder / WEIGHTS_NAME, "numpy") as file:
        names = file.keys()
        return {name: tuple(file.get_slice(name).get_shape()) for name in names}


def shapes_of(config):
    shapes = {spec.name: spec.shape for spec in drafter_specs(config)}
    return shapes | {EMBEDDING_NAME: (config.vocab_size, config.hidden_size)}


def test_the_published_sizes_give_the_published_file_and_rope():
    config = DrafterConfig.parse(dspark_config())
    config.check_fits(ModelConfig.parse(k3_config()), "here")
    data_bytes = 2 * sum(map(math.prod, shapes_of(config).values()))
    assert writer.LENGTH_BYTES + PUBLISHED_HEADER_BYTES + data_bytes == PUBLISHED_FILE_BYTES
    assert np.allclose(config.rope.frequencies(64), drafter_goldens()["real_rope.inv_freq"], rtol=1e-6, atol=0)
    golden = json.loads((MINI_DRAFTER / "golden.json").read_text())
    assert config.softmax_scale == pytest.approx(golden["real_softmax_scale"], rel=1e-12)


def test_the_specs_are_the_tensors_that_the_training_framework_wrote():
    config = DrafterConfig.load(MINI_DRAFTER)
    config.check_fits(ModelConfig.load(MINI), MINI_DRAFTER)
    assert shapes_in(MINI_DRAFTER) == shapes_of(config)


def test_a_random_drafter_fits_its_model(tmp_path):
    model = ModelConfig.parse(k3_config(**synthetic.TINY_SIZES))
    write_drafter(tmp_path, dspark_config(model, **TINY_DRAFTER))
    config = DrafterConfig.load(tmp_path)
    config.check_fits(model, tmp_path)
    assert shapes_in(tmp_path) == shapes_of(config)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "qwen3"}, "model_type = 'qwen3'"),
        ({"architectures": ["DFlashDraftModel"]}, "architectures"),
        ({"fc_norm": True}, "'fc_norm' = True, which Deltafin does not know"),
        ({"block_size": 5}, "'block_size' = 5"),
        ({"hidden_act": "situ"}, "hidden_act"),
        ({"mla_use_nope": True}, "mla_use_nope"),
        ({"num_key_value_heads": 1}, "num_key_value_heads"),
        ({"draft_vocab_size": 400}, "draft_vocab_size"),
        ({"mask_token_id": 832}, "mask_token_id"),
        ({"qk_rope_head_dim": 15}, "an even number"),
        ({"target_layer_ids": [1, 3, 5, 9]}, "ascending layers from 0 to 8"),
        ({"target_layer_ids": [3, 1, 5, 7]}, "ascending layers"),
        ({"target_layer_ids": [1, 3]}, "num_target_layers"),
        ({"rope_parameters": DOCUMENT["rope_parameters"] | {"rope_type": "default"}}, "rope_parameters.rope_type"),
        ({"rope_parameters": DOCUMENT["rope_parameters"] | {"truncate": False}}, "rope_parameters.truncate"),
        ({"hidden_size": 128, "target_hidden_size": 128}, "whose width is 128, but this model's is 64"),
        ({"vocab_size": 900, "draft_vocab_size": 900}, "whose vocabulary is 900, but this model's is 832"),
        ({"target_num_hidden_layers": 93}, "layers to tap is 93, but this model's is 9"),
    ],
)
def test_another_drafter_is_refused(change, words):
    with pytest.raises(DeltafinError) as refusal:
        DrafterConfig.parse(DOCUMENT | change).check_fits(ModelConfig.load(MINI), "there")
    assert words in str(refusal.value) and "; " in str(refusal.value)


def test_k31_has_no_drafter():
    with pytest.raises(DeltafinError, match=r"no drafter for Kimi K3\.1"):
        DrafterConfig.parse(dspark_config()).check_fits(ModelConfig.parse(k3_config(dsa_config={})), "there")


def test_a_missing_or_unknown_tensor_is_refused():
    config, names = DrafterConfig.parse(DOCUMENT), set(shapes_in(MINI_DRAFTER))
    check_names(config, names, "there")
    check_names(config, names - {EMBEDDING_NAME}, "there")
    with pytest.raises(DeltafinError, match=r"lacks the tensor final_norm\.weight"):
        check_names(config, names - {"final_norm.weight"}, "there")
    with pytest.raises(DeltafinError, match=r"has a tensor 'fc_norm\.0\.weight'"):
        check_names(config, names | {"fc_norm.0.weight"}, "there")


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.just("x") | st.lists(st.integers())


@given(st.sampled_from(sorted(DOCUMENT)), st.sampled_from(sorted(DOCUMENT["rope_parameters"])), VALUES)
def test_any_value_is_refused_or_gives_finite_frequencies(key, rope_key, value):
    for change in ({key: value}, {"rope_parameters": DOCUMENT["rope_parameters"] | {rope_key: value}}):
        with contextlib.suppress(DeltafinError):
            config = DrafterConfig.parse(DOCUMENT | change)
            assert np.isfinite([config.softmax_scale, *config.rope.frequencies(config.rope_dim)]).all()
