import errno
import os
import sys

import pytest

from rollout_grpc.wire import shared_memory
from rollout_grpc.wire.shared_memory import Ring

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "_FOLDER", tmp_path)
    return tmp_path


def test_both_ends_see_one_ring_and_leave_no_file(folder):
    server = Ring.create()
    assert (folder / server.name).stat().st_mode & 0o777 == 0o600
    sender = Ring.attach(server.name)
    assert not list(folder.iterdir())
    sender.slot(3)[-2:] = b"ok"
    sender.mark_full(3)
    assert (server.slot(3)[-2:], server.is_free(3), server.is_free(2)) == (b"ok", False, True)


def test_a_full_folder_gives_no_ring(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert Ring.create() is None
    assert not list(folder.iterdir())


def test_a_server_cannot_make_the_sender_write_to_another_file(folder):
    other = folder / "checkpoint"
    other.write_bytes(bytes(20 << 20))
    link = folder / f"rollout-grpc-{'0' * 32}"
    link.symlink_to(other)
    for name in ("", other.name, str(other), link.name, f"rollout-grpc-{'1' * 32}"):
        assert Ring.attach(name) is None
    assert other.exists()
