"""Sends each request to a replica, and on to another if that one dies."""

import contextlib
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, replace

from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.link import Link, ReplicaLostError
from rollout_grpc.cluster.replicas.operations import Operations
from rollout_grpc.cluster.replicas.routing import Prefixes
from rollout_grpc.core.errors import ConflictError, ServerError, UnavailableError
from rollout_grpc.core.generation import FinishReason, GenerateRequest, Resumption, Sample
from rollout_grpc.core.scoring import ScoreRequest, Scores

WEIGHTS_LOST = (
    "Every replica died, and the current weights with them. The server waits for a whole update."
)
_MAX_DEATHS = 4


@dataclass(eq=False)
class _RoutedRequest:
    request_id: str
    prefixes: Prefixes
    sequences: int
    link: Link | None = None
    deaths: int = 0
    aborted: bool = False

    def assign(self, link: Link | None) -> None:
        if self.link:
            self.link.load -= self.sequences
        if link:
            link.load += self.sequences
        self.link = link

    def finish_one(self) -> None:
        assert self.link is not None
        self.sequences -= 1
        self.link.load -= 1


class Requests:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: set[_RoutedRequest] = set()

    @property
    def unassigned(self) -> int:
        return sum(routed.sequences for routed in self._open if not routed.link)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        # With a seed, a sample that moves goes on with the same random numbers.
        if request.sampling.seed is None:
            sampling = replace(request.sampling, seed=secrets.randbits(64))
            request = replace(request, sampling=sampling)
        sent: dict[int, list[int]] = {}
        characters: Counter[int] = Counter()
        finished: set[int] = set()
        barriers_at_start = None
        with self._tracking(request, request.n) as routed:
            while link := await self._assign(routed):
                if barriers_at_start not in (None, self._barriers(request.adapter)):
                    break  # It had to end under weights that are gone now.
                with self._surviving_death(routed):
                    async with contextlib.aclosing(
                        link.stream(Operations.generate, request)
                    ) as pieces:
                        async for piece in pieces:
                            barriers_at_start = barriers_at_start or self._barriers(request.adapter)
                            sent.setdefault(piece.index, []).extend(piece.token_ids)
                            characters[piece.index] += len(piece.text)
                            if piece.finish_reason:
                                finished.add(piece.index)
                                del sent[piece.index]
                                routed.finish_one()
                            yield piece
                if not routed.sequences:
                    return
                if sent or finished:
                    unfinished = (index for index in range(request.n) if index not in finished)
                    resume = tuple(
                        Resumption(i, tuple(sent.get(i, ())), characters[i]) for i in unfinished
                    )
                    # Its weights have come already, and a later label may be lower.
                    request = replace(request, resume=resume, min_policy_version=0)
            prompt_tokens = len(request.prompt_token_ids)
            for index in (index for index in range(request.n) if index not in finished):
                yield Sample(
                    index=index, finish_reason=FinishReason.ABORT, prompt_tokens=prompt_tokens
                )

    async def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        start, began_under = request.start, None
        with self._tracking(request, 1) as routed:
            while link := await self._assign(routed):
                moved = start > request.start
                rest = replace(request, start=start, first_start=request.start)
                with self._surviving_death(routed):
                    async with contextlib.aclosing(link.stream(Operations.score, rest)) as pieces:
                        async for piece in pieces:
                            under = piece.policy_version, self._weights_identity(request.adapter)
                            if moved and under != began_under:
                                raise UnavailableError(
                                    "The call's replica died, and the weights that scored its "
                                    "first positions have been replaced. Send it again."
                                )
                            began_under = began_under or under
                            start += len(piece.positions)
                            yield piece
                if start == len(request.token_ids):
                    return
        raise ConflictError("The call was aborted before all of it was scored.")

    async def abort(self, request_id: str | None) -> int:
        chosen = [r for r in self._open if request_id in (None, r.request_id) and not r.aborted]
        for routed in chosen:
            routed.aborted = True
        unassigned = sum(routed.sequences for routed in chosen if not routed.link)
        self._fleet.notify()
        ended = await self._fleet.call_all(Operations.abort, request_id)
        return unassigned + sum(ended)

    def _barriers(self, adapter: str) -> tuple[int, int]:
        return self._fleet.barriers[""], self._fleet.barriers[adapter]

    def _weights_identity(self, adapter: str) -> object:
        """Differs after a commit, even if the label is the same."""
        desired = self._fleet.desired
        return desired.commits, desired.adapters.get(adapter)

    @contextlib.contextmanager
    def _tracking(
        self, request: GenerateRequest | ScoreRequest, count: int
    ) -> Iterator[_RoutedRequest]:
        routed = _RoutedRequest(request.request_id, Prefixes.of(request), count)
        self._open.add(routed)
        try:
            yield routed
        finally:
            routed.assign(None)
            self._open.remove(routed)

    @contextlib.contextmanager
    def _surviving_death(self, routed: _RoutedRequest) -> Iterator[None]:
        try:
            yield
        except ReplicaLostError as loss:
            routed.assign(None)
            routed.deaths += 1
            if routed.deaths >= _MAX_DEATHS:
                raise ServerError(
                    f"{routed.deaths} replicas died while they held this request, which may be "
                    f"the cause. {loss}"
                ) from None

    async def _assign(self, routed: _RoutedRequest) -> Link | None:
        """None if the request has been aborted."""
        fleet = self._fleet
        if routed.deaths and fleet.committing.locked():
            # Its next replica may not have the weights yet that its last one had.
            async with fleet.committing:
                pass
        await fleet.wait_for_replica(unless=lambda: routed.aborted or fleet.desired.lost)
        if routed.aborted:
            return None
        if fleet.desired.lost:
            raise UnavailableError(WEIGHTS_LOST)
        links = {link.index: link for link in fleet.ready}
        loads = {index: link.load for index, link in links.items()}
        routed.assign(links[fleet.routing.choose(routed.prefixes, loads)])
        return routed.link
