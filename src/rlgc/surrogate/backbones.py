"""The bank of public pretrained backbones, which timm downloads on first use."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlgc.devices import use_reduced_precision
from rlgc.errors import RlgcError
from rlgc.progress import logger
from rlgc.tensors import IMAGENET_MEAN, IMAGENET_STD, to_channels_last

NO_BACKBONE = "none"
CNN_STRIDE = 32
LEVEL_COUNT = 4
MAX_HUB_TIMEOUT_SECONDS = 86_400
MAX_UNFUSED_ATTENTION_PIXELS = 512**2
"""On a CPU, plain attention takes half the time of the fused kernel, but its memory is quadratic."""
CNN_LEARNING_RATE, CONVNEXT_LEARNING_RATE, VIT_LEARNING_RATE, DINO_LEARNING_RATE = 4e-4, 2e-4, 1e-4, 3e-5
"""At a CNN's rate a ViT soon loses its pretrained features. DINO's weights have a third of the magnitude."""


@dataclass(frozen=True)
class BankEntry:
    timm_name: str
    megabytes: int
    common_sizes: tuple[int, ...] = (224, 512)
    """The input sizes that are always tried for a detector that may resize its input."""
    patch_size: int = 16
    """Other input sizes are multiples of this, which a decoder divides into one, two or four cells."""
    probe_shift: int = 1
    """The shift, in pixels, after which a probe of this backbone has lost its specific effect."""


BANK = {
    "resnet": BankEntry("resnet18.a1_in1k", 47),
    "convnext": BankEntry("convnext_atto.d2_in1k", 15),
    "efficientnet": BankEntry("efficientnet_b0.ra_in1k", 21),
    "mobilenet": BankEntry("mobilenetv3_large_100.ra_in1k", 22),
    "vit": BankEntry("deit_tiny_patch16_224.fb_in1k", 23, probe_shift=2),
    "dino": BankEntry("vit_small_patch14_dinov2.lvd142m", 88, (224,), patch_size=14),
}


class BackboneDownloadError(RlgcError):
    """A backbone's weights are neither cached nor downloadable."""


def get_bank_entry(name: str) -> BankEntry:
    """A `name` that is not in the bank is a timm model's."""
    return BANK.get(name) or BankEntry(name, megabytes=0)


def limit_hub_timeout() -> None:
    """An `HF_HUB_ETAG_TIMEOUT` of a month or more makes every new connection of the hub's client overflow."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT_SECONDS)


def _find_cached_weights(timm_name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(f"timm/{timm_name}", "model.safetensors")
    return path if isinstance(path, str) else None


def announce_downloads(names: Iterable[str]) -> None:
    missing = [entry for entry in map(get_bank_entry, names) if not _find_cached_weights(entry.timm_name)]
    if megabytes := sum(entry.megabytes for entry in missing):
        logger.warning(f"Downloading {len(missing)} pretrained backbone(s), {megabytes} MB, to the Hugging Face cache.")


class Backbone(nn.Module):
    """Maps RGB in [0, 1], of any size, to `LEVEL_COUNT` feature maps, from shallow to deep."""

    def __init__(self, name: str, pretrained: bool = True) -> None:
        import timm  # It takes seconds to import, and most audits do not need it.

        super().__init__()
        timm_name = get_bank_entry(name).timm_name
        options: dict[str, Any] = {"out_indices": tuple(range(-LEVEL_COUNT, 0))}
        self.learning_rate = CONVNEXT_LEARNING_RATE if timm_name.startswith("convnext") else CNN_LEARNING_RATE
        if timm_name.startswith(("vit", "deit")):
            self.learning_rate = DINO_LEARNING_RATE if "dino" in timm_name else VIT_LEARNING_RATE
            options = {"out_indices": (2, 5, 8, 11), "dynamic_img_size": True}
        logging.getLogger("timm.models._builder").setLevel(logging.ERROR)  # It lists the unused classifier's keys.
        limit_hub_timeout()
        if pretrained and (path := _find_cached_weights(timm_name)):  # Otherwise timm would query the hub again.
            options["pretrained_cfg_overlay"] = {"file": path}
        try:
            encoder: Any = timm.create_model(timm_name, pretrained, features_only=True, **options)
        except Exception as error:
            if not pretrained:
                raise
            raise BackboneDownloadError(f"Could not download {timm_name}: {error}") from error
        self.encoder = encoder
        self.channel_counts: list[int] = encoder.feature_info.channels()
        self.stride: int = min(max(encoder.feature_info.reduction()), CNN_STRIDE)
        # On a CPU, the weight gradients of large depthwise kernels are many times slower in bfloat16.
        self.allows_cpu_bfloat16 = not any(
            isinstance(module, nn.Conv2d) and module.groups > 1 and module.kernel_size[0] > 3
            for module in self.modules()
        )
        to_channels_last(self).eval()

    def pad_to_stride(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        return F.pad(images, (0, -width % self.stride, 0, -height % self.stride), mode="replicate")

    def forward(self, images: Tensor) -> list[Tensor]:
        mean, std = (images.new_tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
        normalized = (self.pad_to_stride(images) - mean) / std
        fuses_attention = images.device.type != "cpu" or images[0, 0].numel() > MAX_UNFUSED_ATTENTION_PIXELS
        for module in self.modules():
            if "fused_attn" in vars(module):
                vars(module)["fused_attn"] = fuses_attention
        with use_reduced_precision(images.device, on_cpu=self.allows_cpu_bfloat16):
            levels = self.encoder(normalized.contiguous(memory_format=torch.channels_last))
        return [features.float() for features in levels]


def require_usable_backbone(name: str | None) -> None:
    """Raise unless `name` is a valid `--backbone`. Nothing is downloaded."""
    if name is None or name in (NO_BACKBONE, *BANK):
        return
    import timm

    choices = f"Pass {', '.join(BANK)}, {NO_BACKBONE}, or a timm CNN or ViT with pretrained weights."
    if not timm.is_model_pretrained(name):
        raise RlgcError(f"--backbone {name} is unknown. {choices}")
    try:
        backbone = Backbone(name, pretrained=False)
        channel_counts = [features.shape[1] for features in backbone(torch.zeros(1, 3, 64, 96))]
    except Exception as error:
        raise RlgcError(f"--backbone {name} gives no feature maps at every image size ({error}). {choices}") from error
    if channel_counts != backbone.channel_counts:
        raise RlgcError(f"--backbone {name} gives feature maps that are not N×C×H×W. {choices}")
