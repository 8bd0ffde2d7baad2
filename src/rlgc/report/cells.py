"""A format-independent table of text cells, which the page, the terminal, LaTeX and Markdown all render."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rlgc.storage.summary import Estimate

EARLY_STOP_NOTE = (
    "≤ marks an upper bound: the attack stopped at its first success. Its other metrics are omitted, because they "
    "would overestimate robustness. For final values, audit with --full-budget."
)


@dataclass(frozen=True)
class Cell:
    text: str
    interval: str = ""
    is_upper_bound: bool = False


EMPTY = Cell("–")


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    style: Literal["normal", "emphasized", "heading"] = "normal"
    """A heading has one cell, which spans the table."""


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Row]
    column_groups: Sequence[tuple[str, int]] = ()
    """The headings above the columns after the first, each with its column span."""
    notes: Sequence[str] = ()
    key: str = ""
    """The stem of the table's LaTeX label."""


def format_estimate(estimate: Estimate, format_spec: str) -> Cell:
    if estimate.value is None:
        return EMPTY
    low, high = ("∞" if bound is None else format(bound, format_spec) for bound in (estimate.low, estimate.high))
    return Cell(format(estimate.value, format_spec), "" if estimate.low is None else f"{low} to {high}")


def format_interval(estimate: Estimate, format_spec: str) -> str:
    """Return the confidence interval for a narrow column: `[.61, .72]`, or `[61, 72]` for percentages."""
    if estimate.low is None:
        return ""
    bounds = ("∞" if bound is None else format(bound, format_spec) for bound in (estimate.low, estimate.high))
    low, high = (re.sub(r"^(-?)0\.", r"\1.", bound).removesuffix("%") for bound in bounds)
    return f"[{low}, {high}]"


def format_upper_bound(estimate: Estimate) -> Cell:
    """Round up to three decimals, so that the printed value is still a bound."""
    if estimate.value is None:
        return EMPTY
    return Cell(f"≤{math.ceil(round(estimate.value * 1000, 6)) / 1000:.3f}", is_upper_bound=True)


def has_upper_bound(cells: Iterable[Cell]) -> bool:
    return any(cell.is_upper_bound for cell in cells)


def build_table(title: str, caption: str, rows: Sequence[Mapping[str, Cell]], emphasize_last: bool = False) -> Table:
    """Build a table from one mapping of column names to cells per row. Empty columns are dropped."""
    all_columns = dict.fromkeys(column for row in rows for column in row)
    columns = [column for column in all_columns if any(row.get(column, EMPTY) != EMPTY for row in rows)]
    table_rows = [Row([row.get(column, EMPTY) for column in columns]) for row in rows]
    if emphasize_last:
        table_rows[-1] = Row(table_rows[-1].cells, "emphasized")
    return Table(title, caption, columns, table_rows)
