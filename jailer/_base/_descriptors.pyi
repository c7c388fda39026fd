from collections.abc import Callable
from typing import Any

class Descriptor:
    """Owns a file descriptor, and closes it at the latest when it is collected.

    `Descriptor()` is a channel that holds none yet. C code may store one through its buffer.
    """

    @property
    def number(self) -> int:
        """-1 once it is closed. A number is only borrowed: keep its Descriptor while you use it."""

    def close(self) -> None:
        """Calling it again does nothing."""

    def detach(self) -> int:
        """Give the number to another owner."""

    def duplicate(self) -> Descriptor: ...
    def __bool__(self) -> bool: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *exception: object) -> None: ...

def own(opener: Callable[..., int], /, *arguments: Any, **keywords: Any) -> Descriptor:
    """Call a builtin such as os.open, and own the descriptor that it returns. A fork keeps it."""

# What these functions make is a channel, which a fork closes.

def socket_pair() -> tuple[Descriptor, Descriptor]: ...
def pipe(reading: bool, uid: int, gid: int, /) -> tuple[Descriptor, Descriptor]:
    """Our end, which never blocks, and then theirs. With a uid of -1, the pipe stays the caller's."""

def receive(socket: int, inbox: list[tuple[bytes, tuple[Descriptor, ...] | None]], /) -> bool:
    """Append the next record and its descriptors, if one has come.

    At the end of the stream the record is empty. None stands for descriptors that there was no room for.
    """

def shut_down(socket: int, how: int, /) -> None: ...
def close_channels() -> None: ...
