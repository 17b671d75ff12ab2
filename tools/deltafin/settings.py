"""The only reader of the environment and of the two settings files: one frozen, validated dataclass.

The environment comes first, then the root's file, then the user's. The user's file holds the root's place, and what a
drive that others can write to must not decide: secrets, code to run, and machines to connect to.

Each field names its variable and its parser. `docs/settings.md` has a row for each.
"""

import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NoReturn

from deltafin import host, settings_file
from deltafin.console import say, warn, warn_once
from deltafin.errors import DeltafinError
from deltafin.files import make_folder
from deltafin.settings_file import (
    Address,
    Source,
    one_of,
    parse_addresses,
    parse_gigabytes,
    parse_path,
    parse_paths,
    parse_switch,
    parse_url,
    whole_number,
)

PACKAGE_DIR = Path(__file__).resolve().parent
GB = 10**9  # disk settings
GIB = 2**30  # memory settings
MOST_DRAFT_TOKENS = 7
DEFAULT_EFFORT = "max"  # Moonshot's
# What a user may ask for, K3's values and OpenAI's, and what K3 is told. "none" also turns thinking off.
EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}
ROOT = "DELTAFIN_ROOT"
ROOT_FILE = Path("k3-settings", "settings.env")  # in a folder, since only a folder can be spared from `git clean`
_MANIFEST = Path("k3-meta", "manifest.json")
# In a file these describe the root's install, so they do not apply to another model.
_OF_THE_INSTALL = ("K3_SPINE", "K3_EXPERTS", "K3_MODELING", "K3_DRAFTER", "K3_WORKERS")
_PASSED_ON = re.compile(
    r"XDG_(CONFIG|DATA|CACHE)_HOME|HF_\w+|CUDA_VISIBLE_DEVICES|PYTORCH_\w+|(?i:(https?|all|no)_proxy)|\w+_CA_BUNDLE"
    r"|SSL_CERT_(FILE|DIR)|PATH|LD_LIBRARY_PATH|PYTHONPATH|TMPDIR"
)


class SpineKind(StrEnum):
    """How the spine is stored, from the largest to the smallest. `checkpoint.layout` has each one's format."""

    BF16 = "bf16"  # as released
    PACKED = "packed"  # the same values in fewer bytes
    INT8 = "int8"
    INT6 = "int6"
    INT4 = "int4"

    @property
    def values(self) -> str:
        """Names the weights' values. Spines that share it give the same bits, and so share their saved states."""
        return SpineKind.BF16.value if self is SpineKind.PACKED else self.value

    @property
    def is_lossy(self) -> bool:
        return self.values != SpineKind.BF16


AUTO_ORDER = (SpineKind.INT8, SpineKind.PACKED, SpineKind.BF16)  # K3_SPINE=auto takes the first that is complete


def _drafter(text: str) -> str | Path:
    return text.lower() if text.lower() in ("auto", "off") else parse_path(text)


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", text.lower()):
        raise ValueError("one of auto, cpu, mps, cuda, cuda:N")
    return text.lower()


def checkout_dir() -> Path | None:
    """The repository that this package runs from, or None when it is installed."""
    return PACKAGE_DIR.parents[1] if (PACKAGE_DIR.parent / "kimi_run.py").is_file() else None


def _from(
    variable: str, parse: Callable[[str], Any], default: Any = None, secret: bool = False, personal: bool = False
) -> Any:
    """A `personal` setting may be in the user's file but not in a root's. A `secret` is personal, and never shown."""
    metadata = {"variable": variable, "parse": parse, "secret": secret, "personal": personal or secret}
    return field(default=default, repr=not secret, metadata=metadata)


