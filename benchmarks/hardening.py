"""`harden` beside PGD training, at equal and at twice its time. To select one detector: DETECTORS=convnext"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import product, starmap
from pathlib import Path
from statistics import fmean

from common import (
    HERE,
    WORK,
    get_network,
    get_run_directory,
    load_bench,
    load_detector,
    load_smooth_training_data,
    print_table,
    run_audit,
    save_state_dict,
)
from hardening_results import COLUMNS, HARDEN, PGD_TRAINING, Result, Setting, iterate_rows, plot_kappa_against_time
from pgd_training import PGDTrainer
from safetensors.torch import load_file

import rlgc
from rlgc.data.dataset import Dataset
from rlgc.detectors.detector import Detector
from rlgc.detectors.loading import copy_with_weights
from rlgc.training.hardening_config import Hardening
from rlgc.training.hardening_data import split_hardening_data

HARDEN_STEPS = {"convnext": 300, "zoo-resnet": 200}
EPSILONS, SEEDS = (4, 2), (0, 1)
VALIDATION_COUNT = 1
"""With the one before training, that is one validation for 100 or 150 steps. The default has one for 167."""
CLEAN_ALLOWANCE = 0.5
"""PGD training has no limit on clean kappa or on the false positive rate, so neither may bind."""
PGD_TIME_FACTORS = (1, 2)
AUDIT_OPTIONS = {"batch_size": 4, "survival": False, "monitors": False}
SMOOTH_SUFFIXES = ("_telea.png", "_ns.png", "_biharmonic.png")
FORGERIES_PER_INPAINTER = 8
RESULT_DIRECTORY = HERE / "results" / "hardening"
"""Its files are committed, and reused. Delete them to measure again."""
FIGURE_PATH = HERE.parent / "docs" / "hardening-time.svg"


def load_smooth_bench() -> Dataset:
    """Return the first bench forgeries by each inpainter of the training data."""
    bench = load_bench()
    groups = ([record for record in bench.records if record.name.endswith(suffix)] for suffix in SMOOTH_SUFFIXES)
    return bench.select_records(record for records in groups for record in records[:FORGERIES_PER_INPAINTER])


def train_with_harden(setting: Setting, path: Path) -> tuple[Detector, float]:
    """Return the detector and its training time in seconds, which includes validation."""
    result = rlgc.harden(
        load_detector(setting.detector, device="cpu"),
        load_smooth_training_data(),
        path,
        audits=False,
        epsilon=setting.epsilon,
        seed=setting.seed,
        steps=HARDEN_STEPS[setting.detector],
        guard_rounds=VALIDATION_COUNT,
        clean_allowance=CLEAN_ALLOWANCE,
    )
    assert result.header.cost
    return result.detector, result.header.cost.seconds


def train_with_pgd(setting: Setting, path: Path, seconds: float) -> tuple[Detector, float]:
    detector = load_detector(setting.detector, device="cpu")
    if not path.exists():
        data = split_hardening_data(load_smooth_training_data(), None, Hardening(clean_allowance=CLEAN_ALLOWANCE))
        PGDTrainer(get_network(detector), data.training, setting.epsilon, seconds, setting.seed).train()
        save_state_dict(get_network(detector), path)
    return copy_with_weights(detector, load_file(path), path), seconds


def load_or_measure_result(
    setting: Setting, method: str, time_factor: int, attack: str, train: Callable[[Path], tuple[Detector, float]]
) -> Result:
    weights_label = f"{setting.label}-{method.split()[0].lower()}-{time_factor}"
    label = f"{weights_label}-{attack}"
    result_path = RESULT_DIRECTORY / f"{label}.json"
    if not result_path.exists():
        detector, seconds = train(WORK / f"{weights_label}.safetensors")
        options = {"attacks": attack, "epsilon": setting.epsilon, **AUDIT_OPTIONS}
        if attack == "rlgc":  # Naming the backbone saves the time that its identification takes.
            options["backbone"] = setting.detector.removeprefix("zoo-")
        run_audit(label, detector, load_smooth_bench, **options)
        rows = sorted(rlgc.load_run(get_run_directory(label)).results, key=lambda row: row.image)
        clean_kappas = [round(max(0, row.clean_kappa), 4) for row in rows]
        robust_kappas = [round(max(0, row.kappa), 4) for row in rows]
        RESULT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        result_path.write_text(json.dumps(asdict(Result(method, seconds, clean_kappas, robust_kappas))) + "\n")
    return Result(**json.loads(result_path.read_text()))


def measure_hardened_detector(setting: Setting, attack: str = "pgd") -> Result:
    return load_or_measure_result(setting, HARDEN, 1, attack, partial(train_with_harden, setting))


def measure_baseline_detector(setting: Setting, time_factor: int) -> Result:
    train = partial(train_with_pgd, setting, seconds=time_factor * measure_hardened_detector(setting).seconds)
    return load_or_measure_result(setting, PGD_TRAINING, time_factor, "pgd", train)


def build_black_box_row(name: str) -> list[str]:
    """`rlgc` trains for longer than the detector does, so it faces one hardening of each detector."""
    setting = Setting(name, EPSILONS[0], SEEDS[0])
    black_box, white_box = measure_hardened_detector(setting, "rlgc"), measure_hardened_detector(setting)
    columns = (black_box.clean_kappas, black_box.robust_kappas, white_box.robust_kappas)
    return [name, *(f"{fmean(kappas):.3f}" for kappas in columns)]


def main() -> None:
    names = os.environ.get("DETECTORS", "").replace(",", " ").split() or HARDEN_STEPS
    comparisons = {
        setting: [
            measure_hardened_detector(setting),
            *(measure_baseline_detector(setting, factor) for factor in PGD_TIME_FACTORS),
        ]
        for setting in starmap(Setting, product(names, EPSILONS, SEEDS))
    }
    print_table("Kappa for each seed, and the lead of `harden`", COLUMNS, iterate_rows(comparisons))
    plot_kappa_against_time(comparisons, FIGURE_PATH)
    print_table("Kappa after `harden`", ["Detector", "Clean", "rlgc", "pgd"], map(build_black_box_row, names))
