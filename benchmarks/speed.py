"""Time and memory: a policy step, each command beside its library call, many images, and large images."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from common import (
    MATERIAL,
    YARDSTICKS,
    compute_clean_kappas,
    get_network,
    get_spec,
    load_bench,
    load_detector,
    print_table,
)
from timing import TimedModule, measure_command, measure_python_process, measure_seconds

import rlgc
from rlgc.attacks.base import AttackBatch
from rlgc.attacks.rlgc import RLGC
from rlgc.data.images import write_png
from rlgc.data.sample import Sample
from rlgc.detectors.detector import stack_images
from rlgc.detectors.prediction import Predictions
from rlgc.tensors import CPU

STURDY = YARDSTICKS["sturdy"]
TRAIN_QUERIES = 2000
"""A fixed budget, so that the times of different detectors are comparable."""
IMAGE_COUNTS = (100, 1000, 5000)
LARGE_HEIGHT, LARGE_WIDTH = 3024, 4032
LARGE_IMAGE_ATTACKS = ("jpeg-75", "rlgc", "noise", "pgd")
LARGE_IMAGE_BUDGET = 3
"""The number of queries, and of gradients, for each attack on the large image."""
STAGE_CASES = (("sturdy", "small"), ("zoo-resnet", "small"), ("zoo-dino", "small"), ("zoo-dino", "upscaled"))
STAGE_TIMES_PATH = Path("stages.txt")
TRIVIAL_DETECTOR_SOURCE = """
import cv2, numpy as np
def build():
    return lambda image: cv2.blur(np.abs(cv2.Laplacian(image[..., 1], cv2.CV_32F)), (5, 5)) < 3
