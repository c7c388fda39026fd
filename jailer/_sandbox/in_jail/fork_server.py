"""An interpreter that imports modules once, and then forks itself into one jail after another.

    server   stays outside every jail, and never sees a script
    parent   its fork; enters the jail's namespaces, forks again, and reports that child's end
    child    confines itself with the steps that any command goes through, and runs the script

This runs under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import io
import os
import select
import signal
import socket
import struct
import sys
import traceback
import warnings
from typing import Any

CONTROL_FD, CHANNEL_FD = 3, 9
RECORD_EXITED, SYS_PIDFD_OPEN = 5, 434
FOLDER = os.path.dirname(__file__)

libc = ctypes.CDLL(None)
obey = ctypes.PyDLL(f"{FOLDER}/steps.so").jailer_obey
ahead: Any = importlib.import_module("ahead")
del sys.modules["ahead"], sys.path[0]


def fork() -> int:
    with warnings.catch_warnings():  # about threads, which numerical libraries stop for a fork themselves
        warnings.simplefilter("ignore")
        return os.fork()


def wait_for_a_jail() -> int:
    """Returns in the parent, with the socket on which its steps come."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the launcher blocks SIGCHLD, as init wants it
    channel = socket.socket(fileno=CHANNEL_FD)
    caller = libc.syscall(SYS_PIDFD_OPEN, os.getppid(), 0)
    try:
        for name in sys.argv[1:]:
            importlib.import_module(name)
    except BaseException:
        channel.sendall(traceback.format_exc().encode("utf-8", "replace")[-2000:])
        os._exit(1)
    ahead.flush()
    libc.fflush(None)
    gc.freeze()  # a collection in a fork would touch, and so copy, every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.sendall(b"\0")
    watched = select.poll()
    watched.register(channel, select.POLLIN)
    watched.register(caller, select.POLLIN)
    while all(fd != caller for fd, _ in watched.poll()):
        _, rights, _, _ = channel.recvmsg(1, socket.CMSG_LEN(4))
        if not rights:
            break
        worker: int = struct.unpack("i", rights[0][2])[0]
        with contextlib.suppress(OSError):  # the caller sees its socket close
            if fork() == 0:
                channel.detach()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return worker
        os.close(worker)
    os._exit(0)


def enter(worker: int) -> None:
    """Returns in the child, confined."""
    if obey(worker) != 0:
        os._exit(1)
    child = fork()
    if child:
        _, status = os.waitpid(child, 0)
        os.write(CONTROL_FD, struct.pack("7i", RECORD_EXITED, 0, 0, status, 0, 0, 0))
        os._exit(0)
    if obey(CONTROL_FD) != 0:
        os._exit(127)


def reset_after_fork() -> None:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):  # the old ones believe they are on /dev/null
        old = getattr(sys, f"__{name}__")
        raw: Any = open(fd, "wb" if fd else "rb", 0 if fd and old.write_through else -1, closefd=False)  # noqa: SIM115
        getattr(raw, "raw", raw).name = f"<{name}>"
        new = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", old.line_buffering, old.write_through)
        new.mode = old.mode  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    # Python's `random` reseeds itself at a fork.
    for module in ("numpy.random", "torch"):
        if module in sys.modules:
            sys.modules[module].seed()
    if "multiprocessing.process" in sys.modules:
        sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
    sys.path_importer_cache = {path: finder for path, finder in sys.path_importer_cache.items() if finder}


if __name__ == "__main__":
    itself = sys.modules["__main__"]  # kept, or replacing it would clear these functions' globals
    enter(wait_for_a_jail())
    reset_after_fork()
    ahead.serve()
