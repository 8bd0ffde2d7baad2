import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from toys import make_forgery, save_image

import rlgc
from rlgc.data.images import read_image, write_png

IMAGE, MASK = make_forgery(0, 64, 80)
GRAY = IMAGE[..., 0]


def build_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


IMAGE_FILES = {
    "a.tif": (Image.fromarray(IMAGE), {}),
    "a.bmp": (Image.fromarray(IMAGE), {}),
    "a.webp": (Image.fromarray(IMAGE), {"lossless": True}),
    "gray.png": (Image.fromarray(GRAY), {}),
    "palette.png": (Image.fromarray(GRAY).convert("P"), {}),
    "alpha.png": (Image.fromarray(IMAGE).convert("RGBA"), {}),
    "16.png": (Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
    "16.tif": (Image.fromarray(GRAY.astype(np.uint16) * 257), {}),
    "32.tif": (Image.fromarray(GRAY.astype(np.int32)), {}),
    "rotated.png": (Image.fromarray(np.rot90(IMAGE)), {"exif": build_exif(6)}),
    "rotated.tif": (Image.fromarray(np.rot90(IMAGE)), {"exif": build_exif(6)}),
}


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_read_image_returns_same_pixels_for_every_format(name):
    image, options = IMAGE_FILES[name]
    image.save(name, **options)
    assert np.array_equal(read_image(Path(name)), IMAGE)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_scales_16_bit_color(name):
    cv2.imwrite(name, IMAGE.astype(np.uint16) * 257)
    assert np.array_equal(read_image(Path(name)), IMAGE)


@pytest.mark.parametrize("channels", [1, 3])
def test_read_image_rejects_12_bit_values_in_16_bit_file(channels):
    cv2.imwrite("a.png", IMAGE[..., :channels].astype(np.uint16) * 16)
    with pytest.raises(rlgc.RlgcError, match="bit depth"):
        read_image(Path("a.png"))


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("size", [11_000, 50_000])
def test_read_image_rejects_oversized_file_from_header(size):
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "PNG")
    png = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", size, size) + png[24:29]
    Path("huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(rlgc.RlgcError, match="more than 120 megapixels"):
        read_image(Path("huge.png"))


def test_read_image_tolerates_exif_value_of_wrong_type():
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 2, 274, 3, 1, 6) + resolution_as_text + bytes(4)
    assert read_image(save_image(Path("a.jpg"), IMAGE, exif=exif)).shape == (80, 64, 3)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, ::2], np.s_[..., 0]])
def test_write_png_round_trips_pixels_and_text_through_pillow(index):
    pixels = np.random.default_rng(0).integers(256, size=(33, 47, 3), dtype=np.uint8)[index]
    text = {"Comment": "plain", "Inpainter": "修复"}
    write_png(Path("out/a.png"), pixels, text)
    with Image.open("out/a.png") as file:
        assert file.info == text
        assert np.array_equal(file, pixels)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_load_data_aligns_mask_with_shown_or_stored_pixels(orientation, suffix):
    with Image.open(save_image(Path("reference.png"), IMAGE, exif=build_exif(orientation))) as file:
        shown = np.array(ImageOps.exif_transpose(file))
    save_image(Path(f"data/a.{suffix}"), IMAGE, exif=build_exif(orientation))
    is_ambiguous = orientation < 5
    for mask_orientation, image in (("stored", IMAGE), ("shown", shown)):
        gray = image[..., 0]
        mask = (gray == GRAY[MASK][0]) & (cv2.blur(gray, (2, 2)) == gray)
        save_image(Path("data/a_mask.png"), mask)
        if is_ambiguous:
            with pytest.raises(rlgc.RlgcError, match="--mask-orientation"):
                rlgc.load_data("data")
        (sample,) = rlgc.load_data("data", mask_orientation=mask_orientation if is_ambiguous else None)
        assert np.array_equal(sample.image, image)
        assert np.array_equal(sample.mask, mask)


def test_load_data_lists_all_errors_in_one_message(data):
    (data / "0.png").write_bytes((data / "0.png").read_bytes()[:900])
    (data / "1_mask.png").unlink()
    save_image(data / "2_mask.png", MASK)
    save_image(data / "4_mask.png", np.repeat(np.array([0, 0, 1, 2], np.uint8), 16)[None].repeat(64, 0))
    with pytest.raises(rlgc.RlgcError) as error:
        rlgc.load_data(data)
    assert "0.png: not a readable" in str(error.value)
    assert "1.png: no mask" in str(error.value)
    assert "2_mask.png: the mask is 80×64" in str(error.value)
    assert "4_mask.png: the mask has the values 0, 1, 2" in str(error.value)


def test_load_data_reads_public_datasets(shared):
    assert len(rlgc.load_data(shared / "forgeries" / "migan-object")) == 6
    assert len(rlgc.load_data(shared / "forgeries" / "rlgc-authors" / "samples")) == 14
    with pytest.raises(rlgc.RlgcError, match="--forged black"):
        rlgc.load_data(shared / "forgeries" / "migan-freeform")
