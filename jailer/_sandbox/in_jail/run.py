"""Runs a script as `python script.py` would. The script comes first on stdin, and its input follows.

This runs in the jail, under whichever Python the jail has (3.8 or later), and imports nothing of jailer.
"""

import marshal
import os
import sys

last_environment: "dict[str, str] | None" = None


def read_exactly(size: int) -> bytes:
    chunks = []
    while size:
        chunks.append(os.read(0, min(size, 1 << 20)))
        if not chunks[-1]:
            os._exit(0)  # the caller no longer needs this interpreter
        size -= len(chunks[-1])
    return b"".join(chunks)


def set_environment(environment: "dict[str, str]") -> None:
    global last_environment
    if environment != last_environment:
        os.environ.clear()
        os.environ.update(environment)
        last_environment = environment


def receive() -> "tuple[str, bytes]":
    path, source, environment = marshal.loads(read_exactly(int.from_bytes(read_exactly(8), "little")))
    if environment is not None:  # for a fork, which has its server's
        set_environment(environment)
    try:
        with open(path, "wb") as file:  # tracebacks, inspect and multiprocessing read it
            file.write(source)
    except OSError:  # /tmp is full, and the script may be the one that makes room
        import linecache

        linecache.cache[path] = (len(source), None, source.decode(errors="replace").splitlines(True), path)
    sys.argv[:] = [path]
    sys.path[: sys.path[0] == os.path.dirname(__file__)] = [os.getcwd()]
    return path, source


def execute(path: str, source: bytes) -> None:
    main = type(sys)("__main__")
    loader = type(sys.modules["__main__"].__loader__)("__main__", path)  # type: ignore[call-arg]
    vars(main).update(__file__=path, __cached__=None, __builtins__=sys.modules["builtins"], __loader__=loader)
    sys.modules["__main__"] = main
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.excepthook = lambda *_: None
        raise  # for the exit status, which Python derives from the kind of error


if __name__ == "__main__":
    itself = sys.modules["__main__"]  # kept, or replacing it would clear these functions' globals
    execute(*receive())
