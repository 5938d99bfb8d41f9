"""Finds out what became of a commit whose reply never came."""

import contextlib

from rollout_client.connection import Connection
from rollout_client.retries import Attempts
from rollout_client.weights.calls import UpdateCall
from rollout_client.weights.cancellation import Cancellation
from rollout_grpc.core.errors import (
    ConflictError,
    InvalidRequestError,
    RolloutError,
    UnavailableError,
)
from rollout_grpc.core.weights import WeightUpdate
from rollout_grpc.v1 import rollout_pb2 as pb

# The lost call keeps its turn until the server gives it up, within a minute. A try waits a second.
_TRIES = 75


def recover_reply(
    lost: RolloutError,
    connection: Connection,
    manifest: pb.WeightManifest,
    attempts: Attempts,
    cancellation: Cancellation,
) -> WeightUpdate:
    """Commits again under the same id, with no tensors.

    If the first commit was made, the server repeats its reply. If not, it refuses the empty update.
    """
    manifest.want_shared_memory, manifest.senders = False, 1
    for _ in range(_TRIES if isinstance(lost, UnavailableError) else 0):
        cancellation.check()
        try:
            call = UpdateCall.open(connection, manifest, attempts, cancellation)
            with contextlib.closing(call):
                return call.commit()
        except ConflictError:
            continue
        except InvalidRequestError:
            raise type(lost)(f"{lost} The update was not committed. Push it again.") from None
        except RolloutError:
            break
    raise type(lost)(
        f"{lost} The update may have been committed. To have it served exactly once, push it "
        f"again with update_id={manifest.update_id!r}."
    ) from None
