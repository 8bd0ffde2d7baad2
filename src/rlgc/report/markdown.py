"""Tables as GitHub Flavored Markdown."""

import re
from collections.abc import Iterator, Sequence

from rlgc.report.cells import Cell, Table

MARKER = "<!-- Written by rlgc report, which replaces this file. -->"


def escape_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))


def _render_cell(cell: Cell) -> str:
    return f"{escape_text(cell.text)} {cell.interval}".rstrip()


def _render_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _render_notes(notes: Sequence[str]) -> list[str]:
    return [*(f"- {escape_text(note)}" for note in notes), ""]


def _render_table(table: Table) -> Iterator[str]:
    datasets = [name for name, span in table.column_groups for _ in range(span)]
    headings = [escape_text(f"{name}: {column}") for name, column in zip(datasets, table.columns[1:], strict=True)]
    yield from (f"### {table.title}", "", escape_text(table.caption), "")
    yield _render_row(["Detector", "Attack", *headings])
    yield _render_row(["---", "---", *["--:"] * len(headings)])
    detector = ""
    for row in table.rows:
        cells = list(map(_render_cell, row.cells))
        if row.style == "heading":
            (detector,) = cells
        else:
            yield _render_row([detector, *cells])
    yield from ("", *_render_notes(table.notes))


def render_markdown(tables: Sequence[Table], paragraphs: Sequence[str]) -> str:
    lines = [f"{escape_text(paragraph)}\n" for paragraph in paragraphs]
    lines += [line for table in tables for line in _render_table(table)]
    return "\n".join([MARKER, "", *lines])
