"""Workers in processes of their own on loopback, and heads in the test's.

Run as a program, this is a worker on a share of a checkpoint's folder that obeys files in a folder of orders. While
`hold` exists it starts no read, and says so with `holding`. While `damaged` exists every checksum is wrong. While
`fails` exists each job raises a RuntimeError with that file's text. Its gloo is that of faulty_gloo.py.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import faulty_gloo
import support
import warm
from deltafin import processes
from deltafin.checkpoint.folder import FolderWeights
from deltafin.install.shares import Share
from deltafin.settings import Address, Settings
from deltafin.settings_file import parse_address
from support import wait_for

KEY = "a key that is long enough"

warm.fork_the_pools_children()


class ShareOfFolder(FolderWeights):
    """With no share it holds no expert."""

    def __init__(self, share, folder=support.MINI, orders=None):
        super().__init__(Path(folder))
        self._share, self._orders = share and Share.parse(share), orders
        self._has_met_a_head = False
        if orders:
            (orders / "pid").write_text(str(os.getpid()))

    def held_experts(self, layer):
        self._has_met_a_head |= threading.current_thread().name == "deltafin-session"
        return self._share.experts(self.config, layer) if self._share else frozenset()

    def locate_expert(self, layer, expert):
        while self._orders and (self._orders / "hold").exists():
            (self._orders / "holding").touch()
            time.sleep(0.01)
        if self._orders and (self._orders / "fails").exists() and self._has_met_a_head:
            raise RuntimeError((self._orders / "fails").read_text())
        if expert not in self.held_experts(layer):
            return None
        span = super().locate_expert(layer, expert)
        return dataclasses.replace(span, crc32c=1) if self._orders and (self._orders / "damaged").exists() else span


class WorkerProcess:
    """`orders` gets its log. Without a `command` it is this file, made with `options`."""

    def __init__(self, orders, share="1/1", env=None, command=None, **options):
        self.orders = orders
        orders.mkdir(exist_ok=True)
        self._command = command or [sys.executable, __file__, json.dumps([str(orders), share, options])]
        defaults = {"DELTAFIN_ROOT": orders / "root", "K3_THREADS": 1, "K3_CLUSTER_KEY": KEY}
        variables = defaults | {"PYTHONPATH": support.TOOLS} | (env or {})
        self._environment = os.environ | {name: str(value) for name, value in variables.items()}
        self.address = Address("127.0.0.1", 0)
        self.start()

    def start(self):
        """At the same address as before."""
        with open(self.orders / "log", "w") as log:
            command = [*self._command, "--listen", str(self.address)]
            self.process = warm.start(command, env=self._environment, stdout=log, stderr=log)
        pattern = r"Listening at (\S+),"
        wait_for(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.address = parse_address(re.search(pattern, self.log)[1])

    @property
    def log(self):
        return (self.orders / "log").read_text()

    @property
    def service_pid(self):
        return int(wait_for((self.orders / "pid").read_text))

    @contextlib.contextmanager
    def ordered(self, order, text=""):
        (self.orders / "holding").unlink(missing_ok=True)
        (self.orders / order).write_text(text)
        try:
            yield
        finally:
            (self.orders / order).unlink()

    def wait_until_holding(self):
        wait_for((self.orders / "holding").exists)

    @contextlib.contextmanager
    def frozen(self):
        pids = self.process.pid, self.service_pid
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


def head_settings(*workers, **changes):
    addresses = tuple(getattr(worker, "address", worker) for worker in workers)
    usual = {"modeling": "builtin", "threads": 1, "state_gb": 0, "workers": addresses, "cluster_key": KEY}
    return dataclasses.replace(Settings.from_env(), **(usual | changes))


def open_head(share, *workers, folder=support.MINI, **changes):
    from deltafin.engine.engine import Engine

    return Engine(ShareOfFolder(share, folder), head_settings(*workers, **changes))


_UNTIL_EXIT = contextlib.ExitStack()


def _open_on_metal(share, folder, orders):
    """Also gives the worker an emulated GPU, which macOS aborts once for each order `abort`."""
    import gpus
    from deltafin.pool import service
    from metal_emulation import EmulatedMps

    mps = EmulatedMps()
    metal = _UNTIL_EXIT.enter_context(gpus.opened("foreign-metal", mps))

    def expert(*arguments, run=metal.expert):
        with contextlib.suppress(FileNotFoundError):
            (orders / "abort").unlink()
            mps.abort()
        run(*arguments)

    metal.expert, service.open_backend = expert, lambda *_: metal
    return ShareOfFolder(share, folder, orders)


def _open_weights(share, folder, orders, piece_bytes, metal):
    from deltafin.pool import messages

    processes.start_function = faulty_gloo.starter(orders)
    messages.PIECE_BYTES = piece_bytes or messages.PIECE_BYTES
    return (_open_on_metal if metal else ShareOfFolder)(share, folder, orders)


def _serve(orders, share, address, folder=support.MINI, piece_bytes=None, metal=False, **options):
    from deltafin.pool.worker import Worker

    open_weights = functools.partial(_open_weights, share, folder, Path(orders), piece_bytes, metal)
    worker = Worker(address, Settings.from_env(), open_weights, **options)
    print(f"Listening at {worker.address}, until it is killed.", flush=True)
    worker.serve_forever()


if __name__ == "__main__":
    import poolkit  # by its own name, under which a new Python can find its functions

    *_arguments, _options = json.loads(sys.argv[1])
    poolkit._serve(*_arguments, parse_address(sys.argv[3], least_port=0), **_options)
