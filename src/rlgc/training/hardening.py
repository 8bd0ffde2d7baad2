"""Adversarial fine-tuning of a detector, with a bound on the clean accuracy that it may lose."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import NormalDist, median

import torch
from torch import Tensor, nn

from rlgc import distributed
from rlgc.detectors.detector import Detector
from rlgc.detectors.fingerprint import hash_detector
from rlgc.detectors.gradients import compute_unclamped_logits
from rlgc.detectors.prediction import Predictions
from rlgc.errors import RlgcError
from rlgc.optimization.muon import MuonOptimizer
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.paired_differences import CONFIDENCE, estimate_mean_difference
from rlgc.progress import Progress, format_duration, logger
from rlgc.storage.base import Fingerprint, to_parameters
from rlgc.storage.headers import HardeningLogRow
from rlgc.tensors import recenter_threshold
from rlgc.training.adversary import generate_adversarial_examples
from rlgc.training.class_balance import compute_balanced_cross_entropy
from rlgc.training.hardening_acceptance import build_validation_error
from rlgc.training.hardening_batches import BatchSampler, apply_gradient_free_attacks, round_stochastically
from rlgc.training.hardening_config import Hardening
from rlgc.training.hardening_crops import can_use_crops, select_crop_size
from rlgc.training.hardening_data import HardeningData
from rlgc.training.hardening_rates import compute_muon_rate_factors, compute_weight_scale
from rlgc.training.hardening_validation import Validator, describe_validation, find_regressions

TIMED_STEP_COUNT = 5
"""The duration is estimated after this many steps, of which the first is a warmup."""
INTERPOLATION_COEFFICIENTS = (0.9, 0.8, 0.65, 0.5, 0.25)
"""If the final weights regress, they are interpolated with the original ones at each coefficient in turn."""
ROBUST_KAPPA_TOLERANCE = 0.02
"""Later weights replace the best ones unless their robust kappa is lower by more than this."""
EPSILON_PER_ALLOWANCE = 12
"""The first epsilon is at most this times `clean_allowance`. Accuracy that a larger one costs returns only slowly."""
TRANSIENT_KAPPA_DROP = 0.1
"""The clean kappa that returns while the learning rate decays from its peak."""


@dataclass
class HardeningState(TrainerState):
    epsilon: float = 0.0
    """The current mean epsilon of the gradient attack. Each step rounds it up or down at random."""
    log: list[HardeningLogRow] = field(default_factory=list)
    """One row for each validation. The first is the original detector's."""
    original_kappas: list[float] = field(default_factory=list)
    """The original detector's clean kappa on each validation forgery."""
    finished: bool = False


def require_trainable(detector: Detector) -> nn.Module:
    """Return the network of `detector`, or raise if it cannot be fine-tuned."""
    network = detector.network
    if network is None or isinstance(network, torch.fx.GraphModule):
        reason = "it is a function or an exported model"
    elif not detector.has_trainable_weights():
        reason = "it has no parameters that require gradients"
    elif detector.capabilities.gradients != "usable":
        reason = "no gradient flows from its output to its input"
    else:
        return network
    raise RlgcError(
        f"{detector.name} cannot be hardened: {reason}. Pass a factory, file.py:name, that returns a "
        "trainable torch.nn.Module with differentiable outputs."
    )


def build_hardening_fingerprint(
    original: Detector, output_fingerprint: dict[str, list[float]], data: HardeningData, config: Hardening
) -> Fingerprint:
    digests = {
        "detector": hash_detector(original),
        "data": data.training.digest,
        "validation_data": data.validation.digest,
        "held_out_data": data.held_out.digest,
    }
    return Fingerprint(settings=to_parameters(digests | asdict(config)), behaviour=output_fingerprint)


