"""jailer image pull | build | save | list | remove | prune"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from .._base.descriptors import own
from .._base.errors import PolicyError, SetupError
from .._base.units import MIB, format_size
from .._policy.image_reference import DIGEST, check_reference, parse_reference
from . import build
from .messages import print_json, say

_SHORT_DIGEST = len("sha256:") + 12


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "pull, build, save, list and remove images"
    parser = subparsers.add_parser("image", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    pull = actions.add_parser("pull", help="unpack images into the store, or bring tags up to date")
    pull.add_argument("images", nargs="+", metavar="IMAGE", help="a reference, an OCI layout or an archive")
    pull.set_defaults(handler=_pull)

    build.add_parser(actions)

    save = actions.add_parser("save", help="write an image as an OCI archive")
    save.add_argument("image", metavar="IMAGE", help="a name, a digest, an OCI layout or an archive")
    where = save.add_mutually_exclusive_group()
    where.add_argument("file", nargs="?", metavar="FILE", help="the archive; without it, stdout")
    where.add_argument("-o", "--output", metavar="FILE", help="the same")
    save.set_defaults(handler=_save)

    listing = actions.add_parser("list", aliases=["ls"], help="show the stored images")
    listing.add_argument(
        "--json", action="store_true", help="print JSON, with whole digests and sizes in bytes"
    )
    listing.set_defaults(handler=_list)

    remove = actions.add_parser("remove", aliases=["rm"], help="remove images; running jails keep theirs")
    remove.add_argument("images", nargs="+", metavar="IMAGE", help="a name, or the start of a digest")
    remove.set_defaults(handler=_remove)

    prune = actions.add_parser("prune", help="delete the cached steps and the cache mounts of builds")
    prune.set_defaults(handler=_prune)


def _pull(args: argparse.Namespace) -> int:
    from .._images.pull import no_progress, pull_image

    for name in [check_reference(image) for image in args.images]:
        with pull_image(name, _bar if sys.stderr.isatty() else no_progress) as image:
            print(image.digest)
    return 0


def _save(args: argparse.Namespace) -> int:
    from .._images.saving import write_archive
    from .._images.store import open_image

    name, path = check_reference(args.image), args.file if args.output is None else args.output
    if path in (None, "-") and (sys.stdout is None or sys.stdout.isatty()):
        raise PolicyError("an archive is not written to a terminal: pass -o FILE, or redirect the output")
    is_tag = not (name.startswith("/") or re.fullmatch(DIGEST, name) or parse_reference(name).pinned)
    with _archive(path) as out, open_image(name, flat=False) as image:
        write_archive(image, parse_reference(name) if is_tag else None, out)
    return 0


@contextlib.contextmanager
def _archive(path: str | None) -> Iterator[BinaryIO]:
    """A regular file is afterwards as it was, or the whole archive."""
    from .._workspace.replace import new_file

    if path is None or path == "-":
        yield sys.stdout.buffer
        return
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device, or else an error
            with open(path, "wb") as stream:
                yield stream
            return
        parent, name = os.path.split(os.path.realpath(path))
        with (
            own(os.open, parent, os.O_PATH | os.O_DIRECTORY) as folder,
            new_file(folder, name) as file,
            open(file, "wb", closefd=False) as out,
        ):
            yield out
            out.flush()
            os.fsync(file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error


def _list(args: argparse.Namespace) -> int:
    from .._images.upkeep import disk_usage, list_images

    images = list_images()
    if args.json:
        print_json({"images": [image._asdict() for image in images], "disk": disk_usage()})
        return 0
    rows = [("NAME", "DIGEST", "SIZE")]
    for name, digest, size in images:
        short = (digest or "-")[:_SHORT_DIGEST]
        rows.append((_printable(name or "(no name, in use)"), short, format_size(size)))
    width = max(len(row[0]) for row in rows)
    for row in rows:
        print(f"{row[0]:{width}}  {row[1]:{_SHORT_DIGEST}}  {row[2]:>8}")
    if (used := disk_usage()) > MIB:
        sys.stdout.flush()
        say(f"the store takes {format_size(used)} on disk, with its unpacked layers and build caches")
    return 0


def _remove(args: argparse.Namespace) -> int:
    from .._images.upkeep import remove_image

    for image in args.images:
        removal = remove_image(image)
        for name in removal.names:
            print(f"removed {_printable(name)}")
        if removal.in_use:
            print("a jail still uses its files: the first image command after that jail ends deletes them")
    return 0


def _prune(args: argparse.Namespace) -> int:
    from .._images.upkeep import disk_usage, prune

    prune()
    print(f"the store now takes {format_size(disk_usage())} on disk")
    return 0


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


@contextlib.contextmanager
def _bar(label: str, size: int) -> Iterator[Callable[[int], object]]:
    try:
        from tqdm import tqdm
    except ImportError:  # images on disk work without the extra
        print(f"{label}: {format_size(size)}", file=sys.stderr)
        yield lambda count: None
        return
    with tqdm(desc=label, total=size, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        yield bar.update
