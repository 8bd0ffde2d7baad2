"""The visualization that `rlgc check` saves: each sample's image, model input, mask and prediction."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from rlgc.data.sample import Pixels
from rlgc.detectors.checks.samples import CheckSample
from rlgc.detectors.detector import Detector
from rlgc.evaluation.gallery import render_map_panel, render_mask_panel, render_panel
from rlgc.files import require_replaceable, require_suffix, write_atomically
from rlgc.tensors import images_to_tensor, tensor_to_images

SOFTWARE_TAG = "rlgc check"
"""This PNG metadata marks a file that may be replaced."""
ROW_LABELS = ("Image", "Model input (before scaling)", "Mask", "Prediction")


def require_visualization_path(path: Path) -> None:
    require_suffix(path, ".png")
    require_replaceable(path, f"Software\0{SOFTWARE_TAG}".encode())


def _render_model_input(detector: Detector, image: Pixels) -> Pixels:
    if not detector.io_config.tile:
        image = tensor_to_images(detector.adapter.resize_or_pad(images_to_tensor(image[None])).round())[0]
    return render_panel(image[..., ::-1].copy() if detector.io_config.channels == "bgr" else image)


def write_check_visualization(path: Path, detector: Detector, samples: Sequence[CheckSample]) -> None:
    figure = Figure((2 * len(samples) + 0.5, 8.6), layout="constrained")
    grid = figure.subplots(len(ROW_LABELS), len(samples), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, sample in zip(grid.T, samples, strict=True):
        panels = (
            render_panel(sample.image),
            _render_model_input(detector, sample.image),
            render_mask_panel(sample.mask),
            render_map_panel(sample.prediction.map),
        )
        for axes, panel in zip(column, panels, strict=True):
            axes.imshow(panel)
        escaped_name = ascii(sample.name[-24:])[1:-1]  # The default font lacks many scripts.
        column[0].set_title(escaped_name, fontsize=8, parse_math=False)
        column[-1].set_xlabel(f"kappa {sample.kappa:.2f}")
    for axes, label in zip(grid[:, 0], ROW_LABELS, strict=True):
        axes.set_ylabel(label)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": SOFTWARE_TAG})
    write_atomically(path, buffer.getvalue())
