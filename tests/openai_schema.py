"""OpenAI's published schema, which is not ours to ship.

Set OPENAI_OPENAPI to a copy of `openapi.json` from github.com/openai/openai-openapi.
"""

import functools
import json
import os
from pathlib import Path

import jsonschema
import pytest

PATH = os.environ.get("OPENAI_OPENAPI", "")

needs_schema = pytest.mark.skipif(not PATH, reason="needs OpenAI's openapi.json in OPENAI_OPENAPI")


def validate(name, document):
    """`name` is one of `components.schemas`. Of a union that `type` tells apart, only that member is tried."""
    schemas = _schemas()
    if "discriminator" in schemas[name]:
        members = [member["$ref"].rpartition("/")[2] for member in schemas[name].get("anyOf") or schemas[name]["oneOf"]]
        (name,) = [member for member in members if document["type"] in schemas[member]["properties"]["type"]["enum"]]
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": schemas}}
    if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(root).iter_errors(document)):
        pytest.fail(f"{name}{error.json_path[1:]}: {error.message:.500}")


@functools.cache
def _schemas():
    return json.loads(Path(PATH).read_bytes(), object_hook=_allow_null)["components"]["schemas"]


def _allow_null(schema):
    """Parts of the file still say `nullable`, as OpenAPI 3.0 did."""
    if schema.get("nullable") is not True:
        return schema
    return {"anyOf": [{key: value for key, value in schema.items() if key != "nullable"}, {"type": "null"}]}