def _refuse(problem: str) -> NoReturn:
    raise DeltafinError(problem) from None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None means "choose for me", unless a comment says otherwise."""

    root: Path = field(metadata={"variable": ROOT, "parse": parse_path, "secret": False, "personal": True})
    root_is_default: bool = True  # whether a new terminal finds it with no variable set
    recorded_root: Path | None = None  # the one in the user's file, which need not be the one in use
    # Where each variable that is set came from.
    sources: Mapping[str, Source] = field(default_factory=dict, repr=False, compare=False)
    user_file: Path
    user_data_dir: Path  # an installed package's root, unless another is chosen
    user_cache_dir: Path  # things that can be made again: the built kernel, GPU probe results
    has_desktop: bool = False  # whether a browser could open here

    code_dir: Path | None = _from("K3_CODE_DIR", parse_path, personal=True)
    modeling: str = _from("K3_MODELING", one_of("auto", "moonshot", "builtin"), "auto")
    spine: str = _from("K3_SPINE", one_of("auto", *SpineKind), "auto")
    experts: int | None = _from("K3_EXPERTS", whole_number(1))  # for each token; None: as many as the model chooses
    device: str = _from("K3_DEV", _device, "auto")
    approx: bool = _from("K3_APPROX", parse_switch, False)
    kernel: str = _from("K3_KERNEL", one_of("auto", "avx512", "avx2", "neon", "scalar"), "auto")
    threads: int | None = _from("K3_THREADS", whole_number(1, 256))
    compiler: str | None = _from("CC", str, personal=True)
    # For requests that name none. None: Moonshot's default, but low on the chat page.
    effort: str | None = _from("K3_EFFORT", one_of(*EFFORTS))

    ram_gb: float | None = _from("K3_RAM_GB", lambda text: parse_gigabytes(text) or None)
    pin_layers: int | None = _from("K3_PIN_LAYERS", whole_number(0))
    pass_tokens: int | None = _from("K3_PASS_TOKENS", whole_number(1))
    preload: bool = _from("K3_PRELOAD", parse_switch, True)
    templates: bool = _from("K3_TEMPLATES", parse_switch, True)
    prefetch: bool = _from("K3_PREFETCH", parse_switch, False)
    spec: bool = _from("K3_SPEC", parse_switch, True)
    drafter: str | Path = _from("K3_DRAFTER", _drafter, "auto")  # "auto", "off" or a folder
    draft_tokens: int | None = _from("K3_DRAFT_TOKENS", whole_number(0, MOST_DRAFT_TOKENS))
    state_gb: float = _from("K3_STATE_GB", parse_gigabytes, 20.0)
    answers_gb: float = _from("K3_ANSWERS_GB", parse_gigabytes, 2.0)
    trace: bool | None = _from("K3_TRACE", parse_switch)  # None: only `kimi_run.py` traces
    profile: bool = _from("K3_PROFILE", parse_switch, False)
    server_max_tokens: int = _from("K3_SERVER_MAX_TOKENS", whole_number(0), 0)  # 0: no ceiling
    api_key: str | None = _from("K3_API_KEY", str, secret=True)
    notify: str | None = _from("K3_NOTIFY", parse_url, secret=True)  # None: nothing is sent

    image_tokens: int = _from("K3_IMAGE_TOKENS", whole_number(0), 1024)  # 0: only Moonshot's limits
    image_upright: bool = _from("K3_IMAGE_UPRIGHT", parse_switch, True)

    workers: tuple[Address, ...] = _from("K3_WORKERS", parse_addresses, (), personal=True)
    cluster_key: str | None = _from("K3_CLUSTER_KEY", str, secret=True)

    cache_gb: float | None = _from("K3_CACHE_GB", parse_gigabytes)  # None: no cap
    expert_dirs: tuple[Path, ...] = _from("K3_EXPERT_DIRS", parse_paths, ())
    spine_dir: Path | None = _from("K3_SPINE_DIR", parse_path)
    hf_host: str | None = _from("K3_HF_HOST", str, secret=True)  # a URL may hold a password
    hf_path: str | None = _from("K3_HF_PATH", str)
    hf_endpoint: str | None = _from("HF_ENDPOINT", str, secret=True)
    hf_token: str | None = _from("HF_TOKEN", str, secret=True)
    hf_no_token: bool = _from("HF_HUB_DISABLE_IMPLICIT_TOKEN", parse_switch, False)
    hf_offline: bool = _from("HF_HUB_OFFLINE", parse_switch, False)

    @classmethod
    def from_env(cls, environ: Mapping[str, str] | None = None) -> "Settings":
        """This process's settings or, given `environ`, what those variables alone stand for, with no file read."""
        return cls.load() if environ is None else cls._defaults(environ)._with(_given(environ))

    @classmethod
    def load(cls, environ: Mapping[str, str] | None = None, on_problem: Callable[[str], None] = _refuse) -> "Settings":
        """Read and check the variables and the files. If `on_problem` returns, what was wrong is left out."""
        environ = os.environ if environ is None else environ
        defaults, given = cls._defaults(environ), _given(environ)
        of_user = _read(defaults.user_file, on_problem)
        if any(FIELDS[variable].metadata["secret"] for variable in of_user):
            settings_file.keep_private(defaults.user_file)
        settings = defaults._with(of_user, on_problem)
        settings = replace(settings, recorded_root=settings.root if ROOT in settings.sources else None)
        if (checkout := checkout_dir()) and holds_install(checkout):
            settings = replace(settings._without([ROOT]), root=checkout)
        usual_root = settings.root
        settings = settings._with(given, on_problem)
        return replace(settings, root_is_default=settings.root == usual_root)._with_root_file(on_problem)

    @classmethod
    def _defaults(cls, environ: Mapping[str, str]) -> "Settings":
        data_dir = host.user_dir("data", environ)
        return cls(
            root=checkout_dir() or data_dir,
            user_file=host.user_dir("config", environ) / "user.env",
            user_data_dir=data_dir,
            user_cache_dir=host.user_dir("cache", environ),
            has_desktop=host.ON_MAC or any(environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")),
        )

    def _with(self, sources: Mapping[str, Source], on_problem: Callable[[str], None] = _refuse) -> "Settings":
        values, taken = {}, {}
        for variable, source in sources.items():
            try:
                values[FIELDS[variable].name], taken[variable] = parse_setting(variable, source), source
            except DeltafinError as error:
                on_problem(str(error))
        if ROOT in taken and taken[ROOT].file is None:
            values["root_is_default"] = False
        return replace(self, sources={**self.sources, **taken}, **values)

    def _without(self, dropped: Iterable[str]) -> "Settings":
        dropped = set(dropped)
        defaults: dict[str, Any] = {FIELDS[variable].name: FIELDS[variable].default for variable in dropped - {ROOT}}
        return replace(self, sources={k: v for k, v in self.sources.items() if k not in dropped}, **defaults)

    def _with_root_file(self, on_problem: Callable[[str], None] = _refuse) -> "Settings":
        found = {}
        for variable, source in _read(self.root_file, on_problem).items():
            if FIELDS[variable].metadata["personal"]:
                on_problem(
                    f"{source}: {variable} may be set only in your own file, not in a root's, which others may read "
                    f"or write; run `{config_command(variable)}`, which also takes it out of this file."
                )
            elif not self.is_from_environment(variable):
                found[variable] = source
        return self._with(found, on_problem)

    def is_from_environment(self, variable: str) -> bool:
        return variable in self.sources and self.sources[variable].file is None

    def at_root(self, root: Path, on_problem: Callable[[str], None] = _refuse) -> "Settings":
        """The settings with another root and its file. Choices made before there was any install go along."""
        moved = replace(self, root=root, root_is_default=self.root_is_default and root == self.root)
        if root == self.root or not (holds_install(self.root) or os.path.exists(moved.root_file)):
            return moved
        of_old_root = (variable for variable, source in self.sources.items() if source.file == self.root_file)
        return moved._without(of_old_root)._with_root_file(on_problem)

    def for_another_model(self, quietly: bool) -> "Settings":
        """The settings for --demo or --model, which need nothing of the root's install and work while it is away."""
        settings = self
        if self.root_is_away:
            usual = checkout_dir() or self.user_data_dir
            settings = replace(self.at_root(usual), recorded_root=None)
            if usual != self.root:
                say(f"The root {self.root} is away, so {usual} and its settings are used for now.")
        remembered = [each for each in _OF_THE_INSTALL if each in settings.sources and settings.sources[each].file]
        if settings.drafter == "off":  # which suits any model
            remembered = [each for each in remembered if each != "K3_DRAFTER"]
        if remembered and not quietly:
            say(f"Remembered for the install, and not used for this folder: {', '.join(remembered)}.")
        return settings._without(remembered)

    def origins_in(self, message: str) -> str:
        """To put after a message that names a remembered setting, which the user may have long forgotten."""
        return "".join(
            f" {variable} is set in {source}; `{command_line('config')} unset {variable}` removes it."
            for variable, source in self.sources.items()
            if source.file and variable != ROOT and re.search(rf"\b{variable}\b", message)
        )

    @property
    def root_file(self) -> Path:
        return self.root / ROOT_FILE

    @property
    def root_is_away(self) -> bool:
        """Recording a root leaves a mark in it, which the empty mount point of an unplugged drive does not have."""
        if self.recorded_root is None or os.path.realpath(self.root) != os.path.realpath(self.recorded_root):
            return False
        return not (os.path.isdir(self.root_file.parent) or holds_install(self.root))

    def require_root(self) -> None:
        if self.root_is_away:
            raise DeltafinError(
                f"The root {self.root} is away: its volume is not there, and nothing is downloaded in its place; "
                f"reconnect it, choose another with `{config_command(ROOT, 'FOLDER')}`, or, if it is gone for good, "
                f"run `{command_line('config')} unset {ROOT}`."
            )

    @property
    def named_spine(self) -> SpineKind | None:
        return None if self.spine == "auto" else SpineKind(self.spine)

    @property
    def meta_dir(self) -> Path:
        return self.root / "k3-meta"

    @property
    def state_dir(self) -> Path:
        return self.root / "k3-state"

    @property
    def answers_dir(self) -> Path:
        return self.root / "k3-answers"

    @property
    def tracing(self) -> bool:
        """A text can be worked out from its routes, so they are recorded only when the user has asked."""
        return bool(self.trace)

    def tracing_by_default(self) -> "Settings":
        """The settings of `kimi_run.py`, which traces unless K3_TRACE or K3_STATE_GB is 0."""
        return replace(self, trace=self.state_gb > 0) if self.trace is None else self

    @property
    def trace_path(self) -> Path:
        return self.meta_dir / "router_trace.jsonl"


FIELDS = {spec.metadata["variable"]: spec for spec in fields(Settings) if spec.metadata}


def holds_install(root: Path) -> bool:
    return os.path.exists(root / _MANIFEST)


def parse_setting(variable: str, source: Source) -> Any:
    parse, text = FIELDS[variable].metadata["parse"], source.text
    try:
        value = parse(text)
        if source.file and paths_in(value):  # a file means the same from every folder
            text = re.sub(r"(^|:)\$(HOME\b|\{HOME\})", r"\1~", text)
            parts = text.split(os.pathsep) if isinstance(value, tuple) else [text]
            if not all(os.path.isabs(os.path.expanduser(part.strip())) for part in parts if part.strip()):
                raise ValueError("a full path, which starts with / or ~")
            value = parse(text)
    except ValueError as wanted:
        where = f"{source}: " if source.file else ""
        shown = "" if FIELDS[variable].metadata["secret"] else f"={source.text!r}"
        raise DeltafinError(f"{where}{variable}{shown} is not valid; set it to {wanted}.") from None
    return value


def paths_in(value: object) -> list[Path]:
    return [each for each in (value if isinstance(value, tuple) else [value]) if isinstance(each, Path)]


def with_full_paths(variable: str, text: str) -> str:
    """The checked value, written so that it means the same from every folder."""
    return os.pathsep.join(map(str, paths_in(parse_setting(variable, Source(text))))) or text


def shell_variables() -> dict[str, str]:
    """What a service needs of this shell's environment: the settings, and what libraries read."""
    found = {name: text for name, text in os.environ.items() if text and _PASSED_ON.fullmatch(name)}
    return found | {name: with_full_paths(name, source.text) for name, source in _given(os.environ).items()}


def adopt_variables(values: Mapping[str, str]) -> None:
    os.environ.update(values)


def user_dir(kind: str) -> Path:
    return host.user_dir(kind, os.environ)


def remember(settings: Settings, changes: Mapping[str, str]) -> None:
    """Check each value, and write it to the file where its variable belongs. For the root, use `record_root`."""
    personal: dict[str, str] = {}
    shared: dict[str, str] = {}
    for variable, text in changes.items():
        (personal if FIELDS[variable].metadata["personal"] else shared)[variable] = with_full_paths(variable, text)
    if shared:
        settings.require_root()
    settings_file.edit(settings.root_file, shared, private=False)
    settings_file.edit(settings.user_file, personal, private=True)


def record_root(settings: Settings) -> None:
    """Make `settings.root` the root of later commands. It takes over the choices that `at_root` brought along."""
    settings.require_root()
    own_files = (None, settings.user_file, settings.root_file)
    remember(settings, {name: source.text for name, source in settings.sources.items() if source.file not in own_files})
    if not holds_install(settings.root):  # an install marks the root already, and its drive may be read-only
        make_folder(settings.root_file.parent)
    remember(settings, {ROOT: str(settings.root)})
    if (checkout := checkout_dir()) and checkout != settings.root and holds_install(checkout):
        warn(f"{checkout} holds an install, so its scripts keep to that unless {ROOT} is set in the environment.")


def command_line(verb: str) -> str:
    """How this user starts a command, for messages that name a fix."""
    if checkout_dir() is None:
        return f"deltafin {verb}"
    scripts = {
        "setup": "setup_k3",
        "run": "kimi_run",
        "serve": "serve_openai",
        "fetch": "fetch_experts_all",
        "convert": "convert_spine_int8",
        "trace": "trace_report",
    }
    return f"./venv/bin/python tools/{scripts.get(verb, verb)}.py"


def config_command(variable: str, value: object = "VALUE") -> str:
    return f"{command_line('config')} set {variable} {shlex.quote(str(value))}"


def convert_command(spine: SpineKind) -> str:
    return command_line("convert") + ("" if spine is SpineKind.INT8 else f" --to {spine}")


def _unquote(text: str) -> str:
    """Drop the blanks, line ends and quotes that an env file leaves around a value."""
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _given(environ: Mapping[str, str]) -> dict[str, Source]:
    """An empty value counts as unset."""
    for name in sorted(environ):
        if name.upper().startswith(("K3_", "DELTAFIN_")) and name not in FIELDS:
            warn(f"{name} is not a Deltafin setting and is ignored; {spelling_hint(name)}")
    return {variable: Source(text) for variable in FIELDS if (text := _unquote(environ.get(variable, "")))}


def _read(path: Path, on_problem: Callable[[str], None]) -> dict[str, Source]:
    found = settings_file.read(path, on_problem)
    for name, source in found.items():
        if name not in FIELDS:
            shown = name if name.startswith(("K3_", "DELTAFIN_")) else "this"  # it may be a secret that ends in =
            warn_once(f"{source}: {shown} is not a Deltafin setting and is ignored; {spelling_hint(name)}")
    return {name: source for name, source in found.items() if name in FIELDS and source.text}


def spelling_hint(name: str) -> str:
    close = difflib.get_close_matches(name.upper(), FIELDS, n=1)
    return f"did you mean {close[0]}?" if close else "docs/settings.md lists them."
