"""List each setting with its value and where that comes from, or change one for good.

The environment comes first, then the settings files, then the default. docs/settings.md says what each one means.

  config set K3_EFFORT low
  config set DELTAFIN_ROOT /Volumes/Big/k3
  config set K3_API_KEY       (asks for the secret, or reads it from a pipe, so that no history has it)
  config unset K3_SPINE
  config notify               (posts a test line to K3_NOTIFY)
"""

import argparse
import getpass
import json
import os
import sys

from deltafin import notify, settings_file
from deltafin.console import say, warn
from deltafin.errors import DeltafinError
from deltafin.install.filesystem import installs_near, refuse_unmounted, refuse_unmounted_root
from deltafin.settings import (
    FIELDS,
    ROOT,
    Settings,
    SpineKind,
    command_line,
    config_command,
    convert_command,
    holds_install,
    parse_path,
    parse_setting,
    paths_in,
    record_root,
    remember,
    spelling_hint,
    with_full_paths,
)

HIDDEN = "(hidden)"
_MADE_BY_SETUP = ("K3_SPINE_DIR", "K3_EXPERT_DIRS")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = ["list", "set", "unset", "notify"]
    parser.add_argument("action", nargs="?", choices=actions, default="list", help="default: list")
    parser.add_argument("name", nargs="?", metavar="NAME", help="a setting, such as K3_SPINE")
    parser.add_argument("value", nargs="*", metavar="VALUE", help="its new value")
    parser.add_argument("--json", action="store_true", help="list them as JSON")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    name, has_equals, joined = (arguments.name or "").partition("=")  # NAME=VALUE, as in a shell
    words = [joined, *arguments.value] if has_equals else arguments.value
    if arguments.action == "list" and not name:
        return _list(settings, arguments.json)
    if arguments.action == "notify":
        return _send_test(settings, has_words=bool(name))
    if arguments.action == "list" or not name or len(words) > (1 if arguments.action == "set" else 0):
        raise DeltafinError("Write `set NAME VALUE`, with quotes around a value that has spaces, or `unset NAME`.")
    variable = f"K3_{name.upper()}" if f"K3_{name.upper()}" in FIELDS else name.upper()
    if arguments.action == "set":
        _set(settings, variable, words[0] if words else None)
    else:
        _unset(settings, variable)
    if settings.is_from_environment(variable):
        warn(f"{variable} is also set in the environment, which comes first; run `unset {variable}` in this shell.")
    return 0


def _list(settings: Settings, as_json: bool) -> int:
    rows = {variable: (_shown(settings, variable), _origin(settings, variable)) for variable in FIELDS}
    if as_json:
        print(json.dumps({name: {"value": value, "source": source} for name, (value, source) in rows.items()}))
    else:
        for variable, (value, source) in rows.items():
            print(f"{variable:<30} {value or '-':<14}  {source}")
        print(f"\nThe root's file: {settings.root_file}\nYour own file:   {settings.user_file}")
    try:
        settings.require_root()
    except DeltafinError as error:
        warn(str(error))
    problems: list[str] = []
    Settings.load(on_problem=problems.append)
    for problem in problems:
        say(f"error: {problem}")
    return 1 if problems else 0


def _send_test(settings: Settings, has_words: bool) -> int:
    if has_words or settings.notify is None:
        Settings.load()  # which names a value that is not valid
        problem = "`notify` takes its URL from K3_NOTIFY" if has_words else "K3_NOTIFY is not set"
        raise DeltafinError(f"{problem}; set it with `{command_line('config')} set K3_NOTIFY`.")
    notify.send(settings.notify, "Deltafin: this is a test.")
    print("A test line was posted to K3_NOTIFY.")
    return 0


def _shown(settings: Settings, variable: str) -> str | None:
    value = getattr(settings, FIELDS[variable].name)
    if value is None or value == ():
        return None
    if FIELDS[variable].metadata["secret"]:
        return HIDDEN
    if isinstance(value, tuple):
        return (os.pathsep if paths_in(value) else ",").join(map(str, value))
    return f"{value:g}" if isinstance(value, bool | float) else str(value)


