"""Keep the server, or a worker, running across logins and crashes: a launchd agent, or a systemd user unit.

examples:
  install                               the server, from now on
  install --host 0.0.0.0 --keep-awake   the same for a phone; it takes the server's options
  install worker --listen HOST:PORT     a worker, with the worker's options
  status                                whether it runs, the page's address and the log
  restart                               after a change of the settings, or an update
  remove [server|worker]                stop it, and delete its files

docs/service.md has the details.
"""

import argparse
import contextlib
import ipaddress
import os
import plistlib
import re
import shlex
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from deltafin import console, host, processes
from deltafin.client import service_file
from deltafin.commands import Parser
from deltafin.commands.service_job import COMMANDS, Job, Service, check, service_settings
from deltafin.errors import DeltafinError
from deltafin.files import atomic_write, make_folder
from deltafin.settings import FIELDS, checkout_dir, command_line, shell_variables, user_dir

STOP_S = 300  # a stop waits for the running layer and then saves the states; the defaults, 20 s and 90 s, may kill it
_RELEASE_S = 15.0  # launchd refuses a label for some seconds after it was booted out
NOT_RUNNING = 3  # the exit status of `status`, as systemctl has it
_READ_AT_START = ("LD_LIBRARY_PATH", "PYTHONPATH")  # the process cannot set these for itself
_BEGIN_S, _SETTLE_S = 5.0, 15.0  # how long `install` waits for the process, and then for it to listen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions, about = ["install", "status", "restart", "remove", "run"], "install, status, restart or remove"
    parser.add_argument("action", choices=actions, metavar="ACTION", help=about)  # `run` is for the managers
    about = "server or worker, and for `install` its options, which `install --help` lists"
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="...", help=about).required = False


def run(arguments: argparse.Namespace, settings: object) -> int:
    """It reads the settings itself, since it must work while they are wrong or their root is away."""
    action, words = arguments.action, arguments.words
    parser = Parser(f"deltafin service {action}", __doc__)
    if action == "run":
        parser.add_argument("job", type=Path)
        return Service(parser.parse_args(words).job).run()
    if action == "install":
        name = words.pop(0) if words and words[0] in COMMANDS else "server"
        return _install(Service(service_file(name)), _job(name, words, parser))
    parser.add_argument("name", nargs="?", choices=list(COMMANDS), help="default: whichever are installed")
    name = parser.parse_args(words).name
    named = (Service(service_file(each)) for each in ([name] if name else COMMANDS))
    if not (services := list(filter(_is_installed, named))):
        console.say(f"No {name or 'Deltafin'} service is installed; `{command_line('service')} install` makes one.")
        return 0 if action == "remove" else NOT_RUNNING
    act = {"status": _status, "restart": _restart, "remove": _remove}[action]
    return max(act(each) for each in services)


def _is_installed(service: Service) -> bool:
    return service.path.exists() or manager(service.name).path.exists()


def _job(name: str, words: list[str], parser: argparse.ArgumentParser) -> Job:
    """Refuses now what the service would fail on later, where nobody is looking."""
    own = argparse.ArgumentParser(allow_abbrev=False)  # takes out the options that are not handed on as they were typed
    for each in (parser, own):
        each.add_argument("--keep-awake", action="store_true", help="keep a Mac from sleeping while on mains power")
    own.add_argument("--model")
    own.add_argument("--api-key")
    COMMANDS[name].add_arguments(parser)
    arguments, rest = parser.parse_args(words), own.parse_known_args(words)[1]
    settings, given = service_settings(arguments), shell_variables()
    if name == "worker":
        _require_key(arguments.listen.host, settings.cluster_key, "K3_CLUSTER_KEY")
    elif arguments.open:
        raise DeltafinError("--open would open a browser at every start; leave it out, and use the printed address.")
    else:
        _require_key(arguments.host, arguments.api_key or settings.api_key, "K3_API_KEY")
        given |= {"K3_API_KEY": arguments.api_key} if arguments.api_key else {}
    check(name, arguments, settings)
    make_folder(settings.meta_dir)  # which tells the root from the empty mount point of its drive
    if arguments.keep_awake and not host.ON_MAC:
        console.warn("--keep-awake works only on a Mac; here, turn off suspending in the system's power settings.")
    return Job(rest + ([f"--model={arguments.model}"] if arguments.model else []), given, arguments.keep_awake)


