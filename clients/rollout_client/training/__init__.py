"""What any trainer needs of a rollout server. Importing it imports no trainer, and not torch.

`LocalServer` runs a server as a child process. `Server` holds one of those, or an address: it waits
for the server, connects to it, and starts a child again if it dies.
"""

from rollout_client.training.local_server import LocalServer
from rollout_client.training.server import Server

__all__ = ["LocalServer", "Server"]
