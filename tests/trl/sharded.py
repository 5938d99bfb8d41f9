"""What each of two ranks does with a model under FSDP."""

from collections import deque
from contextlib import contextmanager
from unittest.mock import patch

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from peft import LoraConfig
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback

from rollout_client import PreconditionError, RolloutClient
from rollout_client.weights.modules import ModuleTensors
from rollout_client.weights.senders import Senders
from tests.support.models import oracle_logprobs, tiny_model
from tests.support.weights import assert_serves, lora_model
from tests.trl import parts
from tests.trl.parts import TOKENS

# The version of FSDP, the trainer, whether there is a LoRA, and changes to the config.
RUNS = {
    "fsdp2": (2, "sync", False, {"eval_strategy": "steps", "eval_steps": 3}),
    "fsdp2-adapter": (
        2,
        "sync",
        True,
        {"vllm_enable_sleep_mode": True, "gradient_accumulation_steps": 2},
    ),
    "fsdp2-merged-async": (2, "async", True, {"merge_lora": True}),
    "fsdp2-between-syncs": (2, "async", True, {"weight_sync_steps": 3}),
    "fsdp1": (1, "sync", False, {"eval_strategy": "steps", "eval_steps": 3}),
    "fsdp1-adapter": (1, "sync", True, {}),
    "fsdp1-merged-async": (1, "async", True, {"merge_lora": True}),
}


@contextmanager
def fsdp_on_cpus(version):
    """Accelerate offers FSDP only on accelerators. Past that choice, its own code runs."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["LlamaDecoderLayer"],
        sync_module_states=False,
    )
    init = AcceleratorState.__init__

    def with_fsdp(state, *args, **kwargs):
        init(state, *args, **kwargs)
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
        state.device = torch.device("cpu")  # FSDP1 does not take it with a number.

    with patch.object(AcceleratorState, "__init__", with_fsdp):
        yield
    AcceleratorState._reset_state()


class OnMainAlone(TrainerCallback):
    def __init__(self, trainer):
        self._trainer, self.seen = trainer, []

    def on_step_end(self, args, state, *_, **__):
        if state.is_world_process_zero:
            try:
                (sample,) = self._trainer.policy.generate(TOKENS, max_tokens=4, ignore_eos=True)
                self.seen.append(sample)
            except PreconditionError as error:
                self.seen.append(str(error))


def train(name, address, folder):
    version, kind, has_lora, changes = RUNS[name]
    lora = LoraConfig(r=4, target_modules="all-linear") if has_lora else None
    with fsdp_on_cpus(version):
        changes = {"rollout_server": address} | changes
        trainer = parts.make_trainer(kind, tiny_model(), folder, lora, **changes)
        trainer.add_callback(callback := OnMainAlone(trainer))
        held = sum(parameter.numel() for parameter in trainer.model.parameters())
        with patch.object(Senders, "share", autospec=True, side_effect=Senders.share) as share_of:
            trainer.train()
        shards = (getattr(p, "_local_tensor", p) for p in trainer.model.parameters())
        share = sum(shard.numel() for shard in shards) / held
        state = get_model_state_dict(trainer.model, options=StateDictOptions(full_state_dict=True))
    seen = {"share": share, "steps": parts.steps(trainer)}
    seen["senders"] = max((call.args[0].count for call in share_of.call_args_list), default=0)
    if callback.seen:
        model = lora_model(tiny_model()) if has_lora else tiny_model()
        model.load_state_dict(state)
        last = callback.seen[-1]
        seen["samples"] = [s if isinstance(s, str) else s.policy_versions[0] for s in callback.seen]
        seen["logprobs"] = last.logprobs, oracle_logprobs(model, TOKENS, last.token_ids)
    return seen


def push(address):
    """Merged, in the middle of a step, and after a forward pass that leaves the root gathered."""
    tied = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    versions = []
    for options in ({}, {"use_dora": True}, tied):
        model, whole = (lora_model(tiny_model(), **options) for _ in range(2))
        for layer in model.get_base_model().model.layers:
            fully_shard(layer)
        fully_shard(model)
        model(torch.tensor([TOKENS])).logits.sum().backward()
        with torch.no_grad():
            model(torch.tensor([TOKENS]))
        if PartialState().is_main_process:
            with RolloutClient(address) as client:
                client.push_weights(model, policy_version=100 + len(versions))
                versions.append(assert_serves(client, whole))
        else:
            deque(ModuleTensors(model), maxlen=0)
    with RolloutClient(address) as client:
        everyone = {"group": torch.distributed.group.WORLD}
        base = tiny_model(seed=1)
        model, whole = (lora_model(tiny_model(seed=1)) for _ in range(2))
        fully_shard(model)
        client.push_weights(model, policy_version=103, **everyone)
        versions.append(assert_serves(client, whole))
        client.push_weights(base, **everyone)
        client.push_weights(model, adapter="in shards", policy_version=104, **everyone)
        versions.append(assert_serves(client, whole, adapter="in shards"))
    return versions
