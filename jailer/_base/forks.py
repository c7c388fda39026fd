"""Registers the functions that reset jailer's state in the child of a fork."""

import os
from collections.abc import Callable


def after_fork(reset: Callable[[], None]) -> Callable[[], None]:
    """Decorates a function that the child of a fork must call, since it has none of its parent's threads."""
    if hasattr(os, "register_at_fork"):  # importing jailer must work on Windows, to say what is wrong there
        os.register_at_fork(after_in_child=reset)
    return reset
