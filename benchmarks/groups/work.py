"""Real work, inside a jail and outside it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jailer

from ..baselines import bare
from ..harness import Bench, expect, interleave, succeeded, timed
from ..tables import Table, at_least, at_most

_MAKEFILE = """\
program: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^
\t./$@
CFLAGS = -O2
"""
_C_HEADERS = "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n"
_C_FUNCTION = """
long sum_{unit}_{number}(const char *text, long *table, int size) {{
    long total = {number};
    for (int i = 0; i < size; i++)
        for (size_t j = 0; j < strlen(text); j++)
            total += table[i] % ({number} + 3) ? text[j] * table[i] : atol(text + j);
    printf("%ld\\n", total);
    return total;
}}
"""
_TESTS = """\
import json, subprocess, pytest

@pytest.mark.parametrize("size", range(1000, 1010))
def test_computing(size):
    assert sorted(json.loads(json.dumps(list(range(size, 0, -1)))))[0] == 1

@pytest.mark.parametrize("number", range(10))
def test_files(tmp_path, number):
    (tmp_path / "data").write_text(str(number))
    assert (tmp_path / "data").read_text() == str(number)

def test_a_child():
    assert subprocess.check_output(["echo", "hello"]) == b"hello\\n"
"""
_PIECE = 1 << 20


def measure(bench: Bench) -> Iterator[Table]:
    yield _build(bench)
    yield _test_suite(bench)
    yield _stream(bench)


def _build(bench: Bench) -> Table:
    units = bench.size(12, 3)
    title = f"A C build of {units} files"
    if missing := [program for program in ("make", "cc") if not shutil.which(program)]:
        return Table("build", title, "ms", {}, skipped={"all": f"{missing[0]} is not on PATH"})
    return _inside_and_outside(bench, "build", title, c_project(units), ["make", "-s"], "built")


def c_project(units: int) -> dict[str, str]:
    """Files by name. `make` compiles them, and runs a program that prints "built"."""
    files = {"Makefile": _MAKEFILE, "main.c": 'int puts(const char *);\nint main(void) { puts("built"); }\n'}
    for unit in range(1, units):
        functions = (_C_FUNCTION.format(unit=unit, number=number) for number in range(12))
        files[f"unit{unit}.c"] = _C_HEADERS + "".join(functions)
    return files


def _test_suite(bench: Bench) -> Table:
    modules = bench.size(30, 3)
    tests = modules * 21
    title = f"A pytest suite of {tests} tests"
    if not importlib.util.find_spec("pytest"):
        return Table("pytest", title, "ms", {}, skipped={"all": "pytest is not installed"})
    files = {"pytest.ini": "", **{f"test_{number}.py": _TESTS for number in range(modules)}}
    command = [sys.executable, "-m", "pytest", "-q"]
    return _inside_and_outside(bench, "pytest", title, files, command, f"{tests} passed")


def _inside_and_outside(
    bench: Bench, key: str, title: str, files: dict[str, str], command: list[str], proof: str
) -> Table:
    project = bench.folder / key
    project.mkdir()
    for name, text in files.items():
        (project / name).write_text(text)
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def check(result: Any) -> None:
        succeeded(result)
        expect(proof in os.fsdecode(result.stdout), f"the output lacks {proof!r}")

    def outside() -> float:
        # A jail writes to memory. On a disk, the baseline would be slowed by something other than isolation.
        with tempfile.TemporaryDirectory(prefix="jailer-bench-", dir=_memory_folder(bench)) as scratch:
            copy = shutil.copytree(project, f"{scratch}/project")
            return timed(bare(command, cwd=copy, env={**env, "HOME": scratch, "TMPDIR": scratch}), check)()

    inside = timed(lambda: jailer.run(command, workspace=project, env=env), check)
    samples = interleave({"outside": outside, "in a jail": inside}, bench.size(7, 2), warm_up=1)
    notes = ["The jail's time includes its start, an overlay workspace and collecting the changes."]
    if _memory_folder(bench) != bench.folder:
        notes.append("Outside, the files are in memory too.")
    return Table(key, title, "ms", samples, notes).compare("in a jail", "outside", at_most(1.05))


def _memory_folder(bench: Bench) -> Path:
    usable = os.access("/dev/shm", os.W_OK) and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC
    return Path("/dev/shm") if usable else bench.folder


def _stream(bench: Bench) -> Table:
    mebibytes = bench.size(1024, 64)
    command = ["dd", "if=/dev/zero", "bs=1M", f"count={mebibytes}", "status=none"]

    def drain(stream: Any) -> None:
        size = 0
        while piece := stream.read(_PIECE):
            size += len(piece)
        expect(size == mebibytes << 20, f"{size} bytes came through")

    def outside() -> float:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            drain(process.stdout)
        expect(process.returncode == 0, f"exit code {process.returncode}")
        return mebibytes / (time.perf_counter() - began)

    def inside() -> float:
        began = time.perf_counter()
        with box.spawn(command, text=False, stream=True) as process:
            drain(process.stdout)
            succeeded(process.wait())
        return mebibytes / (time.perf_counter() - began)

    with jailer.Sandbox() as box:
        samples = interleave({"subprocess.Popen": outside, "box.spawn": inside}, bench.size(5, 2), warm_up=1)
    table = Table("stream", f"{mebibytes:,} MiB through stdout, read 1 MiB at a time", "MiB/s", samples)
    return table.compare("box.spawn", "subprocess.Popen", at_least(0.8))
