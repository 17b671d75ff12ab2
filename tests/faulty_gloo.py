"""A stand-in for gloo on macOS, where neither a timeout nor a closed socket ends a call that is pending.

It obeys files in a folder of orders. `gloo-form`, `gloo-send` or `gloo-recv` makes the next such call do what its text
says: "abort", "hang", or "hang with the lock", which stops every Python thread. `gloo-stuck-s` holds
another `link.STUCK_S`.
"""

import contextlib
import ctypes
import os
import resource
import threading

from deltafin import processes


def starter(orders):
    """Stands for `processes.start_function`."""
    start_function = processes.start_function

    def start(function, *arguments, **options):
        if function.__module__ != "deltafin.pool.link":
            return start_function(function, *arguments, **options)
        child = start_function(_run, function, orders)
        (orders / "gloo-pid").write_text(str(child.process.pid))
        return child

    return start


def pid(orders):
    """Of the latest process."""
    from support import wait_for  # not at the top, which every such process imports

    return int(wait_for((orders / "gloo-pid").read_text))


def has_ended(pid):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _run(parent, carry, orders):
    import torch.distributed as dist

    from deltafin.pool import link

    real = dist.ProcessGroupGloo

    def call(name, function, *arguments):
        with contextlib.suppress(FileNotFoundError):
            if fault := (orders / f"gloo-{name}").read_text():
                (orders / f"gloo-{name}").unlink()
                _FAULTS[fault]()
        try:
            return function(*arguments)
        except RuntimeError:
            _FAULTS["hang"]()

    class Work:
        def __init__(self, work):
            self.wait = lambda *timeout: call("wait", work.wait)

    class Group:
        _Options, create_device = real._Options, staticmethod(real.create_device)

        def __init__(self, *arguments):
            group = call("form", real, *arguments)
            self.send = lambda *arguments: Work(call("send", group.send, *arguments))
            self.recv = lambda *arguments: Work(call("recv", group.recv, *arguments))

    with contextlib.suppress(FileNotFoundError):
        link.STUCK_S = int((orders / "gloo-stuck-s").read_text())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    dist.ProcessGroupGloo = Group
    carry(parent)


_FAULTS = {
    "abort": os.abort,
    "hang": threading.Event().wait,
    "hang with the lock": lambda: ctypes.PyDLL(None).sleep(3600),
}
