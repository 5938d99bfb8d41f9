"""The one interface that the API servers speak to."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Protocol

from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.cuda_driver import Gpu
from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.files import FilePiece
from rollout_grpc.core.generation import GenerateRequest, Sample
from rollout_grpc.core.info import ServerInfo
from rollout_grpc.core.relay import Relay, RelayRequest
from rollout_grpc.core.scoring import ScoreRequest, Scores
from rollout_grpc.core.weights import Batch, Manifest, ServedWeights, TensorSpec, WeightUpdate

if TYPE_CHECKING:  # It imports transformers, which waits until the server listens.
    from rollout_grpc.tokenization.tokenizer import TextCodec


class OpenUpdate(Protocol):
    async def write(self, batch: Batch) -> None:
        """Stages a batch. Once this returns, the memory of its chunks may be used again."""

    async def prepare(self) -> None:
        """Makes all of the commit's checks and allocations, and no more may be written."""

    async def commit(self) -> WeightUpdate:
        """Prepares the update, if that is still to do, and returns once it is being served."""


class Relays(Protocol):
    async def open_relay(self, request: RelayRequest) -> Relay | None:
        """Gives None if the sender's batches are to be written to the update."""


class Weights(Protocol):
    @property
    def relays(self) -> Relays | None:
        """For a backend whose replicas take batches at ports of their own."""

    @property
    def gpu(self) -> Gpu | None:
        """The one on which an update's chunks may lie."""

    def begin(self, manifest: Manifest) -> contextlib.AbstractAsyncContextManager[OpenUpdate]:
        """Opens the one update that may be under way. Leaving without a commit changes nothing."""

    async def describe(
        self,
        *,
        digests: bool,
        adapter: str = "",
        checkpoint: bool = False,
        slices: Sequence[TensorSpec] = (),
    ) -> ServedWeights:
        """The digests are all of one version, the one that is named."""

    async def close(self) -> None:
        """Drops the update that is under way, and takes no more."""


class Backend(Protocol):
    """Its methods raise `RolloutError`s. Closing one of its generators stops the work."""

    @property
    def weights(self) -> Weights: ...

    @property
    def codec(self) -> TextCodec:
        """For an API server that renders chats or spells out tokens. Use it off the event loop."""

    async def info(self) -> ServerInfo:
        """Never waits for a step."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        """The pieces of all `request.n` samples. A piece may be of any size."""

    def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        """The scored positions, in order."""

    def export_weights(self, adapter: str) -> AsyncGenerator[FilePiece, None]:
        """The files of a checkpoint with the served weights, or of a PEFT folder with `adapter`."""

    async def pause(self, lease_seconds: float) -> None:
        """Returns once nothing is computed any more, except what an update has to wait for."""

    async def resume(self) -> None: ...

    async def abort(self, request_id: str | None) -> int:
        """`None` stands for every request. Returns how many sequences were ended."""

    async def sleep(self, level: SleepLevel) -> None: ...

    async def wake(self) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def reset_prefix_cache(self) -> None:
        """Later requests find nothing that was cached before."""

    async def failure(self) -> RolloutError:
        """Returns if the backend ever breaks down for good, with the reason."""

    async def close(self) -> None:
        """Fails the calls that are still open, and frees the model."""
