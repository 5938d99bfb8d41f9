"""On real chat templates, a whole conversation is one row, whatever the agent does to the replies.

What must stand between two replies is written out here by hand, for each family.
"""

import copy
import json
import os
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.episodes.parts import (
    assert_computes_only_new_tokens,
    assert_exact,
    running_rig,
    sampled,
    user,
)
from tests.support.chat_templates import real_chat_template
from tests.support.models import save_checkpoint, tiny_model

PROPERTIES = {
    "kind": {"type": "string", "description": "Of what."},
    "most": {"type": "integer", "description": "How many."},
}
FUNCTION = {"name": "tally", "description": "Counts."}
FUNCTION["parameters"] = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": FUNCTION}]
WORDS = ["the", "boat", "is", "red", "there", "are", "seven", "naïve", "🙂", "12", "so,"]
SEEDS = int(os.environ.get("EPISODE_SEEDS", 4))


class Family(NamedTuple):
    stops: tuple[str, ...]
    """The tokens at which the model stops. The first ends an answer."""
    thought: str
    answer: str
    end: str
    """Of an answer, in a history."""
    question: str
    call: Callable[[str, int], str] | None = None
    call_stops: tuple[str, ...] = ()
    results: Callable[[list[str]], str] | None = None
    most_calls: int = 1


def qwen(thought, call, opening):
    def results(texts):
        inside = "".join(f"\n<tool_response>\n{text}\n</tool_response>" for text in texts)
        return f"\n<|im_start|>user{inside}<|im_end|>\n<|im_start|>assistant\n{opening}"

    question = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n" + opening
    end = "<|im_end|>"
    return Family((end,), thought, "{}", end, question, call, (end,), results, 2)


def compact(kind, most):
    return json.dumps({"most": most, "kind": kind}, separators=(",", ":"), ensure_ascii=False)


