import shutil
import sys
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from skimage import data as photos
from toys import save_image

import rlgc
from rlgc.data.synthesis.classical import CLASSICAL
from rlgc.data.synthesis.embedded import build_demo_forgeries, build_training_forgeries
from rlgc.data.synthesis.masks import sample_mask

PHOTO = photos.astronaut()[:96, 180:300]


@pytest.mark.parametrize("inpainter", CLASSICAL)
def test_forge_image_modifies_only_masked_pixels_deterministically(inpainter):
    for seed in range(3):
        sample = rlgc.forge_image(PHOTO, inpainter, seed)
        assert np.array_equal(sample.image[~sample.mask], PHOTO[~sample.mask])
        assert 0 < np.abs(sample.image[sample.mask] - PHOTO[sample.mask].astype(int)).mean() < 90
        assert np.array_equal(sample.image, rlgc.forge_image(PHOTO, inpainter, seed).image)


def test_forge_command_writes_loadable_dataset_without_overwriting(cli, tmp_path):
    save_image(tmp_path / "photos" / "a.png", PHOTO)
    save_image(tmp_path / "photos" / "more" / "a.jpg", PHOTO[::-1])
    for out, seed in (("first", 1), ("same", 1), ("other", 2)):
        assert cli("forge", "photos", "--out", out, "--count", 5, "--seed", seed).code == 0
    first, same, other = (rlgc.load_data(out) for out in ("first", "same", "other"))
    assert len(first.select_forgeries()) == 5
    assert first.digest == same.digest != other.digest
    rejected = cli("forge", "photos", "--out", "first")
    assert (rejected.code, "already contains images" in rejected.err) == (2, True)


def test_forge_names_missing_extra(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "patchmatch.patch_match", None)
    result = cli("forge", save_image(tmp_path / "a.png", PHOTO), "--out", "data", "--inpainter", "patchmatch")
    assert (result.code, ".[patchmatch]" in result.err) == (2, True)


def test_embedded_training_forgeries_have_any_size_and_differ_from_demo():
    assert len(build_training_forgeries().exclude_photos_of(build_demo_forgeries())) == len(build_training_forgeries())
    assert {(record.shape, record.forged) for record in build_training_forgeries(80, 300).records} == {
        ((80, 300), True)
    }


@pytest.mark.parametrize("seed", range(12))
def test_mask_area_scales_with_photo(seed):
    rng = np.random.default_rng(seed)
    height, width = np.exp(rng.uniform(np.log(32), np.log(1500), 2)).astype(int)
    fractions = [sample_mask(height, width, rng).mean() for _ in range(12)]
    assert 0.01 <= min(fractions) < 0.06 < max(fractions) <= 0.5


def test_forge_image_inpaints_large_mask_from_context():
    photo = np.broadcast_to(np.linspace(40, 200, 900).astype(np.uint8)[None, :, None], (700, 900, 3)).copy()
    sample = rlgc.forge_image(photo, "biharmonic", shares=(0.1, 0.11))
    assert np.array_equal(sample.image[~sample.mask], photo[~sample.mask])
    assert np.abs(sample.image.astype(int) - photo)[sample.mask].mean() < 3


def test_fsr_error_names_opencv_contrib(monkeypatch):
    monkeypatch.delattr(cv2, "xphoto")
    with pytest.raises(rlgc.RlgcError, match="opencv-contrib"):
        rlgc.forge_image(PHOTO, "fsr")


def write_photos(count):
    for index in range(count):
        save_image(Path("photos", f"{index}.png"), photos.astronaut()[50 * index : 50 * index + 50, 200:268])


def test_forge_records_source_photo_for_validation_split():
    write_photos(10)
    rlgc.forge("photos", "set/forged", count=40, inpainters=["telea", "ns"])
    shutil.copytree("photos", "set/real")
    data = rlgc.load_data("set")
    training, validation = data.split_train_validation(8)
    training_photos, validation_photos = (
        {Path(sample.name).stem.split("_")[0] for sample in part} for part in (training, validation)
    )
    assert (
        len(validation.select_forgeries()),
        len(validation_photos),
        len(training_photos),
        training_photos & validation_photos,
    ) == (8, 2, 8, set())
    assert all(sample.name.endswith(f"_{sample.inpainter}.png") for sample in data.select_forgeries())
    run = rlgc.audit("reference", validation, attacks="jpeg-90")
    assert {name: part["images"] for name, part in run.summary["inpainters"].items()} == {"ns": 4, "telea": 4}


