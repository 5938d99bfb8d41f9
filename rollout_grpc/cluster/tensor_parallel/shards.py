"""The weights of a sharded model: each rank's own shards, and the whole as rank 0 presents it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVarTuple

import torch
from torch.distributed.tensor import DTensor

from rollout_grpc.cluster.tensor_parallel.channel import Channel
from rollout_grpc.cluster.tensor_parallel.driver import RankWorker, in_lockstep, on_other_ranks
from rollout_grpc.cluster.tensor_parallel.group import Group
from rollout_grpc.cluster.tensor_parallel.layout import Layout
from rollout_grpc.core.errors import RolloutError, UnavailableError
from rollout_grpc.weights.memory import Holders, Memory
from rollout_grpc.weights.store import memory_for
from rollout_grpc.weights.tensors import Bytes, bytes_of

Arguments = TypeVarTuple("Arguments")


class _Stage(NamedTuple):
    """The bytes of the rank's shard of this tensor follow."""

    tensor: int


class _Read(NamedTuple):
    """The rank answers with the bytes of its shard."""

    tensor: int
    staged: bool


class _Call(NamedTuple):
    """A method of `Shards`. The rank answers with the `RolloutError` that it raised, or None."""

    method: Callable[..., None]
    arguments: tuple[Any, ...]


def share_held(model: torch.nn.Module) -> float:
    """By this rank. It is more than an equal share, since plans leave some tensors whole."""
    tensors = list(model.parameters())
    held = sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)
    return held / sum(tensor.numel() for tensor in tensors)


class Shards:
    """One rank's."""

    def __init__(self, holders: Sequence[Holders]) -> None:
        self.layouts = [Layout.of(group[0]) for group in holders]
        # `to_local` gives a view, and a swap must reach the tensor that the forward pass reads.
        local = [[h._local_tensor if isinstance(h, DTensor) else h for h in hs] for hs in holders]
        self.memory = memory_for(local)
        self._prepared: Sequence[int] = ()

    def read(self, index: int, staged: bool) -> Bytes:
        return bytes_of((self.memory.staged if staged else self.memory.served)(index).cpu())

    @contextlib.contextmanager
    def staging(self, index: int) -> Iterator[Bytes]:
        """Host memory, whose bytes become the spare's."""
        spare = self.memory.spare(index)
        on_host = spare if spare.is_cpu else torch.empty(spare.shape, dtype=spare.dtype)
        yield bytes_of(on_host)
        if on_host is not spare:
            spare.copy_(on_host)

    def prepare_swap(self, indices: Sequence[int]) -> None:
        self.memory.prepare_swap(indices)
        self._prepared = indices

    def swap(self) -> None:
        """Of the tensors that were prepared last."""
        self.memory.swap(self._prepared)

    def release_spares(self) -> None:
        self.memory.release_spares()

    def release_all(self) -> None:
        self.memory.release_all()

    def restore(self) -> None:
        self.memory.restore()

    def serve(self, channel: Channel) -> None:
        """Answers `ShardedMemory`, for ever."""
        self.memory.adopt_thread()
        while True:
            message: _Stage | _Read | _Call = channel.receive()
            match message:
                case _Stage(index):
                    with self.staging(index) as data:
                        channel.receive_into(data.data)
                case _Read(index, staged):
                    channel.send_bytes(self.read(index, staged).data)
                case _Call(method, arguments):
                    try:
                        method(self, *arguments)
                    except RolloutError as error:
                        channel.send(error)
                    else:
                        channel.send(None)


class ShardedMemory(Memory):
    """A tensor is whole only from its first chunk to its last."""

    def __init__(self, group: Group, holders: Sequence[Holders]) -> None:
        super().__init__(holders)
        self._group = group
        self._own = Shards(holders)
        self._arriving: dict[int, torch.Tensor] = {}
        with self._ending_group_on_failure():
            self._others: list[tuple[Channel, list[Layout]]] = [
                (channel, channel.receive()) for channel in group.weights
            ]
            for channel in group.weights:
                channel.send("All ranks have loaded.")
        group.expect_prompt_answers()

    def adopt_thread(self) -> None:
        self._own.memory.adopt_thread()

    def spare(self, index: int) -> torch.Tensor:
        if index not in self._arriving:
            self._arriving[index] = self._new_whole(index)
        return self._arriving[index]

    def filled(self, index: int) -> None:
        whole = self.spare(index)
        del self._arriving[index]
        with self._ending_group_on_failure():
            for channel, layouts in self._others:
                channel.send(_Stage(index))
                channel.send_bytes(layouts[index].cut(whole, layouts[index].new_shard()).data)
        with self._own.staging(index) as data:
            self._own.layouts[index].cut(whole, data)

    def served(self, index: int) -> torch.Tensor:
        return self._gather(index, staged=False)

    def staged(self, index: int) -> torch.Tensor:
        return self._gather(index, staged=True)

    def prepare_swap(self, indices: Sequence[int]) -> None:
        self._on_all_ranks(Shards.prepare_swap, list(indices))

    def swap(self, indices: Sequence[int]) -> None:
        with in_lockstep(self._group):
            on_other_ranks(self._group, RankWorker.swap)
            self._own.swap()

    def release_spares(self) -> None:
        self._arriving.clear()
        self._on_all_ranks(Shards.release_spares)

    def release_all(self) -> None:
        self._arriving.clear()
        self._on_all_ranks(Shards.release_all)

    def restore(self) -> None:
        self._on_all_ranks(Shards.restore)

    def _new_whole(self, index: int) -> torch.Tensor:
        like = self._holders[index][0]
        return torch.empty(tuple(like.shape), dtype=like.dtype)

    def _gather(self, index: int, *, staged: bool) -> torch.Tensor:
        whole, own = self._new_whole(index), self._own.layouts[index]
        own.paste(self._own.read(index, staged), whole)
        with self._ending_group_on_failure():
            for channel, layouts in () if own.is_whole else self._others:
                channel.send(_Read(index, staged))
                shard = layouts[index].new_shard()
                channel.receive_into(shard.data)
                layouts[index].paste(shard, whole)
        return whole

    def _on_all_ranks(
        self, method: Callable[[Shards, *Arguments], None], *arguments: *Arguments
    ) -> None:
        with self._ending_group_on_failure():
            for channel in self._group.weights:
                channel.send(_Call(method, arguments))
            errors: list[RolloutError | None] = [each.receive() for each in self._group.weights]
        for error in filter(None, errors):
            raise error
        method(self._own, *arguments)

    @contextlib.contextmanager
    def _ending_group_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError) as error:  # Half a message may be left in the channel.
            raise UnavailableError(self._group.end(f"A rank was lost: {error!r}")) from error
