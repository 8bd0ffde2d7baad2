"""`rlgc.Run` and `rlgc.load_run`."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlgc.arguments import to_list
from rlgc.errors import import_extra
from rlgc.evaluation.gates.threshold import Gate
from rlgc.files import StrPath
from rlgc.report.entries import Entry, build_entries
from rlgc.storage.reading import read_results, read_summary
from rlgc.storage.results import COLUMNS, AuditResults, get_row_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from rlgc.evaluation.gates.baseline import Change


class Run(AuditResults):
    """A finished audit. A notebook displays its verdict and its robustness table."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json, as plain dictionaries and lists."""
        return self.record.model_dump(mode="json")

    @property
    def verdict(self) -> str:
        """One line for the clean images, and one for each threat model."""
        return self.record.verdict

    def passes(self, fail_under: float | str, who: str | None = None) -> bool:
        """Return whether the run passes a `--fail-under` gate. A missing or weak verdict and an incomplete run fail.

        Args:
            fail_under: The minimum kappa, or a whole `--fail-under` value such as `white-box=0.2` or `clean:f1=0.6`.
            who: `clean` or a threat model. By default, both `black-box` and `white-box` must have run and pass.
        """
        return not Gate.parse(f"{who}={fail_under}" if who else fail_under).list_failures(self.record)

    def changes_since(self, baseline: StrPath | Run) -> list[Change]:
        """Return each metric's delta from an earlier run on the same data. `Change.fails` is the `--baseline` gate.

        Args:
            baseline: That run, or its directory.
        """
        from rlgc.evaluation.gates.baseline import compute_metric_deltas

        return compute_metric_deltas(baseline if isinstance(baseline, Run) else load_run(baseline), self)

    def to_frame(self) -> DataFrame:
        """Return the rows of results.csv and untouched.csv as a pandas data frame."""
        rows = [get_row_values(result) for result in (*self.results, *self.untouched)]
        return import_extra("pandas", "notebook").DataFrame(rows, columns=COLUMNS)

    def plot(self, against: str | Sequence[str] = (), metrics: str | Sequence[str] = ()) -> Figure:
        """Return a Matplotlib figure of kappa and F1 against the attack strength.

        Args:
            against: `epsilon`, `queries`, `jpeg`, `blur` or `noise`. By default all that the run varied.
            metrics: `kappa` or `f1`. By default both.
        """
        from rlgc.report.figures import draw_figure

        return draw_figure([self._build_entry()], to_list(metrics), to_list(against))

    def _build_entry(self) -> Entry:
        return build_entries([(self.record, self.path)], {})[0]

    def _repr_html_(self) -> str:
        from rlgc.report.page import render_notebook_view

        return render_notebook_view(self._build_entry())

    def __repr__(self) -> str:
        return "\n".join([self.verdict, *self.record.warnings])


def load_run(folder: StrPath) -> Run:
    """Open a finished run, of this or an earlier release.

    Args:
        folder: The run directory, which was the audit's `out`.
    """
    path, summary = Path(folder), read_summary(folder)
    authentic = read_results(path / "untouched.csv", summary) if summary.untouched.images else []
    return Run(summary, path, read_results(path / "results.csv", summary), authentic)
