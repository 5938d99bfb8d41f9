"""Which weights are sampled: `trainer.policy`, tied tensors, and the checks of parity."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from rollout_client import InvalidRequestError, PreconditionError, RolloutClient
from rollout_client.trl import AsyncGRPOTrainer, GRPOTrainer
from tests.support.models import oracle_logprobs, save_checkpoint, tiny_model
from tests.trl import parts
from tests.trl.parts import GAP, TOKENS, low_ids, make_trainer, prompts, steps

pytestmark = pytest.mark.usefixtures("forked_workers")


def lora(targets="all-linear", **options):
    return LoraConfig(r=4, target_modules=targets, **options)


@pytest.fixture(scope="module")
def untied_folder(tmp_path_factory):
    return save_checkpoint(tiny_model(tie_word_embeddings=False), tmp_path_factory.mktemp("untied"))


@pytest.mark.parametrize("head", ["tied", "untied"])
@pytest.mark.parametrize("weights", ["full", "adapter", "merged"])
@pytest.mark.parametrize("kind", ["async", "sync"])
def test_after_three_steps_the_server_computes_what_the_trainer_does(
    kind, weights, head, model_folder, untied_folder, address, tmp_path
):
    folder, server = (model_folder, address) if head == "tied" else (untied_folder, None)
    peft = None if weights == "full" else lora()
    options = {"rollout_server": server, "merge_lora": weights == "merged"}
    trainer = make_trainer(kind, folder, tmp_path, peft, **options)
    parts.train_and_compare(trainer)
    assert trainer.rollout_adapter == ("trl-policy" if weights == "adapter" else "")


@pytest.mark.parametrize("kind", ["async", "sync", "distillation"])
def test_lora_on_tied_embeddings_is_served_exactly_or_refused(
    kind, model_folder, untied_folder, address, tmp_path
):
    def trainer(**changes):
        teacher = {"teacher_servers": untied_folder} if kind == "distillation" else {}
        peft = lora(["q_proj", "embed_tokens"])
        return make_trainer(kind, model_folder, tmp_path, peft, **teacher | changes)

    parts.train_and_compare(trainer())

    refused = trainer(rollout_server=address)
    with pytest.raises(PreconditionError, match=r"embed_tokens.*lm_head.*ties them"):
        refused.train()
    assert refused.state.global_step == 0


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_other_ways_to_train_tied_tensors_are_served_exactly(options, model_folder, tmp_path):
    parts.train_and_compare(make_trainer("sync", model_folder, tmp_path, lora(**options)))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("sync", {}), ("sync", {"vllm_enable_sleep_mode": True}), ("async", {"weight_sync_steps": 9})],
    ids=["sync", "asleep", "async"],
)
def test_a_callback_sees_the_weights_after_the_step(kind, changes, model_folder, address, tmp_path):
    class Scoring(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            client, version = trainer.rollout_client, state.global_step + 1
            scores = client.score_top_k(TOKENS, min_policy_version=version, timeout=10)
            seen.append((scores, parts.snapshot_of(trainer)))

    seen = []
    trainer = make_trainer(kind, model_folder, tmp_path, rollout_server=address, **changes)
    trainer.add_callback(Scoring())
    trainer.train()
    assert [scores.policy_version for scores, _ in seen] == [2, 3, 4]
    for scores, model in seen:
        expected = oracle_logprobs(model, TOKENS[:1], TOKENS[1:])
        assert parts.logprobs_of(scores) == pytest.approx(expected, abs=1e-3)


def test_each_call_of_the_client_that_reads_the_weights_sends_them_first(
    model_folder, address, tmp_path
):
    calls = [
        lambda client: client.generate([5], max_tokens=1)[0].policy_versions[0],
        lambda client: client.generate_many([[5]], max_tokens=1)[0][0].policy_versions[0],
        lambda client: next(client.stream([5], max_tokens=1)).policy_versions[0],
        lambda client: client.score_many([TOKENS])[0].policy_version,
        lambda client: client.save_weights(tmp_path / "saved"),
    ]
    versions = []
    trainer = make_trainer("sync", model_folder, tmp_path, rollout_server=address, max_steps=5)
    for step, call in enumerate(calls, 1):
        ask = parts.AfterStep(step, lambda call=call: versions.append(call(trainer.rollout_client)))
        trainer.add_callback(ask)
    trainer.train()
    assert versions == [2, 3, 4, 5, 6]


def test_an_async_reward_function_wakes_a_sleeping_server(model_folder, address, tmp_path):
    """TRL runs it on another thread."""

    async def judge(completion_ids, **_):
        versions.append(trainer.policy.score_top_k(TOKENS, timeout=10).policy_version)
        return low_ids(completion_ids)

    versions = []
    args = parts.grpo_config(tmp_path, rollout_server=address, vllm_enable_sleep_mode=True)
    trainer = GRPOTrainer(model_folder, judge, args, prompts())
    trainer.train()
    assert versions == [1, 2]


def test_each_step_has_one_version_and_one_update_whoever_asks(model_folder, address, tmp_path):
    class Sampling(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            with ThreadPoolExecutor(4) as pool:
                groups = pool.map(lambda _: trainer.policy.generate([5], max_tokens=2), range(4))
            versions.append({v for (sample,) in groups for v in sample.policy_versions})

    versions = []
    trainer = make_trainer("sync", model_folder, tmp_path, rollout_server=address)
    trainer.add_callback(Sampling())
    with RolloutClient(address) as client:
        before = client.info().updates.count
        trainer.train()
        assert client.info().updates.count - before == 4
    assert versions == [{2}, {3}, {4}]


def test_weights_that_a_later_callback_changes_are_sent_again(model_folder, address, tmp_path):
    trainer = make_trainer("sync", model_folder, tmp_path, rollout_server=address)
    trainer.add_callback(parts.AfterStep(2, lambda: trainer.policy.score_top_k(TOKENS)))
    trainer.add_callback(parts.AfterStep(2, lambda: trainer.model.model.norm.weight.data.mul_(2)))
    trainer.train()
    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 3


@pytest.mark.parametrize(
    ("source", "warning"),
    [("policy", None), ("client", "names no adapter"), ("outside", "did not come through")],
)
def test_no_run_trains_on_the_base_models_samples_unwarned(
    source, warning, model_folder, address, client, tmp_path, caplog
):
    def sample(prompts, trainer):
        sources = {"policy": trainer.policy, "client": trainer.rollout_client, "outside": client}
        return parts.rollouts(sources[source].generate([5, 6], n=len(prompts), max_tokens=4))

    args = parts.grpo_config(tmp_path, rollout_server=address, max_steps=3, learning_rate=0.02)
    trainer = GRPOTrainer(
        model_folder, low_ids, args, prompts(), rollout_func=sample, peft_config=lora()
    )
    with caplog.at_level(logging.WARNING):
        trainer.train()
    said = [message for message in caplog.messages if "untrained base" in message]
    assert [warning in message for message in said] == [True] * bool(warning)
    assert (steps(trainer)[-1][GAP] < 1e-3) == (source == "policy")


def test_a_loop_that_samples_by_its_own_means_is_warned_of(model_folder, address, tmp_path, caplog):
    class Outside(AsyncGRPOTrainer):
        loop_cls = parts.OutsideLoop

    args = parts.config(tmp_path, rollout_server=address)
    with caplog.at_level(logging.WARNING):
        Outside(model_folder, low_ids, args, prompts(), peft_config=lora()).train()
    assert sum("untrained base" in message for message in caplog.messages) == 1


def test_the_policy_refuses_what_it_cannot_honour(model_folder, address, tmp_path):
    trainer = make_trainer("sync", model_folder, tmp_path, rollout_server=address)
    trainer.add_callback(parts.AfterStep(1, lambda: trainer.policy.generate([5], adapter="other")))
    with pytest.raises(InvalidRequestError, match="sets adapter itself"):
        trainer.train()
    with pytest.raises(RuntimeError, match="only during train"):
        trainer.policy.generate([5])


@pytest.mark.parametrize("kind", ["async", "sync"])
def test_a_gap_that_opens_in_training_stops_the_run(kind, model_folder, address, tmp_path):
    """Only the adapter travels, so the server never learns of the change."""
    trainer = make_trainer(kind, model_folder, tmp_path, lora(), rollout_server=address)
    norm = trainer.model.get_base_model().model.norm.weight
    trainer.callback_handler.callbacks.insert(0, parts.AfterStep(1, lambda: norm.data.mul_(1.2)))
    with pytest.raises(PreconditionError, match=r"After step 1, .* differ by .*merge_lora=True"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_the_checks_thin_out_once_the_weights_move(model_folder, address, tmp_path):
    args = parts.grpo_config(tmp_path, rollout_server=address, max_steps=11)
    trainer = GRPOTrainer(model_folder, low_ids, args, prompts())
    optimizer = trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step >= 2)
    trainer.train()
    # A check is logged with the step after it. The first two steps change nothing.
    gaps = {step["step"] - 1: step.get("sampling/logprob_gap") for step in steps(trainer)}
    assert [step for step, gap in gaps.items() if gap is not None] == [1, 2, 3, 5, 9]
    assert max(filter(None, gaps.values())) < 1e-3
