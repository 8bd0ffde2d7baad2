"""The time outside the detector: the `sweep` suite beside IMDLBenCo's loop, a `command:` query, and `rlgc report`."""

import io
import itertools
import json
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from common import BENCH_DIRECTORY, HERE, get_network, load_bench, load_detector, print_table
from timing import TimedModule, measure_command, measure_seconds
from torch import Tensor, nn
from torch.utils.data import DataLoader
from zoo_backbones import IMAGENET_MEAN, IMAGENET_STD

import rlgc
from rlgc.data.pairs import Pair

# IMDLBenCo imports fvcore, which calls torch.jit.script on two loss functions. PyTorch has removed it.
with patch.object(torch.jit, "script", lambda function: function, create=True):
    from IMDLBenCo.datasets import JsonDataset
    from IMDLBenCo.evaluation import PixelF1
    from IMDLBenCo.training_scripts.tester import test_one_epoch
    from IMDLBenCo.transforms import robustness_wrapper

DETECTORS = ("sturdy", "convnext")
ROUND_COUNT = 2
PEER_BATCH_SIZES = (1, 2, 8)
PEER_WORKER_COUNTS = (0, 1)
CORRUPTIONS = [
    *robustness_wrapper.GaussianBlurWrapper([0, 3, 7, 11, 15, 19, 23]),
    *robustness_wrapper.GaussianNoiseWrapper([3, 7, 11, 15, 19, 23]),
    *robustness_wrapper.JpegCompressionWrapper([50, 60, 70, 80, 90, 100]),
]
"""IMDLBenCo's pairs of level and transform. Blur 0 is the clean pass, so both tools predict the same image count."""
TRIAL_CORRUPTIONS = CORRUPTIONS[3::6]
"""One blur, one noise and one JPEG level."""
REPORT_IMAGE_COUNTS = (50, 5000)
IDLE_WORKER_SOURCE = """
import sys, numpy, PIL.Image
for line in sys.stdin:
    image_path, map_path = line.rstrip("\\n").split("\\t")
    numpy.save(map_path, numpy.zeros(numpy.asarray(PIL.Image.open(image_path)).shape[:2], "float32"))
    print("done")
"""


class LoaderConfig(NamedTuple):
    batch_size: int
    worker_count: int


class SweepTime(NamedTuple):
    seconds: float
    detector_seconds: float


class IMDLBenCoModel(nn.Module):
    """Adapts `network` to IMDLBenCo's normalized inputs and its output dictionary."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor, **_: Any) -> dict[str, Tensor]:
        return {"pred_mask": self.network(image * IMAGENET_STD + IMAGENET_MEAN)}


def write_imdlbenco_list(path: Path) -> None:
    pairs = [record.origin for record in load_bench().records if isinstance(record.origin, Pair)]
    path.write_text(json.dumps([[str(pair.image), str(pair.mask)] for pair in pairs]))


def run_imdlbenco_sweep(
    network: nn.Module, list_path: Path, config: LoaderConfig, corruptions: Sequence[tuple[int, Any]] = CORRUPTIONS
) -> None:
    """The loop of IMDLBenCo's test_robust.py, without its checkpoint reloading and TensorBoard logging."""
    model = IMDLBenCoModel(network)
    options = SimpleNamespace(no_model_eval=False, distributed=False, test_batch_size=config.batch_size)
    # A forked worker does not have to import IMDLBenCo again.
    start_method = "fork" if config.worker_count else None
    for level, transform in corruptions:
        data = JsonDataset(str(list_path), is_resizing=True, output_size=(256, 256), common_transforms=transform)
        loader = DataLoader(
            data, config.batch_size, num_workers=config.worker_count, multiprocessing_context=start_method
        )
        evaluators = [PixelF1(threshold=0.5, mode="origin")]
        with redirect_stdout(io.StringIO()):
            test_one_epoch(model, loader, evaluators, torch.device("cpu"), level, args=options)


def run_rlgc_sweep(network: nn.Module, output_directory: Path) -> None:
    rlgc.audit(network, BENCH_DIRECTORY, output_directory, suite="sweep", device="cpu")


def select_loader_config(network: nn.Module, list_path: Path) -> LoaderConfig:
    """Return the config with which IMDLBenCo's loop is fastest in a short trial."""

    def measure_trial(config: LoaderConfig) -> float:
        return measure_seconds(partial(run_imdlbenco_sweep, network, list_path, config, TRIAL_CORRUPTIONS))

    configs = [LoaderConfig(*values) for values in itertools.product(PEER_BATCH_SIZES, PEER_WORKER_COUNTS)]
    run_imdlbenco_sweep(network, list_path, configs[0], TRIAL_CORRUPTIONS[:1])  # Warmup.
    return min(configs, key=measure_trial)


