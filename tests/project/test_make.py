"""The Makefile's set-up, with the real make, venv and pip, on a project whose packages are empty local wheels."""

import os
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
optional-dependencies = {server = [], chat = [], images = [], pool = [], plot = [], dev = ["developed"]}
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
    write_program(tmp_path / "bin" / "python3", "exit 1")
    write_program(tmp_path / "bin" / "python3.13", f'exec "{sys.executable}" "$@"')
    return folder


def make(checkout, *words):
    outside = checkout.parents[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "MAKE", "PYTHON"))}
    environment |= {"PATH": f"{outside / 'bin'}:{os.environ['PATH']}", "PIP_CONFIG_FILE": os.devnull}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": outside.as_uri(), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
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
    assert result.returncode != 0 and "PYTHON=python3 is not Python 3.11 or later" in result.stderr


def test_make_leaves_a_folder_that_is_no_venv_alone(checkout):
    (checkout / "venv").mkdir()
    (checkout / "venv" / "notes.txt").touch()
    assert "not a virtual environment" in make(checkout, "demo").stderr
    assert (checkout / "venv" / "notes.txt").exists()
