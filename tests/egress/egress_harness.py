"""A stand-in for a Sandbox: bare namespaces around a Broker."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from jailer._egress.broker import Broker
from jailer._policy import network
from jailer._policy.converters import Origin

_HOLDER = """
import os, socket, subprocess, sys
channel, etc = socket.socket(fileno=0), sys.argv[1]
script = 'ip link set lo up; mount --rbind /etc "$0/.host"; mount --rbind "$0" /etc'
subprocess.run(["sh", "-ec", script, etc], check=True)
channel.send(b"ready")
while kinds := channel.recv(1024):
    made = [socket.socket(family, kind) for family, kind in zip(kinds[::2], kinds[1::2])]
    socket.send_fds(channel, [b"."], [sock.fileno() for sock in made])
    for sock in made:
        sock.close()
"""
_OWN = {
    "hosts": f"127.0.0.1 localhost {socket.gethostname()}\n".encode(),
    "nsswitch.conf": b"passwd: files\nhosts: files dns\n",
}
_SHARED = ("alternatives", "ssl", "ld.so.cache", "passwd", "group", "java", "python3")


class Denial(NamedTuple):
    kind: str
    target: str
    hint: str


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str
    denials: list[Denial]


class Namespaces:
    """A user, network and mount namespace with `files` in its /etc, which hands out sockets."""

    def __init__(self, folder, files):
        etc = folder / "etc"
        (etc / ".host").mkdir(parents=True)
        for name in os.listdir("/etc"):
            if name.startswith(_SHARED):
                (etc / name).symlink_to(f".host/{name}")
        for name, content in (
            _OWN | {path.removeprefix("/etc/"): data for path, data in files.items()}
        ).items():
            (etc / name).parent.mkdir(exist_ok=True)
            (etc / name).write_bytes(content)
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = ["unshare", "-Urnm", sys.executable, "-ISc", _HOLDER, etc]
            self._holder = subprocess.Popen(
                command, stdin=theirs, env={"PATH": "/usr/bin:/usr/sbin:/bin:/sbin"}
            )
        assert self._channel.recv(8) == b"ready"
        self.enter = ["nsenter", "-t", str(self._holder.pid), "-U", "-n", "-m", "--preserve-credentials"]

    def make_sockets(self, kinds):
        with self._lock:
            self._channel.send(bytes(number for kind in kinds for number in kind))
            _, descriptors, _, _ = socket.recv_fds(self._channel, 1, len(kinds))
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]

    def close(self):
        self._channel.close()
        self._holder.kill()
        self._holder.wait()


class Box:
    def __init__(self, folder, *, allow_hosts=(), resolve=(), secrets=(), on_denied=None):
        self._decisions = []
        self._broker = Broker(
            network.allow_hosts(allow_hosts, Origin("allow_hosts", None)),
            network.resolve(resolve, Origin("resolve", None)),
            network.secrets(secrets, Origin("secrets", None)),
            on_denied=on_denied,
            on_decision=self._decisions.append,
        )
        self.allow, self.disconnect = self._broker.allow, self._broker.disconnect
        self._home = folder / "home"
        self._home.mkdir()
        self._namespaces = Namespaces(folder, self._broker.files())
        self._broker.start(self._namespaces.make_sockets)

    def run(self, command):
        argv = ["bash", "-c", command] if isinstance(command, str) else command
        path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
        before = len(self._decisions)
        done = subprocess.run(
            [*self._namespaces.enter, "env", "-C", self._home, *argv],
            env={"PATH": path, "HOME": str(self._home), **self._broker.environment()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
        denials = (Denial("network", d.target, d.hint) for d in self._decisions[before:] if not d.allowed)
        output = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        return Result(done.returncode, *output, list(dict.fromkeys(denials)))

    def write_file(self, path, data):
        (self._home / path).write_bytes(data.encode() if isinstance(data, str) else data)

    def close(self):
        self._broker.close()
        self._namespaces.close()
