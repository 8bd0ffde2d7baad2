"""Figures for a paper: kappa and F1 against the attack strength, with a line for each detector."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from rich.cells import cell_len

from rlgc.arguments import require_known
from rlgc.errors import RlgcError
from rlgc.progress import logger
from rlgc.report import FIGURE_MARKER
from rlgc.report.entries import Entry
from rlgc.report.fonts import find_families, replace_missing_glyphs
from rlgc.report.footnotes import list_footnotes, list_warnings
from rlgc.report.labels import COLORS
from rlgc.report.measurements import METRICS, Measurement, iterate_measurements
from rlgc.storage.summary import Summary

AXIS_LABELS = {
    "epsilon": "Epsilon (8-bit values)",
    "queries": "Queries",
    "jpeg": "JPEG quality",
    "blur": "Blur kernel size",
    "noise": "Noise variance",
}
PLOTTED_METRICS = ("kappa", "f1")
CORRUPTION_PREFIXES = {"jpeg": "jpeg-", "blur": "blur-", "noise": "gaussian-"}
LINE_STYLES = {"black-box": "-", "white-box": "--"}
LINE_SIZES: dict[str, Any] = {"linewidth": 1, "markersize": 2.5}
MARKERS = "osD^v<>PX*"
PANEL_WIDTH, PANEL_HEIGHT, MIN_WIDTH = 1.45, 1.3, 3.3  # In inches.
MAX_LABEL_LENGTH = 22
METADATA = {"svg": {"Title": FIGURE_MARKER, "Date": None}, "pdf": {"Title": FIGURE_MARKER, "CreationDate": None}}
STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    "svg.hashsalt": "rlgc",
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
}


@dataclass(frozen=True)
class Curve:
    attacker: str
    points: Sequence[tuple[int | None, float]]
    """(strength, metric), by increasing severity. None is the clean image on the JPEG axis, which has no zero."""
    is_upper_bound: bool = False


type Panel = list[tuple[int, Curve]]
"""Each curve with the index of its detector."""


class ReportFigure(Figure):
    """A figure that displays itself in a notebook without pyplot."""

    def to_bytes(self, file_format: str) -> bytes:
        content = io.BytesIO()
        with matplotlib.rc_context(STYLE):
            self.savefig(content, format=file_format, metadata=METADATA.get(file_format), dpi=140)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")


def _iterate_curves(summary: Summary, axis: str, metric: str) -> Iterator[Curve]:
    values: list[tuple[Measurement, float]] = [
        (item, estimate.value)
        for item in iterate_measurements(summary)
        if (estimate := item.values.get(metric)) and estimate.value is not None
    ]
    if not values:
        return
    _, clean_value = values[0]
    if axis == "epsilon":
        for attacker in LINE_STYLES:
            if worst_cases := [
                (item, value) for item, value in values if item.attacker == attacker and not item.attack
            ]:
                points = [(0, clean_value), *((item.epsilon, value) for item, value in worst_cases)]
                yield Curve(attacker, points, any(item.stopped_early for item, _ in worst_cases))
    elif axis == "queries":
        if (group := summary.headline.get("black-box")) and group.curve:
            points = [(point.spent, point.value if metric == "kappa" else point.f1 or 0) for point in group.curve]
            stopped_early = any(item.stopped_early for item, _ in values if item.attacker == "black-box")
            yield Curve("black-box", points, stopped_early)
    else:
        prefix = CORRUPTION_PREFIXES[axis]
        by_name = {item.attack: value for item, value in values if item.attack and item.attacker == "everyday"}
        levels = sorted((int(name.removeprefix(prefix)), by_name[name]) for name in by_name if name.startswith(prefix))
        if levels and axis == "jpeg":
            yield Curve("everyday", [(None, clean_value), *reversed(levels)])
        elif levels:
            yield Curve("everyday", [(0, clean_value), *levels])


def _get_detector_style(index: int) -> dict[str, Any]:
    return LINE_SIZES | {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def _draw_panel(axes: Axes, axis: str, panel: Panel, strengths: Sequence[int]) -> None:
    """`strengths` are the sorted x values of all panels in this column."""
    uncompressed_x = strengths[-1] + 15
    for detector_index, curve in panel:
        axes.plot(
            [uncompressed_x if strength is None else strength for strength, _ in curve.points],
            [value for _, value in curve.points],
            LINE_STYLES.get(curve.attacker, "-"),
            markevery=max(1, len(curve.points) // 10),
            clip_on=False,
            **_get_detector_style(detector_index),
        )
    axes.set(ylim=(0, 1), yticks=(0, 0.5, 1))
    axes.grid(axis="y", linewidth=0.3)
    if axis == "jpeg":
        ticks, min_spacing = [uncompressed_x], 0.22 * (uncompressed_x - strengths[0])
        for quality in reversed(strengths):
            if ticks[-1] - quality >= min_spacing:
                ticks.append(quality)
        axes.set_xticks(ticks, ["none", *map(str, ticks[1:])])
        axes.xaxis.set_inverted(True)
    elif axis != "queries" and len(strengths) <= 5:
        axes.set_xticks(strengths)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _build_legend(entries: Sequence[Entry], curves: Sequence[Curve]) -> list[tuple[Line2D, str]]:
    with_verdict = {entry.detector for entry in entries if entry.summary.clean.found}
    legend = []
    for index, detector in enumerate(dict.fromkeys(entry.detector for entry in entries)):
        label = detector if detector in with_verdict else f"{detector} (no verdict)"
        legend.append((Line2D([], [], **_get_detector_style(index)), replace_missing_glyphs(label)))
    attackers = {curve.attacker for curve in curves}
    if "white-box" in attackers:
        for attacker in (attacker for attacker in LINE_STYLES if attacker in attackers):
            style: dict[str, Any] = LINE_SIZES | {"color": "0.3", "linestyle": LINE_STYLES[attacker]}
            legend.append((Line2D([], [], **style), f"{attacker} (epsilon panel)"))
    return legend


def _build_caption(entries: Sequence[Entry], columns: Sequence[str], curves: Sequence[Curve]) -> str:
    notes = list_footnotes(entries)
    if "queries" in columns:
        epsilons = ", ".join(dict.fromkeys(str(entry.summary.settings.epsilon) for entry in entries))
        notes.insert(0, f"Queries are black-box, at epsilon {epsilons}, and include that of the clean image.")
    if any(curve.is_upper_bound for curve in curves):
        notes.append("Attacks stopped at their first success, so their curves are upper bounds; see --full-budget.")
    return "\n".join([" ".join(notes), *list_warnings(entries)])


def _create_figure(row_count: int, column_count: int, legend: Sequence[tuple[Line2D, str]]) -> tuple[ReportFigure, Any]:
    """Return a figure with the legend above, and its 2-D array of empty panels."""
    width = max(MIN_WIDTH, PANEL_WIDTH * column_count)
    handles, labels = zip(*legend, strict=True)
    legend_item_width = 0.5 + 0.06 * max(map(cell_len, labels))
    legend_columns = max(1, min(len(labels), int(width / legend_item_width)))
    legend_height = 0.1 + 0.15 * math.ceil(len(labels) / legend_columns)
    height = PANEL_HEIGHT * row_count + 0.3 + legend_height

    figure = ReportFigure((width, height))
    grid = figure.subplots(row_count, column_count, squeeze=False, sharex="col", sharey=True)
    figure.subplots_adjust(
        left=0.62 / width,
        bottom=0.38 / height,
        right=1 - 0.1 / width,
        top=1 - legend_height / height,
        wspace=0.15,
        hspace=0.22,
    )
    figure.legend(handles, labels, loc="upper center", ncols=legend_columns, frameon=False, borderaxespad=0.1)
    return figure, grid


def _collect_panels(
    entries: Sequence[Entry], rows: Sequence[tuple[str, str]], axes: Sequence[str]
) -> Mapping[str, list[Panel]]:
    """Return, for each axis that some run varied, its panel in each (dataset, metric) row."""
    detectors = list(dict.fromkeys(entry.detector for entry in entries))

    def collect_panel(axis: str, data: str, metric: str) -> Panel:
        return [
            (detectors.index(entry.detector), curve)
            for entry in entries
            if entry.data == data
            for curve in _iterate_curves(entry.summary, axis, metric)
        ]

    columns = {axis: [collect_panel(axis, *row) for row in rows] for axis in axes}
    return {axis: panels for axis, panels in columns.items() if any(panels)}


def draw_figure(entries: Sequence[Entry], metrics: Sequence[str], against: Sequence[str]) -> ReportFigure:
    """Draw a row of panels for each dataset and metric, and a column for each strength that some run varied.

    The settings and the warnings are logged, since a figure in a paper holds no notes.
    """
    require_known("--against", against, AXIS_LABELS)
    plotted_metrics = [metric for metric in metrics or PLOTTED_METRICS if metric in PLOTTED_METRICS]
    if not plotted_metrics:
        raise RlgcError(f"Figures show kappa and f1, not {', '.join(metrics)}. Tables have the other metrics.")
    against = against or list(AXIS_LABELS)
    rows = list(product(dict.fromkeys(entry.data for entry in entries), plotted_metrics))
    columns = _collect_panels(entries, rows, against)
    if not columns:
        raise RlgcError(f"There is nothing to plot against {' or '.join(against)}. {_build_caption(entries, [], [])}")
    curves = [curve for panels in columns.values() for panel in panels for _, curve in panel]
    legend = _build_legend(entries, curves)
    font_families = find_families("".join([*(data for data, _ in rows), *(label for _, label in legend)]))
    logger.warning(f"For the figure's caption: {_build_caption(entries, list(columns), curves)}")

    with matplotlib.rc_context(STYLE | {"font.family": font_families}):
        figure, grid = _create_figure(len(rows), len(columns), legend)
        for column_axes, (axis, panels) in zip(grid.T, columns.items(), strict=True):
            strengths = {x for panel in panels for _, curve in panel for x, _ in curve.points if x is not None}
            for axes, panel in zip(column_axes, panels, strict=True):
                _draw_panel(axes, axis, panel, sorted(strengths))
            column_axes[-1].set_xlabel(AXIS_LABELS[axis])
        for axes, (data, metric) in zip(grid[:, 0], rows, strict=True):
            label = data if len(data) <= MAX_LABEL_LENGTH else f"…{data[1 - MAX_LABEL_LENGTH :]}"
            axes.set_ylabel(f"{replace_missing_glyphs(label)}\n{METRICS[metric]}")
    return figure
