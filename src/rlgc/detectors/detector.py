"""The one interface through which rlgc queries any detector."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlgc.allocator import release_freed_memory
from rlgc.arguments import require_integer
from rlgc.data.corruptions import Corruption, Jpeg, Resize
from rlgc.data.dataset import Dataset
from rlgc.data.pairs import Pair
from rlgc.data.sample import Map, Pixels
from rlgc.detectors.adapter import Adapter, resize_maps
from rlgc.detectors.batching import ACCELERATOR_BATCH_PIXELS, CPU_BATCH_PIXELS, LARGE_IMAGE_PIXELS, BatchLimit
from rlgc.detectors.prediction import Prediction, Predictions
from rlgc.detectors.preprocessing import approximate_corruption
from rlgc.detectors.runtimes import FunctionModel
from rlgc.detectors.worker import Worker
from rlgc.devices import disable_tf32
from rlgc.errors import DetectorCrash, DetectorError, RlgcError, wrap_errors
from rlgc.progress import CallCounter
from rlgc.storage.headers import WeightsFile
from rlgc.storage.summary import Capabilities
from rlgc.tensors import apply_straight_through, tensor_to_images
from rlgc.threat_model import Criterion

type CallPurpose = Literal[
    "checks",
    "training",
    "hardening",
    "clean",
    "attacks",
    "gradients",
    "scoring",
    "rescoring",
    "survival",
    "other",
    "surrogate",
]
"""The keys of `detector_calls` in summary.json. A call for `surrogate` goes to a local model, not to the detector."""


class SpecWithWeights(NamedTuple):
    spec: str
    weights: Path


@dataclass(frozen=True)
class Origin:
    """Where a model came from, so that it can be rebuilt and fingerprinted."""

    spec: Any = None
    """The string or `SpecWithWeights` from which `load_detector` rebuilds it. None if the user gave an object."""
    base: str | None = None
    """The spec of the bare model, without input/output config or replaced weights."""
    arch: str | None = None
    file: Path | None = None
    weights: WeightsFile | None = None


def wrap_detector_errors() -> AbstractContextManager[None]:
    return wrap_errors("The detector", DetectorCrash)


def stack_images(images: Sequence[Pixels], device: torch.device) -> Tensor:
    """Convert H×W×3 arrays of one size to an N×3×H×W uint8 batch on `device`."""
    return torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2).contiguous()


class Detector:
    """Maps one RGB uint8 H×W×3 array to H×W probabilities; `predict` adds the score. Made by `load_detector`."""

    def __init__(self, adapter: Adapter, name: str, origin: Origin, device: torch.device) -> None:
        self.adapter = adapter
        self.name = name
        self.origin = origin
        self.device = device
        self.io_config = adapter.io_config
        self.criterion = Criterion(score_threshold=self.io_config.score_threshold)
        self.preprocessing: tuple[Corruption, ...] = ()
        self.capabilities = Capabilities()
        """Set by the sanity checks."""
        self.calls: Counter[str] = Counter()
        """The number of images sent so far, by `CallPurpose`."""
        self.set_batch_size(None)

    @property
    def network(self) -> nn.Module | None:
        """The user's module, if the model is one."""
        return self.adapter.model if isinstance(self.adapter.model, nn.Module) else None

    @property
    def worker(self) -> Worker | None:
        """The process behind a `command:` spec."""
        function = self.adapter.model.function if isinstance(self.adapter.model, FunctionModel) else None
        return function if isinstance(function, Worker) else None

    def has_trainable_weights(self) -> bool:
        return self.network is not None and any(parameter.requires_grad for parameter in self.network.parameters())

    def with_preprocessing(self, corruption: Corruption) -> Detector:
        """Return this detector with `corruption` in front. Maps keep the size of the image that was sent."""
        preprocessed = copy.copy(self)
        preprocessed.preprocessing = (self.adapt_corruption(corruption), *self.preprocessing)
        return preprocessed

    def adapt_corruption(self, corruption: Corruption) -> Corruption:
        """Return `corruption` in a form whose output this detector accepts."""
        needs_original_size = isinstance(corruption, Resize) and not self.capabilities.any_size
        return Resize(corruption.level, restore_size=True) if needs_original_size else corruption

    def apply_corruption(self, corruption: Corruption, image: Pixels) -> Pixels:
        """Corrupt `image`. A function that reads files will receive the very JPEG that this encodes. Thread-safe."""
        corrupted = corruption(image)
        model = self.adapter.model
        if isinstance(corruption, Jpeg) and isinstance(model, FunctionModel) and self.io_config.file:
            model.register_jpeg(corrupted, corruption.encode(image))
        return corrupted

    def register_source_files(self, data: Dataset) -> None:
        """Let a function that reads JPEG files receive the user's own file for each unperturbed image."""
        if isinstance(self.adapter.model, FunctionModel):
            for record in data.records:
                if isinstance(record.origin, Pair):
                    self.adapter.model.originals[record.image_digest] = record.origin.image

    def count_query_pixels(self, height: int, width: int) -> int:
        """Return the cost of a query: its own pixels or, after padding or upscaling, the model's."""
        input_height, input_width = self.io_config.get_input_size(height, width)
        return max(height * width, input_height * input_width)

    def count_crop_pixels(self, data: Dataset, size: int | None) -> int:
        """Return the maximum cost of a `size`×`size` crop from `data`, or of a whole image if `size` is None."""
        shapes = {record.shape for record in data.records}
        crop_shapes = {(min(height, size), min(width, size)) for height, width in shapes} if size else shapes
        return max(self.count_query_pixels(*shape) for shape in crop_shapes)

    def set_batch_size(self, batch_size: int | None) -> None:
        """Set the maximum number of images in one call. With None, `tune_batch_size` chooses it."""
        require_integer(batch_size=(batch_size, 1))
        self.requested_batch_size = batch_size
        pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else ACCELERATOR_BATCH_PIXELS
        self.forward_limit = BatchLimit(pixels)
        self.gradient_limit = BatchLimit(pixels)

    def get_batch_size(self, height: int, width: int, *, gradients: bool = False) -> int:
        if not self.capabilities.batches:
            return 1
        limit = self.gradient_limit if gradients else self.forward_limit
        return limit.get_batch_size(self.count_query_pixels(height, width), self.requested_batch_size)

    def map_batches[T](
        self, call: Callable[[slice], T], image_count: int, height: int, width: int, *, gradients: bool = False
    ) -> Iterator[tuple[slice, T | DetectorCrash]]:
        """Run `call` on consecutive batches of row indices. An image that crashes the detector fails alone."""
        limit = self.gradient_limit if gradients else self.forward_limit
        start = 0
        while start < image_count:
            stop = min(start + self.get_batch_size(height, width, gradients=gradients), image_count)
            yield from limit.call_with_bisection(call, slice(start, stop), self.count_query_pixels(height, width))
            start = stop

    def __call__(self, image: Pixels) -> Map:
        return self.predict(image).map

    def predict(self, image: Pixels, purpose: CallPurpose = "other") -> Prediction:
        image = np.ascontiguousarray(image)
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise RlgcError(f"A detector takes an RGB uint8 H×W×3 array, not {image.dtype} {image.shape}.")
        return self.predict_together([image], purpose)[0]

    def predict_together(self, images: Sequence[Pixels], purpose: CallPurpose) -> list[Prediction]:
        """Predict `images`, which have one size, in one call of the model."""
        return self.call_model(stack_images(images, self.device), [purpose] * len(images)).to_list()

    def predict_each(self, images: Sequence[Pixels], purpose: CallPurpose) -> list[Prediction | DetectorCrash]:
        """Predict `images` in batches of equal size. An image that crashes the detector gets the exception."""

        def predict_rows(indices: list[int], rows: slice) -> list[Prediction]:
            return self.predict_together([images[index] for index in indices[rows]], purpose)

        indices_by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        results: dict[int, Prediction | DetectorCrash] = {}
        for shape, indices in indices_by_shape.items():
            for rows, result in self.map_batches(partial(predict_rows, indices), len(indices), shape[0], shape[1]):
                results.update(zip(indices[rows], result if isinstance(result, list) else [result], strict=True))
        return [results[index] for index in range(len(images))]

    def forward(self, images: Tensor, purpose: CallPurpose, tile_size: int | None = None) -> Predictions:
        """Predict N×3×H×W 8-bit values, in batches. The result is differentiable if `images` requires gradients."""

        def predict_rows(rows: slice) -> Predictions:
            return self.call_model(images[rows], [purpose] * (rows.stop - rows.start), tile_size)

        image_count, _, height, width = images.shape
        parts = []
        for _, result in self.map_batches(predict_rows, image_count, height, width):
            if isinstance(result, DetectorCrash):
                raise result
            parts.append(result)
        return Predictions.concatenate(parts).to_device(images.device)

    def call_model(self, images: Tensor, purposes: Sequence[CallPurpose], tile_size: int | None = None) -> Predictions:
        """Predict N×3×H×W 8-bit values in one call of the model, and count each image under its purpose."""
        self.calls.update(purposes)
        CallCounter.calls += sum(purpose != "surrogate" for purpose in purposes)
        size = images.shape[2:]
        self._release_memory_if_large(size)
        images = images.to(self.device)
        for corruption in self.preprocessing:
            images = self._preprocess_batch(corruption, images)
        inputs = images.contiguous() / 255
        with wrap_detector_errors(), disable_tf32(), torch.set_grad_enabled(inputs.requires_grad):
            try:
                maps, scores = self.adapter(inputs, tile_size)
            except DetectorError as error:  # A worker's invalid output fails one image, as its crash does.
                raise DetectorCrash(str(error)) if self.worker else error from None
        self._release_memory_if_large(size)
        # A model may overwrite its output in the next call, as one behind a CUDA graph does.
        return Predictions(resize_maps(maps, size).clone(), None if scores is None else scores.clone())

    def _release_memory_if_large(self, size: torch.Size) -> None:
        if size.numel() > LARGE_IMAGE_PIXELS and self.device.type == "cpu":
            release_freed_memory()

    def _preprocess_batch(self, corruption: Corruption, images: Tensor) -> Tensor:
        """Apply `corruption` exactly. Gradients pass through a smooth approximation of it."""
        corrupted = [self.apply_corruption(corruption, image) for image in tensor_to_images(images)]
        exact = stack_images(corrupted, images.device)
        if not images.requires_grad:
            return exact
        return apply_straight_through(exact, approximate_corruption(corruption, images, exact.shape[2:]))
