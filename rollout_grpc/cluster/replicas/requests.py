"""Sends each request to a replica, and on to another if that one dies."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rollout_grpc.cluster.replicas.fleet import Fleet
from rollout_grpc.cluster.replicas.link import Link, ReplicaLostError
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

    def place(self, link: Link | None) -> None:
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
        self._journeys: set[_RoutedRequest] = set()

    @property
    def unplaced(self) -> int:
        return sum(journey.sequences for journey in self._journeys if not journey.link)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Sample, None]:
        if request.sampling.seed is None:  # A sample that moves goes on with the same draws.
            sampling = replace(request.sampling, seed=secrets.randbits(64))
            request = replace(request, sampling=sampling)
        sent: dict[int, list[int]] = {}
        finished: set[int] = set()
        cuts_at_start = None
        with self._journey(request, request.n) as journey:
            while link := await self._place(journey):
                if cuts_at_start not in (None, self._cuts(request.adapter)):
                    break  # It had to end under weights that are gone now.
                with self._surviving(journey):
                    async with contextlib.aclosing(link.stream("generate", request)) as pieces:
                        async for piece in pieces:
                            cuts_at_start = cuts_at_start or self._cuts(request.adapter)
                            sent.setdefault(piece.index, []).extend(piece.token_ids)
                            if piece.finish_reason:
                                finished.add(piece.index)
                                del sent[piece.index]
                                journey.finish_one()
                            yield piece
                if not journey.sequences:
                    return
                if sent or finished:
                    unfinished = (index for index in range(request.n) if index not in finished)
                    resume = tuple(Resumption(i, tuple(sent.get(i, ()))) for i in unfinished)
                    # Its weights have come already, and a later label may be lower.
                    request = replace(request, resume=resume, min_policy_version=0)
            prompt_tokens = len(request.prompt_token_ids)
            for index in (index for index in range(request.n) if index not in finished):
                yield Sample(
                    index=index, finish_reason=FinishReason.ABORT, prompt_tokens=prompt_tokens
                )

    async def score(self, request: ScoreRequest) -> AsyncGenerator[Scores, None]:
        start, began_under = request.start, None
        with self._journey(request, 1) as journey:
            while link := await self._place(journey):
                moved = start > request.start
                rest = replace(request, start=start, first_start=request.start)
                with self._surviving(journey):
                    async with contextlib.aclosing(link.stream("score", rest)) as pieces:
                        async for piece in pieces:
                            under = piece.policy_version, self._weights_mark(request.adapter)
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
        chosen = [j for j in self._journeys if request_id in (None, j.request_id) and not j.aborted]
        for journey in chosen:
            journey.aborted = True
        unplaced = sum(journey.sequences for journey in chosen if not journey.link)
        self._fleet.notify()
        ended: list[int] = await self._fleet.tell_all("abort", request_id)
        return unplaced + sum(ended)

    def _cuts(self, adapter: str) -> tuple[int, int]:
        return self._fleet.cuts[""], self._fleet.cuts[adapter]

    def _weights_mark(self, adapter: str) -> Any:
        """Differs after a commit, even if the label is the same."""
        agreed = self._fleet.agreed
        return agreed.commits, agreed.adapters.get(adapter)

    @contextlib.contextmanager
    def _journey(
        self, request: GenerateRequest | ScoreRequest, count: int
    ) -> Iterator[_RoutedRequest]:
        journey = _RoutedRequest(request.request_id, Prefixes.of(request), count)
        self._journeys.add(journey)
        try:
            yield journey
        finally:
            journey.place(None)
            self._journeys.remove(journey)

    @contextlib.contextmanager
    def _surviving(self, journey: _RoutedRequest) -> Iterator[None]:
        try:
            yield
        except ReplicaLostError as loss:
            journey.place(None)
            journey.deaths += 1
            if journey.deaths >= _MAX_DEATHS:
                raise ServerError(
                    f"{journey.deaths} replicas died while they held this request, which may be "
                    f"the cause. {loss}"
                ) from None

    async def _place(self, journey: _RoutedRequest) -> Link | None:
        """None if the request has been aborted."""
        fleet = self._fleet
        if journey.deaths and fleet.committing.locked():
            # Its next replica may not have the weights yet that its last one had.
            async with fleet.committing:
                pass
        await fleet.wait_for_replica(unless=lambda: journey.aborted or fleet.agreed.lost)
        if journey.aborted:
            return None
        if fleet.agreed.lost:
            raise UnavailableError(WEIGHTS_LOST)
        links = {link.index: link for link in fleet.ready}
        loads = {index: link.load for index, link in links.items()}
        journey.place(links[fleet.router.choose(journey.prefixes, loads)])
        return journey.link