def _require_key(address: str, key: str | None, variable: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):  # a name may be known later, and the service says if it is not
        if not key and not all(ipaddress.ip_address(at[4][0]).is_loopback for at in socket.getaddrinfo(address, None)):
            fix = f"give it a secret with `{command_line('config')} set {variable}`"
            raise DeltafinError(f"Other machines could reach {address}; {fix}.")


def _install(service: Service, job: Job) -> int:
    checkout, system = checkout_dir(), manager(service.name)
    program = [str(checkout / "tools" / "service.py")] if checkout else ["-P", "-m", "deltafin", "service"]
    early = {name: job.variables[name] for name in _READ_AT_START if name in job.variables}
    unit = system.unit([sys.executable, *program, "run", str(service.path)], early, service.log)
    if was_installed := _is_installed(service):
        _stop(service)
    service.save(job)
    system.path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(system.path) as file:
        file.write(unit)
    console.say(f"{'Replaced' if was_installed else 'Wrote'} {system.path}.")
    if _own_settings(job):
        console.say("The service keeps the settings that this shell gave it, until you install it again.")
    return _start(service)


def _restart(service: Service) -> int:
    _stop(service)
    return _start(service)


def _remove(service: Service) -> int:
    _stop(service)
    manager(service.name).forget()
    service.delete()
    print(f"The {service.name} service is removed. The model, the settings and the kept answers stay.")
    return 0


def _stop(service: Service) -> None:
    service.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if was_running := service.is_running():
        console.say(f"Stopping the {service.name}, which first saves its work.")
    try:
        manager(service.name).stop()
    except DeltafinError as error:
        if was_running:
            raise DeltafinError(f"The {service.name} cannot be stopped ({error}); put that right first.") from None
    if service.is_running(patience_s=STOP_S + 5):  # launchd returns before the process has ended
        raise DeltafinError(f"The {service.name} (process {service.state().pid}) has not stopped; end it first.")


def _start(service: Service) -> int:
    service.state_path.unlink(missing_ok=True)
    try:
        manager(service.name).start()
    except DeltafinError as error:
        fix = f"put that right and run `{command_line('service')} restart`, or undo this with `remove`"
        raise DeltafinError(f"The {service.name} service is written, but did not start ({error}); {fix}.") from None
    began = time.monotonic()
    while time.monotonic() - began < (_SETTLE_S if (state := service.state()).pid else _BEGIN_S):
        if state.problem or state.address:
            break
        time.sleep(0.1)
    _status(service)
    return 1 if service.state().problem else 0


def _status(service: Service) -> int:
    job, state, running = service.job(), service.state(), service.is_running()
    if not running:
        summary = f"not running. {state.problem or 'Its log may say why.'}"
    else:
        summary = f"waiting. {state.problem}" if state.problem else f"running (process {state.pid})."
    serving = running and not state.problem
    address = state.address or "not listening yet"
    if not sys.stdout.isatty():  # others may read a file
        address = re.sub(r"#token=\w+", " (a terminal is also shown its token)", address)
    rows = {
        "Chat page" if service.name == "server" else "Address": serving and address,
        "Options": shlex.join([*job.words, "--keep-awake"] if job.keep_awake else job.words),
        "Settings": ", ".join(_own_settings(job)),
        "Log": service.log,
        "Unit": manager(service.name).path,
    }
    print(f"The {service.name} service is {summary}")
    print("\n".join(f"  {title + ':':<11}{value}" for title, value in rows.items() if value))
    return 0 if serving else NOT_RUNNING


def _own_settings(job: Job) -> list[str]:
    return [name for name in FIELDS if name in job.variables]