LLAMA_TURN = "<|start_header_id|>{}<|end_header_id|>\n\n"
LLAMA_NEXT = "<|eot_id|>" + LLAMA_TURN.format("assistant")
FAMILIES = {
    "qwen3": qwen(
        "<think>\n{}\n</think>\n\n",
        lambda *a: f'<tool_call>\n{{"name":"tally","arguments":{compact(*a)}}}\n</tool_call>',
        "",
    ),
    "qwen3_5_think": qwen(
        "{}\n</think>\n\n",
        "<tool_call>\n<function=tally>\n<parameter=kind>\n{}\n</parameter>\n"
        "<parameter=most>\n{}\n</parameter>\n</function>\n</tool_call>".format,
        "<think>\n",
    ),
    "llama3_1": Family(
        stops=("<|eot_id|>", "<|eom_id|>"),
        thought="",
        answer="{}",
        end="<|eot_id|>",
        question=LLAMA_TURN.format("user") + "{}" + LLAMA_NEXT,
        call=lambda *a: f'{{"name": "tally", "parameters": {compact(*a)}}}',
        call_stops=("<|eot_id|>", "<|eom_id|>"),
        results=lambda texts: f'{LLAMA_TURN.format("ipython")}"{texts[0]}"{LLAMA_NEXT}',
    ),
    "gemma3": Family(
        stops=("<end_of_turn>",),
        thought="",
        answer="{}",
        end="<end_of_turn>",
        question="\n<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    ),
    "gemma4": Family(
        stops=("<turn|>", "<|tool_response>"),
        thought="<|channel>thought\n{}\n<channel|>",
        answer="{}",
        end="<turn|>",
        question="\n<|turn>user\n{}<turn|>\n<|turn>model\n",
        call='<|tool_call>call:tally{{most:{1},kind:<|"|>{0}<|"|>}}<tool_call|>'.format,
        call_stops=("<|tool_response>",),
        results=lambda texts: "<|tool_response>".join(
            f'response:tally{{value:<|"|>{text}<|"|>}}<tool_response|>' for text in texts
        ),
        most_calls=2,
    ),
    "gptoss": Family(
        stops=("<|return|>", "<|call|>"),
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        end="<|end|>",
        question="<|start|>user<|message|>{}<|end|><|start|>assistant",
        call=lambda *a: f" to=functions.tally<|channel|>commentary json<|message|>{compact(*a)}",
        call_stops=("<|call|>",),
        results=lambda texts: (
            "<|start|>functions.tally to=assistant<|channel|>commentary"
            f'<|message|>"{texts[0]}"<|end|><|start|>assistant'
        ),
    ),
}


def tokenizer_for(name):
    """It has merges, so that a text can be split in more than one way."""
    template = real_chat_template(name)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([template, json.dumps(TOOLS), " ".join(WORDS * 50)], trainer)
    special = sorted({*re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<\w+_of_turn>", template)})
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    backend.add_tokens(sorted({*re.findall(r"</?(?:think|tool_call)>", template)}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        bos_token="<s>",
        eos_token=FAMILIES[name].stops[0],
    )
    if name in ("llama3_1", "gptoss"):
        from trl.chat_template_utils import add_response_schema

        add_response_schema(tokenizer)
    if name == "llama3_1":  # TRL's knows only one of the two tokens that end a call.
        tokenizer.response_template = copy.deepcopy(tokenizer.response_template)
        tokenizer.response_template["fields"]["tool_calls"]["close_pattern"] = r"\}<\|eo[tm]_id\|>"
    return tokenizer


def phrase(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))


def reply_text(rng, family):
    thought = family.thought.format(phrase(rng))
    if family.call and rng.random() < 0.5:
        count = rng.randint(1, family.most_calls)
        calls = "".join(family.call(phrase(rng), rng.randrange(99)) for _ in range(count))
        return thought + calls + rng.choice(family.call_stops), count
    spaced = rng.choice(("", " ")) + phrase(rng) + rng.choice(("", " ", "\n\n"))
    return thought + family.answer.format(spaced) + family.stops[0], 0


def oddly_split(rng, tokenizer, text):
    tokens = []
    for token in tokenizer.tokenize(text):
        whole = token in tokenizer.added_tokens_encoder or rng.random() < 0.6
        tokens += [token] if whole else token
    return tokenizer.convert_tokens_to_ids(tokens)


def as_stored(rng, message):
    """What agents do to a reply before they send it back."""
    kept = ("role", "content", "tool_calls", rng.choice(("reasoning_content", "reasoning", "")))
    message = {name: value for name, value in message.items() if name in kept}
    if rng.random() < 0.5:
        message["content"] = (message["content"] or "").strip()
    for number, call in enumerate(message.get("tool_calls", ())):
        arguments = json.loads(call["function"]["arguments"])
        style = {"indent": rng.choice((None, 2)), "sort_keys": rng.random() < 0.5}
        call["function"]["arguments"] = json.dumps(arguments, **style)
        call["id"] = rng.choice((call["id"], f"mine{number}"))
    return message


def converse(rng, rig, family):
    """Returns the episode's record, and the tokens that its row must have."""
    agent, tokenizer = rig.agent(), rig.policy.tokenizer
    options = {"tools": TOOLS} if family.call else {}
    messages = [{"role": "system", "content": "Be brief."}] * rng.randint(0, 1) + [user("Count.")]
    between = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **options
    )
    expected, mask = [], []
    for _ in range(4):
        text, count = reply_text(rng, family)
        reply = oddly_split(rng, tokenizer, text)
        rig.policy.replies.append(reply)
        is_cut = rng.random() < 0.3
        reply = reply[: rng.randrange(1, len(reply))] if is_cut else reply
        (message,) = agent.ask(messages, max_tokens=len(reply), **options)
        expected += rig.policy.encode(between)
        mask += [0] * (len(expected) - len(mask)) + [1] * len(reply)
        expected += reply

        messages.append(as_stored(rng, message))
        calls = message.get("tool_calls", ())
        assert is_cut or len(calls) == count, text
        if calls:
            results = [str(rng.randrange(99)) for _ in calls]
            for call, result in zip(calls, results, strict=True):
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            end, between = family.call_stops[0], family.results(results)
        else:
            messages.append(user(phrase(rng)))
            end, between = family.end, family.question.format(messages[-1]["content"])
        if is_cut and tokenizer.decode(reply[-1]) != end:
            between = end + between
    return agent.close(), expected, mask


@pytest.mark.parametrize("name", FAMILIES)
def test_a_conversation_is_one_exact_row(name, tmp_path):
    family, tokenizer = FAMILIES[name], tokenizer_for(name)
    model = tiny_model(
        "qwen3" if "qwen" in name else "llama",
        vocab_size=len(tokenizer),
        max_position_embeddings=2048,
        num_hidden_layers=1,
        eos_token_id=tokenizer.convert_tokens_to_ids(list(family.stops)),
    )
    model.set_attn_implementation("sdpa")
    with running_rig(save_checkpoint(model, tmp_path, tokenizer)) as rig:
        for seed in range(SEEDS):
            record, expected, mask = converse(random.Random(f"{name} {seed}"), rig, family)
            assert [row.branch for row in record.rows] == [None]
            (row,) = record.rows
            assert tokenizer.decode(row.token_ids) == tokenizer.decode(expected)
            assert (list(row.token_ids), list(row.loss_mask)) == (expected, mask)
            assert sampled(row) != rig.policy.encode(tokenizer.decode(sampled(row)))
            assert_exact(model, row)
            assert_computes_only_new_tokens(row)
