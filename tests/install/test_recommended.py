"""`setup_k3.py --recommended` as people run it, and the root that setup records."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import installing
import support
import warm
from deltafin import host
from deltafin.checkpoint import layout
from deltafin.checkpoint.config import ModelConfig
from deltafin.checkpoint.drafter import WEIGHTS_NAME
from deltafin.doctor import rates
from deltafin.doctor.location import DriveMeter, check_memory, find_location
from deltafin.install.maintenance import read_status, verify
from deltafin.install.manifest import Manifest
from deltafin.install.spine_file import file_bytes
from deltafin.settings import Settings, SpineKind, remember
from drafterkit import MINI_DRAFTER
from installing import NO_FLOOR, expert_files, given_install, setup_script

# Shortens the measurements and fixes their outcome, and then runs a script. It kills that before its nth rename.
QUICKLY = (
    """
import json, os, pathlib
from deltafin import host
from deltafin.doctor import rates
rates.MOST_SPANS, rates.SPAN_BYTES = 1, 16384
rates.read_rate = lambda folder, *_: rates.DriveRate(folder, 0.5e9, 0.0)
one = dict.fromkeys((each.value for each in rates.native.FORMAT_CODES), 1e-10)
many = {name: float(os.environ.get("MANY_TOKENS_TAKE", 64)) * seconds for name, seconds in one.items()}
rates.compute_rate = lambda *_: rates.ComputeRate(1, one, many)
host.mounted_drives = lambda: list(map(pathlib.Path, json.loads(os.environ.get("MOUNTED", "[]"))))
host.mount_table = lambda: os.environ.get("MOUNT_TABLE", "")
os.fsync = os.fstat
if free := os.environ.get("FREE_BYTES"):
    rates.filesystem.free_bytes = lambda path: int(free)
if edited := os.environ.get("EDITED_MEANWHILE"):
    from deltafin.doctor import setup
    def set_up(*arguments, real=setup.set_up):
        with open(edited, "a") as file:
            print("K3_EFFORT=high", file=file)
        return real(*arguments)
    setup.set_up = set_up
