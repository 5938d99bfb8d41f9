"""The sampling options of every dialect, by the names that OpenAI and vLLM give them."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from rollout_grpc.core.generation import SamplingParams
from rollout_grpc.server.http.errors import RequestError
from rollout_grpc.server.http.schemas import EMPTY, Count, Items, Neutral, Schema, TextOr

Formats = dict[str, dict[str, Any]]
"""For each option that asks for a format, the field of `SamplingParams` that it sets."""

_ANY_OBJECT = {"type": "object"}
_Pattern = Annotated[str, Field(min_length=1)]
_Choices = Annotated[Items[str], Field(min_length=1)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]


def schema_format(schema: object) -> dict[str, Any]:
    """Takes a JSON schema or its text. None stands for any object."""
    if isinstance(schema, str) and schema:
        return {"json_schema": schema}
    schema = _ANY_OBJECT if schema is None else schema
    return {"json_schema": json.dumps(schema, ensure_ascii=False)}


class NamedSchema(Schema):
    """The model is not shown any of it."""

    name: str = ""
    description: str = ""
    value: dict[str, Any] | bool | None = Field(default=None, alias="schema")
    strict: bool = True


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def formats(self) -> Formats:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                'response_format needs a json_schema if its type is "json_schema", and only then.',
                field="response_format.json_schema",
            )
        schema = self.json_schema.value if self.json_schema else None
        return {} if self.type == "text" else {"response_format": schema_format(schema)}


class StructuredOutputs(Schema):
    neutral: ClassVar[Neutral] = dict.fromkeys(
        ("disable_additional_properties", "disable_fallback"), (False,)
    )
    value: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Pattern | None = None
    choice: _Choices | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: _Pattern | None = None

    def formats(self, prefix: str) -> Formats:
        found: Formats = {}
        if self.value is not None:
            found[f"{prefix}json"] = schema_format(self._spaced(self.value, prefix))
        if self.json_object:
            found[f"{prefix}json_object"] = schema_format(self._spaced(_ANY_OBJECT, prefix))
        if self.regex:
            found[f"{prefix}regex"] = {"regex": self.regex}
        if self.choice:
            found[f"{prefix}choice"] = {"choices": tuple(self.choice)}
        return found

    def _spaced(self, schema: object, prefix: str) -> object:
        options: dict[str, Any] = {}
        if self.disable_any_whitespace:
            options = {"whitespace_flexible": False}
        elif self.whitespace_pattern:
            options = {"whitespace_pattern": self.whitespace_pattern}
        if options and not isinstance(schema, dict):
            field = f"{prefix}json"
            raise RequestError(f"With a whitespace option, {field} must be an object.", field=field)
        return schema | {"x-guidance": options} if options and isinstance(schema, dict) else schema


class Sampling(Schema):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: TextOr[str] = Field(default=[])
    stop_token_ids: Items[int] = Field(default=[])
    ignore_eos: bool = False
    min_tokens: int = 0
    # Some languages write an empty map as a list.
    logit_bias: Annotated[
        dict[_TokenId, float],
        Field(fail_fast=True),
        BeforeValidator(lambda value: {} if value in EMPTY else value),
    ] = Field(default={})
    bad_words: Items[str] = Field(default=[])
    allowed_token_ids: Annotated[Items[int], Field(min_length=1)] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: _Pattern | None = None
    guided_choice: _Choices | None = None

    def formats(self) -> Formats:
        older = StructuredOutputs.model_construct(
            value=self.guided_json, regex=self.guided_regex, choice=self.guided_choice
        )
        return self.structured_outputs.formats("structured_outputs.") | older.formats("guided_")

    @property
    def format_option(self) -> str:
        """The one that asks for a format, or nothing."""
        return next(iter(self.formats()), "")

    def params(self, max_tokens: int | None) -> SamplingParams:
        if len(formats := self.formats()) > 1:
            raise RequestError(f"Set only one of {' and '.join(formats)}.", field=[*formats][-1])
        signed = self.seed is not None and -(2**63) <= self.seed < 0
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed + 2**64 if self.seed and signed else self.seed,
            stop_token_ids=tuple(self.stop_token_ids),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            min_tokens=self.min_tokens,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            bad_words=tuple(self.bad_words),
            allowed_token_ids=tuple(self.allowed_token_ids or ()),
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output,
            **next(iter(formats.values()), {}),
        )


class GroupSampling(Sampling):
    """For the routes whose replies have choices."""

    n: int = 1
    max_tokens: int | None = None
    prompt_logprobs: Count | None = None
    response_format: ResponseFormat = ResponseFormat()
    return_raw_logprobs: bool = False
    return_entropy: bool = False

    def formats(self) -> Formats:
        return super().formats() | self.response_format.formats()
