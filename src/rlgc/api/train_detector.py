"""`rlgc.train_detector`: supervised training of a built-in network."""

from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

from torch import nn

from rlgc import distributed
from rlgc.api.calls import parse_weights_path, wrap_public_call
from rlgc.arguments import require_integer, require_known
from rlgc.data.dataset import Dataset
from rlgc.data.loading import Data, load_data
from rlgc.detectors.loading import load_detector
from rlgc.detectors.models.architectures import build_network
from rlgc.detectors.models.score import SCORE_IO_CONFIG, fit_score
from rlgc.devices import select_device
from rlgc.errors import RlgcError
from rlgc.files import StrPath, lock_output
from rlgc.metrics import ConfusionCounts
from rlgc.progress import Progress, ignore_progress, logger
from rlgc.storage.base import Fingerprint, to_parameters
from rlgc.storage.headers import DetectorHeader, StepCost
from rlgc.storage.weights import load_weights, save_weights
from rlgc.tensors import get_device
from rlgc.training.detector_training import TRAINING_BY_ARCH, DetectorTrainer


def load_finished_header(output_path: Path, fingerprint: Fingerprint) -> DetectorHeader | None:
    """Return the header of `output_path` if it exists. Raise unless a training with this `fingerprint` wrote it."""
    if not output_path.is_file():
        return None
    _, header = load_weights(output_path, DetectorHeader)
    if differences := Fingerprint(settings=header.settings, behaviour=header.behaviour).find_differences(fingerprint):
        # A setting can change how the data is split, so the data is named only if nothing else differs.
        causes = [name for name in differences if not name.endswith("data")] or differences
        raise RlgcError(
            f"{output_path} exists already, from a training with other {', '.join(causes)}. Pass another --out, "
            "or delete it."
        )
    logger.warning(f"Reusing {output_path}, which a training with the same settings wrote.")
    return header


def _compute_mean_f1_and_kappa(network: nn.Module, data: Dataset) -> tuple[float, float]:
    detector = load_detector(network, device=str(get_device(network)))
    image_counts = [ConfusionCounts.from_map(detector(sample.image), sample.mask) for sample in data.select_forgeries()]
    return fmean(counts.f1 for counts in image_counts), fmean(max(counts.kappa, 0) for counts in image_counts)


@wrap_public_call
def train_detector(
    data: Data,
    out: StrPath,
    *,
    arch: str = "hpfcn",
    steps: int | None = None,
    crop: int | None = None,
    score: bool = False,
    seed: int = 0,
    device: str = "auto",
    credit: str | None = None,
    progress: Progress = ignore_progress,
) -> DetectorHeader:
    """Train a built-in network, and return the header of the file written. The same call resumes.

    Args:
        data: Forgeries, and optionally authentic images, as for `load_data`.
        out: The .safetensors file to write.
        arch: `hpfcn`, `unet` or `iidnet`.
        steps: The number of optimizer steps; by default 6,000.
        crop: The size of the square training crops, in pixels; by default 64.
        score: Also fit an image-level score.
        seed: On a CPU, the same seed gives the same weights.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        credit: An attribution of the training data, stored in the file.
        progress: Called with the stage name, the completed count and the total count.
    """
    require_known("--arch", [arch], TRAINING_BY_ARCH)
    require_integer(steps=(steps, 1), crop=(crop, 32), seed=(seed, 0))
    output_path = parse_weights_path(out)
    defaults = TRAINING_BY_ARCH[arch]
    config = replace(defaults, steps=steps or defaults.steps, crop=crop or defaults.crop, seed=seed)
    dataset = load_data(data, progress=progress)
    training_data, validation_data = dataset.split_train_validation(config.held_out_images)
    settings = to_parameters({"arch": arch, "score": score, "data": dataset.digest} | asdict(config))
    fingerprint = Fingerprint(settings=settings)
    crop_count = config.steps * config.batch * distributed.get_world_size()

    def save_detector(network: nn.Module, seconds: float) -> DetectorHeader:
        f1, kappa = _compute_mean_f1_and_kappa(network, validation_data)
        if score:
            network = fit_score(network, training_data.select_evenly(config.score_images))
        header = DetectorHeader(
            arch=arch,
            score=score,
            conventions=to_parameters(SCORE_IO_CONFIG if score else {}),
            settings=settings,
            cost=StepCost(seconds=round(seconds, 1), steps=config.steps, crops=crop_count),
            held_out_f1=f1,
            held_out_kappa=kappa,
            credit=credit,
        )
        save_weights(output_path, network.state_dict(), header)
        return header

    with distributed.enter_on_main_process(lock_output(output_path)):
        if header := distributed.run_on_main_process(lambda: load_finished_header(output_path, fingerprint)):
            return header
        network = build_network(arch, seed).to(select_device(device))
        trainer = DetectorTrainer(network, training_data, config)
        trainer.enable_checkpoints(output_path, fingerprint, {"network": network, "optimizer": trainer.optimizer})
        trainer.train(progress)
        header = distributed.run_on_main_process(lambda: save_detector(network, trainer.state.seconds))
        trainer.remove_checkpoint()
    return header
