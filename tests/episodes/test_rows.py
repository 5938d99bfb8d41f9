"""Which calls share a row, and what a row holds."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_client import Branch, BranchReason, FinishReason
from rollout_grpc.episodes.history import Said
from tests.episodes.parts import assert_exact, assistant, oracle_table, sampled, user

TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = '<tool_call>{"name":"add","arguments":{"a":3,"b":4}}</tool_call>'


def texts(record):
    return [[turn.text for turn in row.turns] for row in record.rows]


def reasons(record):
    return [row.branch and row.branch.reason for row in record.rows]


def test_a_row_is_the_conversation_with_the_replies_in_the_loss(rig, chat_model):
    agent = rig.agent()
    rig.policy.will_say("One.", "Two, and more.")
    agent.say("a")
    agent.say("b", max_tokens=3)
    record = agent.close()
    (row,), decode = record.rows, rig.policy.tokenizer.decode
    assert decode(row.token_ids) == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nOne.<|im_end|>\n"
        "<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\nTwo"
    )
    assert decode(sampled(row)) == "One.<|im_end|>Two"
    assert [
        (decode(row.token_ids[t.start : t.end]), t.call, t.finish_reason) for t in row.turns
    ] == [
        ("One.<|im_end|>", 0, FinishReason.STOP),
        ("Two", 1, FinishReason.LENGTH),
    ]
    assert (record.unfinished_samples, record.errors, row.branch) == (0, (), None)
    assert row.top_logprobs == row.sampling_masks == row.routed_experts == row.raw_logprobs == ()
    assert_exact(chat_model, row)


def test_random_bytes_stay_in_one_row_although_their_text_loses_them(rig, chat_model):
    agent = rig.agent(seed=1, max_tokens=24)
    replies = [agent.say("Go on.")["content"] for _ in range(3)]
    (row,) = agent.close().rows
    assert "\ufffd" in replies[0]
    assert_exact(chat_model, row)


def test_a_streamed_reply_is_recorded_whole(rig, chat_model):
    agent = rig.agent()
    rig.policy.will_say("A long reply, in pieces.", "Yes.")
    events = agent.post([user("a")], stream=True).text.split("data: ")[1:-1]
    text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)
    agent.ask([user("a"), assistant(text), user("b")])
    record = agent.close()
    assert texts(record) == [["A long reply, in pieces.", "Yes."]]
    assert_exact(chat_model, *record.rows)


@pytest.mark.parametrize(("added", "rows"), [("", 1), ("</code>", 1), ("Result:", 2)])
def test_a_stop_string_stays_in_the_row_and_the_agent_may_put_it_back(rig, added, rows):
    agent = rig.agent()
    rig.policy.will_say("<code>f()</code> made up", "Done.")
    assert agent.say("a", stop=["Result:", "</code>"])["content"] == "<code>f()"
    agent.messages[-1]["content"] += added
    agent.say("b")
    record = agent.close()
    assert len(record.rows) == rows
    text = rig.policy.tokenizer.decode(record.rows[-1].token_ids)
    assert f"<code>f(){added or '</code>'}<|im_end|>\n<|im_start|>user\nb" in text


def test_a_cut_reply_can_be_continued_in_its_row(rig, chat_model):
    agent = rig.agent()
    rig.policy.will_say("It is red", "is red.", "Yes.")
    agent.say("a", max_tokens=3)
    agent.ask([user("a"), assistant("It ")], continue_final_message=True)
    agent.ask([user("a"), assistant("It is red."), user("b")])
    record = agent.close()
    assert texts(record) == [["It ", "is red.", "Yes."]]
    assert_exact(chat_model, *record.rows)


def test_a_reply_is_continued_from_where_the_agent_has_trimmed_it(rig):
    agent = rig.agent()
    rig.policy.will_say("It is red", " is red.")
    agent.say("a", max_tokens=3)
    agent.ask([user("a"), assistant("It")], continue_final_message=True)
    _, row = agent.close().rows
    assert rig.policy.tokenizer.decode(row.token_ids).endswith("\nIt is red.<|im_end|>")


def test_a_reply_that_the_agent_began_is_found_again(rig):
    agent = rig.agent()
    rig.policy.will_say('"a":1}', "Yes.")
    agent.ask([user("a"), assistant("{")], continue_final_message=True)
    agent.ask([user("a"), assistant('{"a": 1}'), user("b")])
    assert texts(agent.close()) == [['"a":1}', "Yes."]]


@pytest.mark.parametrize(
    ("history", "options", "reason", "messages", "shared"),
    [
        ([user("a")], {}, "retry", 1, "user\na\nassistant\n"),
        ([user("a"), assistant("One."), user("c")], {}, "edited_history", 2, "One.\nuser\n"),
        ([user("a"), assistant("Once."), user("b")], {}, "edited_history", 1, "assistant\nOn"),
        ([user("Sum up.")], {}, "new_conversation", 0, "user\n"),
        ([user("a"), assistant("One."), user("b")], {"tools": TOOLS}, "changed_options", 3, ""),
    ],
)
def test_a_changed_history_starts_a_row_that_says_where_and_why(
    rig, chat_model, history, options, reason, messages, shared
):
    agent = rig.agent()
    rig.policy.will_say("One.", "Two.", "Other.", "Three.")
    agent.say("a")
    agent.say("b")
    agent.ask(history, **options)
    agent.say("d")
    record = agent.close()
    assert texts(record) == [["One.", "Two.", "Three."], ["Other."]]
    first, second = record.rows
    tokens = second.branch.shared_tokens
    assert second.branch == Branch(
        reason=BranchReason(reason), row=0, shared_messages=messages, shared_tokens=tokens
    )
    assert first.token_ids[:tokens] == second.token_ids[:tokens]
    assert first.token_ids[tokens] != second.token_ids[tokens] or reason == "retry"
    decode = rig.policy.tokenizer.decode
    assert decode(second.token_ids[:tokens], skip_special_tokens=True).endswith(shared)
    assert decode(sampled(second)) == "Other.<|im_end|>"
    assert_exact(chat_model, first, second)


def test_a_branch_keeps_the_sampled_ids_of_the_replies_before_it(rig):
    agent = rig.agent()
    rig.policy.will_say(CALL, "7", "Seven")
    call = agent.say("a", tools=TOOLS)
    history = [*agent.messages, {"role": "tool", "tool_call_id": "1", "content": "7"}]
    assert call["tool_calls"][0]["function"]["arguments"] == '{"a": 3, "b": 4}'
    agent.ask(history, tools=TOOLS, n=2)
    record = agent.close()
    assert reasons(record) == [None, BranchReason.RETRY]
    assert all(CALL in rig.policy.tokenizer.decode(row.token_ids) for row in record.rows)
    assert [len(row.turns) for row in record.rows] == [2, 1]


def test_equal_replies_with_other_tokens_each_go_on_in_their_own_row(rig):
    agent = rig.agent()
    rig.policy.will_say(CALL, CALL.replace(",", ", "))
    replies = agent.ask([user("a")], tools=TOOLS, n=2)
    for reply, result in zip(replies, "xy", strict=True):
        rig.policy.will_say(result)
        agent.ask([user("a"), reply, {"role": "tool", "content": result}], tools=TOOLS)
    assert sorted(texts(agent.close())) == [[CALL.replace(",", ", "), "y"], [CALL, "x"]]


def test_sub_agents_that_run_at_once_each_get_a_row(rig, chat_model):
    agent = rig.agent(max_tokens=5)

    def sub_agent(name):
        messages = []
        for _ in range(3):
            messages.append(user(name))
            messages += agent.ask(messages)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(sub_agent, "abcd"))
    record = agent.close()
    assert reasons(record) == [None, *[BranchReason.NEW_CONVERSATION] * 3]
    assert sorted(turn.call for row in record.rows for turn in row.turns) == list(range(12))
    assert_exact(chat_model, *record.rows)


def test_rendering_by_the_template_starts_a_row_only_where_the_tokens_differ(rig, chat_model):
    agent = rig.agent(render_history=True)
    rig.policy.will_say("One.", CALL, "7", "Yes.")
    agent.say("a", tools=TOOLS)
    agent.say("b", tools=TOOLS)
    agent.say("c", tools=TOOLS)
    agent.say("d", tools=TOOLS)
    record = agent.close()
    assert texts(record) == [["One.", CALL], ["7", "Yes."]]
    assert reasons(record) == [None, BranchReason.TEMPLATE]
    row = record.rows[1]
    plain = rig.policy.codec.encode_chat(agent.messages[:-1], tools=TOOLS)
    assert row.token_ids[: row.turns[-1].start] == plain
    assert_exact(chat_model, *record.rows)


def test_the_episodes_options_replace_the_agents(rig, chat_model):
    agent = rig.agent(temperature=1.0, top_p=1.0, max_tokens=6, ignore_eos=True)
    agent.say("a", temperature=0, top_p=0.1, max_tokens=100)
    agent.say("b", temperature=0.5, max_tokens=2)
    (row,) = agent.close().rows
    assert [(turn.end - turn.start, turn.temperature) for turn in row.turns] == [(6, 1), (2, 1)]
    assert_exact(chat_model, row)


def test_an_option_that_the_episode_leaves_is_the_agents(rig, chat_model):
    agent = rig.agent()
    agent.say("a", temperature=0.5, max_tokens=4)
    (row,) = agent.close().rows
    table = (oracle_table(chat_model, row) / 0.5).log_softmax(-1)
    assert row.turns[0].temperature == 0.5
    assert sampled(row, "logprobs") == pytest.approx(
        table[range(len(table)), sampled(row)], abs=1e-3
    )


def test_a_seed_repeats_an_episode_but_not_a_retry(rig):
    def run():
        agent = rig.agent(seed=5, max_tokens=8)
        for _ in range(2):
            agent.ask([user("a")], seed=1)
        return [sampled(row) for row in agent.close().rows]

    first, retry = run()
    assert run() == [first, retry]
    assert first != retry


def test_candidate_sets_and_top_logprobs_come_on_request(rig, chat_model):
    agent = rig.agent(top_k=5, top_logprobs=2, return_sampling_mask=True, max_tokens=4)
    reply = agent.post([user("a")], logprobs=True, top_logprobs=4).json()["choices"][0]
    assert len(reply["logprobs"]["content"][0]["top_logprobs"]) == 4
    reply = agent.post([user("a"), reply["message"], user("b")]).json()["choices"][0]
    assert not reply.get("logprobs")
    (row,) = agent.close().rows
    best = oracle_table(chat_model, row).topk(5)
    assert list(map(set, sampled(row, "sampling_masks"))) == list(map(set, best.indices.tolist()))
    tops = sampled(row, "top_logprobs")
    assert [list(top.token_ids) for top in tops] == best.indices[:, :2].tolist()
    torch.testing.assert_close(
        torch.tensor([top.logprobs for top in tops]),
        best.values.log_softmax(-1)[:, :2],
        atol=1e-3,
        rtol=0,
    )


def test_under_a_schema_the_row_has_the_models_own_logprobs_too(rig, chat_model):
    agent = rig.agent(return_raw_logprobs=True, return_entropy=True, max_tokens=40)
    schema = {"name": "s", "schema": {"enum": ["red", "blue"]}}
    for _ in range(2):
        reply = agent.say("a", response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(reply["content"]) in ("red", "blue")
    (row,) = agent.close().rows
    assert_exact(chat_model, row, column="raw_logprobs")
    assert sum(row.logprobs) > sum(row.raw_logprobs) + 10
    entropies = torch.distributions.Categorical(logits=oracle_table(chat_model, row)).entropy()
    assert sampled(row, "entropies") == pytest.approx(entropies.tolist(), abs=1e-3)


def called(arguments, **fields):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | fields


@pytest.mark.parametrize(
    ("given", "returned", "same"),
    [
        (called('{"a":3.0,"b":"é"}'), called({"b": "é", "a": 3}), True),
        (called("{}"), called(""), True),
        (called("{}", content="I will ask."), called("{}"), True),
        (called("{}"), called("{}", content="I will ask."), False),
        (called('{"a":1}'), called('{"a":true}'), False),
        (called('{"a":"x "}'), called('{"a":"x"}'), False),
        (assistant("<think>Hm.</think>\nYes."), assistant("Yes."), True),
        (assistant("Yes.") | {"reasoning": "Hm."}, assistant("<think>Hm.</think>Yes."), True),
        (assistant("Yes.") | {"reasoning": "Hm."}, assistant("Yes.") | {"reasoning": "No"}, False),
        (assistant("Yes."), assistant([{"type": "text", "text": " Yes."}]), True),
        (assistant("a b"), assistant("a  b"), False),
        (assistant("[" * 9999 + "]" * 9999), assistant("[" * 9999 + "]" * 9999), True),
    ],
    ids=lambda _: "",
)
def test_what_counts_as_the_same_reply(given, returned, same):
    ours, theirs = Said.of(given), Said.of(returned)
    assert (ours.answer == theirs.answer and ours.allows(theirs)) == same
