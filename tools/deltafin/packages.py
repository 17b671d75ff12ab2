"""The sentence for a Python package that is missing or unusable. Nothing here imports one.

The requirements are read from pyproject.toml in a checkout, and from the installed metadata otherwise.
"""

import contextlib
import functools
import importlib.metadata
import re
import shlex
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# What needs each extra that the product uses.
_PURPOSES = {
    "server": "The server",
    "chat": "Interactive chat",
    "documents": "Reading a PDF or a .docx",
    "gguf": "A 2-bit expert",
    "images": "Reading a picture",
    "pool": "A pool of machines",
    "plot": "The picture",
    "cuda": "The CUDA backend",
    "peer": "The comparison with llama.cpp",
}
# The package to install for a module of another name.
_PROVIDERS = {"PIL": "pillow", "markdown_it": "markdown_it_py", "llama_cpp": "llama_cpp_python", "docx": "python_docx"}
_PROVIDERS |= dict.fromkeys(("pydantic", "anyio"), "fastapi")
# Their releases are checked before a model runs. Moonshot's code needs transformers 4, which needs huggingface_hub 0.
_ENGINE_PACKAGES = ("torch", "transformers", "huggingface_hub")


class Package(NamedTuple):
    name: str  # with underscores for hyphens
    requirement: str

    def installed_version(self) -> str | None:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(self.name)
        return None

    @property
    def least(self) -> str | None:
        return self._bounds().get(">=")

    def version_fault(self) -> str | None:
        """What is wrong with the installed release, as a clause. None if it is usable or absent."""
        version, least, below = self.installed_version(), self.least, self._bounds().get("<")
        if version and least and _release(version) < _release(least):
            return f"{self.name} {version} is too old (Deltafin needs {least} or later)"
        if version and below and _release(version) >= _release(below):
            return f"{self.name} {version} is too new (Deltafin needs a release before {below})"
        return None

    def _bounds(self) -> dict[str, str]:
        """A pin names the release that was tested. Its minor release will do, and so will later ones of its major."""
        if pin := re.search(r"==(([0-9]+)\.[0-9]+)", self.requirement):
            return {">=": pin[1], "<": str(int(pin[2]) + 1)}
        return dict(re.findall(r"(>=|<)([0-9.]+)", self.requirement))


@functools.cache
def declared(extra: str | None = None) -> list[Package]:
    """The packages of an extra, or else those that every install has, even a venv filled by hand."""
    tools = Path(__file__).resolve().parents[1]
    listed: list[str] = []
    with contextlib.suppress(FileNotFoundError, importlib.metadata.PackageNotFoundError):  # a bare copy of the package
        if (tools / "kimi_run.py").is_file():
            project = tomllib.loads((tools.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
            listed = project["optional-dependencies"][extra] if extra else project["dependencies"]
        else:
            rows = (line.partition(";") for line in importlib.metadata.requires("deltafin") or ())
            extras = [extra] if extra else []
            listed = [text.strip() for text, _, marker in rows if re.findall(r"extra == .(\w+)", marker) == extras]
    found = [Package(re.split(r"[^\w.-]", each)[0].replace("-", "_"), each) for each in listed]
    optional = [] if extra else declared("server") + declared("chat") + declared("documents") + declared("gguf")
    return [each for each in found if each not in optional]  # pip installs those too, but a model runs without them


def pip_command(wanted: Iterable[Package | str], *options: str) -> str:
    requirements = (each if isinstance(each, str) else each.requirement for each in wanted)
    return shlex.join([sys.executable, "-m", "pip", "install", *options, *requirements])


def version_problem(engine: bool) -> str | None:
    """A sentence on the installed packages whose release will not do, or None."""
    checked = ("numpy", *(_ENGINE_PACKAGES if engine else ()))
    faults = {p: fault for p in declared() if p.name in checked and (fault := p.version_fault())}
    return f"{' and '.join(faults.values())}; run: {pip_command(faults)}" if faults else None


def import_problem(error: ImportError) -> str | None:
    """A sentence on a failed import, or None if the fault lies in Deltafin itself."""
    module = (error.name or "").partition(".")[0]
    if module in ("deltafin", "deltafin_bench"):
        return None
    name = _PROVIDERS.get(module, module)
    if not isinstance(error, ModuleNotFoundError) or module != error.name:
        cause = str(error).strip().partition("\n")[0]
        command = pip_command([p for p in declared() if p.name == name] or declared(), "--force-reinstall")
        return f"An installed Python package does not load ({cause}); run: {command}"
    for extra, purpose in _PURPOSES.items():
        if any(package.name == name for package in declared(extra)):
            return f"{purpose} needs {module}, which is not installed; run: {pip_command(declared(extra))}"
    missing = [package for package in declared() if package.name == name or not package.installed_version()]
    return missing_problem(module, missing or declared() or [Package(name, name)])


def missing_problem(name: str, wanted: Iterable[Package]) -> str:
    if sys.prefix == sys.base_prefix:
        advice = "use the Python of Deltafin's virtual environment (./venv/bin/python in a checkout), or run"
        return f"The package {name} is not installed for {sys.executable}; {advice}: {pip_command(wanted)}"
    return f"The package {name} is not installed; run: {pip_command(wanted)}"


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers: (2, 13, 0) for 2.13.0+cpu, (5, 0, 0) for 5.0.0rc1."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
