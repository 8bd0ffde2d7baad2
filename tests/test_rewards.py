"""The rewards, losses and exploration noise of both learners, against values computed independently."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rlgc.learning.environment import State, apply_actions
from rlgc.learning.paired.exploration import Exploration
from rlgc.learning.paired.reward import Reward
from rlgc.learning.paper import rewards
from rlgc.learning.paper.actions import (
    compute_mean_actions,
    decode_actions,
    sample_action_indices,
    sample_periodic_action_indices,
)
from rlgc.learning.paper.diagnostics import compute_signal_to_noise_ratio
from rlgc.learning.paper.learner import PaperLearner, RolloutStep


def make_row(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


def make_state(prediction=(0, 0, 0), perturbation=(0, 0, 0), original=(100, 100, 100)):
    image = make_row(*original) + make_row(*perturbation)
    return State(make_row(*original), image, make_row(1, 1, 0), make_row(*prediction))


def test_attack_reward_is_normalized_error_increase():
    # The squared errors go from (.01, .16, .04) to (.04, .36, .01): increase (.03, .2, −.03), mean .2/3, range .23.
    state, next_state = make_state((0.9, 0.6, 0.2)), make_state((0.8, 0.4, 0.1))
    reward = rewards.compute_attack_reward(state, next_state, PaperLearner().flip_bonus)
    expected = [(0.03 - 0.2 / 3) / 0.23, 100 * (0.2 - 0.2 / 3) / 0.23, (-0.03 - 0.2 / 3) / 0.23]
    assert reward.flatten().tolist() == pytest.approx(expected, rel=1e-4)


def test_attack_reward_is_zero_for_unchanged_prediction():
    state = make_state((0.9, 0.6, 0.2))
    assert rewards.compute_attack_reward(state, state, 100).flatten().tolist() == [0, 0, 0]


def test_visual_reward_is_decrease_in_squared_perturbation():
    reward = rewards.compute_visual_reward(make_state(perturbation=(0, 2, -1)), make_state(perturbation=(1, 1, -2)))
    assert reward.flatten().tolist() == [-1, 3, -3]


def test_paired_reward_combines_detection_loss_and_distortion():
    reward = Reward()(make_state((0.5, 0.5, 0.9), perturbation=(0, 2, 1)), 0.1)
    detection_loss = math.log(1 + math.e**2)
    assert reward.flatten().tolist() == pytest.approx([-detection_loss, -detection_loss - 0.4, -0.1])


def test_detection_loss_matches_softplus_of_logits():
    prediction = make_row(0, 1e-4, 0.3, 0.999, 1)
    state = State(prediction, prediction, torch.ones_like(prediction), prediction)
    expected = F.softplus(prediction.logit(1e-6) + 2)
    torch.testing.assert_close(Reward().compute_detection_loss(state), expected)


def test_returns_are_discounted_sums():
    returns = rewards.compute_discounted_returns([make_row(1), make_row(2), make_row(4)], 0.5)
    assert [float(value) for value in returns] == [3, 4, 4]


def test_apply_actions_enforces_epsilon_and_8_bit_range():
    state = make_state(perturbation=(0, 2, 0), original=(255, 100, 0))
    assert apply_actions(state, make_row(1, 1, -1), epsilon=2).flatten().tolist() == [255, 102, 0]


def test_paper_loss_and_gradients_match_closed_form():
    logits = torch.zeros(1, 27, 1, 1, requires_grad=True)
    first_values, second_values = torch.ones(1, 3, 1, 1, requires_grad=True), torch.zeros(1, 3, 1, 1)
    action, reward = torch.zeros(1, 1, 1, 1, dtype=torch.long), torch.ones(1, 3, 1, 1)
    recalls = torch.ones(1)
    loss = PaperLearner().compute_loss(
        [
            RolloutStep(logits, first_values, action, reward, 0 * reward, recalls),
            RolloutStep(logits, second_values, action + 1, 7 * reward, -2 * reward, recalls),
        ]
    )
    # The returns are 1 + 0.8·5 = 5 and 5, the advantages 4 and 5, and the entropy ln 27 at both steps.
    assert loss.item() == pytest.approx((4 + 5 - 2 * 0.01) * math.log(27) + (16 + 25) / 4)
    loss.backward()
    assert first_values.grad.sum().item() == pytest.approx(-4 / 2)
    assert logits.grad.flatten()[:3].tolist() == pytest.approx([9 / 27 - 4, 9 / 27 - 5, 9 / 27], abs=1e-5)


def test_action_indices_cover_all_joint_actions():
    actions = decode_actions(torch.arange(27).view(27, 1, 1, 1)).flatten(1).tolist()
    assert sorted(actions) == [[r, g, b] for r in (-1, 0, 1) for g in (-1, 0, 1) for b in (-1, 0, 1)]


def test_sampled_actions_follow_softmax():
    probabilities = torch.linspace(0, 1, 27) / 13.5
    logits = probabilities.log().view(1, 27, 1, 1).expand(1, 27, 200, 200)
    indices = sample_action_indices(logits, torch.Generator().manual_seed(0))
    assert torch.allclose(indices.flatten().bincount() / 200**2, probabilities, atol=0.005)


def test_periodic_sampling_keeps_each_distribution_and_repeats_within_an_image():
    probabilities = torch.linspace(0, 1, 27) / 13.5
    logits = probabilities.log().view(1, 27, 1, 1).expand(2000, 27, 9, 10)
    indices = sample_periodic_action_indices(logits, torch.Generator().manual_seed(0), period=4)
    assert torch.equal(indices[..., 4:, 4:], indices[..., :-4, :-4])
    assert torch.allclose(indices[..., :4, :4].flatten().bincount() / 32_000, probabilities, atol=0.005)
    collision_rate = pytest.approx(float(probabilities.square().sum()), abs=0.005)
    assert float((indices[1:] == indices[:-1]).float().mean()) == collision_rate
    assert float((indices[..., 1:] == indices[..., :-1]).float().mean()) == collision_rate


def test_mean_action_weights_the_joint_actions():
    probabilities = torch.zeros(1, 27, 1, 1)
    probabilities[0, 0], probabilities[0, 19] = 0.25, 0.75  # The actions (−1, −1, −1) and (+1, −1, 0).
    assert compute_mean_actions(probabilities).flatten().tolist() == [0.5, -1, -0.25]


@pytest.mark.parametrize("mean", [0, 0.5, 1])
def test_signal_to_noise_ratio_is_unbiased_for_few_samples(mean):
    gradients = mean + 2 * torch.randn(8, 50_000, generator=torch.Generator().manual_seed(0))
    assert float(compute_signal_to_noise_ratio(gradients)) == pytest.approx(mean**2 / 4, abs=0.02)


def test_pattern_noise_is_periodic_within_blocks_and_independent_between_them():
    exploration = Exploration(pixel=0, pattern=1, grey_share=0)
    (noise,) = exploration.sample_noise([], torch.ones(60, 1, 40, 64), 1, torch.Generator().manual_seed(0))
    blocks = noise[..., :32, :32]
    periods = [
        next(period for period in (1, 2, 4, 8, 32) if torch.equal(block, block.roll((period, period), (1, 2))))
        for block in blocks
    ]
    assert set(periods) == {2, 4, 8}
    assert float(noise.std()) == pytest.approx(1, abs=0.05)
    assert abs(float((blocks * noise[..., :32, 32:]).mean())) < 0.05


@pytest.mark.parametrize("cell_size", [1, 2])
def test_feature_noise_is_linear_in_features_of_its_own_block(cell_size):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(2, 4, 40 // cell_size, 48 // cell_size, generator=generator)
    samples = Exploration(pixel=0, pattern=0).sample_noise([features], torch.ones(2, 1, 40, 48), 2, generator)

    def compute_residual(noise, image_index):
        """Return the relative error of the best affine map from the features to the noise of one block."""
        block_features = features[image_index, :, 16 // cell_size : 32 // cell_size, 32 // cell_size :]
        inputs = np.c_[block_features.flatten(1).T.numpy(), np.ones(block_features[0].numel())]
        outputs = F.pixel_unshuffle(noise[:, 16:32, 32:], cell_size).flatten(1).T.numpy()
        return np.linalg.lstsq(inputs, outputs)[1].sum() / np.square(outputs).sum()

    for sample in samples:
        assert [compute_residual(sample[1], index) < 1e-6 for index in (0, 1)] == [False, True]
    assert not torch.allclose(*samples)


def test_feature_noise_is_whitened():
    generator = torch.Generator().manual_seed(0)
    sources = torch.randn(40, 2, 64, 64, generator=generator)
    features = torch.stack([30 * sources[:, 0] + sources[:, 1], 30 * sources[:, 0] - sources[:, 1]], 1)
    exploration = Exploration(pixel=0, pattern=0, ridge=0)
    (noise,) = exploration.sample_noise([features], torch.ones(40, 1, 64, 64), 1, generator)
    strong, weak = (F.avg_pool2d(noise * source[:, None], 16).square().mean() for source in sources.unbind(1))
    assert float(weak / strong) == pytest.approx(1, abs=0.2)
