"""`reference-diffusion` on real deep inpainting."""

import numpy as np
from common import MATERIAL, compute_clean_kappas, load_detector, load_diffusion_forgeries, print_table, read_photos
from verdicts import COLUMNS, build_verdict_row

import rlgc
from rlgc.data.dataset import Polarity
from rlgc.detectors.detector import Detector
from rlgc.metrics import THRESHOLD

DETECTOR = "reference-diffusion"
MASK_POLARITIES: dict[str, Polarity | None] = {
    "diffusion": None,
    "migan-object": None,
    "migan-freeform": "black",
    "rlgc-authors/samples": None,
}


def build_clean_row(detector: Detector, data_name: str) -> list[str]:
    data = rlgc.load_data(MATERIAL / "forgeries" / data_name, forged=MASK_POLARITIES[data_name])
    kappas = compute_clean_kappas(detector, data)
    detected_count = sum(map(detector.criterion.is_detected, kappas))
    return [data_name, f"{detected_count} of {len(data)}", f"{kappas.mean():.2f}"]


def main() -> None:
    detector = load_detector(DETECTOR)
    rows = (build_clean_row(detector, data_name) for data_name in MASK_POLARITIES)
    print_table("Without an attack", ["Data set", "Detected", "Clean kappa"], rows)

    false_positive_rate = np.mean([(detector(photo) > THRESHOLD).mean() for photo in read_photos("val")])
    print(f"\nThe pixel-level false positive rate on authentic photos is {false_positive_rate:.2%}.")

    verdict_row = build_verdict_row(DETECTOR, "standard-diffusion", load_diffusion_forgeries)
    print_table("The standard audit", COLUMNS, [verdict_row])
