"""Progress and results in the terminal. Under torchrun, only rank 0 prints."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table as RichTable
from rich.text import Text

from rlgc.progress import CallCounter, Progress, ProgressTracker, run_periodically
from rlgc.report import tables
from rlgc.report.cells import Table
from rlgc.report.entries import Entry
from rlgc.report.footnotes import describe_protocol, list_comparability_warnings
from rlgc.storage.summary import Summary

if TYPE_CHECKING:
    from rlgc.detectors.checks.runner import Checks

LOG_INTERVAL_SECONDS = 15
LOG_WIDTH = 200
"""The maximum table width when the output is not a terminal."""


def _create_console(stderr: bool = False) -> Console:
    is_quiet = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK", "0") != "0"
    return Console(stderr=stderr, quiet=is_quiet, markup=False, emoji=False, highlight=False)


def print_text(text: str, style: str | None = None) -> None:
    _create_console().print(text, style=style, soft_wrap=True)


def show_log_record(record: logging.LogRecord) -> None:
    print_text(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_text(warning, "yellow")


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Show a progress bar with an ETA or, if stderr is not a terminal, a line every `LOG_INTERVAL_SECONDS`."""
    console, tracker, initial_calls = _create_console(stderr=True), ProgressTracker(), CallCounter.calls

    def format_status() -> str:
        call_count = CallCounter.calls - initial_calls
        return f"{tracker}, {call_count:,} detector calls" if call_count else str(tracker)

    def render_bar() -> RichTable:
        grid = RichTable.grid(padding=(0, 1))
        grid.add_row(ProgressBar(tracker.total or None, tracker.done, 20), Text(format_status()))
        return grid

    if console.is_terminal:
        with Live(get_renderable=render_bar, console=console, transient=True, refresh_per_second=2):
            yield tracker
    else:
        with run_periodically(lambda: console.print(format_status(), soft_wrap=True), LOG_INTERVAL_SECONDS):
            yield tracker


def show_table(table: Table, with_caption: bool = True) -> None:
    console = _create_console()
    available_width = console.width if console.is_terminal else LOG_WIDTH
    # A heading may wrap between words, but no word or number is split or cropped.
    widths = [
        max(map(cell_len, [*heading.split(), *(row.cells[index].text for row in table.rows)]))
        for index, heading in enumerate(table.columns)
    ]
    is_narrow = available_width < sum(cell_len(heading) + 2 for heading in table.columns) + widths[0]
    padding = 0 if is_narrow else 1
    rich_table = RichTable(box=box.SIMPLE_HEAD, padding=(0, padding, 0, 0), pad_edge=False, show_edge=False)
    for index, (heading, width) in enumerate(zip(table.columns, widths, strict=True)):
        justify: JustifyMethod = "right" if index else "left"
        rich_table.add_column(Text(heading), justify=justify, min_width=width, width=width if is_narrow else None)
    for row in table.rows:
        rich_table.add_row(*(Text(cell.text) for cell in row.cells))
    console.width = max(available_width, sum(widths) + (1 + padding) * (len(widths) - 1))
    console.print(rich_table)
    if with_caption:
        print_text(table.caption, "dim")


def show_verdict(summary: Summary, heading: str = "") -> None:
    print_text(f"\n{heading}{summary.verdict}", "bold")
    show_warnings([*summary.warnings, *summary.notes])


def show_run(summary: Summary) -> None:
    settings = summary.settings
    print_text(f"\nAudit of {settings.name or settings.detector} on {settings.data_name or settings.data}", "bold")
    outcome_tables = [tables.build_outcome_table(summary, group) for group in summary.attackers if summary.clean.found]
    other_tables = [tables.build_post_processing_table(summary)]
    if summary.checks.score or summary.untouched.images:
        other_tables.insert(0, tables.build_image_level_table(summary))
    for table in (*outcome_tables, *other_tables):
        if table.rows:
            print_text(f"\n{table.title}", "bold")
            show_table(table, with_caption=table not in outcome_tables[:-1])  # These share one caption.
    for name, training in summary.training.items():
        print_text(f"Training {name} took {training.describe_cost()}.", "dim")
    show_verdict(summary)
    for sentence in summary.explanation:
        print_text(f"Why: {sentence}")
    for step in summary.advice:
        print_text(f"Next: {step}")


def show_comparison(entries: Sequence[Entry]) -> None:
    show_table(tables.build_comparison_table(entries))
    for entry in entries:
        show_verdict(entry.summary, f"{entry.title}:\n")
    show_warnings(list_comparability_warnings(entries, include_data=True))


def show_means(entries: Sequence[Entry]) -> None:
    for entry in entries:
        print_text(f"\n{entry.detector} on {entry.data}", "bold")
        if (table := tables.build_means_table(entry.summary)).rows:
            show_table(table)
            print_text(describe_protocol(entry.summary), "dim")
        show_verdict(entry.summary)
    show_warnings(list_comparability_warnings(entries))


def show_checks(checks: Checks) -> None:
    kappas = [max(sample.kappa, 0) for sample in checks.samples]
    scores = [sample.prediction.score for sample in checks.samples if sample.prediction.score is not None]
    score_range = f"from {min(scores):.2f} to {max(scores):.2f}" if scores else "none"
    crop_size = checks.capabilities.crop
    training_input = f"{crop_size}×{crop_size} crops" if crop_size else "whole images, because crops are unsuitable"
    print_text("Output: finite, in [0, 1], of the expected shape, and deterministic (or declared random).")
    print_text(f"Clean kappa: mean {fmean(kappas):.2f} and maximum {max(kappas):.2f} on {len(kappas)} forgeries.")
    print_text(f"Pixel AUC: {checks.pixel_auc:.3f}, where 0.5 is chance and 1 is perfect.")
    print_text(f"Image-level score: {score_range}.")
    print_text(f"Gradients: {checks.capabilities.gradients}.")
    print_text(f"Attacks train on {training_input}.")
    if checks.detects_any:  # Otherwise the hints are part of the error message.
        show_warnings(checks.hints)
    show_warnings(checks.remarks)
