"""The commands that send, load and check weights. Each docstring is its command's help."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import filesize, progress

from rollout_client import RolloutClient, VerifyOptions
from rollout_client.cli.output import Output
from rollout_grpc.core.peft_folders import is_adapter_folder


def push(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Serve the weights in a folder, all or nothing."""
    with _progress_bar("Sending", output) as report:
        update = client.push_weights(
            arguments.folder,
            policy_version=arguments.policy_version,
            in_flight=arguments.in_flight,
            shared_memory=arguments.shared_memory,
            delta=False,  # It would keep a copy of every tensor, for a next push that never comes.
            **_options(arguments, report),
        )
    transport = " through shared memory" if update.shared_memory else ""
    output.result(
        update,
        f"Serving {_named(update.adapter)} as version {update.policy_version}. "
        f"Sent {filesize.decimal(update.bytes_received)}{transport}; "
        f"generation stood still for {update.stall_seconds * 1000:.1f} ms.",
    )


def load(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Have the server read a folder from under its --weights-root, all or nothing."""
    update = client.load_weights(
        arguments.path,
        adapter=arguments.adapter,
        policy_version=arguments.policy_version,
        in_flight=arguments.in_flight,
        partial=arguments.partial,
    )
    output.result(
        update,
        f"Serving {_named(update.adapter)} as version {update.policy_version}. "
        f"Read {filesize.decimal(update.bytes_received)}; "
        f"generation stood still for {update.stall_seconds * 1000:.1f} ms.",
    )


def verify(client: RolloutClient, arguments: Namespace, output: Output) -> None:
    """Check that the served weights are a folder's."""
    with _progress_bar("Comparing", output) as report:
        options = _options(arguments, report)
        version = client.verify_weights(arguments.folder, **options)
    adapter = options.get("adapter") or ""
    output.result(
        {"policy_version": version, "adapter": adapter},
        f"The folder matches {_named(adapter)} being served, version {version}.",
    )


def _options(arguments: Namespace, report: Callable[[int, int | None], None]) -> VerifyOptions:
    options = VerifyOptions(partial=arguments.partial, progress=report)
    if arguments.adapter is not None:
        options["adapter"] = arguments.adapter
    elif is_adapter_folder(arguments.folder):
        options["adapter"] = os.path.basename(os.path.abspath(os.path.expanduser(arguments.folder)))
    return options


def _named(adapter: str) -> str:
    return f"the adapter {adapter!r}" if adapter else "the weights"


@contextmanager
def _progress_bar(doing: str, output: Output) -> Iterator[Callable[[int, int | None], None]]:
    if not output.notes.is_terminal:  # In older rich, even a disabled bar prints an empty line.
        yield lambda done, total: None
        return
    with progress.Progress(
        progress.TextColumn(doing),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=output.notes,
        transient=True,
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
