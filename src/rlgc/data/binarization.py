"""Deciding which pixels of a mask are forged. An ambiguous mask raises an error that suggests a `--forged` value."""

import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rlgc.data.sample import Mask, compute_bounding_box
from rlgc.errors import RlgcError

Polarity = str
"""A value of `--forged`: a polarity, a threshold, or a comma-separated list of labels or of colors."""
Channels = NDArray[np.uint8]

HUES = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
}
"""The RGB channels that dominate in each named color, at any brightness."""
COLOR = "|".join([*HUES, "#[0-9a-f]{6}"])
COLOR_LIST = re.compile(rf"({COLOR})(,({COLOR}))*")
NUMBER = r"[0-9]*\.?[0-9]+"
LABEL_LIST = re.compile(rf"{NUMBER}(,{NUMBER})*")
THRESHOLD = re.compile(rf">{NUMBER}")
POLARITIES = ("white", "black")
ALPHA_POLARITIES = ("opaque", "transparent")

FLAT_KERNEL = np.ones((5, 5), np.uint8)
"""A value is flat where it fills this kernel. Soft edges and JPEG ringing do not."""
COLOR_TOLERANCE = 0.2
"""Flat colors that differ by less than this fraction of the mask's range count as one."""
HEX_COLOR_TOLERANCE = 16
MAX_LABELS = 16
JPEG_BLOCK_SIZE = 8
EDGE_KERNEL = np.ones((3, 3), np.uint8)
MIN_PLATEAU_FRACTION = 0.3
"""A mask has a plateau if at least this fraction of its forged pixels is at full intensity."""
MAX_NARROW_EDGE_WIDTH = 12
"""A transition of up to this many pixels is a soft edge whatever its profile."""
MAX_EDGE_WIDTH_FRACTION = 0.25
"""A transition wider than this fraction of the shorter side is a soft edge only if it is a blur around a plateau."""
MAX_TAIL_SLOPE_RATIO = 0.6
"""The slope near the background relative to the slope at the contour is about 0.3 for a blur, and 1 for a ramp."""
MAX_TRANSITION_FRACTION = 0.65
"""The maximum area of all intermediate values, relative to the image."""
MAX_NOISE_FRACTION = 0.1
"""The maximum area of interior pixels that differ from their local median, relative to the forged area."""
MAX_PARTIAL_EDGE_FRACTION = 0.25
"""The maximum length of hard edges that lead to an intermediate value, relative to the perimeter."""
MAX_INTERMEDIATE_FRACTION = 0.05
"""The maximum area of intermediate values away from any edge, relative to the forged area."""
MAX_CUTOUT_FRACTION = 0.25
"""The opaque part of a photo can be a cut-out object only below this fraction of the image."""
MIN_RECTANGLE_FILL = 0.85
"""A region is rectangular if it fills this fraction of its rotated bounding box. An ellipse fills 0.79."""


class AmbiguousMaskError(RlgcError):
    """The forged pixels cannot be determined. The caller prefixes the message with the mask's name."""


def parse_forged(forged: Polarity | int) -> Polarity:
    """Validate a `--forged` value, and return its canonical spelling."""
    value = str(forged).lower().replace(" ", "")
    is_selector = any(pattern.fullmatch(value) for pattern in (COLOR_LIST, LABEL_LIST, THRESHOLD))
    if not is_selector and value not in (*POLARITIES, *ALPHA_POLARITIES):
        raise RlgcError(
            f"--forged {forged} is unknown. Pass white, black, opaque, transparent, a label such as 1, a threshold "
            f"such as '>0', or a color: {', '.join(HUES)} or '#rrggbb'."
        )
    return value


def looks_inverted(mask: Mask) -> bool:
    """Return whether `mask` covers over half of the image or much of its border, which forgeries rarely do."""
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(np.count_nonzero(mask) > mask.size / 2 or np.count_nonzero(border) > 0.3 * border.size)


