"""Tables for a paper, with detectors in the rows and datasets in the columns. Large ones are split to fit a page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, product

from rlgc.report.cells import (
    EARLY_STOP_NOTE,
    EMPTY,
    Cell,
    Row,
    Table,
    format_estimate,
    format_interval,
    format_upper_bound,
    has_upper_bound,
)
from rlgc.report.entries import Entry
from rlgc.report.footnotes import list_footnotes, list_warnings
from rlgc.report.labels import THREAT_MODELS, get_title
from rlgc.report.measurements import COSTS, METRICS, Measurement, iterate_measurements

DEFAULT_METRICS = ("kappa", "f1", "pixel-auc", "image-auc")
HEADINGS = METRICS | COSTS | {"n": "n"}
MAX_COLUMNS, MAX_ROWS = 8, 16
MAX_CAPTION_WARNINGS = 3
"""Further warnings go below the table in small type, since a long caption overflows the page."""
FORMAT_SPECS = {"beaten": ".0%", "queries": ".1f", "gradients": ".1f", "psnr": ".1f"}
NO_VERDICT = Cell("n/a")
COLUMN_DEFINITIONS = (
    "ASR is the attack success rate on detected forgeries, and n counts the detected and all forgeries. The range with "
    "each value is its 95% confidence interval."
)


def _format_cell(measurement: Measurement | None, column: str) -> Cell:
    if measurement and column == "n":
        return Cell("/".join(map(str, measurement.counts)))
    if measurement is None or column not in measurement.values:
        return EMPTY
    estimate = measurement.values[column]
    is_upper_bound = column in METRICS and measurement.stopped_early
    cell = (
        format_upper_bound(estimate) if is_upper_bound else format_estimate(estimate, FORMAT_SPECS.get(column, ".3f"))
    )
    return replace(cell, interval=format_interval(estimate, FORMAT_SPECS.get(column, ".2f")))


def _get_row_order(measurement: Measurement) -> tuple[int, int]:
    return [None, *THREAT_MODELS].index(measurement.attacker), measurement.epsilon or 0


def _get_row_label(measurement: Measurement) -> str:
    if measurement.attacker is None:
        return "No attack"
    name = measurement.attack or get_title(measurement.attacker)
    return f"{name}, ε = {measurement.epsilon}" if measurement.epsilon else name


@dataclass(frozen=True)
class Pivot:
    """The specification of a table: which measurements are its rows, and which values its columns."""

    key: str
    title: str
    caption: str
    includes: Callable[[Measurement], bool]
    columns: Sequence[str]

    def build_tables(self, entries: Sequence[Entry]) -> Iterator[Table]:
        measurements = [item for entry in entries for item in iterate_measurements(entry.summary)]
        measurements = sorted(filter(self.includes, measurements), key=_get_row_order)
        labels = list(dict.fromkeys(map(_get_row_label, measurements)))
        columns = [name for name in self.columns if any(_format_cell(item, name) != EMPTY for item in measurements)]
        if not columns:
            return
        columns.append("n")
        all_detectors = dict.fromkeys(entry.detector for entry in entries)
        all_datasets = dict.fromkeys(entry.data for entry in entries)
        detector_pages = batched(all_detectors, max(1, MAX_ROWS // len(labels)), strict=False)
        dataset_pages = batched(all_datasets, max(1, MAX_COLUMNS // len(columns)), strict=False)
        for detectors, datasets in product(detector_pages, dataset_pages):
            shown = [entry for entry in entries if entry.detector in detectors and entry.data in datasets]
            rows = []
            for detector in dict.fromkeys(entry.detector for entry in shown):
                by_dataset = {entry.data: entry for entry in shown if entry.detector == detector}
                rows.append(Row([Cell(detector)], "heading"))
                rows += _build_detector_rows([by_dataset.get(data) for data in datasets], labels, columns)
            if not rows:
                continue
            warnings = list_warnings(shown, entries)
            notes = [*warnings[MAX_CAPTION_WARNINGS:], *list_footnotes(shown)]
            if any(has_upper_bound(row.cells) for row in rows):
                notes.append(EARLY_STOP_NOTE)
            if "image-auc" in columns and not all(entry.summary.untouched.images for entry in shown):
                notes.append("Image AUC needs authentic images.")
            headings = ["", *(HEADINGS[column] for _ in datasets for column in columns)]
            column_groups = [(data, len(columns)) for data in datasets]
            caption = " ".join([self.caption, COLUMN_DEFINITIONS, *warnings[:MAX_CAPTION_WARNINGS]])
            yield Table(self.title, caption, headings, rows, column_groups, notes, self.key)


def _build_detector_rows(runs: Sequence[Entry | None], labels: Sequence[str], columns: Sequence[str]) -> list[Row]:
    """`runs` holds one detector's run on each dataset, or None where it was not audited."""
    cells_by_label: dict[str, list[Cell]] = {label: [] for label in labels}
    for run in runs:
        measurements = {_get_row_label(item): item for item in iterate_measurements(run.summary)} if run else {}
        has_no_verdict = run is not None and not measurements
        for label, cells in cells_by_label.items():
            cells += [NO_VERDICT if has_no_verdict else _format_cell(measurements.get(label), name) for name in columns]
    rows = [Row([Cell(label), *cells]) for label, cells in cells_by_label.items() if set(cells) - {EMPTY, NO_VERDICT}]
    return rows or [Row([Cell("No verdict"), *[NO_VERDICT] * (len(runs) * len(columns))])]


def build_robustness_tables(entries: Sequence[Entry], metrics: Sequence[str] = DEFAULT_METRICS) -> list[Table]:
    caption = (
        "Robustness under each threat model: the mean over all forgeries of the per-image minimum over its attacks. "
        "ε bounds the L-inf norm of the perturbation, in units of 1/255."
    )
    pivot = Pivot("robustness", "Robustness", caption, lambda item: not item.attack, [*metrics, "beaten"])
    return list(pivot.build_tables(entries))


def build_paper_tables(entries: Sequence[Entry], metrics: Sequence[str]) -> list[Table]:
    max_epsilons = {entry.summary.settings.epsilon for entry in entries}

    def is_attack(measurement: Measurement) -> bool:
        return bool(measurement.attack) and measurement.epsilon in max_epsilons

    def is_corruption(measurement: Measurement) -> bool:
        return bool(measurement.attack) and measurement.attacker == "everyday"

    columns = [*metrics, "beaten"]
    cost_caption = "The cost of each attack on the detected forgeries. PSNR is in dB."
    if any(entry.summary.settings.full_budget for entry in entries):
        cost_caption += " At full budget, PSNR is that of the strongest adversarial example."
    pivots = (
        Pivot("attacks", "Attacks", "Means over all forgeries under each attack.", is_attack, columns),
        Pivot("costs", "Costs", cost_caption, is_attack, list(COSTS)),
        Pivot("everyday", "Corruptions", "Means over all forgeries under each corruption.", is_corruption, columns),
    )
    return [
        *build_robustness_tables(entries, metrics),
        *(table for pivot in pivots for table in pivot.build_tables(entries)),
    ]
