"""The list of models."""

from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.state import Episode, State


async def models(state: State, episode: Episode) -> Json:
    """The served model under each of its names, and then its adapters."""
    info, base = await state.backend.info(), state.names[0]
    common = {"object": "model", "created": state.since, "owned_by": "rollout-grpc"}
    common["max_model_len"] = info.max_model_len
    if episode:  # Its agent has no choice, and need not know what else is served.
        return {"object": "list", "data": [{"id": base} | common]}
    cards: list[Json] = [
        {"id": name, "parent": None, "policy_version": info.policy_version} for name in state.names
    ]
    for adapter in info.adapters:
        cards += [{"id": adapter.name, "parent": base, "policy_version": adapter.policy_version}]
    return {"object": "list", "data": [card | common for card in cards]}


async def model(name: str, state: State, episode: Episode) -> Json:
    cards: list[Json] = (await models(state, episode))["data"]
    if episode:
        return cards[0] | {"id": name}
    await state.adapter_for(name, may_come=False)
    return next((card for card in cards if card["id"] == name), cards[0])
