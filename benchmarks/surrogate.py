"""`rlgc` beside Square Attack and gradients. To select detectors: DETECTORS="convnext vit" python run.py surrogate"""

import os
from typing import Any

from adaptation import count_evasions
from common import DataLoader, count_successes, get_spec, load_bench, print_table, read_photos, run_audit

from rlgc.storage.summary import Summary

DETECTORS = (
    *("convnext", "vit", "zoo-resnet", "zoo-dino", "zoo-mobilenet", "zoo-efficientnet", "zoo-regnet"),
    *("zoo-unet", "zoo-bayar", "zoo-split", "zoo-jpeg"),
)
OPTIONS: dict[str, dict[str, Any]] = {"zoo-jpeg": {"through": "jpeg-90"}}
COLUMNS = (
    *("Detector", "Detected", "Hidden by `rlgc`", "By Square Attack", "By `pgd-hide`"),
    *("Queries", "PSNR, dB", "Training queries", "Surrogate", "Its match", "Next best"),
)


def run_attacks(name: str, *attacks: str, load_data: DataLoader = load_bench, **options: Any) -> Summary:
    options |= OPTIONS.get(name, {})
    label = "-".join([*attacks, name])
    return run_audit(label, name, load_data, attacks=attacks, survival=False, monitors=False, **options)


def format_origin_cells(summary: Summary) -> list[str]:
    trainings = summary.get_surrogate_trainings("rlgc", summary.settings.epsilon)
    if not (trainings and (origin := trainings[0].surrogate)):
        return ["None", "", ""]
    matches = sorted(origin.matches.values(), reverse=True)
    description = f"{origin.backbone or 'substitute'} at {origin.input_size or 'full size'}"
    return [description, *(f"{match:.2f}" for match in matches[:2])]


def build_row(name: str) -> list[object]:
    summary, square = run_attacks(name, "rlgc", "pgd-hide"), run_attacks(name, "square")
    epsilon, means = summary.settings.epsilon, summary.attacks["rlgc"].on_found
    trainings = summary.get_trainings("rlgc", epsilon) + summary.get_surrogate_trainings("rlgc", epsilon)
    return [
        name,
        summary.clean.found,
        count_evasions(summary),
        count_evasions(square, "square"),
        count_evasions(summary, "pgd-hide"),
        f"{means.queries.value:.1f}",
        f"{means.psnr.value:.1f}",
        sum(training.cost.queries for training in trainings),
        *format_origin_cells(summary),
    ]


def build_flooding_row() -> list[object]:
    scores = run_attacks("stubborn", "rlgc-flood").attacks["rlgc-flood"]
    return ["stubborn", "Detected forgeries", scores.found, count_successes(scores)]


def build_framing_row() -> list[object]:
    """The default substitute is `reference` itself, so an unrelated detector replaces it."""

    def load_data() -> list[Any]:
        return [*load_bench().select_evenly(3), *((photo, None) for photo in read_photos("val"))]

    summary = run_attacks("reference", "rlgc-flood", load_data=load_data, substitute=get_spec("sturdy"))
    image_level = summary.attacks["rlgc-flood"].image_level
    assert image_level
    return ["reference", "True negative photos", image_level.clear, image_level.framed]


def main() -> None:
    names = os.environ.get("DETECTORS", "").split() or DETECTORS
    print_table("Evasion within 9 queries", COLUMNS, map(build_row, names))
    if names == DETECTORS:
        rows = (build() for build in (build_flooding_row, build_framing_row))
        print_table("`rlgc-flood`", ["Detector", "Images", "Count", "Successes"], rows)
