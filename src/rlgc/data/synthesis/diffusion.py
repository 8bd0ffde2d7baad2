"""Loading models and inpainting pipelines from diffusers."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image

from rlgc.data.sample import Mask, Pixels
from rlgc.data.synthesis.models import InpaintBatch
from rlgc.errors import RlgcError, import_extra, wrap_errors

SIZE_MULTIPLE = 64
"""Stable Diffusion needs sizes that are multiples of 8, FLUX and Stable Diffusion 3 of 16, and Kandinsky of 64."""
WEIGHT_VARIANTS = (None, "fp16", "bf16")
"""In order of preference."""
PIPELINE_INPUTS = {"prompt", "image", "mask_image"}


@contextmanager
def open_diffusers(model: str) -> Iterator[ModuleType]:
    """Import diffusers, and convert errors from loading `model` to `RlgcError`."""
    diffusers = import_extra("diffusers", "diffusion")
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    if model.startswith((".", "/")) and not Path(model).is_dir():
        raise RlgcError(f"--inpainter: there is no directory {model}.")
    with wrap_errors(f"Loading the model {model}"):
        try:
            yield diffusers
        except OSError as error:
            raise RlgcError(
                f"The files of the model {model} are missing or incomplete ({str(error)[:300]}). Download its "
                "safetensors weights with `hf download`, and pass their directory as latent:DIRECTORY or "
                "diffusers:DIRECTORY."
            ) from error


def load_pretrained(model_class: Any, model: str, dtype: torch.dtype) -> Any:
    """Load the first weight variant that exists, from safetensors files only.

    Without an explicit `dtype`, transformers keeps a checkpoint's precision while diffusers converts to float32.
    """
    errors = []
    for variant in WEIGHT_VARIANTS:
        try:
            return model_class.from_pretrained(model, use_safetensors=True, variant=variant, dtype=dtype)
        except (OSError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _select_pipeline_class(diffusers: ModuleType, model: str) -> Any:
    """Prefer the checkpoint's own class if it inpaints. `AutoPipelineForInpainting` lacks FLUX Fill."""
    class_name = diffusers.DiffusionPipeline.load_config(model)["_class_name"]
    if own_class := getattr(diffusers, str(class_name), None):
        parameters = inspect.signature(own_class.__call__).parameters
        # Kandinsky's decoders need `image_embeds` from a prior, which the automatic class adds.
        if parameters.keys() >= PIPELINE_INPUTS and "image_embeds" not in parameters:
            return own_class
    return diffusers.AutoPipelineForInpainting


def load_pipeline(model: str, device: torch.device) -> InpaintBatch:
    """Load an inpainting pipeline, in bfloat16 on a GPU that supports it and in float32 elsewhere."""
    use_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    with open_diffusers(model) as diffusers:
        pipeline_class = _select_pipeline_class(diffusers, model)
        pipeline = load_pretrained(pipeline_class, model, torch.bfloat16 if use_bfloat16 else torch.float32).to(device)
    pipeline.set_progress_bar_config(disable=True)
    options = {"strength": 1.0} if "strength" in inspect.signature(pipeline.__call__).parameters else {}

    def inpaint_batch(images: Pixels, masks: Mask, seeds: Sequence[int]) -> Sequence[Any]:
        output = pipeline(
            prompt=[""] * len(images),
            image=[Image.fromarray(image) for image in images],
            mask_image=[Image.fromarray(mask).convert("L") for mask in masks],
            height=masks.shape[1],
            width=masks.shape[2],
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            **options,
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):
            raise RlgcError(f"The safety checker of {model} blanked a result. Remove the photo, or use another --seed.")
        return list(output.images)

    return inpaint_batch