def _find_flat_pixels(channels: Channels, tolerance: float = 0) -> Mask:
    local_range = cv2.morphologyEx(channels, cv2.MORPH_GRADIENT, FLAT_KERNEL)
    return np.asarray(np.atleast_3d(local_range).max(axis=2) <= tolerance)


def _find_flat_colors(channels: Channels) -> list[list[int]]:
    """Return up to four distinct colors that fill flat regions."""
    tolerance = COLOR_TOLERANCE * int(channels.max())
    remaining = np.atleast_3d(channels)[_find_flat_pixels(channels, tolerance / 16)].astype(np.int16)
    colors: list[list[int]] = []
    while len(remaining) and len(colors) < 4:
        colors.append(remaining[0].tolist())
        remaining = remaining[np.abs(remaining - remaining[0]).max(axis=1) > tolerance]
    return colors


def _select_color(rgb: Channels, color: str) -> Mask:
    if color in HUES:
        brightness = rgb.max(axis=2, keepdims=True)
        dominant = (rgb > brightness // 2) & (brightness > rgb.max() // 4)
        return np.asarray((dominant == HUES[color]).all(axis=2))
    distance = np.abs(rgb - np.array(list(bytes.fromhex(color[1:])), np.int16)).max(axis=2)
    return np.asarray(distance <= HEX_COLOR_TOLERANCE)


def _name_colors(colors: list[list[int]]) -> list[str]:
    """Return a `--forged` value for each color other than black: its hue if that is unique, or else its hex code."""
    palette = np.array([[color for color in colors if max(color) > HEX_COLOR_TOLERANCE]], np.uint8).reshape(1, -1, 3)
    names = [f"'#{bytes(color).hex()}'" for color in palette[0]]
    for hue in HUES if names else ():
        if len(indices := np.flatnonzero(_select_color(palette, hue))) == 1:
            names[indices[0]] = hue
    return names


def _is_label_map(values: NDArray[Any], distinct: NDArray[Any]) -> bool:
    """Return whether a few `distinct` values are class labels, such as 0, 1 and 255, rather than a soft edge."""
    if values.dtype.kind in "iu" and distinct[-1] < MAX_LABELS:
        return True
    relative = (distinct - float(distinct[0])) / (float(distinct[-1]) - float(distinct[0]))
    is_compression_noise = relative[1] < 0.02 and relative[-2] > 0.98
    if len(distinct) > MAX_LABELS or is_compression_noise:
        return False
    # Values close to the maximum, such as 254 and 255, are one label.
    top_rank = int(np.argmax(relative > 1 - COLOR_TOLERANCE))
    ranks = np.minimum(np.searchsorted(distinct, values), top_rank).astype(np.uint8)
    # Each intermediate value of a soft edge or of noise is confined to thin lines.
    if top_rank == 2 and len(distinct) == 3:
        return bool(cv2.erode((ranks == 1).view(np.uint8), EDGE_KERNEL).any())
    return len(np.unique(ranks[_find_flat_pixels(ranks)])) > 2


def is_ignore_index(value: float, label: float) -> bool:
    """Return whether `value` relates to `label` as an ignore index does: 255 to 1, also after division by 255."""
    return value < 0 or value > 254 * label


def describe_labels(distinct: Sequence[float]) -> str:
    """Return the sorted `distinct` values and the `--forged` options for them, the most likely option first."""
    label = next(value for value in distinct if value > 0)
    options = [f"--forged {label:g} if only that label is forged", "--forged '>0' if every positive value is forged"]
    if not any(is_ignore_index(value, label) for value in distinct):
        options.reverse()
    return f"the values {', '.join(f'{value:g}' for value in distinct)}. Pass {', or '.join(options)}."


def _compute_distances(region: Mask) -> NDArray[np.float32]:
    """Return each pixel's chessboard distance to `region`."""
    return np.asarray(cv2.distanceTransform((~region).view(np.uint8), cv2.DIST_C, 3), np.float32)


def _is_ramp(relative: NDArray[np.float32], mask: Mask, is_contour: Mask) -> bool:
    """Return whether the transition from the background is too wide or too linear for a blurred or resized edge."""
    has_plateau = np.count_nonzero(relative > 0.9) >= MIN_PLATEAU_FRACTION * np.count_nonzero(mask)
    if np.count_nonzero((relative > 0.1) & (relative < 0.9)) > MAX_TRANSITION_FRACTION * relative.size:
        return True
    smoothed = cv2.blur(relative, (3, 3))
    slopes = np.hypot(*np.gradient(smoothed))
    contour_slope = float(np.median(slopes[is_contour]))
    if contour_slope * MAX_NARROW_EDGE_WIDTH >= 1:
        return False
    is_tail = (smoothed > 0.02) & (smoothed < 0.15)
    is_linear = not is_tail.any() or float(np.median(slopes[is_tail])) > MAX_TAIL_SLOPE_RATIO * contour_slope
    is_wide = contour_slope * MAX_EDGE_WIDTH_FRACTION * min(relative.shape) < 1
    return (is_wide and is_linear) if has_plateau else (is_wide or is_linear)


def _is_noisy(relative: NDArray[np.float32], forged_area: int) -> bool:
    """Return whether the marked region varies from pixel to pixel away from its boundary."""
    support = cv2.medianBlur((relative > 0.1).view(np.uint8), 5)
    is_interior = cv2.erode(support, np.ones((7, 7), np.uint8)) > 0
    is_outlier = np.abs(relative - cv2.medianBlur(relative, 3)) > 0.1
    return bool(np.count_nonzero(is_interior & is_outlier) > MAX_NOISE_FRACTION * forged_area)


def _is_graded(intensity: Channels, mask: Mask) -> bool:
    """Return whether `intensity` has intermediate values that no soft edge or JPEG noise around `mask` explains."""
    low, high = float(intensity.min()), float(np.percentile(intensity[mask], 90))
    relative = (intensity.astype(np.float32) - low) / (high - low)
    is_high, forged_area = relative > 0.9, int(np.count_nonzero(mask))

    # A hard edge of a binary mask leads to full intensity, unless the region is too thin to reach it.
    is_boundary = _compute_distances(relative < 0.02) == 1
    is_thick = _compute_distances(_compute_distances(relative < 0.1) > 2) <= 2
    is_hard_edge = is_boundary & is_thick & (relative > 0.25)
    partial_edge_length = np.count_nonzero(is_hard_edge & (_compute_distances(is_high) > 2))
    is_contour = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, EDGE_KERNEL) > 0
    # Noise inside the region lengthens the contour, and JPEG noise outside it lengthens the boundary.
    perimeter = min(int(np.count_nonzero(is_contour)) // 2, int(np.count_nonzero(is_boundary)))
    if partial_edge_length > MAX_PARTIAL_EDGE_FRACTION * perimeter:
        return True

    # The steeper the contour, the nearer to it intermediate values must be.
    steps = cv2.morphologyEx(relative, cv2.MORPH_GRADIENT, EDGE_KERNEL)
    contour_step = float(np.percentile(steps[is_contour], 75))
    is_far = _compute_distances(is_contour) > JPEG_BLOCK_SIZE + 1.5 / contour_step
    # A blurred stroke that stays below the threshold has steep sides, unlike a plateau or a ramp.
    is_gradual = cv2.dilate(steps, FLAT_KERNEL) < 0.25 * contour_step
    if np.count_nonzero(is_far & is_gradual & ~is_high & (relative > 0.1)) > MAX_INTERMEDIATE_FRACTION * forged_area:
        return True
    return _is_noisy(relative, forged_area) or _is_ramp(relative, mask, is_contour)


def _suggest_thresholds(values: NDArray[Any]) -> str:
    """Suggest the minimum first if a hard edge separates the marked region from it, and else half the range first."""
    low, high = float(values.min()), float(values.max())
    thresholds = [low, (low + high) / 2]
    boundary_values = values[_compute_distances(values == values.min()) == 1]
    if float(np.median(boundary_values)) - low < 0.1 * (high - low) or np.mean(values == values.min()) < 0.05:
        thresholds.reverse()
    return " or ".join(f"--forged '>{threshold:g}'" for threshold in thresholds)


def _binarize_intensity(values: NDArray[Any], validate: bool) -> Mask:
    """Return where H×W `values` are in the upper half of their range. The range of probabilities is [0, 1]."""
    low, high = values.min(), values.max()
    is_binary = ((values == low) | (values == high)).all()
    if values.dtype.kind == "f" and high <= 1 and not (is_binary and low == 0):
        threshold = 0.5
    else:
        threshold = 0 if low == high else max((float(low) + float(high)) / 2, 0)
    mask = np.asarray(values > threshold)
    if not validate or is_binary or high <= 0:
        return mask
    distinct = np.unique(values)
    if _is_label_map(values, distinct):
        raise AmbiguousMaskError(f"the mask has {describe_labels(distinct.tolist())}")
    intensity = np.rint(values.clip(0) * np.float32(255 / float(high))).astype(np.uint8)
    if low > high / 2 or not mask.any() or len(_find_flat_colors(intensity)) > 2 or _is_graded(intensity, mask):
        raise AmbiguousMaskError(
            f"the mask is graded, with {len(distinct)} values from {low:g} to {high:g}. Pass a threshold for forged "
            f"pixels, such as {_suggest_thresholds(values)}."
        )
    return mask


def _binarize_colors(rgb: Channels, validate: bool) -> Mask:
    """Return where a mask of black and one color has that color."""
    brightness = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    if (rgb[..., 0] == rgb[..., 1]).all() and (rgb[..., 0] == rgb[..., 2]).all():
        return _binarize_intensity(brightness, validate)
    if validate and (len(colors := _find_flat_colors(rgb)) > 2 or brightness.min() > brightness.max() / 2):
        options = " or ".join(f"--forged {name}" for name in _name_colors(colors) or ["red"])
        raise AmbiguousMaskError(
            f"the mask has colors other than black and one more ({', '.join(map(str, colors)) or 'none is flat'}). "
            f"Name the forged color: {options}."
        )
    return _binarize_intensity(brightness, validate)


def _clip_to_brush_opacity(opacity: Channels, background: int) -> Channels:
    """Clip `opacity` to its lowest flat value above `background`, so overlapping translucent strokes count as one."""
    flat_values = opacity[_find_flat_pixels(opacity) & (opacity > background + 16)]
    return np.minimum(opacity, flat_values.min(initial=255))


def _binarize_alpha(opacity: Channels, validate: bool) -> Mask:
    return _binarize_intensity(_clip_to_brush_opacity(opacity, int(opacity.min())), validate)


def _is_rectangular(region: Mask) -> bool:
    """Return whether the outline of `region` is a rectangle at any angle, allowing for rounded corners."""
    contours, _ = cv2.findContours(region.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    outline = max(contours, key=cv2.contourArea)
    _, (width, height), _ = cv2.minAreaRect(outline)
    return cv2.contourArea(outline) >= MIN_RECTANGLE_FILL * width * height


def _binarize_masked_photo(rgb: Channels, alpha: Channels, validate: bool) -> Mask:
    """Return the forged region of a photo with transparency: the erased region, or else a small cut-out object.

    A small opaque rectangle is ambiguous: it is either a cut-out or the original of an outpainted image.
    """
    transparent = _binarize_alpha(255 - alpha, validate)
    opaque = ~transparent
    is_small = opaque.mean() < MAX_CUTOUT_FRACTION
    is_outpainted = opaque[compute_bounding_box(opaque)].all() and not np.ptp(rgb[transparent], axis=0).any()
    if not looks_inverted(transparent) or (is_outpainted and not is_small):
        return transparent
    if is_small and not looks_inverted(opaque) and not _is_rectangular(opaque):
        return opaque
    raise AmbiguousMaskError(
        f"the mask is a photo of which {transparent.mean():.0%} is transparent, and either part could be the forgery. "
        "Pass --forged transparent or --forged opaque."
    )


def _count_colors(colors: Channels) -> NDArray[np.intp]:
    """Return the frequency of each distinct color in a sample of the N×3 `colors`."""
    return np.unique(colors[:: len(colors) // 4096 + 1], axis=0, return_counts=True)[1]


def _binarize_rgba(rgb: Channels, alpha: Channels, validate: bool) -> tuple[Mask, bool]:
    """Return the painted region, and whether the mask is a photo, which has no polarity."""
    # One color may dominate a photo, such as the background of a product photo.
    color_counts = _count_colors(rgb[alpha == alpha.max()])
    if len(color_counts) > (8 if color_counts.max() < color_counts.sum() / 2 else 64):
        return _binarize_masked_photo(rgb, alpha, validate), True
    opacity = _clip_to_brush_opacity(alpha, 0)
    visible = opacity > opacity.max() // 2
    visible_colors = rgb[visible]
    if len(_count_colors(visible_colors)) <= 8 and np.ptp(visible_colors, axis=0).max() > 127:
        return _binarize_colors(rgb * visible[..., None], validate), False
    return _binarize_alpha(alpha, validate), False


def selects_values(forged: Polarity) -> bool:
    """Return whether `forged` refers to stored values, which for a palette image are its indices."""
    return bool(LABEL_LIST.fullmatch(forged) or THRESHOLD.fullmatch(forged))


def binarize_mask(values: NDArray[Any], forged: Polarity, validate: bool = True) -> tuple[Mask, bool]:
    """Return the forged pixels of a mask, and whether its polarity is certain whatever their area.

    Args:
        values: H×W numbers, or H×W×3 or H×W×4 `uint8` colors.
        forged: A value that `parse_forged` returned.
        validate: Check for ambiguous values. The result does not depend on it.
    """
    rgb = values[..., :3] if values.ndim == 3 else None
    has_alpha = values.ndim == 3 and values.shape[2] == 4 and values[..., 3].min() < values[..., 3].max()
    alpha = np.ascontiguousarray(values[..., 3]) if has_alpha else None
    if forged in POLARITIES:
        if rgb is None:
            mask, is_photo = _binarize_intensity(values, validate), False
        elif alpha is None:
            mask, is_photo = _binarize_colors(np.ascontiguousarray(rgb), validate), False
        else:
            mask, is_photo = _binarize_rgba(rgb, alpha, validate)
        return (~mask if forged == "black" and not is_photo else mask), is_photo
    if forged in ALPHA_POLARITIES:
        if alpha is None:
            return np.zeros(values.shape[:2], bool), True
        return _binarize_alpha(alpha if forged == "opaque" else 255 - alpha, validate), True

    if rgb is not None and alpha is not None:
        rgb = rgb * (alpha > 0)[..., None]
    if COLOR_LIST.fullmatch(forged):
        rgb = np.dstack([values] * 3) if rgb is None else rgb
        return np.logical_or.reduce([_select_color(rgb, color) for color in forged.split(",")]), True
    scalars = values if rgb is None else rgb.max(axis=2)
    if THRESHOLD.fullmatch(forged):
        # A mask that is drawn in the alpha channel has its grades there.
        return np.asarray((scalars if alpha is None else alpha) > float(forged[1:])), True
    # torchvision's ToTensor turns the label 1 into 0.00392157.
    matches = [np.isclose(scalars, float(label), rtol=0, atol=1e-6) for label in forged.split(",")]
    return np.logical_or.reduce(matches), True
