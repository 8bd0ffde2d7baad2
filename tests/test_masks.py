import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFilter
from toys import flatness, get_spec, make_forgery, save_image

import rlgc
from rlgc.data.synthesis.masks import sample_mask

IMAGE, MASK = make_forgery(0, 64, 80)
PHOTO = np.random.default_rng(0).integers(0, 256, IMAGE.shape, np.uint8)
WHITE = MASK * np.uint8(255)
ZEROS, FULL = np.zeros_like(WHITE), np.full_like(WHITE, 255)
RIGHT_HALF = MASK & (np.arange(80) > np.argwhere(MASK)[:, 1].mean())
OUTLINE = cv2.dilate(WHITE, np.ones((5, 5), np.uint8)) > WHITE
ROTATED = Image.Exif()
ROTATED[ExifTags.Base.Orientation] = 6


def stack_channels(*channels):
    return Image.fromarray(np.dstack(channels).astype(np.uint8))


def load_mask(mask, name="a_mask.png", image=IMAGE, forged=None, **save_options):
    save_image(Path("data/a.png"), image)
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(Path("data", name), **save_options)
    return rlgc.load_data("data", forged=forged)[0].mask


MASK_IMAGES = {
    "1-bit": Image.fromarray(MASK),
    "zero-one": Image.fromarray(MASK.astype(np.uint8)),
    "zero-one-16-bit": Image.fromarray(MASK.astype(np.uint16)),
    "16-bit": Image.fromarray(MASK.astype(np.uint16) * 65535),
    "float": Image.fromarray(MASK.astype(np.float32)),
    "rgb": Image.fromarray(WHITE).convert("RGB"),
    "red": stack_channels(WHITE, ZEROS, ZEROS),
    "palette": Image.fromarray(WHITE).convert("P"),
    "soft-edge": Image.fromarray(cv2.GaussianBlur(WHITE, (3, 3), 0.5)),
    "soft-edge-rgb": Image.fromarray(cv2.GaussianBlur(WHITE, (3, 3), 0.5)).convert("RGB"),
    "opaque": stack_channels(WHITE, WHITE, WHITE, FULL),
    "black-in-alpha": stack_channels(ZEROS, ZEROS, ZEROS, WHITE),
    "white-in-alpha": stack_channels(FULL, WHITE),
    "translucent-stroke": stack_channels(FULL, ZEROS, ZEROS, MASK * 77),
    "overlapping-translucent-strokes": stack_channels(FULL, ZEROS, ZEROS, MASK * 77 + RIGHT_HALF * 120),
    "translucent-on-opaque-black": stack_channels(WHITE, WHITE, WHITE, np.where(MASK, 77, 255)),
    "photo-cutout": stack_channels(IMAGE, WHITE),
    "photo-erased": stack_channels(IMAGE, 255 - WHITE),
    "photo-erased-at-partial-opacity": stack_channels(IMAGE, 255 - MASK * 77 - RIGHT_HALF * 120),
}


@pytest.mark.parametrize("name", MASK_IMAGES)
def test_load_data_reads_same_mask_from_file_and_memory(name):
    mask = MASK_IMAGES[name]
    assert np.array_equal(load_mask(mask, "a_mask.tif" if mask.mode == "F" else "a_mask.png"), MASK)
    assert np.array_equal(rlgc.load_data([(Image.fromarray(IMAGE), mask)])[0].mask, MASK)


@pytest.mark.parametrize(("mode", "quality"), [("L", 100), ("L", 75), ("RGB", 30)])
def test_load_data_removes_jpeg_noise_from_mask(mode, quality):
    assert np.array_equal(load_mask(Image.fromarray(WHITE).convert(mode), "a_mask.jpg", quality=quality), MASK)


def test_load_data_applies_exif_orientation_of_mask():
    assert np.array_equal(load_mask(np.rot90(WHITE), exif=ROTATED), MASK)


