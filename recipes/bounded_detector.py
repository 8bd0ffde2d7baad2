"""Builds the yardstick `bounded` from `reference-hardened`: python recipes/bounded_detector.py PHOTOS WORK_DIRECTORY"""

import sys
from dataclasses import replace
from pathlib import Path

from bounds import BoundsTrainer, initialize_bounds
from branches import train_branch
from build_weights import CREDIT, forge_classical
from hardened import ROBUST_FINE_TUNING, forge_single_regions, save_float16_weights
from small_regions import forge_small_regions

import rlgc
from rlgc.cli.display import show_progress
from rlgc.detectors.models.architectures import build_network
from rlgc.detectors.models.bounded import BoundedNet
from rlgc.detectors.models.cascade import Cascade
from rlgc.storage.headers import DetectorHeader

TRAINING = replace(
    ROBUST_FINE_TUNING,
    steps=14_000,
    attacked_count=6,
    attack_steps=(2, 3),
    crop_size=224,
    max_zoom=1.14,
    muon_learning_rate=0.003,
    adam_learning_rate=0.0007,
)


def main(photos: Path, directory: Path) -> None:
    one_region = forge_single_regions(photos, directory)
    fsr = forge_small_regions(photos, directory / "forgeries" / "fsr", ["fsr"], region_count=2)
    samples = [*one_region, *fsr, *2 * list(forge_classical(photos, directory))]

    cascade, network = rlgc.load_detector("reference-hardened", device="cpu").network, build_network("bounded")
    assert isinstance(cascade, Cascade)
    assert isinstance(network, BoundedNet)
    initialize_bounds(network.bounds, cascade.steady)
    network.sensitive.load_state_dict(cascade.keen.state_dict())
    with show_progress() as progress:
        train_branch(network.bounds, samples, TRAINING, directory / "bounds.safetensors", progress, BoundsTrainer)

    save_float16_weights(directory / "bounded.safetensors", network, DetectorHeader(arch="bounded", credit=CREDIT))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
