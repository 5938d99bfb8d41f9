"""A real rollout server for the tests of a trainer. pytest finds the fixture by itself.

Every pytest run in the environment imports this package, so torch waits until it is needed.
"""

from rollout_client.testing.assertions import assert_serves
from rollout_client.testing.script import tool_call
from rollout_client.testing.server import MakeRolloutServer, RolloutServer
from rollout_client.testing.tiny import tiny_chat_model

__all__ = ["MakeRolloutServer", "RolloutServer", "assert_serves", "tiny_chat_model", "tool_call"]
