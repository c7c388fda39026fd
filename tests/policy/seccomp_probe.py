"""Asks the running kernel what a filter does with system calls. It is also the child that makes them.

The child first loads a backstop that fails every marked call with REACHED, and then the filter under test.
Where both return an errno the later filter wins, so REACHED means "allowed", and no probe ever runs.
"""

import ctypes
import json
import struct
import subprocess
import sys

REACHED = 200
_MARK = 0x6A61_696C  # in the sixth argument
_BACKSTOP = b"".join(
    struct.pack("=HBBI", *instruction)
    for instruction in [
        (0x20, 0, 0, 16 + 5 * 8),
        (0x15, 0, 1, _MARK),
        (0x06, 0, 0, 0x0005_0000 | REACHED),
        (0x06, 0, 0, 0x7FFF_0000),
    ]
)
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2

libc = ctypes.CDLL(None, use_errno=True)


class SockFprog(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("filter", ctypes.c_char_p))


def words(*values):
    return map(ctypes.c_ulong, values)


def prepare(program):
    assert libc.prctl(*words(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) == 0
    return ctypes.byref(SockFprog(len(program) // 8, program))


def load(program):
    assert libc.prctl(*words(_PR_SET_SECCOMP, _MODE_FILTER), prepare(program)) == 0, ctypes.get_errno()


def errnos(program, calls, *, backstop=True):
    """The errno of each (number, *arguments). Without the backstop allowed calls run: give invalid ones."""
    request = json.dumps([program.hex(), list(calls), backstop])
    child = subprocess.run(
        [sys.executable, "-I", "-S", __file__], input=request, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(child.stdout)


def run_with(program, code):
    """Run Python code in a child that has this module as `probe`, and the filter, unloaded, as `program`."""
    start = (
        f"import sys; sys.path.insert(0, {__file__.rpartition('/')[0]!r}); import seccomp_probe as probe\n"
        f"program = {program!r}\n"
    )
    return subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True, timeout=60)


def _main():
    program, calls, backstop = json.load(sys.stdin)
    if backstop:
        load(_BACKSTOP)
    if program:
        load(bytes.fromhex(program))
    results = []
    for call in calls:
        failed = libc.syscall(*words(*call, *[0] * (6 - len(call)), _MARK if backstop else 0)) == -1
        results.append(ctypes.get_errno() if failed else 0)
    print(json.dumps(results))


if __name__ == "__main__":
    _main()
