"""Why the published rule does not learn against IID-Net: the quality of its gradient, and its initial weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from common import load_classical_training_data, load_detector, load_or_compute, print_table
from paper_policies import CROP_SIZE, DETECTOR, ENCODER
from torch import Tensor

from rlgc.data.crops import CropSampler
from rlgc.devices import seed_torch
from rlgc.learning.environment import Environment, State
from rlgc.learning.paper.actions import compute_mean_actions, decode_actions
from rlgc.learning.paper.compact import CompactActorCritic
from rlgc.learning.paper.efficientnet import EfficientActorCritic
from rlgc.learning.paper.learner import PaperLearner
from rlgc.learning.paper.repair import REPAIR_PERIOD, RepairedActorCritic
from rlgc.tensors import compute_logits

LEARNER = PaperLearner(batch=10)
EPISODE_COUNT = 20
REFERENCE_BATCH_COUNT = 10
TILE_LOGIT_STD = 0.8
"""The gradients are measured at a random tile, since the uniform policy is close to a stationary point."""


def iterate_states(environment: Environment, batch_count: int, seed: int) -> Iterator[State]:
    sampler, rng = CropSampler(load_classical_training_data(), CROP_SIZE), np.random.default_rng(seed)
    for index in range(batch_count):
        yield environment.reset(*sampler.sample_batch(LEARNER.batch, index, rng))


def compute_reference_gradient(network: RepairedActorCritic, environment: Environment) -> Tensor:
    """Return the gradient of a soft recall for the tile, by backpropagation through the detector."""
    gradient = torch.zeros_like(network.tile)
    for index, state in enumerate(iterate_states(environment, REFERENCE_BATCH_COUNT, seed=1)):
        logits, _ = network(state)
        step_count = 1 + index % LEARNER.steps
        images = state.image + step_count * compute_mean_actions(logits.softmax(1))
        maps = environment.detector.forward(images, "gradients").maps
        soft_true_positives = ((compute_logits(maps) / 2).sigmoid() * state.mask).sum()
        gradient += torch.autograd.grad(soft_true_positives, network.tile)[0]
    return gradient


def measure_gradient_similarities() -> list[list[str]]:
    """Return the cosine similarity of each estimate with the reference. Both discounts use the same rollouts."""
    detector = load_detector(DETECTOR)
    environment = Environment(detector, LEARNER.steps, detector.device)
    with seed_torch(0):
        network = RepairedActorCritic(CompactActorCritic(), REPAIR_PERIOD)
        network.tile.data.normal_(std=TILE_LOGIT_STD / network.TILE_GAIN)
    reference = compute_reference_gradient(network.to(detector.device), environment)

    rows = []
    for sampling, period in (("Independent", 0), ("Shared", REPAIR_PERIOD)):
        learner, generator = replace(LEARNER, sampling_period=period), torch.Generator().manual_seed(0)
        gradients = {discount: torch.zeros_like(reference) for discount in (LEARNER.discount, 0)}
        for state in iterate_states(environment, EPISODE_COUNT, seed=0):
            rollout = learner.collect_rollout(network, environment, state, generator)
            for discount, gradient in gradients.items():
                loss = replace(learner, discount=discount).compute_loss(rollout)
                gradient += torch.autograd.grad(loss, network.tile, retain_graph=True)[0]
        similarities = (F.cosine_similarity(value.flatten(), reference.flatten(), 0) for value in gradients.values())
        rows.append([sampling, *(f"{similarity:.2f}" for similarity in similarities)])
    return rows


def compute_periodic_fraction(perturbations: Tensor) -> float:
    """Return the fraction of the energy that one tile, the same for all images, explains."""
    cells = F.unfold(perturbations, REPAIR_PERIOD, stride=REPAIR_PERIOD)
    return float(cells.mean((0, 2)).square().mean() / cells.square().mean())


@torch.no_grad()
def measure_initializations() -> list[list[str]]:
    """Roll out the paper's untrained networks, with the last layer at zero and at PyTorch's default."""
    detector = load_detector(DETECTOR)
    environment = Environment(detector, LEARNER.steps, detector.device)
    states = list(iterate_states(environment, batch_count=3, seed=0))
    rows = []
    for initialization in ("Zero", "Random"):
        with seed_torch(0):
            network = EfficientActorCritic(ENCODER, pretrained=True).train()
            if initialization == "Random":
                network.actor.last.reset_parameters()
        network.to(detector.device)
        generator = torch.Generator().manual_seed(0)
        rollouts = [LEARNER.collect_rollout(network, environment, state, generator) for state in states]
        actions = [torch.stack([decode_actions(step.action_indices) for step in rollout]) for rollout in rollouts]
        periodic_fraction = compute_periodic_fraction(torch.cat(actions, 1).sum(0))
        recall = torch.cat([rollout[-1].recalls for rollout in rollouts]).mean()
        rows.append([initialization, f"{periodic_fraction:.1%}", f"{recall:.2f}"])
    return rows


def print_diagnosis() -> None:
    query_count = EPISODE_COUNT * LEARNER.max_episode_images
    print_table(
        f"Cosine similarity of the policy gradient with the backpropagated one, after {query_count} queries",
        ["Sampling", f"Discount {LEARNER.discount}", "Discount 0"],
        load_or_compute("paper-gradients", measure_gradient_similarities),
    )
    print_table(
        "The paper's untrained networks",
        ["Last layer", "Periodic fraction of the perturbation", "Recall after an episode"],
        load_or_compute("paper-initializations", measure_initializations),
    )
