"""A stand-in Hub that misbehaves on demand, and the checks that tests of the install share."""

import collections
import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import checkpoints
import support
import warm
from deltafin.checkpoint import layout
from deltafin.checkpoint.drafter import DRAFTER_RELEASE, WEIGHTS_NAME
from deltafin.checkpoint.folder import FolderWeights
from deltafin.checkpoint.two_bit import published_name
from deltafin.install.adopt import adopt
from deltafin.install.component import SetupOptions
from deltafin.install.manifest import Manifest, file_digest
from deltafin.install.setup import set_up
from deltafin.install.shares import Share
from deltafin.install.source import open_weights
from deltafin.install.spine import convert
from deltafin.install.store import open_install
from deltafin.settings import Settings, SpineKind
from deltafin_bench.stand_in import Handler, StandIn

Seen = collections.namedtuple("Seen", "server method name range headers path")
NO_FLOOR = ("--min-free-gb", "0")
_source = support.MINI

# Runs a script, and kills it as it is about to make its nth rename: every lasting step of an install is one.
KILLER = """
import itertools, os, runpy, sys
fatal, renames = int(sys.argv.pop(1)), itertools.count(1)
def kill(event, paths):  # bytecode and the built kernel are renamed too, but only while their caches are cold
    is_counted = event == "os.rename" and not any(n in str(paths[0]) for n in ("__pycache__", ".test_cache"))
    if is_counted and next(renames) == fatal:
        os.kill(os.getpid(), 9)
sys.addaudithook(kill)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class FaultyHandler(Handler):
    """Asks the hub's `fault` first, which may answer in its place by returning True."""

    def do_GET(self):
        hub = self.hub = self.server.stand_in
        self.name = self.path.partition("?")[0].rpartition("/")[2]
        self.at_cdn = self.server is hub.cdn
        self.wants_weights = self.command == "GET" and self.name.endswith((".safetensors", ".gguf"))
        self.edit = None  # bytes -> the bytes to send in their place
        where = "cdn" if self.at_cdn else "hub"
        hub.seen.append(Seen(where, self.command, self.name, self.headers["Range"], dict(self.headers), self.path))
        hub.connections.add(self.client_address)
        if not (hub.fault and hub.fault(self)):
            super().do_GET()

    def resolve(self, path):
        if self.hub.style == "hub":
            return super().resolve(path)
        told = {"X-Repo-Commit": self.hub.commit, "ETag": f'"{self.hub.sha256.get(path.name, "small")}"'}
        self.send_file(path, told if self.hub.style == "mirror" else {})

    def send_body(self, path, offset, length):
        with open(path, "rb") as file:
            data = os.pread(file.fileno(), length, offset)
        data = self.edit(data) if self.edit else data
        self.hub.sent.append(len(data))
        self.wfile.write(data)
        self.close_connection = len(data) != length

    def covers(self, offset):
        first, last = (self.headers["Range"] or "bytes=1-0").removeprefix("bytes=").split("-")
        return int(first) <= offset <= int(last)


class Hub(StandIn):
    """`style` is "hub" (redirects), "mirror" (answers directly, with hashes) or "plain" (a bare web server)."""

    def __init__(self, folder=support.MINI, style="hub"):
        self.style, self.fault, self.drafter, self.gguf = style, None, None, {}
        self.forget()
        super().__init__(folder, FaultyHandler)

    def serve_drafter(self, folder):
        """At the pinned drafter's address, beside the model."""
        self.drafter = folder
        self.sha256[WEIGHTS_NAME] = file_digest(folder / WEIGHTS_NAME)

    def serve_gguf(self, folder, hashed=True):
        """Under the published names of so many files, beside the model."""
        paths = sorted(folder.glob("*.gguf"))
        self.gguf = {f"/{published_name(n, len(paths))}": path for n, path in enumerate(paths, 1)}
        self.sha256 |= {path.name: file_digest(path) for path in paths if hashed}

    def locate(self, url_path):
        if url_path.endswith(".gguf"):
            name = re.sub(r"^/unsloth/Kimi-K3-GGUF/resolve/\w+", "", url_path)
            at_cdn = {f"/{path.name}": path for path in self.gguf.values()}
            return (self.gguf | at_cdn).get(name, self.folder / "no such file")
        if url_path.startswith(DRAFTER_RELEASE.path) or url_path == f"/{WEIGHTS_NAME}":
            return (self.drafter or self.folder / "no drafter") / url_path.rpartition("/")[2]
        return super().locate(url_path)

    def forget(self):
        self.seen, self.sent, self.connections = [], [], set()

    def ranges(self):
        return [(seen.name, seen.range) for seen in self.seen if seen.method == "GET" and seen.range]