@pytest.mark.parametrize("sigma", [1, 2, 3])
def test_load_data_thresholds_soft_edge_at_half_range(sigma):
    soft = cv2.GaussianBlur(WHITE, (0, 0), sigma)
    assert np.array_equal(load_mask(soft), soft > 127)


@pytest.mark.parametrize("seed", range(20))
def test_load_data_reads_random_mask_in_any_color_and_bit_depth(seed):
    rng = np.random.default_rng(seed)
    mask = sample_mask(*rng.integers(32, 120, 2), rng)
    colors = np.uint8(rng.integers(1, 256)), np.uint16(rng.integers(1, 2**16)), rng.integers(40, 256, 3, np.uint8)
    image, name = np.zeros((*mask.shape, 3), np.uint8), f"a_mask.{rng.choice(['png', 'tif'])}"
    assert np.array_equal(load_mask(np.multiply.outer(mask, colors[seed % 3]), name, image, "white"), mask)


def build_palette_image(labels):
    image = Image.fromarray(labels.astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[224, 224, 192] * 253])
    return image


IGNORE_INDEX = MASK + OUTLINE * 255
RAMP = MASK * np.interp(np.arange(80), np.argwhere(MASK)[[0, -1], 1], (40, 255))
AMBIGUOUS_MASKS = {
    "ignore-index": (stack_channels(*[IGNORE_INDEX] * 3).convert("L"), "values 0, 1, 255.*--forged 1", "1"),
    "ignore-index-rgb": (stack_channels(*[IGNORE_INDEX] * 3), "values 0, 1, 255.*--forged 1", 1),
    "ignore-index-16-bit": (Image.fromarray((MASK + OUTLINE * 65535).astype(np.uint16)), "--forged 1", "1"),
    "ignore-index-palette": (build_palette_image(IGNORE_INDEX), "--forged 1", "1"),
    "two-labels": (Image.fromarray(MASK.astype(np.uint8) + RIGHT_HALF), "0, 1, 2. Pass --forged '>0'", "1,2"),
    "graded": (Image.fromarray(RAMP.astype(np.uint8)), "graded.*such as --forged '>0'", ">0"),
    "graded-alpha": (stack_channels(FULL, RAMP), "graded.*--forged '>0'", ">0"),
    "green-on-red": (stack_channels(255 - WHITE, WHITE, ZEROS), "--forged red or --forged green", "Green"),
    "dark-and-bright-green": (stack_channels(~MASK * 200, WHITE - RIGHT_HALF * 55, ZEROS), "--forged red", "green"),
    "blue-on-white": (stack_channels(255 - WHITE, 255 - WHITE, FULL), "'#ffffff' or --forged blue", "#0000ff"),
}


@pytest.mark.parametrize("name", AMBIGUOUS_MASKS)
def test_load_data_rejects_ambiguous_mask_until_forged_is_given(name):
    mask, message, forged = AMBIGUOUS_MASKS[name]
    with pytest.raises(rlgc.RlgcError, match=f"a_mask.png.*{message}"):
        load_mask(mask)
    with pytest.raises(rlgc.RlgcError, match=message):
        rlgc.load_data([(IMAGE, mask)])
    assert np.array_equal(load_mask(mask, forged=forged), MASK)
    assert np.array_equal(rlgc.load_data([(IMAGE, mask)], forged=forged)[0].mask, MASK)


@pytest.mark.parametrize(
    "labels", [torch.tensor(IGNORE_INDEX), torch.tensor(IGNORE_INDEX / 255)[None], torch.tensor(MASK - OUTLINE * 100)]
)
def test_load_data_rejects_ignore_index_in_tensor(labels):
    with pytest.raises(rlgc.RlgcError, match="the values") as error:
        rlgc.load_data([(IMAGE, labels)])
    forged = re.search(r"--forged ([\d.]+)", str(error.value))[1]
    assert np.array_equal(rlgc.load_data([(IMAGE, labels)], forged=forged)[0].mask, MASK)


