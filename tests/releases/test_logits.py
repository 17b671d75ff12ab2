"""The logits on the mini checkpoint are the last release's, bit for bit, on any CPU.

A change that has to alter them raises a version of the arithmetic, as docs/architecture.md says, and only then a hash.
"""

import shutil

import pytest

import installing
import support
from deltafin.install.spine import SpineComponent
from deltafin.install.store import open_install
from deltafin.settings import SpineKind
from releases.kit import LATEST, RELEASES, read_json, run
from releases.record import PICTURE, SPINES, logits_digest

CASES = read_json(RELEASES / LATEST / "logits.json")


@pytest.fixture(scope="module")
def adopted(tmp_path_factory):
    """A folder with the picture, and a root that has adopted the mini and its tower and has made every spine.

    The int4 one is that release's, which is now made only to mend it.
    """
    folder = tmp_path_factory.mktemp("logits")
    for source in ("mini", "mini-vision"):
        shutil.copytree(support.MINI.parent / source, folder / "mini", dirs_exist_ok=True)
    shutil.copy(PICTURE, folder)
    env = {"DELTAFIN_ROOT": folder / "root", "HF_HOME": folder / "hf-home"}
    run("setup_k3.py", "--from", folder / "mini", env=env)
    for spine in SPINES[1:-1]:
        run("convert_spine_int8.py", "--to", spine, env=env)
    install = open_install(installing.settings(**env))
    SpineComponent(install).convert(SpineKind.INT4, list(install.units), older=True)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[support.needs_moonshot] * name.startswith("moonshot")) for name in CASES]
)
def test_no_bit_has_changed(adopted, tmp_path, monkeypatch, name):
    case, logits = CASES[name], tmp_path / "logits.npy"
    monkeypatch.chdir(adopted)
    run("kimi_run.py", *case["words"], "--save-logits", logits, env=case["env"] | {"DELTAFIN_ROOT": adopted / "root"})
    assert logits_digest(logits) == case["sha256"]
