"""What the tests of replicas and of shards share."""

import contextlib
import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from tests.support.models import oracle_logprobs
from tests.support.servers import wait_until

PROMPT = list(range(10, 50))
TOLERANCE = 1e-3
_FRESH = itertools.count()


def assert_right(models, prompt, token_ids, logprobs, versions):
    """Each logprob is that of the model which its version names, given the tokens before it."""
    assert len(token_ids) == len(logprobs) == len(versions) > 0
    right = {v: oracle_logprobs(models[v], prompt, token_ids) for v in set(versions)}
    errors = [abs(right[v][i] - logprobs[i]) for i, v in enumerate(versions)]
    assert max(errors) < TOLERANCE


def assert_serves(client, model, version, prompt=PROMPT, **options):
    for sample in client.generate(prompt, max_tokens=8, ignore_eos=True, seed=0, **options):
        assert set(sample.policy_versions) == {version}
        assert_right(
            {version: model}, prompt, sample.token_ids, sample.logprobs, sample.policy_versions
        )


@contextlib.contextmanager
def one_on_each(client, ask):
    """Yields a future of `ask(index)` for each replica. The pause makes the requests overlap."""
    count = len(client.info().replicas)
    client.pause()
    with ThreadPoolExecutor(count) as pool:
        try:
            futures = [pool.submit(ask, index) for index in range(count)]
            wait_until(lambda: all(r.waiting_sequences == 1 for r in client.info().replicas))
        finally:
            client.resume()
        yield futures


def assert_all_serve(client, model, version, **options):
    def ask(_):
        assert_serves(client, model, version, [next(_FRESH) % 250, *PROMPT], **options)

    with one_on_each(client, ask) as futures:
        for future in futures:
            future.result()


def wait_until_back(client, restarts, seconds=20):
    """Until every replica is ready, after so many restarts in all."""

    def back():
        replicas = client.info().replicas
        return all(r.ready for r in replicas) and sum(r.restarts for r in replicas) == restarts

    wait_until(back, seconds)


def with_lora(model, targets="all-linear", seed=0):
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


def nudged(model):
    """A copy that differs in a few values of each tensor, as after a small step."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.view(-1)[::37] += 0.05
    return model


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def listening_hosts(processes):
    connections = [c for process in processes for c in process.net_connections("inet")]
    listening = (c for c in connections if c.status == psutil.CONN_LISTEN)
    return {c.laddr.ip.removeprefix("::ffff:") for c in listening}
