"""The list of models."""

from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.state import State


async def models(state: State) -> Json:
    """The served model, and then its adapters."""
    info = await state.backend.info()
    common = {"object": "model", "created": state.since, "owned_by": "rollout-grpc"}
    common["max_model_len"] = info.max_model_len
    cards = [{"id": info.model, "parent": None, "policy_version": info.policy_version}]
    for adapter in info.adapters:
        cards += [
            {"id": adapter.name, "parent": info.model, "policy_version": adapter.policy_version}
        ]
    return {"object": "list", "data": [card | common for card in cards]}


async def model(name: str, state: State) -> Json:
    wanted = await state.adapter_for(name, may_come=False) or state.info.model
    cards = {card["id"]: card for card in (await models(state))["data"]}
    return dict(cards.get(wanted, {}))
