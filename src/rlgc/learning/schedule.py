"""The length of the rounds between validations, and the early-stopping rule."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rlgc.learning.validation import ValidationConfig, ValidationResult
from rlgc.storage.headers import PolicyLogRow, StopReason

MAX_TRAIN_QUERIES = 40_000
"""The maximum query budget of a training without `train_queries`."""


@dataclass(frozen=True)
class Schedule:
    round_lengths: tuple[int, ...] = (600, 2000, 4000, 8000)
    """The training queries before each validation. The last length repeats."""
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    selection: ValidationConfig = field(default_factory=lambda: ValidationConfig(12, None, 2))
    """A short evaluation of every sub-policy, which selects the one to train."""
    max_validation_images: int = 48
    max_crops_per_image: int = 4
    min_improvement: float = 0.01
    """A smaller decrease of the validation loss counts as a plateau."""
    immediate_success_metric: float = 0.01
    """An initial policy that succeeds on every crop is not trained if its validation metric is at most this."""
    fine_tuning_success_rate: float = 0.9
    """From this initial success rate upwards, a policy needs only fine-tuning, unless it is both slow and faint."""
    slow_metric: float = 0.07
    faint_mse: float = 2.0
    """Above that metric and below this MSE, a stronger first step would save queries."""

    def get_round_length(self, round_index: int) -> int:
        return self.round_lengths[min(round_index, len(self.round_lengths) - 1)]

    def should_fine_tune(self, log: Sequence[PolicyLogRow]) -> bool:
        """Return whether the next round is the first, and follows a policy that already succeeds."""
        if len(log) != 1:
            return False
        is_slow_and_faint = log[0].validation_f1 > self.slow_metric and log[0].validation_mse < self.faint_mse
        return (log[0].validation_beaten or 0) >= self.fine_tuning_success_rate and not is_slow_and_faint

    def find_stop_reason(
        self, log: Sequence[PolicyLogRow], result: ValidationResult, best_loss: float
    ) -> StopReason | None:
        """Return why training should stop after `result`, or None. `log` and `best_loss` exclude `result`."""
        succeeds = result.success_rate == 1
        if not log:
            return "beaten" if succeeds and result.metric <= self.immediate_success_metric else None

        # A success that needed training has a small margin, which harder images may exceed. It must repeat.
        succeeded_before = log[-1].validation_beaten == 1
        if self.should_fine_tune(log) and (succeeds or succeeded_before):
            return "beaten"
        if len(log) > 1 and succeeds and succeeded_before:
            return "beaten"

        # A short round improves little in any case, so only a full-length round can show a plateau.
        is_full_length_round = len(log) >= len(self.round_lengths)
        if is_full_length_round and result.loss > best_loss - self.min_improvement:
            return "levelled"
        return None


FLOOD_SCHEDULE = Schedule(validation=ValidationConfig(16, 256, metric="kappa"))
"""False positives must cover most of an image to lower its kappa, so validation uses large crops."""


def build_paper_schedule(queries: int) -> Schedule:
    """Return twenty equal rounds, validated at the training crop size, the only size that the networks know."""
    validation = ValidationConfig(96, None, 3, max_budget_fraction=0.02)
    return Schedule((max(1400, queries // 20),), validation, min_improvement=0)
