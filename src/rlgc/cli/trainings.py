"""The commands that train weights. Heavy imports are deferred until one runs, so that --help is fast."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

import rlgc
from rlgc.arguments import parse_epsilon
from rlgc.cli import options
from rlgc.cli.app import distribute_under_torchrun, register_command


@register_command
@distribute_under_torchrun
def train_policy(
    detector: options.Detector,
    data: options.Data,
    out: options.WeightsOut,
    weights: options.Weights = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="The learning rule: paired (the default), paper or paper-repaired.")
    ] = None,
    goal: Annotated[
        str | None, Option(metavar="hide|flood", help="For paired: evasion (the default) or false positives.")
    ] = None,
    through: options.Through = None,
    train_queries: Annotated[
        int | None,
        Option(help="The budget in 64×64 queries. Default for paired: early stopping. See docs/training.md."),
    ] = None,
    policy: Annotated[Path | None, Option(help="A policy to start from. Default: for paired, the bundled one.")] = None,
    network: Annotated[
        str | None, Option(metavar="NAME", help="For the paper's rule: efficientnet (the default) or compact.")
    ] = None,
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="A timm EfficientNet. Default: efficientnet_b1.ft_in1k.")
    ] = None,
    pretrained: Annotated[bool, Option(help="Initialize the encoder with its ImageNet weights.")] = True,
    crop: Annotated[
        int | None, Option(help="The size of the square training crops. Default: chosen for the detector.")
    ] = None,
    workers: Annotated[int, Option(help="Processes that update the networks asynchronously (A3C).")] = 1,
    tensorboard: Annotated[Path | None, Option(help="Also log to this TensorBoard directory.")] = None,
    epsilon: options.Epsilon = "4",
    seed: options.Seed = 0,
    masks: options.Masks = None,
    forged: options.Forged = None,
    pair: options.Pair = None,
    mask_orientation: options.MaskOrientation = None,
    random: options.Random = False,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
) -> None:
    """Train an attack policy. The same command resumes."""
    from rlgc.cli import display
    from rlgc.detectors.loading import load_with_options

    with display.show_progress() as progress:
        trained_policy = rlgc.train_policy(
            load_with_options(detector, device, weights=weights, random=random),
            options.load_data(data, masks, forged, pair, mask_orientation, progress),
            out,
            method=method,
            goal=cast(Any, goal),
            through=through or (),
            train_queries=train_queries,
            policy=policy,
            network=network,
            encoder=encoder,
            pretrained=pretrained,
            crop=crop,
            epsilon=parse_epsilon(epsilon),
            seed=seed,
            workers=workers,
            tensorboard=tensorboard,
            batch_size=batch_size,
            progress=progress,
        )
    training = trained_policy.training
    assert training
    if training.validation_crops:
        success_rates = [row.validation_beaten or 0 for row in training.log if row.kept]
        display.print_text(
            f"Attack success rate on validation crops: {success_rates[0]:.0%} before training, "
            f"{success_rates[-1]:.0%} after. That is on {training.validation_crops} crops; an audit measures it on "
            "whole images."
        )
    display.print_text(f"Wrote {out} after {training.describe_cost()}.")


@register_command
@distribute_under_torchrun
def train_detector(
    data: options.Data,
    out: options.WeightsOut,
    arch: Annotated[str, Option(metavar="NAME", help="hpfcn, unet or iidnet.")] = "hpfcn",
    steps: Annotated[int | None, Option(metavar="N", help="The number of training steps. Default: 6000.")] = None,
    crop: Annotated[int | None, Option(help="The size of the square training crops. Default: 64.")] = None,
    score: Annotated[bool, Option("--score", help="Also fit an image-level score.")] = False,
    credit: Annotated[
        str | None, Option(metavar="TEXT", help="An attribution of the training data, stored in the file.")
    ] = None,
    seed: options.Seed = 0,
    masks: options.Masks = None,
    forged: options.Forged = None,
    pair: options.Pair = None,
    mask_orientation: options.MaskOrientation = None,
    device: options.Device = "auto",
) -> None:
    """Train a built-in detector. The same command resumes."""
    from rlgc.cli import display

    with display.show_progress() as progress:
        header = rlgc.train_detector(
            options.load_data(data, masks, forged, pair, mask_orientation, progress),
            out,
            arch=arch,
            steps=steps,
            crop=crop,
            score=score,
            credit=credit,
            seed=seed,
            device=device,
            progress=progress,
        )
    display.print_text(f"Wrote {out}. Its mean kappa on held-out images is {header.held_out_kappa:.2f}.")


@register_command
@distribute_under_torchrun
def harden(
    detector: options.Detector,
    data: options.Data,
    out: options.WeightsOut,
    weights: options.Weights = None,
    validation_data: Annotated[
        Path | None, Option(metavar="PATH", help="The images that select the weights. Default: a part of --data.")
    ] = None,
    audits: Annotated[bool, Option(help="Audit the original and the hardened detector after training.")] = True,
    steps: Annotated[int | None, Option(metavar="N", help="The number of training steps. Default: 1000.")] = None,
    epsilon: options.Epsilon = "4",
    clean_allowance: Annotated[
        float | None,
        Option(help="The tolerated drop in clean kappa. It also bounds the false positive rate. Default: 0.1."),
    ] = None,
    batch: Annotated[int | None, Option(help="The number of crops in a training step. Default: 4.")] = None,
    crop: Annotated[
        int | None,
        Option(help="The size of the square training crops. Default: 128, or whole images if the detector resizes."),
    ] = None,
    attack_steps: Annotated[int | None, Option(help="PGD steps for each attacked crop. Default: 2.")] = None,
    learning_rate: Annotated[float | None, Option(help="Default: proportional to the scale of the weights.")] = None,
    train_queries: Annotated[
        int | None, Option(help="The budget of each learned attack in the final audits. Default: early stopping.")
    ] = None,
    backbone: options.Backbone = None,
    seed: options.Seed = 0,
    masks: options.Masks = None,
    forged: options.Forged = None,
    pair: options.Pair = None,
    mask_orientation: options.MaskOrientation = None,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
) -> None:
    """Fine-tune a detector adversarially, and audit the result. The same command resumes."""
    from rlgc.api.report import read_entries
    from rlgc.cli import display

    with display.show_progress() as progress:
        hardened = rlgc.harden(
            rlgc.load_detector(detector, weights=weights, device=device),
            options.load_data(data, masks, forged, pair, mask_orientation, progress),
            out,
            validation_data=validation_data
            and options.load_data(validation_data, None, forged, pair, mask_orientation, progress),
            audits=audits,
            steps=steps,
            epsilon=parse_epsilon(epsilon),
            seed=seed,
            clean_allowance=clean_allowance,
            batch=batch,
            crop=crop,
            attack_steps=attack_steps,
            learning_rate=learning_rate,
            train_queries=train_queries,
            backbone=backbone,
            batch_size=batch_size,
            progress=progress,
        )
    if hardened.before and hardened.after:
        display.show_comparison(read_entries([hardened.before, hardened.after]))
    display.print_text("\n" + "\n".join(hardened.findings), "bold")
    display.print_text(f"Detector: {out}")
    if hardened.report:
        display.print_text(f"Report: {hardened.report}")
