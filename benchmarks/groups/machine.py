"""The policy "machine" against podman, on Debian's minimal system with Python and a compiler."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import jailer
from tests.images import debian_image
from tests.machine import package_mirror

from ..baselines import bare, cold
from ..harness import PAUSE, Bench, Skip, Trial, WrongResult, expect, interleave, need, succeeded, timed
from ..peers import podman_on, podman_pull
from ..tables import Table, at_least, at_most
from ..worker import Worker
from .work import c_project

_OURS, _PLAIN = 'jailer, policy "machine"', "jailer.run, with the defaults"
_STORAGES = ("overlay", "fuse-overlayfs", "vfs")
_ROUNDS_PER_PODMAN = 15
_PACKAGES = "cron sudo jq"

# Each command checks its own outcome, since only the exit code comes back from a peer.
_INSTALL = f"""set -e
export DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/sbin:$PATH
echo 'deb [trusted=yes] file:/mirror ./' >/etc/apt/sources.list
apt-get -qq update
apt-get -qq install --no-install-recommends {_PACKAGES}
getent group crontab && jq -n 1"""
_BUILD = 'cp -r /project /srv/build && cd /srv/build && make -s CC=gcc && [ "$(./program)" = built ]'
_FILL = """
import os, sys
block = os.urandom(1 << 20)
for number in range(int(sys.argv[1])):
    os.makedirs(folder := f"/srv/build/{number // 100}", exist_ok=True)
    with open(f"{folder}/{number}.o", "wb") as file:
        file.write(block)
print(sum(entry.stat().st_blocks for top in os.scandir("/srv/build") for entry in os.scandir(top)) * 512)
"""


def measure(bench: Bench) -> Iterator[Table]:
    if reason := package_mirror.why_unavailable():
        raise Skip(reason)
    layout, shared = _with_compiler(bench), _shared_folders(bench)
    folders = {"JAILER_IMAGE_STORE": f"{bench.folder}/store", "JAILER_STORAGE": f"{bench.folder}/storage"}
    with mock.patch.dict(os.environ, folders), contextlib.ExitStack() as stack:
        policy = jailer.Policy.load("machine").replace(image=layout, timeout=600)
        podmans, skipped = _start_podmans(bench, stack, layout, shared)
        yield _start(bench, policy, podmans, skipped)
        sharing = policy.replace(read_only=[jailer.Mount(*pair) for pair in shared])
        for key, title, script in (
            ("install", f"apt-get install {_PACKAGES}", _INSTALL),
            ("build", "A C build in the image's own folders", _BUILD),
        ):
            samples = _samples(bench, sharing, podmans, ["sh", "-c", script])
            table = Table(
                key, title, "ms", samples, ["Each time includes the start and the removal."], {}, skipped
            )
            yield table.compare(_OURS, _fastest(samples), at_most(1.1)) if podmans else table
        yield from _large_tree(bench, policy)


def _with_compiler(bench: Bench) -> Path:
    """The test image is made one layer, since podman's overlay driver refuses its odd whiteouts."""
    layout, root = bench.folder / "layout", bench.folder / "root"
    image, rootless = ("--image", f"{layout}:latest"), ["--rootless"] if os.geteuid() else []
    umoci = need("umoci")
    for command in (
        (umoci, "raw", "unpack", *rootless, "--image", f"{debian_image.LAYOUT}:{debian_image.TAG}", root),
        (
            "cp",
            "-R",
            *(package_mirror.FOLDER / "gcc/usr" / name for name in ("bin", "include", "lib")),
            root / "usr",
        ),
        (umoci, "init", "--layout", layout),
        (umoci, "new", *image),
        (umoci, "insert", *rootless, *image, root, "/"),
    ):
        succeeded(bare(command)())
    return layout


def _shared_folders(bench: Bench) -> list[tuple[Path, str]]:
    project = bench.folder / "project"
    project.mkdir()
    for name, text in c_project(bench.size(12, 3)).items():
        (project / name).write_text(text)
    return [(project, "/project"), (package_mirror.FOLDER / "debian", "/mirror")]


def _start_podmans(
    bench: Bench, stack: contextlib.ExitStack, layout: Path, shared: list[tuple[Path, str]]
) -> tuple[dict[str, Worker], dict[str, str]]:
    """A worker for each storage driver that works here, and the reason for each that does not."""
    workers, skipped = {}, {}
    volumes = [f"--volume={source}:{place}:ro" for source, place in shared]
    for number, storage in enumerate(_STORAGES):
        name, folder = f"podman, {storage}", bench.folder / f"p{number}"  # its paths must be short
        folder.mkdir()
        try:
            peer = podman_on(folder, *volumes, podman_pull(folder, layout, storage), storage=storage)
            worker = stack.enter_context(peer.started(folder))
            worker.latency()
            workers[name] = worker
        except (Skip, WrongResult) as reason:
            skipped[name] = str(reason)
    return workers, skipped


def _samples(
    bench: Bench, policy: jailer.Policy, podmans: dict[str, Worker], command: Sequence[str]
) -> dict[str, list[float]]:
    trials: dict[str, Trial] = {
        name: functools.partial(each.latency, command) for name, each in podmans.items()
    }
    trials[_OURS] = timed(lambda: jailer.run(command, policy=policy))
    return interleave(trials, bench.size(3, 1), warm_up=0)


def _fastest(samples: dict[str, list[float]]) -> str:
    return min(samples.keys() - {_OURS, _PLAIN}, key=lambda name: statistics.median(samples[name]))


def _start(bench: Bench, policy: jailer.Policy, podmans: dict[str, Worker], skipped: dict[str, str]) -> Table:
    """podman takes part in few of the rounds, since on vfs it takes seconds."""

    def now_and_then(worker: Worker) -> Trial:
        turns = itertools.cycle(range(_ROUNDS_PER_PODMAN))
        return lambda: [] if next(turns) else [worker.latency()]

    trials: dict[str, Trial] = {_PLAIN: timed(cold()), _OURS: timed(cold(policy=policy))}
    interleave(trials, 0)  # unpacks the image, and starts the lasting launcher
    trials |= {name: now_and_then(worker) for name, worker in podmans.items()}
    samples = interleave(trials, bench.size(7, 1) * _ROUNDS_PER_PODMAN, warm_up=0, pause=PAUSE)
    table = Table("start", "A start as root, on a writable image", "ms", samples, skipped=skipped)
    for name in podmans:
        table.compare(name, _OURS, *([at_least(15)] if name == _fastest(samples) else []))
    return table.compare(_OURS, _PLAIN, at_most(1.5))


def _large_tree(bench: Bench, policy: jailer.Policy) -> Iterator[Table]:
    mebibytes = bench.size(10_240, 1024)
    title = f'A build tree of {mebibytes // 1024} GiB under memory="512M"'
    if shutil.disk_usage(bench.folder).free < 2 * mebibytes << 20:
        yield Table("tree", title, "s", {}, skipped={"all": "the temporary folder has too little room"})
        return

    def check(result: jailer.Result) -> None:
        succeeded(result)
        expect(int(result.stdout) >= mebibytes << 20, f"only {result.stdout.strip()} bytes are on disk")
        notes.append(
            f"It has {mebibytes:,} files. The memory limit was enforced by {result.enforced['memory']}."
        )

    notes = ["The time includes deleting the tree. The target is that the command succeeds."]
    command = ["python3", "-c", _FILL, str(mebibytes)]
    elapsed = timed(lambda: jailer.run(command, policy=policy, memory="512M"), check)()
    yield Table("tree", title, "s", {_OURS: [elapsed / 1000]}, notes)
