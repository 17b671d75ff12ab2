"""What every script shares: help, argument errors, and one sentence for a failure."""

import ast
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest

import deltafin
import warm
from deltafin import packages
from deltafin.commands import VERBS
from interpreters import other_release, run_without
from support import MINI, TOOLS, assert_refused, run_script, script_command

# Stands in for one verb, so that each kind of failure can be raised inside the real entry point.
WITH_VERB = """
import sys, types
from deltafin.commands import main
def run(arguments, settings):
    {body}
sys.modules["deltafin.commands.trace"] = types.SimpleNamespace(add_arguments=id, run=run)
main("trace")
"""
# One new Python asks every verb in turn, so a slow import shows at the first verb that makes it.
EVERY_HELP = """
import io, json, sys
from deltafin.commands import VERBS, main
for verb in VERBS:
    for flag in ("--help", "--no-such-flag"):
        sys.argv, sys.stdout, sys.stderr = ["deltafin", verb, flag], io.StringIO(), io.StringIO()
        try:
            main()
        except SystemExit as stop:
            said = sys.stdout.getvalue(), sys.stderr.getvalue()
            print(json.dumps([verb, flag, stop.code, *said, list(sys.modules)]), file=sys.__stdout__)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
"""


def python(*arguments, env=None, **options):
    environment = os.environ | {"PYTHONPATH": str(TOOLS)} | (env or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *arguments], env=environment, encoding="utf-8", timeout=120, **streams)


def run_verb(body, **options):
    return python("-c", WITH_VERB.format(body=body), **options)


def test_help_and_argument_errors_import_nothing_slow():
    result = python("-c", EVERY_HELP)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(rows) == 2 * len(VERBS)
    for verb, flag, status, out, err, imported in rows:
        assert "argparse" in imported
        assert not set(imported) & {"torch", "transformers", "fastapi", "matplotlib", "prompt_toolkit"}, verb
        if flag == "--help":
            assert (status, err) == (0, "") and out.startswith(f"usage: deltafin {verb}")
        else:
            assert (status, out, err.count("\n")) == (2, "", 1) and f"deltafin {verb} --help" in err


def test_the_command_lists_its_verbs_and_version():
    listing = python("-m", "deltafin").stdout
    assert all(verb in listing for verb in VERBS)
    assert python("-m", "deltafin", "--version").stdout == f"deltafin {deltafin.__version__}\n"
    assert_refused(python("-m", "deltafin", "rnu"), "rnu", "run")


def test_what_loads_before_the_version_check_is_python_3_9():
    for path in [*TOOLS.glob("*.py"), *(TOOLS / "deltafin").glob("__*.py"), TOOLS / "deltafin/commands/__init__.py"]:
        assert ast.parse(path.read_text(), feature_version=(3, 9)).body


def old_python():
    versions = os.environ["REAL_HOME"] + "/.pyenv/versions"
    managed = [f"{versions}/{name}/bin/python" for name in os.listdir(versions)] if os.path.isdir(versions) else []
    check = "import sys; sys.exit(sys.version_info[:2] not in ((3, 9), (3, 10)))"
    for path in filter(None, map(shutil.which, ["/usr/bin/python3", "python3.9", *sorted(managed, reverse=True)])):
        if subprocess.run([path, "-c", check], capture_output=True).returncode == 0:
            return path
    pytest.skip("needs Python 3.9 or 3.10")


def test_an_old_python_is_named():
    old = old_python()
    for script in TOOLS.glob("*.py"):
        if "deltafin.commands" in script.read_text():
            assert_refused(subprocess.run([old, "-B", script], capture_output=True, text=True), "Python 3.11 or later")


def test_a_python_without_packages_gets_one_pip_command():
    result = python("-S", str(TOOLS / "kimi_run.py"), "--demo")
    assert_refused(result, "-m pip install", "torch", "transformers==4.56.2", "tqdm")


def test_a_missing_package_is_named_with_its_pip_command():
    assert_refused(run_without(["torch"], "kimi_run.py", "--model", MINI), "torch is not installed", "install 'torch>=")


def test_a_missing_extra_is_named_with_its_pip_command():
    result = run_without(["fastapi", "starlette", "uvicorn", "llguidance"], "serve_openai.py", "--model", MINI)
    assert_refused(result, "The server needs", "-m pip install fastapi uvicorn llguidance")


def test_a_release_that_a_command_can_work_with_does_not_stop_it(tmp_path):
    environment = other_release(tmp_path, "requests", "2.31.0") | other_release(tmp_path, "chardet", "5.2.0")
    environment |= other_release(tmp_path, "transformers", "5.1.0")  # this command runs no model
    assert_refused(run_script("trace_report.py", env=environment), "There is no trace")


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        ("transformers", "5.0.0rc1", ["too new", "transformers==4.56.2"]),
        ("transformers", "4.9.2", ["too old", "transformers==4.56.2"]),
        ("huggingface_hub", "2.8.0", ["too new", "'huggingface_hub>=0.34,<1'"]),
        ("torch", "2.2.2+cpu", ["too old", "pip install 'torch>="]),
    ],
)
def test_an_unusable_release_is_named_with_its_pip_command(name, version, words, tmp_path):
    result = run_script("kimi_run.py", "--model", MINI, env=other_release(tmp_path, name, version))
    assert_refused(result, f"{name} {version}", *words)


