"""Starts a script as a fork of a Python that has imported torch already, which saves seconds each time.

The script still has a process of its own, with its own streams, signals, environment and exit status. `start` falls
back to an ordinary process wherever a fork would differ from one. Run as a program, this file is that Python.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

TOOLS = str(Path(__file__).resolve().parents[1] / "tools")
# What scripts import late, and so would import again in every fork.
PRELOADED = (
    *("deltafin.engine.engine", "deltafin.install.setup", "deltafin.server.app"),
    *(f"deltafin.commands.{verb}" for verb in ("setup", "convert", "run")),
    *("uvicorn", "uvicorn.protocols.http.h11_impl", "uvicorn.lifespan.on", "anyio._backends._asyncio", "llguidance"),
    *("PIL.Image", "pillow_heif", "prompt_toolkit", "chardet", "cryptography.hazmat.primitives.ciphers.aead"),
    *("multiprocessing.synchronize", "deltafin.pool.head", "deltafin.pool.service"),
    *("pytest", "safetensors.numpy"),  # for support.py, which the tests' own workers and servers import
)
MOONSHOTS_IMPORTS = (
    *("einops", "einops._torch_specific", "transformers.modeling_utils", "transformers.modeling_outputs"),
    *("transformers.activations", "transformers.masking_utils", "transformers.processing_utils"),
    "transformers.generation.utils",
)
# Variables that Python or a library reads as it starts, and the one whose tests measure the process's own memory.
READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "OMP_", "MKL_", "MALLOC_", "CUDA_", "TORCH_", "K3_RAM_GB")
_OPTIONS = {"stdin", "stdout", "stderr", "env", "cwd", "text", "encoding", "errors"}


def start(command, **options):
    """As `subprocess.Popen`, for `[sys.executable, script or "-c", ...]`."""
    environment = dict(options.get("env") or os.environ)
    if environment.get("PYTHONPATH") == TOOLS and "PYTHONPATH" not in _AT_IMPORT:  # a fork has the package already
        del environment["PYTHONPATH"]
    differs = any(environment.get(n) != _AT_IMPORT.get(n) for n in {*environment, *_AT_IMPORT} if _read_at_start(n))
    # Apple's frameworks, which torch loads, do not survive a fork.
    can_fork = sys.platform == "linux" and options.keys() <= _OPTIONS and not differs
    return (_Forked if can_fork else subprocess.Popen)(command, **options)


def run(command, input="", timeout=300, **options):
    """As `subprocess.run` with captured text."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start(command, text=True, **(pipes | options)) as process:
        try:
            out, err = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, out, err)


@functools.cache
def fork_the_pools_children():
    """From now on in this process, the pool's children start here too, since each would import torch."""
    from deltafin import processes

    def start_quickly(command, *, start_anew=processes.start, **options):
        if not getattr(_starting, "for_the_pool", False):
            return start_anew(command, **options)
        return start([word for word in command if word != "-P"], stdin=options["stdin"], stdout=2)

    def start_function(function, *arguments, start_function=processes.start_function, **options):
        _starting.for_the_pool = function.__module__.startswith(("deltafin.pool.", "faulty_gloo"))
        try:
            return start_function(function, *arguments, **options)
        finally:
            _starting.for_the_pool = False

    processes.start, processes.start_function = start_quickly, start_function


def _read_at_start(name):
    return name.startswith(READ_AT_START)


_AT_IMPORT = dict(os.environ)
_starting, _connecting = threading.local(), threading.Lock()
_inherited = []  # in a script, its starter's way to the server, so that it can start scripts too


@functools.cache
def _server():
    """It ends once this process and its scripts have, when their end of the socket closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno())]
        environment = {name: value for name, value in _AT_IMPORT.items() if name != "PYTEST_CURRENT_TEST"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **pipes)
    assert ours.recv(1), process.stderr.read().decode()
    return ours, process


class _Forked(subprocess.Popen):
    """Popen makes the pipes and talks through them. Only starting and waiting are replaced."""

    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        pipes = rest[3:9]
        streams = [own if given == -1 else given for own, given in enumerate((pipes[0], pipes[3], pipes[5]))]
        self._news, theirs = socket.socketpair()
        with theirs, _connecting:
            server = _inherited[0] if _inherited else _server()[0]
            socket.send_fds(server, [b"!"], [theirs.fileno(), server.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        environment = {name: os.fspath(value) for name, value in (env or os.environ).items()}
        job = [[os.fspath(word) for word in args[1:]], os.path.abspath(cwd or "."), environment]
        self._news.sendall(json.dumps(job).encode() + b"\n")
        self.pid = self._next_number()

    def _next_number(self):
        data = self._news.recv(4, socket.MSG_WAITALL)
        assert len(data) == 4, "the fork server has gone"
        return int.from_bytes(data, "little", signed=True)

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._news], [], [], timeout and max(0, timeout))[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = self._next_number()
        return self.returncode


def _tell(news, number):
    with contextlib.suppress(OSError):
        news.sendall(number.to_bytes(4, "little", signed=True))


def _fork_for_each(requests):
    """Reports each fork's id and how it ended. Returns only in a fork, with the descriptors of its request."""
    running, (woken, wake) = {}, socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if woken in select.select([requests, woken], [], [])[0]:
            woken.recv(4096)
            while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with running.pop(ended[0]) as news:
                    _tell(news, os.waitstatus_to_exitcode(ended[1]))
        elif not (descriptors := socket.recv_fds(requests, 1, 5)[1]):
            os._exit(0)
        elif pid := os.fork():
            running[pid] = socket.socket(fileno=descriptors[0])
            for descriptor in descriptors[1:]:
                os.close(descriptor)
            _tell(running[pid], pid)
        else:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (requests, woken, wake, *running.values()):
                each.close()
            return descriptors


def _serve(requests):
    """Returns only in a script's process, with its arguments."""
    descriptors = _fork_for_each(requests)
    news, server, streams = socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1]), descriptors[2:]
    with news, news.makefile() as lines:
        words, folder, environment = json.loads(lines.readline())
    for own, given in enumerate(streams):
        os.dup2(given, own)
        os.close(given)
    server.set_inheritable(False)
    _inherited.append(server)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if hub_paths := sys.modules.get("huggingface_hub.constants"):  # it reads HF_HOME as it is imported
        importlib.reload(hub_paths)
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
    return words


def _execute(words):
    """As Python itself would. Returns the exit status."""
    try:
        if words[0] == "-c":
            sys.argv, sys.path[0] = ["-c", *words[2:]], ""
            exec(words[1], {"__name__": "__main__"})
        else:
            sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _main():
    status = 1

    @atexit.register  # the first, so it runs last: after threads and other handlers, and before torch's slow teardown
    def leave():
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)

    sys.path[0] = TOOLS
    gc.disable()  # imports leave little garbage, and looking for it is a fifth of their time
    for name in PRELOADED + (MOONSHOTS_IMPORTS if os.environ.get("K3_CODE_DIR") else ()):
        with contextlib.suppress(ModuleNotFoundError):  # an extra that is not installed, which the script will name
            importlib.import_module(name)
    sys.modules["warm"] = sys.modules[__name__]
    fork_the_pools_children()
    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=int(sys.argv[1]))
    requests.sendall(b"!")
    status = _execute(_serve(requests))


if __name__ == "__main__":
    _main()
