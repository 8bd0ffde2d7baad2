"""Data, detectors, cached audits and table output for all benchmarks. Results that exist under WORK are reused."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import save_file
from torch import nn

import rlgc
from rlgc.data.dataset import Dataset
from rlgc.data.images import list_image_files, read_image
from rlgc.data.sample import Pixels, Sample
from rlgc.detectors.detector import Detector
from rlgc.metrics import ConfusionCounts
from rlgc.storage.reading import read_summary
from rlgc.storage.summary import Scores, Summary

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "recipes"))
from build_weights import exclude_fsr, forge_classical, forge_latent  # noqa: E402

MATERIAL = Path(os.environ.get("MATERIAL", HERE.parents[1] / "shared")).resolve()
BENCH_DIRECTORY = MATERIAL / "forgeries" / "bench"
WORK = HERE.parent / "work"
YARDSTICKS = {
    **{name: f"{HERE}/yardsticks/yardsticks.py:{name}" for name in ("plain", "sturdy", "hardened")},
    "robust": f"{HERE}/yardsticks/robust.py:robust",
    **{name: f"{HERE}/yardsticks/{name}.safetensors" for name in ("stubborn", "bounded")},
    "iidnet": f"{MATERIAL}/yardsticks/iidnet.safetensors",
    **{name: f"{MATERIAL}/yardsticks/backbones.py:{name}" for name in ("convnext", "vit")},
}
COST_COLUMNS = ("ASR", "Evasion rate", "Queries or gradients", "PSNR, dB", "RMS perturbation in mask")

type DataLoader = Callable[[], Any]
"""Returns anything that `rlgc.load_data` accepts. It is not called if the audit is cached."""


@cache
def load_bench() -> Dataset:
    return rlgc.load_data(BENCH_DIRECTORY)


def load_diffusion_forgeries() -> Dataset:
    return rlgc.load_data(MATERIAL / "forgeries" / "diffusion")


@cache
def load_classical_training_data() -> Dataset:
    return forge_classical(MATERIAL / "photos" / "train", WORK)


@cache
def load_latent_training_data() -> Dataset:
    return forge_latent(MATERIAL / "photos" / "train", WORK)


def load_smooth_training_data() -> Dataset:
    """Return the classical forgeries whose inpainted region has no texture."""
    return exclude_fsr(load_classical_training_data())


@cache
def forge_validation_data(directory_name: str, **options: Any) -> Dataset:
    """Forge the validation photos with the `options` of `rlgc.forge`."""
    rlgc.forge(MATERIAL / "photos" / "val", WORK / directory_name, **options)
    return rlgc.load_data(WORK / directory_name)


def read_photos(split: str) -> list[Pixels]:
    return [read_image(path) for path in list_image_files(MATERIAL / "photos" / split)]


def get_spec(name: str) -> str:
    """Return the spec of a yardstick or of `zoo-NAME`. Any other `name` is a spec already."""
    if name.startswith("zoo-"):
        return f"{HERE}/zoo.py:{name.removeprefix('zoo-')}"
    return YARDSTICKS.get(name, name)


def load_detector(name: str, device: str = "auto") -> Detector:
    return rlgc.load_detector(get_spec(name), device=device)


def get_network(detector: Detector) -> nn.Module:
    assert detector.network is not None
    return detector.network


def save_state_dict(network: nn.Module, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)


def compute_clean_kappas(detector: Detector, samples: Iterable[Sample]) -> np.ndarray:
    """Return each sample's kappa, with a negative value counted as 0."""
    kappas = [ConfusionCounts.from_map(detector(sample.image), sample.mask).kappa for sample in samples]
    return np.clip(kappas, 0, None)


def load_or_compute(name: str, compute: Callable[[], Any]) -> Any:
    """Return the result of `compute`, which is cached in WORK/`name`.json."""
    path = WORK / f"{name}.json"
    if not path.exists():
        WORK.mkdir(exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def get_run_directory(label: str) -> Path:
    return WORK / "runs" / label


def _get_duration_path(label: str) -> Path:
    return WORK / "runs" / f"{label}.seconds"


def run_audit(label: str, detector: str | Detector, load_data: DataLoader = load_bench, **options: Any) -> Summary:
    """Run `rlgc.audit` with `options`, unless a run named `label` has finished."""
    directory = get_run_directory(label)
    if not (directory / "summary.json").exists():
        detector = load_detector(detector) if isinstance(detector, str) else detector
        data, is_resumed = load_data(), directory.exists()
        _get_duration_path(label).unlink(missing_ok=True)
        start_time = time.perf_counter()
        rlgc.audit(detector, data, directory, **options)
        if not is_resumed:
            _get_duration_path(label).write_text(str(time.perf_counter() - start_time))
    return read_summary(directory)


def read_audit_seconds(label: str) -> float | None:
    """Return the wall time of the audit named `label`, or None if it was interrupted and resumed."""
    path = _get_duration_path(label)
    return float(path.read_text()) if path.exists() else None


def count_successes(scores: Scores) -> int:
    return scores.hidden + scores.flooded


def format_cost_cells(scores: Scores) -> list[str]:
    """Return the cells for `COST_COLUMNS`, over the detected forgeries."""
    means = scores.on_found
    call_count = (means.queries.value or 0) + (means.gradients.value or 0)
    return [
        f"{scores.beaten.value:.0%}",
        f"{scores.hidden / scores.found:.0%}",
        f"{call_count:.1f}",
        "∞" if means.psnr.value is None else f"{means.psnr.value:.1f}",
        f"{means.rms_in_mask.value:.1f}",
    ]


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is computed."""
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
