"""A network between a test's client and its server, on loopback, that the test can cut."""

import contextlib
import math
import socket
import threading


class Relay:
    """It passes `budget` more bytes to the server, then cuts once. Replies pass unless `mute`."""

    def __init__(self, server_address):
        host, port = server_address.rsplit(":", 1)
        self._server = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.budget, self.passed, self.mute = math.inf, 0, False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends the connections that are open. New ones work."""
        sockets, self._sockets, self.budget = self._sockets, [], math.inf
        for end in sockets:
            _end(end)
        self.mute = False

    def close(self):
        _end(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._server)
                self._sockets += ends
                for arguments in (*ends, True), (*ends[::-1], False):
                    arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass, args=arguments, daemon=True).start()

    def _pass(self, source, target, to_server):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if to_server and len(data) > self.budget:
                    target.sendall(data[: self.budget])
                    self.cut()
                elif to_server:
                    self.budget -= len(data)
                    self.passed += len(data)
                    target.sendall(data)
                elif not self.mute:
                    target.sendall(data)
        _end(target)


def _end(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
