import pytest

from rollout_client import InvalidRequestError
from rollout_client.testing import RolloutServer
from tests.cluster.fleets import running_fleet
from tests.support.models import tiny_model

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("start", [RolloutServer, running_fleet], ids=["one engine", "replicas"])
def test_only_a_true_repeat_gets_the_earlier_reply(start, model_folder, model):
    lora, other = (
        peft.get_peft_model(tiny_model(), peft.LoraConfig(target_modules=[module]))
        for module in ("q_proj", "v_proj")
    )
    with start(model_folder) as server:
        client = server.client
        first = client.push_weights(lora, adapter="p1", update_id="step-1")
        for options in ({}, {"shared_memory": False}, {"policy_version": 1}):
            again = client.push_weights(lora, adapter="p1", update_id="step-1", **options)
            assert (again.adapter, again.policy_version) == (first.adapter, 1)
        for source, options, difference in (
            (lora, {"adapter": "p2"}, "was for the adapter 'p1'"),
            (model, {}, "was for the adapter 'p1'"),
            (lora, {"adapter": "p1", "policy_version": 2}, "made version 1"),
            (other, {"adapter": "p1"}, "had other tensors"),
        ):
            with pytest.raises(InvalidRequestError, match=difference):
                client.push_weights(source, update_id="step-1", **options)
        assert client.info().updates.count == 1
