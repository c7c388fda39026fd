"""Finds the user that one command names, and refuses one that the jail cannot have."""

from __future__ import annotations

from .._base.errors import PolicyError, UnsupportedError
from .._base.names import ACCOUNTS, Account
from .._base.wording import show
from .._host.accounts import MAX_SIZE, find_account
from .files import Files
from .instance import Instance


def account_in(jail: Instance, user: str) -> Account:
    plan, own = jail.plan, jail.plan.spec.account
    if user == plan.policy.user:
        return own
    if not plan.policy.allow_root:
        raise PolicyError(
            f"user: a command can run as {show(user)} only if its sandbox has other users: "
            'give the sandbox allow_root=True, or policy="machine"'
        )
    account = find_account(user, *(_read(jail, path) for path in ACCOUNTS))
    if plan.identity.ids is None and (account.uid, account.gid) != (own.uid, own.gid):
        remedy = "Install newuidmap (Debian's uidmap), and give this user ids in /etc/subuid and /etc/subgid"
        if plan.layout.host_writable and not plan.identity.changed:
            remedy = (
                "An ordinary user's jail has more only with subordinate ids, and with no writable host folder"
            )
        elif plan.identity.changed:
            remedy = "The user namespace in which jailer runs has too few ids to give it more"
        raise UnsupportedError(
            f"user: this jail has one id, {own.name}'s, so nothing can run as {show(user)}. {remedy}"
        )
    return account


def _read(jail: Instance, path: str) -> bytes:
    try:
        return Files(jail).read(path, MAX_SIZE)
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise PolicyError(f"user: the jail's {path} cannot be read: {error.strerror}") from None
