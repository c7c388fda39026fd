"""run_python behaves like `python script.py`: cold, started ahead, and forked."""

import re
import subprocess
import sys

import pytest

import jailer

SCRIPTS = {
    "main": "import sys; print(__name__, __file__ == sys.argv[0], len(sys.argv), __spec__, vars(sys.modules['__main__']) is globals())",
    "traceback": "def f():\n    return 1 / 0\n\nf()\n",
    "syntax": "print('never')\ndef (",
    "exit code": "import sys; print('a', end=''); sys.exit(3)",
    "exit text": "raise SystemExit('why')",
    "interrupt": "raise KeyboardInterrupt",
    "stdin": "import sys; print(input(), sys.stdin.buffer.isatty(), sys.stdin.read(), sys.stdout.seekable())",
    "signals": "import signal as s; print(s.pthread_sigmask(s.SIG_BLOCK, []), s.getsignal(s.SIGCHLD))",
    "atexit": "import atexit; atexit.register(print, 'last'); print('first'); 1 / 0",
    "threads": "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.1), print('late'))).start()",
    "daemon": "import threading, time\nthreading.Thread(target=time.sleep, args=[50], daemon=True).start()",
    "unflushed": "f = open('/dev/stdout', 'w'); f.write('kept')\ndef g(): pass",
    "finalizer": "import os\nclass A:\n    def __del__(self): print(os.sep)\na = A()",
    "c stdio": "import ctypes; ctypes.CDLL(None).printf(b'from C')",
    "source": "import inspect\ndef f(): return 'é'\nprint(inspect.getsource(f))",
    "hook": "import sys; sys.excepthook = lambda *a: print(a[0].__name__); 1 / 0",
    "asyncio": "import asyncio\nasync def f(): await (await asyncio.create_subprocess_exec('echo', 'x')).wait()\nasyncio.run(f())",
    **{
        method: "import multiprocessing as m\ndef f(n): return -n\nif __name__ == '__main__':\n"
        f"    with m.get_context('{method}').Pool(2) as p: print(p.map(f, [1, 2]))"
        for method in ("fork", "spawn", "forkserver")
    },
}


@pytest.fixture(scope="module", params=["cold", "ahead", "forked"])
def runner(request):
    if request.param == "cold":
        yield jailer
        return
    with jailer.Pool(
        1, preload=["json", "multiprocessing", "threading"] * (request.param == "forked")
    ) as pool:
        pool.run_python("")  # from now on it starts an interpreter in each jail
        yield pool


@pytest.fixture(autouse=True)
def _tidy():
    """The pools here outlive each test."""


@pytest.mark.parametrize("name", SCRIPTS)
def test_as_on_the_host(runner, name, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPTS[name], encoding="utf-8")
    options = {
        "input": "one\ntwo",
        "capture_output": True,
        "encoding": "utf-8",
        "env": {"LANG": "C.UTF-8", "PATH": "/bin"},
    }
    host = subprocess.run([sys.executable, script], **options)
    result = runner.run_python(SCRIPTS[name], input="one\ntwo")
    assert (result.exit_code, result.stdout) == (
        host.returncode % 256 if host.returncode >= 0 else 130,
        host.stdout,
    )
    assert re.sub(r"/\.jailer/script-\d+\.py", str(script), result.stderr) == host.stderr


def test_a_script_runs_even_when_tmp_is_full():
    with jailer.Sandbox(tmp_size="64K") as box:
        box.run("head -c 1M /dev/zero >/tmp/full")
        assert box.run_python("import os; os.remove('/tmp/full')").ok
