"""On real chat templates, whatever the grammar of a reply allows is read back as it promised."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Sample, SamplingParams
from rollout_grpc.sampling.grammar import GrammarCompiler
from rollout_grpc.tokenization.replies import Replies
from rollout_grpc.tokenization.reply_grammar import reply_grammar
from rollout_grpc.tokenization.reply_parser import ReplyParser
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.tokenization.test_reply_parser import MODELS, QUESTION, codec_for, encode

SHORT = {"type": "string", "maxLength": 5}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
ANSWER = {"properties": {"n": SMALL}, "required": ["n"], "additionalProperties": False}
ANSWER["type"] = "object"
PARAMETERS = {
    "type": "object",
    "$defs": {"Count": ANSWER, "Side": {"enum": ["port", "7"]}},
    "properties": {
        "kind": SHORT,
        "most": SMALL,
        "code": {"anyOf": [{"type": "string", "pattern": "^[0-9]{2}$"}, {"type": "null"}]},
        "sizes": {"type": "array", "items": SMALL, "maxItems": 2},
        "side": {"$ref": "#/$defs/Side"},
        "count": {"$ref": "#/$defs/Count"},
        "sure": {"type": "boolean"},
    },
    "required": ["most", "side"],
    "additionalProperties": False,
}
ARGUMENTS = {"kind": "bøat", "most": 12, "side": "port", "sure": True}
FORMAT = SamplingParams(json_schema=json.dumps(ANSWER))


def tool(name, parameters=None, **more):
    function = {"name": name, "description": "Counts.", "parameters": parameters}
    return {"type": "function", "function": function | more}


def described(schema):
    """Some templates need a description and a type for each property."""
    notes = {"description": "It.", "type": "string"}
    return schema | {"properties": {k: notes | v for k, v in schema["properties"].items()}}


TOOLS = [tool("tally", PARAMETERS, strict=True), tool("tally_all", strict=True)]
SHOWN = [tool("tally", described(ANSWER))]


@functools.cache
def compiler_for(codec):
    ends = frozenset([codec.tokenizer.eos_token_id])
    return GrammarCompiler(codec, len(codec.tokenizer), ends)


class Reply:
    def __init__(self, codec, params=SamplingParams(), chat=QUESTION, template=(), **options):  # noqa: B008
        self.codec, self.tools = codec, options.get("tools", [])
        self.prompt = codec.encode_chat(chat, tools=SHOWN, **dict(template))
        grammar = reply_grammar(codec, self.prompt, params, **options)
        request = GenerateRequest(prompt="?", grammar=grammar)
        self.start = compiler_for(codec).submit(request).result().start

    def allows(self, text):
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(encode(self.codec, text)) and matcher.is_accepting()

    def random(self, rng):
        """Free text ends soon, since it often tries a tag."""
        matcher, ids, codec = self.start.deep_copy(), [], self.codec
        hints = [encode(codec, t) for t in ("\n</parameter>", "</arg_value>", '{"name":', "'")]
        end = codec.tokenizer.eos_token_id
        while end not in ids[-1:]:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            tags = [token for token in allowed if token in codec.tags]
            tokens = [rng.choice(tags if tags and rng.random() < 0.4 else allowed)]
            hint = rng.choice(hints)
            if len(allowed) > 99 and matcher.validate_tokens(hint) == len(hint):
                tokens = rng.choice([tokens, hint])
            assert tokens == [end] or matcher.consume_tokens(tokens), matcher.get_error()
            ids += tokens
            assert len(ids) < 3000
        template = codec.chat_format.response_template(with_tools=True)
        parser = ReplyParser(
            codec, template, self.prompt, tools=self.tools, params=SamplingParams()
        )
        self.text = codec.tokenizer.decode(ids)
        return parser.delta(Sample(token_ids=tuple(ids), finish_reason=FinishReason.STOP))

    def check_calls(self, delta):
        for call in delta.tool_calls:
            schema = {"tally": PARAMETERS, "tally_all": {"const": {}}}[call.name]
            valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(call.arguments))
            assert valid, (call, self.text)


@pytest.mark.parametrize(("name", "declared"), MODELS)
def test_any_reply_that_the_grammar_allows_keeps_the_promise(name, declared):
    codec, rng = codec_for(name, declared), random.Random(name)
    required = Reply(codec, tools=TOOLS, tool_choice="required")
    named = Reply(codec, tools=TOOLS, tool_choice={"function": {"name": "tally"}})
    either, free = Reply(codec, FORMAT, tools=TOOLS), Reply(codec, tools=TOOLS)
    for _ in range(4):
        required.check_calls(delta := required.random(rng))
        assert (delta.content.strip(), bool(delta.tool_calls)) == ("", True), required.text
        named.check_calls(delta := named.random(rng))
        assert [call.name for call in delta.tool_calls] == ["tally"], named.text
        free.check_calls(free.random(rng))
        either.check_calls(delta := either.random(rng))
        if not delta.tool_calls:
            jsonschema.validate(json.loads(delta.content), ANSWER)


@pytest.mark.parametrize(("name", "declared"), MODELS)
def test_the_grammar_allows_a_call_as_the_template_writes_it(name, declared):
    codec = codec_for(name, declared)
    call = {"id": "c", "type": "function", "function": {"name": "tally", "arguments": ARGUMENTS}}
    message = {"role": "assistant", "content": "", "reasoning": "Let me see.", "tool_calls": [call]}
    whole = codec.render_chat([*QUESTION, message], tools=SHOWN, add_generation_prompt=False)
    prompt = codec.render_chat(QUESTION, tools=SHOWN)
    style = codec.reply_layout.reasoning
    if whole.startswith(prompt):
        text = whole.removeprefix(prompt).rstrip()
    else:  # The prompt ends with an empty thought, or begins one that the history drops.
        begun = prompt.rstrip().endswith(style.open)
        opening = codec.reply_layout.calls.open
        text = (style.close + style.resume) * begun + whole[whole.rindex(opening) :].rstrip()
    for choice in ("auto", "required", "tally"):
        reply = Reply(codec, tools=TOOLS, tool_choice=choice)
        assert reply.allows(text), text
        assert not reply.allows(text.replace("12", "120"))
        assert not reply.allows(text.replace("tally", "tall"))
    assert not reply.allows("No.")


THOUGHT = "Not {JSON}, é.\n"
OPEN = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.mark.parametrize(
    ("name", "template", "allowed", "refused"),
    [
        ("qwen3", {}, ["", f"<think>{THOUGHT}</think>\n\n"], ["So ", "<think>"]),
        ("qwen3", {"enable_thinking": False}, [""], ["<think>a</think>\n\n"]),
        ("qwen3_thinking_2507", {}, [f"{THOUGHT}</think>\n\n"], [""]),
        ("deepseek_r1_distill", {}, [f"{THOUGHT}</think>\n\n"], [""]),
        ("qwen2_5", {}, [""], ["<think>a</think>\n\n"]),
        ("gemma4", {}, ["", f"<|channel>thought\n{THOUGHT}<channel|>"], ["So "]),
        (
            "gptoss",
            {},
            [
                "<|channel|>final<|message|>",
                f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
                "<|channel|>final<|message|>",
            ],
            [""],
        ),
    ],
)
def test_reasoning_before_the_answer_is_free(name, template, allowed, refused):
    reply = Reply(codec_for(name), FORMAT, template=template)
    assert all(reply.allows(start + '{"n": 7}') for start in allowed)
    assert not any(reply.allows(start + '{"n": 700}') for start in allowed)
    assert not any(reply.allows(start + '{"n": 7}') for start in refused)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "glm4moe", "gptoss"])
def test_free_reasoning_is_kept_out_of_the_answer_with_no_declared_format(name, model_type):
    codec = TextCodec(codec_for(name).tokenizer, model_type=model_type)
    layout, prompt = codec.reply_layout, codec.encode_chat(QUESTION)
    style, begun = layout.reasoning, "<think>" in codec.tokenizer.decode(prompt)
    text = f"{'' if begun else style.open}Hm.{style.close}{style.resume}{layout.answer_open}7"
    sample = Sample(token_ids=tuple(encode(codec, text)), finish_reason=FinishReason.STOP)
    parsed = Replies(codec, prompt, FORMAT).parsed(sample)
    assert (parsed.reasoning, parsed.content) == ("Hm.", "7")


def test_a_continued_message_may_be_inside_its_reasoning():
    def reply(start):
        chat = [{"role": "user", "content": "<think>?"}, {"role": "assistant", "content": start}]
        return Reply(codec_for("qwen3"), SamplingParams(regex="[0-9]"), chat, OPEN, continues=True)

    assert [reply("It is").allows(text) for text in ("7", "Hm.</think>\n\n7")] == [True, False]
    chat = [*QUESTION, {"role": "assistant", "content": "<think>Hm"}]
    inside = Reply(codec_for("deepseekv3"), SamplingParams(regex="7"), chat, OPEN, continues=True)
    assert [inside.allows(text) for text in ("7", ", so.</think>\n\n7")] == [False, True]


def test_how_many_calls_and_what_an_answer_beside_them_may_be():
    call, codec = (
        '<tool_call>\n{"name": "tally_all", "arguments": {}}\n</tool_call>',
        codec_for("qwen3"),
    )
    twice = f"{call}\n{call}<|im_end|>"
    assert Reply(codec, tools=TOOLS).allows(f"Let me look.\n{twice}")
    assert Reply(codec, tools=TOOLS).allows("No tool is needed.")
    assert not Reply(codec, tools=TOOLS, parallel_tool_calls=False).allows(twice)
    assert not Reply(codec, tools=TOOLS, tool_choice="tally_all").allows(twice)
    assert not Reply(codec, FORMAT, tools=TOOLS, tool_choice="none").allows(twice)
    assert Reply(codec_for("llama3_1", True), FORMAT, tools=TOOLS).allows('{"n": 7}')
    for free in ({"tools": [tool("f")]}, {"tools": TOOLS, "tool_choice": "none"}):
        assert reply_grammar(codec, [5], SamplingParams(), **free) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '\n{"name": "f", "arguments": {"any": [1]}}\n'),
        ("qwen3_coder", "\n<function=f>\n<parameter=any>\nthing\n</parameter>\n</function>\n"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(name, text):
    odd, codec = {"type": "object", "properties": {"a": {"type": "any"}}}, codec_for(name)
    loose = Reply(codec, tools=[tool("f", odd)], tool_choice="required")
    assert loose.allows(f"<tool_call>{text}</tool_call><|im_end|>")
    with pytest.raises(InvalidRequestError, match=r"tools\[1\] cannot be enforced.*any"):
        Reply(codec, tools=[tool("g"), tool("f", odd, strict=True)])


DATED = {"properties": {"day": {"type": "string", "format": "date"}}}


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("qwen3", {"tool_choice": "required"}, "there are no tools"),
        ("qwen3", {"tools": TOOLS, "tool_choice": "any"}, "no tool is called 'any'"),
        ("qwen3", {"tools": TOOLS, "continues": True}, "continue_final_message"),
        ("qwen3", {"tools": [tool('a"b', strict=True)]}, "the name"),
        ("qwen3", {"tools": [tool("f", {"type": "array"}, strict=True)]}, "type object"),
        ("qwen3_coder", {"tools": [tool("f", DATED, strict=True)]}, "no format"),
        ("qwen3_coder", {"tools": [tool("f", {"minProperties": 1}, strict=True)]}, "minProperties"),
        ("smollm2", {"tools": TOOLS}, "how this model's chat template writes a call"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(name, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        reply_grammar(codec_for(name), [5], SamplingParams(), **options)