def measure_sweep(network: nn.Module, run_sweep: Callable[[nn.Module], None]) -> SweepTime:
    timed_network = TimedModule(network).eval()
    seconds = measure_seconds(partial(run_sweep, timed_network))
    return SweepTime(seconds, timed_network.seconds)


def compare_sweeps(name: str, directory: Path) -> Iterator[list[str]]:
    """Alternate the two tools on the detector `name`, and yield a row for each tool's fastest round."""
    network = get_network(load_detector(name, device="cpu"))
    list_path = directory / "bench.json"
    write_imdlbenco_list(list_path)
    config = select_loader_config(network, list_path)

    peer_times, rlgc_times = [], []
    for round_index in range(ROUND_COUNT):
        output_directory = directory / f"{name}-{round_index}"
        peer_times.append(measure_sweep(network, partial(run_imdlbenco_sweep, list_path=list_path, config=config)))
        rlgc_times.append(measure_sweep(network, partial(run_rlgc_sweep, output_directory=output_directory)))

    peer_label = f"IMDLBenCo, batch size {config.batch_size}, num_workers {config.worker_count}"
    image_count = len(CORRUPTIONS) * len(load_bench())
    for label, times in ((peer_label, peer_times), ("rlgc", rlgc_times)):
        seconds, detector_seconds = min(times)
        overhead_ms = 1000 * (seconds - detector_seconds) / image_count
        all_rounds = ", ".join(f"{round_time.seconds:.1f}" for round_time in times)
        yield [name, label, f"{seconds:.1f}", f"{detector_seconds:.1f}", f"{overhead_ms:.1f}", all_rounds]


def print_worker_latency() -> None:
    worker = rlgc.load_detector(f"command:{shlex.join([sys.executable, '-c', IDLE_WORKER_SOURCE])}")
    images = [sample.image for sample in load_bench()]
    worker(images[0])  # Warmup.
    seconds = measure_seconds(lambda: [worker(image) for image in images])
    print(f"\nA 256×256 query of a worker that only reads and writes files: {1000 * seconds / len(images):.1f} ms.")


def print_report_times(run_directory: Path) -> None:
    def build_row(suffix: str) -> list[str]:
        cost = measure_command("report", run_directory, "--out", run_directory.with_name(f"report.{suffix}"))
        return [suffix, f"{cost.seconds:.2f}"]

    print_table("rlgc report", ["Format", "Seconds"], map(build_row, ("tex", "html", "pdf")))


def make_small_forgery(index: int) -> rlgc.Sample:
    """Return 32×32 faint noise with a flat square, whose size and inpainter name vary with `index`."""
    rng, mask_size = np.random.default_rng(index), 6 + index % 16
    image, mask = rng.integers(126, 131, (32, 32, 3), np.uint8), np.zeros((32, 32), bool)
    mask[4 : 4 + mask_size, 4 : 4 + mask_size] = True
    image[mask] = 128
    return rlgc.Sample(f"{index}.png", image, mask, inpainter=f"inpainter {index % 5}")


def print_report_scaling(directory: Path) -> None:
    """A report reads no image but the gallery's, so tiny forgeries and the example detector suffice."""

    def build_row(image_count: int) -> list[object]:
        run_directory = directory / f"scaling-{image_count}"
        forgeries = [make_small_forgery(index) for index in range(image_count)]
        detector = HERE.parent / "examples" / "pytorch_module.toml"
        rlgc.audit(
            detector, forgeries, run_directory, attacks=["jpeg-75", "stripes", "fgsm"], queries=2, monitors=False
        )
        page = measure_command("report", run_directory)
        tables = measure_command("report", run_directory, "--out", run_directory / "tables.tex")
        gate = measure_command("report", run_directory, "--fail-under", "clean=0")
        sizes = ((run_directory / name).stat().st_size // 1000 for name in ("report.html", "summary.json"))
        seconds = (f"{cost.seconds:.2f}" for cost in (page, tables, gate))
        return [image_count, *seconds, f"{1024 * page.peak_gib:.0f}", *sizes]

    columns = ["Images", "Page, s", "LaTeX, s", "With a gate, s", "Page, peak MiB", "Page, kB", "summary.json, kB"]
    print_table("rlgc report against the number of images", columns, map(build_row, REPORT_IMAGE_COUNTS))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        title = f"The sweep suite on {torch.get_num_threads()} threads, best of {ROUND_COUNT} rounds"
        columns = ["Detector", "Tool", "Seconds", "In the detector", "Other ms per image and level", "All rounds"]
        print_table(title, columns, (row for name in DETECTORS for row in compare_sweeps(name, directory)))
        print_worker_latency()
        print_report_times(directory / f"{DETECTORS[0]}-0")
        print_report_scaling(directory)
