"""The commands that measure a detector. Heavy imports are deferred, so that --help is instant."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import rlgc
from rlgc.arguments import parse_epsilon
from rlgc.cli import options
from rlgc.cli.app import distribute_under_torchrun, register_command
from rlgc.cli.gating import apply_gates, enforce_gates, record_gates
from rlgc.errors import DetectorError, RlgcError

if TYPE_CHECKING:
    from rlgc.evaluation.cost_estimate import Forecast


def _show_result(run: rlgc.Run, out: Path) -> None:
    from rlgc.cli import display

    display.show_run(run.record)
    display.print_text(f"Report: {out / 'report.html'}")
    if run.record.failures:
        cause = next(result.error for result in (*run.results, *run.untouched) if result.error)
        raise RlgcError(f"The run is incomplete. {cause}")


@register_command
@distribute_under_torchrun
def demo(
    out: Annotated[Path, Option(help="The run directory.")] = Path("runs/demo"), device: options.Device = "auto"
) -> None:
    """Run a whole audit on embedded data, with no download."""
    from rlgc.cli import display

    with display.show_progress() as progress:
        run = rlgc.demo(out, device=device, progress=progress)
    _show_result(run, out)


@register_command
def check(
    detector: options.Detector,
    weights: options.Weights = None,
    data: Annotated[Path | None, Option(help=f"{options.DATA_HELP} Default: embedded forgeries.")] = None,
    out: Annotated[Path, Option(help="With --data, the .png visualization to save.")] = Path("rlgc-check.png"),
    masks: options.Masks = None,
    forged: options.Forged = None,
    pair: options.Pair = None,
    mask_orientation: options.MaskOrientation = None,
    tile: options.Tile = None,
    random: options.Random = False,
    timeout: options.Timeout = None,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
) -> None:
    """Check a detector's input/output config."""
    from rlgc.cli import display

    with display.show_progress() as progress:
        dataset = options.load_data(data, masks, forged, pair, mask_orientation, progress) if data else None
        checks = rlgc.check(
            detector,
            dataset,
            out if data else None,
            weights=weights,
            tile=tile,
            random=random,
            timeout=timeout,
            batch_size=batch_size,
            device=device,
        )
    display.show_checks(checks)
    if data:
        display.print_text(f"Its inputs and predictions: {out}")
    checks.require_detections(
        "Its pixel AUC shows little signal at any threshold. Check its --weights, and the range, mean, std and "
        "size that it expects"
        + (", and look at the visualization." if data else ", or give --data with the kind of forgery that it detects.")
    )
    if checks.hints:
        raise DetectorError(
            "Another input/output config scores much better, as shown above. Apply it, and check again."
        )
    display.print_text("All checks passed.", "bold")


