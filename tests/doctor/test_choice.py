"""The recommended set-up at K3's real size, on machines whose drives are given."""

import plistlib
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltafin import host
from deltafin.doctor.choice import NEARLY_AS_FAST, UNNOTICED_S, Needs, Placement, Site, choose, spreads
from deltafin.doctor.location import DriveMeter, InstallLocation, find_drafter, find_location
from deltafin.doctor.rates import DriveRate
from deltafin.doctor.recommendation import recommend
from deltafin.doctor.report import best_change
from deltafin.install import filesystem
from deltafin.install.component import SetupOptions
from deltafin.settings import Settings, SpineKind
from doctoring import case, machine

GB = 10**9
LAPTOP_16, MAC_64, MAC_128 = 10, 44.8, 89.6  # GiB: the default budgets of machines with that many GB
OUTSIDE, INSIDE = Path("/external"), Path("/internal")
SPINE_BYTES = {SpineKind.BF16: 114 * GB, SpineKind.PACKED: 201 * GB, SpineKind.INT8: 174 * GB, SpineKind.INT6: 161 * GB}
NEW = Needs({}, {}, SPINE_BYTES, 1446 * GB, 52 * GB, 7 * GB, 87 * GB)


def site(ram_gb, drives, needs=NEW, **changes):
    """`drives` gives each folder's GB/s and spare GB. The install is, or would be, in the first."""
    rates = {folder: DriveRate(folder, gb_s * GB, 0.0) for folder, (gb_s, _) in drives.items()}
    spare = {rates[folder]: gb * GB for folder, (_, gb) in drives.items()}
    now = case(ram_gb, compute_gb_s=100, local_share=float(not needs.experts), **changes)
    return Site(now, needs, rates, spare, list(drives), spreads(list(drives)))


@pytest.mark.parametrize(
    ("ram_gb", "drives", "expected"),
    [
        (MAC_64, {OUTSIDE: (3, 3800), INSIDE: (6, 500)}, ("packed", INSIDE, (OUTSIDE,), True)),
        (MAC_64, {OUTSIDE: (3, 3800), INSIDE: (6, 50)}, ("int6", OUTSIDE, (OUTSIDE,), True)),
        (MAC_64, {OUTSIDE: (3, 3800), INSIDE: (6, 120)}, ("packed", INSIDE, (OUTSIDE,), True)),
        (MAC_64, {INSIDE: (6, 500), OUTSIDE: (3, 3800)}, ("packed", INSIDE, (OUTSIDE,), True)),
        (MAC_128, {OUTSIDE: (6, 3800)}, ("int8", OUTSIDE, (OUTSIDE,), True)),
        (400, {OUTSIDE: (3, 1570)}, ("packed", OUTSIDE, (OUTSIDE,), True)),
        (MAC_64, {OUTSIDE: (3, 900), INSIDE: (3, 800)}, ("int6", OUTSIDE, (OUTSIDE, INSIDE), True)),
        (LAPTOP_16, {OUTSIDE: (3, 1800)}, ("int6", OUTSIDE, (OUTSIDE,), True)),
        (LAPTOP_16, {OUTSIDE: (1, 1800), INSIDE: (3, 250)}, ("packed", INSIDE, (OUTSIDE,), True)),
        (MAC_64, {INSIDE: (6, 500)}, ("packed", INSIDE, (INSIDE,), False)),
    ],
)
def test_it_takes_the_most_exact_set_up_that_is_nearly_as_fast_as_the_best(ram_gb, drives, expected):
    there = site(ram_gb, drives)
    assert choose(there) == Placement(*expected) and not there.lacking(choose(there))


def test_two_drives_that_read_at_once_make_the_lossless_spine_faster_than_int8_on_one():
    mac = site(MAC_64, {OUTSIDE: (3, 3800), INSIDE: (6, 500)})
    on_one = mac.forecast(Placement(SpineKind.INT8, OUTSIDE, (OUTSIDE,), True))
    assert on_one.token_s > 1.4 * mac.forecast(choose(mac)).token_s


def test_two_partitions_of_one_drive_do_not_read_at_once():
    two = site(MAC_64, {OUTSIDE: (3, 3800), INSIDE: (3, 500)})
    rates = {folder: replace(rate, device="disk0") for folder, rate in two.rates.items()}
    one = replace(two, rates=rates, spare={rates[folder]: two.spare[two.rates[folder]] for folder in rates})
    apart = Placement(SpineKind.PACKED, INSIDE, (OUTSIDE,), True)
    assert one.forecast(apart).token_s == pytest.approx(one.forecast(apart._replace(spine_dir=OUTSIDE)).token_s)
    assert choose(two).spine_dir == INSIDE and choose(one) == choose(site(MAC_64, {OUTSIDE: (3, 3800)}))


def apfs(container, store):
    return plistlib.dumps({"APFSContainerReference": container, "APFSPhysicalStores": [{"APFSPhysicalStore": store}]})


