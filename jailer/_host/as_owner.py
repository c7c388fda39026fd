"""Gives an ordinary caller a root's rights over the files of its own ids and its subordinate ones.

Those rights exist only in a user namespace, which a process with threads cannot enter. So the work is done
by a helper process. In that namespace every id keeps the number that it has on the host.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._base.descriptors import Descriptor, own
from .._base.errors import SetupError, UnsupportedError
from .identity import roots_ids
from .ids import ID_COUNT
from .subids import listed_ids

T = TypeVar("T")

_CLONE_NEWUSER = 0x1000_0000
_HOLD = f"import ctypes, os; os.write(1, b'%d' % ctypes.CDLL(None).unshare({_CLONE_NEWUSER})); os.read(0, 1)"
_SERVE = f"import sys; sys.path += sys.argv[3:]; from {__name__} import _serve; _serve(*sys.argv[1:3])"

_namespaces: dict[tuple[int, int], Descriptor | None] = {}
_is_helper = False


def as_owner(function: Callable[..., T], *arguments: Any, fds: Sequence[int] = ()) -> T:
    """Call a module's function. Arguments, result and errors are pickled; `fds` keep their numbers."""
    if _is_helper or roots_ids():
        return function(*arguments)
    import pickle
    import subprocess

    namespace = owners_namespace()
    given = [*fds, namespace.number] if namespace else [*fds]
    where = str(namespace.number if namespace else -1)
    # An editable install of jailer is on no path. The standard library comes before all of these.
    paths = [__file__.rsplit("/", 3)[0], *filter(os.path.isabs, sys.path)]
    command = [_python(), "-I", "-S", "-c", _SERVE, where, str(os.getpid()), *paths]
    request = pickle.dumps((function, arguments))
    done = subprocess.run(command, input=request, capture_output=True, pass_fds=given, start_new_session=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
        raise SetupError(f"the helper that handles the files of a jail's users failed: {cause}")
    result, error = pickle.loads(done.stdout)
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def owners_namespace() -> Descriptor | None:
    """A user namespace with the caller's ids and its subordinate ones. It is made once, and kept."""
    key = os.geteuid(), os.getegid()
    if key not in _namespaces:
        firsts = listed_ids(key[0])
        _namespaces.setdefault(key, firsts and _new_namespace(key, firsts))
    return _namespaces[key]


def _new_namespace(caller: tuple[int, int], firsts: tuple[int, int]) -> Descriptor | None:
    import shutil
    import subprocess

    programs = [shutil.which(f"new{kind}idmap", path=os.defpath) for kind in "ug"]
    if None in programs:
        return None
    command, pipe = [_python(), "-I", "-S", "-c", _HOLD], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, bufsize=0) as holder:
        try:
            assert holder.stdout
            if holder.stdout.read(1) != b"0":
                return None
            for program, own_id, first in zip(programs, caller, firsts, strict=True):
                words = (program, holder.pid, own_id, own_id, 1, first, first, ID_COUNT - 1)
                if subprocess.run([*map(str, words)], capture_output=True).returncode:
                    return None
            return own(os.open, f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
        finally:
            holder.kill()


def _python() -> str:
    if not sys.executable:
        raise UnsupportedError("the files of a jail's users need sys.executable, and this Python is embedded")
    return sys.executable


def _serve(namespace: str, caller: str) -> None:
    """The helper's main function."""
    import ctypes
    import pickle
    import select
    import threading

    from .._base.syscalls import pidfd_open

    global _is_helper
    _is_helper = True
    libc, uid, gid = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWUSER) if namespace == "-1" else libc.setns(int(namespace), _CLONE_NEWUSER):
        raise OSError(ctypes.get_errno(), "it could not enter a user namespace")
    settings = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in settings.items() if namespace == "-1" else ():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)

    def end_with_caller() -> None:
        with contextlib.suppress(ProcessLookupError):
            poller = select.poll()
            poller.register(pidfd_open(int(caller)), select.POLLIN)
            poller.poll()
        os._exit(1)

    threading.Thread(target=end_with_caller, daemon=True).start()
    function, arguments = pickle.load(sys.stdin.buffer)
    answer: tuple[object, Exception | None]
    try:
        answer = function(*arguments), None
    except Exception as error:
        answer = None, error
    pickle.dump(answer, sys.stdout.buffer)
