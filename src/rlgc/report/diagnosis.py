"""The charts that explain a run's result. templates/diagnosis.html renders them."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from rlgc.report.charts import UNIT_TICKS, Axis, LineChart, Marker, Series
from rlgc.report.curves import Point, compute_precision_recall_curve, compute_roc_curve
from rlgc.report.labels import get_title
from rlgc.storage.summary import (
    MAX_COMPARED_SUBSETS,
    Condition,
    Diagnosis,
    ErrorAnalysis,
    Estimate,
    Spectrum,
    Subset,
    Summary,
    select_largest_subsets,
)

CONDITION_COLORS: dict[Condition, str] = {
    "clean": "#1565c0",
    "everyday": "#f59f00",
    "black-box": "#d6336c",
    "white-box": "#343a40",
}
SPECTRUM_COLORS = ((12, 8, 40), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164))
MAX_SPECTRUM_RATIO = 16
"""The color scale is logarithmic, from the power of white noise divided by this to that power times this."""


@dataclass(frozen=True)
class BarGroup:
    label: str
    note: str
    bars: Sequence[tuple[Condition, Estimate]]


@dataclass(frozen=True)
class GroupedBarChart:
    """Bars from 0 to 1, with their confidence intervals."""

    title: str
    groups: Sequence[BarGroup]
    is_percentage: bool = False


@dataclass(frozen=True)
class DiagnosisSection:
    errors: Mapping[Condition, ErrorAnalysis]
    titles: Mapping[Condition, str]
    precision_recall: GroupedBarChart
    subset_charts: Sequence[GroupedBarChart]
    curves: Sequence[LineChart]
    spectra: Sequence[tuple[str, Spectrum, str]]
    """Each attack with its spectrum and the data URL of that spectrum's image."""


def _get_condition_title(condition: Condition) -> str:
    return "No attack" if condition == "clean" else get_title(condition)


def _iterate_subset_charts(
    kind: str, subsets: Mapping[str, Subset], conditions: Sequence[Condition]
) -> Iterator[GroupedBarChart]:
    shown = select_largest_subsets(subsets, MAX_COMPARED_SUBSETS)
    subject = kind if len(shown) == len(subsets) else f"{kind} (the largest {len(shown)} of {len(subsets)})"
    attackers = [condition for condition in conditions if condition != "clean"]
    kappa_groups, rate_groups = [], []
    for name, subset in shown.items():
        kappas: list[tuple[Condition, Estimate]] = [("clean", subset.clean)]
        kappas += [(attacker, subset.robust.get(attacker, Estimate())) for attacker in attackers]
        kappa_groups.append(BarGroup(name, f"n = {subset.images}", kappas))
        rates: list[tuple[Condition, Estimate]] = [(who, subset.beaten.get(who, Estimate())) for who in attackers]
        rate_groups.append(BarGroup(name, f"{subset.found} detected", rates))
    yield GroupedBarChart(f"Kappa by {subject}", kappa_groups)
    if attackers:
        yield GroupedBarChart(f"ASR by {subject}", rate_groups, is_percentage=True)


def _iterate_curve_charts(diagnosis: Diagnosis, errors: Mapping[Condition, ErrorAnalysis]) -> Iterator[LineChart]:
    def build_chart(
        title: str,
        labels: tuple[str, str],
        compute_curve: Callable[[ErrorAnalysis], list[Point]],
        get_operating_point: Callable[[ErrorAnalysis], Point | None],
    ) -> LineChart:
        series, markers = [], []
        for condition, analysis in errors.items():
            color = CONDITION_COLORS[condition]
            series.append(Series(_get_condition_title(condition), color, compute_curve(analysis), has_markers=False))
            if point := get_operating_point(analysis):
                markers.append(Marker(*point, "", color, is_hollow=False))
        return LineChart(title, Axis(labels[0], UNIT_TICKS), Axis(labels[1], UNIT_TICKS), series, markers)

    def compute_kappa_curve(analysis: ErrorAnalysis) -> list[Point]:
        return list(zip(diagnosis.thresholds, analysis.kappas, strict=True))

    index = diagnosis.operating_index

    def get_roc_point(analysis: ErrorAnalysis) -> Point:
        return compute_roc_curve(analysis)[len(diagnosis.thresholds) - index]

    def get_precision_recall_point(analysis: ErrorAnalysis) -> Point | None:
        true, false = sum(analysis.forged_histogram[index + 1 :]), sum(analysis.authentic_histogram[index + 1 :])
        return (true / sum(analysis.forged_histogram), true / (true + false)) if true + false else None

    yield build_chart("ROC curve", ("False positive rate", "True positive rate"), compute_roc_curve, get_roc_point)
    yield build_chart(
        "Precision-recall curve", ("Recall", "Precision"), compute_precision_recall_curve, get_precision_recall_point
    )
    yield build_chart(
        "Kappa against the threshold",
        ("Threshold", "Mean kappa"),
        compute_kappa_curve,
        lambda analysis: compute_kappa_curve(analysis)[index],
    )


def _encode_spectrum(spectrum: Spectrum) -> str:
    levels = np.log(np.clip(spectrum.power, 1 / MAX_SPECTRUM_RATIO, MAX_SPECTRUM_RATIO)) / np.log(MAX_SPECTRUM_RATIO)
    stops = np.linspace(-1, 1, len(SPECTRUM_COLORS))
    pixels = np.dstack([np.interp(levels, stops, channel) for channel in np.transpose(SPECTRUM_COLORS)])
    content = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def build_diagnosis_section(summary: Summary) -> DiagnosisSection | None:
    """A run without a verdict shows only its clean results."""
    diagnosis = summary.diagnosis
    if diagnosis is None:
        return None
    errors = {name: analysis for name, analysis in diagnosis.errors.items() if summary.clean.found or name == "clean"}
    precisions = BarGroup("Precision", "", [(name, analysis.precision) for name, analysis in errors.items()])
    recalls = BarGroup("Recall", "", [(name, analysis.recall) for name, analysis in errors.items()])
    return DiagnosisSection(
        errors,
        titles={name: _get_condition_title(name) for name in errors},
        precision_recall=GroupedBarChart("Precision and recall", [precisions, recalls]),
        subset_charts=[
            chart
            for kind, subsets in summary.list_groupings()
            for chart in _iterate_subset_charts(kind, subsets, list(errors))
        ],
        curves=list(_iterate_curve_charts(diagnosis, errors)),
        spectra=[(attack, spectrum, _encode_spectrum(spectrum)) for attack, spectrum in diagnosis.spectra.items()],
    )
