"""One step of a policy's agents on a batch, in tiles that cover the acting agents and little else."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlgc.attacks.base import AttackBatch
from rlgc.data.sample import Box, Mask, compute_bounding_box
from rlgc.data.tiles import Tile, iterate_tiles
from rlgc.detectors.prediction import Predictions
from rlgc.learning.environment import State, apply_actions
from rlgc.learning.paired.network import TEXTURE_SIZE
from rlgc.storage.headers import PolicyGoal
from rlgc.tensors import recenter_threshold

TILE_SIZE = 512
CPU_BATCH_PIXELS = 2**16
ACCELERATOR_BATCH_PIXELS = 2**22

type Act = Callable[[State, int], Tensor]
"""From a state and a sub-policy's index to the agents' actions."""


def _offset_box(box: Box, origin: Box) -> Box:
    rows, columns = (
        slice(span.start + offset.start, span.stop + offset.start) for span, offset in zip(box, origin, strict=True)
    )
    return rows, columns


def cover_region(region: Mask, margin: int) -> list[Tile]:
    """Return tiles that cover `region` with `margin` pixels of context, aligned to the policy's textures."""
    if not region.any():
        return []
    bounds = compute_bounding_box(region, margin, TEXTURE_SIZE)
    height, width = region[bounds].shape
    tiles = (
        Tile(_offset_box(tile.box, bounds), _offset_box(tile.core, bounds), tile.core_in_box)
        for tile in iterate_tiles(height, width, TILE_SIZE, margin)
    )
    return [tile for tile in tiles if region[tile.core].any()]


def _group_tiles(regions: Tensor, sub_policy_indices: Sequence[int], margin: int) -> dict[tuple[int, Tile], list[int]]:
    """Return the rows that share each sub-policy and tile.

    On a CPU each image gets its own tight tiles. On an accelerator all get the same ones, and share the calls.
    """
    if regions.device.type == "cpu":
        tiles_by_row = [cover_region(region, margin) for region in regions[:, 0].numpy()]
    else:
        tiles_by_row = [cover_region(regions.any(0)[0].cpu().numpy(), margin)] * len(regions)
    groups = defaultdict(list)
    for row, (sub_policy_index, tiles) in enumerate(zip(sub_policy_indices, tiles_by_row, strict=True)):
        for tile in tiles:
            groups[sub_policy_index, tile].append(row)
    return groups


def step_agents(
    act: Act,
    batch: AttackBatch,
    images: Tensor,
    predictions: Predictions,
    sub_policy_indices: Sequence[int],
    goal: PolicyGoal,
    margin: int,
) -> Tensor:
    """Return `images` after one action of every agent that pursues `goal` on `batch.masks`."""
    scores = predictions.scores
    if scores is not None:
        scores = recenter_threshold(scores, batch.criterion.score_threshold).view(-1, 1, 1, 1)
    regions = batch.masks if goal == "hide" else ~batch.masks
    batch_pixels = CPU_BATCH_PIXELS if images.device.type == "cpu" else ACCELERATOR_BATCH_PIXELS
    next_images = images.clone()
    for (sub_policy_index, tile), group in _group_tiles(regions, sub_policy_indices, margin).items():
        crops = [tensor[..., *tile.box] for tensor in (batch.images, images, batch.masks, predictions.maps)]
        batch_size = max(1, batch_pixels // crops[0][0, 0].numel())
        for rows in torch.tensor(group, device=images.device).split(batch_size):
            originals, current_images, masks, maps = (crop[rows].float() for crop in crops)
            state = State(originals, current_images, masks, maps, None if scores is None else scores[rows])
            state = state.orient_for_goal(goal)
            stepped = apply_actions(state, act(state, sub_policy_index), batch.epsilon)
            next_images[rows, :, *tile.core] = stepped[..., *tile.core_in_box].to(images.dtype)
    return next_images
