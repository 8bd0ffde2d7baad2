"""Tiny detectors and forgeries: gray noise with a flat, inpainted square."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import rlgc

FILE = Path(__file__)


def get_spec(name):
    return f"{FILE}:{name}"


def make_forgery(seed, height=64, width=64, grain=1):
    rng = np.random.default_rng(seed)
    level = rng.integers(80, 170)
    image = np.repeat(level + rng.integers(-40, 41, (height, width, 1)), 3, axis=2).astype(np.uint8)
    image = image.repeat(grain, 0).repeat(grain, 1)[:height, :width].copy()
    mask = np.zeros((height, width), bool)
    top, left = rng.integers(6, height - 32), rng.integers(6, width - 32)
    mask[top : top + 26, left : left + 26] = True
    image[mask] = level
    return image, mask


def make_forgeries(count, first=0, **size):
    return [make_forgery(seed, **size) for seed in range(first, first + count)]


def make_authentic_image(seed, detail=40):
    rng = np.random.default_rng([1, seed])
    return np.repeat(120 + rng.integers(-detail, detail + 1, (64, 64, 1)), 3, axis=2).astype(np.uint8), None


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array.astype(np.uint8) * 255 if array.dtype == bool else array).save(path, **options)
    return path


def write_dataset(directory, count, first=0):
    for index, (image, mask) in enumerate(make_forgeries(count, first)):
        save_image(directory / f"{index}.png", image)
        save_image(directory / f"{index}_mask.png", mask)
    return directory


def apply_blur(maps, size=3):
    return F.avg_pool2d(maps, size, 1, size // 2, count_include_pad=False)


class Flatness(nn.Module):
    """Detects flat regions. It resists noise within epsilon 4, but not a tint of blue over green."""

    def __init__(self, tint=3.0):
        super().__init__()
        self.tint = nn.Parameter(torch.tensor(tint))
        self.images_seen = 0

    def logits(self, images):
        values = images * 255
        detail = apply_blur((values - apply_blur(values)).abs().mean(1, keepdim=True))
        return 4 * torch.tanh((7 - detail) / 2) - self.tint * apply_blur(values[:, 2:] - values[:, 1:2], 7)

    def forward(self, images):
        self.images_seen += len(images)
        return self.logits(images).sigmoid()


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *images, **named):
        return self.function(*images, **named)


def flatness():
    """The detectors in tests/stored name this factory."""
    return Flatness()


def build_robust_module():
    return Flatness(tint=0.0)


class Scored(nn.Module):
    """A tint of blue over green evades the map. The score ignores that, and red over green evades it."""

    def __init__(self):
        super().__init__()
        self.map, self.flat = Flatness(), Flatness(tint=0.0)

    def forward(self, images):
        redness = apply_blur(255 * (images[:, :1] - images[:, 1:2]), 7)
        evidence = apply_blur(self.flat.logits(images), 9) - 2.5 * redness
        return self.map(images), evidence.amax((1, 2, 3))


def build_scored_detector():
    return rlgc.load_detector(Scored(), output=0, score_output=1, score_activation="sigmoid")


def build_noise_sensitive_module():
    """Any noise evades it."""
    return FunctionModule(
        lambda x: (6 - 12 * apply_blur((255 * (x - apply_blur(x))).square().add(0.01).sqrt().mean(1, True))).sigmoid()
    )


def build_detached_module():
    module = build_robust_module()
    return FunctionModule(lambda images: module(images.detach()))


def build_rounding_module():
    module = build_robust_module()
    return FunctionModule(lambda images: module((images * 255).round() / 255))


def build_robust_function():
    return to_function(build_robust_module())


def build_all_positive_function():
    return lambda image: np.ones(image.shape[:2])


def to_function(module):
    def detect(image):
        with torch.no_grad():
            return module(torch.tensor(image).permute(2, 0, 1)[None].contiguous() / 255)[0, 0].numpy()

    return detect


def build_function():
    return to_function(Flatness())


def build_all_negative_function():
    return lambda image: np.zeros(image.shape[:2])


def build_logit_module():
    return FunctionModule(Flatness().logits)


def build_nan_function():
    return lambda image: np.full(image.shape[:2], np.nan)


def build_wrong_shape_function():
    return lambda image: np.zeros((8, 8))


def build_drifting_module(rate=0.05):
    module = Flatness()
    return FunctionModule(lambda images: module(images) * (1 - rate) ** module.images_seen)


class SignallingFlatness(Flatness):
    """Sends its own process a signal once it has seen as many images as the environment says."""

    def forward(self, images):
        if self.images_seen >= int(os.environ.get("SIGNAL_AFTER_IMAGES", 10**9)):
            os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL_NAME", "SIGKILL")))
        return super().forward(images)


def build_signalling_module():
    return SignallingFlatness()


def build_tint_policy(*tints, goal="hide"):
    """Each sub-policy shifts blue against green by one of `tints`. A positive tint evades `Flatness`."""
    # Imported here, since the benchmarks load this file under earlier releases too.
    from rlgc.learning.policy import Policy, build_sub_policy
    from rlgc.storage.headers import PolicyConfig

    sub_policies = [build_sub_policy(PolicyConfig()) for _ in tints]
    with torch.no_grad():
        for sub_policy, tint in zip(sub_policies, tints, strict=True):
            sub_policy.head.bias[4:8], sub_policy.head.bias[8:] = -tint, tint
    return Policy.untrained(PolicyConfig(goal=goal)).with_sub_policies(sub_policies)
