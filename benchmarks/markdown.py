"""The report as Markdown, made from the same values as the JSON."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

TIMES = "\N{MULTIPLICATION SIGN}"
_VERDICTS = {True: "met", False: "**missed**", None: "too few samples"}


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(data: dict[str, Any]) -> str:
    unit, rows = data["unit"], data["rows"]
    lines = [f"### {data['title']}", ""]
    if rows:
        lines += [
            _line(["", "n", f"p50 ({unit})", "p99", "ratio", "against", "target", "verdict"]),
            "|---|--:|--:|--:|--:|---|---|---|",
            *(_row(row, unit) for row in rows),
            "",
        ]
    if layered := [
        _line([row["name"], row["version"] or "", row["layers"]]) for row in rows if row["layers"]
    ]:
        lines += ["| | version | layers that were on |", "|---|---|---|", *layered, ""]
    remarks = [*data["notes"], *(f"Skipped {name}: {why}" for name, why in data["skipped"].items())]
    if remarks:
        lines += [*(f"- {' '.join(remark.split())}" for remark in remarks), ""]
    return "\n".join(lines)


def summary(groups: dict[str, Any]) -> str:
    judged = [
        (target["met"], f"{data['title']}: {row['name']} ({_target(target, data['unit'])})")
        for group in groups.values()
        for data in group["tables"]
        for row in data["rows"]
        for target in row["targets"]
    ]
    lines = ["## Summary", "", f"{sum(met is True for met, _ in judged)} of {len(judged)} targets met.", ""]
    lines += [f"- Missed: {what}" for met, what in judged if met is False]
    lines += [f"- Too few samples: {what}" for met, what in judged if met is None]
    for name, group in groups.items():
        lines += [f"- {name} {how}: {group[how]}" for how in ("skipped", "failed") if group[how]]
    return "\n".join(lines)


def _row(row: dict[str, Any], unit: str) -> str:
    return _line(
        [
            row["name"],
            str(row["samples"]),
            number(row["p50"]),
            number(row["p99"]),
            "" if row["ratio"] is None else number(row["ratio"]) + TIMES,
            row["baseline"] or "",
            "; ".join(_target(target, unit) for target in row["targets"]),
            "; ".join(_verdict(target, unit) for target in row["targets"]),
        ]
    )


def _amount(value: float, figure: str, unit: str) -> str:
    return number(value) + (TIMES if figure.endswith("ratio") else "" if unit == "count" else f" {unit}")


def _target(target: dict[str, Any], unit: str) -> str:
    label = {"p99 ratio": "p99 ", "added": "adds "}.get(target["figure"], "")
    return f"{label}{target['relation']} {_amount(target['bound'], target['figure'], unit)}"


def _verdict(target: dict[str, Any], unit: str) -> str:
    verdict = _VERDICTS[target["met"]]
    if target["figure"] in ("ratio", "value") or target["measured"] is None:
        return verdict  # the figure has a column of its own
    return f"{verdict} ({_amount(target['measured'], target['figure'], unit)})"


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
