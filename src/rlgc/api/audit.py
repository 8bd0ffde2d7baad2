"""`rlgc.audit`, `rlgc.dry_run` and `rlgc.demo`."""

import inspect
import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlgc import distributed
from rlgc.api.calls import parse_preprocessing, wrap_public_call
from rlgc.api.report import write_report
from rlgc.api.run import Run
from rlgc.arguments import parse_epsilon, require_integer, require_known, to_list
from rlgc.attacks.base import Attack
from rlgc.attacks.suites import SUITES, find_attack
from rlgc.attacks.transfer import Transfer
from rlgc.data.dataset import Polarity
from rlgc.data.inspection import Orientation
from rlgc.data.loading import Data, load_data
from rlgc.data.synthesis.embedded import build_demo_forgeries
from rlgc.detectors.detector import Detector
from rlgc.detectors.loading import Spec, load_with_options
from rlgc.devices import select_device
from rlgc.errors import RlgcError
from rlgc.evaluation.audit import Audit
from rlgc.evaluation.cost_estimate import Forecast
from rlgc.evaluation.plan import AuditRequest
from rlgc.files import StrPath, write_atomically
from rlgc.learning.policy import Policy, load_policy
from rlgc.progress import Progress, ignore_progress, logger
from rlgc.surrogate.backbones import require_usable_backbone
from rlgc.surrogate.substitute import DEFAULT_SUBSTITUTE, load_substitute

DEMO_TRAIN_QUERIES = 4000
LONG_AUDIT_SECONDS = 300
"""A longer cost estimate is logged as a warning, which Python shows even if logging is not configured."""


def _resolve_attacks(names: Sequence[str | Attack], seed: int, imdlbenco_variants: bool) -> list[Attack]:
    attacks: dict[str, Attack] = {}
    for name in names:
        attack = find_attack(name, seed, imdlbenco_variants)
        if attacks.setdefault(attack.name, attack) != attack or not re.fullmatch(r"\w[\w .+-]*", attack.name):
            raise RlgcError(f"Each attack needs a unique name that is a valid directory name, unlike {attack.name!r}.")
    return list(attacks.values())


def _build_request(options: SimpleNamespace) -> AuditRequest:
    """Validate and load `options`, a namespace with every parameter of `audit`."""
    seed, train_queries, device = options.seed, options.train_queries, options.device
    require_integer(
        queries=(options.queries, 2),
        steps=(options.steps, 1),
        seed=(seed, 0),
        train_queries=(train_queries, 0),
        batch_size=(options.batch_size, 1),
    )
    epsilons = sorted({parse_epsilon(value) for value in to_list(options.epsilon) or [0]})
    require_usable_backbone(options.backbone)
    require_known("--suite", to_list(options.suite), SUITES)
    suite_name = options.suite or "standard"
    suite, named_attacks = SUITES[suite_name], to_list(options.attacks)
    policies = [load_policy(source) for source in to_list(options.policy)]
    names = named_attacks or [*suite.attacks, *(policy.attack for policy in policies)]
    attacks = _resolve_attacks(names, seed, suite.imdlbenco_variants and not named_attacks)
    preprocessing = parse_preprocessing(options.through, seed)

    mask_options = {
        "forged": options.forged,
        "mask_orientation": options.mask_orientation,
        "progress": options.progress,
    }
    data = load_data(options.data, masks=options.masks, pair=options.pair, **mask_options)
    train_data = None if options.train_data is None else load_data(options.train_data, **mask_options)
    for dataset in (data, train_data):
        if dataset and options.out:
            dataset.require_output_outside(Path(options.out))

    detector = load_with_options(
        options.detector,
        device,
        weights=options.weights,
        tile=options.tile,
        random=options.random,
        timeout=options.timeout,
    )
    detector.set_batch_size(options.batch_size)
    has_transfer = any(isinstance(attack, Transfer) and not attack.substitute for attack in attacks)
    loads_substitute = has_transfer or options.substitute != DEFAULT_SUBSTITUTE
    surrogate_device = select_device(device)
    return AuditRequest(
        detector=detector,
        data=data,
        suite=None if named_attacks else suite_name,
        attacks=attacks,
        queries=int(options.queries),
        steps=int(options.steps or suite.steps),
        epsilons=epsilons,
        full_budget=options.full_budget or suite.full_budget,
        preprocessing=preprocessing,
        seed=int(seed),
        policies=policies,
        train_data=train_data,
        train_queries=None if train_queries is None else int(train_queries),
        surrogate=load_substitute(options.substitute, data, surrogate_device) if loads_substitute else None,
        backbone=options.backbone,
        device=surrogate_device,
        post_processing=options.survival,
        monitors=options.monitors,
        name=options.name,
        data_name=options.data_name,
    )


def _save_worker_log(detector: Detector, out: Path) -> None:
    worker = detector.worker
    if worker and worker.log and (out / "state").is_dir():
        write_atomically(out / f"{distributed.append_rank('worker')}.log", "\n".join(worker.log.copy()).encode())


