"""The second stage of RLGC: gradient steps on a surrogate model that is refitted to each failed query."""

import copy
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.attacks.base import AttackBatch, BatchResponse
from rlgc.attacks.signed_gradient import Iterate, SignedGradientAttack
from rlgc.data.sample import Box, compute_bounding_box
from rlgc.detectors.detector import Detector
from rlgc.detectors.gradients import Logits, get_gradient_tile_size
from rlgc.detectors.prediction import Predictions
from rlgc.optimization.optimizer import Optimizer
from rlgc.storage.headers import PolicyGoal
from rlgc.surrogate.backbones import CNN_STRIDE
from rlgc.surrogate.distillation import (
    Observation,
    compute_distillation_loss,
    compute_surrogate_logits,
    convert_to_targets,
    query_surrogate,
)
from rlgc.surrogate.network import get_learning_rate, has_backbone
from rlgc.tensors import IMAGE_DIMS, apply_box_blur

STEPS_PER_QUERY = 12
EASY_QUERY_COUNT = 2
"""The queries after these get twice the steps, on a path that is twice as long. Few images need them."""
REFIT_STEPS = 8
ERROR_BLUR_SIZE = 9
BACKBONE_ALIGNMENT = 224
"""A multiple of every backbone's stride and patch size, and of the JPEG block size."""


@dataclass(frozen=True)
class SurrogateDescent(SignedGradientAttack):
    """An attack with momentum, whose loss keeps falling beyond the threshold, since a surrogate is inexact."""

    name: str = "surrogate-descent"
    policy_goal: PolicyGoal = "hide"
    momentum: float = 0.8
    margin: float = 3.0
    logit_weight: float = 0.3
    path_length: float = 3.5
    """The sum of all step sizes, as a multiple of epsilon. The last step is half as long as the first."""
    input_noise: float = 1.0
    """In 8-bit pixel values. It averages out the finest structure of the gradient, which does not transfer."""
    errors: Logits | None = field(default=None, repr=False)
    """The known errors of the surrogate, which are added to its logits."""

    def _compute_evasion_losses(self, logits: Tensor) -> Tensor:
        return F.softplus(logits + self.margin) + self.logit_weight * logits

    def compute_loss(self, step_index: int, batch: AttackBatch, logits: Logits) -> Tensor:
        maps = logits.maps + self.errors.maps if self.errors else logits.maps
        if self.policy_goal == "hide":
            sign, normalizing_region, background_losses = 1, batch.masks, F.softplus(maps + 1)
        else:
            sign, normalizing_region, background_losses = -1, ~batch.masks, self._compute_evasion_losses(-maps)
        pixel_losses = torch.where(batch.masks, self._compute_evasion_losses(maps), background_losses)
        losses = pixel_losses.sum(IMAGE_DIMS) / normalizing_region.sum(IMAGE_DIMS).clamp_min(1)
        if logits.scores is None:
            return losses
        scores = logits.scores + self.errors.scores if self.errors and self.errors.scores is not None else logits.scores
        return losses + F.softplus(sign * scores + self.margin)

    def update_iterate(self, step_index: int, iterate: Iterate, response: BatchResponse) -> None:
        assert response.gradients is not None
        epsilon, step_count = response.batch.epsilon, response.batch.budget
        decay = (4 - 2 * step_index / max(1, step_count - 1)) / 3
        iterate.accumulate_gradients(response.gradients, self.momentum)
        iterate.take_step(decay * self.path_length * epsilon / step_count, epsilon)

    def run_steps(
        self, surrogate: Detector, batch: AttackBatch, iterate: Iterate, generator: torch.Generator
    ) -> Tensor:
        """Take `batch.budget` steps from `iterate`, and return the images."""

        def query_with_noise(images: Tensor) -> Predictions:
            noise = torch.randn(images.shape, generator=generator, device=images.device)
            return query_surrogate(surrogate, (images + self.input_noise * noise).clamp(0, 255))

        return self.generate(query_with_noise, replace(batch, criterion=surrogate.criterion), iterate)


@dataclass(frozen=True)
class SearchConfig:
    refit_factor: float
    """Multiplies the learning rate of the surrogate's training."""
    descent: SurrogateDescent


