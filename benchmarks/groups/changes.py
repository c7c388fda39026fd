"""What it costs to bring work out of a jail: with much ignored, much content, or ten times the size."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jailer

from ..baselines import bare
from ..harness import TRUE, Bench, Skip, Trial, expect, interleave, need, succeeded, timed
from ..machine import kibibytes
from ..tables import Table, at_most

_MIB = 2**20
_TRACKED_FOLDERS = 500
_STEPS = ("changes()", "save()", "apply()")
_GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "Benchmark" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "benchmark@example.test" for role in ("AUTHOR", "COMMITTER")},
}
_GIT = "git -c gc.auto=0 -c maintenance.auto=false -c core.compression=0"

# Where the ignored file number n goes.
_LAYOUTS = {"one ignored folder": "build/{n // 100}/{n}.js", "tracked folders": "src/{n % folders}/{n}.o"}
_BUILD = """
import os
folders = {folders}
for n in range({count}):
    os.makedirs(os.path.dirname(path := f"{layout}"), exist_ok=True)
    with open(path, "w") as file:
        file.write("output")
with open("src/0/source.c", "w") as file:
    file.write("edited")
"""
_WRITE = """
import os
for n in range({count}):
    os.makedirs(f"new/{{n // 100}}", exist_ok=True)
    with open(f"new/{{n // 100}}/{{n}}", "wb") as file:
        file.write(os.urandom({size}))
"""
# A caller of its own, because a process's peak memory only ever rises. The jail's memory is not counted.
_CALLER = """
import json, sys, jailer
def mebibytes(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) / 1024
options, commands, saved = json.loads(sys.argv[1])
with jailer.Sandbox(**options) as box:
    for command in commands:
        box.run(command, check=True)
    before = mebibytes("VmRSS")
    changes = box.changes()
