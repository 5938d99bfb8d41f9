"""Episodes beside updates, adapters, images, experts and replicas."""

import base64
import copy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_client import BranchReason, FinishReason
from rollout_grpc.server.access import Access
from rollout_grpc.server.endpoint import Endpoint
from rollout_grpc.server.extras import ExtraOptions, Extras
from tests.cluster.fleets import running_fleet
from tests.episodes.parts import (
    Rig,
    assert_computes_only_new_tokens,
    assert_exact,
    oracle_row,
    running_rig,
    sampled,
    user,
)
from tests.support.http import http_client
from tests.support.models import save_checkpoint, tiny_moe
from tests.support.servers import wait_until
from tests.support.vision import file_of, save_vlm, square, tiny_vlm
from tests.support.weights import lora_model, train


def test_across_an_update_each_token_names_the_weights_that_sampled_it(rig, chat_model):
    old = rig.client.info().policy_version
    models = {old: chat_model, old + 1: train(copy.deepcopy(chat_model), 0)}
    agent = rig.agent(max_tokens=4, ignore_eos=True)
    agent.say("a")
    rig.client.push_weights(models[old + 1], policy_version=old + 1)
    agent.say("b")
    rig.client.push_weights(chat_model)
    (row,) = agent.close().rows
    assert sampled(row, "policy_versions") == [old] * 4 + [old + 1] * 4
    right = oracle_row(models[old], row)[:4] + oracle_row(models[old + 1], row)[4:]
    assert sampled(row, "logprobs") == pytest.approx(right, abs=1e-3)


def test_a_reply_that_was_aborted_is_marked_and_can_be_followed(rig, chat_model):
    agent = rig.agent(ignore_eos=True)
    with ThreadPoolExecutor() as pool:
        before = rig.client.info().counters.generated_tokens
        call = pool.submit(agent.say, "a", max_tokens=4000)
        wait_until(lambda: rig.client.info().counters.generated_tokens > before)
        rig.client.abort_all()
        call.result()
    agent.say("b", max_tokens=1)
    (row,) = agent.close().rows
    assert [turn.finish_reason for turn in row.turns] == [FinishReason.ABORT, FinishReason.LENGTH]
    assert_exact(chat_model, row)


def test_every_call_reaches_the_episodes_policy_whatever_model_it_names(rig, chat_model):
    student = lora_model(chat_model)
    adapted = rig.agent(adapter="student", min_policy_version=3, max_tokens=4)
    plain = rig.agent(max_tokens=4)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(adapted.say, "a")
        wait_until(lambda: rig.client.info().waiting_sequences == 1)
        rig.client.push_weights(student, adapter="student", policy_version=3)
        call.result()
    adapted.say("b", model=rig.client.info().model)
    plain.say("a", model="student")
    (row,) = adapted.close().rows
    assert set(sampled(row, "policy_versions")) == {3}
    assert_exact(student, row)
    assert_exact(chat_model, *plain.close().rows)
    rig.client.unload_adapter("student")


@pytest.mark.parametrize("runner", ["flat", "native"])
def test_routed_experts_cover_every_position_but_the_last(runner, tmp_path):
    model = tiny_moe()
    with running_rig(save_checkpoint(model, tmp_path), runner=runner) as rig:
        agent = rig.agent(return_routed_experts=True, max_tokens=4, seed=0)
        agent.say("a")
        agent.say("b")
        agent.ask(agent.messages[:-1])
        rows = agent.close().rows
    assert [len(row.turns) for row in rows] == [2, 1]
    assert_exact(model, *rows)
    for row in rows:
        with torch.no_grad():
            layers = model(torch.tensor([row.token_ids[:-1]]), output_router_logits=True)
        chosen = torch.stack(layers.router_logits, 1).topk(2).indices
        assert torch.equal(torch.tensor(row.routed_experts), chosen)


def showing(image):
    url = f"data:image/png;base64,{base64.b64encode(file_of(image)).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "And?"}]


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_row_holds_its_images_and_their_expanded_tokens(family, tmp_path):
    model, processor = tiny_vlm(family)
    red, blue = square("red"), square("blue")
    with running_rig(save_vlm(model, processor, tmp_path)) as rig:
        agent = rig.agent()
        rig.policy.will_say(" Red.", "Still.", "Blue.", "Other.")
        agent.say(showing(red))["content"] = "Red."
        agent.say("Now?")
        agent.say(showing(blue))
        agent.ask([user(showing(blue)), *agent.messages[1:3]])
        row, other = agent.close().rows

        # The model would take a sampled placeholder for an image's place.
        agent = rig.agent()
        rig.policy.will_say("An <image>.", "Yes.", "No.")
        for content in (showing(red), "Sure?", "Really?"):
            agent.say(content)
        first, second = agent.close().rows
    assert (len(row.turns), row.images) == (3, (file_of(red), file_of(blue)))
    assert (other.branch.reason, other.images) == (BranchReason.NEW_CONVERSATION, (file_of(blue),))
    assert (len(first.turns), len(second.turns)) == (1, 2)
    assert second.branch.reason == BranchReason.TEMPLATE

    chat = [
        {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}
        for role, images, text in [
            *(("user", 1, "And?"), ("assistant", 0, " Red."), ("user", 0, "Now?")),
            *(("assistant", 0, "Still."), ("user", 1, "And?"), ("assistant", 0, "Blue.")),
        ]
    ]
    text = processor.apply_chat_template(chat, tokenize=False).rstrip()
    inputs = processor(
        text=[text], images=[[red, blue]], add_special_tokens=False, return_tensors="pt"
    )
    assert list(row.token_ids) == inputs.pop("input_ids")[0].tolist()
    assert sampled(row, "logprobs") == pytest.approx(oracle_row(model, row, **inputs), abs=1e-3)


def test_behind_replicas_an_episode_keeps_its_cache_and_outlasts_its_replica(folder, chat_model):
    with running_fleet(folder) as fleet, http_client() as http:

        async def add_episodes():
            extras = Extras(ExtraOptions(), Access(), None, grpc_errors=Counter(), say=print)
            await extras.start(Endpoint("127.0.0.1", 0))
            await fleet.server.serve(extras.serve(fleet.backend), extras)
            return extras

        extras = fleet.run(add_episodes())
        try:
            rig = Rig(fleet.client, http)
            steady, moved = (rig.agent(max_tokens=4) for _ in range(2))
            for _ in range(3):
                steady.say("A question that is long enough to be worth its cache. " * 4)
            moved.say("a")
            for actor in fleet.actors:
                actor.heard.clear()
            moved.say("b")
            (used,) = [actor for actor in fleet.actors if "generate" in actor.heard]
            used.may_start = False
            used.kill()
            moved.say("c")
            (kept,), (row,) = steady.close().rows, moved.close().rows
        finally:
            fleet.run(extras.stop())
    assert_computes_only_new_tokens(kept)
    assert len(row.turns) == 3
    assert_exact(chat_model, kept, row)
