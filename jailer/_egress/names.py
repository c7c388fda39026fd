"""The loopback address that each allowed name has in a jail. It tells the broker which name was dialled."""

from __future__ import annotations

from .routes import HOSTS

MAX_NAMES = 4096
_FIRST = 2  # the name server has the one before it


class Names:
    """Past MAX_NAMES, it forgets the name that has been unused longest. No I/O."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}  # the last one was used last
        self._names: dict[str, str] = {}
        self._given = 0

    def address_of(self, name: str) -> str:
        """Counts as a use of the name."""
        address = self._addresses.pop(name, None)
        while address is None or self._names.setdefault(address, name) != name:
            address = str(HOSTS[_FIRST + self._given % (HOSTS.num_addresses - _FIRST)])
            self._given += 1
        self._addresses[name] = address
        if len(self._addresses) > MAX_NAMES:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)
