"""Building an image again when nothing has changed, against buildah with its cache of layers."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..baselines import bare
from ..harness import Bench, Skip, Trial, expect, interleave, succeeded, timed
from ..tables import Table, at_least

_OURS, _THEIRS = "jailer image build", "buildah bud --layers"
_DOCKERFILE = """\
FROM scratch AS base
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
ENV PATH=/bin
FROM base AS maker
WORKDIR /src
COPY requirements.txt .
RUN sort requirements.txt > installed
COPY src .
RUN cat */*.py | sha256sum > sum
FROM base
RUN mkdir -p /etc && echo app:x:1000:1000::/app:/bin/sh > /etc/passwd
COPY --from=maker --chown=1000:1000 /src /app
WORKDIR /app
USER app
CMD ["cat", "sum"]
"""


def measure(bench: Bench) -> Iterator[Table]:
    if not (busybox := shutil.which("busybox")) or not shutil.which("buildah"):
        raise Skip("it needs buildah and a static busybox on PATH")
    context = _context(bench.folder / "context", busybox)
    ours = [sys.executable, "-m", "jailer", "image", "build", "-q", "-t", "app", context]
    environment = {**os.environ, "JAILER_IMAGE_STORE": str(bench.folder / "store")}
    buildah = ["buildah", "--root", str(bench.folder / "root"), "--runroot", str(bench.folder / "run")]
    buildah += ["--storage-driver", "overlay"]
    if os.geteuid() == 0:  # for another user, buildah makes a mount namespace itself
        buildah = ["unshare", "--mount", *buildah]
    theirs = [*buildah, "bud", "--layers", "--isolation", "chroot", "-q", "-t", "app", context]
    try:
        trials = {_OURS: _rebuilding(bare(ours, env=environment)), _THEIRS: _rebuilding(bare(theirs))}
        samples = interleave(trials, bench.size(10, 2), warm_up=1)
    finally:
        bare([*buildah, "rmi", "--all", "--force"])()
    table = Table("rebuild", "An unchanged rebuild", "ms", samples)
    table.notes.append("Each is a new process. The Dockerfile has three stages, and copies 200 source files.")
    yield table.compare(_THEIRS, _OURS, at_least(5))


def _context(folder: Path, busybox: str) -> Path:
    for number in range(200):
        (package := folder / f"src/package{number % 10}").mkdir(parents=True, exist_ok=True)
        (package / f"module{number}.py").write_text(f"value = {number}\n" * 300)
    shutil.copy(busybox, folder)
    (folder / "requirements.txt").write_text("b\na\n")
    (folder / "Dockerfile").write_text(_DOCKERFILE)
    return folder


def _rebuilding(build: Any) -> Trial:
    """Builds once now, and expects the same image from each later build."""
    succeeded(first := build())

    def check(result: Any) -> None:
        succeeded(result)
        expect(result.stdout == first.stdout, "the rebuild made another image")

    return timed(build, check)
