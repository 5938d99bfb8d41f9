"""A socket pair between rank 0 and another rank, which no other process can reach."""

import pickle
import socket
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """One thread uses it. Its methods raise `OSError` once the other end is gone or too slow."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.socket.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def receive(self) -> Any:
        length = self.receive_into(memoryview(bytearray(_LENGTH_BYTES)))
        return pickle.loads(
            self.receive_into(memoryview(bytearray(int.from_bytes(length, "little"))))
        )

    def send_bytes(self, data: memoryview) -> None:
        self.socket.sendall(data)

    def receive_into(self, buffer: memoryview) -> memoryview:
        """Fills the whole buffer, and returns it."""
        rest = buffer
        while rest:
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionResetError("the other process has ended")
            rest = rest[count:]
        return buffer
