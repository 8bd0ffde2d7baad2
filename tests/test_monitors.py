from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import toys
from PIL import Image, ImageDraw, ImageFont
from skimage import data as photos

import rlgc
from rlgc.data.images import list_image_files, read_image
from rlgc.monitors import blacklight

PHOTO = photos.astronaut()[:128, :160]
DISTINCT_PHOTOS = [
    cv2.resize(source[top : top + 140, left : left + 140], (256, 256))
    for source in (
        photos.astronaut(),
        photos.coffee(),
        photos.chelsea(),
        photos.rocket(),
        photos.immunohistochemistry(),
    )
    for top in (0, 150)
    for left in (0, 150, 300)
]
for_both_monitors = pytest.mark.parametrize("monitor_class", [rlgc.QueryMonitor, rlgc.Blacklight])


def make_noise(seed, shape=(48, 40, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def flip_one_bit(image):
    copy = image.copy()
    copy[5, 5] ^= 1
    return copy


@pytest.mark.parametrize("shape", [PHOTO.shape, (128, 1, 3), (1, 160, 1), (1, 1, 1)])
def test_query_monitor_flags_any_perturbation_within_epsilon(shape):
    perturbation = np.random.default_rng(0).choice([-8, 8], shape)
    first, second = ((PHOTO + sign * perturbation).clip(0, 255).astype(np.uint8) for sign in (1, -1))
    for earlier in (PHOTO, second):
        monitor = rlgc.QueryMonitor()
        assert [monitor.observe(earlier), monitor.observe(first)] == [False, True]


def add_impulse_noise(image):
    rng = np.random.default_rng(0)
    return np.where(rng.random((*image.shape[:2], 1)) < 0.02, make_noise(1, image.shape), image)


@pytest.mark.parametrize("gain", [1, 0.15])
@pytest.mark.parametrize(
    "transform",
    [
        lambda image: np.roll(image, (11, -7), (0, 1)),
        lambda image: np.pad(image, ((40, 0), (8, 60), (0, 0))),
        lambda image: np.pad(image, ((16, 16), (16, 16), (0, 0)), "reflect"),
        lambda image: image[::-1],
        lambda image: image[:, ::-1],
        lambda image: cv2.resize(image, (150, 400)),
        add_impulse_noise,
        lambda image: image // 8 * 7 + 2,
    ],
)
def test_query_monitor_flags_transformed_copy_among_other_photos(transform, gain):
    images = [(gain * image).astype(np.uint8) for image in DISTINCT_PHOTOS]
    monitor = rlgc.QueryMonitor(seed=0)
    assert not any(monitor.observe(image) for image in images)
    assert sum(monitor.observe(transform(image)) for image in images[:18]) >= 17


def test_query_monitor_flags_copy_with_small_patch():
    monitor = rlgc.QueryMonitor(seed=0)
    assert not any(monitor.observe(image) for image in DISTINCT_PHOTOS)
    copies = [cv2.rectangle(image.copy(), (101, 61), (136, 96), (30, 200, 90), -1) for image in DISTINCT_PHOTOS[:18]]
    assert sum(map(monitor.observe, copies)) >= 17


@for_both_monitors
def test_monitor_treats_channels_first_like_channels_last(monitor_class):
    monitor = monitor_class(seed=0)
    assert not any(monitor.observe(image.transpose(2, 0, 1)) for image in DISTINCT_PHOTOS)
    assert monitor.observe(flip_one_bit(DISTINCT_PHOTOS[0]))


@pytest.mark.parametrize("shape", [(8, 40, 40), (2, 3, 40, 40), (0, 40, 3)])
def test_monitor_rejects_array_that_is_not_one_image(shape):
    with pytest.raises(rlgc.RlgcError, match="one uint8 image"):
        rlgc.QueryMonitor().observe(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(("size", "offset"), [(96, 80), (80, 4)])
def test_query_monitor_passes_different_insets_on_one_background(size, offset):
    images = [DISTINCT_PHOTOS[1].copy() for _ in range(12)]
    for image, inset in zip(images, DISTINCT_PHOTOS[2:14], strict=True):
        image[offset : offset + size, offset : offset + size] = cv2.resize(inset, (size, size))
    monitor = rlgc.QueryMonitor(seed=0)
    assert not any(monitor.observe(image) for image in images)
    assert all(monitor.observe(np.roll(image, 7, axis=1)) for image in images)


def render_text_page(seed):
    rng, page = np.random.default_rng(seed), Image.new("RGB", (256, 256), "white")
    for top in range(12, 236, 20):
        line = "".join(rng.choice(list("etaoinshrdlu  "), 48))
        ImageDraw.Draw(page).text((12, top), line, "black", ImageFont.load_default(12))
    return np.array(page)


def test_query_monitor_passes_different_pages_of_text():
    monitor, pages = rlgc.QueryMonitor(seed=0), [render_text_page(seed) for seed in range(12)]
    assert not any(monitor.observe(page) for page in pages)
    assert all(monitor.observe(page[:, ::-1]) for page in pages[:4])


def test_query_monitor_repeats_first_result_for_exact_repeat():
    monitor = rlgc.QueryMonitor()
    queries = PHOTO, PHOTO, flip_one_bit(PHOTO), PHOTO, flip_one_bit(PHOTO)
    assert [monitor.observe(query) for query in queries] == [False, False, True, False, True]


@for_both_monitors
def test_monitor_evicts_oldest_query_beyond_capacity(monitor_class):
    monitor, images = monitor_class(capacity=4), [make_noise(seed, (20 + seed, 30, 3)) for seed in range(6)]
    assert not any(monitor.observe(image) for image in images)
    assert [monitor.observe(flip_one_bit(images[index])) for index in (5, 0)] == [True, False]


@for_both_monitors
def test_monitor_flags_exactly_one_of_two_concurrent_copies(monitor_class):
    monitor, images = (
        monitor_class(),
        [variant for seed in range(150) for variant in (make_noise(seed), flip_one_bit(make_noise(seed)))],
    )
    with ThreadPoolExecutor(8) as pool:
        flags = np.array(list(pool.map(monitor.observe, images)))
    assert (flags.reshape(-1, 2).sum(1) == 1).all()


@pytest.mark.parametrize(
    ("monitor_class", "divisor"), [(rlgc.Blacklight, 1), *((rlgc.QueryMonitor, n) for n in (1, 6, 16))]
)
def test_monitor_has_no_false_positive_on_distinct_photos(monitor_class, divisor, shared):
    monitor, paths = (
        monitor_class(seed=0),
        [p for part in ("train", "val") for p in list_image_files(shared / "photos" / part)],
    )
    assert len(paths) == 370
    assert not any(monitor.observe(read_image(path) // divisor) for path in paths)


def test_blacklight_fingerprint_matches_reference_implementation():
    monitor, values = rlgc.Blacklight(seed=3), make_noise(0, (120, 100, 3)).ravel()  # Two chunks.
    salt = np.concatenate([blacklight._generate_salt(monitor._secret, index) for index in range(2)])[: len(values)]
    quantized = [
        int((int(value) + int(salt_value)) % 255 / 50 + 0.5) for value, salt_value in zip(values, salt, strict=True)
    ]
    powers = [pow(blacklight.HASH_BASE, 50 - index, 2**64) for index in range(50)]
    windows = (quantized[start : start + 50] for start in range(len(values) - 49))
    hashes = {
        sum((value + 1) * power for value, power in zip(window, powers, strict=True)) % 2**64 for window in windows
    }
    assert monitor._compute_fingerprint(values.reshape(120, 100, 3)) == set(sorted(hashes)[-50:])


def test_audit_records_first_flagged_query_of_each_monitor():
    results = rlgc.audit(
        toys.build_robust_module(),
        toys.make_forgeries(2, height=160, width=160),
        attacks=["rlgc", "stripes"],
        train_queries=0,
        queries=2,
    ).results
    assert [(row.monitor_flags_at, row.blacklight_flags_at) for row in results] == [(2, 2), (2, None)] * 2
