"""Evaluates sub-policies during training, on a fixed set of crops."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rlgc.data.crops import CropSampler
from rlgc.data.dataset import Dataset
from rlgc.data.sample import Mask, Pixels
from rlgc.learning.environment import IMAGE_DIMS, Environment, State
from rlgc.learning.policy import Policy

MAX_BATCH_PIXELS = 2**20
"""Bounds the memory of a batch of validation states. A larger image is a batch of its own."""


@dataclass(frozen=True)
class ValidationConfig:
    crop_count: int = 40
    crop_size: int | None = 128
    """None is the size of the training crops. A detector that needs whole images gets whole images."""
    steps: int = 4
    metric: Literal["f1", "kappa"] = "f1"
    """Evasion is measured by F1, because kappa is undefined on a crop that is entirely forged."""
    detection_threshold: float = 0.5
    """Crops with a lower clean metric are excluded."""
    success_threshold: float = 0.1
    """The attack succeeds on a crop once the metric is at most this."""
    confidence_weight: float = 0.1
    """The loss weight of the mean prediction, which shows progress before any pixel crosses the threshold."""
    distortion_weight: float = 0.01
    max_budget_fraction: float = 0.25
    """The largest fraction of the training budget that the clean queries and one evaluation may cost."""


@dataclass(frozen=True)
class ValidationResult:
    """Means over the crops in which the detector detects the forgery."""

    metric: float
    """The running minimum of F1 or kappa, averaged over the steps. It counts as 0 after a success."""
    success_rate: float
    mse: float
    """The mean squared final perturbation inside the mask."""
    loss: float


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).mean(IMAGE_DIMS) / mask.mean(IMAGE_DIMS)


def _get_batch_size(height: int, width: int) -> int:
    return max(1, MAX_BATCH_PIXELS // (height * width))


def _sample_batches(data: Dataset, crop_size: int | None, crop_count: int) -> Iterator[tuple[Pixels, Mask]]:
    """Yield `crop_count` crops, always the same ones, in batches of one shape."""
    sampler = CropSampler(data, crop_size)
    rng = np.random.default_rng(0)
    crops_by_shape = defaultdict(list)
    for _ in range(crop_count):
        image, mask = sampler.sample_batch(1, 0, rng)
        crops_by_shape[mask.shape[1:]].append((image, mask))
    for shape, crops in crops_by_shape.items():
        for batch in batched(crops, _get_batch_size(*shape), strict=False):
            images, masks = zip(*batch, strict=True)
            yield np.concatenate(images), np.concatenate(masks)


class Validator:
    """Queries the clean crops on construction, and keeps those in which the forgery is detected."""

    def __init__(
        self, environment: Environment, data: Dataset, crop_size: int | None, crop_count: int, config: ValidationConfig
    ) -> None:
        self.environment = environment
        self.config = config
        clean_states = (environment.reset(*batch) for batch in _sample_batches(data, crop_size, crop_count))
        self.states = [state[self._compute_metric(state) >= config.detection_threshold] for state in clean_states]
        self.detected_count = sum(map(len, self.states))
        self.detected_fraction = self.detected_count / max(1, crop_count)

    def evaluate_sub_policies(self, policy: Policy) -> list[ValidationResult]:
        """Return a result for each sub-policy of `policy`. Their rollouts share detector calls."""
        policy.sub_policies.eval()
        sub_policy_count = len(policy.sub_policies)
        device = self.environment.device
        generator = torch.Generator(device).manual_seed(0)
        totals = torch.zeros(sub_policy_count, 4)
        for state in filter(len, self.states):
            # One rollout for each combination of sub-policy and crop, sorted by sub-policy.
            rollout_indices = torch.arange(sub_policy_count * len(state), device=device)
            for indices in rollout_indices.split(_get_batch_size(*state.image.shape[2:])):
                sub_policy_indices = indices // len(state)
                statistics = self._run_rollouts(policy, sub_policy_indices, state[indices % len(state)], generator)
                totals.index_add_(0, sub_policy_indices.cpu(), statistics.cpu())
        return [self._build_result(*means) for means in (totals / max(1, self.detected_count)).tolist()]

    def _compute_metric(self, state: State) -> Tensor:
        return (state.f1 if self.config.metric == "f1" else state.kappa).float()

    def _run_rollouts(
        self, policy: Policy, sub_policy_indices: Tensor, state: State, generator: torch.Generator
    ) -> Tensor:
        """Return N×4: each crop's metric, success, final mean prediction and MSE. A crop stops at its success."""
        metric, success, confidence, mse = statistics = state.image.new_zeros(4, len(state))
        rows = torch.arange(len(state), device=state.image.device)
        min_metric = self._compute_metric(state)
        for _ in range(self.config.steps):
            actions = _compute_actions(policy, sub_policy_indices[rows], state, generator)
            state = self.environment.step(state, actions)
            min_metric = torch.minimum(min_metric, self._compute_metric(state))
            mse[rows] = _compute_masked_mean(state.perturbation**2, state.mask)

            remaining = (min_metric > self.config.success_threshold).nonzero()[:, 0]
            state, rows, min_metric = state[remaining], rows[remaining], min_metric[remaining]
            metric[rows] += min_metric / self.config.steps
            if not len(rows):
                break
        success.fill_(1).index_fill_(0, rows, 0)
        confidence[rows] = _compute_masked_mean(state.observed_prediction, state.mask)
        return statistics.T

    def _build_result(self, metric: float, success_rate: float, confidence: float, mse: float) -> ValidationResult:
        # The distortion counts only as the success rate approaches 1: a faint attack that fails is worth nothing.
        distortion_loss = self.config.distortion_weight * mse * success_rate**4
        loss = metric + self.config.confidence_weight * confidence + distortion_loss
        return ValidationResult(metric, success_rate, mse, loss)


def _compute_actions(policy: Policy, sub_policy_indices: Tensor, state: State, generator: torch.Generator) -> Tensor:
    """Return the actions of each row's own sub-policy. `sub_policy_indices` must be sorted."""
    indices, counts = sub_policy_indices.unique_consecutive(return_counts=True)
    actions = []
    start = 0
    for index, count in zip(indices.tolist(), counts.tolist(), strict=True):
        actions.append(policy.act(state[start : start + count], generator, index))
        start += count
    return torch.cat(actions)
