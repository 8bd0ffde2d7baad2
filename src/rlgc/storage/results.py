"""The record of one attack on one image, and its CSV serialization."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from rlgc.storage.summary import AttackerGroup, Summary
from rlgc.threat_model import Outcome

NO_ATTACK = "none"
"""The value of `Result.attack` for an image that was not attacked."""
POST_PROCESSING = {"jpeg95": "jpeg-95", "jpeg75": "jpeg-75", "half": "resize-50"}
"""The corruptions that `--survival` applies, by the suffix of their CSV columns."""
FORMULA_PREFIXES = tuple("=+-@\t\r\n")
MIN_OVER_SEGMENTATION_RECALL = 0.5


@dataclass(frozen=True, slots=True)
class PostProcessedScores:
    """The metrics of the clean and the attacked image after one post-processing operation."""

    clean_f1: float
    f1: float
    clean_kappa: float | None = None
    kappa: float | None = None


@dataclass(frozen=True, slots=True)
class Result:
    """A row of results.csv or untouched.csv. docs/reports.md describes the columns. A `failed` row has no metrics."""

    image: str
    attack: str
    outcome: Outcome
    queries: int = 0
    clean_f1: float | None = None
    f1: float | None = None
    psnr: float | None = None
    iou: float | None = None
    precision: float | None = None
    recall: float | None = None
    auc: float | None = None
    false_alarm_area: float | None = None
    clean_iou: float | None = None
    clean_auc: float | None = None
    clean_false_alarm_area: float | None = None
    mse: float | None = None
    ssim: float | None = None
    largest_change: int | None = None
    rms_in_mask: float | None = None
    monitor_flags_at: int | None = None
    blacklight_flags_at: int | None = None
    survival: dict[str, PostProcessedScores] | None = None
    error: str | None = None
    attacker: AttackerGroup | None = None
    epsilon: int | None = None
    gradients: int = 0
    clean_kappa: float | None = None
    kappa: float | None = None
    clean_mcc: float | None = None
    mcc: float | None = None
    clean_score: float | None = None
    score: float | None = None
    clean_flagged: bool | None = None
    flagged: bool | None = None
    clean_flagged_area: float | None = None
    flagged_area: float | None = None
    inpainter: str | None = None
    source: str | None = None
    clean_precision: float | None = None
    clean_recall: float | None = None
    mask_area: float | None = None
    curve: tuple[tuple[int, float, float, float], ...] = field(default=(), compare=False)
    """(budget spent, kappa, F1, MSE) at each new best adversarial example. It is not written to the CSV files."""

    @property
    def over_segmented(self) -> bool:
        """Whether the forgery is undetected mainly because of false positives: the clean map covers the mask."""
        recall, precision = self.clean_recall or 0, self.clean_precision or 0
        return self.outcome == "missed" and recall >= MIN_OVER_SEGMENTATION_RECALL and precision < recall


@dataclass(frozen=True, repr=False)
class AuditResults:
    record: Summary
    """The content of summary.json, typed."""
    path: Path | None
    results: Sequence[Result]
    """A row for each forgery, attack and epsilon."""
    untouched: Sequence[Result]
    """The rows of the authentic images."""


def _list_survival_columns(*metrics: str) -> list[str]:
    return [f"{metric}_{suffix}" for metric in metrics for suffix in POST_PROCESSING]


_FIELDS = [column.name for column in fields(Result) if column.name != "curve"]
_SURVIVAL_FIELDS = [column.name for column in fields(PostProcessedScores)]
# Columns keep their positions across releases, so new ones go last.
COLUMNS = [
    *_FIELDS[: _FIELDS.index("survival")],
    *_list_survival_columns("f1", "clean_f1"),
    *_FIELDS[_FIELDS.index("error") : _FIELDS.index("clean_precision")],
    *_list_survival_columns("kappa", "clean_kappa"),
    *_FIELDS[_FIELDS.index("clean_precision") :],
]
TEXT_COLUMNS = ("image", "attack", "error", "inpainter", "source")
_COLUMN_INDICES = {column: index for index, column in enumerate(COLUMNS)}
# The survival columns read the `survival` field, which is None or is expanded afterwards.
_get_fields = attrgetter(*(column if column in _FIELDS else "survival" for column in COLUMNS))


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet would evaluate `text` as a formula."""
    return text.lstrip(" ").startswith(FORMULA_PREFIXES)


def get_row_values(result: Result) -> list[Any]:
    """Return the values of `result` in the order of `COLUMNS`."""
    values = list(_get_fields(result))
    if result.survival is not None:
        for suffix in POST_PROCESSING:
            for metric in _SURVIVAL_FIELDS:
                values[_COLUMN_INDICES[f"{metric}_{suffix}"]] = getattr(result.survival.get(suffix), metric, None)
    return values


def _get_escaped_values(result: Result) -> list[Any]:
    values = get_row_values(result)
    for column in TEXT_COLUMNS:
        # With the prefix ./, a name such as =1+1.png is plain text and still the same path.
        if (text := values[_COLUMN_INDICES[column]]) and is_formula(text):
            values[_COLUMN_INDICES[column]] = f"./{text}"
    return values


def to_csv(results: Iterable[Result]) -> bytes:
    text = io.StringIO(newline="")
    text.write(",".join(COLUMNS) + "\r\n")
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_get_escaped_values, results))
    return text.getvalue().encode(errors="replace")


def read_csv(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the non-empty cells of each row, by `Result` field name and not yet validated."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            cells: dict[str, Any] = {column: cell for column, cell in row.items() if cell}
            for column in TEXT_COLUMNS:
                if (text := cells.get(column, "")).startswith("./") and is_formula(text[2:]):
                    cells[column] = text[2:]
            survival = {
                suffix: {metric: cells.get(f"{metric}_{suffix}") for metric in _SURVIVAL_FIELDS}
                for suffix in POST_PROCESSING
                if f"f1_{suffix}" in cells and f"clean_f1_{suffix}" in cells
            }
            yield cells | {"survival": survival or None}
