"""The commands that steer a server. Each docstring is its command's help."""

from argparse import Namespace

from rollout_client import RolloutClient, SleepLevel
from rollout_client.cli.output import Output, counted


def unload(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Forget an adapter."""
    client.unload_adapter(arguments.name)
    output.result({"unloaded": arguments.name}, f"Unloaded the adapter {arguments.name!r}.")


def pause(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Stop computing for a while. Requests wait."""
    lease = arguments.lease_seconds
    client.pause(lease)
    output.result({"paused": True, "lease_seconds": lease}, f"Paused for up to {lease:g} s.")


def resume(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """End a pause."""
    client.resume()
    output.result({"paused": False}, "Resumed.")


def abort(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """End samples now. They return what they have."""
    count = client.abort_all() if arguments.all else client.abort(arguments.request_id)
    output.result({"aborted": count}, f"Aborted {counted(count, 'sequence')}.")


def sleep(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Free the cache, or the weights too. Requests wait."""
    client.sleep(arguments.level)
    # A deeper sleep stays as deep as it was.
    level = client.info().sleep_level
    way_out = "a whole push" if level is SleepLevel.WEIGHTS else "wake"
    output.result({"sleep_level": level}, f"Asleep at level {level:d}, until {way_out}.")


def wake(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """End a sleep that kept the weights."""
    client.wake()
    output.result({"sleep_level": SleepLevel.AWAKE}, "Awake.")