def test_load_data_thresholds_float_tensor_at_one_half():
    masks = torch.tensor(0.1 + 0.8 * np.stack([MASK, np.zeros_like(MASK)]))
    forged, authentic = rlgc.load_data([(IMAGE, masks[0]), (IMAGE[::-1], masks[1])])
    assert np.array_equal(forged.mask, MASK)
    assert not authentic.forged


def test_cli_accepts_suggested_threshold_and_records_it(cli):
    with pytest.raises(rlgc.RlgcError) as error:
        load_mask(RAMP.astype(np.uint8))
    option = shlex.split(re.search(r"--forged '>0'", str(error.value))[0])
    arguments = "audit", "--detector", get_spec("flatness"), "--data", "data", "--attack", "jpeg-90", "--out", "run"
    assert cli(*arguments, *option).code == 0
    assert '">0"' in Path("run/summary.json").read_text()
    assert rlgc.load_data("data", forged=">0").digest != rlgc.load_data("data", forged=">127").digest


def test_load_data_skips_mask_without_forged_label_instead_of_counting_it_authentic():
    data = rlgc.load_data([(IMAGE, MASK * 1), (IMAGE[::-1], WHITE), (IMAGE[:, ::-1], ZEROS)], forged="1")
    assert [(sample.name, sample.forged) for sample in data] == [("00000.png", True), ("00002.png", False)]
    assert "00001.png" in data.left_out[0]


def test_load_data_rejects_unknown_forged_value(data):
    with pytest.raises(rlgc.RlgcError, match="--forged whte is unknown"):
        rlgc.load_data(data, forged="whte")


def test_load_data_takes_transparent_border_of_outpainted_photo():
    alpha = np.pad(np.full((44, 50), 255), ((10, 10), (15, 15)))
    assert np.array_equal(load_mask(stack_channels(IMAGE * (alpha > 0)[..., None], alpha)), alpha == 0)


@pytest.mark.parametrize("variant", ["plain", "cleared", "feathered", "rotated", "white-background"])
def test_load_data_rejects_small_outpainted_photo_until_forged_is_given(variant):
    corners = cv2.boxPoints(((40, 32), (30, 28), 30 if variant == "rotated" else 0))
    alpha = cv2.fillConvexPoly(ZEROS.copy(), corners.astype(np.int32), 255)
    photo = PHOTO * (alpha > 0)[..., None] if variant == "cleared" else PHOTO.copy()
    if variant == "white-background":
        photo[:35] = 255
    if variant == "feathered":
        alpha = cv2.GaussianBlur(alpha, (0, 0), 2)
    with pytest.raises(rlgc.RlgcError, match="--forged transparent or --forged opaque"):
        load_mask(stack_channels(photo, alpha))
    assert np.array_equal(load_mask(stack_channels(photo, alpha), forged="transparent"), alpha < 128)


def test_load_data_takes_small_cutout_object_as_forgery():
    ellipse = cv2.ellipse(ZEROS.copy(), (40, 32), (18, 13), 0, 0, 360, 255, -1)
    assert np.array_equal(load_mask(stack_channels(PHOTO, ellipse)), ellipse > 0)


def write_labeled_masks(values_by_directory):
    """Write one mask per value, and return the expected masks in data set order."""
    masks = []
    for directory, values in values_by_directory.items():
        for value in values:
            image, mask = make_forgery(len(masks))
            save_image(Path("data", directory, f"{len(masks)}.png"), image)
            stored = mask if value is True else mask * np.uint8(value)
            Image.fromarray(stored).save(Path("data", directory, f"{len(masks)}_mask.png"))
            masks.append(mask)
    return masks


