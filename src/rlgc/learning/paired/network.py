"""The network of a paired policy."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.learning.compact import PeriodicPattern, Trunk, compute_residuals, concatenate_features, upsample_cells
from rlgc.learning.environment import State
from rlgc.storage.headers import PolicyConfig
from rlgc.tensors import apply_box_blur, compress_range, repeat_tile

TEXTURE_SIZE = 32


class Textures(nn.Module):
    """Learned grayscale tiles, from fine to coarse. They supply detail where a smooth inpainting has none."""

    GAIN = 20
    """Multiplies the effective learning rate of the tiles."""

    def __init__(self, count: int) -> None:
        super().__init__()
        frequencies = torch.fft.fftfreq(TEXTURE_SIZE)
        radial_frequency = frequencies[:, None].hypot(frequencies[None, :])
        peak_frequencies = torch.linspace(0.25, 0.08, count)[:, None, None]
        band_pass = radial_frequency * (-((radial_frequency / peak_frequencies) ** 2) / 2).exp()
        white_noise = torch.randn(count, TEXTURE_SIZE, TEXTURE_SIZE)
        tiles = torch.fft.ifft2(band_pass * torch.fft.fft2(white_noise)).real
        self.tiles = nn.Parameter(tiles / tiles.std((1, 2), keepdim=True) / self.GAIN)

    def forward(self, image: Tensor) -> Tensor:
        return repeat_tile((self.GAIN * self.tiles).tanh(), *image.shape[2:]).expand(len(image), -1, -1, -1)


class Context(nn.Module):
    """Convolutions at one eighth of the resolution, which scale and shift the fine features."""

    def __init__(self, width: int, coarse_width: int) -> None:
        super().__init__()
        self.down = nn.Conv2d(width, coarse_width, 4, 4)
        self.layers = nn.ModuleList(nn.Conv2d(coarse_width, coarse_width, 3, padding=1) for _ in range(2))
        self.up = nn.Conv2d(coarse_width, 2 * width, 1)
        self.join = nn.Conv2d(width, width, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        coarse = self.down(hidden).relu_()
        for layer in self.layers:
            coarse = coarse + layer(coarse).relu_()
        scale_logits, shift = self.up(coarse).chunk(2, 1)
        scale, shift = (
            F.interpolate(values.contiguous(memory_format=torch.channels_last), scale_factor=4.0)
            for values in (2 * scale_logits.sigmoid(), shift)
        )
        modulated = torch.addcmul(shift, hidden, scale).relu_()
        output: Tensor = hidden + self.join(modulated)
        # RMS normalization lets one learning rate suit every sub-policy.
        return output * (output.square().mean(1, keepdim=True) + 1).rsqrt()


class PairedNetwork(nn.Module):
    """Predicts each agent's action mean as the sum of a CNN, a linear filter and a periodic pattern."""

    PATTERN_GAIN = 10
    """Multiplies the effective learning rate of the pattern."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.max_action = config.stride
        self.textures = Textures(config.textures) if config.textures else None
        self.context = Context(config.width, config.context) if config.context else None
        input_channels = 11 + (config.textures + 1 if config.textures else 0)
        self.trunk = Trunk(input_channels, config.width)
        self.head = nn.Conv2d(config.width, 12, 1)
        self.filter = nn.Conv2d(input_channels, 12, 4, 2, 1)
        self.pattern = PeriodicPattern(12)
        for parameter in (*self.head.parameters(), *self.filter.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, state: State) -> tuple[Tensor, list[Tensor]]:
        """Return the action mean, N×3×H×W, and the per-cell and per-pixel feature maps that exploration projects."""
        inputs = [*compute_residuals(state.image), state.perturbation / 2]
        if self.textures:
            luma = apply_box_blur(state.image.mean(1, keepdim=True), 3)
            band_pass = luma - apply_box_blur(luma, 5)
            inputs += [compress_range(4 * band_pass) / 2, self.textures(state.image)]
        features = concatenate_features([*inputs, state.mask, state.observed_prediction])
        hidden = self.trunk(features)
        if self.context:
            hidden = self.context(hidden)
        cells = self.head(hidden) + self.filter(features) + self.PATTERN_GAIN * self.pattern(hidden)
        limit = self.max_action + 0.5
        action_mean = limit * torch.tanh(upsample_cells(cells, state) / limit)
        return action_mean, [hidden.detach(), features[:, :-2].detach()]

    def quantize_actions(self, actions: Tensor, state: State) -> Tensor:
        """Round `actions` to integers of at most `max_action`, and zero them outside the mask."""
        return actions.round().clamp(-self.max_action, self.max_action) * state.mask
