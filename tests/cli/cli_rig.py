"""Runs the real `jailer` command."""

import contextlib
import subprocess
import sys
from subprocess import DEVNULL, PIPE

# Without cgroups every run would add a warning to stderr.
JAILER = [sys.executable, "-W", "ignore:no cgroup is available", "-m", "jailer"]
PATIENCE = 60


def cli(*arguments, before=(), **options):
    options = {"stdout": PIPE, "stderr": PIPE, "text": True, "timeout": PATIENCE} | options
    if "input" not in options:
        options.setdefault("stdin", DEVNULL)
    return subprocess.run([*before, *JAILER, *arguments], **options)


@contextlib.contextmanager
def started(*arguments, **options):
    options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE} | options
    with subprocess.Popen([*JAILER, *arguments], **options) as process:
        try:
            yield process
        finally:
            process.kill()
