"""OCI images: starting from a stored one, and unpacking. The image is Debian's minimal system with Python."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

from jailer._images.store import open_image
from tests.images import debian_image
from tests.images.image_building import root_of

from ..baselines import bare, cold
from ..footprint import peak_mebibytes
from ..harness import PAUSE, Bench, Skip, Trial, WrongResult, expect, interleave, succeeded, timed
from ..peers import podman_on
from ..tables import Table, at_least, at_most

_STORE = "JAILER_IMAGE_STORE"
_STORED = "jailer, from the stored image"


def measure(bench: Bench) -> Iterator[Table]:
    layout = debian_image.LAYOUT
    if not layout.exists():  # building it takes minutes, and downloads packages
        raise Skip("the image is not built yet: run `python tests/images/debian_image.py` as root, once")
    with mock.patch.dict(os.environ, {_STORE: str(bench.folder / "store")}):
        trials = {"jailer, on the host's folders": timed(cold()), _STORED: timed(cold(image=layout))}
        table = Table("start", "Cold start from an image", "ms", interleave(trials, bench.size(200, 20)))
        yield table.compare(_STORED, "jailer, on the host's folders", at_most(1.2))
        yield _against_podman(bench, layout)
    if not shutil.which("umoci"):
        yield Table("unpack", "Unpacking the image", "ms", {}, skipped={"all": "umoci is not on PATH"})
        return
    yield _unpacking(bench, layout)
    yield _memory(bench)


def _against_podman(bench: Bench, layout: Path) -> Table:
    title, folder = "Cold start from the same image, against podman", bench.folder / "podman"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        try:
            root = root_of(stack.enter_context(open_image(str(layout))))
            podman = stack.enter_context(podman_on(folder, "--rootfs", f"{root}:O").started(folder))
            podman.latency()
        except (Skip, WrongResult) as reason:
            return Table("podman", title, "ms", {}, skipped={"podman": str(reason)})
        trials = {_STORED: timed(cold(image=layout)), "podman": podman.latency}
        samples = interleave(trials, bench.size(20, 3), warm_up=1, pause=PAUSE)
    table = Table("podman", title, "ms", samples, ["podman runs on an overlay of the same unpacked files."])
    return table.compare("podman", _STORED, at_least(20))


def _in_new_folder(bench: Bench, work: Callable[[Path], float]) -> Trial:
    def trial() -> float:
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            return work(Path(folder))

    return trial


def _unpacking(bench: Bench, layout: Path) -> Table:
    def unpack(command: list[str | Path], folder: Path) -> float:
        elapsed = timed(bare(command, env={**os.environ, _STORE: str(folder / "store")}))()
        expect(any(folder.rglob("hello.txt")), "the image's last layer is missing")
        return elapsed

    def ours(folder: Path) -> float:
        return unpack([sys.executable, "-m", "jailer", "image", "pull", layout], folder)

    def umoci(folder: Path) -> float:
        image = f"{layout}:{debian_image.TAG}"
        return unpack(["umoci", "raw", "unpack", "--rootless", "--image", image, folder / "root"], folder)

    trials = {
        "umoci raw unpack": _in_new_folder(bench, umoci),
        "jailer image pull": _in_new_folder(bench, ours),
    }
    samples = interleave(trials, bench.size(3, 1), warm_up=0)  # the starts above have read the image already
    table = Table("unpack", "Unpacking the image", "ms", samples)
    return table.compare("jailer image pull", "umoci raw unpack", at_most(1.5))


def _memory(bench: Bench) -> Table:
    def pulling(mebibytes: int) -> Trial:
        layout, content = bench.folder / f"layout-{mebibytes}", bench.folder / "content"
        block = os.urandom(1 << 16)  # longer than gzip's window, so the layer is as large as the file
        with content.open("wb") as file:
            file.writelines([block] * 16 * mebibytes)
        image = ("--image", f"{layout}:latest")
        for step in (
            ("init", "--layout", layout),
            ("new", *image),
            ("insert", "--rootless", *image, content, "/data"),
        ):
            succeeded(bare(["umoci", *step])())
        return _in_new_folder(
            bench,
            lambda to: peak_mebibytes("image", "pull", layout, env={**os.environ, _STORE: f"{to}/store"}),
        )

    trials = {f"a layer of {size} MiB": pulling(size) for size in (32, bench.size(512, 96))}
    small, large = trials
    table = Table("unpack-memory", "Peak memory of unpacking", "MiB", interleave(trials, 1, warm_up=0))
    table.notes.append("The target is bounded memory. The bound on the ratio leaves room for noise.")
    return table.compare(large, small, at_most(1.2))
