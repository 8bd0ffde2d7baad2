import importlib
import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import toys
from conftest import ROOT
from PIL import Image
from skimage.data import astronaut

import rlgc
from rlgc.data.corruptions import Jpeg
from rlgc.data.images import read_image


@pytest.mark.parametrize("quality", [1, 10, 50, 75, 90, 100])
def test_jpeg_matches_pillow(quality):
    image = astronaut()[203:100:-1, 180:317]
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality)
    assert np.array_equal(Jpeg(quality)(image), Image.open(buffer))


@pytest.mark.filterwarnings("ignore")
def test_sweep_suite_matches_imdlbenco_wrappers():
    runpy.run_path(str(ROOT / "examples" / "imdlbenco_vit.py"))  # IMDLBenCo does not import without its workaround.
    wrappers = importlib.import_module("IMDLBenCo.transforms.robustness_wrapper")
    image = astronaut()[100:228, 180:308] // 2 + 60
    run = rlgc.audit(toys.flatness(), [(image, toys.make_forgery(0, 128, 128)[1])], "run", suite="sweep")
    assert len(run.results) == 18

    def read_result(name):
        return read_image(Path("run/images", name, "00000.png"))

    for size, transform in wrappers.GaussianBlurWrapper([3, 7, 11, 15, 19, 23]):
        assert np.array_equal(read_result(f"blur-{size}"), transform(image=image)["image"])
    for quality, transform in wrappers.JpegCompressionWrapper([50, 60, 70, 80, 90, 100]):
        # The wrapper samples `quality` or `quality - 1`.
        references = (transform(image=image)["image"] for _ in range(40))
        assert any(np.array_equal(read_result(f"jpeg-{quality}"), reference) for reference in references)
    for variance, transform in wrappers.GaussianNoiseWrapper([3, 7, 11, 15, 19, 23]):
        actual = read_result(f"gaussian-{variance}") - image.astype(float)
        expected = transform(image=image)["image"] - image.astype(float)
        assert actual.mean() == pytest.approx(expected.mean(), abs=0.2)
        assert actual.var() == pytest.approx(expected.var(), rel=0.06)
        assert abs(np.corrcoef(actual.reshape(-1, 3).T)[0, 1]) < 0.05
