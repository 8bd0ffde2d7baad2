"""A pretrained backbone with a light decoder, which learns to predict another detector's output."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.detector import Detector
from rlgc.detectors.loading import load_detector
from rlgc.detectors.prediction import Prediction
from rlgc.storage.summary import Capabilities
from rlgc.surrogate.backbones import Backbone
from rlgc.tensors import to_channels_last

DECODER_WIDTH = 48
DECODER_LEARNING_RATE = 3e-3
SUBSTITUTE_LEARNING_RATE = 1e-3
LOGIT_SCALE = 4
MAX_DECODER_STRIDE = 8
MIN_CROP_SIZE = 256


def resize_inputs(images: Tensor, input_size: int | None) -> Tensor:
    return F.interpolate(images, input_size, mode="bilinear") if input_size else images


def pool_logits(logits: Tensor) -> Tensor:
    """Return a soft maximum over each image's `logits`."""
    flat_logits = logits.flatten(1)
    return (flat_logits.softmax(1) * flat_logits).sum(1)


class FastConv(nn.Conv2d):
    """A convolution that learns `gain` times as fast as its optimizer's learning rate."""

    def __init__(
        self, in_channels: int, out_channels: int, size: int, gain: float, groups: int = 1, zero: bool = False
    ) -> None:
        super().__init__(in_channels, out_channels, size, padding=size // 2, groups=groups)
        self.gain = gain
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.mul_(0 if zero else 1 / gain)

    def forward(self, features: Tensor) -> Tensor:
        assert self.bias is not None
        return F.conv2d(features, self.gain * self.weight, self.gain * self.bias, 1, self.padding, 1, self.groups)


class SurrogateNetwork(nn.Module):
    """Sums the backbone's levels from deep to shallow. With `input_size`, every image is first resized to it."""

    def __init__(self, backbone: Backbone, input_size: int | None, has_score: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.input_size = input_size
        channel_counts = backbone.channel_counts
        build_conv = partial(FastConv, gain=DECODER_LEARNING_RATE / backbone.learning_rate)
        self.norms = nn.ModuleList(nn.BatchNorm2d(count, momentum=None, affine=False) for count in channel_counts)
        self.laterals = nn.ModuleList(build_conv(count, DECODER_WIDTH, 1) for count in channel_counts)
        self.spatial_mixer = build_conv(DECODER_WIDTH, DECODER_WIDTH, 3, groups=DECODER_WIDTH)
        self.map_head = nn.Sequential(
            nn.GroupNorm(4, DECODER_WIDTH), nn.GELU(), build_conv(DECODER_WIDTH, 1, 3, zero=True)
        )
        self.score_head = None
        if has_score:  # It has laterals of its own, since a score may depend on other features than the map.
            self.score_head = nn.Sequential(
                build_conv(sum(channel_counts), DECODER_WIDTH, 1), nn.GELU(), build_conv(DECODER_WIDTH, 1, 1, zero=True)
            )
        to_channels_last(self).eval()

    @torch.no_grad()
    def calibrate_norms(self, images: Tensor) -> None:
        """Fix the mean and variance that standardize each feature, from `images` in [0, 1]."""
        self.norms.train()
        self._extract_features(resize_inputs(images, self.input_size))
        self.norms.eval()

    def _extract_features(self, inputs: Tensor) -> list[Tensor]:
        return [norm(features) for norm, features in zip(self.norms, self.backbone(inputs), strict=True)]

    def _predict_score_logits(self, levels: list[Tensor]) -> Tensor:
        assert self.score_head
        pooled = torch.cat([F.interpolate(features, levels[-1].shape[2:], mode="area") for features in levels], 1)
        return pool_logits(LOGIT_SCALE * self.score_head(pooled))

    def forward(self, images: Tensor) -> Prediction:
        inputs = resize_inputs(images, self.input_size)
        levels = self._extract_features(inputs)
        *shallower, hidden = (lateral(features) for lateral, features in zip(self.laterals, levels, strict=True))
        for features in reversed(shallower):
            hidden = features + F.interpolate(hidden, features.shape[2:], mode="bilinear")

        padded_size = self.backbone.pad_to_stride(inputs).shape[2:]
        if MAX_DECODER_STRIDE * hidden.shape[2] < padded_size[0]:
            hidden = F.interpolate(hidden, scale_factor=2.0, mode="bilinear")
        logits = LOGIT_SCALE * self.map_head(hidden + self.spatial_mixer(hidden))
        logits = F.interpolate(logits, padded_size, mode="bilinear")[..., : inputs.shape[2], : inputs.shape[3]]
        maps = (F.interpolate(logits, images.shape[2:], mode="bilinear") if self.input_size else logits).sigmoid()
        return Prediction(maps, self._predict_score_logits(levels).sigmoid() if self.score_head else None)  # type: ignore[arg-type]


def has_backbone(surrogate: Detector) -> bool:
    return isinstance(surrogate.network, SurrogateNetwork)


def get_learning_rate(surrogate: Detector) -> float:
    network = surrogate.network
    return network.backbone.learning_rate if isinstance(network, SurrogateNetwork) else SUBSTITUTE_LEARNING_RATE


def wrap_as_detector(network: SurrogateNetwork, device: torch.device) -> Detector:
    """Return `network` with the interface of a detector. Its capabilities are known without sanity checks."""
    surrogate = load_detector(network, device=str(device))
    surrogate.capabilities = Capabilities(
        gradients="usable",
        crop=None if network.input_size else MIN_CROP_SIZE,
        any_size=True,
        batches=True,
        score=network.score_head is not None,
    )
    return surrogate
