"""Applies a model's input/output config, so that all models have one differentiable interface."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlgc.data.tiles import iterate_tiles
from rlgc.detectors.differentiation import bypass_reentrant_checkpoints, copy_saved_tensors
from rlgc.detectors.gradient_guard import GradientGuard
from rlgc.detectors.io_config import IOConfig
from rlgc.detectors.outputs import IN_TOML, find_undeclared_score, read_predictions
from rlgc.detectors.prediction import Predictions
from rlgc.detectors.runtimes import get_input_dtype, use_eval_mode
from rlgc.errors import DetectorError
from rlgc.tensors import recenter_threshold


class Adapter:
    """Maps RGB in [0, 1], N×3×H×W, to maps of the same size, with the threshold at 0.5, and to scores."""

    def __init__(self, model: Callable[..., Any], io_config: IOConfig) -> None:
        self.model = model
        self.io_config = io_config
        self.unread_score: int | str | None = None
        """The key of an output that looked like an image-level score."""
        self._gives_score = io_config.score_output is not None
        self._mutates_input = False

    def __call__(self, images: Tensor, tile_size: int | None = None) -> Predictions:
        """A tiled image gets the highest score of its tiles."""
        tile_size = self.io_config.tile or tile_size
        image_count, _, height, width = images.shape
        if tile_size is None or max(height, width) <= tile_size:
            return self._predict(images)
        maps, tile_scores = images.new_empty(image_count, 1, height, width), []
        for tile in iterate_tiles(height, width, tile_size):
            crop = images[..., *tile.box]
            # Recomputing each tile in the backward pass keeps only one tile's activations in memory.
            predict = partial(checkpoint, self._predict, use_reentrant=False) if crop.requires_grad else self._predict
            predictions = predict(crop)
            maps[..., *tile.core] = predictions.maps[..., *tile.core_in_box]
            if predictions.scores is not None:
                tile_scores.append(predictions.scores)
        return Predictions(maps, torch.stack(tile_scores).amax(0) if tile_scores else None)

    def _predict(self, images: Tensor) -> Predictions:
        config, image_count = self.io_config, len(images)
        inputs = self.resize_or_pad(images)
        with ExitStack() as stack:
            if images.requires_grad:
                stack.enter_context(GradientGuard(self._gives_score, image_count))
                stack.enter_context(bypass_reentrant_checkpoints())
            output = self._call_model(inputs)
            maps, scores = read_predictions(output, config, image_count)
        self.unread_score = find_undeclared_score(output, config, image_count)
        self._gives_score = scores is not None
        if maps.shape[2:] != inputs.shape[2:] and not config.resize_output:
            raise DetectorError(
                f"The detector's output has the wrong shape: {tuple(maps.shape[2:])} for an input of "
                f"{tuple(inputs.shape[2:])}. If it predicts at another size, add resize_output = true {IN_TOML}."
            )
        maps = resize_maps(maps.to(images.device), images.shape[2:] if config.resize else inputs.shape[2:])
        maps = maps[..., : images.shape[2], : images.shape[3]]
        maps = recenter_threshold(1 - maps if config.invert else maps, config.threshold)
        return Predictions(maps, None if scores is None else scores.to(images.device))

    def resize_or_pad(self, images: Tensor) -> Tensor:
        config, (height, width) = self.io_config, images.shape[2:]
        input_height, input_width = config.get_input_size(height, width)
        if config.resize:
            return F.interpolate(images, (input_height, input_width), mode="bilinear")
        if input_height < height or input_width < width:
            raise DetectorError(
                f"A {width}×{height} image does not fit pad = {config.pad}. "
                f"Add tile = {min(input_height, input_width)} {IN_TOML}."
            )
        if (input_height, input_width) == (height, width):
            return images
        return F.pad(images, (0, input_width - width, 0, input_height - height))

    def normalize(self, images: Tensor) -> Tensor:
        """Convert RGB in [0, 1] to the model's channel order and range."""
        config = self.io_config
        if config.channels == "bgr":
            images = images.flip(1)
        if config.range:
            images = images * (config.range[1] - config.range[0]) + config.range[0]
        if config.mean:
            images = images - images.new_tensor(config.mean)[:, None, None]
        if config.std:
            images = images / images.new_tensor(config.std)[:, None, None]
        return images

    def _call_model(self, images: Tensor) -> Any:
        config, dtype = self.io_config, get_input_dtype(self.model)
        image_count, _, height, width = images.shape
        keywords = {
            name: images.new_zeros(image_count, 1, height, width, dtype=dtype) for name in config.mask_arguments
        }
        keywords |= {name: images.new_zeros(image_count, dtype=dtype) for name in config.label_arguments}
        inputs = self.normalize(images)
        inputs = (inputs.permute(0, 2, 3, 1) if config.layout == "nhwc" else inputs).to(dtype).contiguous()
        if not inputs.requires_grad:
            return self._call_with_keywords(inputs, keywords)

        writable_inputs = inputs.clone()
        with copy_saved_tensors() if self._mutates_input else nullcontext():
            output = self._call_with_keywords(writable_inputs, keywords)
        if writable_inputs._version and not self._mutates_input:  # The write may have invalidated a saved tensor.
            self._mutates_input = True
            return self._call_model(images)
        return output

    def _call_with_keywords(self, inputs: Tensor, keywords: dict[str, Tensor]) -> Any:
        with use_eval_mode(self.model) if isinstance(self.model, nn.Module) else nullcontext():
            if self.io_config.image_argument:
                return self.model(**{self.io_config.image_argument: inputs}, **keywords)
            return self.model(inputs, **keywords)


def resize_maps(maps: Tensor, size: torch.Size) -> Tensor:
    return maps if maps.shape[2:] == size else F.interpolate(maps, size, mode="bilinear").clamp(0, 1)
