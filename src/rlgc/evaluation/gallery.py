"""Small visualizations of single results, kept in the run directory so that the report needs no original data."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from rlgc.data.corruptions import resize_image
from rlgc.data.dataset import Dataset
from rlgc.data.sample import Box, Map, Mask, Pixels, Sample, compute_bounding_box
from rlgc.evaluation.aggregation.worst_case import group_results, select_strongest
from rlgc.storage.results import Result
from rlgc.storage.summary import GalleryEntry

IMAGE_COUNT = 12
PANEL_SIZE = 192
MAX_VIEW_SIZE = 768
"""Of a larger image, only the surroundings of the forgery are shown."""


def _select_view(mask: Mask) -> Box:
    if max(mask.shape) <= MAX_VIEW_SIZE:
        return slice(None), slice(None)
    forgery_size = max(span.stop - span.start for span in compute_bounding_box(mask))
    return compute_bounding_box(mask, forgery_size // 2 + 32)


def render_panel(image: np.ndarray, interpolation: int = cv2.INTER_AREA) -> Pixels:
    """Fit `image` into a square with a gray background."""
    scale = PANEL_SIZE / max(image.shape[:2])
    height, width = (max(1, round(length * scale)) for length in image.shape[:2])
    resized = cv2.resize(image, (width, height), interpolation=interpolation)
    panel = np.full((PANEL_SIZE, PANEL_SIZE, 3), 235, np.uint8)
    top, left = (PANEL_SIZE - height) // 2, (PANEL_SIZE - width) // 2
    panel[top : top + height, left : left + width] = np.atleast_3d(resized)
    return panel


def render_map_panel(probabilities: Map) -> Pixels:
    heat_map = cv2.applyColorMap((probabilities * 255).astype(np.uint8), cv2.COLORMAP_INFERNO)
    return render_panel(cv2.cvtColor(heat_map, cv2.COLOR_BGR2RGB))


def render_mask_panel(mask: Mask) -> Pixels:
    return render_panel(mask.astype(np.uint8) * 255)


def render_strip(sample: Sample, clean_map: Map, attacked_image: Pixels, attacked_map: Map) -> Pixels:
    """Return the image, the mask, both maps and the perturbation, amplified to full contrast, side by side."""
    view = _select_view(sample.mask)
    perturbation = resize_image(attacked_image, *sample.mask.shape)[view].astype(np.int16) - sample.image[view]
    gain = max(1, 127 // max(1, np.abs(perturbation).max()))
    amplified = (128 + gain * perturbation).clip(0, 255).astype(np.uint8)
    panels = [
        render_panel(sample.image[view]),
        render_mask_panel(sample.mask[view]),
        render_map_panel(clean_map[view]),
        render_map_panel(attacked_map[view]),
        render_panel(amplified, cv2.INTER_NEAREST),
    ]
    return np.hstack(panels)


def number_images(data: Dataset) -> dict[str, int]:
    """Return the number of each image that gets visualizations, by name."""
    records = data.select_forgeries().select_evenly(IMAGE_COUNT).records
    return {record.name: number for number, record in enumerate(records)}


def get_file_name(number: int, row: Result) -> str:
    return f"gallery/{number:02d}-{row.attacker}.png"


def select_shown_rows(rows: Sequence[Result], max_epsilon: int) -> list[Result]:
    """Return, for each image and attacker, the row of the strongest attack at `max_epsilon`."""
    eligible = (row for row in rows if row.attacker and row.epsilon in (None, max_epsilon))
    strongest = map(select_strongest, group_results(eligible, lambda row: (row.image, row.attacker)).values())
    return [row for row in strongest if row.outcome != "failed"]


def build_entries(rows: Sequence[Result], numbers: Mapping[str, int], max_epsilon: int) -> list[GalleryEntry]:
    return [
        GalleryEntry(
            picture=get_file_name(numbers[row.image], row),
            image=row.image,
            attack=row.attack,
            outcome=row.outcome,
            over_segmented=row.over_segmented,
            queries=row.queries,
            gradients=row.gradients,
            clean=max(row.clean_kappa or 0, 0),
            attacked=max(row.kappa or 0, 0),
            psnr=row.psnr if row.mse else None,
        )
        for row in select_shown_rows([row for row in rows if row.image in numbers], max_epsilon)
    ]
