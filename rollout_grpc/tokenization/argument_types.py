"""The types that a tool's schema gives its arguments, where a call's text does not show them."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.tokenization.formats import Schema, checked_schema

MAX_BRANCHES = 256
_MAX_REFERENCES = 8
_PYTHON_BOOLEANS = {"True": "true", "False": "false"}
_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}


def retyped(
    arguments: dict[str, Any], texts: Mapping[str, str], parameters: object
) -> dict[str, Any]:
    """Reads an argument again from its text, if the schema rules out the type that it was given.

    transformers follows no `$ref`, and may take the string "12" for a number.
    """
    try:
        schema = checked_schema(parameters, "tools")
    except InvalidRequestError:
        return arguments
    arguments, root = dict(arguments), schema if isinstance(schema, dict) else {}
    for key in texts.keys() & arguments.keys() & root.get("properties", {}).keys():
        options = islice(branches(root["properties"][key], root), MAX_BRANCHES)
        types = {kind for option in options for kind in _types(option)}
        readings = [arguments[key], texts[key]]
        with contextlib.suppress(ValueError):
            readings.insert(1, json.loads(_PYTHON_BOOLEANS.get(texts[key], texts[key])))
        arguments[key] = next((each for each in readings if type(each) in types), arguments[key])
    return arguments


def listed_values(schema: dict[str, Any]) -> list[Any]:
    """Empty if it has no `enum` and no `const`."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _types(branch: dict[str, Any]) -> set[type]:
    """Where it does not say, all but text, so that whatever is JSON counts as that."""
    others = {kind for kinds in _TYPES.values() for kind in kinds} - {str}
    unsaid = others if branch else others | {str}
    return set(map(type, listed_values(branch))) or _TYPES.get(str(branch.get("type")), unsaid)


def branches(schema: Schema, root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """The alternatives that a schema allows, each of one type where it names any."""
    if not isinstance(schema, dict):
        yield from [{}] * bool(schema)
        return
    reference = re.fullmatch(r"#/([^/]+)/([^/]+)", str(schema.get("$ref")))
    target = root.get(reference[1], {}).get(reference[2]) if reference else None
    if len(schema) == 1 and target is not None and depth < _MAX_REFERENCES:
        yield from branches(target, root, depth + 1)
    elif schema.keys() == {"anyOf"}:
        for each in schema["anyOf"]:
            yield from branches(each, root, depth)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema
