"""The charts of the HTML report. templates/chart.html renders them as inline SVG, so a report needs no Matplotlib."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from rlgc.report.labels import COLORS, WORST_CASE, get_metric_name
from rlgc.storage.summary import AttackerScores, Summary

GUIDE_COLOR = "#59636f"
MAX_INTERVALS = 6
MAX_LINEAR_BUDGET = 150
UNIT_TICKS = (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class Axis:
    """The range of an axis is from its first tick to its last."""

    label: str
    ticks: Sequence[float]
    is_logarithmic: bool = False

    @classmethod
    def from_values(cls, label: str, values: Iterable[float], min_step: float = 1) -> Axis:
        """Return an axis that covers `values`, with ticks at 1, 2 or 5 times a power of ten."""
        values = list(values)
        low, high = min(values, default=0), max(values, default=0)
        raw_step = max((high - low) / MAX_INTERVALS, min_step)
        magnitude = 10 ** math.floor(math.log10(raw_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= raw_step)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls(label, [round(index * step, 6) for index in range(first, last + 1)])

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 1."""
        low, high = self.ticks[0], self.ticks[-1]
        return math.log(value / low, high / low) if self.is_logarithmic else (value - low) / (high - low)


@dataclass(frozen=True)
class Series:
    name: str
    """The legend entry, if not empty."""
    color: str
    points: Sequence[tuple[float, float]]
    is_dashed: bool = False
    """A dashed line has no markers."""
    has_markers: bool = True


@dataclass(frozen=True)
class Marker:
    """A single annotated point."""

    x: float
    y: float
    label: str
    color: str
    is_hollow: bool


@dataclass(frozen=True)
class LineChart:
    title: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    markers: Sequence[Marker] = ()


@dataclass(frozen=True)
class BarChart:
    title: str
    bars: Sequence[tuple[str, float]]
    """Each bar's label and its value, from 0 to 1."""
    reference: float
    """The value without an attack."""


def build_corruption_chart(summary: Summary, group: AttackerScores) -> BarChart:
    bars = [(name, scores.all.kappa.value or 0) for name, scores in group.attacks.items()]
    return BarChart("Mean kappa under each corruption", bars, summary.clean.kappa.value or 0)


def _build_progress_chart(summary: Summary, subject: str, x_axis: Axis, series: Sequence[Series]) -> LineChart:
    threshold = summary.settings.criterion.beaten
    ends = [(x_axis.ticks[0], threshold), (x_axis.ticks[-1], threshold)]
    guide = Series("success threshold", GUIDE_COLOR, ends, is_dashed=True)
    y_axis = Axis(f"Mean {get_metric_name(summary)} on detected forgeries", UNIT_TICKS)
    return LineChart(f"{get_metric_name(summary, capitalize=True)} against {subject}", x_axis, y_axis, [*series, guide])


def _build_budget_chart(summary: Summary, group: AttackerScores) -> LineChart:
    series = [
        Series(name, color, [(point.spent, point.value) for point in scores.curve])
        for (name, scores), color in zip(group.attacks.items(), cycle(COLORS))
    ]
    budgets = [budget for line in series for budget, _ in line.points]
    unit = "gradients" if group.attacker == "white-box" else "queries"
    x_axis = Axis.from_values(unit.capitalize(), budgets)
    if max(budgets, default=0) > MAX_LINEAR_BUDGET:
        decades = [10**exponent for exponent in range(math.ceil(math.log10(max(budgets))) + 1)]
        x_axis = Axis(unit.capitalize(), decades, is_logarithmic=True)
    return _build_progress_chart(summary, unit, x_axis, series)


def _build_psnr_chart(summary: Summary, group: AttackerScores) -> LineChart:
    series = [
        Series(name, color, [(point.psnr, point.value) for point in scores.curve if point.psnr])
        for (name, scores), color in zip(group.attacks.items(), cycle(COLORS))
    ]
    x_axis = Axis.from_values("PSNR in dB (higher is less visible)", (x for line in series for x, _ in line.points))
    return _build_progress_chart(summary, "PSNR", x_axis, series)


def _build_epsilon_chart(summary: Summary, groups: Sequence[AttackerScores]) -> LineChart:
    clean_point = (0, summary.clean.kappa.value or 0)
    series = []
    for name, color in zip(groups[0].attacks, cycle(COLORS)):
        points = [(group.epsilon or 0, group.attacks[name].all.kappa.value or 0) for group in groups]
        series.append(Series(name, color, [clean_point, *points]))
    worst_points = [clean_point, *((group.epsilon or 0, group.worst_case.all.kappa.value or 0) for group in groups)]
    series.append(Series(WORST_CASE, "#000", worst_points, is_dashed=True))
    x_axis = Axis.from_values("Epsilon, in 8-bit values", (epsilon for epsilon, _ in worst_points))
    return LineChart("Robust kappa against epsilon", x_axis, Axis("Robust kappa", UNIT_TICKS), series)


def iterate_attack_charts(summary: Summary, groups: Sequence[AttackerScores]) -> Iterator[LineChart]:
    """`groups` are the scores of one epsilon-bounded threat model, by increasing epsilon."""
    yield _build_budget_chart(summary, groups[-1])
    yield _build_psnr_chart(summary, groups[-1])
    if len(groups) > 1:
        yield _build_epsilon_chart(summary, groups)
