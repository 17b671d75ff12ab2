"""The GitHub workflow's download of Moonshot's code, from a server on this machine."""

import functools
import os
import runpy
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from deltafin.install.manifest import Manifest
from deltafin.install.remote import source_address
from deltafin.model.moonshot import PINNED_SHA256, find_code
from deltafin.settings import Settings
from support import REPO, needs_moonshot

SCRIPT = REPO / ".github" / "fetch_moonshot_code.py"


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder that the server shows as the pinned revision."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("K3_HF_HOST", f"http://127.0.0.1:{server.server_port}")
        folder = tmp_path / "hub" / source_address(Settings.from_env(), Manifest()).path.strip("/")
        folder.mkdir(parents=True)
        yield folder
        server.shutdown()


def fetch_into(folder, monkeypatch):
    monkeypatch.setenv("K3_CODE_DIR", str(folder))
    runpy.run_path(str(SCRIPT), run_name="__main__")


@needs_moonshot
def test_it_fetches_the_files_that_the_engine_will_run(published, tmp_path, monkeypatch):
    for name in PINNED_SHA256:
        (published / name).write_bytes(Path(os.environ["K3_CODE_DIR"], name).read_bytes())
    fetch_into(tmp_path / "code", monkeypatch)
    assert find_code([tmp_path / "code"], trust_remote_code=False, required=True).folder == tmp_path / "code"


@pytest.mark.parametrize(("names", "words"), [(PINNED_SHA256, "does not have the pinned hash"), ((), "404")])
def test_an_altered_or_missing_file_fails_the_job_and_is_not_kept(names, words, published, tmp_path, monkeypatch):
    for name in names:
        (published / name).write_text("print('not what was pinned')")
    with pytest.raises(SystemExit, match=words):
        fetch_into(tmp_path / "code", monkeypatch)
    assert list((tmp_path / "code").iterdir()) == []
