"""An interpreter that imports modules once, and then forks itself into one jail after another.

    server   stays outside every jail, and never sees a script
    helper   enters the jail's namespaces, forks the server, and reports that fork's end; see native/library.c
    fork     confines itself with the steps that any command goes through, and runs the script

This runs under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import io
import os
import select
import sys

CONTROL_FD, CHANNEL_FD = 3, 9
SYS_PIDFD_OPEN, SIGCHLD, SIG_IGN = 434, 17, 1
FOLDER = os.path.dirname(__file__)

# A fork pays for each page that it touches, so all that can be done in the server is done here.
libc, steps = ctypes.CDLL(None), ctypes.PyDLL(f"{FOLDER}/steps.so")
obey, after_fork = steps.jailer_obey, ctypes.pythonapi.PyOS_AfterFork_Child
ahead = importlib.import_module("ahead")
del sys.modules["ahead"], sys.path[0]


def import_modules() -> None:
    environment = dict(os.environ)
    try:
        for name in sys.argv[1:]:
            importlib.import_module(name)
    except BaseException:
        os.write(CHANNEL_FD, __import__("traceback").format_exc().encode("utf-8", "replace")[-2000:])
        os._exit(1)
    ahead.flush()
    libc.fflush(None)
    ahead.runner.set_environment(environment)
    sys.path_importer_cache = {path: finder for path, finder in sys.path_importer_cache.items() if finder}


def open_streams_for_forks() -> None:
    """The server's own streams believe that they are on /dev/null, while a fork has pipes."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old, null, pipe = getattr(sys, f"__{name}__"), os.dup(fd), os.pipe()
        os.dup2(pipe[fd > 0], fd)
        raw = open(fd, "wb" if fd else "rb", 0 if fd and old.write_through else -1, closefd=False)  # noqa: SIM115
        getattr(raw, "raw", raw).name = f"<{name}>"  # type: ignore[misc]
        new = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", old.line_buffering, old.write_through)
        new.mode = old.mode  # type: ignore[misc]
        streams.append((name, f"__{name}__", new, old))
        os.dup2(null, fd)
        for spare in (null, *pipe):
            os.close(spare)


def serve(caller: int) -> None:
    """Returns in a fork that is in a jail's namespaces."""
    libc.signal(SIGCHLD, ctypes.c_void_p(SIG_IGN))  # behind Python's back, since each fork has the default
    gc.freeze()  # a collection in a fork would touch, and so copy, every page
    os.write(CHANNEL_FD, b"\0")
    watched = select.poll()
    watched.register(CHANNEL_FD, select.POLLIN)
    watched.register(caller, select.POLLIN)
    while all(fd != caller for fd, _ in watched.poll()):
        ctypes.pythonapi.PyOS_BeforeFork()  # as os.fork does
        outcome = steps.jailer_fork_into_jail(CHANNEL_FD)
        if outcome == 0:
            after_fork()
            return
        ctypes.pythonapi.PyOS_AfterFork_Parent()
        if outcome < 0:
            break
    os._exit(0)


def reset_after_fork() -> None:
    for name, original, new, _ in streams:
        setattr(sys, name, new)
        setattr(sys, original, new)
    # Python's `random` reseeds itself at a fork.
    for module in ("numpy.random", "torch"):
        if module in sys.modules:
            sys.modules[module].seed()
    if "multiprocessing.process" in sys.modules:
        sys.modules["multiprocessing.process"].current_process().authkey = os.urandom(32)


if __name__ == "__main__":
    itself = sys.modules["__main__"]  # kept, or replacing it would clear these functions' globals
    streams: list[tuple[str, str, object, object]] = []
    __import__("_signal").pthread_sigmask(2, [])  # SIG_SETMASK: the launcher blocks SIGCHLD, as init wants
    caller = libc.syscall(SYS_PIDFD_OPEN, os.getppid(), 0)
    import_modules()
    open_streams_for_forks()
    ahead.prepare()
    serve(caller)
    if obey(CONTROL_FD) != 0:
        os._exit(127)
    reset_after_fork()
    ahead.serve()
