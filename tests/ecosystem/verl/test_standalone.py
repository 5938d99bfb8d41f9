"""Two standalone replicas, one of them with two ranks, on a Ray that has no GPU."""

import asyncio
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from models import oracle_logprobs, tiny_model, tiny_tokenizer
from parts import PROMPT, RemoteTrainer, client_of, generate, make_config, until
from verl import DataProto
from verl.checkpoint_engine import CheckpointEngineManager
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerClient
from verl.workers.rollout.replica import get_rollout_replica_class
from verl.workers.rollout.router import get_router_handle

GPUS = 0
QUESTION = [{"role": "user", "content": "3 + 4?"}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 4}}</tool_call><|im_end|>'
RESULT = "<|im_start|>tool\n7<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "It is 7.<|im_end|>"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("sent") / "weights"


@pytest.fixture(scope="module")
def configs(folder, file):
    options = {
        "checkpoint_engine.backend": "file",
        "checkpoint_engine.custom_backend_module": "parts",
        "checkpoint_engine.engine_kwargs.file.path": file,
        "multi_turn.function_tool_path": Path(__file__).with_name("tools.py"),
        "agent.default_agent_loop": "tool_agent",
        "agent.num_workers": 1,
        "temperature": 0,
    }
    return [make_config(folder, tensor_model_parallel_size=n, **options) for n in (1, 2)]


@pytest.fixture(scope="module")
def replicas(cluster, run, configs):
    async def start():
        parts = [config.actor_rollout_ref for config in configs]
        kind = get_rollout_replica_class(parts[0].rollout.name)
        replicas = [kind(rank, part.rollout, part.model) for rank, part in enumerate(parts)]
        await asyncio.gather(*(replica.init_standalone() for replica in replicas))
        return replicas

    return run(start())


@pytest.fixture(scope="module")
def router(replicas):
    return get_router_handle(servers={r.server_address: r.server_handle for r in replicas})


@pytest.fixture
def manager(configs, replicas, file):
    config = omega_conf_to_dataclass(configs[0].actor_rollout_ref.rollout.checkpoint_engine)
    return CheckpointEngineManager(config, RemoteTrainer(tiny_model(), file), replicas)


def tool_user():
    """It has learnt the episode by heart, but not so well that its logprobs are all 0."""
    model, tokenizer = tiny_model(seed=1), tiny_tokenizer()
    start = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    tokens = torch.tensor(tokenizer.encode(start + CALL + RESULT + ANSWER))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(120):
        logits = model(tokens[None, :-1]).logits[0]
        torch.nn.functional.cross_entropy(logits, tokens[1:], label_smoothing=0.2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def test_the_openai_client_chats_with_each(replicas, folder):
    assert [len(replica.workers) for replica in replicas] == [1, 2]
    for replica in replicas:
        url = f"http://{replica.server_address}/v1"
        reply = openai.OpenAI(base_url=url, api_key=replica.api_key).chat.completions.create(
            model=folder,
            messages=QUESTION,
            max_tokens=6,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
        (choice,) = reply.choices
        expected = oracle_logprobs(tiny_model(), reply.prompt_token_ids, choice.token_ids)
        assert [e.logprob for e in choice.logprobs.content] == pytest.approx(expected, abs=2e-4)
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=url, api_key="another").models.list()


def test_they_sleep_take_weights_and_wake_and_the_agent_loop_uses_a_tool(
    configs, replicas, router, manager
):
    model = manager.actor_wg.model = tool_user()
    clients = [client_of(replica) for replica in replicas]
    manager.sleep_replicas()
    assert [client.info().sleep_level for client in clients] == [1, 1]
    manager.update_weights(global_steps=3)
    manager.wake_up_replicas()
    assert [client.info().sleep_level for client in clients] == [0, 0]
    assert [client.verify_weights(model) for client in clients] == [3, 3]

    before = [client.info().counters.generated_tokens for client in clients]
    agents = AgentLoopManager.create(configs[0], LLMServerClient(configs[0], router))
    prompts = np.empty(4, object)
    prompts[:] = [QUESTION.copy() for _ in prompts]
    episodes = agents.generate_sequences(DataProto(non_tensor_batch={"raw_prompt": prompts}))
    assert all(c.info().counters.generated_tokens > n for c, n in zip(clients, before, strict=True))

    assert episodes.non_tensor_batch["__num_turns__"].tolist() == [4] * 4
    assert episodes.non_tensor_batch["min_global_steps"].tolist() == [3] * 4
    for row in episodes.batch:
        real, sampled = row["attention_mask"].bool(), row["response_mask"].bool()
        prompt, response = row["prompts"][real[:64]].tolist(), row["responses"][real[64:]].tolist()
        assert tiny_tokenizer().decode(response) == CALL + RESULT + ANSWER
        assert tiny_tokenizer().decode(row["responses"][sampled]) == CALL + ANSWER
        expected = torch.tensor(oracle_logprobs(model, prompt, response))[sampled[real[64:]]]
        assert expected.max() < -0.05
        assert row["rollout_log_probs"][sampled] == pytest.approx(expected, abs=2e-4)


def test_a_sample_that_an_update_aborts_goes_on_under_the_new_weights(
    run, configs, replicas, manager
):
    replica, models = replicas[0], {4: tiny_model(seed=4), 5: tiny_model(seed=5)}
    client = client_of(replica)
    router = get_router_handle(servers={replica.server_address: replica.server_handle})

    async def interrupted():
        manager.actor_wg.model = models[4]
        await manager.update_weights(global_steps=4)
        client.pause(3600)
        params = {"max_tokens": 40, "ignore_eos": True, "logprobs": True}
        sampling = asyncio.create_task(
            FullyAsyncLLMServerClient(configs[0], router).generate(
                "r", prompt_ids=PROMPT, sampling_params=params
            )
        )
        await until(lambda: client.info().waiting_sequences)
        manager.actor_wg.model = models[5]
        await manager.update_weights(global_steps=5)
        client.resume()
        return await sampling

    output = run(interrupted())
    assert [output.extra_fields[f"{end}_global_steps"] for end in ("min", "max")] == [4, 5]
    expected = oracle_logprobs(models[5], PROMPT, output.token_ids)
    assert len(expected) == 40
    assert output.log_probs == pytest.approx(expected, abs=2e-4)


def test_after_an_abort_requests_are_held_or_turned_away_until_the_resume(run, replicas):
    replica = replicas[1]
    server, client = replica.server_handle, client_of(replica)

    async def scenario():
        client.pause(3600)
        # More than an actor takes at once by Ray's default. Some are on their way at the abort.
        calls = [asyncio.create_task(generate(server)) for _ in range(1100)]
        await until(lambda: client.info().waiting_sequences)
        await replica.abort_all_requests()
        assert not client.info().waiting_sequences
        client.resume()
        await replica.abort_all_requests(reject_request=True)
        assert {output.stop_reason for output in await asyncio.gather(*calls)} == {"aborted"}
        assert (await generate(server)).stop_reason == "aborted"

        await replica.abort_all_requests()
        before = client.info().counters
        held = [asyncio.create_task(generate(server, max_tokens=1)) for _ in range(1100)]
        await asyncio.sleep(0)
        await replica.clear_kv_cache()
        assert client.info().counters == before
        await replica.resume_generation()
        assert {output.stop_reason for output in await asyncio.gather(*held)} == {"completed"}

    run(scenario())