def every(period, act, most=None):
    """A fault that strikes every so many requests for weights."""
    counter = itertools.count(1)

    def fault(request):
        if request.wants_weights and (count := next(counter)) % period == 0 and count <= period * (most or count):
            return act(request)

    return fault


def answer(status, headers=None, text=b""):
    return lambda request: request.reply(status, headers or {}, text) or True


def edit_body(edit):
    return lambda request: setattr(request, "edit", edit)


def hang_up(request):
    request.close_connection = True
    return True


def ignore_range(request):
    del request.headers["Range"]


def stall(seconds):
    return lambda request: time.sleep(seconds) or hang_up(request)


def flip_in_transit(name, offset, times=1):
    left = itertools.count(times, -1)

    def fault(request):
        if request.wants_weights and request.name == name and request.covers(offset) and next(left) > 0:
            at = offset - int(request.headers["Range"].removeprefix("bytes=").split("-")[0])
            request.edit = lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    return fault


@pytest.fixture
def hub(monkeypatch):
    """A stand-in that every source setting points at."""
    stand_in = Hub()
    monkeypatch.setenv("K3_HF_HOST", stand_in.url)
    yield stand_in
    threading.Thread(target=stand_in.close, daemon=True).start()  # closing waits for each server's next poll


@pytest.fixture
def small_drive(tmp_path):
    """Mounts a tmpfs of the given size, or changes its size."""
    point = tmp_path / "drive"
    point.mkdir()

    def mount(size):
        options = f"{'remount,' * os.path.ismount(point)}size={size}"
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", point]
        if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("needs to mount a tmpfs")
        return point

    yield mount
    if os.path.ismount(point):
        subprocess.run(["umount", "--lazy", point], check=True)


def settings(**variables):
    return Settings.from_env(os.environ | {name: str(value) for name, value in variables.items()})


def install(mode="full", layers=None, share=None, worker=None, drafter=False, **variables):
    """Its keywords in lower case are further options, such as `two_bit`."""
    more = {name: variables.pop(name) for name in list(variables) if name.islower()}
    options = SetupOptions(mode, layers, 0, share=share and Share.parse(share), worker=worker, drafter=drafter, **more)
    return set_up(settings(**variables), options)


@functools.cache
def _template(mode, layers, share, worker, spines, source, drafter):
    folder = tempfile.TemporaryDirectory()
    own = {"DELTAFIN_ROOT": folder.name, "K3_SPINE_DIR": "", "K3_EXPERT_DIRS": "", "K3_HF_PATH": ""}
    if spines:
        without = _template(mode, layers, share, worker, (), source, drafter)
        shutil.copytree(without.name, folder.name, dirs_exist_ok=True)
        for kind in spines:
            convert(settings(**own), SpineKind(kind))
    elif mode == "folder":
        adopt(settings(**own), source)
    else:
        if mode == "full" and drafter:
            without = _template(mode, layers, share, worker, (), source, None)
            shutil.copytree(without.name, folder.name, dirs_exist_ok=True)
        elif (mode == "full" or layers) and not (worker or drafter):  # the spine is half of the requests
            streaming = _template("stream", None, None, None, (), source, None)
            shutil.copytree(streaming.name, folder.name, dirs_exist_ok=True)
        with contextlib.closing(Hub(source)) as stand_in:
            if drafter:
                stand_in.serve_drafter(drafter)
            install(mode, layers, share, worker, bool(drafter), K3_HF_HOST=stand_in.url, **own)
    return folder


def given_install(mode="full", layers=None, share=None, worker=None, spines=(), source=None, drafter=None, **variables):
    """A finished install under the root, copied from one that each process makes once.

    The mode "folder" adopts `source`. `spines` are converted, and `drafter` is the folder of a drafter to install.
    Neither folder may change afterwards. The copy takes K3_HF_HOST, if that is set, for the host that it came from.
    """
    own = settings(**variables)
    template = _template(mode, layers and tuple(layers), share, worker, tuple(spines), source or _source, drafter)
    shutil.copytree(template.name, own.root, dirs_exist_ok=True)
    manifest = Manifest.load(own)
    manifest.host = manifest.host and (own.hf_host or manifest.host)
    manifest.save(own)
    return open_install(own)


