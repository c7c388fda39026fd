"""Routing over netlink: the rules that a broker sets in its jail, and what the caller's own table says.

The owner of a user namespace has every capability in it, so the caller can set a jail's routes through a
socket of that jail, although nothing inside can. None of these requests makes the kernel load a module.
"""

from __future__ import annotations

import os
import socket
import struct
from errno import EACCES, EHOSTUNREACH, EINVAL, ENETUNREACH
from ipaddress import IPv4Network, ip_address

from .._base.names import RESOLVER

HOSTS = IPv4Network("127.64.0.0/10")  # the addresses that a jail is given for allowed names
SERVICES = IPv4Network("10.89.0.0/24")  # those of linked jails
MARK = 1  # on the broker's sockets, whose packets the rules let pass

_HEADER = struct.Struct("=IHHII")
_ERROR, _NEW_ADDRESS, _NEW_ROUTE, _GET_ROUTE, _NEW_RULE, _DELETE_RULE = 2, 20, 24, 26, 32, 33
_REQUEST, _ACKNOWLEDGE, _CREATE = 1, 4, 0x400
_DESTINATION, _SOURCE, _PRIORITY, _FIREWALL_MARK, _PROTOCOL = 1, 2, 6, 10, 22  # of a rule
_INTERFACE, _PREFERRED_SOURCE, _LOCAL_ADDRESS = 4, 7, 2
_LOOK_UP, _UNREACHABLE = 1, 7
_LOCAL_TABLE, _LOCAL_ROUTE, _BOOT, _HOST_SCOPE, _LOOPBACK_INDEX = 255, 2, 3, 254, 1
_FIRST, _HOLD, _OWN, _NO_UDP, _LAST = range(1, 6)  # the priorities of the rules
_NO_ROUTE = (ENETUNREACH, EHOSTUNREACH, EACCES, EINVAL)


def hold_replies(netlink: socket.socket) -> None:
    """Keeps the jail's kernel from answering a SYN to an allowed name, so that the broker can."""
    _rule(netlink, _FIRST, _LOOK_UP, mark=MARK)
    _rule(netlink, _FIRST, _LOOK_UP, source=IPv4Network(RESOLVER))
    _rule(netlink, _HOLD, _UNREACHABLE, source=HOSTS, protocol=socket.IPPROTO_TCP)
    _rule(netlink, _LAST, _LOOK_UP)
    # Until the kernel's own first rule is gone, the others have no effect. So a failure does no harm.
    _rule(netlink, 0, _LOOK_UP, request=_DELETE_RULE)


def join_services(netlink: socket.socket, address: str) -> None:
    """After `hold_replies`. Gives the jail an address among SERVICES, and holds the replies of the rest."""
    own = IPv4Network(address)
    _rule(netlink, _FIRST, _LOOK_UP, source=own, protocol=socket.IPPROTO_TCP)
    _rule(netlink, _HOLD, _UNREACHABLE, source=SERVICES, protocol=socket.IPPROTO_TCP)
    _rule(netlink, _OWN, _LOOK_UP, destination=own)
    # Or a datagram for another service would arrive at the jail's own server.
    _rule(netlink, _NO_UDP, _UNREACHABLE, destination=SERVICES, protocol=socket.IPPROTO_UDP)
    packed = own.network_address.packed
    head = struct.pack("=4BI", socket.AF_INET, 32, 0, 0, _LOOPBACK_INDEX)
    _ask(netlink, _NEW_ADDRESS, _ACKNOWLEDGE | _CREATE, head, {_LOCAL_ADDRESS: packed})
    kind = (_LOCAL_TABLE, _BOOT, _HOST_SCOPE, _LOCAL_ROUTE)
    head = struct.pack("=8BI", socket.AF_INET, SERVICES.prefixlen, 0, 0, *kind, 0)
    route = {
        _DESTINATION: SERVICES.network_address.packed,
        _INTERFACE: struct.pack("=I", _LOOPBACK_INDEX),
        _PREFERRED_SOURCE: packed,
    }
    _ask(netlink, _NEW_ROUTE, _ACKNOWLEDGE | _CREATE, head, route)


def is_local(address: str) -> bool:
    """Whether the caller's kernel would deliver to this machine. It only looks at its routes."""
    packed = ip_address(address).packed
    family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
    head = struct.pack("=2B10x", family, 8 * len(packed))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        try:
            return _ask(netlink, _GET_ROUTE, 0, head, {_DESTINATION: packed})[7] == _LOCAL_ROUTE
        except OSError as error:
            if error.errno in _NO_ROUTE:
                return False
            raise


def _rule(
    netlink: socket.socket,
    priority: int,
    action: int,
    *,
    source: IPv4Network | None = None,
    destination: IPv4Network | None = None,
    protocol: int = 0,
    mark: int = 0,
    request: int = _NEW_RULE,
) -> None:
    attributes = {_PRIORITY: struct.pack("=I", priority)}
    networks = {_DESTINATION: destination, _SOURCE: source}
    attributes |= {key: network.network_address.packed for key, network in networks.items() if network}
    attributes |= {_PROTOCOL: bytes([protocol])} if protocol else {}
    attributes |= {_FIREWALL_MARK: struct.pack("=I", mark)} if mark else {}
    lengths = [network.prefixlen if network else 0 for network in networks.values()]
    table = _LOCAL_TABLE if action == _LOOK_UP else 0
    head = struct.pack("=8BI", socket.AF_INET, *lengths, 0, table, 0, 0, action, 0)
    _ask(netlink, request, _ACKNOWLEDGE | (_CREATE if request == _NEW_RULE else 0), head, attributes)


def _ask(
    netlink: socket.socket, request: int, flags: int, head: bytes, attributes: dict[int, bytes]
) -> bytes:
    """The body of the kernel's answer, which is there as soon as the request has been sent."""
    body = head + b"".join(
        struct.pack("=HH", 4 + len(value), key) + value + bytes(-len(value) % 4)
        for key, value in attributes.items()
    )
    # With an address, the kernel checks only the sender's rights, and not those of the socket's maker too.
    netlink.sendto(_HEADER.pack(_HEADER.size + len(body), request, _REQUEST | flags, 0, 0) + body, (0, 0))
    answer = netlink.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(answer)[1] == _ERROR and (
        code := -struct.unpack_from("=i", answer, _HEADER.size)[0]
    ):
        raise OSError(code, os.strerror(code))
    return answer[_HEADER.size :]
