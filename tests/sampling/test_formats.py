"""JSON schemas, regular expressions and choices, through a real server."""

import asyncio
import json
import math
import re
import threading
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from rollout_client import AsyncRolloutClient, InvalidRequestError, join_samples
from rollout_client.testing import RolloutServer
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.sampling import grammar
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.support.engines import SteppedEngine
from tests.support.models import (
    VOCAB_SIZE,
    oracle_logits,
    save_checkpoint,
    sentencepiece_tokenizer,
    tiny_model,
    tiny_tokenizer,
)


class Stop(pydantic.BaseModel, extra="forbid"):
    """Its title and this description are annotations."""

    port: str = pydantic.Field(max_length=4)
    days: int = pydantic.Field(ge=1, le=30)


class Voyage(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cargo", "ferry"]
    code: str | None = pydantic.Field(pattern="^[A-Z]{2}$")
    stops: list[Stop] = pydantic.Field(max_length=2)
    late: bool = False


def test_200_samples_all_validate_and_match_the_oracle_under_the_same_mask(client, model):
    schema = Voyage.model_json_schema() | {"x-guidance": {"whitespace_pattern": " "}}
    prompt, tokenizer = [5, 6, 7], from_tokenizer(tiny_tokenizer(), VOCAB_SIZE)
    source = LLMatcher.grammar_from_json_schema(schema)
    samples = client.generate(prompt, n=200, seed=0, json_schema=schema, return_raw_logprobs=True)
    assert len({sample.text for sample in samples}) > 190
    for sample in samples:
        jsonschema.validate(json.loads(sample.text), schema, jsonschema.Draft202012Validator)
        matcher, tokens = LLMatcher(tokenizer, source), list(sample.token_ids)
        masks = [(list(matcher.compute_logit_bias()), matcher.consume_token(t))[0] for t in tokens]
        logits, places = oracle_logits(model, prompt, tokens), (range(len(tokens)), tokens)
        masked = logits.masked_fill(torch.tensor(masks) == 0, -math.inf).log_softmax(-1)
        assert sample.logprobs == pytest.approx(masked[places].tolist(), abs=2e-4)
        raw = logits.log_softmax(-1)[places].tolist()
        assert (sample.finish_reason, sample.raw_logprobs) == ("stop", pytest.approx(raw, abs=2e-4))


def test_both_clients_take_a_pydantic_model_and_a_stream_adds_up(client, server):
    options = {"seed": 1, "json_schema": Stop, "return_entropy": True, "return_raw_logprobs": True}

    async def whole():
        async with AsyncRolloutClient(server.address) as other:
            return await other.generate("A port:", **options)

    (sample,), (streamed,) = asyncio.run(whole()), join_samples(client.stream("A port:", **options))
    assert Stop.model_validate_json(sample.text) == Stop.model_validate_json(streamed.text)
    assert streamed.entropies == pytest.approx(sample.entropies, abs=1e-4)
    assert len(streamed.raw_logprobs) == len(sample.entropies) == len(sample.token_ids)


class Sail(pydantic.BaseModel, extra="forbid"):
    drive: Literal["sail"] = "sail"


class Tow(pydantic.BaseModel, extra="forbid"):
    drive: Literal["tug", "mule"]
    by: "Drive"


Drive = Annotated[Sail | Tow, pydantic.Field(discriminator="drive")]


def test_a_tagged_union_of_pydantics_always_has_its_tag(client):
    drive = pydantic.TypeAdapter(Drive)
    schema = drive.json_schema() | {"x-guidance": {"whitespace_flexible": False}}
    samples = client.generate([5], n=16, seed=0, temperature=9, json_schema=schema)
    assert {type(drive.validate_json(sample.text)) for sample in samples} == {Sail, Tow}
    schema["$defs"]["Sail"]["properties"]["drive"]["const"] = "tug"
    with pytest.raises(InvalidRequestError, match="overlap"):
        client.generate([5], json_schema=schema)


def test_bounds_that_no_double_holds_are_kept(client):
    for low, high in ((-(2**63), 2**63 - 1), (2**53, 2**53 + 1027), (-(10**30), -(2**53))):
        schema = {"type": "integer", "minimum": low, "maximum": high}
        samples = client.generate([5], n=8, seed=0, json_schema=schema, min_tokens=19)
        assert all(low <= int(sample.text) <= high for sample in samples)


def test_an_object_may_have_many_optional_properties(client):
    properties = {f"p{at}": {"type": "null"} for at in range(600)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    samples = client.generate([5], n=8, seed=0, temperature=9, json_schema=schema, max_tokens=99)
    assert any('"p' in sample.text for sample in samples)


def test_whitespace_between_json_tokens_is_bounded(client):
    (space,) = tiny_tokenizer().encode(" ")
    schema = {"type": "array", "maxItems": 0}
    (sample,) = client.generate([5], json_schema=schema, logit_bias={space: 100})
    assert sample.text == "[" + " " * 40 + "]"


@pytest.mark.parametrize(
    "choices",
    [['say "hi"', "a\\b/c"], ["naïve 🙂", "\t\n\x7f\0"], ["", "a", "ab", "abc"], ["<[5]>"]],
)
def test_choices_are_text_and_never_syntax(client, choices):
    assert {s.text for s in client.generate([5], n=64, seed=0, temperature=9, choices=choices)} == {
        *choices
    }


@pytest.mark.parametrize(
    "pattern", [r"^[0-9]{2}/[0-9]{2}$", "a\nb|c\\/d", r"(?i)é[x-z]\.", r"<\|im_start\|>[ab]", "x?"]
)
def test_a_whole_completion_matches_its_regex(client, pattern):
    for sample in client.generate([5], n=8, seed=0, regex=pattern, ignore_eos=True):
        assert re.fullmatch(pattern, sample.text)


def test_a_schema_as_an_editor_saves_it(client):
    text = (
        '\ufeff{\r\n  "$schema": "http://json-schema.org/draft-07/schema#",\r\n "const": "é"}\r\n'
    )
    assert client.generate([5], json_schema=text)[0].text == '"é"'


def nested(depth):
    return '{"type": "array", "items": ' * depth + "true" + "}" * depth


def chain(length):
    links = {f"d{at}": {"allOf": [{"$ref": f"#/$defs/d{at + 1}"}, {}]} for at in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("json_schema", "{'type': 'object'}", "not valid JSON"),
        ("json_schema", "[]", "must be a schema"),
        ("json_schema", {"properties": {"a": {"not": {}}}}, "properties/a.*'not'"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "string", "maxLenght": 3}, "maxLenght"),
        ("json_schema", {"type": "string", "format": "colour"}, "colour"),
        ("json_schema", {"type": "text"}, "text"),
        ("json_schema", {"$ref": "other.json"}, "fetches nothing"),
        ("json_schema", {"$ref": "#/$defs/none"}, "none"),
        ("json_schema", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "Use anyOf"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"enum": [{"id": 2**53 + 1}]}, "beyond 2..53 in its enum"),
        ("json_schema", {"type": "integer", "minimum": 2**53 + 1}, "beyond 2..53 in its minimum"),
        ("json_schema", {"x-guidance": {"lenient": True}}, "x-guidance"),
        ("json_schema", nested(200), "too deeply"),
        ("json_schema", nested(5000), "not valid JSON"),
        ("json_schema", chain(3000), "references, but the limit is 2,048"),
        ("json_schema", {"required": [*map(str, range(3000))]}, "3,000 properties"),
        ("json_schema", {"patternProperties": {f"^{n}$": {} for n in range(99)}}, "99 pattern"),
        ("json_schema", {"const": "a" * 300_000}, "the limit is 262,144"),
        ("regex", "(a", "unclosed"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "(" * 5000 + ")" * 5000, "nested"),
        ("regex", "[^\\s\\S]", "no text matches"),
        ("choices", ["a"] * 20_000, "the limit is 16,384"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_enforced_is_refused_by_name(client, field, value, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        client.generate([5], max_tokens=1, **{field: value})
    assert refusal.value.field == field
    assert len(str(refusal.value)) < 400


def test_others_are_served_while_a_grammar_compiles_once_for_all_its_calls(
    model_folder, monkeypatch
):
    compiled, begun, go = [], threading.Event(), threading.Event()

    def slow(params, original=grammar.format_grammar):
        compiled.append(params.regex)
        begun.set()
        assert go.wait(60)
        return original(params)

    async def calls(address):
        async with AsyncRolloutClient(address, timeout=60) as client:
            named = (client.generate([5], regex="yes", request_id=name) for name in "abc")
            waiting = [asyncio.create_task(next(named))]
            await asyncio.to_thread(begun.wait, 60)
            assert await client.abort("a") == 1
            waiting += map(asyncio.create_task, named)
            assert len((await client.generate([5], max_tokens=3, ignore_eos=True))[0].logprobs) == 3
            waiting.pop().cancel()
            go.set()
            return [(s.text, s.finish_reason) for (s,) in await asyncio.gather(*waiting)]

    monkeypatch.setattr(grammar, "format_grammar", slow)
    with RolloutServer(model_folder) as server:
        assert asyncio.run(calls(server.address)) == [("", "abort"), ("yes", "stop")]
        assert (server.client.generate([6], regex="yes")[0].text, compiled) == ("yes", ["yes"])


def test_the_cache_forgets_the_grammar_that_was_used_least_lately(monkeypatch):
    monkeypatch.setattr(grammar, "CACHED_GRAMMARS", 2)
    compiler = grammar.GrammarCompiler(TextCodec(tiny_tokenizer()), VOCAB_SIZE, frozenset([257]))
    requests = (GenerateRequest(prompt="?", sampling=SamplingParams(regex=r)) for r in "abacab")
    a, b, a_again, _, a_still, b_anew = map(compiler.submit, requests)
    assert (a is a_again is a_still, b is b_anew) == (True, False)


def test_with_sentencepiece_and_with_tags_that_are_added_tokens(tmp_path, monkeypatch):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    model = tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.add_tokens(["<unknown_to_the_model>"])
    engine = SteppedEngine(save_checkpoint(model, tmp_path, tokenizer))
    monkeypatch.delattr(grammar, "LLTokenizer")  # It holds the GIL, and so would stall a step.
    for pattern in (" the (boat|red) is é[0-9]", "<think>[a-e]{1,5}</think> is (red|7)"):
        for seed in range(4):
            assert re.fullmatch(pattern, engine.generate("the", regex=pattern, seed=seed).text)
