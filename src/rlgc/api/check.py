"""`rlgc.check`."""

from pathlib import Path

from rlgc.api.calls import wrap_public_call
from rlgc.data.loading import Data, load_data
from rlgc.data.synthesis.embedded import build_demo_forgeries
from rlgc.detectors.checks.runner import Checks, run_checks
from rlgc.detectors.loading import Spec, load_with_options
from rlgc.evaluation.check_visualization import require_visualization_path, write_check_visualization
from rlgc.files import StrPath


@wrap_public_call
def check(
    detector: Spec,
    data: Data | None = None,
    picture: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    tile: int | None = None,
    random: bool = False,
    timeout: float | None = None,
    batch_size: int | None = None,
    device: str = "auto",
) -> Checks:
    """Run the sanity checks that precede every audit. A fault raises `DetectorError`.

    Args:
        detector: As for `load_detector`.
        data: As for `load_data`. By default, embedded forgeries.
        picture: A .png file for a visualization of the detector's inputs and predictions. An existing file is
            replaced only if it is such a visualization.
        weights: As for `load_detector`.
        tile: Run the detector on tiles of this size.
        random: Whether the detector is randomized on purpose.
        timeout: The seconds that a `command:` worker may take for one image.
        batch_size: The maximum number of images in one detector call.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
    """
    if picture:
        require_visualization_path(Path(picture))
    dataset = build_demo_forgeries() if data is None else load_data(data)
    loaded_detector = load_with_options(detector, device, weights=weights, tile=tile, random=random, timeout=timeout)
    loaded_detector.set_batch_size(batch_size)
    checks = run_checks(loaded_detector, dataset, force_capabilities=True, raise_on_crash=True)
    if picture:
        write_check_visualization(Path(picture), loaded_detector, checks.samples)
    return checks
