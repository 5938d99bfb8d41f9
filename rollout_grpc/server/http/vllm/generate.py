"""Completions of token ids."""

from fastapi import Response

from rollout_grpc.server.http import logprobs
from rollout_grpc.server.http.choices import Choices, json_response
from rollout_grpc.server.http.generation import Generation, Piece
from rollout_grpc.server.http.logprobs import Json
from rollout_grpc.server.http.sampling import GroupSampling
from rollout_grpc.server.http.schemas import Count, Items, ModelRequest
from rollout_grpc.server.http.state import State
from rollout_grpc.tokenization.token_text import as_id


class TokenSampling(GroupSampling):
    max_tokens: int | None = 16
    logprobs: Count | None = None


class TokensRequest(ModelRequest):
    token_ids: Items[int]
    sampling_params: TokenSampling = TokenSampling()


async def generate_from_tokens(body: TokensRequest, state: State) -> Response:
    """vLLM's route for token ids, which also gives the set that each token was sampled from."""
    params = body.sampling_params
    generation = Generation(state, body, "gen-")
    pieces = generation.pieces(
        [tuple(body.token_ids)],
        params,
        score_k=params.prompt_logprobs,
        top_logprobs=params.logprobs or 0,
        return_sampling_mask=True,
    )
    choices = Choices(state.token_text, params, with_ids=True, as_ids=True)

    def shape(piece: Piece) -> Json:
        choice = choices.common(piece) | {"sampling_mask": piece.sample.sampling_masks}
        if params.logprobs is not None:
            choice["logprobs"] = logprobs.for_token_route(piece.sample, as_id)
        return choice | {"request_id": generation.id}

    return await json_response(
        generation, "generation", pieces, shape, "request_id", "prompt_logprobs"
    )
