"""The caller's side of the Python programs in in_jail/."""

import functools
import marshal
import os

FOLDER = "/etc/jailer"  # in the jail
RUNNER, AHEAD = f"{FOLDER}/run.py", f"{FOLDER}/ahead.py"


@functools.cache
def source_of(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), "in_jail", name), "rb") as file:
        return file.read()


def installed(*names: str) -> tuple[tuple[str, bytes], ...]:
    """Those programs, as files of a JailSpec."""
    return tuple([(f"{FOLDER}/{name}", source_of(name)) for name in names])


def framed(message: object) -> bytes:
    """A message for one of them. Only this direction uses marshal: nothing from a jail is loaded with it."""
    data = marshal.dumps(message, 4)  # type: ignore[arg-type]
    return len(data).to_bytes(8, "little") + data
