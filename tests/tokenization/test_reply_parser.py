"""Whatever a policy writes, on the chat templates of real models."""

import functools
import json
import random
import re
from itertools import pairwise

import pytest
from tokenizers import AddedToken

from rollout_grpc.core.generation import (
    ChatMessage,
    FinishReason,
    GenerateRequest,
    Sample,
    SamplingParams,
)
from rollout_grpc.tokenization.detokenizer import Detokenizer
from rollout_grpc.tokenization.reply_parser import ReplyParser, ToolCall
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.support.chat_templates import real_chat_template
from tests.support.models import sentencepiece_tokenizer, tiny_tokenizer

# The server finds these formats by itself.
FOUND = [
    *("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_vl", "qwen3_coder"),
    *("qwen3_coder_next", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "nemotron_3_nano"),
    *("gemma4", "gemma4_v2", "gemma4_v10"),
]
# These tokenizers are saved with TRL's response template.
DECLARED = [
    *("qwen3", "qwen3_6", "glm4moe", "glm5", "llama3_1", "gptoss", "lfm2_2_5", "laguna_v4"),
    "deepseekv3",
]
MODELS = [(name, False) for name in FOUND] + [(name, True) for name in DECLARED]

PROPERTIES = {
    "kind": {"type": "string", "description": "Of what."},
    "most": {"type": "integer", "description": "How many."},
}
FUNCTION = {"name": "tally", "description": "Counts."}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = [{"role": "user", "content": "How many?"}]
ARGUMENTS = {"kind": "red bøats", "most": 12}
JUNK = [
    *("{", "}", '"', "\\", "<", ">", "\n", " ", "null", "[1]", '"boats"', "NaN", "1e999", "\0"),
    *("\\ud800", "🙂", "[" * 2000, "9" * 5000),
]


