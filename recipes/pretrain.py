"""Pretrains the bundled policies with gradients from a family of small detectors.

The sub-policies of a policy share all layers but the last. Whichever of them is later trained against a new detector
therefore starts from features that were useful against the whole family.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from family import FAMILY
from torch import Tensor, nn

from rlgc.data.corruptions import parse_corruption
from rlgc.data.crops import CropSampler
from rlgc.data.sample import Sample
from rlgc.detectors.adapter import resize_maps
from rlgc.detectors.preprocessing import approximate_corruption
from rlgc.devices import use_reduced_precision
from rlgc.learning.environment import QUERY_PIXELS, Cost, State, apply_actions
from rlgc.learning.paired.learner import PairedLearner
from rlgc.learning.paired.network import PairedNetwork
from rlgc.learning.policy import Policy, build_sub_policy
from rlgc.optimization.optimizer import Optimizer, compute_lr_factor
from rlgc.optimization.trainer import Trainer, TrainerState
from rlgc.progress import Progress
from rlgc.storage.headers import PolicyConfig, PolicyTraining
from rlgc.tensors import (
    CPU,
    apply_random_flips,
    apply_straight_through,
    images_to_tensor,
    maps_to_tensor,
    tensor_to_images,
)

BATCH_SIZE = 6
CROP_SIZE = 64
STEPS = 4
EPSILON = 4
LEARNING_RATE = 2e-3
ADAM_BETAS = (0.9, 0.99)
DISTORTION_DECAY = 0.3
ACTION_NOISE_STD = 0.3


@dataclass(frozen=True)
class DetectorGroup:
    """The detectors that one sub-policy trains against."""

    detector_names: tuple[str, ...]
    """Keys of `FAMILY`. A suffix such as `+jpeg-90` adds that preprocessing."""
    distortion_weight: float
    sampling_weight: int = 1


DETECTOR_GROUPS = {
    "hide": (
        DetectorGroup(
            ("box-noisy", "box-adversarial", "box-plain", "box-noisy", "box-adversarial", "second-noisy"), 0.05, 3
        ),
        DetectorGroup(("five-resisting", "five-noisy", "three-resisting"), 0.01, 3),
        DetectorGroup(("grey-resisting", "energy-resisting", "halved-noisy"), 0.005, 2),
        DetectorGroup(("resnet50", "efficientnet", "halved-noisy"), 0.002),
        DetectorGroup(("wide-compressed+jpeg-90", "wide-compressed+jpeg-80", "halved-noisy+resize-75"), 0.005),
        DetectorGroup(("box-latent", "second-latent"), 0.05),
    ),
    "flood": (
        DetectorGroup(("five-noisy", "five-resisting", "three-resisting", "energy-resisting"), 0.002),
        DetectorGroup(("box-adversarial", "box-noisy", "second-noisy", "box-plain"), 0.002),
        DetectorGroup(("box-latent", "second-latent"), 0.002),
        DetectorGroup(("hpfcn",), 0.002, 2),
    ),
}


def build_tied_sub_policies(config: PolicyConfig, count: int) -> nn.ModuleList:
    """Return `count` sub-policies that share all layers but the output layers."""
    sub_policies = nn.ModuleList(build_sub_policy(config) for _ in range(count))
    first = sub_policies[0]
    for sub_policy in sub_policies:
        sub_policy.textures, sub_policy.trunk, sub_policy.context = first.textures, first.trunk, first.context
    return sub_policies


def sample_next_image(sub_policy: PairedNetwork, state: State) -> Tensor:
    """Apply noisy, quantized actions. Gradients reach `sub_policy` through a straight-through estimator."""
    action_mean, _ = sub_policy(state)
    actions = sub_policy.quantize_actions(action_mean + ACTION_NOISE_STD * torch.randn_like(action_mean), state)
    return apply_actions(state, apply_straight_through(actions, action_mean * state.mask), EPSILON)


class Pretrainer(Trainer[TrainerState]):
    """One step is one episode of one sub-policy against one detector of its group."""

    def __init__(
        self,
        config: PolicyConfig,
        family: Mapping[str, nn.Module],
        classical: Sequence[Sample],
        latent: Sequence[Sample],
        episodes: int,
    ) -> None:
        super().__init__(TrainerState(), stage=f"Pretraining the {config.goal} policy", total=episodes, seed=0)
        self.goal = config.goal
        self.family = family
        self.groups = DETECTOR_GROUPS[config.goal]
        self.sub_policies = build_tied_sub_policies(config, len(self.groups))
        self.optimizer = Optimizer(self.sub_policies, ADAM_BETAS)
        self.classical_sampler = CropSampler(classical, CROP_SIZE)
        self.latent_sampler = CropSampler(latent, CROP_SIZE)
        self.learner = PairedLearner()
        self.query_count = 0

    def train_step(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        weights = np.array([group.sampling_weight for group in self.groups])
        index = int(rng.choice(len(weights), p=weights / weights.sum()))
        group = self.groups[index]
        detector_name = str(rng.choice(group.detector_names))

        sampler = self.latent_sampler if "latent" in detector_name else self.classical_sampler
        crops, crop_masks = sampler.sample_batch(
            BATCH_SIZE, self.state.step, rng, float(self.goal == "flood"), jitter=0.2
        )
        images, masks = apply_random_flips(images_to_tensor(crops), maps_to_tensor(crop_masks))
        state = State(images, images, masks, self.query_detector(detector_name, images)).orient_for_goal(self.goal)

        loss = torch.zeros(())
        for step in range(STEPS):
            state = self.learner.select_detected(state)
            image = sample_next_image(self.sub_policies[index], state)
            queried = replace(state, prediction=self.query_detector(detector_name, image))
            state = replace(state, image=image, prediction=queried.orient_for_goal(self.goal).prediction)
            loss = loss - self.learner.reward(state, group.distortion_weight * DISTORTION_DECAY**step).sum()
            state = replace(state, image=state.image.detach(), prediction=state.prediction.detach())
            if state.recall.max() <= self.learner.least_recall:
                break
        learning_rate = LEARNING_RATE * compute_lr_factor(self.state.step, self.total)
        self.optimizer.minimize_loss(loss / (BATCH_SIZE * QUERY_PIXELS), learning_rate)

    def query_detector(self, detector_name: str, images: Tensor) -> Tensor:
        self.query_count += len(images)
        name, _, corruption_name = detector_name.partition("+")
        inputs = images
        if corruption := parse_corruption(corruption_name):
            exact = images_to_tensor(np.stack([corruption(image) for image in tensor_to_images(images)]))
            inputs = apply_straight_through(exact, approximate_corruption(corruption, images, exact.shape[2:]))
        with use_reduced_precision(CPU, FAMILY[name].bfloat16):
            return resize_maps(self.family[name](inputs / 255), images.shape[2:])


def pretrain(
    config: PolicyConfig,
    family: Mapping[str, nn.Module],
    classical: Sequence[Sample],
    latent: Sequence[Sample],
    episodes: int,
    progress: Progress,
) -> Policy:
    """Return a policy for `config.goal`, trained against `family` on `classical` and `latent` forgeries."""
    trainer = Pretrainer(config, family, classical, latent, episodes)
    trainer.train(progress)
    cost = Cost(trainer.query_count, trainer.query_count * QUERY_PIXELS).to_record(trainer.state.seconds)
    settings = {"detectors": len(family), "episodes": episodes, "gradients": True}
    return Policy(config, trainer.sub_policies.eval(), PolicyTraining(finished=True, settings=settings, cost=cost))