peaks = [mebibytes("VmHWM")]
changes.save(saved)
peaks.append(mebibytes("VmHWM"))
changes.apply()
peaks.append(mebibytes("VmHWM"))
print(json.dumps([peak - before for peak in peaks]))
"""


def measure(bench: Bench) -> Iterator[Table]:
    need("git")
    try:
        jailer.run(TRUE, workspace=bench.folder, workspace_mode="overlay")
    except (jailer.UnsupportedError, jailer.SetupError) as error:
        raise Skip(f"there is no overlay here: {error}") from None
    for layout in _LAYOUTS:
        yield _ignored(bench, layout)
    yield _memory(bench)
    files, size, commits = bench.size(2000, 100), bench.size(50, 2) * _MIB, bench.size(100, 10)
    yield _tenfold(bench, "files", {f"{n:,} files": [_write(n, 100)] for n in (files, 10 * files)})
    yield _tenfold(bench, "bytes", {f"{n // _MIB} MiB": [_write(10, n // 10)] for n in (size, 10 * size)})
    yield _tenfold(bench, "commits", {f"{n:,} commits": [_commit(n)] for n in (commits, 10 * commits)})


def _sh(folder: Path, script: str) -> str:
    result = bare(["sh", "-ec", script], cwd=folder, env=os.environ | _GIT_ENV, text=True)()
    succeeded(result)
    return str(result.stdout)


@contextlib.contextmanager
def _repository(bench: Bench, folders: int = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=bench.folder) as name:
        root = Path(name)
        for number in range(folders):
            (root / f"src/{number}").mkdir(parents=True)
            (root / f"src/{number}/source.c").write_text(f"source {number}")
        (root / ".gitignore").write_text("build/\n*.o\n")
        _sh(root, f"git init -q; git add .; {_GIT} commit -qm first")
        yield root


def _write(count: int, size: int) -> list[str]:
    return ["python3", "-c", _WRITE.format(count=count, size=size)]


def _commit(count: int) -> list[str]:
    each = f"echo $n >file-$((n % 10)); git add .; {_GIT} commit -qm $n; git tag t$n"
    return ["sh", "-ec", f"for n in $(seq {count}); do {each}; done"]


def _ignored(bench: Bench, layout: str) -> Table:
    count, folders = bench.size(50_000, 2000), bench.size(_TRACKED_FOLDERS, 20)
    build = _BUILD.format(count=count, folders=folders, layout=_LAYOUTS[layout])
    with contextlib.ExitStack() as stack:

        def in_jail(mode: str) -> Trial:
            root = stack.enter_context(_repository(bench, folders))
            box = stack.enter_context(jailer.Sandbox(workspace=root, workspace_mode=mode, gitignore=True))
            succeeded(box.run_python(build))
            return timed(
                box.changes,
                lambda found: expect((found.added, found.modified) == ([], ["src/0/source.c"]), repr(found)),
            )

        root = stack.enter_context(_repository(bench, folders))
        succeeded(bare([sys.executable, "-c", build], cwd=root)())
        status = timed(
            bare(["git", "status", "--porcelain"], cwd=root, env=os.environ | _GIT_ENV, text=True),
            lambda result: expect(result.stdout == " M src/0/source.c\n", result.stdout + result.stderr),
        )
        trials = {
            "git status": status,
            "changes(), overlay": in_jail("overlay"),
            "changes(), copy": in_jail("copy"),
        }
        samples = interleave(trials, bench.size(30, 5))
    title = f"One edit, and {count:,} ignored files in {layout}"
    notes = [f"With gitignore=True. The repository tracks {folders} folders, each with one file."]
    table = Table(f"ignored in {layout}", title, "ms", samples, notes)
    for name in list(trials)[1:]:
        table.compare(name, "git status", at_most(2))
    return table


def _memory(bench: Bench) -> Table:
    total = bench.size(1024, 64) * _MIB
    title = f"Growth of the caller's peak memory for {total // _MIB:,} MiB of new files"
    # The jail keeps the files in memory. The caller keeps, saves and applies them on disk.
    if (
        kibibytes("/proc/meminfo")["MemAvailable"] * 1024 < 2 * total
        or shutil.disk_usage(bench.folder).free < 4 * total
    ):
        return Table("memory", title, "MiB", {}, skipped={"all": "too little memory or disk is free"})
    cases = {
        "4 files": [_write(4, total // 4)],
        "files of 64 KiB": [_write(total // 2**16, 2**16)],
        "half of it in a commit": [
            _write(total // 2 // _MIB, _MIB),
            f"{_GIT} add . && {_GIT} commit -qm new",
        ],
    }
    samples = {}
    for case, commands in cases.items():
        with _repository(bench) as root:
            limits = {"disk": total * 3 // 2, "memory": total * 3 // 2 + 512 * _MIB, "timeout": 600}
            job = [{"workspace": str(root), "env": _GIT_ENV, **limits}, commands, str(bench.folder / "saved")]
            result = bare([sys.executable, "-c", _CALLER, json.dumps(job)])()
            succeeded(result)
            arrived = sum(path.stat().st_size for path in root.rglob("*") if path.is_file())
            expect(arrived >= total, f"only {arrived} bytes arrived")
            (bench.folder / "saved").unlink()
        for step, growth in zip(_STEPS, json.loads(result.stdout), strict=True):
            samples[f"{case}: after {step}"] = [growth]
    table = Table(
        "memory",
        title,
        "MiB",
        samples,
        ["Each figure is the peak so far, so it includes the steps before it."],
    )
    for name in samples:
        table.require(name, at_most(150, "value"))
    return table


def _tenfold(bench: Bench, what: str, sizes: dict[str, list[list[str]]]) -> Table:
    with contextlib.ExitStack() as stack:
        trials = {}
        for size, commands in sizes.items():
            root = stack.enter_context(_repository(bench))
            box = jailer.Sandbox(workspace=root, workspace_mode="overlay", env=_GIT_ENV, timeout=600)
            stack.enter_context(box)
            for command in commands:
                succeeded(box.run(command))
            for step, trial in zip(_STEPS, _steps(bench, box, root), strict=True):
                trials[f"{step}, {size}"] = trial
        samples = interleave(trials, bench.size(5, 2), warm_up=1)
    notes = ["Linear time is a ratio of 10. The bound leaves a fifth for noise."]
    table = Table(f"tenfold {what}", f"Ten times the {what}", "ms", samples, notes)
    small, large = sizes
    for step in _STEPS:
        table.compare(f"{step}, {large}", f"{step}, {small}", at_most(12))
    return table


def _steps(bench: Bench, box: jailer.Sandbox, root: Path) -> tuple[Trial, Trial, Trial]:
    changes, saved = box.changes(), bench.folder / f"{root.name}.saved"
    changes.save(saved)

    def apply() -> float:
        # Each round needs a folder that still lacks the changes.
        with tempfile.TemporaryDirectory(dir=bench.folder) as name:
            twin = Path(shutil.copytree(root, name, dirs_exist_ok=True))
            loaded = jailer.Changes.load(saved, workspace=twin)
            elapsed = timed(loaded.apply, lambda _: expect(not loaded.held_back, "something was held back"))()
            files = [path for path in changes.added if not path.startswith(".git/")]
            expect(all((twin / path).exists() for path in files), "a file did not arrive")
            expect(len(_sh(twin, "git tag").split()) == max(0, len(changes.refs) - 1), "a tag did not arrive")
            return elapsed

    return (
        timed(box.changes, lambda found: expect(found.added == changes.added, "the changes differ")),
        timed(lambda: changes.save(saved), lambda _: expect(saved.stat().st_size, "nothing was saved")),
        apply,
    )
