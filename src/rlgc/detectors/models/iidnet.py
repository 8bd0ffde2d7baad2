"""IID-Net (Wu and Zhou, IEEE TCSVT 2022). Attribute names follow the published checkpoint's keys."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.detectors.checkpoint_files import read_checkpoint
from rlgc.devices import use_full_precision
from rlgc.errors import RlgcError
from rlgc.storage.weights import load_state_dict

CELLS = (
    "S P3 I S",
    "S P5 S S",
    "S I P5 S",
    "S P3 S P3",
    "S S P5 S",
    "S S P3 S",
    "S P5 I P5",
    "S I I S",
    "S P5 P5 S",
    "S S P3 I",
)
"""The operations of each cell: S is a separable convolution, P3 and P5 are preactivated ones, I is the identity."""
MAX_NEIGHBORS = 15
MAX_SIMILARITIES_PER_CHUNK = 2**24
"""The similarity matrix is quadratic in the image area, so it is computed in chunks of this many entries."""


class SeparableConv(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, in_channels, 3, stride, dilation, dilation, groups=in_channels, bias=False)
        self.bn = nn.BatchNorm2d(in_channels)
        self.pointwise = nn.Conv2d(in_channels, out_channels, 1, bias=False)


class PreactivatedConv(nn.Sequential):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.op = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=width, bias=False),
            nn.Conv2d(width, width, 1, bias=False),
            nn.BatchNorm2d(width, affine=False),
        )


class Cell(nn.Module):
    """A residual cell of four stages. `number` counts from 1, as in the checkpoint's keys."""

    def __init__(self, number: int) -> None:
        super().__init__()
        in_channels, out_channels = {1: (64, 128), 2: (128, 256)}.get(number, (256, 256))
        downsamples = in_channels != out_channels
        self.skip = nn.Conv2d(in_channels, out_channels, 1, 2, bias=False) if downsamples else nn.Identity()
        self.skipbn = nn.BatchNorm2d(out_channels) if downsamples else nn.Identity()
        layers: list[nn.Module] = []
        for stage, code in enumerate(CELLS[number - 1].split()):
            operation: nn.Module = nn.Identity()
            if code == "S":
                stride = 2 if downsamples and stage == 3 else 1
                dilation = 2 if number >= 4 and stage < 3 else 1
                operation = SeparableConv(out_channels if stage else in_channels, out_channels, stride, dilation)
            elif code != "I":
                operation = PreactivatedConv(out_channels, kernel_size=int(code[1]))
            layers += [nn.ReLU(), operation, nn.BatchNorm2d(out_channels)]
        self.rep = nn.Sequential(*layers[1:] if number == 1 else layers)

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.rep(features) + self.skipbn(self.skip(features))
        return result


