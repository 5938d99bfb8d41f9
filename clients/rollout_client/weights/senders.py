"""The ranks of a process group as the senders of one update."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rollout_client.weights.sharding import held_slice, is_dtensor, local_shard
from rollout_client.weights.tensors import Tensor, is_instance
from rollout_grpc.core.errors import CorruptUpdateError, InvalidRequestError, RolloutError
from rollout_grpc.core.slices import Slice

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")

# A smaller piece is not worth sharing out among the ranks that all hold it.
_SHARED_FROM_VALUES = 4096


class Share(NamedTuple):
    """What one sender sends of a tensor of this `shape`. Without a `slice`, that is all of it."""

    values: Tensor
    shape: tuple[int, ...]
    slice: Slice | None = None


class Senders:
    """Without a group, this process is the only one."""

    def __init__(self, group: ProcessGroup | None) -> None:
        if group is not None and not is_instance(group, "torch.distributed", "ProcessGroup"):
            raise InvalidRequestError(
                f"group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {type(group).__name__}."
            )
        self._group = group
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())

    def share(self, tensor: Tensor) -> Share | None:
        """Ranks that hold the same values each take some of their rows."""
        shape = tuple(tensor.shape)
        if self.count == 1:
            return Share(tensor, shape)
        if not is_dtensor(tensor):
            values, held = tensor, Slice((0,) * len(shape), shape)
            copy, copies = self.rank, self.count
        elif found := held_slice(tensor, self._world_ranks):
            values, (held, holders) = local_shard(tensor), found
            copy, copies = holders.index(self._world_ranks[self.rank]), len(holders)
        else:
            return None
        if not math.prod(shape):
            return None if self.rank else Share(values.reshape(shape), shape)
        if copies > 1 and math.prod(held.sizes) >= _SHARED_FROM_VALUES:
            start, end = (held.sizes[0] * n // copies for n in (copy, copy + 1))
            values = values[start:end]
            held = Slice(
                (held.offsets[0] + start, *held.offsets[1:]), (end - start, *held.sizes[1:])
            )
        elif copy:
            return None
        if not math.prod(held.sizes):
            return None
        return Share(values, shape, None if held.sizes == shape else held)

    def all_do(self, work: Callable[[], T]) -> list[T]:
        """Every rank calls this, and gets each one's result. If any fails, they all raise."""
        outcomes, own_error = self._outcomes(work)
        self._raise_cause(outcomes, own_error)
        return outcomes

    def any_does(self, work: Callable[[], T]) -> T:
        """Like `all_do`, for what has happened if even one rank has heard so."""
        outcomes, own_error = self._outcomes(work)
        results = (o for o in (outcomes[self.rank], *outcomes) if not isinstance(o, RolloutError))
        if (result := next(results, None)) is None:
            self._raise_cause(outcomes, own_error)
        return result  # type: ignore[return-value]

    @cached_property
    def _world_ranks(self) -> list[int]:
        import torch.distributed as dist

        return dist.get_process_group_ranks(self._group)

    def _outcomes(self, work: Callable[[], object]) -> tuple[list[Any], Exception | None]:
        if self.count == 1:
            return [work()], None
        import torch.distributed as dist

        own_error: Exception | None = None
        try:
            outcome = work()
        except RolloutError as error:
            outcome = own_error = error
        except Exception as error:
            own_error = error
            outcome = _RankError(f"{type(error).__name__}: {error}")
        outcomes = [outcome] * self.count
        try:
            dist.all_gather_object(outcomes, outcome, self._group)
        except RuntimeError as error:
            # A rank has died. What the server has told this one about the update still holds.
            if own_error:
                raise own_error from error
            lost = _RankError(f"it, or another rank, cannot be reached. {error}")
            outcomes = [outcome if rank == self.rank else lost for rank in range(self.count)]
        return outcomes, own_error

    def _raise_cause(self, outcomes: list[Any], own_error: Exception | None) -> None:
        errors = [(rank, o) for rank, o in enumerate(outcomes) if isinstance(o, RolloutError)]
        if not errors:
            return
        # When one sender gives up, the server tells the others only that the update is incomplete.
        rank, cause = min(errors, key=lambda each: type(each[1]) is CorruptUpdateError)
        if own_error and (rank == self.rank or not isinstance(own_error, RolloutError)):
            raise own_error
        kind = CorruptUpdateError if isinstance(cause, _RankError) else type(cause)
        raise kind(f"Rank {rank} failed: {cause}")


class _RankError(RolloutError):
    """Stands for an exception of the caller's own, which might not be picklable."""