def select_search_config(surrogate: Detector, goal: PolicyGoal) -> SearchConfig:
    descent = SurrogateDescent(policy_goal=goal)
    if has_backbone(surrogate):
        return SearchConfig(0.25, descent)
    if goal == "hide":  # A substitute is further from the detector than a backbone is.
        return SearchConfig(1.5, descent)
    # False positives of a detector on residuals need smooth regions, which noise and long steps destroy.
    return SearchConfig(0.5, replace(descent, path_length=2.0, input_noise=0))


class SurrogateSearch:
    """Proposes the next query for the one image of `batch`, given all earlier ones.

    The refitted weights are discarded after each proposal. So no image affects another, and memory does not grow with
    the number of images in a batch.
    """

    def __init__(self, surrogate: Detector, batch: AttackBatch, goal: PolicyGoal) -> None:
        assert batch.clean
        self.goal = goal
        self.surrogate = surrogate
        self.config = select_search_config(surrogate, goal)
        self.proposal_count = 0
        self.batch = batch
        self.box = self._select_box()
        self.observations: list[Observation] = []
        self.record_query(batch.images, batch.clean)

    def _select_box(self) -> Box:
        """Where the surrogate predicts crops consistently, it runs only on the mask and its context."""
        crop_size = self.surrogate.capabilities.crop
        if self.goal == "flood" or not (crop_size and get_gradient_tile_size(self.surrogate)):
            return slice(None), slice(None)
        alignment = BACKBONE_ALIGNMENT if has_backbone(self.surrogate) else CNN_STRIDE
        return compute_bounding_box(self.batch.masks[0, 0].cpu().numpy(), crop_size // 2, alignment)

    def record_query(self, images: Tensor, predictions: Predictions) -> None:
        cropped = Predictions(predictions.maps[..., *self.box], predictions.scores)
        logits = convert_to_targets(cropped, self.batch.criterion.score_threshold)
        observation = Observation(images[..., *self.box].clone(), self.batch.masks[..., *self.box], logits)
        self.observations = [*self.observations[-REFIT_STEPS // 2 :], observation]

    @torch.enable_grad()
    def _refit_surrogate(self) -> Detector:
        """Return a copy that is fitted to the latest query at every second step, and to earlier ones in between."""
        surrogate = copy.deepcopy(self.surrogate)
        assert surrogate.network is not None
        optimizer = Optimizer(surrogate.network, data_parallel=False)
        learning_rate = self.config.refit_factor * get_learning_rate(surrogate)
        *earlier, latest = self.observations
        for step in range(REFIT_STEPS):
            observation = latest if step % 2 or not earlier else earlier[step // 2 % len(earlier)]
            optimizer.minimize_loss(compute_distillation_loss(surrogate, observation, self.goal), learning_rate)
        return surrogate

    def _measure_errors(self, surrogate: Detector) -> Logits:
        """Return the surrogate's errors for the latest query, where they make the attack look more successful."""
        images, masks, targets = self.observations[-1]
        sign = 1 if self.goal == "hide" else -1
        pixel_signs = torch.where(masks, 1, sign)
        predicted = compute_surrogate_logits(surrogate, images)
        blurred_errors = apply_box_blur(targets.maps - predicted.maps, ERROR_BLUR_SIZE)
        map_errors = pixel_signs * (pixel_signs * blurred_errors).relu()
        if predicted.scores is None or targets.scores is None:
            return Logits(map_errors, None)
        return Logits(map_errors, sign * (sign * (targets.scores - predicted.scores)).relu())

    def propose_query(self, whole_image: bool) -> Tensor:
        """Continue from the latest query. An evasion perturbs only the mask, unless `whole_image` is set."""
        surrogate, (latest, masks, _) = self._refit_surrogate(), self.observations[-1]
        originals = self.batch.images[..., *self.box]
        self.proposal_count += 1
        effort = 1 if self.proposal_count <= EASY_QUERY_COUNT else 2
        cropped_batch = AttackBatch(originals, masks, self.batch.epsilon, effort * STEPS_PER_QUERY)
        iterate = Iterate(latest.float() - originals, region=None if whole_image or self.goal == "flood" else masks)
        generator = torch.Generator(originals.device).manual_seed(int(self.batch.rngs[0].integers(2**62)))
        path_length = effort * self.config.descent.path_length
        descent = replace(self.config.descent, path_length=path_length, errors=self._measure_errors(surrogate))
        images = self.batch.images.clone()
        images[..., *self.box] = descent.run_steps(surrogate, cropped_batch, iterate, generator)
        return images
