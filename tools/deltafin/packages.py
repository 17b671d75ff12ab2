"""The Python packages that Deltafin needs, and the sentence for one that is missing or unusable.

Nothing here imports them. `pyproject.toml` declares the same requirements, and a test holds the two together.
"""

import importlib.metadata
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Package:
    name: str  # as pip knows it
    module: str
    least: str | None = None
    below: str | None = None
    pin: str | None = None  # the release to install, where only one has been tested
    engine_only: bool = False  # downloading and reporting work without it

    @property
    def requirement(self) -> str:
        if self.pin:
            return f"{self.name}=={self.pin}"
        bounds = [f"{sign}{version}" for sign, version in ((">=", self.least), ("<", self.below)) if version]
        return self.name + ",".join(bounds)

    def installed_version(self) -> str | None:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return None

    def version_fault(self) -> str | None:
        """What is wrong with the installed release, as a clause. None if it is usable or absent."""
        version = self.installed_version()
        if version and self.least and _release(version) < _release(self.least):
            return f"{self.name} {version} is too old (Deltafin needs {self.least} or later)"
        if version and self.below and _release(version) >= _release(self.below):
            return f"{self.name} {version} is too new (Deltafin needs a release before {self.below})"
        return None


CORE = (
    Package("torch", "torch", least="2.9", engine_only=True),
    Package("numpy", "numpy", least="1.26"),
    Package("tiktoken", "tiktoken", engine_only=True),
    # Moonshot's code is written for transformers 4.56, which refuses huggingface_hub 1.0.
    Package("transformers", "transformers", least="4.56", below="5", pin="4.56.2", engine_only=True),
    Package("huggingface_hub", "huggingface_hub", least="0.34", below="1", engine_only=True),
    Package("einops", "einops", engine_only=True),
    Package("ml_dtypes", "ml_dtypes"),
    Package("requests", "requests"),
    Package("urllib3", "urllib3"),
    Package("tqdm", "tqdm"),
    Package("filelock", "filelock"),
)


@dataclass(frozen=True)
class Extra:
    purpose: str
    requirements: tuple[str, ...]
    modules: tuple[str, ...]  # that our code imports, its own dependencies' included


EXTRAS = {
    "server": Extra(
        "The server",
        ("fastapi", "uvicorn", "llguidance", "starlette", "markdown-it-py>=3", "pygments>=2.15"),
        ("fastapi", "starlette", "pydantic", "anyio", "uvicorn", "llguidance", "markdown_it", "pygments"),
    ),
    "chat": Extra("Interactive chat", ("prompt_toolkit",), ("prompt_toolkit",)),
    "images": Extra("Reading a picture", ("pillow", "pillow-heif"), ("PIL", "pillow_heif")),
    "pool": Extra("A pool of machines", ("cryptography",), ("cryptography",)),
    "plot": Extra("The picture", ("matplotlib",), ("matplotlib",)),
    "cuda": Extra("The CUDA backend", ("triton",), ("triton",)),
    "peer": Extra("The comparison with llama.cpp", ("llama-cpp-python", "gguf"), ("llama_cpp", "gguf")),
}


def pip_command(requirements: Iterable[str], *options: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *options, *requirements])


def version_problem(engine: bool) -> str | None:
    """A sentence on the installed packages whose release will not do, or None."""
    faults = {p: fault for p in CORE if (engine or not p.engine_only) and (fault := p.version_fault())}
    if not faults:
        return None
    return f"{' and '.join(faults.values())}; run: {pip_command(package.requirement for package in faults)}"


def import_problem(error: ImportError) -> str | None:
    """A sentence on a failed import, or None if the fault lies in Deltafin itself."""
    module = (error.name or "").partition(".")[0]
    if module == "deltafin":
        return None
    if not isinstance(error, ModuleNotFoundError) or module != error.name:
        cause = str(error).strip().partition("\n")[0]
        suspects = [package for package in CORE if package.module == module] or CORE
        command = pip_command((package.requirement for package in suspects), "--force-reinstall")
        return f"An installed Python package does not load ({cause}); run: {command}"
    for extra in EXTRAS.values():
        if module in extra.modules:
            return f"{extra.purpose} needs {module}, which is not installed; run: {pip_command(extra.requirements)}"
    missing = [package for package in CORE if package.module == module or not package.installed_version()]
    return missing_problem(module, missing or CORE)


def missing_problem(name: str, wanted: Iterable[Package]) -> str:
    command = pip_command(package.requirement for package in wanted)
    if sys.prefix == sys.base_prefix:
        advice = "use the Python of Deltafin's virtual environment (./venv/bin/python in a checkout), or run"
        return f"The package {name} is not installed for {sys.executable}; {advice}: {command}"
    return f"The package {name} is not installed; run: {command}"


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers: (2, 13, 0) for 2.13.0+cpu, (5, 0, 0) for 5.0.0rc1."""
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
