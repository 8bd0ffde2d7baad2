"""The results of the hardening benchmark, as a table and as a figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from rlgc.paired_differences import estimate_mean_difference
from rlgc.report.figures import METADATA, STYLE
from rlgc.report.labels import COLORS

HARDEN, PGD_TRAINING = "harden", "PGD training"
COLUMNS = ("Detector", "Epsilon", "Training", "Minutes", "Clean kappa", "Robust kappa", "Clean lead", "Robust lead")


@dataclass(frozen=True)
class Setting:
    detector: str
    epsilon: int
    seed: int

    @property
    def label(self) -> str:
        return f"{self.detector}-epsilon-{self.epsilon}-seed-{self.seed}"


@dataclass(frozen=True)
class Result:
    """One trained detector under one attack, with a kappa for each image."""

    method: str
    seconds: float
    clean_kappas: list[float]
    robust_kappas: list[float]


type Comparisons = dict[Setting, list[Result]]
"""For each setting, the result of `harden` and then those of PGD training."""


def group_seeds(comparisons: Comparisons) -> Iterator[tuple[str, int, list[list[Result]]]]:
    """Yield each detector and epsilon, with the results of each seed."""
    for (detector, epsilon), settings in groupby(comparisons, lambda setting: (setting.detector, setting.epsilon)):
        yield detector.removeprefix("zoo-"), epsilon, [comparisons[setting] for setting in settings]


def format_lead(hardened: list[list[float]], baseline: list[list[float]]) -> str:
    """Format the mean paired difference, and its standard error between images. Each argument is seeds × images."""
    first, second = np.mean(hardened, 0).tolist(), np.mean(baseline, 0).tolist()
    lead = estimate_mean_difference(first, second, photos=range(len(first)))
    return f"{lead.mean:+.3f} ± {lead.standard_error:.3f}"


def iterate_rows(comparisons: Comparisons) -> Iterator[list[object]]:
    for detector, epsilon, seed_results in group_seeds(comparisons):
        hardened = [results[0] for results in seed_results]
        for results in zip(*seed_results, strict=True):
            means, leads = [], []
            for field in ("clean_kappas", "robust_kappas"):
                kappas = [getattr(result, field) for result in results]
                means.append(", ".join(f"{fmean(values):.3f}" for values in kappas))
                lead = format_lead([getattr(result, field) for result in hardened], kappas)
                leads.append("" if results[0].method == HARDEN else lead)
            minutes = fmean(result.seconds for result in results) / 60
            yield [detector, epsilon, results[0].method, f"{minutes:.1f}", *means, *leads]


@matplotlib.rc_context(STYLE)
def plot_kappa_against_time(comparisons: Comparisons, path: Path) -> None:
    """Draw a panel for each detector and epsilon, with a point or a line for each seed."""
    panels = list(group_seeds(comparisons))
    figure = Figure((7, 2.8), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (detector, epsilon, seed_results) in zip(all_axes, panels, strict=True):
        for results in seed_results:
            for method, color, marker in ((HARDEN, COLORS[0], "D"), (PGD_TRAINING, COLORS[1], "o")):
                points = [result for result in results if result.method == method]
                minutes = [point.seconds / 60 for point in points]
                style = {"color": color, "marker": marker, "markersize": 4, "linewidth": 1}
                robust_kappas = [fmean(point.robust_kappas) for point in points]
                clean_kappas = [fmean(point.clean_kappas) for point in points]
                axes.plot(minutes, robust_kappas, label=f"{method}: robust", **style)
                axes.plot(minutes, clean_kappas, ":", label=f"{method}: clean", markerfacecolor="none", **style)
        axes.set(title=f"{detector}, epsilon {epsilon}", xlabel="Training time (minutes)")
        axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 0.9))
    all_axes[0].set_ylabel("Kappa")
    handles, labels = all_axes[0].get_legend_handles_labels()
    figure.legend(handles[:4], labels[:4], loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, metadata=METADATA["svg"])
