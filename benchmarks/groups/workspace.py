"""What a workspace's size costs, and what an idle sandbox holds."""

from __future__ import annotations

import contextlib
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jailer

from ..baselines import bare
from ..harness import TRUE, Bench, Skip, Trial, expect, interleave, succeeded, timed
from ..machine import anonymous, kibibytes
from ..tables import Table, at_most

_KERNEL_MEMORY = ("Slab", "KernelStack", "PageTables", "Percpu")
_DESCRIPTORS_EACH = 8  # with room to spare

_OPEN_TOO_MANY = """
import contextlib, resource, jailer
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
with contextlib.ExitStack() as stack:
    for opened in range(128):
        try:
            stack.enter_context(jailer.Sandbox())
        except jailer.JailerError as error:
            print(opened, error)
            break
"""


def measure(bench: Bench) -> Iterator[Table]:
    yield _idle(bench)  # first: the kernel's caches of the large tree would hide what sandboxes add
    yield _out_of_descriptors()
    trees = {count: _tree(bench.folder / str(count), count) for count in (10, bench.size(100_000, 3000))}
    try:
        jailer.run(TRUE, workspace=trees[10], workspace_mode="overlay")
    except (jailer.UnsupportedError, jailer.SetupError) as error:
        raise Skip(f"there is no overlay here: {error}") from None
    yield _start(bench, trees)
    yield _changes(bench, trees)


def _tree(root: Path, count: int) -> Path:
    for number in range(count):
        folder = root / f"{number // 10_000}/{number // 100}"
        if number % 100 == 0:
            folder.mkdir(parents=True)
        (folder / f"{number}.txt").touch()
    return root


def _start(bench: Bench, trees: dict[int, Path]) -> Table:
    def start_on(tree: Path) -> Trial:
        return timed(lambda: jailer.run(TRUE, workspace=tree, workspace_mode="overlay"))

    trials = {f"{count:,} files": start_on(tree) for count, tree in trees.items()}
    small, large = trials
    table = Table("overlay", "Cold start on an overlay", "ms", interleave(trials, bench.size(200, 20)))
    return table.compare(large, small, at_most(1.2))


def _changes(bench: Bench, trees: dict[int, Path]) -> Table:
    with contextlib.ExitStack() as stack:

        def changing(changed: int, tree: Path) -> Trial:
            box = stack.enter_context(jailer.Sandbox(workspace=tree, workspace_mode="overlay"))
            edit = "for n in range({}): open(f'0/{{n // 100}}/{{n}}.txt', 'w').write('new')"
            succeeded(box.run_python(edit.format(changed)))
            return timed(box.changes, lambda found: expect(len(found.modified) == changed, "a wrong count"))

        few, many = trees
        cases = ((10, few), (10, many), (100, many), (1000, many))
        trials = {
            f"{edits:,} of {count:,} files changed": changing(edits, trees[count]) for edits, count in cases
        }
        samples = interleave(trials, bench.size(50, 10))
    small, large, *_ = samples
    notes = ["The target is a cost that follows what changed. The bound is the one for the start."]
    return Table("changes", "changes()", "ms", samples, notes).compare_all(small).require(large, at_most(1.2))


def _idle(bench: Bench) -> Table:
    count = bench.size(500, 100)
    title = f"Host memory for each of {count} idle sandboxes"
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < count * _DESCRIPTORS_EACH:
        return Table("idle", title, "MiB", {}, skipped={"all": f"only {limits[1]} files may be open"})
    with contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        stack.enter_context(jailer.Sandbox())  # what only the first one costs is not counted
        before = _settled_memory()
        boxes = [stack.enter_context(jailer.Sandbox()) for _ in range(count)]
        for box in boxes:
            succeeded(box.run(TRUE))
        after = _settled_memory()

    def each(*names: str) -> list[float]:
        return [sum(after[name] - before[name] for name in names) / 1024 / count]

    total, fall = "processes, files in memory and the kernel", "the fall in MemAvailable"
    samples = {
        total: each("AnonPages", "Shmem", *_KERNEL_MEMORY),
        "of which the kernel": each(*_KERNEL_MEMORY),
        fall: [-each("MemAvailable")[0]],
    }
    notes = ["Each has run one command. The figures are the whole host's, so other activity disturbs them."]
    table = Table("idle", title, "MiB", samples, notes)
    return table.require(total, at_most(1, "value")).require(fall, at_most(1, "value"))


def _out_of_descriptors() -> Table:
    result = bare([sys.executable, "-c", _OPEN_TOO_MANY], text=True)()
    succeeded(result)
    opened, words = result.stdout.split(maxsplit=1)
    expect(re.search("open files|descriptors", words), f"the error does not name its cause: {words}")
    samples = {"sandboxes opened": [int(opened)]}
    return Table(
        "descriptors", "With 128 descriptors", "count", samples, [f"Then: {anonymous(words.strip())}"]
    )


def _settled_memory() -> dict[str, int]:
    time.sleep(2)  # the kernel frees namespaces, and sums its counters, in the background
    return kibibytes("/proc/meminfo")