@functools.cache
def _tiny():
    folder = tempfile.TemporaryDirectory()
    checkpoints.write_tiny(Path(folder.name))
    return folder


def tiny():
    """A checkpoint that installs in a third of the mini one's requests. Each process makes it once.

    It has 6 units in 5 shards, and 12 experts in each of layers 1 to 3. It has no goldens.
    """
    return Path(_tiny().name)


@pytest.fixture
def tiny_source(hub, monkeypatch):
    """The hub, `given_install` and `assert_holds_checkpoint` take the tiny checkpoint in place of the mini one."""
    hub.serve(tiny())
    monkeypatch.setitem(globals(), "_source", tiny())


@pytest.fixture
def two_bit_source(hub, monkeypatch):
    """The same with the checkpoint that has 2-bit experts, which the hub serves too: 6 in each of layers 1 to 3."""
    hub.serve(support.MINI_2BIT / "model")
    hub.serve_gguf(support.MINI_2BIT / "gguf")
    monkeypatch.setitem(globals(), "_source", support.MINI_2BIT / "model")


on_tiny = pytest.mark.usefixtures("tiny_source")


def weights(**variables):
    return contextlib.closing(open_weights(settings(**variables)))


def setup_script(*arguments, **variables):
    return support.run_script("setup_k3.py", *arguments, env=variables)


def killed_runs(points, script, *arguments):
    """Yield after each killed run, until one reaches its end."""
    for point in points:
        command = [sys.executable, "-c", KILLER, str(point), script, *arguments]
        result = warm.run(command, cwd=support.TOOLS)
        if result.returncode == 0:
            return
        assert result.returncode == -signal.SIGKILL, result.stderr
        yield point


def model_bytes(folder=support.MINI):
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def expert_files(root):
    return sorted(path for path in Path(root).glob("k3-experts/*/[!.]*"))


def flip_bit(path, offset=None):
    with open(path, "r+b") as file:
        offset = file.seek(0, os.SEEK_END) // 2 if offset is None else offset
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)


def read_span(span):
    if span.runs:
        return b"".join(map(read_span, span.runs))
    with open(span.path, "rb") as file:
        return os.pread(file.fileno(), span.length, span.offset)


def fetch_expert(opened, layer, expert, cancel=None):
    data = bytearray(opened.expert_format(layer).nbytes)
    opened.fetch_expert(layer, expert, memoryview(data), cancel or threading.Event())
    return bytes(data)


def assert_holds_checkpoint(folder=None, **variables):
    """Every byte that the engine can read is on disk, equal to the source's, and has a checksum."""
    source = FolderWeights(folder or _source)
    with weights(K3_SPINE="bf16", **variables) as installed:
        pairs = [
            (ours.span, theirs.span)
            for unit in layout.units(source.config)
            for tensor, original in zip(installed.tensors(unit), source.tensors(unit), strict=True)
            for ours, theirs in zip(tensor.blocks, original.blocks, strict=True)
        ]
        for layer in source.config.moe_layers:
            for expert in range(source.config.experts_in(layer)):
                pairs.append((installed.locate_expert(layer, expert), source.locate_expert(layer, expert)))
    assert all(ours.crc32c is not None and read_span(ours) == read_span(theirs) for ours, theirs in pairs)


def forced_logits(prompt="len5", **variables):
    """The engine's logits along a golden sequence, and the golden ones."""
    from deltafin.engine.engine import Engine
    from deltafin_bench import generation

    golden = support.golden_prompts()[prompt]
    own = settings(K3_MODELING="builtin", K3_THREADS=1, **variables)
    with Engine(open_weights(own), own) as engine:
        logits = np.concatenate(
            [rows.copy() for rows in generation.forced_logits(engine, golden["ids"] + golden["greedy"][:-1])]
        )
    return logits, support.golden_tensors()[f"{prompt}.logits"]


def assert_golden(**variables):
    logits, golden = forced_logits(**variables)
    assert np.abs(logits - golden).max() < support.LOGIT_TOLERANCE
