"""A tool's arguments as a grammar, where a chat template writes them as pairs and not as JSON."""

import json
import re
from typing import Any

from rollout_grpc.core.catalog import quoted
from rollout_grpc.tokenization.argument_types import MAX_BRANCHES, branches, listed_values
from rollout_grpc.tokenization.formats import Schema, json_rule, literal, regex_rule, unenforceable
from rollout_grpc.tokenization.lark import NOTHING, Lark, without
from rollout_grpc.tokenization.reply_layout import Pairs

_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern"}
_OTHER_TYPES_KEYWORDS = re.compile(r"items|properties|required|imum|multipleOf", re.IGNORECASE)
_FOREIGN_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_CHARACTER = r"[^\x00-\x08\x0b\x0c\x0e-\x1f]"
_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
_HERE = "in this model's format of tool calls"


class PairGrammar:
    """A string is bare text, or stands in the format's quotes. Any other value is JSON."""

    def __init__(self, lark: Lark, pairs: Pairs, schema: dict[str, Any], field: str) -> None:
        self._lark, self._pairs, self._schema, self._field = lark, pairs, schema, field
        self._definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}

    def arguments(self) -> str:
        """The declared properties in their order, or any, if none is declared."""
        lark, pairs, schema = self._lark, self._pairs, self._schema
        if others := schema.keys() - _OBJECT_KEYWORDS - {"x-guidance"}:
            raise unenforceable(self._field, f"{_HERE}, {min(others)} cannot stand at the top")
        if _FOREIGN_REFERENCE.search(json.dumps(schema)):
            raise unenforceable(self._field, f"{_HERE}, a $ref must point into $defs")
        required, extra = schema.get("required", []), schema.get("additionalProperties", True)
        properties = schema.get("properties", {})
        properties = properties | {key: extra for key in required if key not in properties}
        if not properties and extra is not False:
            pair = lark.rule(f"{_KEY} {lark.text(pairs.assign)} {self._value(extra)}")
            more = f"({lark.text(pairs.separator)} {pair})*"
            return lark.rule(f"({lark.text(pairs.first)} {pair} {more})?")
        # From the last property to the first: what may come if none has yet, and if one has.
        at_start = later = NOTHING
        for key, allowed in reversed(properties.items()):
            if allowed is False:
                continue
            rest = f"{self._value(allowed)} {later}"
            at_start, later = (
                lark.either(
                    [f"{self._key(before, key)} {rest}", *[skipped] * (key not in required)]
                )
                for before, skipped in ((pairs.first, at_start), (pairs.separator, later))
            )
        return at_start

    def _key(self, before: str, key: str) -> str:
        if not re.fullmatch(r"\w+" if self._pairs.quote else r"[^<>\n]+", key):
            raise unenforceable(self._field, f"{_HERE}, no property can be called {quoted(key)}")
        return self._lark.text(before + key + self._pairs.assign)

    def _value(self, schema: Schema) -> str:
        lark, pairs = self._lark, self._pairs
        end = NOTHING if pairs.quote else lark.text(pairs.value_end)
        options = []
        for count, branch in enumerate(branches(schema, self._definitions)):
            if count == MAX_BRANCHES:
                raise unenforceable(self._field, f"an argument has over {count} alternatives")
            is_open = not branch.keys() & {"enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
            if is_open and branch.get("type", "string") == "string":
                options.append(self._string(self._text(branch)))
                if "type" in branch:
                    continue
            values = listed_values(branch)
            if strings := [value for value in values if isinstance(value, str)]:
                if branch.get("type", "string") == "string":
                    choice = " | ".join(map(literal, strings))
                    options.append(self._string(f"({choice}) & {self._text(branch)}"))
                if not (others := [value for value in values if not isinstance(value, str)]):
                    continue
                branch = branch | {"enum": others}
            if branch == {"type": "boolean"} and pairs.python_booleans:
                options.append(f'("True" | "False") {end}')
            needed = self._definitions if '"$ref"' in json.dumps(branch) else {}
            options.append(f"{lark.rule(json_rule(branch | needed, one_line=True))} {end}")
        return lark.either(options)

    def _text(self, schema: dict[str, Any]) -> str:
        """For a terminal: the strings that the schema allows."""
        for keyword in schema.keys() - _STRING_KEYWORDS - {"enum", "const"}:
            if not _OTHER_TYPES_KEYWORDS.search(keyword):
                raise unenforceable(
                    self._field, f"{_HERE}, a string argument can have a pattern, but no {keyword}"
                )
        lengths = f"{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}"
        text = f"/{_CHARACTER}{{{lengths}}}/"
        if (pattern := schema.get("pattern")) is None:
            return text
        before = "" if pattern.startswith("^") else "(?s:.*)"
        bare = re.sub(r"(?<!\\)\$$", "", pattern)
        after = "(?s:.*)" if bare == pattern else ""
        return f"{text} & " + regex_rule(f"{before}(?:{bare.removeprefix('^')}){after}")

    def _string(self, text: str) -> str:
        """The lexer never goes back, so the text that ends a string is part of its terminal."""
        lark, end = self._lark, self._pairs.value_end
        opening = lark.text(self._pairs.quote)
        if lark.starts_with_tag(end):
            return f"{opening} {lark.terminal(text)} {lark.text(end)}"
        first, *rest = lark.split(end)
        body = f"({text} & {without(first.strip())})" if first.strip() else f"({text})"
        return f"{opening} {lark.terminal(f'{body} {literal(first)}')} {lark.text(''.join(rest))}"