@pytest.mark.parametrize(
    "values", [{"a": [1, 1, 1, 255]}, {"a": [1, 1, 1], "b": [255]}, {"a": [1, 1, 1], "real": [255, 255]}]
)
def test_load_data_rejects_mask_of_only_ignore_index_among_zero_one_masks(values):
    masks = write_labeled_masks(values)
    with pytest.raises(rlgc.RlgcError, match=r"3_mask.png: 255 .*values 0, 1, 255. Pass --forged 1"):
        rlgc.load_data("data")
    assert np.array_equal([sample.mask for sample in rlgc.load_data("data", forged="1")], masks[:3])
    assert np.array_equal([sample.mask for sample in rlgc.load_data("data", forged=">0")], masks)


@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_load_data_rejects_tensor_of_only_ignore_index(scale):
    pairs = [(IMAGE, torch.tensor(MASK * scale)), (IMAGE[::-1], torch.tensor(OUTLINE * 255 * scale))]
    with pytest.raises(rlgc.RlgcError, match=r"00001.png: .* ignore index") as error:
        rlgc.load_data(pairs)
    (sample,) = rlgc.load_data(pairs, forged=re.search(r"--forged ([\d.]+)", str(error.value))[1])
    assert np.array_equal(sample.mask, MASK)


@pytest.mark.parametrize(
    "values", [{"a": [1, 255, 255, 255]}, {"a": [1, 1, 1], "b": [255, 255]}, {"a": [True, True, 255]}]
)
def test_load_data_reads_mixed_mask_values_if_255_is_not_ignore_index(values):
    masks = write_labeled_masks(values)
    assert np.array_equal([sample.mask for sample in rlgc.load_data("data")], masks)


def test_load_data_reads_255_as_forged_if_list_labels_image_as_forged():
    masks = write_labeled_masks({"": [1, 255]})
    Path("data/list.txt").write_text("0.png 0_mask.png 1\n1.png 1_mask.png 1\n")
    assert np.array_equal([sample.mask for sample in rlgc.load_data("data/list.txt")], masks)


@pytest.mark.parametrize("value", [254, 240])
def test_load_data_merges_values_close_to_maximum(value):
    assert np.array_equal(load_mask(np.where(RIGHT_HALF, np.uint8(value), WHITE)), MASK)


CANVAS = np.zeros((128, 128), np.uint8)
STROKE_POINTS = [np.array([[15, 20], [60, 90], [110, 40]], np.int32)]
SMALL_SHAPES = {
    "disc": cv2.circle(CANVAS.copy(), (56, 56), 6, 255, -1),
    "stroke": cv2.polylines(CANVAS.copy(), STROKE_POINTS, False, 255, 4),
    "thin-stroke": cv2.polylines(CANVAS.copy(), STROKE_POINTS, False, 255, 2),
}


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_load_data_thresholds_blurred_or_resized_small_shape_at_half_range(shape):
    mask = Image.fromarray(SMALL_SHAPES[shape])
    variants = [mask.filter(ImageFilter.GaussianBlur(radius)) for radius in (1, 2, 4, 8)]
    for size in (16, 32, 64):
        downscaled = mask.resize((size, size), Image.Resampling.BILINEAR)
        variants.append(downscaled.resize(mask.size, Image.Resampling.BILINEAR))
    for soft in map(np.asarray, variants):
        assert np.array_equal(load_mask(soft, image=np.dstack([CANVAS] * 3)), soft > soft.max() / 2)


ROWS, COLUMNS = np.indices(CANVAS.shape)
RADII = np.hypot(ROWS - 64, COLUMNS - 64)
NOISE = np.random.default_rng(0).random(CANVAS.shape)
GRADED_MASKS = {
    "cone": ((1 - RADII / 25).clip(0) * 255, ">127.5"),
    "wide-ramp": (np.interp(COLUMNS, (20, 100), (0, 255)), ">127.5"),
    "plateau": ((RADII < 30) * np.where(COLUMNS < 64, 100 + ROWS / 2, 255), ">0"),
    "noise": ((RADII < 30) * (128 + 127 * NOISE), ">0"),
    "smooth-noise": (cv2.normalize(cv2.GaussianBlur(NOISE, (0, 0), 3), None, 0, 255.5, cv2.NORM_MINMAX), ">127.5"),
}


