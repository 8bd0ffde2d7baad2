"""All metrics of several runs as CSV, with a row for each detector, dataset, attack and epsilon."""

import csv
import io
from collections.abc import Sequence

from rlgc.report.entries import Entry
from rlgc.report.footnotes import describe_budget, list_comparability_warnings, list_run_warnings
from rlgc.report.labels import WORST_CASE
from rlgc.report.measurements import COSTS, METRICS, Measurement, iterate_measurements
from rlgc.storage.results import is_formula
from rlgc.storage.summary import Estimate

MARKER = "detector,data,attacker,attack,epsilon,stopped_early,"
"""The start of the header row."""
NO_VERDICT = Measurement(None, "no verdict", None, False, {})


def _build_row(entry: Entry, measurement: Measurement, warnings: Sequence[str]) -> dict[str, object]:
    summary = entry.summary
    row: dict[str, object] = {
        "detector": entry.detector,
        "data": entry.data,
        "attacker": measurement.attacker or "none",
        "attack": measurement.attack or (WORST_CASE if measurement.attacker else "none"),
        "epsilon": measurement.epsilon,
        "stopped_early": measurement.stopped_early,
    }
    estimates = {name: measurement.values.get(name, Estimate()) for name in METRICS | COSTS}
    row |= {name: estimate.value for name, estimate in estimates.items()}
    for name in METRICS:
        if name != "image-auc":  # It is not a mean, and has no interval.
            row |= {f"{name}_low": estimates[name].low, f"{name}_high": estimates[name].high}
    return row | {
        "forgeries": summary.clean.images,
        "found": summary.clean.found,
        "untouched": summary.untouched.images,
        "suite": summary.settings.suite,
        "suite_version": summary.settings.suite_version,
        "rlgc_version": summary.versions["rlgc"],
        "budget": describe_budget(summary),
        "warnings": " ".join(warnings),
    }


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and is_formula(value) else value


def render_csv(entries: Sequence[Entry]) -> str:
    shared_warnings, rows = list_comparability_warnings(entries), []
    for entry in entries:
        warnings = shared_warnings + list_run_warnings(entry.summary)
        measurements = list(iterate_measurements(entry.summary)) or [NO_VERDICT]
        rows += [_build_row(entry, measurement, warnings) for measurement in measurements]
    text = io.StringIO(newline="")
    text.write(",".join(rows[0]).replace("-", "_") + "\r\n")
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_escape_formula, row.values()) for row in rows)
    return text.getvalue()