@wrap_public_call
def audit(
    detector: Spec,
    data: Data,
    out: StrPath | None = None,
    *,
    weights: StrPath | None = None,
    suite: str | None = None,
    attacks: str | Attack | Sequence[str | Attack] = (),
    queries: int = 9,
    steps: int | None = None,
    epsilon: int | str | Sequence[int | str] = 4,
    full_budget: bool = False,
    through: str | Sequence[str] = (),
    seed: int = 0,
    policy: StrPath | Policy | Sequence[StrPath | Policy] | None = None,
    train_data: Data | None = None,
    train_queries: int | None = None,
    masks: StrPath | None = None,
    forged: Polarity | None = None,
    pair: str | Sequence[str] = (),
    mask_orientation: Orientation | None = None,
    substitute: Spec = DEFAULT_SUBSTITUTE,
    backbone: str | None = None,
    survival: bool = False,
    monitors: bool = True,
    name: str | None = None,
    data_name: str | None = None,
    tile: int | None = None,
    random: bool = False,
    timeout: float | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    on_forecast: Callable[[Forecast], None] | None = None,
    progress: Progress = ignore_progress,
) -> Run:
    """Evaluate a detector's robustness under each threat model.

    Args:
        detector: As for `load_detector`.
        data: Forgeries, and any authentic images, as for `load_data`.
        out: The run directory, which gets the report. The same call resumes a run there. Without it, nothing is kept
            on disk.
        weights: As for `load_detector`.
        suite: `standard` (the default), `paper` or `sweep`.
        attacks: Names or attack objects, which replace the suite.
        queries: The query budget of each black-box attack on each image. The clean image counts.
        steps: The gradient budget of each white-box attack on each image. By default 80, or 10 in the `paper` suite.
        epsilon: The L-inf bound of the perturbation, in 8-bit pixel values: 4 or `4/255`. Several give a curve.
        full_budget: Continue each attack after it has succeeded.
        through: Preprocessing that every query passes first, such as `jpeg-90`.
        seed: The same seed and batch size give the same results on a CPU.
        policy: Policies to use instead of the bundled ones; one for each attack.
        train_data: Forgeries that learned attacks train on. By default embedded ones or, if the detector does not
            detect those, the audited ones in two folds.
        train_queries: The training budget of each learned attack at each epsilon, in 64×64 queries. By default `rlgc`
            and `rlgc-flood` stop early, and a given `policy` does not train.
        masks: As for `load_data`.
        forged: As for `load_data`. It applies to `train_data` too.
        pair: As for `load_data`.
        mask_orientation: As for `load_data`. It applies to `train_data` too.
        substitute: A trainable PyTorch detector, from which every surrogate model without a backbone starts, such as
            that of `transfer`.
        backbone: The pretrained backbone of the surrogate models of `rlgc` and `rlgc-flood`, which the attacker is
            then assumed to know: `resnet`, `convnext`, `efficientnet`, `mobilenet`, `vit`, `dino` or a timm model's
            name. By default it is identified from the detector's predictions. `none` disables those models.
        survival: Also measure each result's robustness to post-processing: JPEG and resizing.
        monitors: Measure at which query `QueryMonitor` and Blacklight would notice each black-box attack.
        name: The detector's name in tables and figures.
        data_name: The data's name in tables and figures.
        tile: Run the detector on aligned tiles of this size.
        random: Declare that the detector is random on purpose.
        timeout: The seconds that a `command:` worker may take for one prediction.
        batch_size: The maximum number of images in one detector call. By default it is chosen automatically.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        on_forecast: Called after the checks with the cost estimate. It may raise to stop the audit.
        progress: Called with the stage, the completed units and the total units.
    """
    request = _build_request(SimpleNamespace(**locals()))
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(out or temporary_directory)
        try:
            prepared = Audit(request, path, progress)
            forecast = prepared.estimate_cost()
            if on_forecast:
                on_forecast(forecast)
            logger.log(logging.WARNING if forecast.most.seconds > LONG_AUDIT_SECONDS else logging.INFO, str(forecast))
            results = prepared.run()
        finally:
            _save_worker_log(request.detector, path)
    run = Run(results.record, path if out else None, results.results, results.untouched)
    if out:
        distributed.run_on_main_process(lambda: write_report(out))
    return run


@wrap_public_call
def dry_run(detector: Spec, data: Data, out: StrPath | None = None, **options: Any) -> Forecast:
    """Check the detector and the data, and return an audit's cost estimate. Nothing is written.

    Args:
        detector: As for `audit`.
        data: As for `audit`.
        out: As for `audit`. Images that are finished there are not counted.
        options: The keywords of `audit`.
    """
    signature = inspect.signature(audit)
    require_known("dry_run: the keyword", options, signature.parameters)
    arguments = signature.bind(detector, data, out, **options)
    arguments.apply_defaults()
    request = _build_request(SimpleNamespace(**arguments.arguments))
    with tempfile.TemporaryDirectory() as temporary_directory:
        return Audit(request, Path(out or temporary_directory), arguments.arguments["progress"]).estimate_cost()


@wrap_public_call
def demo(out: StrPath | None = None, *, device: str = "auto", progress: Progress = ignore_progress) -> Run:
    """Audit the bundled detector on forgeries of scikit-image's photos.

    Args:
        out: The run directory.
        device: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`.
        progress: Called with the stage, the completed units and the total units.
    """
    data = build_demo_forgeries()
    return audit("reference", data, out, train_queries=DEMO_TRAIN_QUERIES, device=device, progress=progress)
