"""Extraction and validation of the probability maps and image-level scores in a model's output."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlgc.detectors.io_config import IOConfig, OutputKey
from rlgc.detectors.prediction import Prediction, Predictions
from rlgc.errors import DetectorError

IN_TOML = "to a detector.toml (see docs/detectors.md)"
MAX_CHANNELS = 4
"""A last axis of at most this size is taken for the channels."""
RANGE_TOLERANCE = 1e-5
MAP_RANGE_FIX = 'For logits add activation = "sigmoid", or for another scale output_range = [0, 255],'
SCORE_RANGE_FIX = 'For a logit add score_activation = "sigmoid"'


def _describe_output(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"the outputs {list(output)}"
    return f"{len(output)} outputs" if isinstance(output, tuple | list) else f"a single {type(output).__name__}"


def _get_item(output: Any, key: int | str) -> Any:
    if isinstance(output, Tensor | np.ndarray):
        raise TypeError("An array is a single output.")
    if isinstance(output, Mapping) and isinstance(key, int) and key not in output:
        return list(output.values())[key]
    return getattr(output, key) if isinstance(key, str) and isinstance(output, tuple) else output[key]


def _select_tensor(output: Any, setting: str, output_key: OutputKey | None) -> Tensor:
    """Return the part of `output` at `output_key`, the value of the TOML `setting`, as float32."""
    if output_key is not None:
        for key in output_key if isinstance(output_key, tuple) else (output_key,):
            try:
                output = _get_item(output, key)
            except (LookupError, TypeError, AttributeError) as error:
                raise DetectorError(f"{setting} = {output_key!r} is not among {_describe_output(output)}.") from error
    if isinstance(output, Mapping) and len(output) == 1:
        (output,) = output.values()
    if isinstance(output, np.ndarray | np.generic | Real):
        output = torch.from_numpy(np.array(output, np.float32))
    if not isinstance(output, Tensor):
        raise DetectorError(
            f"The detector returned {_describe_output(output)}, where an array is expected. To select one part, add "
            f'{setting} = 0 or {setting} = "name" {IN_TOML}.'
        )
    return output.float()


def _to_nchw(values: Tensor, batch_size: int) -> Tensor:
    """Restore the axes that the model squeezed, and move a trailing channel axis."""
    shape = tuple(values.shape)
    lacks_batch_axis = values.ndim == 2 or (values.ndim == 3 and (len(values) != 1 or shape[-1] <= MAX_CHANNELS))
    if batch_size == 1 and lacks_batch_axis:
        values = values[None]
    if values.ndim == 3:
        values = values[:, None]
    if values.ndim != 4 or len(values) != batch_size or not values.numel():
        raise DetectorError(
            f"The detector's output has the wrong shape: {shape} for {batch_size} image(s). "
            "It must have one value for each pixel."
        )
    return values.permute(0, 3, 1, 2) if values.shape[3] <= MAX_CHANNELS < values.shape[1] else values


def _convert_maps(values: Tensor, io_config: IOConfig, batch_size: int) -> Tensor:
    """Apply the channel selection and activation of `io_config`. The result is N×1×h×w."""
    values = _to_nchw(values, batch_size)
    channel_count, channel = values.shape[1], io_config.output_channel
    if io_config.activation == "softmax":
        if channel_count == 1:
            raise DetectorError('activation = "softmax" needs two output channels or more. Use "sigmoid".')
        values = values.softmax(1)
        if channel is None and channel_count == 2:
            channel = 1
    if (channel is None and channel_count > 1) or (channel or 0) >= channel_count:
        raise DetectorError(
            f'The detector\'s output has the wrong shape: {channel_count} channel(s). Add activation = "softmax" '
            f"for two-class logits, or the forged class's output_channel (from 0), {IN_TOML}."
        )
    maps = values[:, channel or 0, None]
    if io_config.activation == "sigmoid":
        maps = maps.sigmoid()
    if io_config.activation == "minmax":
        maps = maps - maps.amin((2, 3), keepdim=True)
        maps = maps / maps.amax((2, 3), keepdim=True).clamp_min(1e-12)
    if io_config.output_range:
        minimum, maximum = io_config.output_range
        maps = ((maps - minimum) / (maximum - minimum)).clamp(0, 1)
    return maps


def _convert_scores(values: Tensor, io_config: IOConfig, batch_size: int) -> Tensor:
    """Apply `io_config.score_activation`. The result has one score per image."""
    class_count = 2 if io_config.score_activation == "softmax" else 1
    if values.numel() != class_count * batch_size:
        raise DetectorError(
            f"The detector's score has the wrong shape: {tuple(values.shape)} for {batch_size} image(s). It must be "
            'one number for each image, or two logits with score_activation = "softmax".'
        )
    if io_config.score_activation == "softmax":
        return values.reshape(batch_size, 2).softmax(1)[:, 1]
    scores = values.reshape(batch_size)
    return scores.sigmoid() if io_config.score_activation == "sigmoid" else scores


def _compute_statistics(raw_values: Tensor, probabilities: Tensor) -> Tensor:
    """Return the arguments of `_require_probabilities`, still on the device."""
    return torch.stack([raw_values.detach().sum(), *torch.aminmax(probabilities.detach())])


def _require_probabilities(values: Tensor, statistics: list[float], name: str, fix: str) -> Tensor:
    """Raise unless `values` are probabilities, and clamp those that are out of range by a rounding error."""
    raw_sum, minimum, maximum = statistics
    if not math.isfinite(raw_sum):
        raise DetectorError(f"The detector's {name} contains NaN or infinity. Check its weights and its input range.")
    if minimum < -RANGE_TOLERANCE or maximum > 1 + RANGE_TOLERANCE:
        raise DetectorError(
            f"The detector's {name} ranges from {minimum:.3g} to {maximum:.3g}, outside [0, 1]. {fix} {IN_TOML}."
        )
    return values if minimum >= 0 and maximum <= 1 else values.clamp(0, 1)


def read_predictions(output: Any, io_config: IOConfig, batch_size: int) -> Predictions:
    """Return validated N×1×h×w maps, at the model's output size, and N scores. Synchronizes with the device once."""
    map_key, score_key = io_config.output, io_config.score_output
    if isinstance(output, Prediction):
        map_key = 0 if map_key is None else map_key
        score_key = 1 if score_key is None and output.score is not None else score_key

    raw_maps = _select_tensor(output, "output", map_key)
    maps = _convert_maps(raw_maps, io_config, batch_size)
    scores, statistics = None, [_compute_statistics(raw_maps, maps)]
    if score_key is not None:
        raw_scores = _select_tensor(output, "score_output", score_key).to(maps.device)
        scores = _convert_scores(raw_scores, io_config, batch_size)
        statistics.append(_compute_statistics(raw_scores, scores))

    host_statistics = torch.stack(statistics).tolist()
    maps = _require_probabilities(maps, host_statistics[0], "output", MAP_RANGE_FIX)
    if scores is not None:
        scores = _require_probabilities(scores, host_statistics[1], "score", SCORE_RANGE_FIX)
    return Predictions(maps, scores)


def find_undeclared_score(output: Any, io_config: IOConfig, batch_size: int) -> int | str | None:
    """Return the key of a part of `output` that is shaped like an image-level score, unless a score is declared."""
    if io_config.score_output is not None or isinstance(output, Prediction):
        return None
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(output, Mapping):
        items = output.items()
    elif isinstance(output, tuple | list) and not io_config.label_arguments:  # With labels, it may be a loss.
        items = enumerate(output)
    for key, value in items:
        shape = (1,) if isinstance(value, Real) else tuple(getattr(value, "shape", ()))
        if shape[:1] == (batch_size,) and math.prod(shape) <= 2 * batch_size and "loss" not in str(key):
            return key if isinstance(key, int) else str(key)
    return None
