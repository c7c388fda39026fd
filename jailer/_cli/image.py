"""jailer image pull | list | remove"""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._base.units import format_size
from .._policy.image_reference import check_reference
from .messages import print_json

_SHORT_DIGEST = len("sha256:") + 12


def add_parser(subparsers: argparse._SubParsersAction[Any]) -> None:
    summary = "pull, list and remove images"
    parser = subparsers.add_parser("image", help=summary, description=summary)
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    pull = actions.add_parser("pull", help="unpack images into the store, or bring tags up to date")
    pull.add_argument("images", nargs="+", metavar="IMAGE", help="a reference, an OCI layout or an archive")
    pull.set_defaults(handler=_pull)

    listing = actions.add_parser("list", aliases=["ls"], help="show the stored images")
    listing.add_argument(
        "--json", action="store_true", help="print JSON, with whole digests and sizes in bytes"
    )
    listing.set_defaults(handler=_list)

    remove = actions.add_parser("remove", aliases=["rm"], help="remove images; running jails keep theirs")
    remove.add_argument("images", nargs="+", metavar="IMAGE", help="a name, or the start of a digest")
    remove.set_defaults(handler=_remove)


def _pull(args: argparse.Namespace) -> int:
    from .._images.pull import no_progress, pull_image

    for name in [check_reference(image) for image in args.images]:
        with pull_image(name, _bar if sys.stderr.isatty() else no_progress) as image:
            print(image.digest)
    return 0


def _list(args: argparse.Namespace) -> int:
    from .._images.upkeep import list_images

    images = list_images()
    if args.json:
        print_json({"images": [image._asdict() for image in images]})
        return 0
    rows = [("NAME", "DIGEST", "SIZE")]
    for name, digest, size in images:
        short = (digest or "-")[:_SHORT_DIGEST]
        rows.append((_printable(name or "(removed, in use)"), short, format_size(size)))
    width = max(len(row[0]) for row in rows)
    for row in rows:
        print(f"{row[0]:{width}}  {row[1]:{_SHORT_DIGEST}}  {row[2]:>8}")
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
