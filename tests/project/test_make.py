"""The Makefile's set-up, with the real make, venv and pip, on a project whose packages are empty local wheels."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support import REPO

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

PYPROJECT = """
[project]
dependencies = ["needed"]
optional-dependencies = {server = [], chat = [], gguf = [], images = [], pool = [], plot = [], dev = ["developed"]}
"""


def write_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")


def write_program(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def write_python(path, disguise):
    """A Python that runs the statement `disguise` before a program that it is given with -c."""
    start = f"import platform, sys, sysconfig; sysconfig.get_config_vars(); {disguise}"
    write_program(path, f'[ "$1" = -c ] && set -- -c "{start}\n$2"\nexec "{sys.executable}" "$@"')


def pretend_mac(checkout, version="15.1", arm64=1):
    for name, output in (("uname", "Darwin"), ("sw_vers", version), ("sysctl", arm64)):
        write_program(checkout.parents[1] / "bin" / name, f"echo {output}")


def only_python(checkout, disguise):
    for name in ("python", "python3", *(f"python3.{minor}" for minor in range(11, 16))):
        write_python(checkout.parents[1] / "bin" / name, disguise)


NEWEST, INTEL = "sys.version_info = (3, 15, 0)", "sys.platform = 'darwin'; platform.machine = lambda: 'x86_64'"


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my projects" / "deltafin"
    (folder / "tools").mkdir(parents=True)
    for name in ("Makefile", "tools/make_venv.sh"):
        shutil.copy(REPO / name, folder / name)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "constraints.txt").write_text("needed==1\n")
    (folder / "tools" / "kimi_run.py").write_text("import sys; print(sys.argv[1:])")
    for name, version in (("needed", 1), ("needed", 2), ("developed", 1)):
        write_wheel(tmp_path, name, version)
    # As on a Mac: `python3` is too old, and a newer one has a longer name.
    write_python(tmp_path / "bin" / "python3", "sys.version_info = (3, 9, 6)")
    write_program(tmp_path / "bin" / "python3.13", f'exec "{sys.executable}" "$@"')
    script = folder / "tools" / "make_venv.sh"  # Homebrew's folders, in which a real Python may lie
    script.write_text(re.sub(r"/opt/homebrew/|/usr/local/", f"{tmp_path}/brew/", script.read_text()))
    return folder


def make(checkout, *words, **exported):
    outside = checkout.parents[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "MAKE", "PYTHON"))}
    environment |= {"PATH": f"{outside / 'bin'}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": outside.as_uri(), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment |= exported
    return subprocess.run(["make", *words], cwd=checkout, env=environment, capture_output=True, text=True, timeout=300)


def installed(checkout):
    names = (path.stem for path in checkout.glob("venv/lib/*/site-packages/*.dist-info"))
    return sorted(name for name in names if name.startswith(("needed", "developed")))


@pytest.mark.slow
def test_make_sets_itself_up_and_keeps_up_with_the_project(checkout):
    (checkout / "venv").mkdir()
    (checkout / "venv" / "pyvenv.cfg").write_text("version = 3.9.6\n")  # left by a manual install with the old Python
    write_program(checkout / "venv" / "bin" / "python", "exit 1")

    first = make(checkout, "demo")
    assert first.returncode == 0, first.stderr
    assert "made again" in first.stderr and "python3.13" in first.stderr
    assert "'--demo', '--chat', '--prompt', 'What are the three largest moons of Saturn?'" in first.stdout
    assert installed(checkout) == ["needed-1"]
    assert make(checkout, "demo").stderr == ""

    (checkout / "venv" / "mine").touch()
    (checkout / "constraints.txt").write_text("needed==2\n")
    assert make(checkout, "development").returncode == 0
    assert installed(checkout) == ["developed-1", "needed-2"]
    assert (checkout / "venv" / "mine").exists()

    (checkout / "pyproject.toml").write_text(PYPROJECT.replace('"needed"', '"absent"'))
    failed = make(checkout, "demo")
    assert failed.returncode != 0 and "pip could not install" in failed.stderr and "Saturn" not in failed.stdout


def test_make_names_an_unusable_python(checkout):
    result = make(checkout, "demo", "PYTHON=python3")
    assert result.returncode != 0 and "PYTHON=python3 is Python 3.9, and Deltafin needs Python 3.11 to" in result.stderr


@pytest.mark.parametrize(
    ("mac", "python", "words"),
    [
        ({}, NEWEST, "needs Python 3.11 to 3.14 and none was found (python3 is Python 3.15); install one"),
        ({}, INTEL, "(python3 is built for Intel processors, not for arm64); install one"),
        ({"version": "13.7.4"}, "pass", "needs macOS 14 or later, and this is 13.7.4"),
        ({"arm64": 0}, INTEL, "needs a Mac with Apple Silicon"),
    ],
)
def test_make_says_what_torch_needs_before_it_makes_anything(checkout, mac, python, words):
    pretend_mac(checkout, **mac)
    only_python(checkout, python)
    result = make(checkout, "demo")
    assert result.returncode != 0 and words in result.stderr and not (checkout / "venv").exists()


def test_make_keeps_a_working_venv_that_it_cannot_use(checkout):
    write_python(checkout / "venv" / "bin" / "python", f"{NEWEST}; sys.modules['torch'] = sys")
    (checkout / "venv" / "pyvenv.cfg").touch()
    assert "./venv works, but its Python is Python 3.15" in make(checkout, "demo").stderr


@pytest.mark.slow
def test_an_unfinished_venv_is_made_again_and_a_named_python_is_obeyed(checkout):
    pretend_mac(checkout)
    only_python(checkout, INTEL)
    write_program(checkout.parents[1] / "brew" / "bin" / "python3.12", f'exec "{sys.executable}" "$@"')
    (checkout / "constraints.txt").write_text("needed==3\n")
    assert "pip could not install" in make(checkout, "demo").stderr

    (checkout / "constraints.txt").write_text("needed==1\n")
    again = make(checkout, "demo")
    assert again.returncode == 0 and "never finished" in again.stderr and "brew/bin/python3.12" in again.stderr
    assert make(checkout, "demo", f"PYTHON={sys.executable}").stderr == ""

    write_python(other := checkout.parents[1] / "other" / "python", "sys.base_prefix = '/elsewhere'")
    assert make(checkout, "demo", PYTHON=str(other)).stderr == ""
    changed = make(checkout, "demo", f"PYTHON={other}")
    assert changed.returncode == 0 and f"Making ./venv with {other}" in changed.stderr


def test_make_leaves_a_folder_that_is_no_venv_alone(checkout):
    (checkout / "venv").mkdir()
    (checkout / "venv" / "notes.txt").touch()
    assert "not a virtual environment" in make(checkout, "demo").stderr
    assert (checkout / "venv" / "notes.txt").exists()
