"""`pgd` beside SEA and the published baselines, on the forgeries that each detector detects."""

import statistics
from functools import cache, partial

from common import (
    compute_clean_kappas,
    get_network,
    load_bench,
    load_detector,
    load_or_compute,
    print_table,
    run_audit,
)
from sea import run_sea
from verdicts import run_standard_audit

from rlgc.data.dataset import Dataset

DETECTORS = ("stubborn", "robust")
EPSILONS = (1, 2, 4)
STANDARD_EPSILON = 4
BASELINE_ATTACKS = ("pgd", "apgd", "segpgd", "cospgd", "mifgsm")
BASELINE_DETECTOR, BASELINE_EPSILON, BASELINE_STEPS = "stubborn", 1, 20
BASELINE_IMAGE_STRIDE = 3


@cache
def select_detected_forgeries(name: str) -> Dataset:
    detector, bench = load_detector(name), load_bench()
    records = zip(bench.records, compute_clean_kappas(detector, bench), strict=True)
    return bench.select_records(record for record, kappa in records if detector.criterion.is_detected(kappa))


def compute_sea_kappas(name: str, epsilon: int) -> dict[str, float]:
    network, samples = get_network(load_detector(name, device="cpu")), select_detected_forgeries(name)
    return {sample.name: run_sea(network, sample.image, sample.mask, epsilon) for sample in samples}


def build_row(name: str, epsilon: int) -> list[object]:
    if epsilon == STANDARD_EPSILON:
        summary = run_standard_audit(name)
    else:
        load_data = partial(select_detected_forgeries, name)
        summary = run_audit(f"pgd-{name}-{epsilon}", name, load_data, attacks="pgd", epsilon=epsilon)
    means = summary.attacks["pgd"].on_found
    sea_kappas = load_or_compute(f"sea-{name}-{epsilon}", partial(compute_sea_kappas, name, epsilon))
    sea_kappa = statistics.mean(sea_kappas.values())
    return [name, epsilon, f"{means.kappa.value:.3f}", f"{means.gradients.value:.0f}", f"{sea_kappa:.3f}"]


def print_baselines() -> None:
    def load_data() -> Dataset:
        return load_bench().select_records(load_bench().records[::BASELINE_IMAGE_STRIDE])

    options = {"attacks": BASELINE_ATTACKS, "epsilon": BASELINE_EPSILON, "steps": BASELINE_STEPS}
    summary = run_audit("white-box-baselines", BASELINE_DETECTOR, load_data, **options)

    def build_baseline_row(attack: str) -> list[str]:
        scores = summary.attacks[attack]
        kappa, gradients = scores.on_found.kappa, scores.on_found.gradients
        interval = f"{kappa.low:.3f} to {kappa.high:.3f}"
        return [attack, f"{kappa.value:.3f}", interval, f"{scores.beaten.value:.0%}", f"{gradients.value:.1f}"]

    title = (
        f"{BASELINE_DETECTOR} at epsilon {BASELINE_EPSILON} with {BASELINE_STEPS} steps, on the {summary.clean.found} "
        f"of {summary.clean.images} forgeries that it detects "
        f"(clean kappa {summary.attacks['pgd'].on_found.clean_kappa.value:.3f})"
    )
    print_table(title, ["Attack", "Kappa", "95% CI", "ASR", "Gradients"], map(build_baseline_row, BASELINE_ATTACKS))


def main() -> None:
    print_baselines()
    rows = (build_row(name, epsilon) for name in DETECTORS for epsilon in EPSILONS)
    print_table("Mean kappa on detected forgeries", ["Detector", "Epsilon", "pgd", "Its gradients", "SEA"], rows)
