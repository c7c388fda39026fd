"""The chart for the README: latency and sustained rate, side by side."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .machine import in_words
from .markdown import number

# The chart brings its own background, since no one text colour reads well on both white and black.
_PAPER, _INK, _FAINT, _OURS, _OTHERS = "#f6f8fa", "#1f2328", "#59636e", "#0969da", "#8c959f"
_PANELS = {"latency": "Latency, ms (lower is better)", "rate": "Sustained runs a second (higher is better)"}


def draw(report: dict[str, Any], path: Path) -> None:
    """Writes the group `peers` to `path`, once as SVG and once as PNG."""
    import matplotlib
    from matplotlib.figure import Figure

    tables = {table["key"]: table for table in report["groups"]["peers"]["tables"]}
    medians = {key: {row["name"]: row["p50"] for row in tables[key]["rows"]} for key in _PANELS}
    names = sorted(medians["latency"], key=medians["latency"].__getitem__, reverse=True)

    # With a fixed salt and no date, equal figures give an equal file.
    with matplotlib.rc_context({"svg.hashsalt": "jailer", "font.size": 10, "text.color": _INK}):
        figure = Figure(figsize=(9, 1.9 + 0.3 * len(names)), facecolor=_PAPER, layout="constrained")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)  # type: ignore[union-attr, call-arg]
        for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
            _panel(axes, title, {name: medians[key][name] for name in names})
        figure.suptitle("Running /bin/true in a fresh sandbox, from Python", fontweight="bold")
        caption = f"Medians, on a log scale. {in_words(report['machine'])}."
        figure.supxlabel(caption + " A quick run." * report["quick"], fontsize=8, color=_FAINT)
        figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})
        figure.savefig(path.with_suffix(".png"), dpi=160)


def _panel(axes: Any, title: str, values: dict[str, float]) -> None:
    """Dots, because the length of a bar means nothing on a log scale."""
    for row, (name, value) in enumerate(values.items()):
        ours = name.startswith("jailer")
        axes.plot(value, row, "o", markersize=9, color=_OURS if ours else _OTHERS)
        axes.annotate(
            number(value),
            (value, row),
            xytext=(9, 0),
            textcoords="offset points",
            va="center",
            color=_OURS if ours else _INK,
            fontweight="bold" if ours else "normal",
            bbox={"facecolor": _PAPER, "edgecolor": "none", "pad": 1},
        )
    axes.set_xscale("log")
    axes.set_xlim(min(values.values()) / 2, max(values.values()) * 4)
    axes.set_ylim(-0.6, len(values) - 0.4)
    axes.set_yticks(range(len(values)), list(values))
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("jailer") else "normal")
    axes.xaxis.set_major_formatter(lambda value, _: number(value))
    axes.minorticks_off()
    axes.set_title(title, fontsize=10, loc="left")
    axes.set_facecolor(_PAPER)
    axes.grid(color="#d8dee4", linewidth=0.7)
    axes.tick_params(length=0, labelcolor=_INK)
    axes.spines[:].set_visible(False)
