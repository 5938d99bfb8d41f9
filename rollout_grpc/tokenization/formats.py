"""A JSON schema, a regular expression or a list of choices, in llguidance's Lark syntax."""

import contextlib
import dataclasses
import json
import re
from collections import Counter
from typing import Any, NoReturn

from llguidance import regex_to_lark

from rollout_grpc.core.catalog import quoted
from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Grammar, SamplingParams
from rollout_grpc.core.limits import check_limit

Schema = dict[str, Any] | bool

_MAX_PATH_STEPS = 96
_MAX_REFERENCE_STEPS = 2048
_MAX_PROPERTIES = 2048
_MAX_PATTERNS = 64
_CAUSE_CHARACTERS = 300
# llguidance reads a number as a double, and a bound on integers then as 64 bits.
_MAX_EXACT, _MAX_BOUND, _BOUND_STEP = 2**53, 2**63 - 1024, 1024
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
# Without a bound, a model that is kept from what it wants to say may write spaces for ever.
_WHITESPACE = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}
# With no whitespace to skip, the text around the JSON cannot be taken for some of it.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_SPELLING_OPTIONS = {
    "item_separator", "key_separator", "whitespace_flexible", "whitespace_pattern",
    "json_allowed_escapes", "json_allow_general_unicode_escapes",
}  # fmt: skip
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMA_LISTS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_SCHEMAS = {"items", "additionalProperties"}
_VALUES = {
    "$ref", "$id", "$anchor", "type", "const", "enum", "required", "minProperties",
    "maxProperties", "minItems", "maxItems", "minLength", "maxLength", "pattern", "format",
    "multipleOf", *_BOUNDS,
}  # fmt: skip
_ANNOTATIONS = {
    "$schema", "$comment", "title", "description", "default", "example", "examples", "deprecated",
    "readOnly", "writeOnly", "discriminator", "contentEncoding", "contentMediaType",
}  # fmt: skip


def format_grammar(params: SamplingParams) -> Grammar:
    """For a completion that is nothing but the answer."""
    return Grammar(f"start: {format_rule(params)}", format_field(params))


def format_field(params: SamplingParams) -> str:
    return "json_schema" if params.json_schema else "regex" if params.regex else "choices"


def format_rule(params: SamplingParams, field: str = "", *, one_line: bool = False) -> str:
    """The right side of a rule, which more rules may follow."""
    field = field or format_field(params)
    if params.json_schema:
        schema = checked_schema(read_json(params.json_schema, field), field)
        return json_rule(schema, one_line=one_line)
    if params.regex:
        return regex_rule(params.regex)
    # One terminal is one automaton, whereas each choice of a rule is an item for the parser.
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, params.choices))


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Schema, *, one_line: bool = False) -> str:
    """`schema` has been checked."""
    if isinstance(schema, bool):
        schema = {"allOf": [schema]}
    options = schema.get("x-guidance", {})
    if one_line:
        options = _ONE_LINE
    elif not options.keys() & {"whitespace_flexible", "whitespace_pattern"}:
        options = options | _WHITESPACE
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def read_json(text: str, field: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON value")

    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=refuse)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}.", field) from None
    return value


def checked_schema(schema: object, field: str) -> Schema:
    """The schema less its annotations. llguidance would pass over a keyword that it lacks."""
    survey = _Survey()
    kept = _checked(schema, field, (), survey)
    # llguidance takes time in the square of the first two, and recurses as deep as the third.
    check_limit(field, survey.properties, _MAX_PROPERTIES, "properties", "Declare fewer.")
    check_limit(field, survey.patterns, _MAX_PATTERNS, "patternProperties", "Declare fewer.")
    steps, unit = sum(survey.references.values()), "steps in the paths of its references"
    check_limit(field, steps, _MAX_REFERENCE_STEPS, unit, "Use fewer definitions.")
    for union, tag in survey.unions:
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            _tell_apart(union, tag["propertyName"], kept)
    return kept


@dataclasses.dataclass
class _Survey:
    properties: int = 0
    patterns: int = 0
    references: Counter[str] = dataclasses.field(default_factory=Counter)
    """For each target, the longest path to a `$ref` that names it."""
    unions: list[tuple[dict[str, Any], Any]] = dataclasses.field(default_factory=list)
    """Each `oneOf` that has a discriminator, with that."""


