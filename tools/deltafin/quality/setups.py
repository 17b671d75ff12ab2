"""A set-up: the user's settings with a few of them changed."""

import re
from dataclasses import dataclass, fields, replace

from deltafin.errors import DeltafinError
from deltafin.settings import Settings
from deltafin.spines import SpineKind

SHORTHANDS = {kind.value: f"K3_SPINE={kind}" for kind in SpineKind} | {"exact": "K3_APPROX=0", "approx": "K3_APPROX=1"}


@dataclass(frozen=True)
class NamedSetup:
    name: str
    settings: Settings


def parse_setup(text: str, base: Settings) -> NamedSetup:
    """`text` is shorthands and VARIABLE=value pairs, joined by commas."""
    names = {spec.metadata["variable"]: spec.name for spec in fields(Settings) if spec.metadata}
    changes = {}
    for part in re.split(r"\s*,\s*", text.strip()):
        variable, equals, value = SHORTHANDS.get(part.lower(), part).partition("=")
        if not equals or not variable.upper().startswith("K3_") or variable.upper() not in names:
            raise DeltafinError(
                f"--compare does not know {part!r}; give {', '.join(SHORTHANDS)} or a setting such as K3_EXPERTS=12."
            )
        changes[variable.upper()] = value
    parsed = Settings.from_env(changes)
    return NamedSetup(
        text, replace(base, **{names[variable]: getattr(parsed, names[variable]) for variable in changes})
    )
