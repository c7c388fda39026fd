"""Measures what a jail costs its caller, which is a child process with a limit of its own."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from typing import Any, NamedTuple

# A program that makes `count` names for one file, beneath a chain of `folders`.
DEEP = """
for name in {folders}: os.mkdir(name); os.chdir(name)
open("f", "w").close()
for number in range({count}): os.link("f", str(number))
"""
_CALLER = """
import json, os, resource, sys, warnings
from pathlib import Path
import jailer

def memory(field):
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) >> 10

def fill(box, code):
    result = box.run_python("import os, struct, zlib, hashlib\\n" + code)
    assert result.ok, result.explain() + result.stderr

def refusal(call):
    try:
        call()
    except (jailer.JailerError, OSError) as error:
        return str(error)

warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
code, program, options = json.load(sys.stdin)
with jailer.Sandbox(**options) as box:
    if program:
        fill(box, program)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, answer = memory("VmRSS:"), None
    exec(code)
    print(json.dumps([answer, memory("VmHWM:") - before]))
"""


class Cost(NamedTuple):
    answer: Any
    mib: int  # by which the caller grew at its peak


def cost(code, program="", **options):
    """Runs the Python `program` in a sandbox, and then `code` in its caller, which has `box` and sets `answer`."""
    request = json.dumps([textwrap.dedent(code), textwrap.dedent(program), options], default=os.fspath)
    with tempfile.TemporaryDirectory() as folder:
        command, env = [sys.executable, "-c", _CALLER], os.environ | {"TMPDIR": folder}
        child = subprocess.run(command, input=request, env=env, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-2000:]
    return Cost(*json.loads(child.stdout))
