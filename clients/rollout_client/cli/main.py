"""Runs one command, and turns however it ends into an exit status."""

import os
import sys
from collections.abc import Sequence

from rollout_client import RolloutClient, RolloutError
from rollout_client.cli.arguments import parse_arguments
from rollout_client.cli.output import Output


def main(words: Sequence[str]) -> int:
    arguments = parse_arguments(words)
    output = Output(as_json=arguments.json)
    try:
        with RolloutClient(arguments.address, timeout=arguments.timeout) as client:
            arguments.run(client, arguments, output)
    except RolloutError as error:
        output.error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Or else Python fails once more, when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
