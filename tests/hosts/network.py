"""Hosts made of namespaces, on a switch of their own that leads nowhere else."""

import contextlib
import subprocess
import time

# The node's replica is then the first of the two that an update passes through.
IPS = {"node": "10.77.0.1", "head": "10.77.0.2", "trainer": "10.77.0.3"}
# Its own name and /dev/shm, or the hosts would find that they can share memory.
_ENTER = 'hostname "$0" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'


class Network:
    """Any process of root's that knows `name` can work the switch."""

    def __init__(self, name):
        self.name = name

    @contextlib.contextmanager
    def built(self):
        with contextlib.ExitStack() as stack:
            for part in ("switch", *IPS):
                subprocess.run(["ip", "netns", "add", namespace := self._of(part)], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", namespace])
            self._in("switch", "ip link add name hub up type bridge")
            for host, ip in IPS.items():
                peer = f"peer name eth0 netns {self._of(host)}"
                self._in("switch", f"ip link add name {host} up master hub type veth {peer}")
                self._in(host, f"ip address add {ip}/24 dev eth0")
                self._in(host, "ip link set dev eth0 up")
                self._in(host, "ip link set dev lo up")
            # So that an update lasts long enough to be cut in the middle.
            self._in("trainer", "tc qdisc add dev eth0 root tbf rate 100mbit burst 128k latency 1s")
            yield self

    def command(self, host, *command):
        inside = ["unshare", "--uts", "--mount", "sh", "-c", _ENTER, host]
        return ["ip", "netns", "exec", self._of(host), *inside, *map(str, command)]

    def cut(self, host):
        """Its packets vanish, and neither end is told."""
        self._in("switch", f"ip link set dev {host} nomaster")

    def mend(self, host):
        self._in("switch", f"ip link set dev {host} master hub")

    def traffic(self, host):
        """The bytes that it has sent, and those that it has received."""
        files = " ".join(f"/sys/class/net/eth0/statistics/{way}_bytes" for way in ("tx", "rx"))
        return tuple(map(int, self._in(host, f"cat {files}").split()))

    def wait_until_sent(self, host, count):
        while self.traffic(host)[0] < count:
            time.sleep(0.05)

    def _of(self, host):
        return f"{self.name}-{host}"

    def _in(self, host, line):
        return subprocess.check_output(["ip", "netns", "exec", self._of(host), *line.split()])
