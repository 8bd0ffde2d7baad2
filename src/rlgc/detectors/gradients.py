"""Gradients of a loss with respect to a detector's input."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlgc.data.sample import Pixels
from rlgc.detectors.detector import CallPurpose, Detector, stack_images, wrap_detector_errors
from rlgc.detectors.prediction import Prediction, Predictions
from rlgc.tensors import recenter_threshold

TILE_SIZE = 1024
"""The backward pass over a larger image runs tile by tile, if the detector predicts crops consistently."""


class Logits(NamedTuple):
    """The logits of N×1×H×W maps and of N scores. Both are 0 at their thresholds."""

    maps: Tensor
    scores: Tensor | None

    def select(self, rows: slice) -> Logits:
        return Logits(self.maps[rows], None if self.scores is None else self.scores[rows])


type Loss = Callable[[Tensor, Tensor | None], Tensor]
"""From one image's H×W map logits and its score logit to the value that is minimized."""


class GradientResponse(NamedTuple):
    prediction: Prediction
    gradient: Tensor
    """H×W×3, on the detector's device. Only its direction is meaningful."""


def compute_unclamped_logits(probabilities: Tensor) -> Tensor:
    # Clamping would zero the gradient at confident predictions, where it is needed most.
    return (probabilities + 1e-12).log() - (1 - probabilities + 1e-7).log()


def convert_to_logits(predictions: Predictions, score_threshold: float) -> Logits:
    maps, scores = predictions
    score_logits = None if scores is None else compute_unclamped_logits(recenter_threshold(scores, score_threshold))
    return Logits(compute_unclamped_logits(maps), score_logits)


def get_gradient_tile_size(detector: Detector) -> int | None:
    return TILE_SIZE if detector.capabilities.crop and not detector.capabilities.score else None


def apply_single_image_loss(loss: Loss, logits: Logits) -> Tensor:
    return loss(logits.maps[0, 0], None if logits.scores is None else logits.scores[0])


def backpropagate_loss(
    inputs: Tensor, predictions: Predictions, loss: Callable[[Logits], Tensor], score_threshold: float
) -> Tensor:
    """Return the gradient of the summed `loss` with respect to `inputs`, up to a positive factor for each image."""
    logits = convert_to_logits(predictions, score_threshold)
    total_loss = loss(logits).sum()
    outputs = [output for output in logits if output is not None and output.requires_grad]
    with wrap_detector_errors():
        output_gradients = torch.autograd.grad(total_loss, outputs, materialize_grads=True)
        # With each image's largest entry scaled to 1, the gradient does not underflow in half precision.
        flat_gradients = [gradient.reshape(len(inputs), -1) for gradient in output_gradients]
        scales = torch.stack([flat.abs().amax(1) for flat in flat_gradients]).amax(0).clamp_min(1e-30)
        scaled_gradients = [
            (flat / scales[:, None]).view_as(output) for flat, output in zip(flat_gradients, outputs, strict=True)
        ]
        (gradients,) = torch.autograd.grad(outputs, inputs, scaled_gradients)
    return gradients.nan_to_num_(0, 0, 0)


def compute_gradient(
    detector: Detector, image: Pixels, loss: Loss, purpose: CallPurpose = "gradients"
) -> GradientResponse:
    """Return the prediction for one `image`, and the gradient of `loss` there."""
    inputs = stack_images([image], detector.device).float().requires_grad_()
    predictions = detector.call_model(inputs, [purpose], get_gradient_tile_size(detector))
    gradients = backpropagate_loss(
        inputs, predictions, lambda logits: apply_single_image_loss(loss, logits), detector.io_config.score_threshold
    )
    return GradientResponse(predictions.to_list()[0], gradients[0].permute(1, 2, 0))