CUSTOM_INPAINTERS = """
import os, typing, numpy as np, torch
if typing.TYPE_CHECKING:
    from numpy.typing import NDArray
def plain(image: NDArray, mask):
    assert not image[mask].any()
    if os.path.exists("stop") and len(os.listdir("resumed")) > 12:
        raise KeyboardInterrupt
    return np.full_like(image, 51)
def factory() -> NDArray:
    return plain
class Net(torch.nn.Module):
    def forward(self, images, masks):
        open("calls", "a").write(f"{len(images)} ")
        return images + 0.2 * masks
def module():
    open("calls", "a").write("load ")
    return Net()
def return_floats(image, mask):
    return image / 255
"""


@pytest.mark.parametrize("name", ["plain", "factory", "module"])
def test_forge_runs_custom_inpainter(name):
    write_photos(4)
    Path("custom.py").write_text(CUSTOM_INPAINTERS)
    rlgc.forge("photos", "set", count=12, inpainters=f"custom.py:{name}")
    data = rlgc.load_data("set")
    assert all((sample.image[sample.mask] == 51).all() and sample.inpainter == f"custom-{name}" for sample in data)
    assert name != "module" or Path("calls").read_text() == "load 6 6 "
    with pytest.raises(rlgc.RlgcError, match="must return RGB uint8"):
        rlgc.forge("photos", "other", inpainters="custom.py:return_floats")


def test_forge_resumes_after_interrupt(caplog):
    write_photos(8)
    Path("custom.py").write_text(CUSTOM_INPAINTERS)
    options = {"count": 24, "inpainters": "custom.py:plain"}
    rlgc.forge("photos", "uninterrupted", **options)
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        rlgc.forge("photos", "resumed", **options)
    Path("stop").unlink()
    rlgc.forge("photos", "resumed", **options)
    assert rlgc.load_data("resumed").digest == rlgc.load_data("uninterrupted").digest
    assert "Keeping 6 existing forgeries" in caplog.text


@pytest.mark.parametrize("inpainter", ["telea", "custom.py:module"])
@pytest.mark.parametrize("suffix", [".png", "_mask.png"])
def test_forge_rewrites_only_deleted_file(inpainter, suffix):
    write_photos(3)
    Path("custom.py").write_text(CUSTOM_INPAINTERS)
    first, second, _ = rlgc.forge("photos", "set", inpainters=inpainter)
    deleted = second.with_name(second.stem + suffix)
    expected, inode = deleted.read_bytes(), first.stat().st_ino
    deleted.unlink()
    rlgc.forge("photos", "set", inpainters=inpainter)
    assert deleted.read_bytes() == expected
    assert first.stat().st_ino == inode


@pytest.mark.parametrize("suffix", [".png", "_mask.png"])
def test_forge_rewrites_empty_or_truncated_file(suffix):
    write_photos(1)
    (image_path,) = rlgc.forge("photos", "set", inpainters="telea")
    path = image_path.with_name(image_path.stem + suffix)
    expected = path.read_bytes()
    for length in (0, 20, len(expected) // 2, len(expected) - 12):
        path.write_bytes(expected[:length])
        rlgc.forge("photos", "set", inpainters="telea")
        assert path.read_bytes() == expected


def build_autoencoder(block_count=2, **config):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * block_count,
        up_block_types=["UpDecoderBlock2D"] * block_count,
        block_out_channels=[8] * block_count,
        norm_num_groups=4,
        latent_channels=4,
        **config,
    )


def test_latent_inpainter_reuses_one_reconstruction_per_photo(monkeypatch):
    from diffusers import AutoencoderKL

    (autoencoder := build_autoencoder()).save_pretrained("vae")
    photo, batch_sizes, encode = photos.astronaut()[:64, 200:272], [], AutoencoderKL.encode
    with torch.no_grad():
        decoded = autoencoder(torch.tensor(photo).permute(2, 0, 1)[None] / 127.5 - 1).sample
    expected = ((decoded[0].permute(1, 2, 0) + 1) * 127.5).clamp(0, 255).numpy()
    monkeypatch.setattr(AutoencoderKL, "encode", lambda self, x: batch_sizes.append(len(x)) or encode(self, x))
    rlgc.forge(save_image(Path("a.png"), photo), "set", count=3, inpainters="latent:vae")
    assert batch_sizes == [1]
    for sample in rlgc.load_data("set"):
        assert np.array_equal(sample.image[~sample.mask], photo[~sample.mask])
        assert np.abs(sample.image - expected)[sample.mask].mean() < 2


