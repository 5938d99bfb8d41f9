"""A grammar for an assistant's whole reply: free reasoning, then an answer or tool calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import Grammar, SamplingParams

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec


def reply_grammar(
    codec: TextCodec,
    prompt: Sequence[int],
    params: SamplingParams,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    continues: bool = False,
    answer_field: str = "",
) -> Grammar | None:
    """None if nothing is constrained. Call it off the event loop."""
    strict = any(tool["function"].get("strict") for tool in tools)
    if params.has_format or strict or tool_choice not in ("auto", "none"):
        raise InvalidRequestError("This server does not constrain what the model writes.")
    return None
