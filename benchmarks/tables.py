"""Samples, summed up and held against their targets."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

# "ratio" and "added" compare a row's p50 with its baseline's; "value" is the p50 itself.
Figure = Literal["ratio", "p99 ratio", "added", "value"]

_FEWEST_FOR_P99 = 100  # with fewer samples, it would only be the worst one


@dataclasses.dataclass(frozen=True)
class Target:
    relation: Literal["≤", "≥"]
    bound: float
    figure: Figure = "ratio"

    def met_by(self, value: float | None) -> bool | None:
        if value is None:
            return None
        return value <= self.bound if self.relation == "≤" else value >= self.bound


def at_most(bound: float, figure: Figure = "ratio") -> Target:
    return Target("≤", bound, figure)


def at_least(bound: float, figure: Figure = "ratio") -> Target:
    return Target("≥", bound, figure)


def p99(samples: Sequence[float]) -> float | None:
    if len(samples) < _FEWEST_FOR_P99:
        return None
    return sorted(samples)[math.ceil(len(samples) * 0.99) - 1]


@dataclasses.dataclass
class Table:
    """The samples of one interleaved run, all in one unit. `key` names it in the JSON."""

    key: str
    title: str
    unit: str
    samples: Mapping[str, Sequence[float]]
    notes: list[str] = dataclasses.field(default_factory=list)
    layers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _baselines: dict[str, str] = dataclasses.field(default_factory=dict)
    _targets: dict[str, tuple[Target, ...]] = dataclasses.field(default_factory=dict)

    def compare(self, name: str, baseline: str, *targets: Target) -> Self:
        self._baselines[name] = baseline
        return self.require(name, *targets)

    def compare_all(self, baseline: str) -> Self:
        self._baselines |= {name: baseline for name in self.samples if name != baseline}
        return self

    def require(self, name: str, *targets: Target) -> Self:
        if name not in self.samples:
            raise KeyError(f"the table {self.key} has no row {name!r}")
        self._targets[name] = targets
        return self

    def to_dict(self) -> dict[str, Any]:
        return {
            "key": self.key,
            "title": self.title,
            "unit": self.unit,
            "rows": [self._row(name) for name in self.samples],
            "notes": self.notes,
            "skipped": dict(self.skipped),
        }

    def _row(self, name: str) -> dict[str, Any]:
        own, baseline = self.samples[name], self._baselines.get(name)
        middle, tail = statistics.median(own), p99(own)
        figures: dict[Figure, float | None] = {"value": middle}
        if baseline:
            other = self.samples[baseline]
            figures["ratio"] = _divide(middle, statistics.median(other))
            figures["p99 ratio"] = _divide(tail, p99(other))
            figures["added"] = middle - statistics.median(other)
        targets = []
        for target in self._targets.get(name, ()):
            measured = figures[target.figure]
            targets.append(
                {**dataclasses.asdict(target), "measured": measured, "met": target.met_by(measured)}
            )
        return {
            "name": name,
            "samples": len(own),
            "p50": middle,
            "p99": tail,
            "baseline": baseline,
            "ratio": figures.get("ratio"),
            "targets": targets,
            "layers": self.layers.get(name),
            "version": self.versions.get(name),
        }


def _divide(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None
