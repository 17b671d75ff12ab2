"""Finding and building the library. A source of a few lines stands in for the real one, which is slow to compile."""

import concurrent.futures
import dataclasses
import os
import shutil
import subprocess

import pytest

from deltafin.errors import DeltafinError
from deltafin.kernels import build, native
from deltafin.kernels.cpu import CpuBackend
from deltafin.settings import Settings
from kernel_cases import library


@pytest.fixture
def settings(tmp_path):
    return dataclasses.replace(Settings.from_env(), user_cache_dir=tmp_path / "a cache")


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "my tools" / "fused_gemv.c"
    (path.parent / "kernel").mkdir(parents=True)
    path.write_text('#include "kernel/a.h"\nint df_version(void) { return VERSION; } int mark(void) { return MARK; }')
    edit(path, mark=1)
    return path


def edit(source, mark, version=build.VERSION):
    (source.parent / "kernel" / "a.h").write_text(f"#define MARK {mark}\n#define VERSION {version}\n")


def build_by_hand(source, name="libmxfp4gemv.dylib", age_s=0):
    path = source.with_name(name)
    subprocess.run([shutil.which("clang") or "cc", "-shared", "-fPIC", "-o", path, source], check=True, timeout=300)
    os.utime(path, (0, path.stat().st_mtime - age_s))
    return path


def hide_compilers(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_it_builds_once_and_again_when_a_header_changes(settings, source, capsys):
    assert [build.open_library(settings, source).mark() for _ in range(2)] == [1, 1]
    assert capsys.readouterr().err.count("Building") == 1
    edit(source, mark=2)
    assert build.open_library(settings, source).mark() == 2
    assert {path.name for path in source.parent.iterdir()} == {"fused_gemv.c", "kernel"}


def test_several_starts_at_once_share_one_build(settings, source, capsys):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: build.open_library(settings, source).mark(), range(4))) == [1] * 4
    assert capsys.readouterr().err.count("Building") == 1


def test_a_truncated_library_is_built_again_and_never_loaded(settings, source, tmp_path):
    build.open_library(settings, source)
    shutil.copytree(settings.user_cache_dir, tmp_path / "damaged")
    (path,) = (tmp_path / "damaged").rglob("*.so")
    os.truncate(path, 2000)
    assert build.open_library(dataclasses.replace(settings, user_cache_dir=tmp_path / "damaged"), source).mark() == 1


@pytest.mark.parametrize("name", build.HAND_BUILT)
def test_a_hand_built_library_needs_no_compiler(settings, source, name, monkeypatch, tmp_path, capsys):
    build_by_hand(source, name)
    hide_compilers(monkeypatch, tmp_path)
    assert build.open_library(settings, source).mark() == 1
    assert capsys.readouterr().err == ""


def test_an_edited_source_wins_over_a_hand_built_library(settings, source):
    build_by_hand(source, age_s=60)
    edit(source, mark=2)
    assert build.open_library(settings, source).mark() == 2


def test_an_old_hand_built_library_serves_when_nothing_can_be_built(settings, source, monkeypatch, tmp_path, capsys):
    build_by_hand(source, age_s=60)
    hide_compilers(monkeypatch, tmp_path)
    assert build.open_library(settings, source).mark() == 1
    assert "older than its source" in capsys.readouterr().err


def test_a_hand_built_library_of_another_version_or_none_is_ignored(settings, source, capsys):
    edit(source, mark=9, version=build.VERSION + 1)
    build_by_hand(source, age_s=-60)
    source.with_name("libmxfp4gemv.so").write_text("not a library")
    edit(source, mark=1)
    assert build.open_library(settings, source).mark() == 1
    assert capsys.readouterr().err.count("Ignoring") == 2


def test_an_unwritable_cache_falls_back_and_says_so(settings, source, capsys):
    settings.user_cache_dir.write_text("a file, where a folder should be")
    assert build.open_library(settings, source).mark() == 1
    assert "for this run only" in capsys.readouterr().err


def test_no_compiler_says_how_to_get_one(settings, source, monkeypatch, tmp_path):
    hide_compilers(monkeypatch, tmp_path)
    with pytest.raises(DeltafinError, match="needs a C compiler.*(xcode-select|apt install)"):
        build.open_library(settings, source)


@pytest.mark.parametrize(
    ("compiler", "words"), [("no-such-cc", "CC='no-such-cc'"), ("'", "CC="), ("false", "could not")]
)
def test_a_bad_compiler_is_one_sentence(settings, source, compiler, words):
    with pytest.raises(DeltafinError, match=words) as caught:
        build.open_library(dataclasses.replace(settings, compiler=compiler), source)
    assert "\n" not in str(caught.value)
    assert not list(settings.user_cache_dir.rglob("*.so"))


def test_cc_may_carry_flags(settings, source):
    with_flags = dataclasses.replace(settings, compiler=f"{shutil.which('clang') or 'cc'} -Dmark=renamed")
    assert build.open_library(with_flags, source).renamed() == 1


def test_a_kernel_that_the_cpu_lacks_is_refused_by_name():
    lacking = next(name for name in native.KERNELS if name not in library().kernels)
    with pytest.raises(DeltafinError, match=f"K3_KERNEL={lacking} .* auto, .*scalar"):
        CpuBackend(Settings.from_env({"K3_KERNEL": lacking}))
