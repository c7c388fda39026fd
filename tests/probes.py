"""Small programs that tests run in jails. Each stops by itself if the limit under test fails."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

CALL = """
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def attempt(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"
def call(name, *arguments):
    return errno.errorcode[ctypes.get_errno()] if getattr(libc, name)(*arguments) < 0 else "ok"
"""

FORK_UNTIL_REFUSED = """
import errno, os, time
for count in range(200):
    try:
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
    except OSError as error:
        print(count, errno.errorcode[error.errno])
        break
"""


def touch_memory(megabytes):
    return f"held = [bytearray(b'x') * (1 << 20) for _ in range({megabytes})]"


def spin(seconds):
    return f"import time\nwhile time.process_time() < {seconds}: pass"


def out(result):
    assert result.ok, f"{result.explain()}\n{result.stdout[-2000:]}\n{result.stderr}"
    return result.stdout.strip()


def needs(program):
    path = "/usr/local/bin:/usr/bin:/bin"
    return pytest.mark.skipif(not shutil.which(program, path=path), reason=f"{program} is not installed")


def caller(code, **options):
    """A separate process that uses jailer."""
    source = "import jailer, os, sys, time\n" + textwrap.dedent(code)
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", source], stdout=subprocess.PIPE, text=True, **options
    )


def in_own_mounts(code):
    """Runs `code` in a caller that may mount, in a namespace of its own, and returns what it printed."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-current-user", "--keep-caps"]
    source = "import jailer, os, subprocess\n" + textwrap.dedent(code)
    done = subprocess.run(
        ["unshare", *user, "--mount", sys.executable, "-W", "ignore", "-c", source],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
