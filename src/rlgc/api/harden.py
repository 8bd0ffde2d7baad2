"""`rlgc.harden`: adversarial fine-tuning."""

from dataclasses import fields, replace
from typing import Any

from rlgc import distributed
from rlgc.api.calls import parse_weights_path, wrap_public_call
from rlgc.api.hardening_job import Hardened, HardeningJob, get_audit_directory
from rlgc.api.train_detector import load_finished_header
from rlgc.arguments import parse_epsilon, require_integer, require_known, require_range
from rlgc.data.loading import Data, load_data
from rlgc.detectors.checks.runner import run_checks
from rlgc.detectors.fingerprint import compute_output_fingerprint
from rlgc.detectors.loading import Spec, copy_with_weights, load_detector
from rlgc.detectors.tuning import tune_batch_size
from rlgc.files import StrPath, lock_output
from rlgc.progress import Progress, ignore_progress
from rlgc.storage.headers import DetectorHeader
from rlgc.storage.weights import load_weights
from rlgc.surrogate.backbones import require_usable_backbone
from rlgc.training.hardening import build_hardening_fingerprint, require_trainable
from rlgc.training.hardening_config import Hardening
from rlgc.training.hardening_data import split_hardening_data


def _parse_config(settings: dict[str, Any]) -> Hardening:
    require_known("harden: the keyword", settings, [field.name for field in fields(Hardening)])
    config = Hardening(**{name: value for name, value in settings.items() if value is not None})
    require_integer(
        steps=(config.steps, 1),
        seed=(config.seed, 0),
        batch=(config.batch, 2),
        crop=(config.crop, 16),
        attack_steps=(config.attack_steps, 1),
    )
    require_range(learning_rate=(config.learning_rate, 1e-9, 1), clean_allowance=(config.clean_allowance, 0, 1))
    return replace(config, epsilon=parse_epsilon(config.epsilon))


@wrap_public_call
def harden(
    detector: Spec,
    data: Data,
    out: StrPath,
    *,
    weights: StrPath | None = None,
    validation_data: Data | None = None,
    audits: bool = True,
    train_queries: int | None = None,
    backbone: str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    credit: str | None = None,
    progress: Progress = ignore_progress,
    **settings: Any,
) -> Hardened:
    """Adversarially fine-tune a copy of a detector, then audit both on held-out images. The same call resumes.

    It raises `RlgcError` and writes no weights, unless held-out images show a gain within `clean_allowance`.

    Args:
        detector: A trainable PyTorch detector, as for `load_detector`.
        data: Forgeries and authentic images, as for `load_data`.
        out: The .safetensors file to write. The two audits go to a directory next to it.
        weights: As for `load_detector`.
        validation_data: The images that select the weights, as for `load_data`. By default, a part of `data`.
        audits: Whether to run the two audits. The acceptance test runs in any case.
        train_queries: The training budget of each learned attack in the two audits. By default it stops early.
        backbone: For the two audits, as for `audit`.
        batch_size: The maximum number of images in one detector call. By default it is chosen automatically. The
            number of crops in a training step is `batch`.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        credit: An attribution of the training data, stored in the file.
        progress: Called with the stage name, the completed count and the total count.
        settings: `steps`, `epsilon`, `clean_allowance`, `batch`, `crop`, `attack_steps`, `learning_rate`, `seed` and
            the other fields of `Hardening`, which docs/hardening.md lists.
    """
    config = _parse_config(settings)
    require_integer(train_queries=(train_queries, 0))
    output_path = parse_weights_path(out)
    require_usable_backbone(backbone)
    dataset = load_data(data, progress=progress)
    validation_dataset = None if validation_data is None else load_data(validation_data, progress=progress)
    for source in filter(None, (dataset, validation_dataset)):
        source.require_output_outside(get_audit_directory(output_path))

    original = load_detector(detector, weights=weights, device=device)
    original.set_batch_size(batch_size)
    checks = run_checks(original, dataset, force_capabilities=True)
    require_trainable(original)
    checks.require_detections()

    splits = split_hardening_data(dataset, validation_dataset, config)
    fingerprint = build_hardening_fingerprint(
        original, compute_output_fingerprint(original, checks.samples), splits, config
    )
    audit_options = {"train_queries": train_queries, "backbone": backbone, "batch_size": batch_size}
    job = HardeningJob(original, splits, config, output_path, audit_options if audits else None, progress)
    with distributed.enter_on_main_process(lock_output(output_path)):
        if distributed.run_on_main_process(lambda: load_finished_header(output_path, fingerprint)):
            tensors, header = load_weights(output_path, DetectorHeader)
            return job.evaluate_detector(copy_with_weights(original, tensors, output_path), header)
        tune_batch_size(original, checks.samples[0].sample.image)
        return job.train_and_save(fingerprint, credit)
