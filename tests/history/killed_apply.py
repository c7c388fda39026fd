"""Applies pickled changes, and is killed at one step. Usage: python killed_apply.py PICKLE STEP WHO

A step is a write to a file or a folder, or the moment before or after a process starts. WHO is "caller",
"group" or "children", which means the caller and all its descendants. If the step never comes, the number of
steps is printed. The process's id is left in the file `pid`, beside the pickle.
"""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def descendants(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            for child in (task / "children").read_text().split():
                found += [int(child), *descendants(child)]
    return found


def step():
    global steps
    steps += 1
    if steps != fatal_step:
        return
    if who == "group":
        os.killpg(0, signal.SIGKILL)
    for pid in descendants(os.getpid()) if who == "children" else ():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def counted(call, *, after=False):
    def wrapper(*arguments, **options):
        step()
        result = call(*arguments, **options)
        if after:
            step()
        return result

    return wrapper


if __name__ == "__main__":
    changes = pickle.loads(Path(sys.argv[1]).read_bytes())
    steps, fatal_step, who = 0, int(sys.argv[2]), sys.argv[3]
    Path(sys.argv[1]).with_name("pid").write_text(str(os.getpid()))
    for name in ("write", "rename", "replace", "link", "unlink", "mkdir", "rmdir"):
        setattr(os, name, counted(getattr(os, name)))
    subprocess.Popen.__init__ = counted(subprocess.Popen.__init__, after=True)
    changes.apply()
    print(steps)
