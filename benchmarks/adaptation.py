"""`rlgc` against detectors that its policy alone evades, on the bench and on forgeries of other photos."""

from collections.abc import Iterator

from common import forge_validation_data, load_bench, print_table, run_audit

from rlgc.data.dataset import Dataset
from rlgc.storage.summary import Summary

COLUMNS = ("Detector", "Images", "Detected", "Hidden", "Queries", "PSNR, dB", "Training queries", "Surrogate")


def load_other_forgeries() -> Dataset:
    """Return forgeries of the validation photos, which are not in the bench."""
    return forge_validation_data("classical-test", count=60, inpainters=("telea", "ns", "biharmonic", "fsr"), seed=5)


def count_evasions(summary: Summary, attack: str = "rlgc") -> int:
    """Count the forgeries that evade the map and, if the detector has one, the image-level score."""
    scores = summary.attacks[attack]
    return scores.image_level.evaded if summary.checks.score and scores.image_level else scores.hidden


def iterate_rows() -> Iterator[list[object]]:
    audits = [(name, "bench", load_bench) for name in ("plain", "sturdy", "iidnet")]
    for name, data_label, load_data in [*audits, ("hardened", "other", load_other_forgeries)]:
        summary = run_audit(f"rlgc-{name}-{data_label}", name, load_data, attacks="rlgc", survival=False)
        means = summary.attacks["rlgc"].on_found
        yield [
            *(name, data_label, summary.clean.found, count_evasions(summary)),
            *(f"{means.queries.value:.2f}", f"{means.psnr.value:.1f}"),
            sum(training.cost.queries for training in summary.training.values()),
            "Yes" if len(summary.training) > 1 else "No",
        ]


def main() -> None:
    print_table("Detectors that the policy evades", COLUMNS, iterate_rows())