@pytest.mark.parametrize(
    ("on_mac", "source", "described", "expected"),
    [
        (True, "/dev/disk3s5", apfs("disk3", "disk0s2"), ("disk3", "disk0")),
        (True, "/dev/disk12s2", plistlib.dumps({"ParentWholeDisk": "disk12"}), ("/dev/disk12s2", "disk12")),
        (True, "/dev/disk4s1", b"<?xml version='1.0'?><plist><dict>", ("/dev/disk4s1", "")),
        (True, "/dev/disk4s1", b"", ("/dev/disk4s1", "")),
        (True, "//me@nas/share", b"", ("", "")),
        (False, "/dev/mapper/home", b"crypt home\npart nvme0n1p3\ndisk nvme0n1\n", ("/dev/mapper/home", "nvme0n1")),
        (False, "/dev/md0", b"raid0 md0\ndisk sdb\ndisk sda\n", ("/dev/md0", "sda sdb")),
        (False, "tmpfs", b"", ("", "")),
    ],
)
def test_the_system_names_the_space_and_the_drive_under_a_folder(on_mac, source, described, expected, monkeypatch):
    def run(command, timeout_s):
        table = f"Filesystem 512-blocks Used Available Capacity Mounted on\n{source} 9 1 8 12% /My Drive\n"
        return subprocess.CompletedProcess(command, 0, table if command[0] == "df" else described.decode(), "")

    monkeypatch.setattr(host, "ON_MAC", on_mac)
    monkeypatch.setattr(host, "run", run)
    assert host.storage_of(OUTSIDE) == expected


def test_volumes_that_share_their_space_are_one_drive_and_partitions_share_a_device(tmp_path, monkeypatch):
    storage = {"data": ("disk3", "disk0"), "models": ("disk3", "disk0"), "exfat": ("/dev/disk0s4", "disk0")}
    location, _ = find_location(Settings.from_env())
    monkeypatch.setattr(filesystem, "drive_of", lambda folder: list(storage).index(folder.name))
    monkeypatch.setattr(host, "storage_of", lambda folder: storage[folder.name])
    monkeypatch.setattr(DriveMeter, "_read_rate", lambda self, location, folder: DriveRate(folder, 3e9, 0.0))
    for name in storage:
        (tmp_path / name).mkdir()
    meter = DriveMeter(None)
    data, models, exfat = (meter.measure(location, tmp_path / name) for name in storage)
    assert data == models != exfat and data.device == exfat.device == "disk0"


def test_with_no_room_for_anything_it_says_what_the_smallest_mode_lacks():
    there = site(MAC_64, {INSIDE: (6, -20)})
    assert not choose(there).is_full and list(there.lacking(choose(there)).values()) == [(114 + 52 + 20) * GB]


def test_an_install_moves_only_what_gains_by_it_and_needs_no_room_to_stay():
    spines = {kind: nbytes - 114 * GB for kind, nbytes in SPINE_BYTES.items()}
    installed = Needs({OUTSIDE: 114 * GB}, {OUTSIDE: 1446 * GB}, spines, 0, 0, 0)
    mac = site(MAC_64, {OUTSIDE: (3, 200), INSIDE: (6, 500)}, installed)
    assert choose(mac) == ("packed", INSIDE, (OUTSIDE,), True, False)
    assert mac.growth(choose(mac)) == {mac.rates[INSIDE]: 201 * GB}
    little_faster = site(400, {OUTSIDE: (3, 200), INSIDE: (3.2, 1000)}, installed)
    assert choose(replace(little_faster, expert_dirs=[(OUTSIDE,), (INSIDE,)]))[1:3] == (OUTSIDE, (OUTSIDE,))
    assert choose(site(MAC_64, {OUTSIDE: (3, -90)}, installed)) == ("bf16", OUTSIDE, (OUTSIDE,), True, False)


drive = st.tuples(st.floats(0.3, 12), st.integers(0, 4000))


@settings(max_examples=6)
@given(st.sampled_from([8, MAC_64, 90]), drive, drive)
def test_nothing_that_has_room_is_much_faster_than_the_choice(ram_gb, first, second):
    there = site(ram_gb, {OUTSIDE: first, INSIDE: second})
    chosen = choose(there)
    with_room = [each for full in (True, False) for each in there.placements(full) if not there.lacking(each)]
    assert chosen.spine is not SpineKind.INT4 and (chosen in with_room or not with_room)
    for other in with_room:
        assert there.forecast(chosen).token_s <= NEARLY_AS_FAST * there.forecast(other).token_s + UNNOTICED_S


