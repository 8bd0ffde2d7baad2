"""Simulating the artifacts of latent diffusion, most of which come from the decoder of its autoencoder."""

from collections.abc import Sequence
from itertools import batched, groupby

import numpy as np
import torch
import torch.nn.functional as F

from rlgc.data.sample import Pixels
from rlgc.data.synthesis.diffusion import load_pretrained, open_diffusers
from rlgc.data.synthesis.masks import InpaintingRequest
from rlgc.data.tiles import Tile, iterate_tiles
from rlgc.devices import use_reduced_precision
from rlgc.tensors import images_to_tensor, tensor_to_images, to_channels_last

DEFAULT_AUTOENCODER = "stabilityai/sd-vae-ft-mse"
TILE_SIZE = 512
"""Stable Diffusion's native resolution."""
TILE_BATCH_SIZE = 4
STRIDE = 8


def _find_masked_tiles(requests: Sequence[InpaintingRequest]) -> list[tuple[Pixels, Tile]]:
    """Return each tile that a mask touches, once for all consecutive requests with the same photo."""
    tiles = []
    for _, group in groupby(requests, key=lambda request: id(request.photo)):
        photo_requests = list(group)
        photo = photo_requests[0].photo
        for tile in iterate_tiles(photo.shape[0], photo.shape[1], TILE_SIZE):
            if any(request.mask[tile.core].any() for request in photo_requests):
                tiles.append((photo, tile))
    return tiles


class LatentInpainter:
    """Replaces the masked pixels with their reconstruction by the autoencoder."""

    def __init__(self, model: str, device: torch.device) -> None:
        with open_diffusers(model) as diffusers:
            autoencoder = load_pretrained(diffusers.AutoencoderKL, model, torch.float32)
        self.autoencoder = to_channels_last(autoencoder.to(device).eval())
        self.device = device

    @torch.no_grad()
    def _reconstruct_images(self, images: Pixels) -> Pixels:
        height, width = images.shape[1:3]
        normalized = images_to_tensor(images, self.device) / 127.5 - 1
        padded = F.pad(normalized, (0, -width % STRIDE, 0, -height % STRIDE), mode="replicate")
        with use_reduced_precision(self.device, on_cpu=True):
            decoded = self.autoencoder(padded).sample
        return tensor_to_images(((decoded[..., :height, :width].float() + 1) * 127.5).round().clamp(0, 255))

    def __call__(self, requests: Sequence[InpaintingRequest]) -> list[Pixels]:
        results = [request.photo.copy() for request in requests]
        for _, same_shape in groupby(_find_masked_tiles(requests), key=lambda item: item[0][item[1].box].shape):
            for batch in batched(same_shape, TILE_BATCH_SIZE):  # noqa: B911
                reconstructions = self._reconstruct_images(np.stack([photo[tile.box] for photo, tile in batch]))
                for (photo, tile), reconstruction in zip(batch, reconstructions, strict=True):
                    for request, result in zip(requests, results, strict=True):
                        if request.photo is photo:
                            mask = request.mask[tile.core][..., None]
                            np.copyto(result[tile.core], reconstruction[tile.core_in_box], where=mask)
        return results