@functools.cache
def codec_for(name, declared=False, make=tiny_tokenizer):
    tokenizer = make()
    tokenizer.chat_template = template = real_chat_template(name)
    special = sorted({*re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|\[[A-Z_/]{4,}\]", template)})
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens([AddedToken(t, normalized=False, special=True) for t in special], True)
    tags = sorted({*re.findall(r"</?(?:think|tool_call)>", template)})
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    if declared:
        from trl.chat_template_utils import add_response_schema

        add_response_schema(tokenizer)
    return TextCodec(tokenizer, model_type="qwen3_moe")


def encode(codec, text):
    return codec.tokenizer.encode(text, add_special_tokens=False)


def parse(codec, ids, *, cuts=(), stop=(), reason=FinishReason.STOP, chat=QUESTION, **options):
    """The content, the reasoning and the calls of a sample that arrives cut into pieces."""
    if isinstance(ids, str):
        ids = encode(codec, ids)
    prompt = codec.encode_chat(chat, tools=TOOLS, **options)
    template = codec.chat_format.response_template(with_tools=True)
    params = SamplingParams(stop=stop)
    parser = ReplyParser(
        codec, template, prompt, tools=TOOLS, params=params, continues=bool(options)
    )
    deltas = [
        parser.delta(Sample(token_ids=tuple(ids[a:b]), finish_reason=reason if b is None else None))
        for a, b in pairwise([0, *cuts, None])
    ]
    content, reasoning = "".join(d.content for d in deltas), "".join(d.reasoning for d in deltas)
    return content, reasoning, [call for delta in deltas for call in delta.tool_calls]


def message_of(content, reasoning, calls):
    functions = [{"id": "c", "type": "function", "function": call._asdict()} for call in calls]
    message = {"role": "assistant", "content": content, "reasoning": reasoning}
    return {name: v for name, v in (message | {"tool_calls": functions}).items() if v != []}


def written(codec, **message):
    """The tokens with which the chat template writes this reply."""
    prompt = codec.encode_chat(QUESTION, tools=TOOLS)
    reply = {"role": "assistant", "content": ""} | message
    whole = codec.encode_chat([*QUESTION, reply], tools=TOOLS, add_generation_prompt=False)
    # Some prompts end with an empty thought, which the history leaves out.
    differences = (at for at, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b)
    return list(whole[next(differences, len(prompt)) :])


def call_of(arguments):
    function = {"name": "tally", "arguments": arguments}
    return {"id": "c", "type": "function", "function": function}


def damaged(rng, codec, ids):
    ids, controls = list(ids), list(codec.tokenizer.added_tokens_decoder)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, other = rng.randint(0, len(ids)), rng.randint(0, len(ids))
        insertions = [
            [],
            ids[other : other + 30],
            [rng.choice(controls)],
            [rng.randrange(256) for _ in range(3)],
            encode(codec, rng.choices(JUNK, [len(junk) ** -0.5 for junk in JUNK])[0]),
        ]
        ids[at : at + rng.choice((0, 1, 5))] = rng.choice(insertions)
    return ids[: rng.choice((None, rng.randint(0, len(ids))))]


def until_stop(codec, ids, stop):
    detokenizer = Detokenizer(codec.vocabulary, stop)
    end = next((at + 1 for at, token in enumerate(ids) if detokenizer.add(token)), None)
    return ids[:end], detokenizer.take(last=True)


def is_subsequence(part, text):
    rest = iter(text)
    return all(character in rest for character in part)


@pytest.mark.parametrize(
    ("name", "declared", "make"),
    [*((*model, tiny_tokenizer) for model in MODELS), ("gemma4", False, sentencepiece_tokenizer)],
)
def test_any_sample_is_a_reply_that_streams_the_same_and_can_be_sent_back(name, declared, make):
    codec, rng = codec_for(name, declared, make), random.Random(name)
    call = written(codec, reasoning="Let me see.", tool_calls=[call_of(ARGUMENTS)])
    sound = [call, written(codec, reasoning="Hm.", content="It is 7.")]
    # Llama's call takes in the end of the turn, so a sample has at most one.
    sound += [] if name.startswith("llama") else [call * 2]
    for ids in [[], *(damaged(rng, codec, rng.choice(sound)) for _ in range(25))]:
        stop = rng.choice([(), (), ("ats",), ("</tool_call>", "end")])
        ids, text = until_stop(codec, ids, stop)
        options = {"stop": stop, "reason": rng.choice(list(FinishReason))}
        content, reasoning, calls = reply = parse(codec, ids, **options)
        cuts = sorted(rng.sample(range(len(ids)), rng.randint(0, len(ids))))
        assert parse(codec, ids, cuts=cuts, **options) == reply, text
        assert is_subsequence(content, text), text
        assert is_subsequence(reasoning, text), text
        assert all(call.name and call.arguments for call in calls), text

        message = json.loads(json.dumps(message_of(*reply), ensure_ascii=False).encode())
        results = [{"role": "tool", "content": "7", "tool_call_id": "c"}] * len(calls)
        assert codec.encode_chat([*QUESTION, message, *(results or QUESTION)], tools=TOOLS)


@pytest.mark.parametrize(("name", "declared"), MODELS)
def test_a_cut_call_is_whole_or_is_text(name, declared):
    codec = codec_for(name, declared)
    ids = written(codec, tool_calls=[call_of(ARGUMENTS)])
    content, _, (call,) = parse(codec, ids)
    assert (content, call.name, json.loads(call.arguments)) == ("", "tally", ARGUMENTS)
    for end in range(len(ids) - 1, 0, -3):
        content, _, calls = parse(codec, ids[:end], reason=FinishReason.LENGTH)
        assert calls in ([], [call])
        if not calls and "red" in codec.tokenizer.decode(ids[:end]):
            assert "red" in content


@pytest.mark.parametrize(("name", "declared"), MODELS)
@pytest.mark.parametrize("arguments", ["boats", '{"kind": "boats', '["boats"]', '"boats"'])
def test_arguments_that_are_no_object_reach_the_prompt(name, declared, arguments):
    codec = codec_for(name, declared)
    assert "boats" in codec.tokenizer.decode(written(codec, tool_calls=[call_of(arguments)]))


@pytest.mark.parametrize(
    "broken",
    [
        '<tool_call>\n{"name": "tally", "argu',
        "<tool_call>{oops}</tool_call> and on",
        '<tool_call>{"name": "tally", "arguments": {"most": NaN}}</tool_call>',
        '<tool_call>{"name": "tally", "arguments": {"kind": "\\ud800"}}</tool_call>',
        '<tool_call>{"name": "tally", "parameters": {"most": 1}}</tool_call>',
        '<tool_call>{"name": "", "arguments": {}}</tool_call>',
    ],
)
def test_after_reasoning_a_broken_call_alone_is_the_content(broken):
    assert parse(codec_for("qwen3"), f"<think>x</think>\n\n{broken}") == (broken, "x", [])


def test_a_sound_call_after_a_broken_one_is_still_a_call():
    broken, sound = "<tool_call>{</tool_call>", '<tool_call>{"name": "tally"}</tool_call>'
    assert parse(codec_for("qwen3"), f"{broken}\n{sound}") == (broken, "", [("tally", "{}")])


def test_a_number_beyond_any_float_is_still_json():
    call = '<tool_call>{"name": "tally", "arguments": {"NaN \\" NaN": -9e400}}</tool_call>'
    assert parse(codec_for("qwen3"), call)[2] == [("tally", '{"NaN \\" NaN": -1e999}')]


XML_CALL = "<tool_call>\n<function=tally>\n<parameter=kind>\n{}\n</function>\n</tool_call>"


def test_an_argument_in_tags_keeps_its_indentation_and_is_never_dropped():
    codec, unclosed = codec_for("qwen3_coder"), XML_CALL.format("boats")
    indented = XML_CALL.format("  x = 1\n\n</parameter>")
    assert parse(codec, indented)[2] == [("tally", '{"kind": "  x = 1\\n"}')]
    assert parse(codec, unclosed) == (unclosed, "", [])


def test_a_stop_string_may_end_a_call_but_never_matches_inside_a_special_token():
    codec, call = codec_for("qwen3_coder"), XML_CALL.format("boats\n</parameter>")
    assert parse(codec, call, stop=("</tool_call>",)) == ("", "", [("tally", '{"kind": "boats"}')])
    assert parse(codec, "Done.<|im_end|>", stop=("end",)) == ("Done.", "", [])


@pytest.mark.parametrize("stop", [(), ("never",)])
def test_a_control_token_that_is_written_letter_by_letter_is_text(stop):
    codec, text = codec_for("qwen3"), 'A <tool_call>{"name": "tally"}</tool_call> <|im_end|> b'
    ids = [token for character in text for token in encode(codec, character)]
    assert parse(codec, ids, stop=stop) == (text, "", [])


@pytest.mark.parametrize(
    ("start", "rest", "reply"),
    [
        ("It is ", "7.", ("7.", "", [])),
        ('<tool_call>{"name": "ta', 'lly"}</tool_call>', ("", "", [("tally", "{}")])),
        ('<tool_call>{"name": "ta', "lly</tool_call>", ("lly</tool_call>", "", [])),
    ],
)
def test_a_continued_message_repeats_nothing_of_its_start(start, rest, reply):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    chat = [*QUESTION, {"role": "assistant", "content": start}]
    assert parse(codec_for("qwen2_5"), rest, chat=chat, **options) == reply


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gptoss"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_either_name(name, field):
    codec = codec_for(name)
    ids = written(codec, tool_calls=[call_of(ARGUMENTS)], **{field: "Let me see."})
    assert "Let me see." in codec.tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("name", "reply"),
    [("mistral_v2", ("", "", [])), ("gptoss", ("So.", "Hm.", [ToolCall("tally", "{}")]))],
)
def test_a_reply_that_the_template_refuses_as_it_stands_can_be_sent_back(name, reply):
    codec = codec_for(name)
    prompt = codec.encode_chat([*QUESTION, message_of(*reply), *QUESTION])
    assert codec.tokenizer.decode(prompt).count("How many?") == 2


def test_an_empty_reply_can_be_sent_back_over_grpc():
    turns = [("user", "Well?"), ("assistant", ""), ("user", "Well?")]
    codec, messages = codec_for("mistral_v2"), tuple(ChatMessage(*turn) for turn in turns)
    prompt = codec.encode(GenerateRequest(messages=messages))
    assert codec.tokenizer.decode(prompt).count("Well?") == 2


def test_a_name_that_a_declared_format_reads_from_the_end_of_a_call_is_kept():
    tokenizer = tiny_tokenizer()
    calls = {"open": "<<", "close_pattern": r">>(?P<to>\w+);", "content": "json"}
    calls["transform"] = {"function": {"name": "{to}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls}}
    assert parse(TextCodec(tokenizer), "<<{}>>tally;") == ("", "", [("tally", "{}")])
    assert parse(TextCodec(tokenizer), "In no region.") == ("In no region.", "", [])


@pytest.mark.parametrize("name", ["glm4moe", "llama3_1", "gptoss"])
def test_the_model_type_lends_no_format_to_a_template_that_has_another(name):
    assert codec_for(name).chat_format.response_template(with_tools=True) is None
