"""The standard audit of several detectors. To select some: DETECTORS="sturdy convnext" python run.py verdicts"""

import os

from common import DataLoader, count_successes, load_bench, print_table, read_audit_seconds, run_audit

from rlgc.storage.summary import Summary
from rlgc.threat_model import ATTACKERS

DETECTORS = ("sturdy", "robust", "stubborn", "reference", "reference-hardened", "convnext")
COLUMNS = (
    *("Detector", "Detected", "Clean kappa"),
    *("Corruptions", "ASR", "Black-box", "ASR", "White-box", "ASR"),
    "Seconds",
)


def get_standard_label(name: str) -> str:
    return f"standard-{name}"


def run_standard_audit(name: str) -> Summary:
    return run_audit(get_standard_label(name), name)


def build_verdict_row(name: str, label: str, load_data: DataLoader = load_bench) -> list[str]:
    """Audit the detector `name` with the standard suite, and return the cells for `COLUMNS`."""
    summary = run_audit(label, name, load_data)
    cells = [name, f"{summary.clean.found} of {summary.clean.images}", f"{summary.clean.kappa.value:.2f}"]
    weak_verdicts = {line.who for line in summary.lines if line.doubts}
    for attacker in ATTACKERS:
        if attacker not in summary.headline or not summary.clean.found:
            cells += ["–", "–"]
            continue
        worst_case = summary.headline[attacker].worst_case
        suffix = " (weak)" if attacker in weak_verdicts else ""
        cells.append(f"{worst_case.all.kappa.value:.2f}{suffix}")
        cells.append(f"{worst_case.beaten.value:.0%} ({count_successes(worst_case)})")
    seconds = read_audit_seconds(label)
    return [*cells, "resumed" if seconds is None else f"{seconds:.0f}"]


def main() -> None:
    names = os.environ.get("DETECTORS", "").replace(",", " ").split() or DETECTORS
    rows = (build_verdict_row(name, get_standard_label(name)) for name in names)
    print_table("Robust kappa and attack success rate (count) under the standard suite", COLUMNS, rows)
