"""Which addresses an allowed name may lead to. No I/O."""

from __future__ import annotations

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

# Ranges that `is_global` passes in some or all Python versions, and where clouds answer about the machine.
_RESERVED = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))
_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")


def unwrapped(text: str) -> str:
    """The IPv4 address that a mapped or NAT64 address stands for. Any other is returned as it is."""
    address = ip_address(text)
    if isinstance(address, IPv4Address) or address.scope_id:
        return text
    return str(IPv4Address(address.packed[-4:])) if address.ipv4_mapped or address in _NAT64 else text


def is_public(text: str) -> bool:
    """Whether the text is an address of the open internet. Any spelling but the usual one is not."""
    try:
        address = ip_address(unwrapped(text))
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        is_tunnel = address.sixtofour or address.teredo
        return not (address.scope_id or is_tunnel) and address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast and not any(address in net for net in _RESERVED)
