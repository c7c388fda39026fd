"""An interpreter that a pool starts before there is a script for it, and that ends quickly after one.

This runs in the jail, under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

import atexit
import gc
import io
import os
import sys

runner = __import__("run")
del sys.modules["run"]

REPLY_FD = 9


def flush() -> bool:
    flushed = True
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            flushed = False
    return flushed


def flush_c_streams() -> None:
    """Of the standard library, only ctypes writes through them."""
    files = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    if "_ctypes" in sys.modules or any(
        file.endswith(".so") and "/lib-dynload/" not in file for file in files
    ):
        __import__("ctypes").CDLL(None).fflush(None)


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


def finalize(code: int, earlier: "frozenset[str]") -> int:
    """What Python does at exit, short of taking apart the modules that were there before the script."""
    threading = sys.modules.get("threading")
    if threading:
        threading._shutdown()
        threading.excepthook = lambda _: None  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    code = code if flush() else 120
    flush_c_streams()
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
    for name in sys.modules.keys() - earlier:
        del sys.modules[name]
    gc.collect()
    return code


def serve() -> None:
    """Never returns."""
    earlier, code = frozenset(sys.modules), 1
    os.closerange(REPLY_FD, REPLY_FD + 1)  # which tells the caller that the interpreter is ready
    try:
        code = run_script()
        code = finalize(code, earlier)
    finally:
        flush()
        os._exit(code & 0xFF)


if __name__ == "__main__":
    itself = sys.modules["__main__"]  # kept, or replacing it would clear these functions' globals
    gc.freeze()
    serve()