@pytest.fixture
def on_a_mac(root, monkeypatch):
    """Recommends for a root on an external drive, with the user's data folder on the internal one."""

    class Meter:
        def measure(self, location, folder):
            return DriveRate(root, 3e9, 0.0) if folder.is_relative_to(root) else DriveRate(Path.home(), 6e9, 0.0)

    def run(external_gb=3900, internal_gb=600, options=None, **changes):
        def free_bytes(path):
            return GB * (external_gb if path.is_relative_to(root) else internal_gb)

        monkeypatch.setattr(filesystem, "free_bytes", free_bytes)
        location, _ = find_location(replace(Settings.from_env(), ram_gb=MAC_64, **changes))
        location = InstallLocation(location.install, options=options)
        now = location.case(location.settings, machine(3, 100))
        return recommend(location, now, location.full_download, find_drafter(location)[0], Meter())

    return run


def test_a_mac_is_told_in_words_to_put_the_packed_spine_on_its_internal_drive(on_a_mac, root):
    found = on_a_mac()
    rows = found.rows()
    assert found.placement.spine_dir.parent == Settings.from_env().user_data_dir
    assert rows["Spine"].startswith("packed, which is lossless") and str(root) in rows["Experts"]
    assert rows["Download"].startswith("1.56 TB, about 4.3 h") and rows["Lossy"].startswith("nothing")
    assert "1.45 TB of the 3.90 TB free" in rows["Space"] and "min for a short answer" in rows["Wait"]
    as_is = replace(found.site.case, local_share=1.0)
    assert "setup_k3.py --recommended" in best_change(found.location, as_is, found)


def test_the_bf16_spine_that_goes_again_may_borrow_the_reserve_and_a_lossy_plan_names_the_exact_one(on_a_mac):
    assert on_a_mac(internal_gb=220).placement.spine == "packed"
    cramped = on_a_mac(internal_gb=200)
    assert cramped.placement.spine.is_lossy
    assert re.search(r"packed spine would take 9\.\d s a token, if you free 13\.\d GB", cramped.rows()["Lossy"])


def test_a_folder_that_the_settings_name_is_kept_to_and_the_users_lossy_choices_are_named(on_a_mac, root):
    found = on_a_mac(spine_dir=root / "spine", experts=12)
    assert found.placement[:2] == ("int6", root / "spine")
    assert found.rows()["Lossy"].startswith("the int6 spine, and your K3_EXPERTS=12.")


def test_a_drive_too_small_for_the_model_streams_and_is_told_what_to_free(on_a_mac):
    found = on_a_mac(external_gb=500, internal_gb=20)
    assert found.as_json()["mode"] == "stream" and not found.shortfall and found.download_bytes < 120 * GB
    assert "To hold them all, free 1.16 TB" in found.rows()["Experts"]
    assert "you would have to free only" in found.rows()["2-bit"] and "in every layer" in found.rows()["2-bit"]


def test_the_fewest_2_bit_layers_that_make_room_are_offered_with_their_loss_and_not_taken(on_a_mac):
    assert on_a_mac(1750, 0).two_bit_offer is None
    found = on_a_mac(1500, 0)
    offer, words = found.two_bit_offer, found.rows()["2-bit"]
    assert not found.placement.is_full and not found.lossy and found.as_json()["two_bit_layers"] == []
    assert offer.layers == list(range(1, 33)) and "--recommended --two-bit 1-32`" in words and "88 to 90%" in words
    taken, fewer = (on_a_mac(1500, 0, SetupOptions(two_bit=layers)) for layers in (offer.layers, offer.layers[:-1]))
    assert f"would fit in {taken.placement.expert_dirs[0]}," in words and taken.placement.is_full
    assert taken.case.token_s == pytest.approx(offer.token_s)
    assert taken.site.keep_free == 100 * GB > fewer.site.keep_free and "2-bit" not in taken.rows()
    assert "2-bit experts in layers 1-32" in taken.rows()["Lossy"] and "88 to 90%" in taken.rows()["Lossy"]


def test_an_empty_1_tb_drive_is_offered_every_layer_unless_the_user_keeps_more_free(on_a_mac):
    assert "--recommended --two-bit`" in on_a_mac(1000, 0).rows()["2-bit"]
    taken = on_a_mac(1000, 0, SetupOptions(two_bit="all"))
    assert taken.placement.is_full and not taken.shortfall and "shrinks to 5.0 GB" in taken.rows()["Space"]
    assert taken.download_bytes == pytest.approx(913 * GB, rel=0.01)
    assert on_a_mac(1000, 0, SetupOptions(keep_free=100 * GB)).two_bit_offer.token_s is None


def test_the_drafter_is_taken_where_it_pays_unless_it_is_turned_off(on_a_mac):
    without_internal = on_a_mac(internal_gb=0, pin_layers=0)
    assert without_internal.placement.drafter and without_internal.rows()["Drafter"].startswith("yes")
    off = on_a_mac(internal_gb=0, pin_layers=0, spec=False)
    assert not off.placement.drafter and "turned off by K3_SPEC" in off.rows()["Drafter"]
    assert without_internal.download_bytes - off.download_bytes == pytest.approx(4.8 * GB, rel=0.02)
