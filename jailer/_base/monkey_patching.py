"""Says what to do where gevent or eventlet has replaced a function that jailer cannot do without."""

import _thread
import os
import select

from .errors import UnsupportedError

_ADVICE = (
    "cannot work under this monkey-patching by gevent or eventlet. Use jailer in a process that is not "
    "patched, or patch with os=False, select=False, socket=False, thread=False"
)


def require_plain_reads() -> None:
    if not hasattr(select, "poll") or _is_replaced(os.read):
        raise UnsupportedError(f"a jail {_ADVICE}")


def require_real_threads(purpose: str) -> None:
    if _is_replaced(select.poll) or _is_replaced(_thread.start_new_thread):
        raise UnsupportedError(f"{purpose} needs a thread of its own, and {_ADVICE}")


def _is_replaced(function: object) -> bool:
    return str(function.__module__).startswith(("gevent", "eventlet"))