def _origin(settings: Settings, variable: str) -> str:
    if source := settings.sources.get(variable):
        return f"file {source}" if source.file else "environment"
    if variable == ROOT and settings.recorded_root not in (None, settings.root):
        return f"default: this checkout holds an install, so {settings.recorded_root} is not used"
    return "default"


def _set(settings: Settings, variable: str, text: str | None) -> None:
    if variable not in FIELDS:
        raise DeltafinError(f"{variable:.40} is not a Deltafin setting; {spelling_hint(variable)}")
    is_secret, is_personal = FIELDS[variable].metadata["secret"], FIELDS[variable].metadata["personal"]
    if text is None and is_secret and sys.stdin:
        text = _ask_for_secret(variable)
    if not (text := (text or "").strip()):
        raise DeltafinError(f"Give {variable} a value, or run `{command_line('config')} unset {variable}`.")
    value = parse_setting(variable, settings_file.Source(text))
    if variable == ROOT:
        _choose_root(settings, text)
    else:
        if not is_personal and not holds_install(settings.root):
            settings.require_root()
            refuse_unmounted_root(settings)
        for folder in paths_in(value):
            refuse_unmounted(folder)
            if not folder.is_dir() and (folder.exists() or variable not in _MADE_BY_SETUP):
                raise DeltafinError(f"{folder} is not a folder; check the path.")
        remember(settings, {variable: text})
    if is_personal and settings_file.has(settings.root_file, variable):
        settings_file.edit(settings.root_file, {variable: None}, private=False)
    shown = HIDDEN if is_secret else with_full_paths(variable, text)
    file = settings.user_file if is_personal else settings.root_file
    print(f"{variable} is {shown} from the next start; it is kept in {file}.")
    if variable == "K3_SPINE" and value != "auto":
        _check_spine(settings, SpineKind(value))
    if variable == "K3_NOTIFY":
        say(f"`{command_line('config')} notify` sends a test.")
    if variable in _MADE_BY_SETUP and holds_install(settings.root):
        say(f"If the files are not there yet, `{command_line('setup')}` moves them.")


def _ask_for_secret(variable: str) -> str:
    try:
        return getpass.getpass(f"{variable}: ") if sys.stdin.isatty() else sys.stdin.readline(4096)
    except EOFError:
        return ""


def _choose_root(settings: Settings, text: str) -> None:
    chosen = settings.at_root(parse_path(text), on_problem=warn)
    if os.path.exists(chosen.root) and not chosen.root.is_dir():
        raise DeltafinError(f"{chosen.root} is not a folder; give the folder that holds k3-meta, or a new one.")
    if not holds_install(chosen.root):
        chosen.require_root()
        refuse_unmounted_root(chosen)
    record_root(chosen)
    if holds_install(chosen.root):
        return
    if near := installs_near(chosen.root):
        warn(f"{chosen.root} holds no install, but {near[0]} does; to use it, run `{config_command(ROOT, near[0])}`.")
    else:
        say(f"Nothing is installed in {chosen.root} yet; `{command_line('setup')} --recommended` would do that.")


def _check_spine(settings: Settings, kind: SpineKind) -> None:
    """It is remembered all the same, since the spine may be made next."""
    from deltafin.install.store import open_install

    try:
        install = open_install(settings)
        if install and install.missing_units(kind):
            making = command_line("setup") if kind is SpineKind.BF16 else convert_command(kind)
            warn(f"the install has no complete {kind} spine, and will not run until `{making}` has made one.")
    except DeltafinError as error:
        warn(f"the install could not be checked for that spine: {error}")


def _unset(settings: Settings, variable: str) -> None:
    """Any name will do if a file has it, so that a misspelt one can be removed."""
    files = [path for path in (settings.root_file, settings.user_file) if settings_file.has(path, variable)]
    for path in files:
        settings_file.edit(path, {variable: None}, private=path == settings.user_file)
        print(f"{variable} is removed from {path}.")
    if files:
        return
    if variable not in FIELDS:
        raise DeltafinError(f"{variable:.40} is not a Deltafin setting; {spelling_hint(variable)}")
    if not FIELDS[variable].metadata["personal"]:
        settings.require_root()
    print(f"{variable} is in no settings file.")
