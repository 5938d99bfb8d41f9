"""A chat in no API's dialect, and what may stand between it and the backend."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollout_grpc.core.generation import GenerateRequest, Sample, SamplingParams


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """`codec.encode_chat(messages, **template_options)` gives its prompt."""

    messages: list[dict[str, Any]]
    """Each has a `role`, and a `content` that is a string or a list of `text` and `image` parts.

    An assistant's may have `reasoning_content` and `tool_calls`, and a tool's a `tool_call_id`.
    A call is `{"type": "function", "id": ..., "function": {"name": ..., "arguments": ...}}`.
    """
    template_options: dict[str, Any] = field(default_factory=dict)
    """`tools`, `add_generation_prompt`, `continue_final_message`, and the template's variables."""
    images: tuple[bytes, ...] = ()
    """One for each `image` part, in their order."""
    sampling: SamplingParams = field(default_factory=SamplingParams)
    n: int = 1


class Turn(Protocol):
    @property
    def request(self) -> GenerateRequest:
        """With `prompt_token_ids`. The API server adds a grammar, and what to send back."""

    def record(self, sample: Sample, message: dict[str, Any]) -> None:
        """Takes a whole sample, and the assistant's message that the caller gets for it.

        It is called on the event loop, before the caller is sent the end of that message.
        """


class Conversation(Protocol):
    """Chooses the prompt, the policy and the sampling options for each turn of a chat."""

    def turn(self, chat: Chat) -> AbstractAsyncContextManager[Turn]:
        """Left with an exception if sampling fails, or the caller goes away before its end."""

    def failed(self, error: Exception) -> None:
        """Hears of each error that the caller is sent, also of one that came before any turn."""
