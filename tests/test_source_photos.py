from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage import data as photos
from toys import make_forgeries, save_image

import rlgc
from rlgc.data import matching
from rlgc.data.corruptions import Jpeg

PHOTOS = [photos.astronaut(), photos.coffee(), photos.chelsea(), photos.immunohistochemistry()]
REGIONS = [photo[50:250, left : left + 200] for photo in PHOTOS for left in (20, 240)]
"""Disjoint regions, which stand for eight photos."""
TRANSFORMS = {
    "lossless": lambda crop, rng: crop,
    "jpeg": lambda crop, rng: Jpeg(int(rng.integers(70, 95)))(crop),
    "resized": lambda crop, rng: cv2.resize(crop, (int(rng.integers(140, 220)),) * 2, interpolation=cv2.INTER_CUBIC),
}


def make_crops(seed, count, transform="lossless"):
    rng, samples = np.random.default_rng(seed), []
    for photo_index, region in enumerate(REGIONS):
        for crop_index in range(count):
            top, left = rng.integers(41, size=2)
            crop = TRANSFORMS[transform](region[top : top + 160, left : left + 160], rng)
            forgery = rlgc.forge_image(crop, "telea", int(rng.integers(2**31)), shares=(0.03, 0.1))
            samples.append(rlgc.Sample(f"{photo_index}/{crop_index}.png", forgery.image, forgery.mask))
    return samples


def get_photo_indices(data):
    return [int(record.name[0]) for record in data.records]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_split_keeps_crops_of_one_photo_on_one_side(transform):
    data = rlgc.load_data(make_crops(0, 3, transform))
    assert len(set(zip(data.group_by_photo(), get_photo_indices(data), strict=True))) == len(REGIONS)
    training, validation = (set(get_photo_indices(part)) for part in data.split_train_validation(8))
    assert (len(training), len(validation), training & validation) == (6, 2, set())


def test_split_groups_forgeries_of_crops_despite_distinct_recorded_sources():
    for sample in make_crops(0, 2):
        save_image(Path("crops", sample.name.replace("/", "-")), sample.image)
    rlgc.forge("crops", "forged", inpainters="telea")
    training, validation = (set(get_photo_indices(part)) for part in rlgc.load_data("forged").split_train_validation(3))
    assert (len(training), len(validation), training & validation) == (6, 2, set())


def test_exclusion_recognizes_crops_in_another_dataset():
    first, second = rlgc.load_data(make_crops(0, 1)), rlgc.load_data(make_crops(1, 1)[:3])
    assert get_photo_indices(first.exclude_photos_of(second)) == [3, 4, 5, 6, 7]
    groups = first.group_by_photo(second)
    assert np.array_equal(groups[:3], groups[8:])


def test_exclusion_recognizes_crop_of_larger_photo():
    whole_photos = rlgc.load_data([rlgc.forge_image(photo, shares=(0.01, 0.02)) for photo in PHOTOS])
    crop = rlgc.load_data([rlgc.forge_image(PHOTOS[1][101:301, 153:353], shares=(0.01, 0.02))])
    assert [sample.name for sample in whole_photos.exclude_photos_of(crop)] == ["00000.png", "00002.png", "00003.png"]


def test_grouping_ignores_shared_watermark_and_mask():
    mask = np.pad(np.ones((60, 60), bool), 70)
    images = [region * ~mask[..., None] for region in REGIONS]
    for image in images:
        cv2.putText(image, "2027-01-07 camera 4", (4, 190), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 2)
    assert len(set(rlgc.load_data([(image, mask) for image in images]).group_by_photo())) == len(REGIONS)


def test_split_depends_on_neither_names_nor_order():
    pairs = make_forgeries(15)
    splits = [rlgc.load_data(data).split_train_validation(8)[1] for data in (pairs, pairs[::-1])]
    first, second = ([record.image_digest for record in split.records] for split in splits)
    assert first == second
    assert len(first) == 3


def test_split_rejects_crops_of_single_photo():
    with pytest.raises(rlgc.RlgcError, match="more photos"):
        rlgc.load_data(make_crops(0, 3)[:3]).split_train_validation(8)


def test_grouping_verifies_bounded_number_of_pairs_per_image(monkeypatch):
    rng, calls = np.random.default_rng(0), []
    textures = [cv2.resize(rng.integers(256, size=(12, 12, 3), dtype=np.uint8), (96, 96)) for _ in range(80)]
    monkeypatch.setattr(matching, "_verify_overlap", lambda *arguments: calls.append(1))
    rlgc.load_data([(texture, np.eye(96, dtype=bool)) for texture in textures]).group_by_photo()
    assert 0 < len(calls) <= matching.MAX_REJECTIONS * len(textures)
