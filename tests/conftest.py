"""Every test gets its own DELTAFIN_ROOT and home folder, and none of the developer's settings, except K3_CODE_DIR."""

import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

for name in list(os.environ):
    if (name.startswith(("K3_", "HF_")) and name != "K3_CODE_DIR") or name.lower().endswith("_proxy"):
        del os.environ[name]
os.environ["K3_DEV"] = "cpu"
os.environ.setdefault("REAL_HOME", str(Path.home()))  # for finding other Pythons and downloaded models
os.environ.setdefault("PIP_CONFIG_FILE", str(Path.home() / ".config/pip/pip.conf"))
HOMES = tempfile.TemporaryDirectory(prefix="deltafin-homes-", ignore_cleanup_errors=True)


def enter_a_new_home():
    """Setup records its root in the home folder, where no other test may find it."""
    os.environ["HOME"] = tempfile.mkdtemp(dir=HOMES.name)
    os.environ["DELTAFIN_ROOT"] = tempfile.mkdtemp(dir=HOMES.name)  # or a module's fixture would use the checkout
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ.pop(name, None)


enter_a_new_home()
# All tests share the built kernel, which must not go to the real home folder.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).resolve().parents[1] / ".test_cache")
# The tests run side by side, so the threads of torch and numpy would only spin against one another.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

# A job that a script starts in the background inherits an ignored SIGINT, and would hand that on to every child.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # likewise under nohup


def pytest_collectstart():
    gc.disable()  # collecting the tests is all imports, which leave little garbage


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise walk all of torch
    gc.set_threshold(10_000)
    gc.enable()


@pytest.hookimpl(tryfirst=True)  # before the fixtures of a module, which may open an engine
def pytest_runtest_setup(item):
    """The quick tests share the cores, where a second kernel thread would only spin. Tests of threads name a count."""
    enter_a_new_home()
    if item.get_closest_marker("slow"):
        os.environ.pop("K3_THREADS", None)
    else:
        os.environ["K3_THREADS"] = "1"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    enter_a_new_home()  # without what the fixtures of a module have recorded
    path = tmp_path / "root"
    monkeypatch.setenv("DELTAFIN_ROOT", str(path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    return path
