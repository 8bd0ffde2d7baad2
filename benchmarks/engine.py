"""The batched engine beside release 0.2.0, each audit in a process of its own: python benchmarks/run.py engine"""

import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import HERE, MATERIAL, WORK, YARDSTICKS, print_table

import rlgc

sys.path.append(str(HERE.parent / "tests"))
import toys

RELEASED_COMMIT = "e1c17a2"
BENCH = MATERIAL / "forgeries" / "bench"
CONVNEXT = f"{MATERIAL}/yardsticks/backbones.py:convnext"
SIMULATED_LATENCY = 0.02


@cache
def extract_released_source() -> Path:
    directory = WORK / "released"
    if not directory.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASED_COMMIT, "src"], cwd=HERE.parent, capture_output=True, check=True
        )
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as file:
            file.extractall(directory, filter="data")
    return directory / "src"


def time_audit(
    detector: str, data: Path, *, released: bool = False, latency: float | None = None, **options: Any
) -> dict:
    """Return the output of timed_audit.py. Each release uses every core."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if released:
        environment["PYTHONPATH"] = os.pathsep.join([str(extract_released_source()), environment.get("PYTHONPATH", "")])
    job = {"detector": detector, "data": str(data), "latency": latency, "options": options}
    command = [sys.executable, HERE / "timed_audit.py", json.dumps(job)]
    return json.loads(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )


def write_pairs(directory: Path, pairs: Any) -> Path:
    if not directory.exists():
        for index, (image, mask) in enumerate(pairs):
            toys.save_image(directory / f"{index}.png", image)
            toys.save_image(directory / f"{index}_mask.png", mask)
    return directory


def write_toy_data(size: int) -> Path:
    return write_pairs(WORK / f"toy-{size}", toys.make_forgeries(40, height=size, width=size))


def write_augmented_bench(count: int) -> Path:
    """Distinct images from the bench: rotated, flipped, and with their channels permuted."""
    variants = itertools.product([(0, 1, 2), (2, 1, 0), (1, 0, 2)], range(4), (1, -1), list(rlgc.load_data(BENCH)))
    pairs = (
        (np.rot90(sample.image[..., channels], turns)[:, ::direction], np.rot90(sample.mask, turns)[:, ::direction])
        for channels, turns, direction, sample in variants
    )
    return write_pairs(WORK / f"bench-{count}", itertools.islice(pairs, count))


def format_kappas(result: dict) -> str:
    return ", ".join(f"{kappa:.3f}" for kappa in result["robust_kappas"].values())


def compare_releases(label: str, detector: str, data: Path, **options: Any) -> list[str]:
    released, current = (time_audit(detector, data, released=flag, **options) for flag in (True, False))
    seconds = [f"{result['seconds']:.1f}" for result in (released, current)]
    return [
        label,
        *seconds,
        f"{released['seconds'] / current['seconds']:.1f}",
        format_kappas(released),
        format_kappas(current),
    ]


COMPARISON_COLUMNS = ("Audit", "0.2.0, s", "Now, s", "Speedup", "Robust kappas, 0.2.0", "Robust kappas, now")


def measure_batch_sizes() -> None:
    def build_row(name: str) -> list[str]:
        result = time_audit(toys.get_spec(name), write_toy_data(64), latency=0, batch_size=32)
        return [name, *(f"{statistics.mean(result[f'{kind}_batch_sizes']):.1f}" for kind in ("forward", "gradient"))]

    rows = map(build_row, ("flatness", "build_robust_module"))
    print_table("Images in each call, with --batch-size 32", ["Detector", "Without gradients", "With gradients"], rows)


def measure_simulated_accelerator() -> None:
    cases = (("flatness", {}), ("flatness", {"train_queries": 0}), ("build_robust_module", {"train_queries": 2000}))
    rows = (
        compare_releases(
            f"{name} {options}", toys.get_spec(name), write_toy_data(64), latency=SIMULATED_LATENCY, **options
        )
        for name, options in cases
    )
    print_table("The standard suite on a simulated accelerator", COMPARISON_COLUMNS, rows)


def measure_cpu_audits() -> None:
    cases = [(f"sturdy, {suite}", YARDSTICKS["sturdy"], suite) for suite in ("sweep", "standard")]
    rows = (compare_releases(label, detector, BENCH, suite=suite) for label, detector, suite in cases)
    print_table("On the CPU", COMPARISON_COLUMNS, rows)


def measure_plain_pgd_rate(data: Path, tf32: bool, batch_size: int = 256, step_count: int = 20) -> float:
    """Return the gradients a second of a loop that neither loads, scores nor saves."""
    torch.backends.cudnn.conv.fp32_precision = "tf32" if tf32 else "ieee"
    network, samples = rlgc.load_detector(CONVNEXT, device="cuda").network, list(rlgc.load_data(data)[:batch_size])
    images = torch.tensor(np.stack([sample.image for sample in samples]), device="cuda").permute(0, 3, 1, 2) / 255
    masks = torch.tensor(np.stack([sample.mask for sample in samples]), device="cuda")[:, None].float()
    adversarial = images.clone()
    for step_index in range(step_count + 1):
        if step_index == 1:  # The first step selects the kernels.
            torch.cuda.synchronize()
            start_time = time.perf_counter()
        loss = torch.nn.functional.binary_cross_entropy(network(adversarial.requires_grad_()), masks)
        (gradient,) = torch.autograd.grad(loss, adversarial)
        adversarial = (
            (adversarial.detach() + gradient.sign() / 255).clamp(images - 4 / 255, images + 4 / 255).clamp(0, 1)
        )
    torch.cuda.synchronize()
    return batch_size * step_count / (time.perf_counter() - start_time)


def measure_gpu_audits() -> None:
    data = write_augmented_bench(1000)
    rows = [
        [f"A plain PGD loop, TF32 {tf32}", "", "", f"{measure_plain_pgd_rate(data, tf32):.0f}"]
        for tf32 in (True, False)
    ]
    torch.cuda.empty_cache()
    for label, options in (("pgd", {}), ("pgd, 20 steps at full budget", {"steps": 20, "full_budget": True})):
        result = time_audit(CONVNEXT, data, device="cuda", attacks="pgd", **options)
        gradient_count, seconds = result["calls"]["gradients"], result["seconds"]
        rows.append([label, gradient_count, f"{seconds:.1f}", f"{gradient_count / seconds:.0f}"])
    print_table("Gradients on 1,000 images", ["Loop", "Gradients", "Seconds", "Gradients a second"], rows)
    sweep_row = compare_releases("sweep, 1,000 images", CONVNEXT, data, device="cuda", suite="sweep")
    print_table("On the GPU", COMPARISON_COLUMNS, [sweep_row])


def main() -> None:
    measure_batch_sizes()
    measure_simulated_accelerator()
    measure_cpu_audits()
    if torch.cuda.is_available():
        measure_gpu_audits()
