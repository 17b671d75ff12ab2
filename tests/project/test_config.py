"""Choices are remembered: the two settings files, the config command, and a root that is away."""

import codecs
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import deltafin
from deltafin import commands, settings_file
from deltafin import settings as settings_module
from deltafin.errors import DeltafinError
from deltafin.install.source import open_weights
from deltafin.kernels import build
from deltafin.settings import FIELDS, ROOT_FILE, Settings, record_root, remember
from installing import given_install, tiny
from support import MINI, assert_refused, run_script


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A new terminal, in a checkout that holds no install. Scripts that are started still have the real one."""
    folder = tmp_path / "checkout"
    folder.mkdir()
    places = [build.checkout_dir(), folder]
    monkeypatch.setattr(settings_module, "checkout_dir", lambda: places[-1])
    monkeypatch.delenv("DELTAFIN_ROOT")
    yield folder
    places.pop()  # for a module that was imported meanwhile, and keeps the stand-in


@pytest.fixture
def command(monkeypatch):
    """Runs `deltafin WORDS` in this process."""

    def run(*words, stdin=""):
        out, err = io.StringIO(), io.StringIO()
        with monkeypatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            patch.setattr(sys, "argv", ["deltafin", *map(str, words)])
            patch.setattr(sys, "stdin", io.StringIO(stdin))
            patch.setattr(commands, "_discard_stdout", lambda: None)
            with pytest.raises(SystemExit) as stop:
                commands.main()
        status = stop.value.code
        if isinstance(status, str):
            err.write(status)
        return subprocess.CompletedProcess(words, int(bool(status)), out.getvalue(), err.getvalue())

    return run


@pytest.fixture
def config(command):
    def run(*words, stdin=""):
        result = command("config", *words, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result

    return run


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def pretend_install(root):
    write(root / "k3-meta" / "manifest.json", "{}")


CLEAN = "K3_SPINE=int6\nK3_SPINE_DIR=~/My Drive\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.rstrip(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        "# caf\xe9\r".encode("latin-1") + CLEAN.replace("\n", "\r").encode(),
        '# mine\n\n  export K3_SPINE = "INT6"  # small\nexport K3_SPINE_DIR="$HOME/My Drive"\n',
        "k3_spine=“int6”\nK3_SPINE_DIR=${HOME}/My\\ Drive/ # dragged\nK3_THREADS=\nK3_EXPERTS= # later\n",
        "K3_SPINE=int8\nK3_SPINE\N{NO-BREAK SPACE}='int6'\nK3_SPINE_DIR='~/My Drive'\n",
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved, checkout, capsys):
    expected = replace(Settings.load(), spine="int6", spine_dir=Path.home() / "My Drive")
    write(checkout / ROOT_FILE, saved)
    assert Settings.load() == expected
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("K3_SPINE=int7", ["line 2", "K3_SPINE='int7'", "int6"]),
        ("K3_SPINE: int6", ["line 2", "NAME=value"]),
        ('K3_SPINE="int6', ["line 2", "quotes"]),
        ("K3_EXPERT_DIRS=/a:b", ["line 2", "full path"]),
        ("K3_SPINE_DIR=$(touch ran)", ["line 2", "full path"]),
        ("hunter2", ["line 2", "NAME=value"]),
        ("K3_API_KEY=hunter2", ["line 2", "your own file", "config.py set K3_API_KEY"]),
        *((f"{name}=/hunter2", ["line 2", "your own file"]) for name in ("CC", "K3_CODE_DIR", "HF_ENDPOINT")),
        ("K3_WORKERS=hunter2.invalid:7100", ["line 2", "your own file"]),
        ("# Deltafin settings, version 2", ["version 2", "update Deltafin"]),
        ("\0", ["plain text"]),
        pytest.param("#" * 70_000, ["64 KiB"], id="large"),
    ],
)
def test_a_bad_line_stops_a_command_and_the_list_names_it(line, words, checkout, command):
    path = write(checkout / ROOT_FILE, f"K3_SPEC=0\n{line}\n")
    refusal, listing = command("trace"), command("config")
    assert_refused(refusal, path, *words)
    assert listing.returncode == 1 and refusal.stderr in listing.stderr and "K3_SPEC" in listing.stdout
    assert "hunter2" not in listing.stdout + listing.stderr


def test_config_mends_a_bad_file_and_keeps_its_comments(checkout, config):
    before = "# mine\nexport K3_SPINE=int7  # small\nK3_RAM=8\n\nK3_SPINE=x\nK3_SPEC=0 # why\nHF_TOKEN=a\n"
    path = write(checkout / ROOT_FILE, before.replace("\n", "\r\n"))
    path.chmod(0o600)
    assert "line 3: K3_RAM is not a Deltafin setting and is ignored; did you mean K3_RAM_GB?" in (
        config("set", "spine", "packed").stderr
    )
    for words in (["unset", "K3_RAM"], ["unset", "K3_SPEC"], ["set", "K3_RAM_GB=8 GB"], ["set", "HF_TOKEN", "a"]):
        config(*words)
    assert path.read_bytes() == b"# mine\r\nexport K3_SPINE=packed  # small\r\n\r\n# why\r\nK3_RAM_GB='8 GB'\r\n"
    assert path.stat().st_mode & 0o777 == 0o600
    settings = Settings.load()
    assert (settings.spine, settings.ram_gb, settings.spec, settings.hf_token) == ("packed", 8, True, "a")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["set", "K3_SPINE", "int7"], "one of auto"),
        (["set", "K3_SPIN", "int8"], "did you mean K3_SPINE"),
        (["unset", "K3_SPIN"], "did you mean K3_SPINE"),
        (["set", "K3_SPINE"], "Give K3_SPINE a value"),
        (["set", "K3_API_KEY"], "Give K3_API_KEY a value"),
        (["set", "K3_SPINE_DIR", "My", "Drive"], "quotes"),
        (["set", "K3_DRAFTER", "of"], "not a folder"),
        (["set", "DELTAFIN_ROOT", os.devnull], "not a folder"),
        (["set", "K3_HF_PATH", "a\nCC=b"], "one line"),
    ],
)
def test_set_refuses_what_would_not_work_and_writes_nothing(words, said, command):
    assert_refused(command("config", *words), said)
    settings = Settings.load()
    assert not settings.root_file.exists() and not settings.user_file.exists()


@given(st.text(st.sampled_from("a #'\"\\$=~“”\t\u2028é") | st.characters(codec="utf-8"), min_size=1))
def test_any_value_comes_back_or_is_refused(value):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "file"), "NAME=old # comment\n")
        try:
            settings_file.edit(path, {"NAME": value}, private=True)
        except DeltafinError:
            assert not value.isalnum()
            value = "old"
        assert settings_file.read(path, pytest.fail) == {"NAME": (value, path, 1)}
        assert path.read_text().endswith(" # comment\n")


def test_the_environment_comes_first_then_the_roots_file_then_the_users(checkout, config, monkeypatch):
    user_file = write(Settings.load().user_file, "K3_EFFORT=high\nK3_EXPERTS=1\nK3_SPEC=0\n")
    write(checkout / ROOT_FILE, "K3_EFFORT=low\nK3_EXPERTS=2\n")
    monkeypatch.setenv("K3_EXPERTS", "3")
    listed = json.loads(config("--json").stdout)
    assert list(listed) == list(FIELDS)
    assert [tuple(listed[name].values()) for name in ("K3_EXPERTS", "K3_EFFORT", "K3_SPEC", "K3_STATE_GB")] == [
        ("3", "environment"),
        ("low", f"file {checkout / ROOT_FILE}, line 1"),
        ("0", f"file {user_file}, line 3"),
        ("20", "default"),
    ]
    assert "also set in the environment" in config("set", "K3_EXPERTS", 4).stderr
    config("unset", "K3_EFFORT")
    assert Settings.load().effort is None


def test_a_secret_is_its_owners_alone_and_is_never_shown(checkout, config, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    said = [config("set", "K3_API_KEY", stdin="hunter2 #\n"), config("set", "K3_CLUSTER_KEY", "hunter2")]
    path = tmp_path / "config" / "deltafin" / "user.env"
    assert path.stat().st_mode & 0o777 == 0o600 and not list(checkout.iterdir())
    path.chmod(0o644)
    said += [config(), config("--json")]
    assert path.stat().st_mode & 0o777 == 0o600
    assert "hunter2" not in "".join(each.stdout + each.stderr for each in said) + repr(Settings.load())
    assert Settings.load().api_key == "hunter2 #"


def test_a_link_in_the_root_is_not_written_through_but_the_users_is(checkout, command, config, tmp_path):
    private = write(tmp_path / "private", "# mine\n")
    for link in (checkout / ROOT_FILE, Settings.load().user_file):
        link.parent.mkdir(parents=True)
        link.symlink_to(private)
    assert_refused(command("config", "set", "K3_SPEC", 0), "is a link")
    (checkout / ROOT_FILE).unlink()
    config("set", "CC", "cc")
    assert private.read_text() == "# mine\nCC=cc\n"


def test_the_root_is_the_variables_then_a_checkout_with_an_install_then_the_recorded_one(checkout, config, tmp_path):
    assert Settings.load().root == checkout
    with contextlib.chdir(tmp_path):
        config("set", "DELTAFIN_ROOT", "My Drive")
    assert (Settings.load().root, Settings.load().root_is_default) == (tmp_path / "My Drive", True)
    pretend_install(checkout)
    assert Settings.load().root == checkout and "this checkout holds an install" in config().stdout
    assert "keep to that" in config("set", "DELTAFIN_ROOT", tmp_path / "other").stderr
    named = Settings.load(os.environ | {"DELTAFIN_ROOT": str(tmp_path)})
    assert (named.root, named.root_is_default, named.recorded_root) == (tmp_path, False, tmp_path / "other")


def test_choices_go_along_to_a_new_root_until_there_is_an_install(config, tmp_path):
    config("set", "K3_STATE_GB", 0)
    config("set", "DELTAFIN_ROOT", tmp_path / "first")
    assert Settings.load().sources["K3_STATE_GB"][:2] == ("0", tmp_path / "first" / ROOT_FILE)
    pretend_install(tmp_path / "first")
    config("set", "DELTAFIN_ROOT", tmp_path / "second")
    assert Settings.load().state_gb == 20


@pytest.mark.parametrize("given", ["Big 1", "Big 1/deltafin/k3-meta"])
def test_a_root_that_just_misses_an_install_names_that_and_no_download(given, config, tmp_path):
    pretend_install(meant := tmp_path / "Big 1" / "deltafin")
    said = config("set", "DELTAFIN_ROOT", tmp_path / given).stderr
    assert f"set DELTAFIN_ROOT '{meant}'" in said and "--recommended" not in said


@pytest.fixture
def away(tmp_path):
    """A recorded root whose drive has left an empty mount point behind."""
    root = tmp_path / "drive"
    record_root(Settings.load().at_root(root))
    shutil.rmtree(root)
    root.mkdir()
    return root


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_root_that_is_away_is_named_and_nothing_is_put_in_its_place(away, is_exported, command, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if is_exported:
        monkeypatch.setenv("DELTAFIN_ROOT", str(away))
    lines = ["setup", "setup --status", "run", "fetch", "convert", "serve", "trace", "config set K3_SPEC 0"]
    for words in [*map(str.split, lines), ["config", "set", "DELTAFIN_ROOT", away]]:
        assert_refused(command(*words), f"{away} is away", "config.py set DELTAFIN_ROOT")
    with pytest.raises(DeltafinError, match="is away"):
        deltafin.load()
    assert "is away" in command("config").stderr
    assert not list(away.iterdir())


def test_config_chooses_or_forgets_a_root_that_is_away(away, config, checkout, tmp_path):
    config("unset", "DELTAFIN_ROOT")
    assert Settings.load().root == checkout
    config("set", "DELTAFIN_ROOT", away)
    shutil.rmtree(away)
    config("set", "DELTAFIN_ROOT", tmp_path / "other")
    assert Settings.load().root == tmp_path / "other" and not Settings.load().root_is_away


def test_the_demo_runs_while_the_root_is_away(away, capsys):
    with deltafin.load(demo=True) as model:
        stream = model.complete("The capital of France is", max_new=4)
        assert "Paris" in "".join(chunk.content for chunk in stream)
    assert "is away" in capsys.readouterr().err and not list(away.iterdir())


def test_another_model_runs_without_the_installs_settings(root, monkeypatch):
    monkeypatch.setenv("DELTAFIN_ROOT", str(root))
    remember(
        Settings.load(), {"K3_SPINE": "int6", "K3_EXPERTS": "999", "K3_WORKERS": "127.0.0.1:1", "K3_STATE_GB": "0"}
    )
    result = run_script("kimi_run.py", "--model", MINI, "--max-new", 1, env={"K3_MODELING": "builtin"})
    assert result.returncode == 0, result.stderr
    assert "not used for this folder: K3_SPINE, K3_EXPERTS, K3_WORKERS" in result.stderr
    assert not (root / "k3-state").exists()


def test_an_error_says_where_a_setting_that_it_names_is_remembered(root, config, command):
    given_install(source=tiny(), DELTAFIN_ROOT=root)
    config("set", "DELTAFIN_ROOT", root)
    assert "no complete int6 spine" in config("set", "K3_SPINE", "int6").stderr
    assert_refused(command("run"), "K3_SPINE=int6", f"{root / ROOT_FILE}, line 2", "config.py unset K3_SPINE")


def test_a_converted_spine_is_mentioned_until_its_command_has_selected_it(root, config):
    given_install(spines=["int6"], source=tiny(), DELTAFIN_ROOT=root)
    config("set", "DELTAFIN_ROOT", root)
    with contextlib.closing(open_weights(Settings.load())) as weights:
        assert weights.spine == "bf16" and "config.py set K3_SPINE int6" in weights.notices()[0]
    config("set", "K3_SPINE", "int6")
    with contextlib.closing(open_weights(Settings.load())) as weights:
        assert (weights.spine, weights.notices()) == ("int6", [])


def test_an_old_export_does_not_lead_to_a_second_download(root, config, command, tmp_path, monkeypatch):
    pretend_install(root)
    config("set", "DELTAFIN_ROOT", root)
    monkeypatch.setenv("DELTAFIN_ROOT", str(tmp_path / "old"))
    assert_refused(command("run"), f"there is one in {root}", "unset DELTAFIN_ROOT")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_clean_spares_the_file(checkout, config):
    subprocess.run(["git", "init", "--quiet", checkout], check=True)
    config("set", "K3_SPEC", 0)
    write(checkout / "litter", "")
    subprocess.run(["git", "clean", "-fdxq"], cwd=checkout, check=True)
    assert not (checkout / "litter").exists() and Settings.load().spec is False
