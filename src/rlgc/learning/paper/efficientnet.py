"""The paper's networks: one EfficientNet encoder, and a U-Net decoder each for the actor and the critic."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.models.hpfcn import build_conv_block
from rlgc.devices import use_reduced_precision
from rlgc.errors import RlgcError
from rlgc.learning.environment import State
from rlgc.learning.paper.actions import ACTION_COUNT

PAPER_ENCODER = "efficientnet_b1.ft_in1k"
DECODER_WIDTHS = (512, 256, 128, 64, 32)
ENCODER_STRIDE = 32


class Decoder(nn.Module):
    def __init__(self, encoder_channels: list[int], output_channels: int) -> None:
        """`encoder_channels` lists the channel count of each encoder feature map, deepest first."""
        super().__init__()
        widths = (encoder_channels[0], *DECODER_WIDTHS)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(before, after, 2, 2) for before, after in pairwise(widths))
        self.blocks = nn.ModuleList(
            nn.Sequential(build_conv_block(width + skip, width), build_conv_block(width, width))
            for width, skip in zip(DECODER_WIDTHS, encoder_channels[1:], strict=True)
        )
        self.last = nn.Conv2d(DECODER_WIDTHS[-1], output_channels, 1)
        # With random initial weights the critic's values are near ±35, and their error dominates the rewards.
        for parameter in self.last.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: list[Tensor]) -> Tensor:
        hidden = features[0]
        for up, block, skip in zip(self.ups, self.blocks, features[1:], strict=True):
            hidden = block(torch.cat([up(hidden), skip], 1))
        result: Tensor = self.last(hidden)
        return result.float()


class EfficientActorCritic(nn.Module):
    def __init__(self, encoder: str = PAPER_ENCODER, pretrained: bool = False) -> None:
        import timm  # It takes seconds to import, and most audits do not need it.

        super().__init__()
        if encoder.split(".")[0] not in timm.list_models("*efficientnet*"):
            raise RlgcError(f"--encoder {encoder} is not one of timm's EfficientNets, such as {PAPER_ENCODER}.")
        try:
            self.encoder: Any = timm.create_model(encoder, pretrained=pretrained, num_classes=0)
        except Exception as error:
            raise RlgcError(
                f"Could not load the ImageNet weights of {encoder} from Hugging Face ({str(error)[:200]}). "
                "Pass another --encoder, such as efficientnet_b1.ra4_e3600_r240_in1k, or --no-pretrained."
            ) from error
        self.eval()
        with torch.no_grad():
            features = self._extract_features(torch.zeros(1, 3, ENCODER_STRIDE, ENCODER_STRIDE))
        encoder_channels = [feature.shape[1] for feature in features]
        self.actor = Decoder(encoder_channels, ACTION_COUNT)
        self.critic = Decoder(encoder_channels, 3)

    def _extract_features(self, image: Tensor) -> list[Tensor]:
        """Return the deepest feature map, then the first map of each higher resolution, and last `image` itself."""
        hidden = self.encoder.bn1(self.encoder.conv_stem(image))
        features_by_height = {image.shape[2]: image, hidden.shape[2]: hidden}
        for stage in self.encoder.blocks:
            hidden = stage(hidden)
            features_by_height.setdefault(hidden.shape[2], hidden)
        features_by_height[hidden.shape[2]] = self.encoder.bn2(self.encoder.conv_head(hidden))
        return list(features_by_height.values())[::-1]

    def forward(self, state: State) -> tuple[Tensor, Tensor]:
        """Return 27 action logits and 3 values for each pixel. In evaluation mode the values are empty."""
        height, width = state.image.shape[2:]
        image = F.pad(
            state.image / 127.5 - 1, (0, -width % ENCODER_STRIDE, 0, -height % ENCODER_STRIDE), mode="replicate"
        )
        features = self._extract_features(image.contiguous(memory_format=torch.channels_last))
        if not self.training:
            return self.actor(features)[..., :height, :width], image.new_empty(0)
        with use_reduced_precision(image.device, on_cpu=True):  # The decoders dominate the run time.
            logits, values = self.actor(features), self.critic(features)
        return logits[..., :height, :width], 100 * values.tanh()[..., :height, :width]