"""
    + installing.KILLER
)


@pytest.fixture(autouse=True)
def small_model(hub, monkeypatch):
    monkeypatch.setenv("K3_MODELING", "builtin")
    hub.serve(installing.tiny())


def recommended(*arguments, typed=None, typed_ahead="", killed_at=0, **variables):
    """With `typed`, its input is a terminal, where each line is typed once a question has been asked."""
    command = [sys.executable, "-c", QUICKLY, str(killed_at), "setup_k3.py", "--recommended", *NO_FLOOR]
    options = {"cwd": support.TOOLS, "env": os.environ | {name: str(value) for name, value in variables.items()}}
    if typed is None:
        return warm.run([*command, *map(str, arguments)], **options)
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(typed_ahead.encode())
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with warm.start([*command, *map(str, arguments)], stdin=stdin, text=True, **pipes, **options) as process:
            said = b""
            for number, line in enumerate(typed.splitlines(keepends=True), 1):
                while said.count(b"Press Enter") < number and (more := os.read(process.stderr.fileno(), 4096)):
                    said += more
                keys.write(line.encode())
            out, err = process.communicate(timeout=120)
    return subprocess.CompletedProcess(command, process.returncode, out, said.decode() + err)


def succeeded(result):
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result


def new_terminal():
    return Settings.load({name: value for name, value in os.environ.items() if name != "DELTAFIN_ROOT"})


def weights_asked_for(hub):
    return [name for name, _ in hub.ranges() if name != WEIGHTS_NAME]


def assert_nothing_written(tmp_path):
    assert not list(tmp_path.iterdir()) and not list(Path.home().iterdir())


def test_one_command_installs_converts_checks_and_is_remembered(root, hub):
    result = succeeded(recommended("--yes"))
    assert "packed, which is lossless" in result.stdout and "K3_EFFORT is set to low" in result.stdout
    assert "MB/s. That speed is assumed" in result.stdout
    assert "Checked: The model runs" in result.stdout and "int8" not in result.stdout + result.stderr
    later = new_terminal()
    assert (later.root, later.spine, later.effort) == (root, "packed", "low")
    status = read_status(later)
    assert status.complete and [kind for kind in SpineKind if status.spines[kind].count] == [SpineKind.PACKED]
    hub.forget()
    again = succeeded(recommended("--yes"))
    assert "Download  nothing." in again.stdout and not hub.ranges()


def test_a_dry_run_and_a_run_that_nobody_can_agree_to_leave_nothing(root, tmp_path, hub):
    plan = json.loads(succeeded(recommended("--dry-run", "--json")).stdout)
    assert (plan["root"], plan["mode"], plan["spine"], plan["lossy"]) == (str(root), "full", "packed", [])
    assert plan["download_bytes"] == pytest.approx(installing.model_bytes(installing.tiny()), rel=0.25)
    unasked = recommended(MOUNT_TABLE=f"/dev/disk4s2 on {tmp_path} (exfat, local)")
    support.assert_refused(unasked, "--yes")
    assert "The plan:" in unasked.stderr and f"{root} is on exFAT" in unasked.stderr and not weights_asked_for(hub)
    assert_nothing_written(tmp_path)


@pytest.mark.parametrize("typed", ["yse\nn\n", "\x04"])
def test_a_plan_that_is_declined_changes_nothing_whatever_was_typed_while_it_measured(typed, tmp_path):
    result = recommended(typed=typed, typed_ahead="\n\ny")
    assert result.returncode == 1 and "Nothing was changed" in result.stderr
    assert_nothing_written(tmp_path)


def test_on_a_terminal_another_folder_can_be_chosen_and_what_would_override_it_is_named(root, tmp_path):
    (tmp_path / "file").touch()
    chosen, dragged = tmp_path / "my drive", str(tmp_path / "my\\ drive")
    result = succeeded(recommended(typed=f"{tmp_path / 'file'}\n{dragged} \n\n", K3_SPINE="int4", K3_EFFORT="high"))
    assert "is not a folder that you can write to" in result.stderr
    assert expert_files(chosen) and not root.exists()
    assert (new_terminal().root, new_terminal().effort) == (chosen, "high") and "stays high" in result.stdout
    assert all(f"run `unset {name}`" in result.stderr for name in ("DELTAFIN_ROOT", "K3_SPINE"))


def test_a_remembered_spine_is_named_before_it_is_replaced_and_an_edit_during_the_download_stands(root):
    settings = Settings.load()
    remember(settings, {"K3_SPINE": "int4"})
    result = succeeded(recommended("--yes", EDITED_MEANWHILE=settings.root_file))
    assert f"takes the place of K3_SPINE=int4 ({settings.root_file}, line 2)" in result.stdout
    assert (new_terminal().spine, new_terminal().effort) == ("packed", "high")


def test_an_install_on_a_mounted_drive_is_offered_in_place_of_a_second_download(root, tmp_path, hub):
    there = tmp_path / "drive" / "k3"
    given_install(source=installing.tiny(), DELTAFIN_ROOT=there)
    hub.forget()
    result = succeeded(recommended(typed=f"{there}\n\n", MOUNTED=json.dumps([str(there.parent)])))
    assert result.stderr.count(f"There is an install in {there};") == 1
    assert new_terminal().root == there and not root.exists() and not weights_asked_for(hub)


def test_an_install_is_improved_with_nothing_fetched_twice_and_nothing_deleted(hub, root):
    hub.serve(support.MINI)
    hub.serve_drafter(MINI_DRAFTER)
    given_install("stream", layers=range(1, 7))
    missing = read_status(installing.settings()).experts.missing_bytes
    result = succeeded(recommended("--yes", MANY_TOKENS_TAKE=1, K3_PIN_LAYERS=0))
    runs = [text.removeprefix("bytes=").split("-") for name, text in hub.ranges() if name != WEIGHTS_NAME]
    assert sum(int(last) - int(first) + 1 for first, last in runs) == missing
    status = read_status(new_terminal())
    assert "Drafter   yes" in result.stdout and status.drafter_bytes, result.stdout
    assert status.spines[SpineKind.BF16].complete and "--remove bf16" in result.stdout
    installing.assert_golden(K3_SPINE="packed")


@pytest.fixture
def cramped(two_bit_source, monkeypatch):
    """Room for the spine and the 2-bit experts (1.2 MB), and not for the exact ones (1.9 MB)."""
    config = ModelConfig.load(support.MINI_2BIT / "model")
    spine_bytes = sum(file_bytes(config, unit, SpineKind.BF16) for unit in layout.units(config))
    monkeypatch.setenv("FREE_BYTES", str(spine_bytes + 1_650_000))


def two_bit_layers():
    return sorted(Manifest.load(new_terminal()).two_bit_wanted)


def test_2_bit_experts_are_offered_where_the_exact_ones_do_not_fit_and_are_taken_only_at_the_users_word(cramped):
    unasked = succeeded(recommended("--yes")).stdout
    assert "--recommended --two-bit --min-free-gb 0`" in unasked and "88 to 90%" in unasked and not two_bit_layers()
    asked = succeeded(recommended(typed="2-bit\n\n", FREE_BYTES=1_650_000))
    assert "two-bit for the plan with 2-bit experts" in asked.stderr and two_bit_layers() == [1, 2, 3]
    assert "Lossy     2-bit experts in layers 1-3. Others" in asked.stdout and "Checked: The model runs" in asked.stdout
    assert read_status(new_terminal()).complete


@pytest.mark.slow
def test_enter_does_not_take_the_offer_and_a_stopped_plan_keeps_the_layers_that_were_asked_for(cramped, root):
    succeeded(recommended(typed="\n", typed_ahead="two-bit\n\n"))
    assert not two_bit_layers()
    shutil.rmtree(root)
    shutil.rmtree(Path.home() / ".config")
    assert recommended("--yes", "--two-bit", "1-2", killed_at=5).returncode == -signal.SIGKILL
    assert not (Manifest.load(new_terminal()) or Manifest()).two_bit_wanted  # so only the plan knows of them
    assert "The plan that was begun" in succeeded(recommended("--yes")).stdout and two_bit_layers() == [1, 2]
    back = succeeded(recommended("--dry-run", "--two-bit", "none", FREE_BYTES=""))
    assert "Deleted: " in back.stdout and "Lossy     nothing" in back.stdout


def test_the_doctor_takes_each_layers_own_experts_and_reads_files_in_place_without_writing(two_bit_source, monkeypatch):
    folder = support.MINI_2BIT / "gguf"
    installing.install(None, folder=support.MINI_2BIT / "model", two_bit=[2, 3], two_bit_from=folder)
    monkeypatch.setattr(rates, "READING_S", 0.01)
    monkeypatch.setattr(rates, "scratch_spans", None)
    location, check = find_location(installing.settings())
    with installing.weights() as weights:
        assert list(location.expert_formats.values()) == list(weights.expert_formats)
    exact, second, third = (each.nbytes for each in location.expert_formats.values())
    ((_, share),) = DriveMeter(None).machine(location, None).two_bit_drives
    assert second < third < exact and share == pytest.approx((second + third) / (exact + second + third))
    assert DriveMeter(None).measure(location, folder).folder == folder and "lossy, in layers 2-3" in check.detail


def test_2_bit_experts_go_beside_an_adopted_folder_and_count_against_the_space_of_the_root(two_bit_source, root):
    words = "--from", support.MINI_2BIT / "model", "--two-bit", "2-3"
    refused = recommended("--yes", *words, FREE_BYTES=100_000)
    support.assert_refused(quiet(refused), "not enough space", f"on the drive of {root}")
    assert f"The 2-bit ones are downloaded to {root}." in succeeded(recommended("--yes", *words)).stdout
    assert two_bit_layers() == [2, 3] and read_status(new_terminal()).complete
    again = json.loads(succeeded(recommended("--dry-run", "--json")).stdout)
    assert (again["two_bit_layers"], again["download_bytes"], again["moved_bytes"]) == ([2, 3], 0, 0)


def test_the_memory_of_a_running_model_counts_as_free_and_no_second_one_is_started(monkeypatch):
    given_install(source=installing.tiny())
    location, _ = find_location(installing.settings())
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 0)
    monkeypatch.setattr(host, "resident_bytes", lambda: 0)
    assert check_memory(location)[0] is None
    with installing.weights():
        assert check_memory(location)[0].ram_gb > 1
        result = succeeded(recommended("--yes"))
    assert "start it again afterwards" in result.stdout and "Running the model" not in result.stderr
    assert new_terminal().spine == "packed"


def test_the_known_answer_is_checked_without_the_users_lossy_settings(monkeypatch):
    from deltafin.doctor import known_answer, setup

    monkeypatch.setattr(known_answer, "check", lambda _, settings: (settings.spine, settings.experts, settings.approx))
    lossy = installing.settings(K3_SPINE="packed", K3_EXPERTS="4", K3_APPROX="1")
    assert setup._check_by_running(lossy, is_k3=True) == ("packed", None, False)


def test_a_download_is_adopted_with_no_network_and_is_never_written_to(hub, tmp_path):
    folder = shutil.copytree(installing.tiny(), tmp_path / "download")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    result = succeeded(recommended("--yes", "--from", folder, K3_HF_HOST="", HF_HUB_OFFLINE=1))
    assert "read where they lie" in result.stdout and read_status(new_terminal()).spines[SpineKind.PACKED].complete
    assert before == {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}


@pytest.mark.parametrize("step", [35, pytest.param(2, marks=pytest.mark.slow)])
def test_after_a_kill_at_any_stage_it_goes_on_with_the_same_plan(step, root, hub, tmp_path):
    """Only the first run names the root and the spine's folder."""
    fast = tmp_path / "fast"
    assert recommended("--yes", killed_at=5, K3_SPINE_DIR=fast).returncode == -signal.SIGKILL
    assert new_terminal().root == root
    for later in range(400):  # each run repeats a few renames, so each must get further than the last
        result = recommended("--yes", killed_at=step + later, DELTAFIN_ROOT="")
        assert "The plan that was begun" in result.stdout, result.stderr
        if result.returncode != -signal.SIGKILL:
            break
    succeeded(result)
    assert list(fast.glob("k3-resident-packed/*.spine")) and not list(fast.glob("k3-resident/*.spine"))
    assert new_terminal().spine == "packed" and not (root / "k3-meta" / "recommended.json").exists()
    assert read_status(new_terminal()).complete and not verify(new_terminal()).problems


