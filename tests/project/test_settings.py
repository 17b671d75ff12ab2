import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin import host
from deltafin.commands import VERBS
from deltafin.errors import DeltafinError
from deltafin.settings import FIELDS, Settings, command_line
from support import REPO, TOOLS, assert_refused, run_script


def value_of(variable, text):
    return getattr(Settings.from_env({variable: text}), FIELDS[variable].name)


@pytest.mark.parametrize(
    ("variable", "texts", "expected"),
    [
        ("K3_SPEC", ["0", "false", "False", "NO", "off", " 0 ", '"false"', "0\r"], False),
        ("K3_APPROX", ["1", "true", "TRUE", "yes", "On", "'1'"], True),
        ("K3_SPEC", ["", "  ", '""'], True),
        ("K3_DEV", ["MPS", "mps", "Mps\n"], "mps"),
        ("K3_DEV", ["CUDA:1"], "cuda:1"),
        ("K3_SPINE", ["INT8", " int8"], "int8"),
        ("K3_RAM_GB", ["48", "48GB", "48 GB", "48gb", "48G", "48GiB", "48.0"], 48.0),
        ("K3_RAM_GB", ["0", "0GB", ""], None),
        ("K3_STATE_GB", ["0.5", ".5", "500MB"], 0.5),
        ("K3_CACHE_GB", ["2TB", "2000"], 2000.0),
        ("K3_THREADS", ["8", "+8", "08", " 8"], 8),
        ("K3_PIN_LAYERS", ["0"], 0),
    ],
)
def test_peoples_spellings_mean_the_same(variable, texts, expected):
    assert [value_of(variable, text) for text in texts] == [expected] * len(texts)


@pytest.mark.parametrize(
    ("variable", "text", "fix"),
    [
        ("K3_SPEC", "maybe", "1 or 0"),
        ("K3_DEV", "gpu", "mps"),
        ("K3_DEV", "cuda:x", "cuda:N"),
        ("K3_KERNEL", "sse", "avx2"),
        ("K3_THREADS", "0", "from 1"),
        ("K3_THREADS", "2.5", "whole number"),
        ("K3_PASS_TOKENS", "9" * 5000, "whole number"),
        *(("K3_RAM_GB", text, "gigabytes") for text in ("-8", "nan", "inf", "lots", "7,5", "50%")),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(variable, text, fix):
    with pytest.raises(DeltafinError, match=f"^{variable}=.*{fix}"):
        Settings.from_env({variable: text})


def test_a_script_refuses_a_bad_value_in_one_sentence():
    assert_refused(run_script("trace_report.py", env={"K3_RAM_GB": "lots"}), "K3_RAM_GB='lots'")


@given(st.sampled_from(list(FIELDS)), st.text(st.characters(exclude_characters="\0", codec="utf-8")))
def test_any_value_is_taken_or_refused_by_name(variable, text):
    try:
        assert isinstance(Settings.from_env({variable: text}), Settings)
    except DeltafinError as error:
        assert str(error).startswith(variable)
        assert "\n" not in str(error)


def test_paths_may_have_a_tilde_spaces_and_quotes(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for text in ("~/My Drive/k3", "~/My Drive/k3/", '"~/My Drive/k3"', "My Drive/k3"):
        assert value_of("DELTAFIN_ROOT", text) == tmp_path / "My Drive" / "k3"
    assert value_of("K3_EXPERT_DIRS", "~/a b: /c :~/a b/:") == (tmp_path / "a b", Path("/c"))


def test_the_root_is_the_checkout_unless_set():
    settings = Settings.from_env({})
    assert (settings.root, settings.root_is_default) == (REPO, True)
    assert not Settings.from_env({"DELTAFIN_ROOT": str(REPO)}).root_is_default


def test_the_cache_is_where_each_system_keeps_one(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for on_mac, folder in ((True, "Library/Caches"), (False, ".cache")):
        monkeypatch.setattr(host, "ON_MAC", on_mac)
        assert Settings.from_env({"XDG_CACHE_HOME": "relative"}).user_cache_dir == tmp_path / folder / "deltafin"
    assert Settings.from_env({"XDG_CACHE_HOME": "/fast"}).user_cache_dir == Path("/fast/deltafin")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("K3_RAM", "K3_RAM_GB"), ("k3_spec", "K3_SPEC"), ("DELTAFIN_ROT", "DELTAFIN_ROOT"), ("K3_XYZZY", "settings.md")],
)
def test_a_misspelt_name_gets_a_warning_and_has_no_effect(name, hint, capsys):
    assert Settings.from_env({name: "0"}) == Settings.from_env({})
    warning = capsys.readouterr().err
    assert name in warning and hint in warning


def test_other_names_get_no_warning(capsys):
    Settings.from_env({"K3S_TOKEN": "x", "PATH": "/bin", "K3_SPEC": "1"})
    assert capsys.readouterr().err == ""


def test_secrets_stay_out_of_the_repr():
    secrets = {"HF_TOKEN": "hunter2", "K3_API_KEY": "hunter2", "K3_HF_HOST": "https://me:hunter2@mirror"}
    assert "hunter2" not in repr(Settings.from_env(secrets))


@pytest.mark.parametrize(
    ("environ", "any_command", "kimi_run"),
    [
        ({}, False, True),
        ({"K3_STATE_GB": "0"}, False, False),
        ({"K3_TRACE": "0"}, False, False),
        ({"K3_TRACE": "1", "K3_STATE_GB": "0"}, True, True),
    ],
)
def test_only_kimi_run_traces_unasked(environ, any_command, kimi_run):
    settings = Settings.from_env(environ)
    assert (settings.tracing, settings.tracing_by_default().tracing) == (any_command, kimi_run)


def test_messages_name_scripts_that_exist():
    for verb in VERBS:
        script = REPO / command_line(verb).split()[-1]
        assert f'main("{verb}")' in script.read_text()


def test_only_settings_reads_the_environment():
    sources = [path for path in (TOOLS / "deltafin").rglob("*.py") if path.name != "settings.py"]
    reads = r"\benviron\b|\bgetenvb?\b|\bexpandvars\b"
    sources.remove(TOOLS / "deltafin" / "host.py")
    assert [path for path in sources if re.search(reads, path.read_text())] == []
    assert "os.environ" not in (TOOLS / "deltafin" / "host.py").read_text()  # it is handed the variables


def documented():
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \| (.+) \|$", (REPO / "docs" / "settings.md").read_text(), re.MULTILINE)
    return [(variable, default.strip(), meaning) for variable, default, meaning in rows]


def test_the_table_has_one_row_for_each_setting():
    assert sorted(variable for variable, _, _ in documented()) == sorted(FIELDS)


def test_the_table_gives_the_real_defaults():
    for variable, default, _ in documented():
        if literal := re.fullmatch(r"`([^`]+)`", default):
            assert value_of(variable, literal[1]) == FIELDS[variable].default, variable
        else:
            assert variable == "DELTAFIN_ROOT" or not FIELDS[variable].default, variable


def test_the_table_lists_every_choice():
    for variable, _, meaning in documented():
        try:
            Settings.from_env({variable: "?"})
        except DeltafinError as error:
            choices = re.search(r"one of (.*)\.$", str(error))
            for choice in choices[1].split(", ") if choices else ():
                assert f"`{choice}`" in meaning, variable
