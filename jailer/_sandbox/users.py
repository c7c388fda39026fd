"""Adds to a spec its policy's user, and an image's layers with the owners that the jail is to see."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._base.names import ACCOUNTS, HOME, JAIL_ID, SANDBOX, USER, Account
from .._host import layers
from .._host.accounts import MAX_SIZE, find_account
from .._host.identity import roots_ids
from .._host.stored_ids import stored_ids
from .._jail.spec import JailSpec

if TYPE_CHECKING:
    from .._images.folders import Image

Files = tuple[tuple[str, bytes], ...]
# With one id, apt would notice that it has not become the user for its downloads.
_APT_AS_ROOT = ("/etc/apt/apt.conf.d/00jailer", b'APT::Sandbox::User "root";\n')


def with_users(spec: JailSpec, image: Image | None, inherit: Callable[[JailSpec], JailSpec]) -> JailSpec:
    """For a policy with `allow_root` or `writable_root`. `inherit` adds a snapshot's layer to a spec."""
    policy = spec.policy
    # An ordinary caller could not delete what another user had left in a folder of the host's.
    writes_to_host = policy.writable or (policy.workspace and policy.workspace_mode == "rw")
    several = policy.allow_root and (bool(roots_ids()) or not writes_to_host)

    def seen_by(user: tuple[int, int]) -> JailSpec:
        ids = stored_ids(several=several, user=user)
        if image is None or ids == spec.ids:
            return inherit(spec._replace(ids=ids))
        top, names = image.view(ids)
        return inherit(spec._replace(ids=ids, rootfs=top, layers=names))

    spec = seen_by((JAIL_ID, JAIL_ID) if policy.user == USER else (0, 0))
    if not policy.allow_root:
        return spec
    assert spec.ids is not None
    stack = (*spec.inherited_layers, *spec.root_folders)
    # An image's layers never change, and a root folder may.
    look = _look.__wrapped__ if policy.rootfs else _look
    account, files = look(stack, policy.user, spec.ids.is_single, spec.bare)
    spec = seen_by((account.uid, account.gid))
    return spec._replace(account=account, files=(*spec.files, *files))


@functools.lru_cache(maxsize=32)
def _look(stack: tuple[str, ...], user: str, has_one_id: bool, bare: bool) -> tuple[Account, Files]:
    """The user, and the files that the root lacks for it."""
    found = {path: layers.read(stack, path, MAX_SIZE) for path in ACCOUNTS}
    files = {path: "".join(rows).encode() for path, rows in ACCOUNTS.items() if not (found[path] or bare)}
    if user == USER:
        account = SANDBOX
        for path, text in found.items():
            if text and not bare and b":%d:" % JAIL_ID not in text:
                files[path] = text.rstrip(b"\n") + b"\n" + ACCOUNTS[path][1].encode()
    else:
        account = find_account(user, *(text or files.get(path, b"") for path, text in found.items()))
    if account.home == "/" and not bare:
        account = account._replace(home=HOME)
    if has_one_id and layers.find(stack, "/etc/apt/apt.conf.d"):
        files.update([_APT_AS_ROOT])
    return account, tuple(files.items())
