"""Rebuilds the bundled weights from a directory of authentic photos: make weights PHOTOS=… [ONLY=name]"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import torch
from family import FAMILY
from hardened import train_cascade
from pretrain import pretrain
from safetensors.torch import load_file, save_file
from torch import nn

import rlgc
from rlgc.cli.display import show_progress
from rlgc.data.dataset import Dataset
from rlgc.devices import seed_torch
from rlgc.learning.policy import BUNDLED_POLICIES, PAIRED
from rlgc.progress import Progress
from rlgc.storage.headers import PolicyGoal
from rlgc.storage.weights import BUNDLED
from rlgc.tensors import to_channels_last
from rlgc.training.detector_training import DetectorTrainer, DetectorTraining

CREDIT = "Trained on Flickr photos under CC BY 2.0, as cropped and resized for the NIPS 2017 adversarial competition."
REFERENCE_STEPS, DIFFUSION_STEPS = 7000, 16_000
POLICY_EPISODES = {"hide": 12_000, "flood": 1500}


def forge_classical(photos: Path, work_directory: Path) -> Dataset:
    """Forge each photo once per inpainter. PatchMatch is omitted: small networks learn only false positives from it."""
    directory = work_directory / "forgeries" / "classical"
    rlgc.forge(photos, directory, count=1360, inpainters=["telea", "ns", "biharmonic", "fsr"], seed=1)
    return rlgc.load_data(directory)


def forge_latent(photos: Path, work_directory: Path) -> Dataset:
    directory = work_directory / "forgeries" / "latent"
    rlgc.forge(photos, directory, count=1360, inpainters="latent", seed=2)
    return rlgc.load_data(directory)


def exclude_fsr(data: Dataset) -> Dataset:
    return data.select_records(record for record in data.records if not record.name.endswith("_fsr.png"))


def train_family_detector(name: str, data: Dataset, work_directory: Path, progress: Progress) -> nn.Module:
    recipe, path = FAMILY[name], work_directory / "family" / f"{name}.safetensors"
    with seed_torch(0):
        network = to_channels_last(recipe.build_network())
    if not path.exists():
        config = DetectorTraining(recipe.steps, learning_rate=recipe.learning_rate, bfloat16_on_cpu=recipe.bfloat16)
        DetectorTrainer(network, data, config, partial(recipe.augment, network)).train(progress)
        path.parent.mkdir(exist_ok=True)
        save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def build_reference(photos: Path, output_path: Path, progress: Progress) -> None:
    data = forge_classical(photos, output_path.parent)
    rlgc.train_detector(data, output_path, steps=REFERENCE_STEPS, device="cpu", credit=CREDIT, progress=progress)


def build_diffusion(photos: Path, output_path: Path, progress: Progress) -> None:
    data = forge_latent(photos, output_path.parent)
    rlgc.train_detector(
        data, output_path, arch="unet", steps=DIFFUSION_STEPS, device="cpu", credit=CREDIT, progress=progress
    )


def build_policy(goal: PolicyGoal, photos: Path, output_path: Path, progress: Progress) -> None:
    work_directory = output_path.parent
    classical, latent = forge_classical(photos, work_directory), forge_latent(photos, work_directory)
    family = {}
    for name, recipe in FAMILY.items():
        classical_subset = classical if recipe.textured else exclude_fsr(classical)
        family[name] = train_family_detector(
            name, latent if recipe.latent else classical_subset, work_directory, progress
        )
    policy_config = PAIRED.model_copy(update={"goal": goal})
    policy = pretrain(policy_config, family, classical, latent, POLICY_EPISODES[goal], progress)
    policy.training = policy.training.model_copy(update={"credit": CREDIT})
    policy.save(output_path)


def build_hardened(photos: Path, output_path: Path, progress: Progress) -> None:
    train_cascade(photos, forge_classical(photos, output_path.parent), output_path, CREDIT, progress)


BUILDERS = {
    "reference": build_reference,
    "reference-diffusion": build_diffusion,
    **{path.stem: partial(build_policy, goal) for goal, path in BUNDLED_POLICIES.items()},
    "reference-hardened": build_hardened,
}


def main(photos: Path, work_directory: Path, only: list[str] | None) -> None:
    """Install each file as soon as it is built, because a later one may be initialized from it."""
    torch.set_num_threads(1)
    with show_progress() as progress:
        for name in only or BUILDERS:
            BUILDERS[name](photos, output_path := work_directory / f"{name}.safetensors", progress)
            shutil.copy(output_path, BUNDLED / output_path.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--work", dest="work_directory", type=Path, default=Path("work"))
    parser.add_argument("--only", action="append", choices=BUILDERS)
    main(**vars(parser.parse_args()))
