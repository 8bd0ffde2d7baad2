"""The zoo's architectures on pretrained backbones. Module attributes are state_dict keys."""

from itertools import pairwise
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from zoo_networks import Decoder, Srm

import rlgc
from rlgc.detectors.models.hpfcn import build_conv_block
from rlgc.devices import use_full_precision

IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TRAINING_IMAGE_SIZE = 256


def normalize_for_imagenet(images: Tensor) -> Tensor:
    return (images - IMAGENET_MEAN.to(images)) / IMAGENET_STD.to(images)


class ConcatenatingDecoder(nn.Module):
    """Projects every level, concatenates them at the finest resolution and mixes them pointwise, as in SegFormer."""

    def __init__(self, channels: tuple[int, ...], width: int = 32) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.head = nn.Sequential(
            nn.Conv2d(width * len(channels), 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 1, 1)
        )

    def forward(self, features: list[Tensor], size: torch.Size) -> Tensor:
        levels = (projection(level) for projection, level in zip(self.projections, features, strict=True))
        merged = torch.cat([F.interpolate(level, features[0].shape[2:], mode="bilinear") for level in levels], 1)
        return F.interpolate(self.head(merged).float(), size, mode="bilinear").sigmoid()


class UNetDecoder(nn.Module):
    """Upsamples level by level, and concatenates each skip connection."""

    WIDTHS = (96, 64, 48, 32)

    def __init__(self, channels: tuple[int, ...]) -> None:
        super().__init__()
        self.bottleneck = nn.Conv2d(channels[-1], self.WIDTHS[0], 1)
        self.blocks = nn.ModuleList(
            build_conv_block(deeper_width + skip_width, width)
            for (deeper_width, width), skip_width in zip(pairwise(self.WIDTHS), channels[-2::-1], strict=True)
        )
        self.head = nn.Conv2d(self.WIDTHS[-1], 1, 3, padding=1)

    def forward(self, features: list[Tensor], size: torch.Size) -> Tensor:
        hidden = self.bottleneck(features[-1])
        for block, skip in zip(self.blocks, features[-2::-1], strict=True):
            hidden = block(torch.cat([F.interpolate(hidden, skip.shape[2:]), skip], 1))
        return F.interpolate(self.head(hidden).float(), size, mode="bilinear").sigmoid()


class BackboneNet(nn.Module):
    """An ImageNet backbone on the RGB image, with a decoder."""

    def __init__(self, timm_name: str, decoder_type: Any = Decoder) -> None:
        super().__init__()
        self.backbone: Any = timm.create_model(timm_name, True, features_only=True, out_indices=(1, 2, 3, 4))
        self.decoder = decoder_type(tuple(self.backbone.feature_info.channels()))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        return self.backbone(normalize_for_imagenet(images).contiguous(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(self.extract_features(images), images.shape[2:])


class TwoStreamNet(BackboneNet):
    """Adds a noise stream on SRM residuals to the backbone's finest level, as RGB-N and MVSS-Net have one."""

    def __init__(self, timm_name: str, decoder_type: Any) -> None:
        super().__init__(timm_name, decoder_type)
        self.filters = Srm()
        width = self.backbone.feature_info.channels()[0]
        self.noise_stream = nn.Sequential(build_conv_block(Srm.channels, 16, 2), build_conv_block(16, width, 2))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        with use_full_precision(images.device):
            residuals = self.filters((255 * images).contiguous(memory_format=torch.channels_last))
        finest, *deeper = super().extract_features(images)
        return [finest + self.noise_stream(residuals), *deeper]


class ScoredNet(BackboneNet):
    """Resizes every image to `input_size`. A classifier on the backbone's features gives an image-level score."""

    def __init__(self, timm_name: str, input_size: int, decoder_type: Any = Decoder) -> None:
        super().__init__(timm_name, decoder_type)
        self.input_size = input_size
        channel_count = self.backbone.feature_info.channels()[2]
        self.classifier = nn.Sequential(nn.Conv2d(channel_count, 64, 1), nn.ReLU(), nn.Conv2d(64, 1, 1))

    def extract_features(self, images: Tensor) -> list[Tensor]:
        crop_size = [length * self.input_size // TRAINING_IMAGE_SIZE for length in images.shape[2:]]
        size = crop_size if self.training else self.input_size
        return super().extract_features(F.interpolate(images, size, mode="bilinear"))

    def classify_features(self, features: Tensor) -> Tensor:
        return self.classifier(features).flatten(1).logsumexp(1)

    def forward(self, images: Tensor) -> Any:
        features = self.extract_features(images)
        maps = self.decoder(features, images.shape[2:])
        if self.training:
            return maps
        scores = self.classify_features(features[2]).sigmoid()
        return rlgc.Prediction(maps, scores)  # type: ignore[arg-type]


class Dino(nn.Module):
    """A frozen DINOv2-S on the image resized to 224×224, and a decoder on four of its layers."""

    INPUT_SIZE, PATCH_SIZE, LAYERS = 224, 14, (1, 3, 6, 12)

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.backbone = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
        self.head = nn.Sequential(
            nn.Conv2d(384 * len(self.LAYERS), 96, 1),
            nn.GELU(),
            build_conv_block(96, 96),
            nn.Conv2d(96, 16, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def extract_features(self, images: Tensor) -> Tensor:
        resized = F.interpolate(images, self.INPUT_SIZE, mode="bilinear")
        states = self.backbone(normalize_for_imagenet(resized), output_hidden_states=True).hidden_states
        tokens = torch.cat([F.layer_norm(states[layer][:, 1:], [384]) for layer in self.LAYERS], 2)
        return tokens.unflatten(1, (self.INPUT_SIZE // self.PATCH_SIZE, -1)).permute(0, 3, 1, 2)

    def decode_features(self, features: Tensor, size: torch.Size) -> Tensor:
        return F.interpolate(self.head(features).float(), size, mode="bilinear").sigmoid()

    def forward(self, images: Tensor) -> Tensor:
        return self.decode_features(self.extract_features(images), images.shape[2:])
