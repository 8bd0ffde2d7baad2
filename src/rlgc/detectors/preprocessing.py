"""Differentiable approximations of the corruptions, for gradients through `--through` (BPDA)."""

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from rlgc.data.corruptions import Blur, Corruption, Jpeg, Resize

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _approximate_jpeg(images: Tensor) -> Tensor:
    """JPEG without quantization: only the chroma subsampling remains."""
    height, width = images.shape[2:]
    luma = (images * images.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
    chroma = F.avg_pool2d(images - luma, 2, ceil_mode=True)
    return luma + F.interpolate(chroma, scale_factor=2.0, mode="bilinear")[..., :height, :width]


def _approximate_blur(images: Tensor, kernel_size: int) -> Tensor:
    kernel = images.new_tensor(cv2.getGaussianKernel(kernel_size, 0)).expand(3, 1, kernel_size, 1)
    padded = F.pad(images, [kernel_size // 2] * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, kernel, groups=3), kernel.transpose(2, 3), groups=3)


def approximate_corruption(corruption: Corruption, images: Tensor, output_size: torch.Size) -> Tensor:
    if isinstance(corruption, Jpeg):
        return _approximate_jpeg(images)
    if isinstance(corruption, Blur):
        return _approximate_blur(images, corruption.level)
    if isinstance(corruption, Resize):
        scaled_size = [round(length * corruption.level / 100) for length in images.shape[2:]]
        scaled = F.interpolate(images, scaled_size, mode="bicubic", antialias=True)
        return F.interpolate(scaled, output_size, mode="bicubic")
    return images