class _DetectorModule(nn.Module):
    """A detector as a module, so that DDP sees one forward pass per batch however the detector splits it."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector
        self.network = require_trainable(detector)

    def forward(self, images: Tensor) -> Predictions:
        return self.detector.forward(images, "hardening")


class HardeningTrainer(Trainer[HardeningState]):
    """Fine-tunes a copy of `original`. The copy stays in evaluation mode, so it is trained as it will be run."""

    def __init__(self, original: Detector, data: HardeningData, config: Hardening) -> None:
        super().__init__(HardeningState(), stage="Hardening", total=config.steps, seed=config.seed)
        self.config = config
        self.data = data
        self.original_network = require_trainable(original)
        self.detector = copy.deepcopy(original)
        self.network = require_trainable(self.detector).eval()
        self.best_network = copy.deepcopy(self.network)
        self.optimizer = MuonOptimizer(_DetectorModule(self.detector), compute_muon_rate_factors(self.network))
        self.learning_rate = config.learning_rate or config.relative_rate * compute_weight_scale(self.network)

        uses_crops = can_use_crops(original, config.crop)
        crop_size = select_crop_size(original, data.training, config.crop, uses_crops)
        self.batch_sampler = BatchSampler(data.training, crop_size, config.balance, original.device)
        self.validator = Validator(self.detector, data.validation, config, uses_crops)
        self.has_negatives = uses_crops or self.batch_sampler.authentic_sampler is not None
        if original.capabilities.score and not self.has_negatives:
            logger.warning(
                "The image-level score is validated but not trained, because every training image is a forgery. "
                "Add authentic images to train it."
            )
        self._step_durations: list[float] = []
        self._validation_duration = 0.0

    def fit_weights(self, output_path: Path, fingerprint: Fingerprint, progress: Progress) -> dict[str, Tensor]:
        """Train, resuming from any checkpoint, and return the best weights. The final checkpoint remains."""
        components: dict[str, nn.Module | Optimizer] = {
            "network": self.network,
            "kept": self.best_network,
            "optimizer": self.optimizer,
        }
        self.enable_checkpoints(output_path, fingerprint, components)
        if not self.state.finished:
            self.train(progress)
            self.state.finished = True
            self.save_checkpoint()
        return self.best_network.state_dict()

    @property
    def best_step(self) -> int:
        return max(row.step for row in self.state.log if row.kept)

    def require_improvement(self) -> None:
        """Raise if validation preferred the original weights to all others."""
        if not self.best_step:
            raise build_validation_error(self.state.log, self.config, self.learning_rate)

    def on_train_start(self) -> None:
        if not self.state.log:
            config, start_time = self.config, time.monotonic()
            self.state.epsilon = min(config.epsilon, max(1, EPSILON_PER_ALLOWANCE * config.clean_allowance))
            if self.state.epsilon < config.epsilon:
                logger.info(
                    f"For --clean-allowance {config.clean_allowance:g}, training starts at epsilon "
                    f"{self.state.epsilon:.2g}. It rises to {config.epsilon} only if clean kappa permits."
                )
            self._validate_weights()
            self._validation_duration = time.monotonic() - start_time

    def train_step(self, seed: int) -> None:
        config, step, start_time = self.config, self.state.step, time.monotonic()
        images, masks = self.batch_sampler.sample_batch(config.batch, step, seed)

        # The first crops get a gradient attack, and the others noise, a corruption or no perturbation.
        warmup_epsilon = math.ceil(config.epsilon * (step + 1) / (config.ramp * config.steps))
        epsilon = min(round_stochastically(self.state.epsilon), warmup_epsilon)
        attacked_count = round_stochastically(config.attacked_share * config.batch) if epsilon else 0
        attacked, others = slice(attacked_count), slice(attacked_count, None)
        if attacked_count:
            images[attacked] = generate_adversarial_examples(
                self.optimizer.network, images[attacked], masks[attacked], epsilon, config.attack_steps
            )
        images[others] = apply_gradient_free_attacks(images[others], masks[others], config.epsilon, seed)

        maps, scores = self.optimizer.parallel_network(images.requires_grad_())
        loss = config.balance.compute_loss(maps, masks, per_crop_dice=True)
        if scores is not None and self.has_negatives:
            score_logits = compute_unclamped_logits(recenter_threshold(scores, self.detector.io_config.score_threshold))
            image_labels = masks.flatten(1).amax(1)
            loss = loss + config.score_weight * compute_balanced_cross_entropy(score_logits, image_labels)
        self.optimizer.minimize_loss(loss, self.learning_rate * compute_lr_factor(step, config.steps))
        self._record_step_duration(time.monotonic() - start_time)

    def is_validation_due(self) -> bool:
        step, rounds = self.state.step, self.config.guard_rounds
        return step * rounds // self.total > (step - 1) * rounds // self.total

    def run_validation(self) -> None:
        """Validate the weights, and lower epsilon if clean kappa is too low, or raise it if it is within tolerance."""
        state, config = self.state, self.config
        current = self._validate_weights()
        tolerance = config.clean_allowance + TRANSIENT_KAPPA_DROP * compute_lr_factor(state.step, config.steps)
        kappa_drop = (state.log[0].kappa or 0) - (current.kappa or 0) + current.kappa_margin
        if kappa_drop > tolerance:
            state.epsilon *= 0.7
        elif kappa_drop <= config.clean_allowance:
            state.epsilon = min(config.epsilon, 1.5 * state.epsilon)

    def on_train_end(self) -> None:
        """Interpolate the final weights towards the original ones until no metric regresses."""
        final_weights = copy.deepcopy(self.network.state_dict())
        original_weights = self.original_network.state_dict()
        float_keys = [
            key for key, value in final_weights.items() if torch.is_tensor(value) and value.is_floating_point()
        ]
        for coefficient in INTERPOLATION_COEFFICIENTS:
            if not self.state.log[-1].lost:
                return
            interpolated = {key: original_weights[key].lerp(final_weights[key], coefficient) for key in float_keys}
            self.network.load_state_dict(final_weights | interpolated)
            self._validate_weights(coefficient)

    def _validate_weights(self, interpolation_coefficient: float = 1) -> HardeningLogRow:
        """Log the current weights' metrics, and keep the weights if they are the most robust without a regression."""
        state = self.state
        metrics, kappas = distributed.run_on_main_process(self.validator.compute_metrics)
        state.original_kappas = state.original_kappas or kappas
        metrics = metrics.model_copy(update={"kappa_margin": self._compute_kappa_margin(kappas)})
        regressions = find_regressions(state.log[0], metrics, self.config) if state.log else []
        best_robust_kappa = max((row.robust_kappa or 0 for row in state.log if row.kept), default=0)
        is_best = not regressions and (metrics.robust_kappa or 0) >= best_robust_kappa - ROBUST_KAPPA_TOLERANCE
        if is_best:
            self.best_network.load_state_dict(self.network.state_dict())
        training_fields = {
            "step": state.step,
            "clean_weight": 1 - self.config.attacked_share * min(1, state.epsilon),
            "epsilon": state.epsilon,
            "blend": interpolation_coefficient,
            "lost": regressions,
            "kept": is_best,
        }
        state.log.append(metrics.model_copy(update=training_fields))
        logger.info(describe_validation(state.log[-1]))
        return state.log[-1]

    def _compute_kappa_margin(self, kappas: list[float]) -> float:
        """Return the acceptance test's expected margin, plus one standard error of its difference from validation."""
        photos = self.data.validation.select_forgeries().group_by_photo()
        drop = estimate_mean_difference(self.state.original_kappas, kappas, photos)
        held_out_error = drop.standard_error * math.sqrt(len(kappas) / len(self.data.held_out.select_forgeries()))
        return NormalDist().inv_cdf(CONFIDENCE) * held_out_error + math.hypot(drop.standard_error, held_out_error)

    def _record_step_duration(self, seconds: float) -> None:
        self._step_durations.append(seconds)
        if len(self._step_durations) == TIMED_STEP_COUNT:
            remaining_steps = self.total - self.state.step - 1
            training_seconds = remaining_steps * median(self._step_durations[1:])
            duration = format_duration(training_seconds + self.config.guard_rounds * self._validation_duration)
            logger.info(f"Training will take about {duration}.")
