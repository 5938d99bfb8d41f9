"""What any trainer needs of a rollout server. Importing it imports no trainer, and not torch.

`LocalServer` runs a server as a child process. `Server` holds one of those, or an address: it waits
for the server, connects to it, and starts a child again if it dies. `PolicyServer`, which needs
torch, also keeps the server on a model's weights and checks parity. Its `Policy` samples from them.
"""

from typing import TYPE_CHECKING

from rollout_client.training.local_server import LocalServer
from rollout_client.training.policy import Policy
from rollout_client.training.server import Server

if TYPE_CHECKING:
    from rollout_client.training.policy_server import PolicyServer

__all__ = ["LocalServer", "Policy", "PolicyServer", "Server"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "PolicyServer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rollout_client.training.policy_server import PolicyServer

        return PolicyServer
