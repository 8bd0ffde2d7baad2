"""Evaluating gates, recording and printing their results, and setting the exit status."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from rlgc.cli.app import EXIT_GATE_FAILED

if TYPE_CHECKING:
    from rlgc.api.run import Run
    from rlgc.evaluation.gates.threshold import Gate


def apply_gates(run: Run, gates: Sequence[Gate], baseline: Run | None) -> Run:
    """Return `run` with the results of these gates in place of any earlier ones."""
    from rlgc.evaluation.gates.results import evaluate_gates

    return replace(run, record=run.record.model_copy(update={"gates": evaluate_gates(run, gates, baseline)}))


def record_gates(run: Run) -> None:
    """Write the results into the run directory. A run of an earlier format is never modified."""
    from rlgc.api.report import write_report
    from rlgc.storage.base import FORMAT_VERSION
    from rlgc.storage.summary_files import JUNIT_FILE_NAME, save_summary

    if run.path and run.record.gates and run.record.format_version == FORMAT_VERSION:
        save_summary(run.path, run.record)
        write_report(run)
        write_report(run, out=run.path / JUNIT_FILE_NAME)


def enforce_gates(runs: Sequence[Run]) -> None:
    """Print the result of each gate, and exit with `EXIT_GATE_FAILED` if one has failed."""
    from rlgc.cli.display import print_text

    for run in runs:
        if len(runs) > 1:
            print_text(f"\n{run.path}:", "bold")
        for result in run.record.gates:
            for detail in result.details:
                print_text(detail, "dim")
            if result.passed:
                print_text(f"Passes {result.gate}.", "green")
            else:
                print_text(f"Fails {result.gate}: {'\n  and: '.join(result.failures)}", "red")
    if not all(result.passed for run in runs for result in run.record.gates):
        raise typer.Exit(EXIT_GATE_FAILED)