class Launchd:
    """The file that has macOS keep a command running for this user, and the calls that load it."""

    def __init__(self, name: str) -> None:
        self._label, self._domain = f"org.deltafin.{name}", f"gui/{os.getuid()}"
        self.path = Path.home() / "Library" / "LaunchAgents" / f"{self._label}.plist"

    def unit(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> bytes:
        """Python is the program, with no shell before it, since macOS grants access to a drive to a job's program."""
        agent = {
            "Label": self._label,
            "ProgramArguments": list(command),
            "EnvironmentVariables": dict(variables),
            "RunAtLoad": True,
            "KeepAlive": True,
            "StartOnMount": True,  # Python itself may be on the drive
            "ProcessType": "Interactive",  # any other kind has its CPU and its reads throttled
            "ExitTimeOut": STOP_S,
            "StandardOutPath": str(log),
            "StandardErrorPath": str(log),
        }
        return plistlib.dumps(agent)

    def start(self) -> None:
        _call("launchctl", "enable", f"{self._domain}/{self._label}")
        deadline = time.monotonic() + _RELEASE_S
        while True:
            try:
                return _call("launchctl", "bootstrap", self._domain, str(self.path))
            except DeltafinError as error:
                if "failed: 5:" not in str(error) or time.monotonic() > deadline:
                    raise DeltafinError(f"{error}; an agent starts only while you are logged in at the Mac") from None
            time.sleep(0.5)

    def stop(self) -> None:
        _call("launchctl", "bootout", f"{self._domain}/{self._label}", also_fine=(3, 36, 113))  # absent, or stopping

    def forget(self) -> None:
        self.path.unlink(missing_ok=True)


class Systemd:
    """The same for Linux."""

    def __init__(self, name: str) -> None:
        self._name, self._unit = name, f"deltafin-{name}.service"
        self.path = user_dir("config").parent / "systemd" / "user" / self._unit

    def unit(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> bytes:
        """A shell waits for Python, which may be on the drive, and whose path may be one that systemd refuses."""
        words = ["/bin/sh", "-c", 'until [ -x "$0" ]; do sleep 5; done; exec "$0" "$@"', *command]
        lines = [
            "[Unit]",
            f"Description=Deltafin {self._name}",
            "StartLimitIntervalSec=0",  # the command slows its own restarts, and never gives up
            "",
            "[Service]",
            f"ExecStart={' '.join(_quoted(word.replace('$', '$$')) for word in words)}",
            *(f"Environment={_quoted(f'{name}={text}')}" for name, text in variables.items()),
            "Restart=always",
            "RestartSec=5",
            "SuccessExitStatus=143",  # a worker's, after SIGTERM
            "KillMode=mixed",  # the children stay until it has saved its work
            f"TimeoutStopSec={STOP_S}",
            "OOMPolicy=continue",  # it survives the loss of a child
            "",
            "[Install]",
            "WantedBy=default.target\n",
        ]
        return "\n".join(lines).encode()

    def start(self) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "enable", str(self.path))  # by its path: systemd may not share XDG_CONFIG_HOME
        _call("systemctl", "--user", "restart", self._unit)
        try:
            _call("loginctl", "--no-ask-password", "enable-linger")
        except DeltafinError as error:
            console.warn(f"it runs only while you are logged in ({error}); run `sudo loginctl enable-linger $USER`.")

    def stop(self) -> None:
        _call("systemctl", "--user", "stop", self._unit, also_fine=(5,))  # not loaded

    def forget(self) -> None:
        with contextlib.suppress(DeltafinError):  # without its file the unit cannot start
            _call("systemctl", "--user", "disable", self._unit)
        self.path.unlink(missing_ok=True)
        with contextlib.suppress(DeltafinError):
            _call("systemctl", "--user", "daemon-reload")


def manager(name: str) -> Launchd | Systemd:
    return Launchd(name) if host.ON_MAC else Systemd(name)


def _quoted(text: str) -> str:
    """One word of a unit file. Bytes beyond printable ASCII are escaped, so that any file's name stays as it is."""
    plain = re.sub(r'["\\]', r"\\\g<0>", os.fsencode(text).decode("latin-1")).replace("%", "%%")
    return '"' + re.sub(r"[^ -~]", lambda match: f"\\x{ord(match[0]):02x}", plain) + '"'


def _call(*command: str, also_fine: Sequence[int] = ()) -> None:
    """Its error is a clause, for the caller to make a sentence of."""
    try:
        result = processes.run(command, timeout_s=STOP_S + 30)
    except FileNotFoundError:
        raise DeltafinError(f"this system has no {command[0]}") from None
    except processes.TimeoutExpired:
        raise DeltafinError(f"{command[0]} did not answer") from None
    if result.returncode not in (0, *also_fine):
        said = (result.stderr.strip() or f"status {result.returncode}").splitlines()[0]
        raise DeltafinError(f"{command[0]} says: {said.rstrip('.')}")
