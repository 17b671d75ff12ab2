"""The doctor on the drafter: which one there is, and whether it would pay."""

import shutil
from dataclasses import replace

import pytest

from deltafin.checkpoint.drafter import DrafterConfig
from deltafin.checkpoint.releases import dspark_config
from deltafin.doctor.forecast import forecast_drafter
from deltafin.install.adopt import adopt
from deltafin.settings import Settings
from doctoring import by_name, case, machine
from drafterkit import MINI_DRAFTER
from support import MINI

DSPARK = DrafterConfig.parse(dspark_config())


def test_with_a_streamed_spine_it_gains_what_the_bytes_say_and_is_recommended():
    expected = forecast_drafter(case(), DSPARK)
    spine_gb, expert_gb = case().plan.streamed_bytes / 1e9, 25.83 / 16
    by_bytes = 2.87 * (spine_gb + 16 * expert_gb) / (spine_gb + 44 * expert_gb + 3.5)
    assert expected.plain_token_s / expected.token_s == pytest.approx(by_bytes, rel=0.03) and not expected.is_pinned
    assert expected.guesses in (3, 4) and expected.pays


@pytest.mark.parametrize(
    ("now", "hardware"), [({"ram_gb": 128}, (5, 100)), ({"local_share": 0.0}, (5, 40)), ({}, (50, 0.5))]
)
def test_it_is_not_recommended_where_a_wider_pass_costs_as_much_as_it_gives(now, hardware):
    if hardware[1] < 1:  # a processor that takes twice as long for two tokens
        compute = machine(*hardware).compute
        many = {name: 64 * seconds for name, seconds in compute.one_token_s.items()}
        hardware = replace(machine(*hardware), compute=replace(compute, many_tokens_s=many))
    else:
        hardware = machine(*hardware)
    assert not forecast_drafter(replace(case(**now), machine=hardware), DSPARK).pays


def test_it_is_pinned_only_after_the_spine():
    assert [forecast_drafter(case(gb), DSPARK).is_pinned for gb in (32, 128)] == [False, True]


@pytest.mark.slow
def test_a_named_drafter_is_checked_against_the_model_and_never_converted(examine_quickly, root, tmp_path):
    adopt(Settings.from_env(), MINI)
    document = examine_quickly()
    assert "None has been published" in by_name(document)["drafter"]["detail"] and document["drafter"] is None
    document = examine_quickly(K3_DRAFTER=MINI_DRAFTER)
    assert by_name(document)["drafter"]["status"] == "ok" and document["drafter"]["token_s"] > 0
    assert not (root / "k3-drafter").exists()
    shutil.rmtree(root)
    check = by_name(examine_quickly(K3_DRAFTER=MINI_DRAFTER, K3_RAM_GB=4))["drafter"]
    assert check["status"] == "problem" and "width" in check["detail"]
