"""The `report` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import rlgc
from rlgc.cli import options
from rlgc.cli.app import register_command
from rlgc.cli.gating import apply_gates, enforce_gates, record_gates
from rlgc.errors import RlgcError


def _parse_names(arguments: list[str]) -> dict[str, str]:
    names = {}
    for argument in arguments:
        old, _, new = argument.partition("=")
        if not (old and new):
            raise RlgcError(f"--name {argument} is not OLD=NEW, such as my_model.py:build=Ours.")
        names[old.rstrip("/") or old] = new
    return names


@register_command
def report(
    # Typer always lists an argument with its Python type, so the docstring describes this one instead.
    runs: Annotated[list[Path], Argument(metavar="RUN", hidden=True)],
    out: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A page (.html), tables (.tex, .md, .csv), a figure (.pdf, .svg) or JUnit XML (.xml). Repeatable. "
            "Default: report.html in the run directory, or comparison.html.",
        ),
    ] = None,
    name: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Rename a detector or dataset. OLD may be a run directory. Repeatable."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="kappa, f1, iou, mcc, pixel-auc or image-auc; figures show two. Repeatable."),
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="AXIS", help="For figures: epsilon, queries, jpeg, blur or noise. Repeatable. Default: all."),
    ] = None,
    mixed_suites: Annotated[bool, Option("--mixed-suites", help="Allow runs with different attack suites.")] = False,
    paper: Annotated[bool, Option("--paper", help="Print each run's mean metrics over all forgeries.")] = False,
    fail_under: options.FailUnder = None,
    baseline: options.Baseline = None,
) -> None:
    """Write HTML pages, tables and figures from finished runs.

    RUN is a run directory. Pass several to compare them.
    """
    from rlgc.api.report import FIGURE_SUFFIXES, PAGE_SUFFIXES, read_entries, resolve_report_path, write_entries
    from rlgc.cli import display
    from rlgc.evaluation.gates.threshold import Gate
    from rlgc.report.footnotes import list_warnings

    if baseline and len(runs) > 1:
        raise RlgcError(f"--baseline takes exactly one run to compare with it, not {len(runs)}.")
    gates = [Gate.parse(text) for text in fail_under or ()]
    baseline_run = rlgc.load_run(baseline) if baseline else None
    gated_runs = [apply_gates(rlgc.load_run(run), gates, baseline_run) for run in runs] if gates or baseline else []
    entries = read_entries(gated_runs or runs, _parse_names(name or []), mixed_suites)
    paths = [resolve_report_path(entries, path) for path in out or (None,)]
    for run in gated_runs:
        try:
            record_gates(run)
        except OSError as error:  # The gates of a read-only run still set the exit status.
            display.show_warnings([f"The results of the gates are not recorded in {run.path}: {error}"])
    for path in paths:
        write_entries(entries, path, metric or (), against or ())
    if paper:
        display.show_means(entries)
    elif len(runs) > 1 and any(path.suffix.lower() in PAGE_SUFFIXES for path in paths):
        display.show_comparison(entries)
    elif not any(path.suffix.lower() in FIGURE_SUFFIXES for path in paths):  # A figure's caption has printed them.
        display.show_warnings(list_warnings(entries))
    display.print_text(f"Report: {', '.join(map(str, paths))}")
    enforce_gates(gated_runs)
