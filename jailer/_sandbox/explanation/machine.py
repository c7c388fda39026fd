"""Names what would give a command root, or a system that it can write."""

from __future__ import annotations

from ..facts import Context

_MACHINE = 'use policy="machine"'


def is_root(context: Context) -> bool:
    return context.uid == 0


def can_install(context: Context) -> bool:
    return is_root(context) and context.writable_root


def for_root(context: Context) -> str:
    if is_root(context):
        return ""
    if context.allow_root:
        return 'run it with user="root"'
    return 'set user="root"' if context.writable_root else _machine(context)


def for_writing(context: Context) -> str:
    if context.writable_root:
        return ""
    if not context.allow_root:
        return _machine(context)
    return "set writable_root=True" + ("" if context.own_root else " with an image")


def for_installing(context: Context) -> str:
    return " and ".join(dict.fromkeys(filter(None, (for_writing(context), for_root(context)))))


def _machine(context: Context) -> str:
    return _MACHINE if context.own_root else f"{_MACHINE} with an image"
