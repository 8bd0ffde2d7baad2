"""The loss of hardening, against hand-computed values."""

import math

import pytest
import torch

from rlgc.training.class_balance import DICE_SMOOTHING, ClassBalance


def test_per_crop_loss_is_weighted_cross_entropy_plus_mean_tversky_loss():
    forged_counts, pixel_count, forged_probability, authentic_probability = (40, 600), 1024, 0.8, 0.1
    masks = torch.stack([torch.arange(pixel_count) < count for count in forged_counts]).view(2, 1, 32, 32).float()
    probabilities = torch.where(masks > 0, forged_probability, authentic_probability)

    expected_losses = []
    for forged_count in forged_counts:
        authentic_count = pixel_count - forged_count
        true_positives = forged_probability * forged_count
        errors = forged_count - true_positives + 3 * authentic_probability * authentic_count
        tversky_index = 2 * true_positives / (2 * true_positives + errors + DICE_SMOOTHING)
        log_likelihood = forged_count * math.log(forged_probability)
        log_likelihood += 3 * authentic_count * math.log(1 - authentic_probability)
        expected_losses.append(-log_likelihood / pixel_count + 0.5 * (1 - tversky_index))

    loss = ClassBalance(untouched_weight=3, dice_weight=0.5).compute_loss(probabilities, masks, per_crop_dice=True)
    assert float(loss) == pytest.approx(sum(expected_losses) / 2, rel=1e-5)
