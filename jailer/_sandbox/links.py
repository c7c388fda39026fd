"""Links sandboxes to each other, as the services of a compose file are. The Inspect adapter uses it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from .._base.errors import PolicyError
from .._jail.network import link_networks
from .box import Box

_Box = TypeVar("_Box", bound=Box)


def link(group: Mapping[_Box, Mapping[str, _Box | None]]) -> None:
    """Lets each sandbox reach those that its table names, on any TCP port. None is its own 127.0.0.1.

    Each must have started with a broker, which an `on_denied` that refuses is enough for.
    """
    networks = {box: box._session.usable(while_paused=True).network for box in group}
    for names in group.values():
        for name, other in names.items():
            if other is not None and other not in group:
                raise PolicyError(f"the service {name} is not one of the sandboxes that are being linked")
    link_networks(
        {
            networks[box]: {name: None if other is None else networks[other] for name, other in names.items()}
            for box, names in group.items()
        }
    )
    for box, names in group.items():
        box._session.monitor.note("link", services=[name for name in names if names[name] not in (None, box)])
