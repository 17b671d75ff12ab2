"""How fast setup downloads when the link is no limit: a full install from a stand-in Hub in another process."""

import contextlib
import hashlib
import io
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from deltafin.checkpoint import synthetic
from deltafin.errors import DeltafinError
from deltafin.install.manifest import FULL
from deltafin.install.setup import SetupOptions, set_up
from deltafin.install.status import install_status
from deltafin.settings import PACKAGE_DIR, Settings

# Experts of the real size under a tiny spine, as they are 93% of the real download.
_SIZES = synthetic.TINY_SIZES | {
    "num_hidden_layers": 2,
    "routed_expert_hidden_size": 3584,
    "moe_intermediate_size": 3072,
}


def measure(settings: Settings, scratch: Path, experts: int = 96) -> dict[str, float]:
    """The rate includes CRC32C, sha256 and a synced file for each expert. One core's sha256 is its ceiling."""
    folder = scratch / "download"
    try:
        (folder / "source").mkdir(parents=True)
        synthetic.write_checkpoint(folder / "source", synthetic.k3_config(**_SIZES | {"num_experts": experts}))
        with _stand_in(folder / "source") as url, contextlib.redirect_stderr(io.StringIO()):
            own = replace(settings, root=folder / "root", spine_dir=None, expert_dirs=())
            own = replace(own, hf_host=url, hf_path="/", hf_offline=False)
            set_up(own, SetupOptions(meta_only=True)).crc32c(b"")  # builds the C library outside the timing
            started = time.perf_counter()
            install = set_up(own, SetupOptions(FULL, keep_free=0))
            seconds = time.perf_counter() - started
        status = install_status(install)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if not status.complete or status.shards_checked != status.shards:
        raise DeltafinError("The benchmark's download did not end complete and checked; please report this.")
    return {
        "bytes": status.weight_bytes,
        "seconds": seconds,
        "download_mb_s": status.weight_bytes / seconds / 1e6,
        "sha256_mb_s": _sha256_rate() / 1e6,
    }


@contextlib.contextmanager
def _stand_in(folder: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "deltafin.bench.stand_in", str(folder.resolve())]
    with subprocess.Popen(command, cwd=PACKAGE_DIR.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        url = server.stdout.readline().decode().strip()
        if not url:
            raise DeltafinError("The stand-in Hub did not start; allow this program to listen on 127.0.0.1.")
        yield url


def _sha256_rate() -> float:
    data = b"\1" * (128 << 20)
    started = time.perf_counter()
    hashlib.sha256(data)
    return len(data) / (time.perf_counter() - started)