@register_command
@distribute_under_torchrun
def audit(
    detector: options.Detector,
    data: options.Data,
    out: Annotated[Path, Option(help="The run directory. The same command resumes a run there.")],
    weights: options.Weights = None,
    suite: Annotated[str | None, Option(metavar="NAME", help="standard (the default), paper or sweep.")] = None,
    attack: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Replaces the suite. Repeatable. Corruptions, at any level: jpeg-75, resize-50, blur-3, gaussian-23. "
            "Black-box: rlgc, rlgc-flood, rlgc-paper, noise, stripes, square, surfree, learned-noise, transfer. "
            "White-box: pgd, pgd-hide, apgd, segpgd, cospgd, mifgsm, fgsm, ifgsm, ifgsm-mask.",
        ),
    ] = None,
    queries: Annotated[
        int, Option(help="The budget of each black-box attack on each image. The clean image counts.")
    ] = 9,
    steps: Annotated[
        int | None, Option(help="The gradients of each white-box attack on each image. Default: 80.")
    ] = None,
    epsilon: Annotated[
        list[str] | None, Option(metavar="VALUE", help=f"{options.EPSILON_HELP} Repeatable. Default: 4.")
    ] = None,
    full_budget: Annotated[bool, Option("--full-budget", help="Continue each attack after it has succeeded.")] = False,
    through: options.Through = None,
    fail_under: options.FailUnder = None,
    baseline: options.Baseline = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Run the checks, print the cost estimate, and stop.")] = False,
    name: Annotated[str | None, Option(metavar="TEXT", help="The detector's name in tables and figures.")] = None,
    data_name: Annotated[str | None, Option(metavar="TEXT", help="The data's name in tables and figures.")] = None,
    seed: options.Seed = 0,
    policy: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A policy instead of the bundled one; one for each attack.")
    ] = None,
    train_data: Annotated[
        Path | None, Option(help="Forgeries that learned attacks train on. Default: embedded ones.")
    ] = None,
    train_queries: Annotated[
        int | None,
        Option(
            help="Each learned attack's training budget, in 64×64 queries. From 16000, three quarters are reserved for "
            "a surrogate model. Default: stop early, at most 40000."
        ),
    ] = None,
    masks: options.Masks = None,
    forged: options.Forged = None,
    pair: options.Pair = None,
    mask_orientation: options.MaskOrientation = None,
    substitute: Annotated[
        str,
        Option(metavar="SPEC", help="A trainable PyTorch detector, from which a surrogate without a backbone starts."),
    ] = "reference",
    backbone: options.Backbone = None,
    survival: Annotated[bool, Option("--survival", help="Also score the results after JPEG and resizing.")] = False,
    monitors: Annotated[
        bool, Option(help="Measure when QueryMonitor and Blacklight would notice each black-box attack.")
    ] = True,
    tile: options.Tile = None,
    random: options.Random = False,
    timeout: options.Timeout = None,
    batch_size: options.BatchSize = None,
    device: options.Device = "auto",
) -> None:
    """Evaluate a detector's robustness to corruptions, black-box attacks and white-box attacks."""
    from rlgc import distributed
    from rlgc.cli import display
    from rlgc.evaluation.gates.baseline import require_comparable
    from rlgc.evaluation.gates.threshold import Gate

    gates = [Gate.parse(text) for text in fail_under or ()]
    epsilons = [parse_epsilon(text) for text in epsilon or ["4"]]
    baseline_run = rlgc.load_run(baseline) if baseline else None
    if baseline and baseline.resolve() == out.resolve():
        raise RlgcError("--baseline and --out must be different directories.")

    def require_comparable_baseline(forecast: Forecast) -> None:
        if baseline_run:
            require_comparable(
                baseline_run.record, forecast.settings, forecast.data_digest, forecast.checks.detects_any
            )

    with display.show_progress() as progress:
        dataset = options.load_data(data, masks, forged, pair, mask_orientation, progress)
        keywords: dict[str, Any] = {
            "weights": weights,
            "suite": suite,
            "attacks": attack or (),
            "queries": queries,
            "steps": steps,
            "epsilon": epsilons,
            "full_budget": full_budget,
            "through": through or (),
            "seed": seed,
            "policy": policy,
            "train_data": train_data and options.load_data(train_data, None, forged, None, mask_orientation, progress),
            "train_queries": train_queries,
            "substitute": substitute,
            "backbone": backbone,
            "survival": survival,
            "monitors": monitors,
            "name": name,
            "data_name": data_name,
            "tile": tile,
            "random": random,
            "timeout": timeout,
            "batch_size": batch_size,
            "device": device,
            "progress": progress,
        }
        if dry_run:
            forecast = rlgc.dry_run(detector, dataset, out, **keywords)
            require_comparable_baseline(forecast)
            display.show_checks(forecast.checks)
            forecast.checks.require_detections()
            display.print_text(str(forecast), "bold")
            return
        run = rlgc.audit(detector, dataset, out, on_forecast=require_comparable_baseline, **keywords)
    run = apply_gates(run, gates, baseline_run)
    distributed.run_on_main_process(lambda: record_gates(run))
    _show_result(run, out)
    enforce_gates([run])