def _checked(schema: object, field: str, path: tuple[str, ...], survey: _Survey) -> Schema:
    def refuse(fault: str) -> NoReturn:
        where = f" at {quoted('/'.join(path))}" if path else ""
        raise InvalidRequestError(f"{field}{where} {fault}", field)

    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        refuse(f"must be a schema, which is an object, not {schema!r:.60}.")
    if len(path) > _MAX_PATH_STEPS:
        refuse(f"is nested too deeply: a path may have {_MAX_PATH_STEPS} steps.")
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        inside = (*path, key)
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            kept[key] = {k: _checked(v, field, (*inside, k), survey) for k, v in value.items()}
        elif key in _SCHEMA_LISTS and isinstance(value, list):
            kept[key] = [_checked(v, field, (*inside, str(i)), survey) for i, v in enumerate(value)]
        elif key in _SCHEMA_MAPS | _SCHEMA_LISTS:
            kind = "an object" if key in _SCHEMA_MAPS else "a list"
            refuse(f"has {value!r:.60} as its {key}, which must be {kind}.")
        elif key in _SCHEMAS:
            kept[key] = _checked(value, field, inside, survey)
        elif key == "$ref" and not str(value).startswith("#"):
            refuse(f"has the $ref {quoted(str(value))}, but the server fetches nothing.")
        elif key in _BOUNDS and isinstance(value, int) and value * _BOUNDS[key] > _MAX_EXACT:
            kept[key] = _BOUNDS[key] * min(abs(value) // _BOUND_STEP * _BOUND_STEP, _MAX_BOUND)
        elif key in _VALUES:
            if _has_huge_integer(value):
                refuse(f"has an integer beyond 2**53 in its {key}, which cannot be kept exactly.")
            kept[key] = value
        elif key == "x-guidance":
            if path or not isinstance(value, dict) or value.keys() - _SPELLING_OPTIONS:
                known = ", ".join(sorted(_SPELLING_OPTIONS))
                refuse(f"has an x-guidance. That belongs at the top, and may set only {known}.")
            kept[key] = value
        elif not (key in _ANNOTATIONS or key.startswith("x-") or _says_nothing(key, value)):
            refuse(
                f"has the keyword {quoted(key)}, which is not supported. Remove it, or begin its "
                "name with x- if it is only a note."
            )
    if "$ref" in kept:
        target = str(kept["$ref"])
        survey.references[target] = max(survey.references[target], len(path) + 1)
    if "oneOf" in kept and "anyOf" not in kept and "discriminator" in schema:
        survey.unions.append((kept, schema["discriminator"]))
    survey.patterns += len(kept.get("patternProperties", ()))
    names = kept.get("properties", ()), kept.get("required", ())
    survey.properties += max(
        (len(each) for each in names if isinstance(each, dict | list)), default=0
    )
    return kept


def _has_huge_integer(value: object) -> bool:
    pending = [value]
    for each in pending:
        if isinstance(each, dict | list):
            pending += each.values() if isinstance(each, dict) else each
    return any(isinstance(each, int) and abs(each) > _MAX_EXACT for each in pending)


def _tell_apart(union: dict[str, Any], tag: str, root: Any) -> None:
    """Makes a tagged `oneOf` an `anyOf`, since llguidance follows no `$ref` to see it disjoint.

    Raises if the union is not one of objects whose tags differ, as pydantic writes them.
    """
    members: list[Any] = []
    values: list[Any] = []
    for member in union["oneOf"]:
        if "$ref" in member:
            _, definitions, name = member["$ref"].split("/")
            member = root[definitions][name]
        own = member["properties"][tag]
        values += [own["const"]] if "const" in own else own["enum"]
        members.append(member)
    if len(set(values)) < len(values) or any(each["type"] != "object" for each in members):
        raise ValueError(values)
    for member in members:  # A tag with a default is not required, but without it all would match.
        member["required"] = [*dict.fromkeys([*member.get("required", ()), tag])]
    union["anyOf"] = union.pop("oneOf")


def _says_nothing(key: str, value: object) -> bool:
    """Schema generators write these."""
    return (key, value) in (
        ("uniqueItems", False),
        ("nullable", False),
        ("propertyNames", {"type": "string"}),
    )


def cause_of(error: str) -> str:
    """An error of llguidance's, less the lines that show our Lark, which the caller never saw."""
    if error.startswith("NoExtension"):
        return "no text matches it"
    lines = re.split(r"\n +\d+ \| |\n<non-verbose", error)[0].splitlines()
    cause = re.sub(r"^at \d+\(\d+\): ", "", lines[-1]).removeprefix("error: ")
    if "coerce_one_of" in cause:
        return "it has a oneOf whose branches may overlap. Use anyOf"
    return cause[:_CAUSE_CHARACTERS]


def unenforceable(field: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} cannot be enforced: {cause}.", field)
