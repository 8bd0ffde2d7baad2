import pytest
import torch
import toys
from safetensors.torch import load_file

import rlgc
from rlgc.metrics import ConfusionCounts
from rlgc.optimization.checkpoints import Checkpoint
from rlgc.storage.weights import BUNDLED
from rlgc.training.augmentation import corrupt_backgrounds


def test_interrupted_detector_training_resumes_and_fits_a_score(monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda checkpoint: True)
    data = toys.make_forgeries(12)
    options = {"arch": "unet", "steps": 30, "crop": 32, "score": True}
    resumed_steps = []

    def interrupt_training(stage, completed, total):
        if stage == "Training the detector" and completed == 20:
            raise KeyboardInterrupt

    def record_step(stage, completed, total):
        if stage == "Training the detector":
            resumed_steps.append(completed)

    rlgc.train_detector(data, "uninterrupted.safetensors", **options)
    with pytest.raises(KeyboardInterrupt):
        rlgc.train_detector(data, "resumed.safetensors", progress=interrupt_training, **options)
    rlgc.train_detector(data, "resumed.safetensors", progress=record_step, **options)

    expected, resumed = load_file("uninterrupted.safetensors"), load_file("resumed.safetensors")
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert resumed_steps == list(range(20, 31))
    detector = rlgc.load_detector("resumed.safetensors")
    assert detector.predict(toys.make_forgery(50)[0]).score > 0.8
    assert detector.predict(toys.make_authentic_image(0)[0]).score < 0.2


def test_corrupt_backgrounds_changes_only_authentic_pixels():
    torch.manual_seed(0)
    images = torch.randint(256, (6, 3, 32, 32)).float()
    masks = (torch.arange(32) < 16).float().expand(6, 1, 32, 32)
    is_changed = corrupt_backgrounds(images, masks, fraction=1) != images
    assert not is_changed[..., :16].any()
    assert is_changed[..., 16:].float().mean() > 0.8


def test_diffusion_detector_is_small_and_detects_real_inpainting(shared):
    detector = rlgc.load_detector("reference-diffusion")
    forgeries = rlgc.load_data(shared / "forgeries" / "diffusion")
    kappas = [ConfusionCounts.from_map(detector(sample.image), sample.mask).kappa for sample in forgeries]
    assert (BUNDLED / "reference-diffusion.safetensors").stat().st_size < 2_000_000
    assert sum(kappa >= 0.5 for kappa in kappas) >= 8