def compute_global_attention(features: Tensor) -> Tensor:
    """Replace each position of one C×H×W feature map by the mean of its nearest neighbors in cosine similarity."""
    vectors = features.flatten(1).T.float().contiguous()
    with torch.no_grad(), use_full_precision(features.device):
        unit_vectors = F.normalize(vectors, dim=1)
        rank_count = min(MAX_NEIGHBORS, len(vectors))
        rows_per_chunk = max(1, MAX_SIMILARITIES_PER_CHUNK // len(vectors))
        nearest = [(chunk @ unit_vectors.T).topk(rank_count) for chunk in unit_vectors.split(rows_per_chunk)]
        similarity_by_rank = torch.cat([chunk.values for chunk in nearest]).mean(0)
        neighbor_count = max(2, int((similarity_by_rank >= 0.5).sum()) - 1)
        neighbors = torch.cat([chunk.indices[:, :neighbor_count] for chunk in nearest])
    return F.embedding_bag(neighbors, vectors, mode="mean").T.reshape(features.shape)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.local_att = nn.Conv2d(256, 256, 5, padding=2, groups=256, bias=False).requires_grad_(False)
        self.local_att.weight.fill_(1 / 26)[:, :, 2, 2] = 2 / 26

    def forward(self, features: Tensor) -> Tensor:
        global_features = torch.stack([compute_global_attention(image) for image in features])
        return torch.cat([features, global_features, self.local_att(features)], 1)


def apply_bayar_constraint(kernels: Tensor) -> Tensor:
    """Return 5×5 kernels whose center is −1 and whose other weights sum to 1 (Bayar and Stamm)."""
    center = torch.zeros(5, 5, device=kernels.device)
    center[2, 2] = 1
    surround = kernels * (1 - center)
    return surround / surround.sum((-2, -1), keepdim=True) - center


def _build_decoder_stage(in_channels: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.UpsamplingBilinear2d(scale_factor=2)]
    for channels in (in_channels, 256):
        layers += [nn.Conv2d(channels, 256, 3, padding=1), nn.BatchNorm2d(256), nn.ReLU(inplace=True)]
    return layers


class IIDNet(nn.Module):
    """Takes RGB in [0, 1]. `constrained` applies the Bayar constraint in every forward pass, as training needs."""

    def __init__(self, constrained: bool = True) -> None:
        super().__init__()
        self.constrained = constrained
        self.normal_conv = nn.Conv2d(3, 3, 5, padding=2, bias=False)
        self.pf_conv = nn.Conv2d(3, 9, 3, padding=1, bias=False)
        self.bayar_conv = nn.Conv2d(3, 3, 5, padding=2, bias=False)
        self.conv1 = nn.Conv2d(15, 32, 3, 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(64)
        for number in range(1, len(CELLS) + 1):
            self.add_module(f"cell{number}", Cell(number))
        self.att = Attention()
        output_layers = nn.UpsamplingBilinear2d(scale_factor=2), nn.Conv2d(256, 1, 3, padding=1)
        self.decision = nn.Sequential(*_build_decoder_stage(768), *_build_decoder_stage(256), *output_layers)
        with torch.no_grad():
            self.bayar_conv.weight.uniform_(0.5, 1.5)
            # The prefilters start as first differences: down, right and diagonal.
            self.pf_conv.weight.zero_()[:, :, 1, 1] = -1
            for offset, (row, column) in enumerate([(2, 1), (1, 2), (2, 2)]):
                self.pf_conv.weight[offset::3, :, row, column] = 1

    def forward(self, images: Tensor) -> Tensor:
        bgr = (images.flip(1) * 2 - 1).contiguous(memory_format=torch.channels_last)
        bayar = apply_bayar_constraint(self.bayar_conv.weight) if self.constrained else self.bayar_conv.weight
        with use_full_precision(images.device):
            features = torch.cat([self.normal_conv(bgr), F.conv2d(bgr, bayar, padding=2), self.pf_conv(bgr)], 1)
        features = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_())).relu_()
        for number in range(1, len(CELLS) + 1):
            features = self.get_submodule(f"cell{number}")(features)
        features = self.att(features).contiguous(memory_format=torch.channels_last)
        logits = self._apply_output_layers(self.decision[:-2](features)).float()
        median = logits.unfold(2, 3, 1).unfold(3, 3, 1).flatten(4).median(4).values
        return F.interpolate(median, images.shape[2:]).sigmoid()

    def _apply_output_layers(self, features: Tensor) -> Tensor:
        """Upsample, then convolve. Both are linear, so mixing the channels first upsamples 9 channels, not 256."""
        weight, bias = self.get_parameter("decision.15.weight"), self.get_parameter("decision.15.bias")
        taps = self.decision[-2](F.conv2d(features, weight.reshape(256, 9).T[:, :, None, None]))
        return F.conv2d(taps, torch.eye(9, device=taps.device).view(1, 9, 3, 3), bias, padding=1)


def load_published_checkpoint(path: Path) -> IIDNet:
    """Load the authors' checkpoint with `weights_only`, which runs no pickled code."""
    checkpoint = read_checkpoint(path, "--detector")
    if not (isinstance(checkpoint, Mapping) and all(isinstance(value, Tensor) for value in checkpoint.values())):
        raise RlgcError(f"--detector {path} is not a bare state dict, as the published IID-Net checkpoint is.")
    tensors = {str(key).removeprefix("module."): value for key, value in checkpoint.items()}
    tensors.pop("median.weight", None)
    network = IIDNet(constrained=False)
    load_state_dict(network, tensors, path)
    # The authors' code repeats this in every call, so its weights drift. Applying it once reproduces the first call.
    with torch.no_grad():
        kernels = network.bayar_conv.weight.mul_(10_000)
        kernels[:, :, 2, 2] = 0
        kernels[0] = apply_bayar_constraint(kernels[0])
    return network