def test_an_installed_package_reads_its_requirements_from_its_metadata(tmp_path):
    """The lines are as hatchling writes them into a wheel."""
    (tmp_path / "deltafin").mkdir()
    for name in ("__init__.py", "packages.py"):
        shutil.copy(TOOLS / "deltafin" / name, tmp_path / "deltafin")
    environment = other_release(tmp_path, "huggingface_hub", "1.2.0") | other_release(tmp_path, "deltafin", "9")
    requirements = ["huggingface-hub<1,>=0.34", "pillow; extra == 'images'", "pillow-heif; extra == 'images'"]
    with open(tmp_path / "deltafin-9.dist-info" / "METADATA", "a") as metadata:
        metadata.writelines(f"Requires-Dist: {line}\n" for line in [*requirements, "ruff; extra == 'dev'"])
    program = "from deltafin.packages import *; print(version_problem(True))\n"
    program += "for name in ('PIL', 'huggingface_hub'): print(import_problem(ModuleNotFoundError(name=name)))"
    too_new, extra, core = python("-S", "-c", program, env=environment, cwd=tmp_path).stdout.splitlines()
    assert "huggingface_hub 1.2.0 is too new" in too_new
    assert extra.startswith("Reading a picture needs PIL") and extra.endswith("-m pip install pillow pillow-heif")
    assert core.endswith("-m pip install 'huggingface-hub<1,>=0.34'")


@functools.cache
def imports(package):
    """The top-level modules that each file imports."""
    found = {}
    for path in (TOOLS / package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0]
        found[path] = {name.partition(".")[0] for name in names}
    return found


def test_only_host_and_processes_know_the_operating_system():
    of_the_system = {"fcntl", "resource", "subprocess", "multiprocessing", "webbrowser", "psutil"}
    calls = r"sys\.platform|O_DIRECT\b|os\.(fork|system|popen|posix_spawn|spawn|exec)\w*\(|ProcessPoolExecutor"
    files = imports("deltafin")
    found = [path for path in files if files[path] & of_the_system or re.search(calls, path.read_text())]
    assert sorted(found) == [TOOLS / "deltafin" / "host.py", TOOLS / "deltafin" / "processes.py"]


def test_whatever_is_imported_has_a_pip_command_and_nothing_is_required_in_vain():
    imported = set().union(*imports("deltafin").values(), *imports("deltafin_bench").values())
    imported -= {"deltafin", "deltafin_bench", *sys.stdlib_module_names}
    core = {package.name for package in packages.declared()}
    for module in imported - core:
        assert f" needs {module}, " in packages.import_problem(ModuleNotFoundError(name=module))
    assert core - imported <= {"einops", "transformers", "huggingface_hub"}  # Moonshot's code needs these


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("open('/no/such/file')", ["No such file", "/no/such/file"]),
        ("raise OSError(28, 'No space left on device', 'big.bin')", ["big.bin", "free some space"]),
        ("bytearray(1 << 62)", ["Out of memory", "K3_RAM_GB"]),
        ("import torch; torch.empty(1 << 58)", ["Out of memory", "K3_RAM_GB"]),
        ("from numpy import no_such_name", ["does not load", "--force-reinstall 'numpy>="]),
    ],
)
def test_a_failure_of_the_machine_is_one_sentence(body, words):
    result = warm.run([sys.executable, "-c", WITH_VERB.format(body=body)])
    assert_refused(result, *words)
    assert result.stderr.count("\n") == 1


def test_a_bug_keeps_its_traceback():
    assert "Traceback" in run_verb("1 / 0").stderr


@pytest.mark.parametrize("body", ["print('x')", "print('x' * 1_000_000)"])
def test_a_closed_pipe_ends_quietly(body):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end) as pipe:
        result = run_verb(body, stdout=pipe)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_result_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        result = run_verb("print('x')", stdout=full)
    assert result.returncode == 1
    assert result.stderr == "error: No space left on device; free some space and run this again.\n"


def test_ctrl_c_ends_without_a_traceback(tmp_path):
    os.mkfifo(fifo := tmp_path / "trace.jsonl")
    process = subprocess.Popen(
        script_command("trace_report.py", fifo),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    with open(fifo, "w"):  # returns once the script is reading
        process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].strip() == "Interrupted."
    assert process.returncode == 130


def test_text_survives_a_locale_that_is_not_utf_8():
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    result = run_verb(r"print('\u571f\u661f \ud800'); print('\u571f', file=sys.stderr)", env=ascii_locale)
    assert (result.returncode, result.stdout, result.stderr) == (0, "土星 \\ud800\n", "\\u571f\n")


def test_a_plain_install_has_the_server_and_the_terminal_chat():
    required = tomllib.loads((TOOLS.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {package.requirement for package in packages.declared("server") + packages.declared("chat")} < set(required)
