"""Whether every rank can reach the server to send its own shard, and their clients if so."""

import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack

from rollout_client import RolloutClient
from rollout_client.retries import Attempts
from rollout_client.training.ranks import Ranks
from rollout_client.training.server import Server
from rollout_client.weights.calls import describe_weights
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.errors import RolloutError

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 10


class ShardSenders:
    """A run needs only its main process to reach the server, so the others may not be able to."""

    def __init__(self, ranks: Ranks, clients: ExitStack) -> None:
        self._ranks, self._clients = ranks, clients
        self._client: RolloutClient | None = None
        self._is_known = False

    def client(self, server: Callable[[], Server]) -> RolloutClient | None:
        """Every rank calls this, and all or none get one. Only the main one calls `server`."""
        if not self._is_known:
            self._find_out(server)
        return self._client

    def _find_out(self, server: Callable[[], Server]) -> None:
        ranks = self._ranks
        target = ranks.on_main(lambda: server().target())
        # The trainer's own server listens only on its machine, and its token is to stay there.
        if target.token and len(set(ranks.gather(socket.gethostname()))) > 1:
            self._is_known = True
            return
        token = ranks.on_main(lambda: server().write_token)
        client: RolloutClient | None = None
        try:
            client = RolloutClient(
                target.address, timeout=target.timeout, token=token, tls=target.tls
            )
            self._clients.enter_context(client)
            found = _instance_of(client), ""
        except RolloutError as error:
            found = "", str(error)
        instances, errors = zip(*ranks.gather(found), strict=True)
        self._is_known = bool(instances[0])  # Or else the server is away, and tells us nothing.
        if self._is_known and len(set(instances)) == 1:
            self._client = client
        elif self._is_known and ranks.is_main:
            rank = next(rank for rank, other in enumerate(instances) if other != instances[0])
            logger.warning(
                "The main process gathers and sends all weights, which is slower, since rank %d "
                "cannot send its own. %s",
                *(rank, errors[rank] or f"It finds another server at {target.address}."),
            )


def _instance_of(client: RolloutClient) -> str:
    """It raises unless the client may write, which describing the weights also takes."""
    connection = client._connection
    attempts = Attempts(connection, _PROBE_SECONDS, "describing its weights")
    describe_weights(connection, attempts, Cancellation())
    return client.info(timeout=_PROBE_SECONDS).instance_id