@pytest.mark.slow
def test_a_small_drive_streams_with_yes_and_takes_in_a_mounted_drive_only_on_a_terminal(hub, small_drive, tmp_path):
    hub.serve(support.MINI)
    drive, large = small_drive("8m"), tmp_path / "large"
    large.mkdir()
    variables = {"DELTAFIN_ROOT": drive, "XDG_DATA_HOME": drive, "K3_CACHE_GB": 0, "MOUNTED": json.dumps([str(large)])}
    plan = json.loads(recommended("--dry-run", "--json", **variables).stdout)
    (room,) = plan["drives"]
    small_drive(room["needed_bytes"] // 3)
    support.assert_refused(quiet(recommended("--yes", **variables)), "not enough space", "free")
    assert not list(drive.iterdir())
    small_drive(room["needed_bytes"] - 500_000)
    streaming = succeeded(recommended("--yes", **variables))
    assert "To hold them all, free" in streaming.stdout and not expert_files(drive) and not list(large.iterdir())
    succeeded(recommended(typed="\n", **variables))
    assert list(large.glob("k3-*")) and read_status(new_terminal()).complete


def quiet(result):
    """Without the plan, which comes before a refusal."""
    return subprocess.CompletedProcess(result.args, result.returncode, "", result.stderr)


@pytest.mark.parametrize(
    "arguments", [["--recommended", "--stream"], ["--recommended", "--json"], ["--yes"], ["--recommended", "--worker"]]
)
def test_options_that_contradict_it_are_refused(arguments):
    support.assert_refused(setup_script(*arguments), "--recommended")


def test_plain_setup_records_only_the_first_root_and_one_that_is_away_is_never_downloaded_again(root, tmp_path, hub):
    support.assert_refused(setup_script("--full", "--min-free-gb", "1e9"), "not enough space")
    assert new_terminal().recorded_root is None
    succeeded(setup_script("--meta-only"))
    second = succeeded(setup_script("--meta-only", DELTAFIN_ROOT=tmp_path / "second"))
    assert new_terminal().root == root and "config.py set DELTAFIN_ROOT" in second.stdout
    root.rename(tmp_path / "unplugged")
    root.mkdir()
    hub.forget()
    for arguments in (["--recommended", "--yes"], ["--stream"]):
        support.assert_refused(setup_script(*arguments, *NO_FLOOR, DELTAFIN_ROOT=""), "is away", root)
    assert hub.seen == [] and not list(root.iterdir())