def build_text_encoder():
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    config = CLIPTextConfig(
        vocab_size=2, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    tokenizer = CLIPTokenizer({"<|startoftext|>": 0, "<|endoftext|>": 1}, [], model_max_length=4)
    return CLIPTextModel(config), tokenizer


def build_stable_diffusion():
    from diffusers import DDIMScheduler, StableDiffusionInpaintPipeline, UNet2DConditionModel

    unet = UNet2DConditionModel(
        sample_size=8,
        in_channels=9,
        block_out_channels=[8],
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type=None,
        cross_attention_dim=8,
        norm_num_groups=4,
    )
    components = build_autoencoder(4), *build_text_encoder(), unet, DDIMScheduler(), None, None
    return StableDiffusionInpaintPipeline(*components, requires_safety_checker=False)


def build_flux_fill():
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxFillPipeline, FluxTransformer2DModel
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    transformer = FluxTransformer2DModel(
        in_channels=2 * 16 + 4 * 8**2,
        out_channels=16,
        num_layers=1,
        num_single_layers=0,
        attention_head_dim=8,
        num_attention_heads=1,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        guidance_embeds=True,
        axes_dims_rope=(4, 2, 2),
    )
    t5 = T5EncoderModel(T5Config(vocab_size=128, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1))
    autoencoder = build_autoencoder(4, shift_factor=0.1)
    return FluxFillPipeline(
        FlowMatchEulerDiscreteScheduler(), autoencoder, *build_text_encoder(), t5, T5Tokenizer(), transformer
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build_pipeline", "dtype", "variant"),
    [
        (build_stable_diffusion, torch.float32, None),
        (build_stable_diffusion, torch.float16, None),
        (build_stable_diffusion, torch.float16, "fp16"),
        (build_flux_fill, torch.bfloat16, None),
    ],
)
def test_forge_runs_diffusers_pipeline_of_any_precision_and_size_multiple(build_pipeline, dtype, variant, cli):
    build_pipeline().to(dtype).save_pretrained("tiny", variant=variant)
    photo = PHOTO[:35, :42]  # Padding to a multiple of 8 would give a height of 40, which FLUX cannot process.
    save_image(Path("a.png"), photo)
    for out in ("first", "second"):
        result = cli("forge", "a.png", "--out", out, "--count", 2, "--inpainter", "diffusers:tiny")
        assert result.code == 0, result.err
    data = rlgc.load_data("first")
    assert data.digest == rlgc.load_data("second").digest
    for sample in data:
        is_modified = (sample.image != photo).any(2)
        assert is_modified[sample.mask].mean() > 0.9
        assert not is_modified[~sample.mask].any()
        assert sample.inpainter == "diffusers-tiny"


@pytest.mark.filterwarnings("ignore")
def test_forge_does_not_advise_download_for_pipeline_that_cannot_inpaint(cli):
    Path("model").mkdir()
    Path("model/model_index.json").write_text('{"_class_name": "DDPMPipeline"}')
    result = cli("forge", save_image(Path("a.png"), PHOTO), "--out", "set", "--inpainter", "diffusers:model")
    assert (result.code, "DDPMPipeline" in result.err, "hf download" in result.err) == (2, True, False)


def test_forge_names_missing_diffusion_extra_or_model(cli, monkeypatch):
    photo = save_image(Path("a.png"), PHOTO)
    Path("empty").mkdir()
    result = cli("forge", photo, "--out", "set", "--inpainter", "latent:empty")
    assert (result.code, "hf download" in result.err) == (2, True)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    result = cli("forge", photo, "--out", "set", "--inpainter", "latent")
    assert (result.code, ".[diffusion]" in result.err, Path("set").exists()) == (2, True, False)


def test_forge_rejects_resume_after_inpainter_code_changes(cli, tmp_path):
    save_image(tmp_path / "photos" / "a.png", PHOTO)
    for expression, code in (("image", 0), ("image", 0), ("255 - image", 2)):
        (tmp_path / "custom.py").write_text(f"def inpaint(image, mask):\n    return {expression}\n")
        result = cli("forge", "photos", "--out", "forged", "--inpainter", "custom.py:inpaint")
        assert (result.code, "inpainter code" in result.err) == (code, bool(code))


def test_masks_do_not_depend_on_the_thread_count(request):
    request.addfinalizer(partial(cv2.setNumThreads, cv2.getNumThreads()))
    masks = []
    for thread_count in (1, 2):
        cv2.setNumThreads(thread_count)
        masks.append([sample_mask(256, 256, np.random.default_rng(seed)) for seed in range(150)])
    assert np.array_equal(*masks)
