"""Batch interfaces to each kind of model: PyTorch modules, plain functions and ONNX files."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from rlgc.data.images import open_image, read_tags
from rlgc.data.sample import Pixels, hash_pixels
from rlgc.detectors.io_config import IOConfig
from rlgc.errors import RlgcError, import_extra
from rlgc.progress import logger

JPEG_CACHE_SIZE = 16
UNCOMPRESSED_PNG = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)
ONNX_DTYPES: dict[str, type[np.generic]] = {
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
CUDA_PROVIDER = "CUDAExecutionProvider"


def get_input_dtype(model: Callable[..., Any]) -> torch.dtype:
    """Return the dtype of a module's first floating-point tensor, or float32."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), torch.float32)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, then restore the `training` flag of each submodule."""
    previous_modes = {module: module.training for module in model.modules()}
    if not any(previous_modes.values()):
        yield
        return
    with suppress(NotImplementedError):  # An exported module keeps the mode that it was exported in.
        model.eval()
    try:
        yield
    finally:
        with suppress(NotImplementedError):
            model.train(previous_modes[model])
        for module, training in previous_modes.items():
            module.training = training


class FunctionModel:
    """Calls a plain function with one H×W×3 array, or with the path of an image file if `io_config.file` is set."""

    def __init__(self, function: Callable[..., Any], io_config: IOConfig) -> None:
        self.function, self.io_config = function, io_config
        self.originals: dict[str, Path] = {}
        """The user's image files, keyed by `hash_pixels`."""
        self._recent_jpegs: deque[tuple[str, bytes]] = deque(maxlen=JPEG_CACHE_SIZE)

    def register_jpeg(self, pixels: Pixels, content: bytes) -> None:
        """Record that the JPEG file `content` decodes to `pixels`, so a query of `pixels` passes it on. Thread-safe."""
        self._recent_jpegs.append((hash_pixels(pixels), content))

    def __call__(self, batch: Tensor) -> Any:
        image = batch[0] if self.io_config.layout == "nhwc" else batch[0].permute(1, 2, 0)
        if not self.io_config.scales_input:
            image = (image * 255).round_().to(torch.uint8)
        array = image.contiguous().numpy()
        if self.io_config.file is None:
            return self.function(array)
        with tempfile.TemporaryDirectory() as directory:
            return self.function(str(self._write_image(array, Path(directory))))

    def _write_image(self, image: Pixels, directory: Path) -> Path:
        path = directory / ("query.png" if self.io_config.file == "png" else "query.jpg")
        if self.io_config.file == "png":
            _, encoded = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), UNCOMPRESSED_PNG)
            path.write_bytes(encoded.data)
        elif content := self._find_source_jpeg(image):
            path.write_bytes(content)
        else:
            Image.fromarray(image).save(path, quality=100, subsampling=0)
        return path

    def _find_source_jpeg(self, image: Pixels) -> bytes | None:
        """Return the JPEG file that `image` was decoded from. Encoding it again would change its DCT coefficients."""
        digest = hash_pixels(image)
        recent_jpegs = dict(self._recent_jpegs.copy())  # `append` and `copy` are atomic; iteration is not.
        if digest in recent_jpegs or digest not in self.originals:
            return recent_jpegs.get(digest)
        path = self.originals[digest]
        with open_image(path) as file:
            is_upright_jpeg = file.format in ("JPEG", "MPO") and read_tags(path).orientation == 1
        return path.read_bytes() if is_upright_jpeg else None


class OnnxModel:
    """Runs an ONNX file with ONNX Runtime. Inputs and outputs are on the CPU."""

    def __init__(self, path: Path, device: torch.device) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and CUDA_PROVIDER in runtime.get_available_providers():
            providers.insert(0, (CUDA_PROVIDER, {"device_id": device.index or 0, "use_tf32": 0}))
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The policy needs the cores too.
        try:
            self.session = runtime.InferenceSession(path, options, providers)
        except Exception as error:
            raise RlgcError(f"{path} is truncated or is not an ONNX model ({error}). Export it again.") from error
        # The session also falls back to the CPU if the provider is installed but its CUDA libraries fail to load.
        if device.type == "cuda" and CUDA_PROVIDER not in self.session.get_providers():
            logger.warning(
                f"{path} runs on the CPU, not on {device}: ONNX Runtime has no working {CUDA_PROVIDER}. "
                "Replace the onnxruntime package with the onnxruntime-gpu build for your CUDA version."
            )
        self.input_dtypes = {node.name: ONNX_DTYPES.get(node.type, np.float32) for node in self.session.get_inputs()}
        self.image_input = next(iter(self.input_dtypes))

    @property
    def has_uint8_input(self) -> bool:
        return self.input_dtypes[self.image_input] is np.uint8

    def __call__(self, batch: Tensor | None = None, **tensors: Tensor) -> dict[str, Any]:
        if batch is not None:
            tensors[self.image_input] = batch
        inputs = {}
        for name, tensor in tensors.items():
            dtype = self.input_dtypes[name]
            inputs[name] = (tensor.round() if dtype is np.uint8 else tensor).numpy().astype(dtype, copy=False)
        output_names = [node.name for node in self.session.get_outputs()]
        return dict(zip(output_names, self.session.run(None, inputs), strict=True))
