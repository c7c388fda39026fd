"""A file's owner, mode and extended attributes: in a tar entry, and on disk in each kind of view."""

from __future__ import annotations

import errno
import os
import re
import stat
import struct
import tarfile
from typing import NamedTuple

from .._host.ids import IdMap

PAX_PREFIX = "SCHILY.xattr."
CAPABILITY = "security.capability"
# With a single id, a file that is not root's or has lost rights holds "1 UID GID MODE CAPABILITY" in this.
NOTE = "user.jailer.true"

_RESERVED = ("user.overlay.", "user.fuseoverlayfs.", "user.jailer.")
_NOTE = re.compile(rb"1 ([0-9]{1,10}) ([0-9]{1,10}) ([0-7]{1,4}) ((?:[0-9a-f]{40})?)")
_TIME = re.compile(r"([0-9]{1,10})\.([0-9]{1,9})")
_MAX_TIME = 2**33
_MAX_ID = 2**32 - 2
_EFFECTIVE, _REVISION_2, _REVISION_3 = 1, 0x0200_0000, 0x0300_0000
_CAPABILITY_SIZES = {0x0100_0000: 12, _REVISION_2: 20, _REVISION_3: 24}


class Metadata(NamedTuple):
    """As the image means it. A capability is always in revision 2, which names no root."""

    uid: int
    gid: int
    mode: int  # without the file's type
    attributes: dict[str, bytes]


PLAIN_FOLDER = Metadata(0, 0, 0o755, {})


def of_entry(entry: tarfile.TarInfo) -> Metadata:
    attributes = {
        key.removeprefix(PAX_PREFIX): value.encode("utf-8", "surrogateescape")
        for key, value in entry.pax_headers.items()
        if key.startswith(PAX_PREFIX)
    }
    uid, gid = (number if 0 <= number <= _MAX_ID else _MAX_ID for number in (entry.uid, entry.gid))
    return Metadata(uid, gid, entry.mode & 0o7777, _kept(attributes) if attributes else attributes)


def time_of(entry: tarfile.TarInfo) -> int:
    """In nanoseconds, which tarfile's float cannot hold."""
    if not 0 <= entry.mtime <= _MAX_TIME:
        return 0
    if exact := _TIME.fullmatch(entry.pax_headers.get("mtime", "")):
        return int(exact[1] + exact[2].ljust(9, "0"))
    return int(entry.mtime) * 10**9


def write(file: int, meta: Metadata, ids: IdMap | None, *, is_folder: bool) -> None:
    if ids is None:  # the jail's user may not be the owner
        os.fchmod(file, 0o755 if is_folder or meta.mode & 0o111 else 0o644)
        return
    os.fchown(file, *ids.outside(meta.uid, meta.gid))  # first, since it clears setuid and capabilities
    attributes, mode = dict(meta.attributes), meta.mode
    capability = attributes.pop(CAPABILITY, b"")
    if ids.is_single:
        mode = single_mode(mode, is_folder=is_folder)
        if meta.uid or meta.gid or mode != meta.mode or capability:
            attributes[NOTE] = f"1 {meta.uid} {meta.gid} {meta.mode:o} {capability.hex()}".encode()
    elif capability and not is_folder:
        flags, sets = struct.unpack("<I16s", capability)
        root = ids.outside(0, 0)[0]
        attributes[CAPABILITY] = struct.pack("<I16sI", _REVISION_3 | flags & _EFFECTIVE, sets, root)
    for name, value in attributes.items():
        try:
            os.setxattr(file, name, value)
        except OSError as error:
            cause = f"the filesystem does not take its extended attribute {name[:80]!r} ({error.strerror})"
            raise OSError(error.errno, cause) from None
    os.fchmod(file, mode)


def clear(folder: int, ids: IdMap | None) -> None:
    """Take away the attributes that `write` gave."""
    for name in _names(folder) if ids else ():
        if name == NOTE or _is_users(name):
            os.removexattr(folder, name)


def single_mode(mode: int, *, is_folder: bool) -> int:
    """The mode on disk where one id owns everything, and has no right to overrule a mode."""
    return mode & ~stat.S_ISUID | 0o700 if is_folder else mode & ~(stat.S_ISUID | stat.S_ISGID) | 0o400


def read(file: int | str, status: os.stat_result, ids: IdMap | None, *, noted: bool = True) -> Metadata:
    """The reverse of `write`. A path must lead through no link, in a tree that does not change."""
    mode = stat.S_IMODE(status.st_mode)
    if ids is None:
        return Metadata(0, 0, mode, {})
    found = {}
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        for name in _names(file):
            if (name in (NOTE, CAPABILITY) or _is_users(name)) and (value := _value(file, name)) is not None:
                found[name] = value
    if not ids.is_single:
        root = found.get(CAPABILITY, b"")[20:]
        if root and ids.inside(int.from_bytes(root, "little"), 0)[0]:  # it holds in some other namespace
            del found[CAPABILITY]
        return Metadata(*ids.inside(status.st_uid, status.st_gid), mode, _kept(found))
    if noted and (note := _NOTE.fullmatch(found.get(NOTE, b""))):
        found[CAPABILITY] = bytes.fromhex(note[4].decode())
        return Metadata(int(note[1]), int(note[2]), int(note[3], 8), _kept(found))
    return Metadata(0, 0, mode, _kept(found))


def read_true(place: str, ids: IdMap) -> Metadata:
    """For a file of a stored layer. A link or a FIFO can hold no note, so it gets its folder's owner."""
    status = os.lstat(place)
    meta = read(place, status, ids)
    if ids.is_single and not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        folder = read_true(os.path.dirname(place), ids)
        return meta._replace(uid=folder.uid, gid=folder.gid)
    return meta


def _value(file: int | str, name: str) -> bytes | None:
    try:
        return os.getxattr(file, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOVERFLOW):  # the second: a capability of an unmapped root
            return None
        raise


def _names(file: int | str) -> list[str]:
    try:
        return os.listxattr(file)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _is_users(name: str) -> bool:
    # A pax record cannot hold a name with "=" in it.
    return name.startswith("user.") and not name.startswith(_RESERVED) and not {"\0", "="} & set(name)


def _kept(attributes: dict[str, bytes]) -> dict[str, bytes]:
    """The other attributes steer overlayfs or the host's security modules, or hold ids of their own."""
    kept = {name: value for name, value in attributes.items() if _is_users(name)}
    value = attributes.get(CAPABILITY, b"")
    flags = int.from_bytes(value[:4], "little")
    if len(value) == _CAPABILITY_SIZES.get(flags & 0xFF00_0000):
        kept[CAPABILITY] = struct.pack("<I16s", _REVISION_2 | flags & _EFFECTIVE, value[4:20])
    return kept
