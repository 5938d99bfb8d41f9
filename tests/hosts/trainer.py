"""A GRPO run on the trainer's host. It cuts links as it goes, and checks every logprob."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import TrainerCallback

from rollout_client import RolloutClient
from rollout_client.calls import join_samples
from rollout_client.trl import GRPOTrainer
from tests.cluster.parts import PROMPT, TOLERANCE, assert_all_serve, assert_right
from tests.hosts.network import IPS, Network
from tests.support.models import oracle_logprobs
from tests.support.servers import wait_until
from tests.trl.parts import GAP, grpo_config, low_ids, prompts, steps

ADDRESS = f"grpcs://{IPS['head']}:50051"
# Longer than a sender waits for the replicas, and shorter than the router waits for a sender.
SENDER_CUT_SECONDS = 50


def say(text):
    print(f"{time.strftime('%T')} CHECK {text}", flush=True)


class Faults(TrainerCallback):
    """One stage runs in each step, before the update that the step leads to."""

    def __init__(self, network, client, model):
        self.network, self.client, self.model = network, client, model
        self.size = sum(tensor.nbytes for tensor in model.parameters())
        self.cuts, self.began = 0, 0.0
        self.stages = [
            self.note_traffic,
            self.check_traffic,
            self.cut_replica_in_update,
            self.mend_replica,
            self.cut_replica_in_sampling,
            self.cut_sender,
            self.check_sender,
        ]

    def on_pre_optimizer_step(self, args, state, *_, **__):
        """The model has the weights that the server serves."""
        self.stages[state.global_step]()
        self.previous = self.snapshot()

    def note_traffic(self):
        self.before = {host: self.network.traffic(host) for host in IPS}

    def check_traffic(self):
        """Through the router, the head would have sent the copy that the node received."""
        sent = {h: (self.network.traffic(h)[0] - self.before[h][0]) / self.size for h in IPS}
        say(f"copies of the model sent: {', '.join(f'{h} {n:.2f}' for h, n in sent.items())}")
        assert {host: round(copies) for host, copies in sent.items()} == {
            "trainer": 1,
            "node": 1,
            "head": 0,
        }

    def cut_replica_in_update(self):
        self.cut_in_next_update("node", lambda: None)

    def mend_replica(self):
        assert self.cuts == 1
        say(f"training went on {time.monotonic() - self.began:.0f} s after the replica's cut")
        assert sorted(replica.ready for replica in self.client.info().replicas) == [False, True]
        self.network.mend("node")
        self.wait_for_both()

    def cut_replica_in_sampling(self):
        client, version = self.client, self.client.info().policy_version
        # Unlike those of `assert_all_serve`, which would follow these to one replica.
        asked = [[250 + index, *PROMPT] for index in range(4)]
        streams = [client.stream(prompt, max_tokens=400, ignore_eos=True) for prompt in asked]
        with ThreadPoolExecutor(len(streams)) as pool:
            firsts = list(pool.map(next, streams))
            assert all(replica.running_sequences for replica in client.info().replicas)
            self.cut("node")
            rests = list(pool.map(list, streams))
        say(f"the samples ended {time.monotonic() - self.began:.0f} s after the replica's cut")
        assert sorted(replica.ready for replica in client.info().replicas) == [False, True]
        for prompt, first, rest in zip(asked, firsts, rests, strict=True):
            (sample,) = join_samples([first, *rest])
            assert len(sample.token_ids) == 400
            parts = sample.token_ids, sample.logprobs, sample.policy_versions
            assert_right({version: self.snapshot()}, prompt, *parts)
        self.network.mend("node")
        self.wait_for_both()

    def cut_sender(self):
        def mend():
            time.sleep(SENDER_CUT_SECONDS)
            self.network.mend("trainer")

        self.updates = self.client.info().updates.count
        self.cut_in_next_update("trainer", mend)

    def check_sender(self):
        assert self.cuts == 3
        say(f"training went on {time.monotonic() - self.began:.0f} s after the sender's cut")
        assert self.client.info().updates.count == self.updates + 1
        self.wait_for_both()

    def cut_in_next_update(self, host, then):
        halfway = self.network.traffic("trainer")[0] + self.size // 2

        def cut():
            self.network.wait_until_sent("trainer", halfway)
            self.cut(host)
            then()

        threading.Thread(target=cut, daemon=True).start()

    def cut(self, host):
        self.network.cut(host)
        self.cuts, self.began = self.cuts + 1, time.monotonic()
        say(f"cut the {host}")

    def wait_for_both(self):
        began = time.monotonic()
        wait_until(lambda: time.sleep(1) or all(r.ready for r in self.client.info().replicas), 240)
        assert_all_serve(self.client, self.snapshot(), self.client.info().policy_version)
        say(f"both replicas served the trainer's weights after {time.monotonic() - began:.0f} s")

    def snapshot(self):
        """A deep copy of the trainer's model would still run the original's forward pass."""
        plain = type(self.model)(self.model.config)
        plain.load_state_dict(self.model.state_dict())
        return plain.eval()


def main(name, folder):
    with RolloutClient(ADDRESS, timeout=300) as client:
        client.wait_until_ready()
        assert {replica.host for replica in client.info().replicas} == {"head", "node"}
        settings = {"rollout_server": ADDRESS, "max_steps": 7, "learning_rate": 1e-3}
        config = grpo_config(folder / "run", **settings, vllm_server_timeout=300)
        trainer = GRPOTrainer(str(folder / "model"), low_ids, config, train_dataset=prompts())
        trainer.add_callback(faults := Faults(Network(name), client, trainer.model))
        trainer.train()
        gaps = [step[GAP] for step in steps(trainer)]
        assert len(gaps) == len(faults.stages)
        assert max(gaps) < TOLERANCE
        # Even the last step, which is the smallest, is large enough for a wrong version to show.
        (sample,) = client.generate(PROMPT, max_tokens=32, ignore_eos=True, seed=0)
        stale = oracle_logprobs(faults.previous, PROMPT, sample.token_ids)
        step = max(abs(a - b) for a, b in zip(stale, sample.logprobs, strict=True))
        say(f"no logprob was off by more than {max(gaps):.1e}; one version's change is {step:.1e}")
        assert step > 10 * max(gaps)
        say(f"passed, after {len(gaps)} steps")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
