"""Starts server processes by forking one that has imported torch and transformers already.

Those imports take some ten seconds, and the tests start dozens of servers.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

_PRELOADED = ("rollout_grpc.local_backend", "transformers.models.llama.modeling_llama")
_lock = threading.Lock()
_parent = None


def prepare():
    """Call it before any thread or gRPC channel exists."""
    global _parent
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM)
    if os.fork() == 0:
        ours.close()
        try:
            _answer(theirs)
        finally:
            os._exit(0)
    theirs.close()
    _parent = ours


def available():
    return _parent is not None


@contextlib.contextmanager
def running_module(module, *arguments):
    """Runs `python -m MODULE ARGUMENTS`, forked if that can be done, and kills it at the end."""
    arguments = list(map(str, arguments))
    if available():
        process = ForkedProcess(module, arguments, sys.__stderr__, dict(os.environ), None)
    else:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], stdin=-1)
    try:
        yield process
    finally:
        process.kill()
        process.stdin.close()
        process.wait()


class ForkedProcess:
    """Runs `python -m MODULE ARGUMENTS`, and offers what tests use of `subprocess.Popen`."""

    def __init__(self, module, arguments, output, env, cwd):
        reader, writer = os.pipe()
        self.stdin = open(writer, "wb")  # noqa: SIM115
        self.args = [module, *arguments]
        self.returncode = None
        request = {"argv": self.args, "env": env, "cwd": str(cwd or os.getcwd())}
        self.pid = _ask(request, [reader, output.fileno()])
        os.close(reader)

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (timeout or 1e9)
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _ask(request, descriptors=()):
    with _lock:
        socket.send_fds(_parent, [json.dumps(request).encode()], descriptors)
        return json.loads(_parent.recv(64))


def _answer(connection):
    ended = {}
    while True:
        raw, descriptors, _, _ = socket.recv_fds(connection, 1 << 17, 2)
        if not raw:
            return
        request = json.loads(raw)
        if pid := request.get("poll"):
            if pid not in ended and (status := os.waitpid(pid, os.WNOHANG))[0]:
                ended[pid] = os.waitstatus_to_exitcode(status[1])
            reply = ended.get(pid)
        elif (reply := os.fork()) == 0:
            connection.close()
            os._exit(_run(*descriptors, **request))
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(json.dumps(reply).encode())


def _run(stdin, output, argv, env, cwd):
    for source, target in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.argv = argv
    sys.modules.pop(argv[0], None)  # As in a new process, which has not imported it.
    # pytest imports an installed package that has a plugin through a hook, which runpy cannot use.
    sys.meta_path[:] = [f for f in sys.meta_path if not type(f).__module__.startswith("_pytest")]
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        with contextlib.suppress(OSError):
            print(stop.code)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
