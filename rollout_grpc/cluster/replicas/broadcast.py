"""One update on its way into several replicas."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self, TypeVarTuple

from rollout_grpc.cluster.replicas.buckets import BucketRef
from rollout_grpc.cluster.replicas.link import Link, ReplicaLostError
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.core.errors import RolloutError, UnavailableError
from rollout_grpc.core.weights import Manifest, WeightUpdate

Arguments = TypeVarTuple("Arguments")

# Enough for one at each level of the tree, with some hundred replicas.
_BUCKETS_UNDER_WAY = 8


class BroadcastUpdate:
    """A replica that dies drops out, and the rest go on. A refusal by one is a refusal by all.

    Leaving it before `commit` changes nothing anywhere.
    """

    def __init__(self, links: Iterable[Link], manifest: Manifest) -> None:
        self._links, self._manifest = list(links), manifest
        self._rounds: deque[list[asyncio.Task[None]]] = deque()
        self._refusal: RolloutError | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._call_all(Operations.begin, self._manifest)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for tasks in self._rounds:
            for task in tasks:
                task.cancel()
        for link in self._links:
            link.call(Operations.end)

    async def write(self, bucket: BucketRef) -> None:
        """Returns before the bucket is staged, so a refusal may come from a later call.

        Replicas fetch it in the order of a binary tree. Ray serves an object from any node that
        holds it, so the router's node does not have to send it to every other.
        """
        tasks: list[asyncio.Task[None]] = []
        for position, link in enumerate(self._links):
            before = [self._rounds[-1][position]] if self._rounds else []
            before += [tasks[position // 2 - 1]] if position >= 2 else []
            tasks.append(asyncio.create_task(self._write(link, bucket, before)))
        self._rounds.append(tasks)
        await self._wait_for_rounds(keep=_BUCKETS_UNDER_WAY)

    async def flush(self) -> None:
        """Returns once every bucket is staged."""
        await self._wait_for_rounds(keep=0)

    async def prepare(self) -> None:
        await self.flush()
        await self._call_all(Operations.prepare)

    async def commit(self) -> list[WeightUpdate]:
        """Once one replica has committed, any that has refused is closed, and so serves no more."""
        results = {link.call(Operations.commit): link for link in self._links}
        committed: list[WeightUpdate] = []
        refused: list[Link] = []
        pending = set(results)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for result in done:
                await self._note(result)
                if result.exception():
                    refused.append(results[result])
                else:
                    committed.append(result.result())
            for link in refused if committed else ():
                link.close(f"It missed a commit: {self._refusal}")
        if not committed:
            self._check()
        return committed

    async def _write(
        self, link: Link, bucket: BucketRef, before: Sequence[Awaitable[None]]
    ) -> None:
        for task in before:
            await task
        if not self._refusal:
            await self._note(link.call(Operations.write, bucket))

    async def _wait_for_rounds(self, *, keep: int) -> None:
        while len(self._rounds) > keep:
            await asyncio.wait(self._rounds[0])
            self._rounds.popleft()
        self._check()

    async def _call_all(
        self, method: Callable[[Operations, *Arguments], Awaitable[None]], *arguments: *Arguments
    ) -> None:
        for result in [link.call(method, *arguments) for link in self._links]:
            await self._note(result)
        self._check()

    async def _note(self, result: Awaitable[object]) -> None:
        try:
            await result
        except ReplicaLostError:
            pass
        except RolloutError as refusal:
            self._refusal = self._refusal or refusal

    def _check(self) -> None:
        if self._refusal:
            raise self._refusal
        if all(link.closed.done() for link in self._links):
            raise UnavailableError("Every replica died during the update. Send it again, whole.")
