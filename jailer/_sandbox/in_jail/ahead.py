"""An interpreter that a pool starts before there is a script for it, and that ends quickly after one.

This runs in the jail, under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

import atexit
import gc
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

runner = __import__("run")
del sys.modules["run"]

REPLY_FD = 9

earlier: "set[str]" = set()  # the modules that were there before the script
fflush: "list[Callable[[None], int]]" = []


def flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = False
    return flushed


def new_modules() -> "list[str]":
    """Most scripts import nothing new, and to look at each name a fork would have to copy its page."""
    is_same = len(sys.modules) <= len(earlier) and next(reversed(sys.modules)) in earlier
    return [] if is_same else [name for name in list(sys.modules) if name not in earlier]


def find_fflush(modules: "list[str]") -> None:
    """C's streams need flushing only if one of these can write through them. In the standard library, only
    ctypes does."""
    files = (str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")) for name in modules)
    if not fflush and (
        "_ctypes" in modules or any(file.endswith(".so") and "/lib-dynload/" not in file for file in files)
    ):
        fflush.append(__import__("ctypes").CDLL(None).fflush)


def run_script() -> int:
    try:
        runner.execute(*runner.receive())
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def is_definition(value: object) -> bool:
    return issubclass(type(value), (type, type(sys), type(flush), str, int, float))


def finalize(code: int) -> int:
    """What Python does at exit, short of taking apart the modules that were there before the script."""
    threading = sys.modules.get("threading")
    if threading:
        threading._shutdown()
        threading.excepthook = lambda _: None  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    code = code if flush() else 120
    find_fflush(new_modules())
    for function in fflush:
        function(None)
    buffered = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in [item for item in gc.get_objects() if issubclass(type(item), buffered)]:
        try:  # noqa: SIM105 (contextlib is slow to import)
            file.flush()  # the collector may close a file before its buffer
        except Exception:
            pass
    file = None
    namespace = vars(sys.modules.pop("__main__"))
    objects = [name for name in namespace if name[:2] != "__" and not is_definition(namespace[name])]
    for name in reversed(objects):
        namespace[name] = None  # objects first, so that their __del__ still finds modules and classes
    del namespace
    for name in new_modules():
        del sys.modules[name]
    gc.collect()
    return code


def prepare() -> None:
    """Do now what the script would otherwise wait for."""
    compile("pass", "", "exec")  # the first call makes a hundred classes
    find_fflush(list(sys.modules))
    earlier.update(sys.modules)


def serve() -> None:
    """Never returns."""
    code = 1
    os.closerange(REPLY_FD, REPLY_FD + 1)  # which tells the caller that the interpreter is ready
    try:
        code = run_script()
        code = finalize(code)
    finally:
        flush()
        os._exit(code & 0xFF)


if __name__ == "__main__":
    itself = sys.modules["__main__"]  # kept, or replacing it would clear these functions' globals
    prepare()
    gc.freeze()
    serve()
