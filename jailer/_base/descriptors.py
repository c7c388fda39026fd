"""Every descriptor is owned by a Descriptor from the moment that it exists, and a plain int is borrowed.

So none is lost or closed twice, whenever a KeyboardInterrupt comes. _descriptors.pyi has the interface.
"""

from typing import TYPE_CHECKING

from .errors import UnsupportedError
from .forks import after_fork

__all__ = ["Descriptor", "own", "pipe", "receive", "shut_down", "socket_pair"]

try:
    from ._descriptors import Descriptor, close_channels, own, pipe, receive, shut_down, socket_pair

    after_fork(close_channels)  # or a jail would not see the end of its input while the fork lives
except ImportError:  # importing jailer must still work, so that it can say what is wrong
    if not TYPE_CHECKING:

        def _missing(*arguments, **keywords):
            raise UnsupportedError("jailer's C extension did not load: `jailer doctor` says what to do")

        Descriptor = own = pipe = receive = shut_down = socket_pair = _missing
