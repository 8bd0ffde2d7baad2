"""`rlgc.write_report`. Only figures import Matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlgc.api.run import Run
from rlgc.arguments import require_known, to_list, validate_keywords
from rlgc.errors import RlgcError
from rlgc.files import StrPath, require_replaceable, write_atomically
from rlgc.report import FIGURE_MARKER, junit, latex, markdown, spreadsheet
from rlgc.report.entries import Entry, build_entries, require_same_suite
from rlgc.report.footnotes import list_protocol_paragraphs, list_warnings
from rlgc.report.measurements import METRICS
from rlgc.report.page import render_page
from rlgc.report.paper_tables import DEFAULT_METRICS, build_paper_tables
from rlgc.storage.reading import read_summary

PAGE_SUFFIXES = (".html", ".htm")
FIGURE_SUFFIXES = (".svg", ".pdf")
OVERWRITE_MARKERS = {
    **dict.fromkeys(PAGE_SUFFIXES, ("<title>rlgc:", 1024)),
    ".tex": (latex.MARKER, len(latex.MARKER)),
    ".md": (markdown.MARKER, len(markdown.MARKER)),
    ".csv": (spreadsheet.MARKER, len(spreadsheet.MARKER)),
    ".xml": (junit.MARKER, 1024),
    ".svg": (FIGURE_MARKER, 1024),
    ".pdf": (FIGURE_MARKER, 2**22),
}
"""By suffix: the text that identifies an earlier report, and the number of leading bytes that are searched for it."""


def read_entries(
    runs: Sequence[StrPath | Run], names: Mapping[str, str] | None = None, mixed_suites: bool = False
) -> list[Entry]:
    summaries = [(run.record, run.path) if isinstance(run, Run) else (read_summary(run), Path(run)) for run in runs]
    entries = build_entries(summaries, names or {})
    if not mixed_suites:
        require_same_suite(entries)
    return entries


def resolve_report_path(entries: Sequence[Entry], out: StrPath | None) -> Path:
    """Return `out` or the default path. Raise if its format is unknown, or if a file there is not a report."""
    directory = entries[0].directory if len(entries) == 1 else None
    path = Path(out or (directory / "report.html" if directory else "comparison.html"))
    if path.suffix.lower() not in OVERWRITE_MARKERS:
        raise RlgcError(f"--out {path} must end in .html, .md, .tex, .csv, .svg, .pdf or .xml.")
    marker, search_length = OVERWRITE_MARKERS[path.suffix.lower()]
    require_replaceable(path, marker.encode(), search_length)
    return path


def _render_text(entries: Sequence[Entry], suffix: str, metrics: Sequence[str]) -> str:
    if suffix in PAGE_SUFFIXES:
        return render_page(entries)
    if suffix == ".xml":
        return junit.render_junit(entries)
    if suffix == ".csv":
        return spreadsheet.render_csv(entries)
    render_tables = latex.render_latex if suffix == ".tex" else markdown.render_markdown
    tables = build_paper_tables(entries, metrics or DEFAULT_METRICS)
    return render_tables(tables, list_protocol_paragraphs(entries) if tables else list_warnings(entries))


def write_entries(entries: Sequence[Entry], path: Path, metrics: Sequence[str], against: Sequence[str]) -> None:
    """Write a report in the format that the suffix of `path` selects."""
    require_known("--metric", metrics, METRICS)
    suffix = path.suffix.lower()
    if suffix in FIGURE_SUFFIXES:
        from rlgc.report.figures import draw_figure

        content = draw_figure(entries, metrics, against).to_bytes(suffix.removeprefix("."))
    else:
        content = _render_text(entries, suffix, metrics).encode(errors="replace")
    write_atomically(path, content)


@validate_keywords
def write_report(
    *folders: StrPath | Run,
    out: StrPath | None = None,
    names: Mapping[str, str] | None = None,
    metrics: str | Sequence[str] = (),
    against: str | Sequence[str] = (),
    mixed_suites: bool = False,
) -> Path:
    """Write an HTML page, tables or a figure for one or more runs, and return the file's path.

    Args:
        folders: Run directories, of this or an earlier release, or `Run` objects.
        out: An .html, .md, .tex, .csv, .svg or .pdf file, or an .xml file for the recorded gates as JUnit XML. An
            existing file is overwritten only if it is an earlier report. By default, report.html in the run
            directory, or comparison.html for several runs.
        names: A mapping from recorded detector and dataset names to new ones. A run directory identifies its detector.
        metrics: For tables: `kappa`, `f1`, `iou`, `mcc`, `pixel-auc` or `image-auc`. For figures, the first two.
        against: For figures: `epsilon`, `queries`, `jpeg`, `blur` or `noise`. By default, all that the runs varied.
        mixed_suites: Allow runs with different attack suites, and add a warning.
    """
    entries = read_entries(folders, names, mixed_suites)
    path = resolve_report_path(entries, out)
    write_entries(entries, path, to_list(metrics), to_list(against))
    return path
