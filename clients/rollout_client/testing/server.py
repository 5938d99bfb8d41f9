"""A server inside the test's own process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, TypedDict, Unpack

from rollout_client.client import RolloutClient
from rollout_client.testing.checkpoints import checkpoint_of, no_progress_bars
from rollout_client.testing.script import Completion, Script
from rollout_grpc.core.checks import check_count
from rollout_grpc.core.weights import DType

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

    Model = str | os.PathLike[str] | torch.nn.Module


class ServerOptions(TypedDict, total=False):
    tokenizer: PreTrainedTokenizerBase | None
    script: Sequence[Completion] | None
    per_conversation: bool
    max_model_len: int | None
    kv_cache_tokens: int | None
    dtype: str
    device: str | None
    portable: bool
    http: bool


class MakeRolloutServer(Protocol):
    """The type of the `make_rollout_server` fixture."""

    def __call__(self, model: Model, **options: Unpack[ServerOptions]) -> RolloutServer: ...


class RolloutServer:
    """Serves a copy of `model` on a free loopback port until it is closed.

    `model` is an id, a folder or a model object, whose tokenizer is `tokenizer` or else the one
    that lies where the model was loaded from. Each sample replays the next entry of `script`; with
    `per_conversation`, every conversation goes through the script from its start, turn by turn.
    """

    def __init__(
        self,
        model: Model,
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        script: Sequence[Completion] | None = None,
        per_conversation: bool = False,
        max_model_len: int | None = None,
        kv_cache_tokens: int | None = None,
        dtype: str = "float32",
        device: str | None = "cpu",
        portable: bool = True,
        http: bool = False,
    ) -> None:
        from rollout_grpc.embedded import EmbeddedServer, EngineOptions

        if per_conversation and script is None:
            raise ValueError("per_conversation says how to replay a script, but there is none.")
        for name, size in (("max_model_len", max_model_len), ("kv_cache_tokens", kv_cache_tokens)):
            if size is not None:
                check_count(name, size, low=2)
        self._script = None if script is None else Script(script, per_conversation)
        with contextlib.ExitStack() as stack, no_progress_bars():
            options = EngineOptions(
                model=stack.enter_context(checkpoint_of(model, tokenizer)),
                dtype=DType(str(dtype).removeprefix("torch.")),
                device=device,
                max_model_len=max_model_len,
                kv_cache_tokens=kv_cache_tokens,
                portable=portable,
            )
            server = EmbeddedServer(options, self._wrap, http=http)
            stack.callback(server.close)
            self.address, self.http_url = server.address, server.http_url
            # The environment's token and certificates are meant for some other server.
            self.client = stack.enter_context(RolloutClient(self.address, token="", tls=False))
            self._resources = stack.pop_all()

    def take_overrun(self) -> str | None:
        """How the script ran out, if it did. Once taken, that no longer fails the test."""
        return self._script.take_overrun() if self._script else None

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RolloutServer at {self.address}>"

    def _wrap(self, backend: Any) -> Any:
        return self._script.over(backend) if self._script else backend
