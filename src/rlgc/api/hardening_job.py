"""The stages of `rlgc.harden`: training, the acceptance test, the two audits, and saving."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlgc import distributed
from rlgc.api.audit import audit
from rlgc.api.report import read_entries
from rlgc.api.run import Run
from rlgc.detectors.detector import Detector
from rlgc.detectors.loading import copy_with_weights, describe_origin
from rlgc.errors import RlgcError
from rlgc.files import is_empty, require_replaceable, write_atomically
from rlgc.optimization.checkpoints import get_checkpoint_path
from rlgc.progress import Progress, logger
from rlgc.report.hardening import build_introduction, describe_acceptance, get_robust_kappa, get_robust_score_rate
from rlgc.report.page import render_page
from rlgc.storage.base import Fingerprint
from rlgc.storage.headers import DetectorHeader, StepCost
from rlgc.storage.weights import save_weights
from rlgc.training.hardening import HardeningTrainer
from rlgc.training.hardening_acceptance import (
    MIN_ROBUST_GAIN,
    build_no_gain_error,
    require_acceptance,
    run_acceptance_test,
)
from rlgc.training.hardening_config import Hardening
from rlgc.training.hardening_data import HardeningData


@dataclass(frozen=True)
class Hardened:
    """What `harden` returns: the hardened detector, the header of its file, and the held-out audits of both."""

    detector: Detector
    header: DetectorHeader
    before: Run | None
    after: Run | None
    report: Path | None
    """With `audits=False`, this and both runs are None."""
    findings: list[str]
    """The gains and losses in sentences and, if the gain is small, its likely cause."""


def get_audit_directory(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.stem}-proof")


@dataclass(frozen=True)
class HardeningJob:
    original: Detector
    data: HardeningData
    config: Hardening
    output_path: Path
    audit_options: dict[str, Any] | None
    """None skips the audits."""
    progress: Progress

    def train_and_save(self, fingerprint: Fingerprint, credit: str | None) -> Hardened:
        """Write the weights last, once no evaluation has rejected them. Until then the checkpoint holds them."""
        audit_directory = get_audit_directory(self.output_path)
        if not is_empty(audit_directory) and not get_checkpoint_path(self.output_path).exists():
            require_replaceable(self.output_path)
            raise RlgcError(
                f"{audit_directory} holds the audits of another hardening. Pass another --out, or delete that "
                "directory."
            )
        trainer = HardeningTrainer(self.original, self.data, self.config)
        tensors = trainer.fit_weights(self.output_path, fingerprint, self.progress)
        with _remove_checkpoint_on_rejection(trainer):
            trainer.require_improvement()
        hardened = copy_with_weights(self.original, tensors, self.output_path)
        logger.info("Testing the selected weights on held-out images.")
        acceptance = distributed.run_on_main_process(
            lambda: run_acceptance_test(self.original, hardened, self.data.held_out, self.config)
        )
        with _remove_checkpoint_on_rejection(trainer):
            require_acceptance(acceptance, self.config)

        training_fields = {
            "settings": fingerprint.settings,
            "behaviour": fingerprint.behaviour,
            "cost": StepCost(steps=trainer.state.step, seconds=round(trainer.state.seconds, 1)),
            "kept_step": trainer.best_step,
            "log": trainer.state.log,
            "acceptance": acceptance,
            "credit": credit,
        }
        header = describe_origin(self.original, self.output_path).model_copy(update=training_fields)
        result = self.evaluate_detector(hardened, header)
        with _remove_checkpoint_on_rejection(trainer):
            self._require_audited_gain(result)
        distributed.run_on_main_process(lambda: save_weights(self.output_path, tensors, header))
        trainer.remove_checkpoint()
        return result

    def evaluate_detector(self, hardened: Detector, header: DetectorHeader) -> Hardened:
        """Audit the original and the hardened detector, unless the audits are skipped, and write the report."""
        config = self.config
        if self.audit_options is None:
            findings = describe_acceptance(header, config.clean_allowance)
            return Hardened(hardened, header, None, None, None, findings)

        logger.info("Auditing the original detector. --no-audits skips both audits.")
        directory = get_audit_directory(self.output_path)
        audited_data = self.data.select_audited_images(config.proof_images)
        options: dict[str, Any] = {"epsilon": config.epsilon, "seed": config.seed, "train_data": self.data.training}
        options.update(self.audit_options, progress=self.progress)
        before = audit(self.original, audited_data, directory / "before", **options)
        logger.info("Auditing the hardened detector.")
        after = audit(hardened, audited_data, directory / "after", **options)

        introduction = build_introduction(before.record, after.record, header, config.clean_allowance)
        report_path = directory / "report.html"
        if distributed.is_main_process():
            page = render_page(read_entries([before, after]), introduction)
            write_atomically(report_path, page.encode(errors="replace"))
        return Hardened(hardened, header, before, after, report_path, list(introduction.paragraphs))

    def _require_audited_gain(self, result: Hardened) -> None:
        if not (result.before and result.after):
            return
        gains = [
            get_metric(result.after.record, attacker) - get_metric(result.before.record, attacker)
            for get_metric in (get_robust_kappa, get_robust_score_rate)
            for attacker in ("black-box", "white-box")
        ]
        if max(gains) < MIN_ROBUST_GAIN:
            evidence = (
                f"In the audits, robust kappa changed by {gains[0]:+.3f} against the black-box attacker and by "
                f"{gains[1]:+.3f} against the white-box attacker; see {result.report}."
            )
            raise build_no_gain_error(evidence, self.config)


@contextmanager
def _remove_checkpoint_on_rejection(trainer: HardeningTrainer) -> Iterator[None]:
    """A checkpoint of rejected weights would block a training with other settings."""
    try:
        yield
    except RlgcError:
        trainer.remove_checkpoint()
        raise
