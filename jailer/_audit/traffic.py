"""Which network decisions get a line of their own. The rest are counted, so that a flood stays small."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._egress.decision import Decision

MAX_DISTINCT = 500


class Traffic:
    """Allowed and refused decisions have separate room, and so has the first one for each host and port.

    So no flood of refusals or of paths can hide a host that was reached.
    """

    def __init__(self) -> None:
        self._seen: dict[bool, set[Decision]] = {True: set(), False: set()}
        self._places: dict[bool, set[str]] = {True: set(), False: set()}
        self._omitted: Counter[tuple[bool, str | None]] = Counter()

    def admits(self, decision: Decision) -> bool:
        seen, places = self._seen[decision.allowed], self._places[decision.allowed]
        place = decision.host if decision.port is None else f"{decision.host}:{decision.port}"
        new_place = place not in places and len(places) < MAX_DISTINCT
        if new_place:
            places.add(place)
        if new_place or (decision not in seen and len(seen) < MAX_DISTINCT):
            seen.add(decision)
            return True
        self._omitted[decision.allowed, place if place in places else None] += 1
        return False

    def omitted(self) -> list[dict[str, object]]:
        return [
            {"allowed": allowed, "target": place, "count": count}
            for (allowed, place), count in self._omitted.items()
        ]
