"""Which keywords and formats of JSON Schema are enforced, and what a well-formed value of each is."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
SCALAR_KEYWORDS = {"string": ("minLength", "maxLength", "pattern", "format"), "number": NUMBER_KEYWORDS}
# Any keyword that is neither here nor in ENFORCED says nothing about a value, like `description`.
NOT_ENFORCED = (
    "not",
    "if",
    "contains",
    "uniqueItems",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
)

# llguidance has some formats wrong. It allows 29 February in any year and a leap second in any minute. It bars an IPv6
# address that ends in IPv4's form, also inside a URI, an e-mail address with a quoted name, and a duration that skips a
# unit. These patterns follow RFCs 3339, 3986 and 5321, and ISO 8601.
_LEAP = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_LEAP}|{_LEAP}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_HOURS = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"

_OCTET, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = ["", _GROUP, *(f"({_GROUP}:){{{count}}}{_LAST_TWO}" for count in range(6))]  # by their number of groups
_BEFORE_GAP = [*(f"({_GROUP}(:{_GROUP}){{0,{6 - count}}})?" for count in range(7)), ""]  # what each leaves room for
_GAPPED = [f"{before}::{after}" for before, after in zip(_BEFORE_GAP, _AFTER_GAP, strict=True)]
_IPV6 = f"(({_GROUP}:){{6}}{_LAST_TWO}|{'|'.join(_GAPPED)})"

_LABEL, _ATOM = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_EMAIL = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")@({_HOST}|\[({_IPV4}|IPv6:{_IPV6})\])'

_PLAIN = "[a-zA-Z0-9._~!$&'()*+,;=-]"
_ESCAPED = f"{_PLAIN}|%[0-9a-fA-F]{{2}}"
_IN_PATH = f"{_ESCAPED}|[:@]"
_AUTHORITY = rf"(({_ESCAPED}|:)*@)?(\[({_IPV6}|v[0-9a-fA-F]+\.({_PLAIN}|:)+)\]|({_ESCAPED})*)(:[0-9]*)?"
_PATH = f"(//{_AUTHORITY}(/({_IN_PATH}|/)*)?|/?(({_IN_PATH})({_IN_PATH}|/)*)?)"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "ipv6": _IPV6,
    "email": _EMAIL,
    "uri": _URI,
}
FORMATS = (*FORMAT_PATTERNS, "hostname", "ipv4", "uuid")  # any other is only a note, as the standard has it


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


def _number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _count(value: Any) -> bool:
    return _number(value) and value >= 0 and value % 1 == 0


def _writable(value: Any) -> bool:
    """Whether a reply could hold it. It cannot hold a lone surrogate, which UTF-8 lacks."""
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


_schema = _is(dict, bool)
ENFORCED: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in TYPES or _list_of(TYPES.__contains__)(value),
    "const": _writable,
    "enum": _list_of(_writable),
    "required": _list_of(_is(str)),
    "items": lambda value: _schema(value) or _list_of(_schema)(value),
    "multipleOf": lambda value: _number(value) and value > 0,
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_schema)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _schema),
    **dict.fromkeys(("properties", "patternProperties"), _is(dict)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _count),
}


def enforced_part(schema: Any, skip: Callable[[str], None]) -> dict[str, Any]:
    """A subschema with only the keywords that are enforced. `skip` is told why each other one that matters is not."""
    if not isinstance(schema, dict):
        if not _schema(schema):
            skip(f"{schema!r:.40} is not a schema")
        return {"type": []} if schema is False else {}
    given = {name: value for name, value in schema.items() if value is not None or name == "const"}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(given.get(flag), bool) and given.pop(flag) and bound in given:  # as in draft 4 and OpenAPI 3.0
            given[flag] = given.pop(bound)
    kept = {}
    for name, value in given.items():
        if name in ENFORCED and ENFORCED[name](value):
            kept[name] = value
        elif name in ENFORCED:
            skip(f"{value!r:.40} is not a valid `{name}`")
        elif name == "not" and value in ({}, True):  # how zod writes a value that must be absent
            return {"type": []}
        elif name in NOT_ENFORCED and (name, value) != ("uniqueItems", False):
            skip(f"`{name}` is not supported")
    if "const" in kept:
        constant = kept.pop("const")
        kept["enum"] = [value for value in kept.get("enum", [constant]) if same(value, constant)]
    if isinstance(kept.get("items"), list):  # a tuple, as in draft 7
        kept["prefixItems"], kept["items"] = kept["items"], kept.get("additionalItems", True)
    if isinstance(kept.get("type"), str):
        kept["type"] = [kept["type"]]
    return kept


def same(one: Any, other: Any) -> bool:
    """Equality as JSON has it. Python's own takes true for 1."""
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def type_of(value: Any) -> str:
    """With "number" for an integer too, as K3's markup has it."""
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return kinds.get(type(value), "number")
