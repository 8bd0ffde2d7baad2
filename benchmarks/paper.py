"""The paper's rule, as published and repaired, against IID-Net. It prints every table of docs/paper.md."""

from collections.abc import Iterator

from common import COST_COLUMNS, HERE, count_successes, format_cost_cells, print_table, run_audit
from paper_gradients import print_diagnosis
from paper_policies import (
    ABLATIONS,
    DETECTOR,
    PLOTTED_COLUMNS,
    REPAIRED,
    VARIANTS,
    load_or_train_policy,
    plot_learning_curves,
    to_file_stem,
)

from rlgc.report.tables import build_means_table
from rlgc.storage.summary import Scores, Summary

FIGURE_PATH = HERE.parent / "docs" / "paper-learning.svg"
TRANSFER_DETECTORS = ("sturdy", "convnext")
LOG_COLUMNS = (*PLOTTED_COLUMNS, "validation_beaten", "attack_reward", "visual_reward")
MEAN_COLUMN_COUNT = 8
"""The columns of the means table, from the attack to SSIM."""


def run_policy(label: str, detector: str = DETECTOR) -> Summary:
    run_name = f"{to_file_stem(label)}-{detector}"
    policy = load_or_train_policy(label)
    return run_audit(run_name, detector, attacks="rlgc-paper", policy=policy, survival=False)


def run_attack(attack: str, detector: str = DETECTOR, full_budget: bool = False) -> Summary:
    run_name = f"paper-{attack}-{detector}{'-full' if full_budget else ''}"
    return run_audit(run_name, detector, attacks=attack, full_budget=full_budget, survival=False)


def run_suite() -> Summary:
    return run_audit("paper-suite", DETECTOR, suite="paper", policy=load_or_train_policy(REPAIRED), survival=False)


def get_only_scores(summary: Summary) -> Scores:
    (scores,) = summary.attacks.values()
    return scores


def format_monitor_cells(scores: Scores) -> list[str]:
    """Return the fractions of the query sequences that Blacklight and `QueryMonitor` detect."""
    if not (scores.monitors and scores.monitors.sequences):
        return ["", ""]
    return [f"{flags.ever.value:.0%}" for flags in (scores.monitors.blacklight, scores.monitors.monitor)]


def print_training() -> None:
    policies = {label: load_or_train_policy(label) for label in VARIANTS}
    plot_learning_curves(policies, FIGURE_PATH)
    policies |= {label: load_or_train_policy(label) for label in ABLATIONS}
    last_rows = {label: policy.training.log[-1] for label, policy in policies.items() if policy.training}
    rows = ([label, *(getattr(row, column) for column in LOG_COLUMNS)] for label, row in last_rows.items())
    print_table("The last round of each training", ["Policy", *LOG_COLUMNS], rows)


def print_first_successes() -> None:
    summaries = {label: run_policy(label) for label in VARIANTS}
    summaries["rlgc"] = run_attack("rlgc")
    all_scores = {label: get_only_scores(summary) for label, summary in summaries.items()}
    rows = (
        [label, count_successes(scores), *format_cost_cells(scores), *format_monitor_cells(scores)]
        for label, scores in all_scores.items()
    )
    columns = ["Attack", "Successes", *COST_COLUMNS, "Blacklight", "QueryMonitor"]
    print_table("Stopping at the first success", columns, rows)


def iterate_comparison_rows(summary: Summary, label: str | None = None) -> Iterator[list[str]]:
    """Yield the means of each attack, after those without an attack. With `label`, only the run's one attack."""
    for row in build_means_table(summary).rows:
        attack, *means = (cell.text for cell in row.cells[:MEAN_COLUMN_COUNT])
        if scores := summary.attacks.get(attack):
            yield [label or attack, *means, f"{scores.beaten.value:.0%}", format_monitor_cells(scores)[0]]
        elif not label:
            yield [attack, *means, "", ""]


def print_comparison() -> None:
    suite = run_suite()
    rows = [
        *iterate_comparison_rows(suite),
        *iterate_comparison_rows(run_attack("rlgc", full_budget=True), "rlgc"),
    ]
    columns = [*build_means_table(suite).columns[:MEAN_COLUMN_COUNT], "ASR", "Blacklight"]
    print_table(f"The paper's suite, with the policy `{REPAIRED}` as rlgc-paper", columns, rows)


def build_transfer_row(detector: str) -> list[object]:
    summaries = [*(run_policy(label, detector) for label in VARIANTS), run_attack("noise", detector)]
    return [detector, summaries[0].clean.found, *(count_successes(get_only_scores(summary)) for summary in summaries)]


def print_transfer() -> None:
    rows = map(build_transfer_row, TRANSFER_DETECTORS)
    print_table("Successes on other detectors", ["Detector", "Detected", *VARIANTS, "noise"], rows)


def main() -> None:
    print_first_successes()
    print_comparison()
    print_transfer()
    print_training()
    print_diagnosis()