@pytest.mark.parametrize("name", GRADED_MASKS)
def test_load_data_rejects_graded_mask_and_suggests_likely_threshold_first(name):
    values, threshold = GRADED_MASKS[name]
    with pytest.raises(rlgc.RlgcError, match=f"graded.*such as --forged '{threshold}'"):
        load_mask(values.astype(np.uint8), image=np.dstack([CANVAS] * 3))


def test_load_data_rejects_half_transparent_photo_until_forged_is_given():
    ellipse = cv2.ellipse(ZEROS.copy(), (40, 32), (34, 26), 0, 0, 360, 255, -1)
    mask = stack_channels(IMAGE, ellipse)
    with pytest.raises(rlgc.RlgcError, match="--forged transparent or --forged opaque"):
        load_mask(mask)
    assert np.array_equal(load_mask(mask, forged="opaque"), ellipse > 0)
    assert np.array_equal(load_mask(mask, forged="transparent"), ellipse == 0)


def test_load_data_resizes_mask_with_same_aspect_ratio_and_warns(caplog):
    image = IMAGE.repeat(2, 0).repeat(2, 1)
    assert np.array_equal(load_mask(WHITE, image=image), MASK.repeat(2, 0).repeat(2, 1))
    assert "a_mask.png: the mask is 80×64" in caplog.text
    assert np.array_equal(rlgc.load_data([(IMAGE, MASK.repeat(3, 0).repeat(3, 1))])[0].mask, MASK)
    with pytest.raises(rlgc.RlgcError, match="aspect ratio"):
        load_mask(WHITE[:, :76], image=image)


@pytest.mark.parametrize("name", ["masks/a.npz", "a_mask.npz", "masks/a.npy"])
def test_load_data_reads_numpy_mask(name):
    save_image(Path("data/a.png"), IMAGE)
    Path("data/masks").mkdir()
    (np.savez_compressed if name.endswith("z") else np.save)(Path("data", name), MASK)
    assert np.array_equal(rlgc.load_data("data")[0].mask, MASK)


class FileCreator:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_load_data_never_unpickles_numpy_mask():
    save_image(Path("data/a.png"), IMAGE)
    np.savez("data/a_mask.npz", np.array([FileCreator()]))
    with pytest.raises(rlgc.RlgcError, match="pickled"):
        rlgc.load_data("data")
    assert not Path("unpickled").exists()


def test_load_data_inverts_masks_if_black_is_forged():
    assert np.array_equal(load_mask(255 - WHITE, forged="black"), MASK)


def test_audit_rejects_one_inverted_mask_only_if_detector_contradicts_it(data):
    image, mask = make_forgery(3)
    save_image(data / "3_mask.png", ~mask)
    with pytest.raises(rlgc.RlgcError, match=r"(?s)3_mask\.png.*--forged white"):
        rlgc.audit(flatness(), data, attacks="jpeg-90")
    assert rlgc.audit(flatness(), data, attacks="jpeg-90", forged="white").summary["clean"]["found"] == 4
    image[:, :40] = 100
    save_image(data / "3.png", image)
    save_image(data / "3_mask.png", mask | (np.arange(64) < 40))
    assert rlgc.audit(flatness(), data, attacks="jpeg-90").summary["clean"]["found"] == 5


def test_load_data_rejects_dataset_with_half_of_its_masks_inverted(data):
    for index in range(3):
        assert len(rlgc.load_data(data)) == 5
        save_image(data / f"{index}_mask.png", ~make_forgery(index)[1])
    with pytest.raises(rlgc.RlgcError, match="--forged black"):
        rlgc.load_data(data)