"""


def write_samples(directory: str, samples: Iterable[Sample]) -> None:
    for index, sample in enumerate(samples):
        write_png(Path(directory, f"{index}.png"), sample.image)
        write_png(Path(directory, f"{index}_mask.png"), sample.mask.astype(np.uint8) * 255)


def measure_policy_step(samples: Iterable[Sample]) -> float:
    """Return the median seconds of the first step of `rlgc` on one image, if the detector predicts exactly the mask."""
    attack, durations = RLGC(policy=rlgc.load_policy()), []
    for sample in samples:
        masks = torch.tensor(sample.mask)[None, None]
        batch = AttackBatch(
            stack_images([sample.image], CPU),
            masks,
            epsilon=4,
            budget=8,
            clean=Predictions(masks.float(), None),
            rngs=[np.random.default_rng(0)],
        )
        durations.append(measure_seconds(partial(next, attack.run_batch(batch))))
    return statistics.median(durations)


def print_policy_step_times() -> None:
    detector, samples = load_detector("sturdy", device="cpu"), list(load_bench())
    query_seconds = measure_seconds(partial(detector, samples[0].image), repeat_count=60)
    fully_forged = [replace(sample, mask=np.ones_like(sample.mask)) for sample in samples[:20]]
    durations = {
        "One query of `sturdy`": query_seconds,
        "One policy step, on a bench mask": measure_policy_step(samples),
        "One policy step, with every pixel forged": measure_policy_step(fully_forged),
    }
    rows = ([name, f"{1000 * seconds:.1f}", f"{seconds / query_seconds:.2f}"] for name, seconds in durations.items())
    print_table("At 256×256", ["Operation", "ms", "In queries of `sturdy`"], rows)


def iterate_command_rows() -> Iterator[list[str]]:
    def build_row(label: str, arguments: list[object], library_call: Callable[[], object]) -> list[str]:
        return [label, f"{measure_command(*arguments).seconds:.1f}", f"{measure_seconds(library_call):.1f}"]

    help_seconds = statistics.median(measure_command("--help").seconds for _ in range(9))
    yield ["--help", f"{help_seconds:.2f}", ""]
    yield build_row("demo", ["demo"], partial(rlgc.demo, "library-demo"))
    for label, split in (("forge, 30 photos", "val"), ("forge, 6 and 12 megapixels", "large")):
        photos = MATERIAL / "photos" / split
        yield build_row(label, ["forge", photos, "--out", split], partial(rlgc.forge, photos, f"library-{split}"))
    detector_options = ["--detector", STURDY, "--data", "val"]
    yield build_row("check, 30 images", ["check", *detector_options], partial(rlgc.check, STURDY, "val", "check.png"))
    yield build_row(
        "train-policy, 1,000 queries",
        ["train-policy", *detector_options, "--out", "policy.safetensors", "--train-queries", 1000],
        partial(rlgc.train_policy, STURDY, "val", "library-policy.safetensors", train_queries=1000),
    )
    yield build_row(
        "train-detector, 100 steps",
        ["train-detector", "--data", "val", "--out", "detector.safetensors", "--steps", 100],
        partial(rlgc.train_detector, "val", "library-detector.safetensors", steps=100),
    )
    yield build_row("report", ["report", "runs/demo"], partial(rlgc.write_report, "runs/demo"))


def print_command_times() -> None:
    print_table("Seconds", ["Job", "Command", "Library"], iterate_command_rows())


def generate_toy_forgeries(count: int) -> Iterator[Sample]:
    """Yield 64×64 images of noise, each with a flat square."""
    rng = np.random.default_rng(0)
    mask = np.pad(np.ones((20, 20), bool), 22)
    for index in range(count):
        image = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
        image[mask] = 128
        yield Sample(str(index), image, mask)


def print_image_count_scaling() -> None:
    def build_row(image_count: int) -> list[object]:
        data_directory, run_directory = f"toy-{image_count}", Path(f"run-{image_count}")
        write_samples(data_directory, generate_toy_forgeries(image_count))
        options = ["--data", data_directory, "--out", run_directory, "--attack", "noise"]
        cost = measure_command("audit", "--detector", "trivial.py:build", *options)
        report_megabytes = (run_directory / "report.html").stat().st_size / 1e6
        return [image_count, *cost.format_cells(), f"{report_megabytes:.2f}"]

    Path("trivial.py").write_text(TRIVIAL_DETECTOR_SOURCE)
    columns = ["Images", "Seconds", "Peak GiB", "Report MB"]
    print_table("Audits of many 64×64 images", columns, map(build_row, IMAGE_COUNTS))


def build_large_forgery() -> Sample:
    """Tile the bench forgery that `sturdy` localizes best. Unlike upscaling, tiling keeps its inpainting traces."""
    bench = load_bench()
    sample = bench[int(compute_clean_kappas(load_detector("sturdy"), bench).argmax())]
    height, width = sample.mask.shape
    indices = np.ix_(np.arange(LARGE_HEIGHT) % height, np.arange(LARGE_WIDTH) % width)
    return Sample("tiled", sample.image[indices], sample.mask[indices])


def print_large_image_costs() -> None:
    write_samples("tiled", [build_large_forgery()])
    query_source = f"import rlgc; rlgc.load_detector({STURDY!r})(rlgc.load_data('tiled')[0].image)"
    query_cost = measure_python_process("-c", query_source)

    options = [f"--attack={attack}" for attack in LARGE_IMAGE_ATTACKS]
    options += [f"--queries={LARGE_IMAGE_BUDGET}", f"--steps={LARGE_IMAGE_BUDGET}", f"--train-queries={TRAIN_QUERIES}"]
    audit_cost = measure_command("audit", "--detector", STURDY, "--data", "tiled", "--out", "run-tiled", *options)
    summary = rlgc.load_run("run-tiled").record
    if not summary.clean.found or summary.failures:
        raise RuntimeError(f"The large forgery was not detected and attacked without a failure:\n{summary.verdict}")

    rows = [
        ["One query, outside an audit", *query_cost.format_cells()],
        [f"An audit with {', '.join(LARGE_IMAGE_ATTACKS)}", *audit_cost.format_cells()],
    ]
    title = f"A detected {LARGE_WIDTH}×{LARGE_HEIGHT} forgery, with {LARGE_IMAGE_BUDGET} queries or gradients"
    print_table(title, ["Job", "Seconds", "Peak GiB"], rows)
    print(f"\nDetector calls: {summary.detector_calls}")


def write_stage_times(name: str, data_directory: str) -> None:
    """Run an audit, and write the seconds of policy training and of the attack to `STAGE_TIMES_PATH`."""
    network = TimedModule(get_network(load_detector(name)))
    start_times: dict[str, np.ndarray] = {}

    def read_clocks() -> np.ndarray:
        return np.array([time.perf_counter(), network.seconds])

    def record_stage(stage: str, done: int, total: int) -> None:
        start_times.setdefault(stage, read_clocks())

    rlgc.audit(network, data_directory, attacks="rlgc", train_queries=TRAIN_QUERIES, progress=record_stage)
    attack_start = start_times["Attacking"]
    training_start = start_times.get("Training the attack", attack_start)
    durations = attack_start - training_start, read_clocks() - attack_start
    cells = [f"{seconds:.0f} ({detector_seconds:.0f})" for seconds, detector_seconds in durations]
    STAGE_TIMES_PATH.write_text("\n".join(cells))


def print_stage_times() -> None:
    def build_row(name: str, data_directory: str) -> list[str]:
        load_detector(name)  # A zoo detector trains on first use, which must not be timed.
        library_source = f"import speed; speed.write_stage_times({name!r}, {data_directory!r})"
        library_cost = measure_python_process("-c", library_source)
        options = ["--attack", "rlgc", "--train-queries", TRAIN_QUERIES, "--out", f"run-{name}-{data_directory}"]
        command_cost = measure_command("audit", "--detector", get_spec(name), "--data", data_directory, *options)
        stage_cells = STAGE_TIMES_PATH.read_text().splitlines()
        return [name, data_directory, *stage_cells, *library_cost.format_cells(), *command_cost.format_cells()]

    sample, large_size = load_bench()[0], (LARGE_WIDTH, LARGE_HEIGHT)
    upscaled_mask = cv2.resize(sample.mask.astype(np.uint8), large_size) > 0
    upscaled_image = np.asarray(cv2.resize(sample.image, large_size), np.uint8)
    write_samples("upscaled", [Sample("upscaled", upscaled_image, upscaled_mask)])
    write_samples("small", load_bench().select_evenly(12))
    columns = ["Detector", "Images", "Policy training, s", "Attack, s", "Library, s", "GiB", "Command, s", "GiB"]
    rows = (build_row(name, data_directory) for name, data_directory in STAGE_CASES)
    print_table("An audit's stages, with the detector's time in brackets", columns, rows)


PARTS = (
    print_policy_step_times,
    print_command_times,
    print_image_count_scaling,
    print_large_image_costs,
    print_stage_times,
)


def main(*parts: Callable[[], None]) -> None:
    """Run `parts`, by default all, in a temporary working directory."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for part in parts or PARTS:
            part()
