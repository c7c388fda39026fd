"""The peak memory of a `jailer` command."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from .baselines import bare
from .harness import succeeded

# The process reports for itself. The peak that wait4 gives starts from that of the parent, which is larger.
_PROGRAM = """
import atexit, runpy
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
runpy.run_module("jailer", run_name="__main__")
"""


def peak_mebibytes(*arguments: str | Path, env: Mapping[str, str] | None = None) -> float:
    result = bare([sys.executable, "-c", _PROGRAM, *arguments], env=env)()
    succeeded(result)
    return int(result.stdout.split()[-1]) / 1024
